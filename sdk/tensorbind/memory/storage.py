"""Storage: an address, a capacity, a place and an owner.

Note [Holding]. Whatever can reach the bytes keeps their owner alive, so memory is freed with its last user.
A buffer that is used again and again must also know when no user can see it. For that it has a `pin`: an
object to which each user keeps a reference, and nothing else does. Every array and every new Region takes the
pin by itself. Only a BufferPool makes Regions without it, for the predictor's own bookkeeping, and those
must pass through `pinned()` or `read_only()` before a user gets them.
"""

import ctypes
import weakref
from collections.abc import Callable, Iterable
from sys import getrefcount

import numpy as np

from tensorbind.dtypes import Array
from tensorbind.errors import OutOfMemoryError
from tensorbind.memory.cuda.allocator import allocator_for
from tensorbind.memory.cuda.stream import Fence, Stream, utility_stream, wait_for_all
from tensorbind.place import CPU, Place
from tensorbind.process import Process, this_process

_HOST_ALIGNMENT = 64
_addressof = ctypes.addressof
_from_buffer: Callable[[Array], ctypes.c_char] = ctypes.c_char.from_buffer  # type: ignore[assignment]


class Storage:
    """A range of memory that never moves."""

    __slots__ = (
        "__weakref__",
        "_bytes",
        "address",
        "capacity",
        "external_users",
        "fences",
        "is_state",
        "owner",
        "pin",
        "place",
        "readonly",
        "windows",
    )

    def __init__(
        self, address: int, capacity: int, place: Place, owner: object, readonly: bool = False
    ) -> None:
        self.address = address
        self.capacity = capacity
        self.place = place
        self.owner = owner
        self.readonly = readonly
        # See Note [Exports].
        self.is_state = False
        self.pin: object = None
        self._bytes: Array | None = None
        # See Note [Ordering].
        self.fences: set[Fence] = set()
        # One entry for each other library that can reach the bytes. It makes a stream wait for that library.
        self.external_users: dict[int, Callable[[Stream], object]] = {}
        # The arrays over pinned memory that have been handed out.
        self.windows: weakref.WeakSet[object] | None = weakref.WeakSet() if place.kind == "pinned" else None

    @classmethod
    def allocate(cls, nbytes: int, place: Place = CPU, *, clean: bool = False) -> "Storage":
        """New, uninitialised memory, or on the CPU with `clean` zeros.

        Even an empty Storage has an address, which onnxruntime insists on.
        """
        if place.kind != "cpu":
            block = allocator_for(place).allocate(nbytes)
            storage = cls(block.address, block.size, place, block)
            storage.fences = block.fences
            return storage
        try:
            memory = (np.zeros if clean else np.empty)(nbytes + _HOST_ALIGNMENT, np.uint8)
        except MemoryError:
            raise OutOfMemoryError(
                f"Out of host memory: {nbytes:,} bytes were asked for. Use a smaller shape."
            ) from None
        start = address_of(memory)
        return cls(start + -start % _HOST_ALIGNMENT, nbytes, place, memory)

    @classmethod
    def allocate_aligned(cls, nbytes: int, place: Place, alignment: int) -> "Storage":
        """Like `allocate`, at an address that is a multiple of `alignment`."""
        whole = cls.allocate(nbytes + alignment - 1, place)
        storage = cls(whole.address + -whole.address % alignment, nbytes, place, whole.owner)
        storage.fences = whole.fences
        return storage

    @classmethod
    def adopt(cls, address: int, capacity: int, place: Place, release: Callable[[], object]) -> "Storage":
        """Memory that is now ours. `release` is called once, after its last holder and its queued work."""
        storage = cls(address, capacity, place, None)
        storage.owner = _Foreign(None, storage.fences, release)
        return storage

    @classmethod
    def borrow(
        cls, address: int, capacity: int, place: Place, owner: object, *, readonly: bool = False
    ) -> "Storage":
        """Somebody else's memory, not copied. `owner` is kept until our queued work on it is done."""
        storage = cls(address, capacity, place, owner, readonly=readonly)
        if place.kind != "cpu":
            storage.owner = _Foreign(owner, storage.fences)
        return storage

    def track_holders(self) -> None:
        """Make `is_held` work from now on. On the host the pin is an array, so its views hold it for free."""
        on_host = self.place.kind == "cpu"
        self.pin = _window((self.owner,), self.address, self.capacity, False) if on_host else object()

    def wait(self) -> None:
        """Block until no queued work uses the bytes, be it ours or another library's."""
        if self.external_users:
            stream = utility_stream(self.place.device_id)
            stream.mark(stream.claim(self), self)
        if self.fences:
            wait_for_all(self.fences)

    def sync_if_external(self) -> None:
        """Block for our queued work if somebody who cannot see our fences can reach the bytes."""
        if self.fences and (self.external_users or self.windows or isinstance(self.owner, _Foreign)):
            wait_for_all(self.fences)

    def private_bytes(self) -> Array:
        """Like `as_bytes`, but kept for the next call and not counted as a holder. It must never escape."""
        if self._bytes is None:
            self._bytes = _window((self.owner,), self.address, self.capacity, not self.readonly)
        return self._bytes

    def as_bytes(
        self, start: int = 0, size: int | None = None, *, writable: bool = True, holder: object = None
    ) -> Array:
        """Some of the bytes, as a uint8 array that holds this Storage, and `holder`. No copy, no wait.

        Its `base` leads to no other bytes, which in a reused buffer are those of earlier runs.
        """
        size = self.capacity - start if size is None else size
        array = _window((self, self.pin, holder), self.address + start, size, writable and not self.readonly)
        if self.windows is not None:
            self.windows.add(array.base)
        return array

    def holders(self) -> int:
        """How many objects hold a buffer that has a pin, counted as `is_held` does. See Note [Holding]."""
        return getrefcount(self.pin) - 2


def is_held(storages: Iterable[Storage]) -> bool:
    """Whether a user can see any of these buffers. See Note [Holding]."""
    for storage in storages:  # noqa: SIM110 - a generator would cost a tenth of a small run.
        # The two are the Storage's reference and this call's. The pin is in no variable here, so neither a
        # tracer's copy of the variables nor an interpreter that borrows their references changes the count.
        if getrefcount(storage.pin) != 2:
            return True
    return False


def address_of(array: Array) -> int:
    try:  # Four times as fast, where it works.
        return _addressof(_from_buffer(array))
    except (TypeError, ValueError, BufferError):
        return int(array.ctypes.data)


def _window(holder: object, address: int, size: int, writable: bool) -> Array:
    return np.asarray(_Window(holder, address, size, writable))


class _Window:
    __slots__ = ("__array_interface__", "__weakref__", "holder")

    def __init__(self, holder: object, address: int, size: int, writable: bool) -> None:
        self.holder = holder
        # NumPy refuses address 0, which other libraries give to empty tensors.
        data = address or _HOST_ALIGNMENT, not writable
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": data}


class _Foreign:
    """The owner of memory whose allocator cannot see our streams, and would reuse it under them."""

    def __init__(self, kept: object, fences: set[Fence], release: Callable[[], object] | None = None) -> None:
        self._kept = kept
        # See Note [Cycles].
        weakref.finalize(self, _release_when_idle, release, fences, this_process()).atexit = False


def _release_when_idle(release: Callable[[], object] | None, fences: set[Fence], process: Process) -> None:
    if not process.forked:  # A forked child's copy of the object does not own the memory.
        wait_for_all(fences)
        if release is not None:
            release()
