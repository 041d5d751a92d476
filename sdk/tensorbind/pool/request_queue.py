"""The requests that wait for a worker, and their bounded FIFO queue."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from tensorbind.predictor import Predictor


def _nobody() -> None:
    pass


class Request:
    """Asks for a worker: to do `work` on the worker's own thread, or as a lease to be lent it."""

    is_lease = False
    waits_for_worker = False
    """Whether its caller waits until it has a worker, and not only until it is in the queue."""
    priority: float = 0
    """Lower numbers are served first."""
    work: Callable[[Predictor], Any] | None = None
    worker: Any = None
    """The Worker that it has now."""
    was_assigned = False
    wake: Callable[[], object] = staticmethod(_nobody)
    """Called when its place may have changed. It may be called more than once for one change."""

    def succeed(self, result: Any) -> None:
        """Take what `work` gave."""

    def fail(self, error: BaseException) -> None:
        """Take an error, unless there is an outcome already."""

    def release(self) -> None:
        """Called last, once the worker has gone on to other things."""


class RequestQueue:
    """At most `capacity` requests are queued. Later ones wait outside, in order, for room.

    The caller holds a lock. A change that was interrupted is completed by the next call.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.queued: OrderedDict[Request, None] = OrderedDict()
        self.outside: OrderedDict[Request, None] = OrderedDict()

    def __contains__(self, request: Request) -> bool:
        return request in self.queued or request in self.outside

    def add(self, request: Request) -> None:
        if self.outside or len(self.queued) >= self.capacity:
            self.outside[request] = None
        else:
            self._enqueue(request)

    def remove(self, request: Request) -> None:
        self.queued.pop(request, None)
        self.outside.pop(request, None)

    def first(self) -> Request | None:
        """The next to be served, after letting in those that there is room for."""
        while self.outside and len(self.queued) < self.capacity and (request := _first(self.outside)):
            request.wake()
            self._enqueue(request)
            self.outside.pop(request, None)
        return _first(self.queued)

    def _enqueue(self, request: Request) -> None:
        last = _first(reversed(self.queued))
        self.queued[request] = None
        if last is not None and last.priority > request.priority:
            for later in [other for other in self.queued if other.priority > request.priority]:
                self.queued.move_to_end(later)


def _first(requests: Any) -> Request | None:
    for request in requests:
        return request  # type: ignore[no-any-return]
    return None
