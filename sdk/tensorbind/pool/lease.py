"""The loan of a worker to the caller's own thread."""

import threading
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from tensorbind.errors import QueueFullError, UsageError
from tensorbind.pool.dispatcher import Dispatcher
from tensorbind.pool.request_queue import Request
from tensorbind.pool.worker import Worker
from tensorbind.predictor import Predictor
from tensorbind.predictor.loan import end_loan, lend

# The thread alone does not tell the holder: web frameworks enter a block on a thread, which then goes on to
# other requests in other contexts. The block may end in another context too, so the variable is never reset.
_held: ContextVar[tuple["Lease", ...]] = ContextVar("tensorbind_leases", default=())


class _SureExit:
    """An `__exit__` that ends the lease even if an interrupt comes before its first line.

    A `with` statement looks `__exit__` up before it enters, and drops it once the block is over, however
    that happens. So the lease also ends when the callable that the statement got is dropped.
    """

    def __get__(self, lease: "Lease | None", owner: type) -> Callable[..., None]:
        if lease is None:
            return _exit
        bound = partial(_exit, lease)
        if not lease.thread:
            lease.watch = weakref.ref(bound, lambda _: lease.end())
        return bound


def _exit(lease: "Lease", *_: object) -> None:
    lease.end()


class Lease(Request):
    """`with Lease(...) as predictor`, or `take` and then `end`, which may be called again and again."""

    is_lease = waits_for_worker = True
    thread = 0
    watch: Any = None
    _lent: Predictor | None = None
    __exit__ = _SureExit()

    def __init__(self, dispatcher: Dispatcher, wait: float | None = None, owner: object = None) -> None:
        self._dispatcher = dispatcher
        self._wait = wait
        self._owner = owner
        self._error: BaseException | None = None
        self._has_ended = False

    def __enter__(self) -> Predictor:
        try:
            worker = self.take(recorded=True)
            # With no pool behind it the block is our own code, which keeps no handle.
            return worker.ready() if self._owner is None else self.predictor()
        except BaseException:
            self.end()
            raise

    def take(self, *, recorded: bool = False) -> Worker:
        """Block until a worker is free, or raise QueueFullError when the wait is over.

        `recorded` is for a lease under which the user's code runs, and might ask the pool for more.
        """
        self.thread = threading.get_ident()
        self._dispatcher.enter(self)
        if self.worker is None:
            if self._wait is None:
                check_can_wait(self._dispatcher)
            self._dispatcher.wait(self, self._wait)
        if recorded:
            _held.set((*(lease for lease in _held.get() if not lease._has_ended), self))
        return self._granted()

    async def take_async(self) -> Worker:
        self.thread = threading.get_ident()
        self._dispatcher.enter(self)
        await self._dispatcher.wait_async(self, self._wait)
        return self._granted()

    def predictor(self) -> Predictor:
        """The caller's own predictor over the worker that was taken. It raises once the lease has ended."""
        self._lent = lend(self.worker.ready())
        return self._lent

    def end(self) -> None:
        """Give the worker back, or stop waiting for one."""
        if self.thread and not self._has_ended:
            if self._lent is not None:
                end_loan(self._lent)
            self._dispatcher.end(self)
            # A context may keep this lease for long, and must not keep the model with it. And an interrupt
            # inside the watch's callback would be lost, so that is called only where it is needed.
            self._has_ended, self.watch, self._lent = True, None, None
            del self._dispatcher, self._owner

    def fail(self, error: BaseException) -> None:
        self._error = error

    def _granted(self) -> Worker:
        worker: Worker | None = self.worker
        if worker is not None:
            return worker
        self._dispatcher.withdraw(self)  # It also hands over the error of a lease that was refused.
        if self.worker is not None:
            return self._granted()
        raise self._error or none_came_free(self._dispatcher, self._wait)


def none_came_free(dispatcher: Dispatcher, wait: float | None) -> QueueFullError:
    return QueueFullError(
        f"None of the pool's {len(dispatcher.workers)} predictors came free in {wait:g} s. "
        "Wait longer, or raise the pool's size."
    )


def check_can_wait(dispatcher: Dispatcher, needed: int = 1) -> None:
    """Raise if `needed` workers cannot come free while the caller waits, because it holds them itself."""
    thread, size = threading.get_ident(), len(dispatcher.workers)
    leases = [lease for lease in _held.get() if lease.thread == thread and lease.worker in dispatcher.workers]
    held = dispatcher.is_own_thread() + len(leases)
    if held + needed > size and not dispatcher.closed:
        raise UsageError(
            f"This thread holds {held} of the pool's {size} predictors, so the call would wait for itself. "
            "Use the predictor that you hold, or make the call after giving it back."
        )
