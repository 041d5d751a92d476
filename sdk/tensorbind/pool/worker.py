"""One predictor of a pool, with the thread that works it."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

from tensorbind.errors import ClosedError, ConcurrentUseError, UsageError
from tensorbind.pool.request_queue import RequestQueue, WorkItem
from tensorbind.pool.reuse import Prediction, reset_for_reuse
from tensorbind.predictor import Predictor, create_predictor

T = TypeVar("T")

_this_thread = threading.local()


def on_pool_thread(line: RequestQueue) -> bool:
    """Whether the caller is a function or callback that a member of this line is running."""
    return getattr(_this_thread, "line", None) is line


def try_closing(predictor: Predictor) -> bool:
    """False if another thread is in one of the predictor's calls."""
    try:
        predictor.close()
    except ConcurrentUseError:
        return False
    return True


class Worker:
    """It is idle in the line, serving one ticket, or lent. Only whoever has it then touches the predictor."""

    def __init__(self, index: int, predictor: Predictor, line: RequestQueue) -> None:
        self.index = index
        self.predictor = predictor
        self.config = predictor.config()
        self.retired = threading.Event()
        self.lent = False
        self._line = line
        self._only_predicted = True
        self._serving: WorkItem[Any] | None = None
        self._mailbox: SimpleQueue[WorkItem[Any] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def serve(self, ticket: WorkItem[Any]) -> None:
        """Start on a ticket that has left the line. It does not block."""
        ticket.set_running_or_notify_cancel()
        if ticket.work is None:
            self.lent = True
            ticket.set_result(self.index)
            return
        if self._thread is None:
            # A daemon, because the interpreter joins other threads before it lets the pool close.
            thread = threading.Thread(target=self._work, name=f"tensorbind-pool-{self.index}", daemon=True)
            try:
                thread.start()
            except RuntimeError as error:
                ticket.fail(UsageError(f"The pool cannot start a thread: {error}. Make the pool smaller."))
                self.release()
                return
            self._thread = thread
        self._serving = ticket
        self._mailbox.put(ticket)

    def release(self) -> None:
        """Go on to the next ticket, or back to the line."""
        self.lent = False
        ticket = self._line.next_for(self.index)
        if isinstance(ticket, WorkItem):
            self.serve(ticket)
        elif not ticket:
            self.retire()

    def ready(self) -> Predictor:
        """The predictor, with nothing left on it by its last user."""
        self._only_predicted = False
        try:
            reset_for_reuse(self.predictor)
        except UsageError:  # That user closed it, or left a run going.
            spoiled, self.predictor = self.predictor, self.clone()
            try_closing(spoiled)
        return self.predictor

    def perform(self, work: Callable[[Predictor], T]) -> T:
        """`work(predictor)`, in the calling thread."""
        predicts = isinstance(work, Prediction)
        predictor = self.predictor if predicts and self._only_predicted else self.ready()
        self._only_predicted = False
        result = work(predictor)
        self._only_predicted = predicts
        return result

    def clone(self) -> Predictor:
        """Another predictor with this member's weights. Any thread may call it."""
        try:
            return self.predictor.clone()
        except ClosedError:
            return create_predictor(self.config)

    def interrupt(self, error: BaseException) -> None:
        """Fail the ticket being served, and ask its run to stop."""
        if (ticket := self._serving) is not None:
            ticket.fail(error)
            self.predictor.cancel()

    def retire(self) -> None:
        """Close the predictor and end the thread."""
        try:
            try_closing(self.predictor)
        finally:
            self.stop_thread()
            self.retired.set()

    def stop_thread(self) -> None:
        """Takes no lock, so the garbage collector may call it."""
        self._mailbox.put(None)

    def join(self, timeout: float) -> None:
        if self._thread is not None:
            self._thread.join(timeout)

    def _work(self) -> None:
        _this_thread.line = self._line
        while (ticket := self._mailbox.get()) is not None:
            self._complete(ticket)
            self._serving = None
            self.release()
            ticket.owner = None
            del ticket  # Or an idle thread would keep the last result alive.

    def _complete(self, ticket: WorkItem[Any]) -> None:
        work, ticket.work = ticket.work, None
        try:
            if work is not None and not ticket.done():
                ticket.set_result(self.perform(work))
        except BaseException as error:
            ticket.fail(error)
            del ticket, work  # The error's traceback holds this frame.
