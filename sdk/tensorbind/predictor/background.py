"""`run_async`: a run that finishes on a thread of the predictor's own."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any

from tensorbind.predictor.executor import Executor
from tensorbind.predictor.guard import in_flight


class RunFuture(Future[Any]):
    """A run that has started. `asyncio.wrap_future` and `concurrent.futures.wait` accept it."""

    def __init__(self, stop: Callable[[], None]) -> None:
        super().__init__()
        self._stop = stop
        self.set_running_or_notify_cancel()

    def cancel(self) -> bool:
        """Ask the run to stop. As for any running future this gives False; `result` tells how it ended."""
        if not self.done():
            self._stop()
        return False


class Background:
    def __init__(self) -> None:
        self._worker: ThreadPoolExecutor | None = None
        self._running: RunFuture | None = None
        self._ending = threading.Lock()

    def start(self, cycle: Executor, timeout: float | None, *, as_arrays: bool) -> RunFuture:
        """Begin a run under the guard, and block the guard until it ends."""
        launch: Callable[[], Any] = partial(cycle.launch, *cycle.begin(), timeout)
        control = cycle.guard.control
        future = RunFuture(partial(control.stop, control.runs))
        # Graphs belong to the calling thread, so it queues the work, and the worker only awaits the event.
        if cycle.session.place.is_cuda:
            try:
                launch = partial(tuple, launch())
            except Exception as error:
                future.set_exception(error)
                return future
        self._worker = self._worker or ThreadPoolExecutor(1, "tensorbind-run")
        self._running = future
        cycle.guard.block(in_flight)
        self._worker.submit(self._complete, cycle, launch, as_arrays, future)
        return future

    def stop(self) -> None:
        """Cancel the run in flight, if any, and block until it has ended."""
        with self._ending:
            future = self._running
        if future is not None:
            future.cancel()
            wait([future])

    def close(self) -> None:
        if self._worker is not None:
            self._worker.shutdown(wait=False)

    def _complete(
        self, cycle: Executor, launch: Callable[[], Any], as_arrays: bool, future: RunFuture
    ) -> None:
        settle: Callable[[], None]
        try:
            cycle.finish(*launch())
            settle = partial(future.set_result, cycle.results(as_arrays=as_arrays))
        except BaseException as error:
            settle = partial(future.set_exception, error)
        # First, so that whoever the future wakes finds the predictor free.
        with self._ending:
            self._running = cycle.guard.obstacle = None
        settle()
