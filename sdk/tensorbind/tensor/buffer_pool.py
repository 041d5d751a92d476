"""Memory that one input or output uses again and again."""

import math
import sys

from tensorbind.dtypes import DataType
from tensorbind.memory.storage import Storage
from tensorbind.place import CPU, Place
from tensorbind.tensor.region import Region
from tensorbind.tensor.shapes import Shape

# A loop that holds its last result needs two. One that also feeds it back as state can need three.
_MOST_BUFFERS = 3
_GROWTH = 1.5


def _references(regions: list[Region], index: int) -> int:
    return sys.getrefcount(regions[index]) + sys.getrefcount(regions[index].storage)


# Measured, because interpreters differ in the temporary references that they count.
_UNHELD = _references([Region.allocate(DataType.UINT8, (), CPU)], 0)


class BufferPool:
    """Hands out a buffer only while nothing else holds it. See Note [Holding]."""

    def __init__(self, dtype: DataType, place: Place) -> None:
        self.dtype = dtype
        self.place = place
        self._regions: list[Region] = []

    def take(self, shape: Shape) -> Region:
        """Packed memory with stale contents. It is the caller's until the last reference to it goes."""
        regions = self._regions
        for index in range(len(regions)):
            if _references(regions, index) == _UNHELD:
                if regions[index].shape != shape:
                    regions[index] = self._refit(regions[index].storage, shape)
                return regions[index]
        regions.append(Region.allocate(self.dtype, shape, self.place))
        del regions[:-_MOST_BUFFERS]
        return regions[-1]

    def keep(self, region: Region) -> Region:
        """Take over packed memory from elsewhere, in place of the idle buffers. No copy."""
        self.shrink()
        self._regions.append(region)
        del self._regions[:-_MOST_BUFFERS]
        return region

    def shrink(self) -> int:
        """Drop the buffers that nothing holds, and count their bytes."""
        regions = self._regions
        idle = [index for index in range(len(regions)) if _references(regions, index) == _UNHELD]
        return sum(regions.pop(index).storage.capacity for index in reversed(idle))

    def _refit(self, storage: Storage, shape: Shape) -> Region:
        nbytes = math.prod(shape) * self.dtype.itemsize
        if nbytes > storage.capacity:
            storage = Storage.allocate(max(nbytes, int(storage.capacity * _GROWTH)), self.place)
        return Region(storage, self.dtype, shape)
