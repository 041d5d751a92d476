"""A predictor's state under `state="auto"`: one row for each row of its inputs."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from tensorbind.config.base import brief
from tensorbind.errors import ArgumentError, ShapeError, SharingError
from tensorbind.graph.specs import TensorSpec
from tensorbind.graph.state_plan import Piece, StatePlan
from tensorbind.predictor.outputs import OutputSlot
from tensorbind.predictor.rows import FRESH, Rows, reordered, truncated
from tensorbind.predictor.state.saving import read_piece
from tensorbind.predictor.state.stepper import Span, Stepper
from tensorbind.predictor.workspace import StateValues, Workspace
from tensorbind.runtime.runner import Values
from tensorbind.runtime.table import Outputs
from tensorbind.state.saved import SavedState
from tensorbind.tensor.copying import read_array, region_of_array
from tensorbind.tensor.region import Region


def callers_inputs(plan: StatePlan, inputs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """The inputs that are not state. Those that are made or held are optional."""
    hidden = {
        *plan.fed_back().values(),
        *(name for name, role in plan.made.items() if role in ("ends", "total")),
    }
    optional = {*plan.made, *plan.first_only, *(piece.input for piece in plan.pieces)}
    return [
        dataclasses.replace(spec, optional=spec.optional or spec.name in optional)
        for spec in inputs
        if spec.name not in hidden
    ]


def real_tokens(stepper: Stepper, feeds: Values, rows: Rows) -> list[Span] | None:
    """Take a caller's mask out of `feeds`, and say which tokens it leaves in each row. None is all."""
    name = stepper.plan.input_for("mask")
    if name not in feeds:
        return None
    given, width = feeds.pop(name), stepper.tokens_in(feeds) or 0
    values = read_array(given, stepper.stream) if type(given) is Region else given
    if ((mask := values != 0) != values).any():
        raise ArgumentError(f"Input {name!r} must be 1 at each token and 0 at padding, or be left out.")
    if len(rows) == 1 and name not in stepper.plan.row_axes:
        if (mask != mask[:1]).any():
            raise ShapeError(
                f"The rows of input {name!r} differ, and a batch of a fixed size keeps one length. "
                "Export the model with a free batch size."
            )
        mask = mask[:1]
    earlier, new = mask[:, : mask.shape[1] - width], mask[:, mask.shape[1] - width :]
    lengths = [row.length for row in rows]
    if (
        len(mask) != len(rows)
        or mask.shape[1] < width
        or (earlier.size and earlier.sum(1).tolist() != lengths)
    ):
        raise ShapeError(
            f"Input {name!r} has shape {list(mask.shape)}, for {width} new token(s) after caches of the "
            f"lengths {brief(lengths)}. Give a mask of the new tokens alone, "
            "or leave it out if none is padding."
        )
    if new.all():
        return None
    spans = [(int(row.argmax()), int(row.sum())) for row in new]
    if stepper.plan.fixed_tokens not in (None, 1) or not all(
        row[start : start + count].all() for row, (start, count) in zip(new, spans, strict=True)
    ):
        raise ShapeError(f"Input {name!r} masks tokens in the middle of a step. Leave those tokens out.")
    return spans


class AutoState:
    def __init__(self, stepper: Stepper, workspace: Workspace) -> None:
        self._stepper, self._plan, self._workspace = stepper, stepper.plan, workspace
        self.slots: Mapping[str, Any] = {}
        self.views = {
            name: StateView(dataclasses.replace(stepper.specs[piece.input], name=name), piece, workspace)
            for piece in stepper.plan.pieces
            if piece.output
            for name in (piece.input, piece.output)
        }

    def step(self, feeds: Values) -> Outputs:
        """The outputs, with the state that they leave."""
        sizes = (
            (name, feeds[name].shape[axis]) for name, axis in self._plan.row_axes.items() if name in feeds
        )
        name, size = next(sizes, (next(iter(feeds), ""), 1))
        rows = self._workspace.state.rows
        rows = rows if any(row.block for row in rows) else (FRESH,) * size
        if len(rows) != size or not size:
            raise ShapeError(
                f"Input {name!r} has {size} rows, and the state has {len(rows) or 'to have at least 1'}. "
                "Call reset_state() when the batch size changes, or reorder_state() to keep some of the rows."
            )
        spans = real_tokens(self._stepper, feeds, rows)
        results, rows = self._stepper.step(rows, range(size), feeds, spans)
        outputs = Outputs(
            {n: value.unpinned() if type(value) is Region else value for n, value in results.items()}
        )
        outputs.next_state = StateValues({}, self._stepper.store.tidied(rows))
        return outputs

    def get(self) -> SavedState:
        return self._stepper.saved(self._workspace.state.rows)

    def set(self, state: Mapping[str, Any]) -> None:
        self._workspace.state = StateValues({}, self._stepper.restored(state))

    def reset(self) -> None:
        self._workspace.state = StateValues({})
        if "_stepper" in vars(self):  # A closed predictor may be closed again.
            self._stepper.store.release(wholly=False)

    def reorder(self, order: Any, _: object) -> None:
        self._workspace.state = StateValues(
            {}, reordered(self._plan.pieces, self._workspace.state.rows, order)
        )

    def truncate(self, length: Any) -> None:
        self._workspace.state = StateValues(
            {}, truncated(self._plan.pieces, self._workspace.state.rows, length)
        )

    def lengths(self, _: object) -> list[int]:
        return [row.length for row in self._workspace.state.rows]

    def shrink(self) -> int:
        if not self._workspace.state.rows:
            self._stepper.store.release(wholly=True)
        return self._stepper.maker.shrink()

    def close(self) -> None:
        vars(self).pop("_stepper", None)


class StateView(OutputSlot):
    """A piece of state, for reading. Each read is a copy, since a cache may be appended to in place."""

    __slots__ = ("_piece",)

    def __init__(self, spec: TensorSpec, piece: Piece, workspace: Workspace) -> None:
        super().__init__(spec, workspace, is_state=True)
        self._piece, self.subject = piece, f"State {spec.name!r}"

    @property
    def region(self) -> Region:
        array = read_piece(self._piece, self.spec, self.workspace.state.rows, self.stream)
        return region_of_array(array)

    def result(self) -> Region:
        return self.region

    def _refuse(self, *_: object, **__: object) -> Any:
        raise SharingError(f"{self.subject} is kept by state='auto'. Change it with set_state().")

    adopt = move = prepare = resize = set_lod = write = _refuse
