"""Run a padded model on packed sequences: group, pad, run, unpad."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
import onnx

from tensorbind.config import Ragged
from tensorbind.dtypes import Array
from tensorbind.errors import RunCancelledError, RunError
from tensorbind.graph.outline import RANDOM_OPERATORS
from tensorbind.graph.walking import all_nodes
from tensorbind.memory.cuda.stream import Stream
from tensorbind.place import Place
from tensorbind.ragged.step import checks
from tensorbind.ragged.step.bisection import FailureBisector
from tensorbind.ragged.step.fitting import fit
from tensorbind.ragged.step.layout import PaddedLayout
from tensorbind.ragged.step.padding import Batch, Padder, read_batch
from tensorbind.ragged.step.placement import RowPlacement
from tensorbind.ragged.step.planning import Group, Planner
from tensorbind.ragged.step.probing import settle_guesses
from tensorbind.ragged.step.safety import examine
from tensorbind.ragged.step.trial import LARGEST_TRIED, Trial
from tensorbind.ragged.step.unpadding import Collector, OwnLengthsCollector, element_shape
from tensorbind.tensor.buffer_pool import BufferPool
from tensorbind.tensor.lod import LoD

RunModel: TypeAlias = Callable[[dict[str, Any]], Mapping[str, Any]]


class Loaded(Protocol):
    """The loaded model, which a predictor shares with its clones."""

    place: Place
    threads: int
    may_run_twice: bool

    @property
    def graph(self) -> onnx.ModelProto | None: ...

    def run_arrays(self, feeds: dict[str, Array]) -> Mapping[str, Any]: ...


_examined = WeakKeyDictionary[Loaded, PaddedLayout]()


class PaddedModel:
    def __init__(
        self,
        ragged: Ragged,
        inputs: checks.Specs,
        outputs: checks.Specs,
        loaded: Loaded,
        stream: Stream | None,
        run_model: RunModel,
        counts: Counter[str],
    ) -> None:
        place = loaded.place
        self._ragged = ragged
        self._stream = stream
        if loaded not in _examined:
            _examined[loaded] = self._examine(inputs, outputs, loaded, run_model, counts)
        self._layout = layout = _examined[loaded]
        self._planner = Planner(ragged, layout, place, loaded.threads)
        self._padder = Padder(ragged, layout, place, counts)
        self._bisector = FailureBisector(layout, self._planner)
        self._results = {
            name: BufferPool(checks.element_type(tensor.spec), place, counts)
            for name, tensor in layout.outputs.items()
            if tensor.spec.is_bindable
        }
        self._unconfirmed = [
            tensor for tensor in layout.outputs.values() if tensor.guessed and loaded.may_run_twice
        ]
        self._empty_needs_run = any(tensor.role != "packed" for tensor in layout.outputs.values())
        given = {n: p.user_spec() for n, p in layout.inputs.items() if p.role in ("packed", "per_sequence")}
        given |= {name: inputs[name] for name in layout.shared}
        self.input_specs = [given[name] for name in inputs if name in given]
        self.output_specs = [tensor.user_spec() for tensor in layout.outputs.values()]
        self.buffers = [*self._padder.buffers.values(), *self._results.values()]

    def _examine(
        self,
        inputs: checks.Specs,
        outputs: checks.Specs,
        loaded: Loaded,
        run_model: RunModel,
        counts: Counter[str],
    ) -> PaddedLayout:
        """The layout with all that the graph and a few runs tell."""
        ragged, model = self._ragged, loaded.graph
        layout = fit(ragged, inputs, outputs)
        self._padder = Padder(ragged, layout, loaded.place, counts)
        # A run at load would use up a seeded model's first numbers.
        if model is None or RANDOM_OPERATORS.isdisjoint(node.op_type for node in all_nodes(model)):
            settle_guesses(layout, inputs, lambda *run: self._attempt(run_model, *run)[0])
        examine(model, ragged, layout, Trial(ragged, layout, inputs, loaded.place, loaded.run_arrays))
        return layout

    def run(
        self, feeds: Mapping[str, Any], lods: Mapping[str, LoD], run_model: RunModel
    ) -> dict[str, tuple[Any, LoD]]:
        batch = read_batch(self._layout, feeds, lods, self._stream)
        attempt = partial(self._attempt, run_model)
        while True:
            collectors = self._collectors(batch, lods)
            for group in self._groups(batch):
                try:
                    results, placements = attempt(batch, group)
                except RunCancelledError:
                    raise
                except RunError as error:
                    if (explained := self._bisector.explain(error, batch, group, attempt)) is None:
                        break
                    if explained is error:
                        raise
                    raise explained from error
                for collector in collectors.values():
                    collector.add(results, group, placements)
                del results  # Frees the model's output buffers for the next run.
                if self._unconfirmed:
                    self._confirm(batch, group, run_model)
            else:
                return {name: collector.finish(lods) for name, collector in collectors.items()}

    def _groups(self, batch: Batch) -> list[Group]:
        count = len(batch.lengths)
        wanted = np.arange(count) if self._empty_needs_run else np.flatnonzero(batch.lengths.any(axis=1))
        if len(wanted):
            alone = self._beyond_the_trial(batch) if self._layout.rests_on_trial else []
            groups = list(self._planner.plan(batch.lengths, np.setdiff1d(wanted, alone) if alone else wanted))
            least = (self._layout.least_widths(batch.lengths[index]) for index in alone)
            return groups + list(map(self._planner.group, np.array(alone)[:, None], least))
        # Only a run tells the shape of a row, and many models refuse a length of zero.
        widths = tuple(width or 1 for width in self._layout.least_widths(batch.lengths[0]))
        return [self._planner.group(np.arange(1), widths)]

    def _beyond_the_trial(self, batch: Batch) -> list[int]:
        """The sequences with a value that is huge or not finite, which a mask may fail to keep in."""
        found: set[int] = set()
        for name, array in batch.arrays.items():
            if (
                array.dtype.kind == "f"
                and array.size
                and not -LARGEST_TRIED <= array.min() <= array.max() <= LARGEST_TRIED
            ):
                rows = np.flatnonzero(~(np.abs(array) <= LARGEST_TRIED).reshape(len(array), -1).all(axis=1))
                if (tensor := self._layout.inputs[name]).role == "packed":
                    rows = batch.starts[:, tensor.seq_axis].searchsorted(rows, "right") - 1
                found.update(rows.tolist())
        return sorted(found)

    def _attempt(
        self, run_model: RunModel, batch: Batch, group: Group
    ) -> tuple[Mapping[str, Any], list[RowPlacement]]:
        placements = self._padder.placements(batch, group.indices, group.widths)
        return run_model(self._padder.feeds(batch, group, placements)), placements

    def _collectors(self, batch: Batch, lods: Mapping[str, LoD]) -> dict[str, Collector]:
        collectors: dict[str, Collector] = {}
        for name, tensor in self._layout.outputs.items():
            common = tensor, batch, self._results.get(name), self._stream
            if tensor.role == "own_lengths":
                outer, left = lods[self._ragged.inputs[0]][:-1], self._ragged.padding == "left"
                collectors[name] = OwnLengthsCollector(*common, outer, left=left)
            else:
                collectors[name] = Collector(*common)
        return collectors

    def _confirm(self, batch: Batch, group: Group, run_model: RunModel) -> None:
        """An unnamed axis may equal the length by chance, so try one other length, once."""
        pairs = zip(self._layout.length_axes, group.widths, strict=True)
        wider = self._planner.group(group.indices[:1], tuple(t.fixed or width + 1 for t, width in pairs))
        try:
            results, _ = self._attempt(run_model, batch, wider)
        except RunCancelledError:
            raise
        except RunError:
            return  # That length is beyond the model. A later run can tell.
        for tensor in self._unconfirmed:
            element_shape(tensor, results[tensor.spec.name].shape, wider)
        self._unconfirmed = []
