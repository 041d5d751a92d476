"""The slot of a piece of state."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from tensorbind.errors import SharingError
from tensorbind.graph.specs import TensorSpec, named_sizes, resolve_axes
from tensorbind.place import Place
from tensorbind.predictor.inputs import InputSlot
from tensorbind.predictor.state.pairs import Pair
from tensorbind.predictor.workspace import Workspace
from tensorbind.tensor.copying import copy_region, write_array
from tensorbind.tensor.region import Region
from tensorbind.tensor.shapes import Shape


class StateSlot(InputSlot):
    """Its data lies in the workspace's state, where a run's commit replaces it.

    That memory is the last run's result, which others may hold, so every write goes to a new buffer.
    """

    __slots__ = ("_others", "guessed", "pair")

    def __init__(
        self, spec: TensorSpec, workspace: Workspace, home: Place, pair: Pair, others: Mapping[str, InputSlot]
    ) -> None:
        super().__init__(dataclasses.replace(spec, optional=True), workspace, home, "State input")
        self.pair = pair
        self.guessed: Shape | None = None
        self.plain_dtype = None
        self._others = others

    @property
    def region(self) -> Region | None:
        return self.workspace.state.regions.get(self.name)

    @property
    def pending(self) -> Shape | None:
        return self.workspace.state.pending.get(self.name)

    @property
    def shared(self) -> bool:
        return self.name in self.workspace.state.shared

    def replace(self, region: Region | None, pending: Shape | None = None, shared: bool = False) -> None:
        held = region and region.pinned()  # So that a write which is rolled back has not overwritten it.
        self.workspace.state = self.workspace.state.replaced(self.name, held, pending, shared)

    def checkpoint(self) -> Any:
        return self.workspace.state

    def roll_back(self, checkpoint: Any) -> None:
        self.workspace.state = checkpoint

    def feed(self) -> Region:
        """The state, or before the first run the initial state, sized by the other inputs as they are now."""
        if (region := self.region) is not None:
            return region.pinned()
        if self.pending is not None:
            raise self.not_filled()
        shapes = {name: shape for name, slot in self._others.items() if (shape := slot.known_shape())}
        specs = [self._others[name].spec for name in shapes]
        batches = (shapes[spec.name][0] for spec in specs if not spec.shape or type(spec.shape[0]) is not int)
        rows = next(batches, 1)
        free = [rows if dim is None else 1 for dim in self.pair.initial]
        self.guessed = tuple(map(abs, resolve_axes(self.pair.initial, named_sizes(specs, shapes), free)))
        region = self._pool.take(self.guessed)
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
