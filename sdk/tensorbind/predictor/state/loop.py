"""Feeding results back. Nothing is copied: the input takes the result's buffer in place of its own."""

from collections.abc import Mapping
from typing import Any

from tensorbind.errors import ArgumentError, ConfigError
from tensorbind.predictor import feeding
from tensorbind.predictor.inputs import InputHandle
from tensorbind.predictor.outputs import OutputHandle
from tensorbind.predictor.state.pairs import Pair
from tensorbind.predictor.state.slot import StateHandle
from tensorbind.state.saved import SavedState
from tensorbind.tensor.region import Region
from tensorbind.tensor.shapes import Shape


class StateLoop:
    def __init__(
        self, pairs: list[Pair], inputs: dict[str, InputHandle], outputs: Mapping[str, OutputHandle]
    ) -> None:
        """Puts a StateHandle in `inputs` for each pair."""
        self.pairs = pairs
        fed = {pair.input for pair in pairs}
        others = {name: handle for name, handle in inputs.items() if name not in fed}
        self._handles = {pair.input: StateHandle(inputs[pair.input], pair, others) for pair in pairs}
        inputs.update(self._handles)
        for pair in pairs:
            outputs[pair.output]._is_state = True

    def advance(self, results: Mapping[str, Region]) -> None:
        """Take a successful run's results as the state: all of them, or on an error none."""
        for handle in self._handles.values():
            result, axis = results[handle._pair.output], handle._pair.grows
            before, after = handle._region.shape if handle._region else None, result.shape
            if before is not None and axis is not None and len(before) == len(after):
                before, after = before[:axis] + before[axis + 1 :], after[:axis] + after[axis + 1 :]
            if before != after:
                _check_new_shape(handle, result)
        self.take(results)

    def take(self, results: Mapping[str, Region]) -> None:
        """`advance`, for results whose shapes are known to fit."""
        for handle in self._handles.values():
            handle._region, handle._shared = results[handle._pair.output], False

    def layout(self) -> list[tuple[int, Shape] | None]:
        """The address and shape of each piece of state. None for one that is yet to be made."""
        regions = (handle._region for handle in self._handles.values())
        return [None if region is None else (region.address, region.shape) for region in regions]

    def initial_feeds(self, others: Mapping[str, InputHandle]) -> dict[str, Region]:
        return {name: handle._initial(others) for name, handle in self._handles.items()}

    def get(self) -> SavedState:
        return SavedState({name: handle.copy_to_cpu() for name, handle in self._handles.items()})

    def set(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping):
            raise ArgumentError(f"A state is a dict of arrays, but this is a {type(state).__name__}.")
        for name in state:
            feeding.find(self._handles, name, "state input")
        if missing := [name for name in self._handles if name not in state]:
            raise ArgumentError(f"The state lacks {missing}. Give all of it, or write to one input's handle.")
        feeding.fill(self._handles, state)

    def reset(self) -> None:
        for handle in self._handles.values():
            handle.unset()


def _check_new_shape(handle: StateHandle, result: Region) -> None:
    pair = handle._pair
    first = handle._feed().shape
    if pair.assumed_fixed and first == handle._guessed and first != result.shape:
        raise ConfigError(
            f"state: output {pair.output!r} has shape {list(result.shape)}, but its input started as "
            f"{list(first)}, which was a guess. Give the first shape and the axis that grows: "
            f"{{{pair.output!r}: {{'input': {pair.input!r}, 'shape': [...], 'grows': axis}}}}."
        )
    handle._spec.check_shape(result.shape, f"{handle._subject}, which is fed output {pair.output!r},")
