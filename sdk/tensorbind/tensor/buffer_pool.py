"""Memory that one input or output uses again and again."""

import math
from collections import Counter
from collections.abc import Callable

import numpy as np

from tensorbind.bounded import BoundedDict
from tensorbind.dtypes import DataType
from tensorbind.memory.storage import Storage, is_held
from tensorbind.place import Place
from tensorbind.tensor.region import Region
from tensorbind.tensor.shapes import Shape

# A loop that holds its last result needs two. One that also feeds it back as state can need three.
_MOST_BUFFERS = 3
_MOST_SHAPES = 64
_GROWTH = 1.5


class _Buffer:
    __slots__ = ("bytes", "look_up", "regions", "storages")

    def __init__(self, storage: Storage) -> None:
        storage.track_holders()
        self.storages = (storage,)  # In the form that `is_held` takes.
        self.bytes = storage.private_bytes() if storage.place.kind == "cpu" else None
        self.regions = BoundedDict[Shape, Region](_MOST_SHAPES)
        self.look_up = self.regions.get


class BufferPool:
    """Hands out a buffer only while nothing holds it. See Note [Holding].

    It adds its allocations to `counts`, and tells `on_drop` of each buffer before it lets go of it.
    """

    __slots__ = ("_buffers", "_counts", "_on_drop", "dtype", "place")

    def __init__(
        self,
        dtype: DataType,
        place: Place,
        counts: Counter[str],
        on_drop: Callable[[Storage], object] = lambda _: None,
    ) -> None:
        self.dtype = dtype
        self.place = place
        self._counts = counts
        self._on_drop = on_drop
        self._buffers: list[_Buffer] = []

    def take(self, shape: Shape) -> Region:
        """Packed memory with stale contents. It is the caller's until the last reference to it goes."""
        return self.reserve(shape).pinned()

    def reserve(self, shape: Shape) -> Region:
        """Like `take`, but the Region is not a holder, so the next call may hand its memory out again."""
        for buffer in self._buffers:
            if not is_held(buffer.storages):
                return buffer.look_up(shape) or self._lay_out(buffer, shape)
        return self._lay_out(self._allocate(math.prod(shape) * self.dtype.itemsize), shape)

    def keep(self, storage: Storage, shape: Shape) -> Region:
        """Take over packed memory from elsewhere, in place of the idle buffers, and reserve it. No copy."""
        self.shrink()
        return self._lay_out(self._add(storage), shape)

    def shrink(self) -> int:
        """Drop the buffers that nothing holds, and count their bytes."""
        idle = [buffer for buffer in self._buffers if not is_held(buffer.storages)]
        for buffer in idle:
            self._drop(buffer)
        return sum(buffer.storages[0].capacity for buffer in idle)

    def _lay_out(self, buffer: _Buffer, shape: Shape) -> Region:
        region = Region(buffer.storages[0], self.dtype, shape)
        if region.nbytes > (capacity := region.storage.capacity):
            self._drop(buffer)
            buffer = self._allocate(max(region.nbytes, int(capacity * _GROWTH)))
            region = Region(buffer.storages[0], self.dtype, shape)
        region.pin = None
        if buffer.bytes is not None:
            region.array = np.ndarray(shape, self.dtype.dtype, buffer.bytes)
        buffer.regions.put(shape, region)
        return region

    def _allocate(self, nbytes: int) -> _Buffer:
        self._counts["allocations"] += 1
        return self._add(Storage.allocate(nbytes, self.place))

    def _add(self, storage: Storage) -> _Buffer:
        if len(self._buffers) >= _MOST_BUFFERS:
            self._drop(self._buffers[0])
        self._buffers.append(_Buffer(storage))
        return self._buffers[-1]

    def _drop(self, buffer: _Buffer) -> None:
        self._on_drop(buffer.storages[0])
        self._buffers.remove(buffer)
