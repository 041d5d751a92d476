"""Feeding results back. Nothing is copied: the input takes the result's buffer in place of its own."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from tensorbind.errors import ArgumentError, ConfigError
from tensorbind.predictor import feeding
from tensorbind.predictor.state.sizes import InputSizes
from tensorbind.predictor.state.slot import StateSlot
from tensorbind.predictor.workspace import StateValues, Workspace
from tensorbind.runtime.table import Outputs
from tensorbind.state.saved import SavedState
from tensorbind.tensor.copying import read_array
from tensorbind.tensor.region import Region


class StateLoop:
    def __init__(self, slots: Mapping[str, StateSlot], sizes: InputSizes, workspace: Workspace) -> None:
        self.slots = slots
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
                _check_shape(slot, before.regions[name], regions[name])
                regions[name].storage.is_state = True
            outputs.next_state = StateValues(regions)
        state: StateValues = outputs.next_state
        return state

    def get(self) -> SavedState:
        return SavedState({name: read_array(piece, self._workspace.stream) for name, piece in self._pieces()})

    def set(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping):
            raise ArgumentError(f"A state is a dict of arrays, but this is a {type(state).__name__}.")
        for name in state:
            feeding.find(self.slots, name, "state input")
        if missing := [name for name in self.slots if name not in state]:
            raise ArgumentError(f"The state lacks {missing}. Give all of it, or write to one input's handle.")
        feeding.fill(self.slots, state, self._workspace)

    def reset(self) -> None:
        self._workspace.state = StateValues(dict.fromkeys(self.slots))
        for slot in self.slots.values():
            slot.set_lod(())

    def _pieces(self) -> Iterator[tuple[str, Region]]:
        find = cache(self._sizes.find)
        return ((name, slot.feed(find)) for name, slot in self.slots.items())


def _check_shape(slot: StateSlot, fed: Region | None, result: Region) -> None:
    assert fed is not None
    pair, before, after = slot.pair, fed.shape, result.shape
    if (axis := pair.grows) is not None and len(before) == len(after):
        before, after = before[:axis] + before[axis + 1 :], after[:axis] + after[axis + 1 :]
    if before == after:
        return
    if pair.assumed_fixed and fed.shape == slot.guessed:
        raise ConfigError(
            f"state: output {pair.output!r} has shape {list(result.shape)}, but its input started as "
            f"{list(fed.shape)}, which was a guess. Give the first shape and the axis that grows: "
            f"{{{pair.output!r}: {{'input': {pair.input!r}, 'shape': [...], 'grows': axis}}}}."
        )
    slot.spec.check_shape(result.shape, f"{slot.subject}, which is fed output {pair.output!r},")
