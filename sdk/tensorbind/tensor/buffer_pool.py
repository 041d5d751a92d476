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

# Of one size class. A loop that holds its last result needs two. One that also feeds it back can need three.
_MOST_BUFFERS = 3
_MOST_SHAPES = 64
_GROWTH = 1.5
_SMALLEST_CLASS = 16 << 10


def _size_class(nbytes: int) -> int:
    """The most that a buffer for so many bytes may have. Each class is four times the last."""
    limit = _SMALLEST_CLASS
    while limit < nbytes:
        limit *= 4
    return limit


class _Buffer:
    __slots__ = ("bytes", "capacity", "least", "look_up", "regions", "size_class", "storages")

    def __init__(self, storage: Storage) -> None:
        storage.track_holders()
        self.storages = (storage,)  # In the form that `is_held` takes.
        self.capacity, self.size_class = storage.capacity, _size_class(storage.capacity)
        self.least = 0 if self.size_class == _SMALLEST_CLASS else self.size_class // 4 + 1
        self.bytes = storage.private_bytes() if storage.place.kind == "cpu" else None
        self.regions = BoundedDict[Shape, Region](_MOST_SHAPES)
        self.look_up = self.regions.get


class BufferPool:
    """Hands out a buffer only while nothing holds it. See Note [Holding].

    A buffer serves one class of sizes, so that a small result which is kept holds no large buffer.
    It adds its allocations to `counts`, and tells `on_drop` of each buffer before it lets go of it.
    """

    __slots__ = ("_buffers", "_counts", "_largest", "_on_drop", "dtype", "place")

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
        self._largest = 0

    def take(self, shape: Shape) -> Region:
        """Packed memory with stale contents. It is the caller's until the last reference to it goes."""
        return self.reserve(shape).pinned()

    def reserve(self, shape: Shape) -> Region:
        """Like `take`, but the Region is not a holder, so the next call may hand its memory out again."""
        for buffer in self._buffers:
            if (region := buffer.look_up(shape)) and not is_held(buffer.storages):
                return region
        nbytes = math.prod(shape) * self.dtype.itemsize
        for buffer in self._buffers:
            if buffer.least <= nbytes <= buffer.capacity and not is_held(buffer.storages):
                return self._lay_out(buffer, shape)
        return self._lay_out(self._allocate(nbytes), shape)

    def keep(self, storage: Storage, shape: Shape) -> Region:
        """Take over packed memory from elsewhere, in place of the idle buffers, and reserve it. No copy."""
        self.shrink()
        return self._lay_out(self._add(storage), shape)

    def shrink(self) -> int:
        """Drop the buffers that nothing holds, and count their bytes."""
        idle = [buffer for buffer in self._buffers if not is_held(buffer.storages)]
        self._largest = 0
        for buffer in idle:
            self._drop(buffer)
        return sum(buffer.capacity for buffer in idle)

    def _allocate(self, nbytes: int) -> _Buffer:
        size_class, capacity = _size_class(nbytes), nbytes
        for buffer in self._buffers:
            if buffer.size_class == size_class and not is_held(buffer.storages):
                self._drop(buffer)
                capacity = min(max(nbytes, int(buffer.capacity * _GROWTH), self._largest), size_class)
                break
        if nbytes > self._largest:  # Or a value that grows would leave buffers of every class behind.
            self.shrink()
            self._largest = nbytes
        self._counts["allocations"] += 1
        # An array's `base` can show the spare room, which must not have what the process left there.
        return self._add(Storage.allocate(capacity, self.place, clean=capacity > nbytes))

    def _lay_out(self, buffer: _Buffer, shape: Shape) -> Region:
        region = Region(buffer.storages[0], self.dtype, shape)
        region.pin = None
        if buffer.bytes is not None:
            region.array = np.ndarray(shape, self.dtype.dtype, buffer.bytes)
        buffer.regions.put(shape, region)
        return region

    def _add(self, storage: Storage) -> _Buffer:
        added = _Buffer(storage)
        alike = [buffer for buffer in self._buffers if buffer.size_class == added.size_class]
        if len(alike) >= _MOST_BUFFERS:
            self._drop(alike[0])
        self._buffers.append(added)
        return added

    def _drop(self, buffer: _Buffer) -> None:
        self._on_drop(buffer.storages[0])
        self._buffers.remove(buffer)
