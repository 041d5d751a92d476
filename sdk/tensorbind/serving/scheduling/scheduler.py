"""Puts one model version's jobs through its pool's queue, in batches.

There is no batching delay. A request starts at once if a predictor is free, and a predictor that finishes
takes everything compatible that has gathered, so batches grow with the load and only with the load.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any

from tensorbind.bounded import BoundedDict
from tensorbind.errors import ClosedError
from tensorbind.pool.pool import PredictorPool, dispatcher_of
from tensorbind.pool.request_queue import Request
from tensorbind.predictor import Predictor
from tensorbind.serving.failures import RequestError, Status, for_client
from tensorbind.serving.protocol.messages import InferResponse
from tensorbind.serving.protocol.pieces import Scattered
from tensorbind.serving.scheduling.admission import batch_key
from tensorbind.serving.scheduling.execution import BatchRunner
from tensorbind.serving.scheduling.job import Job
from tensorbind.serving.statistics import Execution

# A run shorter than this costs less than the trip to another thread and back.
QUICK_NS = 400_000
_REMEMBERED_SHAPES = 1024

Settle = Callable[[list[Job], list[Execution]], None]


class _Queued(Request):
    """A job in the pool's queue. Whatever becomes of it, it is settled once, on the event loop."""

    def __init__(self, job: Job, settle: Settle) -> None:
        self.jobs: list[Job] | None = [job]
        """Its own, and then those that ran with it."""
        self.job, self.priority = job, job.priority
        self._executions: list[Execution] = []
        self._settle = settle

    def succeed(self, result: list[Execution]) -> None:
        self._executions = result

    def fail(self, error: BaseException) -> None:
        closed = RequestError("The server is shutting down.", Status.UNAVAILABLE)
        for job in self.jobs or ():
            job.outcome = job.outcome or (closed if isinstance(error, ClosedError) else for_client(error))

    def release(self) -> None:
        jobs, self.jobs, self.work = self.jobs, None, None
        if jobs:
            with suppress(RuntimeError):  # The loop has closed, so nobody waits.
                self.job.future.get_loop().call_soon_threadsafe(self._settle, jobs, self._executions)


class Scheduler:
    """Call it from the event loop. `settle` is called there too, once for every job."""

    def __init__(
        self,
        pool: PredictorPool,
        inline: Predictor | None,
        runner: BatchRunner,
        max_rows: int,
        settle: Settle,
    ) -> None:
        self._pool = pool
        self._dispatcher = dispatcher_of(pool)
        self._inline = inline
        self._runner = runner
        self._max_rows = max_rows
        self._settle = settle
        self._costs = BoundedDict[Hashable, float](_REMEMBERED_SHAPES)
        self._costs_lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._dispatcher.queue.queued)

    def submit(self, job: Job, timeout_microseconds: int) -> None:
        if self._inline is not None and self._is_quick(job):
            jobs = [job]
            self._settle(jobs, self._run(self._inline, jobs))
            return
        if job.joinable and self._runner.joins:
            job.batch_key = batch_key(job)
        queued = _Queued(job, self._settle)
        queued.work = partial(self._work, queued)
        if timeout_microseconds:
            expired = RequestError("The request's timeout expired in the queue.", Status.UNAVAILABLE)
            seconds = min(timeout_microseconds / 1e6, 1e6)
            job.timer = job.future.get_loop().call_later(seconds, self._withdraw, queued, expired)
        if job.request.sequence is None:
            job.future.add_done_callback(partial(self._abandon, queued))
        try:
            self._dispatcher.enter(queued)
        except ClosedError as error:
            queued.fail(error)
            queued.release()

    def _is_quick(self, job: Job) -> bool:
        cost = self._costs.get(job.shapes)
        if cost is None:
            return False
        if cost < QUICK_NS:
            return True
        # Bytes fresh from the socket are in this core's cache, so their copy costs more on another thread.
        return cost < 2 * QUICK_NS and any(type(data) is Scattered for data in job.inputs.values())

    def _abandon(self, queued: _Queued, future: "asyncio.Future[InferResponse]") -> None:
        if future.cancelled():
            self._withdraw(queued, RequestError("The client left.", Status.ABANDONED))

    def _withdraw(self, queued: _Queued, error: RequestError) -> None:
        if self._dispatcher.withdraw(queued):
            queued.fail(error)
            queued.release()

    def _work(self, first: _Queued, predictor: Predictor) -> list[Execution]:
        key, room = first.job.batch_key, self._max_rows - first.job.rows

        def fits(other: Any) -> bool:
            nonlocal room
            if other.job.rows > room or other.job.batch_key != key:
                return False
            room -= other.job.rows
            return True

        jobs = first.jobs = [first.job]
        for other in [] if key is None else self._dispatcher.take_along(fits):
            assert isinstance(other, _Queued)
            jobs.append(other.job)
            other.jobs = other.work = None
        return self._run(predictor, jobs)

    def _run(self, predictor: Predictor, jobs: list[Job]) -> list[Execution]:
        started = time.perf_counter_ns()
        # A worker's own time leaves out its waits for the GIL.
        worked = None if predictor is self._inline else time.thread_time_ns()
        for job in jobs:
            job.started = started
        executions = self._runner.run(predictor, jobs)
        if executions and self._inline is not None:
            elapsed = time.perf_counter_ns() - started
            if worked is not None:
                elapsed = time.thread_time_ns() - worked or elapsed  # A coarse clock shows none.
            costs, shapes = self._costs, jobs[0].shapes
            # Noise only ever adds time, so the estimate falls at once and rises slowly. A batch
            # gives only an upper bound.
            with self._costs_lock:
                costs.put(shapes, min(elapsed, (1.2 if len(jobs) == 1 else 1) * costs.get(shapes, elapsed)))
        return executions
