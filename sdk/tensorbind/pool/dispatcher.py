"""Assigns queued requests to idle workers, and closes them.

A caller's thread can be interrupted anywhere: see Note [Interrupts]. So each step here may be repeated, and
repeating it completes it. A caller that is interrupted calls `end` or `withdraw`, and no worker is lost.
"""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from tensorbind.errors import ClosedError, UsageError
from tensorbind.locks import SafeLock
from tensorbind.pool.request_queue import Request, RequestQueue
from tensorbind.pool.worker import Worker, current_worker, try_closing
from tensorbind.predictor import Predictor
from tensorbind.process import this_process

CLOSED = "The pool is closed. Make a new PredictorPool."
# How long a cancelled run gets to notice. onnxruntime looks between one operator and the next.
STOP_SECONDS = 2.0
_POLL_SECONDS = 0.002


class Dispatcher:
    """Any thread may call any method. With `grows`, a request that finds no idle worker gets a new one."""

    def __init__(
        self, predictors: list[Any], max_queue: int, *, grows: bool = False, kind: type[Worker] = Worker
    ) -> None:
        self.workers = [kind(index, predictor) for index, predictor in enumerate(predictors)]
        self.queue = RequestQueue(max_queue)
        self.closed = False
        self._grows = grows
        # Re-entrant, because the garbage collector may end an abandoned `map`, which withdraws its requests,
        # in the middle of any method here. No caller's callback runs under it.
        self._lock = SafeLock()
        self._refused: dict[Request, Exception] = {}
        self._retrieved: dict[int, Predictor] = {}
        self._process = this_process()

    def __len__(self) -> int:
        """How many requests are queued."""
        with self._lock:
            return len(self.queue.queued)

    def is_own_thread(self) -> bool:
        return current_worker() in self.workers

    def enter(self, request: Request) -> None:
        """Give a request a worker, or else a place in the queue, or else a place outside it."""
        self._check_process()
        with self._lock:
            if self.closed:
                raise ClosedError(CLOSED)
            if self._grows and self._idle_worker() is None:
                self.workers.append(Worker(len(self.workers), self.workers[0].clone()))
            self.queue.add(request)
            self._assign()
        self._tidy()

    def end(self, request: Request) -> None:
        """Take back a request's worker, or its place if it has none yet."""
        if self._process.forked:
            return
        with self._lock:
            self.queue.remove(request)
            if (worker := request.worker) is not None:
                worker.request = request.worker = None
            self._assign()
        self._tidy()

    def withdraw(self, request: Request, *, only_outside: bool = False) -> bool:
        """Take a request out unless it has a worker. Whether it is now out, and will never get one."""
        with self._lock:
            if not request.was_assigned and not (only_outside and request in self.queue.queued):
                self.queue.remove(request)
            self._assign()
            is_out = not request.was_assigned and request not in self.queue
        self._tidy()
        return is_out

    def take_along(self, pick: Callable[[list[Request]], list[Request]]) -> list[Request]:
        """Take out those that `pick` chooses of the queued requests, for the calling worker to serve."""
        with self._lock:
            taken = []
            for request in pick(list(self.queue.queued)) if self.queue.queued else ():
                # The garbage collector may have withdrawn it since, or an interrupt left it after its turn.
                if request in self.queue.queued and not request.was_assigned:
                    request.was_assigned = True
                    taken.append(request)
                    self.queue.remove(request)
                    request.wake()
            self.queue.first()
            return taken

    def is_waiting(self, request: Request) -> bool:
        """Whether a request's caller still waits: for a worker, or else for room in the queue."""
        with self._lock:
            return request in (self.queue if request.waits_for_worker else self.queue.outside)

    def wait(self, request: Request, timeout: float | None) -> None:
        """Block while the request `is_waiting`, for at most `timeout` seconds."""
        if not request.was_assigned:
            wakeups: SimpleQueue[None] = SimpleQueue()
            request.wake = partial(wakeups.put, None)
            deadline = time.monotonic() + (threading.TIMEOUT_MAX / 2 if timeout is None else timeout)
            with suppress(Empty):
                while self.is_waiting(request):
                    wakeups.get(timeout=max(deadline - time.monotonic(), 0))

    async def wait_async(self, request: Request, timeout: float | None) -> None:
        import asyncio

        loop, changed = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # The loop has closed, so nobody waits.
                loop.call_soon_threadsafe(changed.set)

        if self.is_waiting(request):
            request.wake = wake
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    while self.is_waiting(request):
                        await changed.wait()
                        changed.clear()

    def retrieve(self, index: int) -> Predictor:
        """A lasting clone of a worker's predictor. The queue would refill that one under its user."""
        self._check_process()
        with self._lock:
            if self.closed:
                raise ClosedError(CLOSED)
            if index not in self._retrieved:
                self._retrieved[index] = self.workers[index].clone()
            return self._retrieved[index]

    def close(self, timeout: float | None) -> None:
        """Take no more work, give what was taken `timeout` seconds, then fail and cancel the rest."""
        if self._process.forked:
            return
        # A worker cannot wait for itself. The queue drains, and each worker retires after it.
        if self.is_own_thread():
            self._turn_away(lambda request: request.is_lease)
            return
        try:
            self._turn_away(lambda request: request.is_lease)
            deadline = time.monotonic() + (math.inf if timeout is None else timeout)
            while time.monotonic() < deadline and not self._is_finished():
                time.sleep(_POLL_SECONDS)
        finally:
            self._stop()

    def stop_threads(self) -> None:
        """For a pool that was dropped with no work in hand."""
        for worker in self.workers:
            worker.stop_thread()

    def _check_process(self) -> None:
        if self._process.forked:
            raise ClosedError(
                "This pool belongs to the process that this one was forked from. "
                "Make a PredictorPool in each process."
            )

    def _idle_worker(self) -> Worker | None:
        # Always the first, so that light traffic stays on one worker, whose buffers are in the cache.
        for worker in self.workers:
            if worker.request is None:
                return worker
        return None

    def _assign(self) -> None:
        while request := self.queue.first():
            if not request.was_assigned:
                if (worker := self._idle_worker()) is None:
                    return
                if not request.is_lease and not self._has_thread(worker, request):
                    continue
                # Checked again, with no call before the assignment, as the garbage collector may have run.
                if worker.request is not None or request.was_assigned or request not in self.queue.queued:
                    continue
                worker.request, request.worker, request.was_assigned = request, worker, True
            request.wake()
            if request.worker is not None and not request.is_lease:
                request.worker.wake()
            self.queue.remove(request)

    def _has_thread(self, worker: Worker, request: Request) -> bool:
        try:
            worker.start_thread(self.end)
        except RuntimeError as error:
            self._refuse(
                request, UsageError(f"The pool cannot start a thread: {error}. Make the pool smaller.")
            )
            return False
        return True

    def _refuse(self, request: Request, error: Exception) -> None:
        self._refused[request] = error
        self.queue.remove(request)

    def _tidy(self) -> None:
        """What must be done outside the lock: fail the refused requests, and retire the idle workers."""
        if self._refused:
            for request, error in self._refused.copy().items():
                request.fail(error)
                request.wake()
                request.release()
                self._refused.pop(request, None)
        if self.closed:
            for worker in self.workers:
                with self._lock:
                    is_done = worker.request is None and not worker.retired and not self.queue.queued
                if is_done:
                    worker.retire()

    def _turn_away(self, unwanted: Callable[[Request], bool], reason: str = CLOSED) -> None:
        with self._lock:
            self.closed = True
            for request in [*self.queue.outside, *filter(unwanted, list(self.queue.queued))]:
                self._refuse(request, ClosedError(reason))
        self._tidy()

    def _is_finished(self) -> bool:
        """Whether all is closed. A lent worker counts only while requests wait behind it."""
        with self._lock:
            retrieved = list(self._retrieved.values())
        lent = [] if len(self) else [w for w in self.workers if (request := w.request) and request.is_lease]
        closed = [try_closing(predictor) for predictor in retrieved]
        return all(closed) and all(worker.retired or worker in lent for worker in self.workers)

    def _stop(self) -> None:
        dropped = "The pool closed before this request was done. To wait for it, call close(timeout=None)."
        self._turn_away(lambda _: True, dropped)
        deadline = time.monotonic() + STOP_SECONDS
        # Again and again, since a cancellation that comes just before a run starts does not stop it.
        while not self._is_finished() and time.monotonic() < deadline:
            for worker in self.workers:
                worker.interrupt(ClosedError(dropped))
            for predictor in self._retrieved.values():
                predictor.cancel()
            time.sleep(_POLL_SECONDS)
        for worker in self.workers:
            if worker.retired:
                worker.join(max(0.0, deadline - time.monotonic()))
