"""One predictor of a pool, with the thread that works it."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from tensorbind.errors import ClosedError, ConcurrentUseError, UsageError
from tensorbind.pool.request_queue import Request
from tensorbind.predictor import Predictor
from tensorbind.predictor.loan import end_loan, lend, reset_for_reuse
from tensorbind.process import start_daemon

T = TypeVar("T")

_this_thread = threading.local()


@dataclass(frozen=True, slots=True)
class Prediction:
    """Work that is one `predict`. That replaces every input, so one may follow another with no reset."""

    inputs: Mapping[str, Any]
    timeout: float | None

    def __call__(self, predictor: Predictor) -> dict[str, Any]:
        return predictor.predict(self.inputs, timeout=self.timeout)


def call_on_loan(function: Callable[[Predictor], T], member: Predictor) -> T:
    """A caller's `function`, on a predictor that is its own until it returns."""
    lent = lend(member)
    try:
        result = function(lent)
        end_loan(lent)
    except BaseException:  # Also for an interrupt inside the first `end_loan`.
        end_loan(lent)
        raise
    return result


def current_worker() -> "Worker | None":
    """The worker whose own thread this is, in a function or callback that it runs."""
    return getattr(_this_thread, "worker", None)


def try_closing(predictor: Predictor) -> bool:
    """False if another thread is in one of the predictor's calls."""
    try:
        predictor.close()
    except ConcurrentUseError:
        return False
    return True


class Worker:
    """It is idle, or has one request. Only whoever serves that request then touches the predictor."""

    def __init__(self, index: int, predictor: Predictor) -> None:
        self.index = index
        self.predictor = predictor
        self.request: Request | None = None
        self.retired = False
        self._only_predicted = True
        # True to look for work, and False to end the thread.
        self._wakeups: SimpleQueue[bool] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def start_thread(self, when_done: Callable[[Request], object]) -> None:
        """Start the thread unless it runs. Raises RuntimeError if the system has no more."""
        if self._thread is None:
            self._thread = start_daemon(f"tensorbind-pool-{self.index}", partial(self._work, when_done))

    def wake(self) -> None:
        self._wakeups.put(True)

    def ready(self) -> Predictor:
        """The predictor, with nothing left on it by its last user."""
        self._only_predicted = False
        try:
            reset_for_reuse(self.predictor)
        except UsageError:  # That user left a run going.
            spoiled, self.predictor = self.predictor, self.clone()
            try_closing(spoiled)
        return self.predictor

    def perform(self, work: Callable[[Predictor], T]) -> T:
        """`work(predictor)`, in the calling thread. A caller's function comes inside `call_on_loan`."""
        predicts = isinstance(work, Prediction)
        predictor = self.predictor if predicts and self._only_predicted else self.ready()
        self._only_predicted = False
        result = work(predictor)
        self._only_predicted = predicts
        return result

    def clone(self) -> Predictor:
        """Another predictor with this worker's weights. Any thread may call it."""
        while True:
            predictor = self.predictor
            try:
                return predictor.clone()
            except ClosedError:
                if self.predictor is predictor:  # Otherwise `ready` has just replaced it.
                    raise

    def interrupt(self, error: BaseException) -> None:
        """Fail the work in hand, and ask its run to stop."""
        if (request := self.request) is not None and not request.is_lease:
            request.fail(error)
            self.predictor.cancel()

    def retire(self) -> None:
        """Close the predictor and end the thread."""
        try:
            try_closing(self.predictor)
        finally:
            self.stop_thread()
            self.retired = True

    def stop_thread(self) -> None:
        """Takes no lock, so the garbage collector may call it."""
        self._wakeups.put(False)

    def join(self, timeout: float) -> None:
        if self._thread is not None:
            self._thread.join(timeout)

    def _work(self, when_done: Callable[[Request], object]) -> None:
        _this_thread.worker = self
        while self._wakeups.get():
            request = self.request
            if request is not None and self._complete(request):
                when_done(request)
                request.release()
            del request  # Or an idle thread would keep the last result alive.
        self.stop_thread()  # An interrupted start can leave a second thread.

    def _complete(self, request: Request) -> bool:
        """False if there was nothing to do, as after a second wakeup for one request."""
        work, request.work = request.work, None
        if work is None:
            return False
        try:
            request.succeed(self.perform(work))
        except BaseException as error:
            request.fail(error)
            del request, work  # The error's traceback holds this frame.
        return True


class PlainWorker(Worker):
    """For work that tidies up after itself. Its `predictor` is anything with `cancel` and `close`."""

    def perform(self, work: Callable[[Any], T]) -> T:
        return work(self.predictor)
