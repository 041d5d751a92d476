"""Streams and fences.

Note [Ordering]. Each Storage lists the fences behind which work on it is still queued. Work is queued through
`submit`: it calls `claim` first, so that the stream waits for those fences, and `mark` afterwards, which
replaces them with its own. Whoever touches the bytes from the host calls `Storage.wait`.

Note [Cycles]. The garbage collector finalises everything in a dead cycle, in any order, and a finalised
Fence gives its event away. So a set of fences that must outlast its Storage is also held from outside: by the
allocator, or by a `weakref.finalize`, whose callback runs before any `__del__` in the cycle.
"""

from __future__ import annotations

import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, Protocol

from tensorbind.errors import ArgumentError, DeviceError
from tensorbind.memory.cuda.context import driver

LEGACY_STREAM = 1
PER_THREAD_STREAM = 2
# A handle is a pointer. A small number is somebody's stream index, and would crash the driver.
_ADDRESSES = range(0x1000, 1 << 64)

# Each of these three is by device.
_spare_events: defaultdict[int, deque[int]] = defaultdict(deque)
_spare_streams: defaultdict[int, deque[int]] = defaultdict(deque)
_utility_streams: dict[int, Stream] = {}
# By handle, the streams that cannot be destroyed while we hold them.
_kept_alive: weakref.WeakValueDictionary[int, Stream] = weakref.WeakValueDictionary()


class Memory(Protocol):
    """What a stream needs to know of a Storage."""

    fences: set[Fence]
    external_users: dict[int, Callable[[Stream], object]]


class Fence:
    """A point in a stream's queue, backed by an event."""

    __slots__ = ("_driver", "_spares", "device", "event", "passed", "stream")

    def __init__(self, stream: Stream) -> None:
        self._driver = stream.driver
        self._spares = _spare_events[stream.device]
        self.device = stream.device
        self.stream = stream.key
        self.passed = False
        try:
            self.event = self._spares.pop()
        except IndexError:
            self.event = self._driver.create_event(self.device)
        self._driver.record(self.device, stream.handle, self.event)

    def is_done(self) -> bool:
        self.passed = self.passed or self._driver.is_done(self.device, self.event)
        return self.passed

    def wait(self) -> None:
        """Block until the stream gets here."""
        if not self.passed:
            self._driver.wait(self.device, self.event)
            self.passed = True

    def hold_back(self, stream: Stream) -> None:
        self._driver.enqueue_wait(stream.device, stream.handle, self.event)

    def __del__(self) -> None:
        # Waits that are already queued refer to the old recording, so the event is free for another.
        if hasattr(self, "event"):
            self._spares.append(self.event)


class DeviceFence(Fence):
    """The end of all work on a GPU, for a stream that we cannot name. Only the host can await it."""

    __slots__ = ()

    def __init__(self, device: int) -> None:
        self.device = device
        self.stream = None
        self.passed = False

    def is_done(self) -> bool:
        return self.passed

    def wait(self) -> None:
        if not self.passed:
            driver().synchronize(self.device)
            self.passed = True

    def hold_back(self, stream: Stream) -> None:
        self.wait()


class Stream:
    """A CUDA stream. Ours are never destroyed, only reused, so another library may keep the handle."""

    _spares: deque[int] | None = None

    def __init__(self, device: int, handle: int, owner: object = None) -> None:
        self.driver = driver()
        self.device = device
        self.handle = handle
        # The per-thread handle names another stream on each thread, so it never counts as the same one.
        self.key = None if handle == PER_THREAD_STREAM else (device, handle)
        self._owner = owner

    @classmethod
    def create(cls, device: int) -> Stream:
        """A stream of our own, which the default stream does not order."""
        driver().check_device(device)
        spares = _spare_streams[device]
        try:
            stream = cls(device, spares.pop())
        except IndexError:
            stream = cls(device, driver().create_stream(device))
        stream._spares = spares
        _kept_alive[stream.handle] = stream
        return stream

    @classmethod
    def wrap(cls, device: int, stream: Any) -> Stream:
        """Borrow a PyTorch, CuPy or cuda.core stream, or a raw handle. 0 is the default stream."""
        driver().check_device(device)
        if isinstance(stream, Stream):
            handle, its_device = stream.handle, stream.device
        else:
            protocol = getattr(stream, "__cuda_stream__", None)
            handle = (
                protocol()[1] if protocol else getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
            )
            its_device = getattr(stream, "device_index", getattr(stream, "device_id", device))
        if type(handle) is not int or not (0 <= handle <= PER_THREAD_STREAM or handle in _ADDRESSES):
            raise ArgumentError(
                f"{stream!r} is not a CUDA stream. Pass a PyTorch or CuPy stream, or its raw handle."
            )
        if its_device not in (device, -1):
            raise DeviceError(
                f"The stream belongs to cuda:{its_device}, but the work is on cuda:{device}. "
                f"Pass a stream of cuda:{device}."
            )
        wrapped = cls(device, handle or LEGACY_STREAM, stream)
        if type(stream) is not int and handle in _ADDRESSES:
            return _kept_alive.setdefault(handle, wrapped)
        return wrapped

    def lasting(self) -> Stream | None:
        """This stream in a form that any thread may use later, or None if its owner may destroy it."""
        return self if self.handle == LEGACY_STREAM else _kept_alive.get(self.handle)

    def wait_for(self, fence: Fence) -> None:
        """Make later work wait for `fence`. It blocks only for a DeviceFence."""
        if not fence.passed and (self.key is None or fence.stream != self.key):
            fence.hold_back(self)

    def follow(self, other: Stream) -> None:
        """Make later work wait for all that `other` has queued so far. Does not block."""
        self.wait_for(Fence(other))

    def submit(self, queue_work: Callable[[], object], *storages: Memory) -> Fence:
        """Queue work that uses `storages`. Even if it fails or is interrupted, it gets its fence."""
        awaited = self.claim(*storages)
        try:
            queue_work()
            return self.mark(awaited, *storages)
        except BaseException:
            self.mark(awaited, *storages)
            raise

    def claim(self, *storages: Memory) -> list[Fence]:
        """Order later work after all use of `storages`. Pass the result to `mark`. See Note [Ordering]."""
        awaited: dict[Fence, None] = {}
        for storage in storages:
            for order_after_user in list(storage.external_users.values()):
                order_after_user(self)
            for fence in list(storage.fences):
                if fence not in awaited:
                    self.wait_for(fence)
                    awaited[fence] = None
        return list(awaited)

    def mark(self, awaited: list[Fence], *storages: Memory) -> Fence:
        """Note that the work queued since `claim` uses `storages`."""
        fence, replaced = Fence(self), set(awaited)
        for storage in storages:
            storage.fences.add(fence)
            storage.fences.difference_update(storage.fences & replaced)
        return fence

    def synchronize(self) -> None:
        """Block until all that is queued so far is done."""
        Fence(self).wait()

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def __repr__(self) -> str:
        return f"Stream(cuda:{self.device}, {self.handle:#x})"

    def __del__(self) -> None:
        if self._spares is not None:
            self._spares.append(self.handle)


def utility_stream(device: int) -> Stream:
    """The stream for work on tensors that were given none."""
    driver()  # It refuses a forked child.
    if device not in _utility_streams:
        _utility_streams.setdefault(device, Stream.create(device))
    return _utility_streams[device]


def wait_for_all(fences: set[Fence]) -> None:
    """Block until `fences` have passed, and forget them."""
    for fence in list(fences):
        fence.wait()
        fences.discard(fence)
