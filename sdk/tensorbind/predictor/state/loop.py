"""Feeding results back. Nothing is copied: the input takes the result's buffer in place of its own."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from tensorbind.errors import ArgumentError, ConfigError, ShapeError
from tensorbind.graph.state_plan import Piece, StatePlan
from tensorbind.predictor import feeding
from tensorbind.predictor.rows import Block, Row, Rows, gathered, reordered, truncated
from tensorbind.predictor.state.saving import check_is_mapping
from tensorbind.predictor.state.sizes import InputSizes
from tensorbind.predictor.state.slot import StateSlot
from tensorbind.predictor.workspace import StateValues, Workspace
from tensorbind.runtime.table import Outputs
from tensorbind.state.saved import LENGTHS, SavedState
from tensorbind.tensor.copying import read_array
from tensorbind.tensor.region import Region


class StateLoop:
    def __init__(self, slots: Mapping[str, StateSlot], sizes: InputSizes, workspace: Workspace) -> None:
        self.slots = slots
        self.views: Mapping[str, Any] = {}
        self._sizes = sizes
        self._workspace = workspace
        self.reset()

    def to_feed(self) -> StateValues:
        """The state that the next run reads, with any piece that is unset as it starts."""
        state = self._workspace.state
        if state.key is not None:
            return state
        return StateValues(dict(self._pieces()))

    def check_batch(self, state: StateValues) -> None:
        for name, region in state.regions.items():
            if region:
                self.slots[name].check_batch(region)

    def after(self, before: StateValues, outputs: Outputs) -> StateValues:
        """The state that a run leaves, for its commit. Raises if the next run could not take it."""
        if outputs.next_state is None:
            regions = {name: outputs[slot.pair.output] for name, slot in self.slots.items()}
            for name, slot in self.slots.items():
                if slot.pair.held and (kept := before.regions[name]) and kept.nbytes:
                    regions[name] = kept
                elif not slot.pair.held:
                    _check_shape(slot, before.regions[name], regions[name])
                regions[name].storage.is_state = True
            outputs.next_state = StateValues(regions)
        state: StateValues = outputs.next_state
        return state

    def get(self) -> SavedState:
        return SavedState({name: read_array(piece, self._workspace.stream) for name, piece in self._pieces()})

    def set(self, state: Mapping[str, Any]) -> None:
        check_is_mapping(state)
        if LENGTHS in state:
            raise ArgumentError(
                "This state has a length for each row, which only state='auto' keeps. Load it with that, and "
                "truncate_state() or reorder_state() to rows of one length first."
            )
        for name in state:
            feeding.find(self.slots, name, "state input")
        if missing := [name for name in self.slots if name not in state]:
            raise ArgumentError(f"The state lacks {missing}. Give all of it, or write to one input's handle.")
        feeding.fill(self.slots, state, self._workspace)

    def reset(self) -> None:
        self._workspace.state = StateValues(dict.fromkeys(self.slots))
        for slot in self.slots.values():
            slot.set_lod(())

    def reorder(self, order: Any, plan: Callable[[], StatePlan]) -> None:
        pieces = plan().pieces
        self._take(pieces, reordered(pieces, self._rows(pieces), order))

    def truncate(self, length: Any) -> None:
        pieces = [replace(slot.pair.as_piece(), row_axis=None) for slot in self.slots.values()]
        rows = truncated(pieces, self._rows(pieces), length)
        self._take(pieces, rows) if any(row.block for row in rows) else self.reset()

    def lengths(self, plan: Callable[[], StatePlan]) -> list[int]:
        return [row.length for row in self._rows(plan().pieces)]

    def shrink(self) -> int:
        """Its buffers are the runner's."""
        return 0

    def close(self) -> None:
        """`reset` has let go of all."""

    def _rows(self, pieces: list[Piece]) -> Rows:
        if not any(self._workspace.state.regions.values()):
            return ()
        regions = dict(self._pieces())
        sizes = {regions[p.input].shape[p.row_axis] for p in pieces if p.row_axis is not None} or {1}
        if len(sizes) > 1:
            raise ShapeError(f"The pieces of the state have {sorted(sizes)} rows. Give them one batch size.")
        lengths = [regions[p.input].shape[p.length_axis or 0] for p in pieces if p.kind == "grows"] or [0]
        block = Block(regions, sizes.pop(), min(lengths))
        return tuple(Row(block, place, block.length) for place in range(block.size))

    def _take(self, pieces: list[Piece], rows: Rows) -> None:
        regions = gathered(pieces, rows, self._workspace.stream).regions
        for region in regions.values():
            region.storage.is_state = True
        self._workspace.state = StateValues(dict(regions))

    def _pieces(self) -> Iterator[tuple[str, Region]]:
        find = cache(self._sizes.find)
        return ((name, slot.feed(find)) for name, slot in self.slots.items())


def _check_shape(slot: StateSlot, fed: Region | None, result: Region) -> None:
    assert fed is not None
    pair, before, after = slot.pair, fed.shape, result.shape
    if (axis := pair.grows) is not None and len(before) == len(after):
        before, after = before[:axis] + before[axis + 1 :], after[:axis] + after[axis + 1 :]
    stays_empty = pair.assumed_growing and axis is not None and result.shape[axis : axis + 1] == (0,)
    if before == after and not stays_empty:
        return
    if (pair.assumed_fixed or stays_empty) and fed.shape == slot.guessed:
        raise ConfigError(
            f"state: output {pair.output!r} has shape {list(result.shape)}, but its input started as "
            f"{list(fed.shape)}, which was a guess. Give the first shape and the axis that grows: "
            f"{{{pair.output!r}: {{'input': {pair.input!r}, 'shape': [...], 'grows': axis}}}}."
        )
    slot.spec.check_shape(result.shape, f"{slot.subject}, which is fed output {pair.output!r},")
