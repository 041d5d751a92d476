"""`run_async`: a run that finishes on a thread of the predictor's own."""

import threading
import weakref
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any

from tensorbind.futures import SafeFuture
from tensorbind.predictor.executor import Executor, Read
from tensorbind.predictor.guard import Guard, in_flight
from tensorbind.process import start_daemon
from tensorbind.runtime.control import RunControl


class RunFuture(SafeFuture[Any]):
    """A run that has started. `asyncio.wrap_future` and `concurrent.futures.wait` accept it."""

    def __init__(self, control: RunControl) -> None:
        super().__init__()
        self._control = control
        self.run = -1
        self.set_running_or_notify_cancel()

    def cancel(self) -> bool:
        """Ask the run to stop. As for any running future this gives False; `result` tells how it ended."""
        if not self.done():
            self._control.stop(self.run)
        return False


class Background:
    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._latest: weakref.ref[RunFuture] | None = None
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def start(self, future: RunFuture, executor: Executor, timeout: float | None, read: Read) -> None:
        """Begin a run from inside the guard, and block the guard until it ends."""
        guard, slots = executor.guard, executor.slots
        executor.begin()
        future.run = guard.control.runs
        slots.gather()  # Inputs that are not ready are the caller's error, not the future's.
        slots.check_lods()
        finish = partial(_compute_and_commit, executor, timeout, read)
        # Other libraries know only this thread's current stream, so it queues the work.
        if slots.workspace.device.is_cuda:
            try:
                finish = partial(executor.run, None, read, executor.compute(slots, timeout))
            except Exception as error:
                future.set_exception(error)
                return
        if self._thread is None:
            self._thread = start_daemon("tensorbind-run", partial(_work, self._jobs))
        job, latest = partial(_complete, finish, guard, future), weakref.ref(future)
        # These happen together. See Note [Interrupts].
        self._latest, guard.obstacle, guard.owner_thread = latest, in_flight, 0
        self._jobs.put(job)

    def stop(self, only: RunFuture | None = None) -> None:
        """Cancel the run in flight, if there is one and it is `only`, and block until it has ended."""
        future = None if self._latest is None else self._latest()
        if future is not None and only in (None, future):
            future.cancel()
            future.exception()

    def close(self) -> None:
        self._jobs.put(None)


def _compute_and_commit(executor: Executor, timeout: float | None, read: Read) -> Any:
    return executor.run(None, read, executor.compute(executor.slots, timeout))


def _work(jobs: SimpleQueue[Callable[[], None] | None]) -> None:
    while job := jobs.get():
        job()
        del job  # Or an idle thread would keep the predictor and its last result alive.
    jobs.put(None)  # An interrupted start can leave a second thread.


def _complete(finish: Callable[[], Any], guard: Guard, future: RunFuture) -> None:
    settle: Callable[[], None]
    try:
        settle = partial(future.set_result, finish())
    except BaseException as error:
        settle = partial(future.set_exception, error)
    guard.obstacle = None  # First, so that whoever the future wakes finds the predictor free.
    settle()
