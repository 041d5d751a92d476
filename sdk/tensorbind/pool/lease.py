"""Which members the caller holds, so that waiting for itself is an error and not a hang."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from tensorbind.errors import UsageError
from tensorbind.pool.request_queue import RequestQueue
from tensorbind.pool.worker import on_pool_thread


@dataclass
class _Loan:
    line: RequestQueue | None
    thread: int


# The thread alone does not tell the holder: web frameworks enter a block on a worker, which then goes on to
# other requests in other contexts. The block may end in another context too, so the variable is never reset.
_loans: ContextVar[tuple[_Loan, ...]] = ContextVar("tensorbind_loans", default=())


@contextmanager
def holding(line: RequestQueue) -> Iterator[None]:
    """Record that the caller has a member of `line` for the block."""
    loan = _Loan(line, threading.get_ident())
    _loans.set((*(each for each in _loans.get() if each.line is not None), loan))
    try:
        yield
    finally:
        loan.line = None


def check_can_wait(line: RequestQueue, size: int, needed: int = 1) -> None:
    """Raise if `needed` of the `size` members cannot come free while the caller waits."""
    thread = threading.get_ident()
    held = on_pool_thread(line) + sum(each.line is line and each.thread == thread for each in _loans.get())
    if held + needed > size and not line.closed:
        raise UsageError(
            f"This thread holds {held} of the pool's {size} predictors, so the call would wait for itself. "
            "Use the predictor that you hold, or make the call after giving it back."
        )
