"""The slot of a piece of state."""

import dataclasses
from typing import Any, NoReturn

import numpy as np

from tensorbind.errors import ShapeError, SharingError
from tensorbind.graph.specs import TensorSpec
from tensorbind.place import Place
from tensorbind.predictor.inputs import InputSlot
from tensorbind.predictor.state.pairs import Pair
from tensorbind.predictor.state.sizes import Find, InputSizes
from tensorbind.predictor.workspace import Workspace
from tensorbind.tensor.copying import copy_region, write_array
from tensorbind.tensor.region import Region
from tensorbind.tensor.shapes import Shape


class StateSlot(InputSlot):
    """Its data lies in the workspace's state, where a run's commit replaces it.

    That memory is the last run's result, which others may hold, so every write goes to a new buffer.
    """

    __slots__ = ("_sizes", "guessed", "pair")

    def __init__(
        self, spec: TensorSpec, workspace: Workspace, home: Place, pair: Pair, sizes: InputSizes
    ) -> None:
        super().__init__(dataclasses.replace(spec, optional=True), workspace, home, "State input")
        self.pair = pair
        self.guessed: Shape | None = None
        self.plain_dtype = None
        self._sizes = sizes

    @property
    def region(self) -> Region | None:
        return self.workspace.state.regions.get(self.name)

    @property
    def pending(self) -> Shape | None:
        return self.workspace.state.pending.get(self.name)

    @property
    def shared(self) -> bool:
        return self.workspace.state.shared.get(self.name, False)

    def replace(self, region: Region | None, pending: Shape | None = None, shared: bool = False) -> None:
        held = region and region.pinned()  # So that a write which is rolled back has not overwritten it.
        space, name = self.workspace, self.name
        if region and not shared:
            region.storage.is_state = True
        state = space.state.draft()
        # No call comes between these. See Note [Interrupts].
        state.regions[name], state.pending[name], state.shared[name] = held, pending, shared
        space.state = state
        if region and shared:
            space.moved[self.index] = region.address, region.address + region.nbytes

    def checkpoint(self) -> Any:
        return self.region, self.pending, self.shared

    def roll_back(self, checkpoint: Any) -> None:
        if checkpoint != self.checkpoint():
            self.replace(*checkpoint)

    def check_batch(self, region: Region) -> None:
        """Refuse state of another batch size than the inputs', which the model would broadcast."""
        for axis, dim in self.pair.follows:
            if (found := self._sizes.find(dim)) and region.shape[axis : axis + 1] != (found[0],):
                raise ShapeError(
                    f"{self.subject} has shape {list(region.shape)}, but input {found[1]!r} needs size "
                    f"{found[0]} on its axis {axis}. Call reset_state() when the batch size changes, or "
                    "set_state() with state of the new size."
                )

    def feed(self, find: Find | None = None) -> Region:
        """The state, or before the first run the initial state, sized by the other inputs as they are now."""
        if (region := self.region) is not None:
            return region.pinned()
        if self.pending is not None:
            raise self.not_filled()
        find = find or self._sizes.find
        self.guessed = tuple(
            dim if isinstance(dim, int) else (find(dim) or (1,))[0] for dim in self.pair.initial
        )
        region = self._pool.take(self.guessed)
        region.storage.is_state = True
        write_array(region, np.full(self.guessed, self.pair.fill, region.dtype.dtype), self.stream)
        return region

    def read(self) -> Region:
        return self.feed().read_only()

    def write(self) -> Region:
        if self.pending is not None:
            region = self.prepare(self._size_to_write(), self.element())
            write_array(region, np.zeros(region.shape, region.dtype.dtype), self.stream)
        else:
            present = self.feed()
            region = self.prepare(present.shape, present.dtype)
            copy_region(region, present, self.stream)
        return region.pinned()

    def write_at(self, place: Place | None) -> NoReturn:
        raise SharingError(
            f"{self.subject} moves to another buffer with each run, so it has no lasting view. "
            "Set it with copy_from_cpu() or set_state()."
        )
