"""A stream-ordered cache of pinned or device memory."""

from collections import defaultdict, deque

from tensorbind.errors import DeviceOutOfMemoryError
from tensorbind.locks import SafeLock
from tensorbind.memory.cuda.context import driver
from tensorbind.memory.cuda.stream import Fence, wait_for_all
from tensorbind.place import Place

_SMALLEST_BLOCK = 512
_MOST_BUSY_PINNED_BLOCKS = 8


def _size_class(nbytes: int) -> int:
    """`nbytes` rounded up to one of four steps per doubling, which wastes under a fifth of a block."""
    step = max(_SMALLEST_BLOCK, 1 << max(0, (nbytes - 1).bit_length() - 3))
    return max(_SMALLEST_BLOCK, -(-nbytes // step) * step)


class Block:
    """Memory on loan from a CachingAllocator. It goes back, with its fences, when the last holder does."""

    __slots__ = ("_home", "address", "fences", "size")

    def __init__(self, home: "_FreeList", address: int, size: int, fences: set[Fence]) -> None:
        self._home = home
        self.address = address
        self.size = size
        self.fences = fences

    def __del__(self) -> None:
        if hasattr(self, "fences"):  # Unless `__init__` was interrupted.
            self._home.append((self.address, self.fences))


_FreeList = deque[tuple[int, set[Fence]]]


class CachingAllocator:
    def __init__(self, place: Place) -> None:
        self.reserved = 0
        self._driver = driver()
        self._place = place
        self._free: defaultdict[int, _FreeList] = defaultdict(deque)
        # Every block's fences, whoever has the block. See Note [Cycles].
        self._fences: dict[int, set[Fence]] = {}
        self._lock = SafeLock()

    def allocate(self, nbytes: int) -> Block:
        """An uninitialised block. Work by its last holder may still be queued; its fences say so."""
        size = _size_class(nbytes)
        with self._lock:
            free = self._free[size]
            address, fences = free.popleft() if self._worth_reusing(free) else (self._reserve(size), set())
            self._fences[address] = fences
        return Block(free, address, size, fences)

    def trim(self) -> int:
        """Give every cached block back to the driver, and count the bytes. Blocks until they are idle."""
        with self._lock:
            before = self.reserved
            for size, free in list(self._free.items()):
                while free:
                    address, fences = free.popleft()
                    wait_for_all(fences)
                    del self._fences[address]
                    self._driver.free(self._place, address)
                    self.reserved -= size
            return before - self.reserved

    def _worth_reusing(self, free: _FreeList) -> bool:
        if not free or self._place.is_cuda:
            return bool(free)
        # A stream can queue behind a busy block, but the host would have to stop and wait for it.
        return len(free) >= _MOST_BUSY_PINNED_BLOCKS or all(fence.is_done() for fence in list(free[0][1]))

    def _reserve(self, size: int) -> int:
        try:
            address = self._driver.allocate(self._place, size)
        except DeviceOutOfMemoryError:
            self.trim()
            try:
                address = self._driver.allocate(self._place, size)
            except DeviceOutOfMemoryError:
                raise DeviceOutOfMemoryError(
                    f"Out of {self._place} memory: {size:,} bytes were asked for, and tensors already hold "
                    f"{self.reserved:,}. Use a smaller batch, drop results that you no longer need, or call "
                    "try_shrink_memory()."
                ) from None
        self.reserved += size
        return address


_allocators: dict[Place, CachingAllocator] = {}


def allocator_for(place: Place) -> CachingAllocator:
    driver().check_device(place.device_id)
    if place not in _allocators:
        _allocators.setdefault(place, CachingAllocator(place))
    return _allocators[place]


def trim_caches() -> int:
    """Give cached pinned and device memory back to the driver, and count the bytes. Blocks."""
    return sum(allocator.trim() for allocator in list(_allocators.values()))
