"""Which of a model's requests may share a run, and which part of its outputs is whose."""

from collections.abc import Collection, Hashable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from tensorbind.dtypes import Array
from tensorbind.pool.feed import Feed, Value, shape_of
from tensorbind.predictor import Predictor
from tensorbind.predictor.predictor import session_of
from tensorbind.tensor import Tensor

_LARGEST_COMPARED = 4096


class RowsMixedError(Exception):
    """An output does not have one row for each row of the inputs."""


class JoinRules:
    """The rules for one model, whose callers get `outputs`. Any thread may use them.

    With `vouched`, the model's owner says that its rows are independent, so the graph need not prove it.
    """

    def __init__(self, predictor: Predictor, outputs: Collection[str], *, vouched: bool = False) -> None:
        self.specs = {spec.name: spec for spec in predictor.input_specs()}
        self.required = frozenset(name for name, spec in self.specs.items() if not spec.optional)
        self.ragged = predictor.config().ragged
        self.shared = frozenset(
            name
            for name, spec in self.specs.items()
            if self.ragged is not None and not spec.ragged and (spec.shape or [None])[0] != "sequences"
        )
        """The inputs of a ragged model that have no rows, and so must be equal throughout a batch."""
        self.run_cost = 0
        """For a padded model: what a run costs, in elements of padding."""
        if self.ragged is not None and not self.ragged.offsets:
            from tensorbind.ragged.step.planning import run_cost

            self.run_cost = run_cost(self.ragged, predictor.place(), predictor.threads())
        self.obstacle = self._obstacle(predictor, outputs, vouched)
        """Why each request must run alone, or None if rows are known to be independent."""

    def _obstacle(self, predictor: Predictor, outputs: Collection[str], vouched: bool) -> str | None:
        if predictor.state_pairs():
            return "the model keeps state"
        given = [self.specs[name] for name in sorted(self.required)]
        for spec in (*given, *(spec for spec in predictor.output_specs() if spec.name in outputs)):
            if spec.kind != "tensor":
                return f"{spec.name!r} is a {spec.kind}, which has no rows"
        for spec in given:
            is_free = spec.shape is None or (spec.shape and not isinstance(spec.shape[0], int))
            if not is_free and spec.name not in self.shared:
                return f"input {spec.name!r} has no free first axis"
        if self.ragged is not None:
            # For a padded model, the predictor decides which sequences share a run.
            may_mix = self.ragged.offsets and not vouched
            return "it takes packed data whole, and is not known to keep sequences apart" if may_mix else None
        from tensorbind.graph.analysis.rows import UNREADABLE, Rows  # It imports onnx, which is slow.

        graph = session_of(predictor).graph
        rows = None if graph is None else Rows(graph)
        if not vouched:
            return UNREADABLE if rows is None else rows.obstacle(dict.fromkeys(outputs, 0))
        for name in outputs:
            if rows is None or not rows.count_matches(name):
                return f"the first axis of output {name!r} is not known to be the batch"
        return None

    def measure(self, feed: Feed) -> None:
        """Set the feed's rows and length, and its key if other feeds' rows can follow its own."""
        counts, parts = set(), list[Hashable]()
        # An optional input may stand in for a weight, whose first axis is no row.
        joins = self.obstacle is None and feed.inputs.keys() - self.shared == self.required - self.shared
        for name, data in feed.inputs.items():
            shape = shape_of(data)
            if name in self.shared:
                is_small = isinstance(data, np.ndarray) and data.nbytes <= _LARGEST_COMPARED
                joins = joins and is_small and not np.asarray(data).dtype.hasobject
                parts.append((name, shape, joins and np.asarray(data).tobytes()))
            else:
                counts.add(len(feed.lods[name]) - 1 if name in feed.lods else shape[0] if shape else 0)
                parts.append((name, shape[1:], data.place() if isinstance(data, Tensor) else None))
        if len(counts) != 1 or not (rows := counts.pop()):
            return
        feed.rows, feed.key = rows, frozenset(parts) if joins else None
        if self.run_cost and rows == 1:
            feed.length = max(int(offsets[-1]) for offsets in feed.lods.values())


def parts_of(output: Tensor, value: Any, feeds: Sequence[Feed], *, ragged: bool) -> list[Value]:
    """Each feed's share of `value`, which holds the elements of `output`. They are views."""
    bounds = _bounds(feeds)
    if ragged:
        offsets = output.lod()[-1]
        bounds = [offsets[bound] for bound in bounds]
    if (shape := shape_of(value))[:1] != (bounds[-1],):
        raise RowsMixedError(f"output {output.name()!r} has shape {list(shape)} for {bounds[-1]} rows")
    return [value[bounds[index] : bounds[index + 1]] for index in range(len(feeds))]


def offsets_of(output: Tensor, feeds: Sequence[Feed]) -> list[Array]:
    """The offsets of each feed's share of a ragged output, as new arrays."""
    bounds, offsets = _bounds(feeds), np.array(output.lod()[-1], np.int64)
    return [offsets[bounds[at] : bounds[at + 1] + 1] - offsets[bounds[at]] for at in range(len(feeds))]


def _bounds(feeds: Sequence[Feed]) -> list[int]:
    return [0, *accumulate(feed.rows for feed in feeds)]
