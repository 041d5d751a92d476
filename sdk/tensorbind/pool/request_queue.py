"""The queue: who waits, and which member serves whom. It runs nothing itself."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Generator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, Generic, TypeVar

from tensorbind.errors import ClosedError
from tensorbind.predictor import Predictor

T = TypeVar("T")

CLOSED = "The pool is closed. Make a new PredictorPool."


class WorkItem(Future[T], Generic[T]):
    """A place in the line, and the future of its outcome.

    One with no `work` asks for a loan: its result is the index of the member that is lent.
    """

    def __init__(
        self, line: "RequestQueue", work: Callable[[Predictor], T] | None, owner: object = None
    ) -> None:
        super().__init__()
        self._line = line
        self.work = work
        # Keeps the pool, and so its threads, alive until the work is done.
        self.owner = owner

    def cancel(self) -> bool:
        # Only a ticket that has left the line can be cancelled, so a member never receives a cancelled one.
        if self._line.withdraw(self):
            self.work = self.owner = None
            super().cancel()
            self.set_running_or_notify_cancel()
        return self.cancelled()

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio

        return asyncio.wrap_future(self).__await__()

    def fail(self, error: BaseException) -> None:
        """Set the error, unless there is an outcome already."""
        with suppress(InvalidStateError):
            self.set_exception(error)


class RequestQueue:
    """Tickets are served in the order in which they came. Every method may be called from any thread.

    No future with a caller's callbacks is completed under the lock.
    """

    def __init__(self, members: int, capacity: int) -> None:
        self.capacity = capacity
        self.closed = False
        # Re-entrant, because the garbage collector may end an abandoned `map`, which withdraws its tickets,
        # in the middle of any method here.
        self._lock = threading.RLock()
        # A stack, so that light traffic stays on one member, whose buffers are in the cache.
        self._idle = list(reversed(range(members)))
        self._queued: OrderedDict[WorkItem[Any], None] = OrderedDict()
        self._outside: OrderedDict[WorkItem[Any], Future[None]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._queued)

    def take_idle(self) -> int | None:
        """A member that has nothing to do, if there is one. Then nobody is waiting."""
        with self._lock:
            return self._idle.pop() if self._idle else None

    def enter(self, ticket: WorkItem[Any]) -> int | Future[None] | None:
        """The member that must serve the ticket now, or None if it was queued.

        If the queue is full, a future that completes when the ticket gets in or is turned away.
        """
        with self._lock:
            if self.closed:
                raise ClosedError(CLOSED)
            if self._idle:
                return self._idle.pop()
            if len(self._queued) < self.capacity:
                self._queued[ticket] = None
                return None
            admitted = self._outside[ticket] = Future()
            admitted.set_running_or_notify_cancel()
            return admitted

    def next_for(self, member: int) -> WorkItem[Any] | bool:
        """The ticket that a free member must serve. With none: whether the member stays in service."""
        with self._lock:
            if (first := _pop_first(self._queued)) is not None:
                self._admit()
                return first[0]
            if not self.closed:
                self._idle.append(member)
            return not self.closed

    def withdraw(self, ticket: WorkItem[Any], *, only_outside: bool = False) -> bool:
        """Take a waiting ticket out. False if it is not waiting."""
        with self._lock:
            if self._outside.pop(ticket, None) is not None:
                return True
            if only_outside or ticket not in self._queued:
                return False
            del self._queued[ticket]
            self._admit()
            return True

    def close(self) -> list[int]:
        """Turn away all but the queued work. Returns the idle members, which leave service."""
        with self._lock:
            self.closed = True
            idle, self._idle = self._idle, []
            outside, self._outside = self._outside, OrderedDict()
            loans = [ticket for ticket in list(self._queued) if ticket.work is None]
            for ticket in loans:
                del self._queued[ticket]
        for admitted in outside.values():
            admitted.set_exception(ClosedError(CLOSED))
        for ticket in [*loans, *outside]:
            ticket.fail(ClosedError(CLOSED))
        return idle

    def clear(self) -> list[WorkItem[Any]]:
        """Take every queued ticket out."""
        with self._lock:
            tickets, self._queued = list(self._queued), OrderedDict()
        return tickets

    def _admit(self) -> None:
        if (first := _pop_first(self._outside)) is not None:
            ticket, admitted = first
            self._queued[ticket] = None
            admitted.set_result(None)


def _pop_first(waiting: OrderedDict[WorkItem[Any], T]) -> tuple[WorkItem[Any], T] | None:
    try:
        return waiting.popitem(last=False) if waiting else None
    except KeyError:
        return None
