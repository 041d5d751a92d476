"""The input handle of a piece of state."""

import dataclasses
from collections.abc import Mapping
from typing import NoReturn

import numpy as np

from tensorbind.errors import SharingError
from tensorbind.place import PlaceLike
from tensorbind.predictor.inputs import InputHandle
from tensorbind.predictor.state.pairs import Pair
from tensorbind.tensor.copying import copy_region, write_array
from tensorbind.tensor.region import Region
from tensorbind.tensor.shapes import Shape


class StateHandle(InputHandle):
    """Its memory is the last run's result, which others may hold, so every write goes to a new buffer."""

    _role = "State input"

    def __init__(self, plain: InputHandle, pair: Pair, others: Mapping[str, InputHandle]) -> None:
        spec = dataclasses.replace(plain._spec, optional=True)
        super().__init__(spec, plain._guard, plain._device, plain._stream, plain.place())
        self._pair = pair
        self._others = others
        self._guessed: Shape | None = None

    def mutable_data(self, place: PlaceLike | None = None) -> NoReturn:
        raise SharingError(
            f"{self._subject} moves to another buffer with each run, so it has no lasting view. "
            "Set it with copy_from_cpu() or set_state()."
        )

    def _initial(self, others: Mapping[str, InputHandle]) -> Region:
        """The state before the first run, sized by the other inputs as they are now."""
        shapes = [(h._spec.shape or [], shape) for h in others.values() if (shape := h._known_shape())]
        sizes = {dim: size for dims, shape in shapes for dim, size in zip(dims, shape, strict=False)}
        sizes[None] = next((shape[0] for dims, shape in shapes if not dims or type(dims[0]) is not int), 1)
        shape = tuple(dim if isinstance(dim, int) else abs(sizes.get(dim, 1)) for dim in self._pair.initial)
        self._guessed = shape
        region = self._buffers.take(shape)
        write_array(region, np.full(shape, self._pair.fill, region.dtype.dtype), self._stream)
        return region

    def _feed(self) -> Region:
        if self._region is None and self._pending is None:
            return self._initial(self._others)
        region: Region = super()._feed()
        return region

    def _read(self) -> Region:
        return self._feed().read_only()

    def _write(self) -> Region:
        if self._pending is not None:
            return super()._write()
        present = self._feed()
        region = self._prepare(present.shape, present.dtype)
        copy_region(region, present, self._stream)
        return region

    def _may_overwrite(self) -> bool:
        return False

    def _replace(self, region: Region | None, *, shared: bool = False) -> None:
        super()._replace(region, shared=shared)
        self._host = None
