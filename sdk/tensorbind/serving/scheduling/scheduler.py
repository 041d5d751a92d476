"""One model version's queue.

There is no batching delay. A request starts at once if a predictor is free, and a predictor that finishes
takes everything compatible that has gathered, so batches grow with the load and only with the load.
"""

import asyncio
import threading
import time
from bisect import insort
from collections.abc import Callable, Hashable
from contextlib import suppress
from operator import attrgetter

from tensorbind.pool import PredictorPool
from tensorbind.predictor import Predictor
from tensorbind.serving.failures import RequestError, Status
from tensorbind.serving.protocol.messages import InferResponse
from tensorbind.serving.protocol.pieces import Scattered
from tensorbind.serving.scheduling.admission import batch_key
from tensorbind.serving.scheduling.execution import BatchRunner
from tensorbind.serving.scheduling.job import Job
from tensorbind.serving.statistics import Execution

# A run shorter than this costs less than the trip to another thread and back.
QUICK_NS = 400_000
_REMEMBERED_SHAPES = 1024
_PRIORITY = attrgetter("priority")

Settle = Callable[[list[Job], list[Execution]], None]


class Scheduler:
    """Call it from the event loop. `settle` is called there too, once for every job."""

    def __init__(
        self,
        pool: PredictorPool,
        instances: int,
        inline: Predictor | None,
        runner: BatchRunner,
        max_rows: int,
        settle: Settle,
    ) -> None:
        self._pool = pool
        self._inline = inline
        self._runner = runner
        self._max_rows = max_rows
        self._settle = settle
        self._costs: dict[Hashable, float] = {}
        self._lock = threading.Lock()
        self._queue: list[Job] = []
        self._idle = instances
        self._closed = False

    def __len__(self) -> int:
        return len(self._queue)

    def submit(self, job: Job, timeout_microseconds: int) -> None:
        if self._inline is not None and self._is_quick(job):
            jobs = [job]
            self._settle(jobs, self._run(self._inline, jobs))
            return
        loop = job.future.get_loop()
        if job.joinable and self._runner.joins:
            job.batch_key = batch_key(job)
        if timeout_microseconds:
            job.timer = loop.call_later(min(timeout_microseconds / 1e6, 1e6), self._expire, job)
        if job.request.sequence is None:
            job.future.add_done_callback(self._abandon)
        with self._lock:
            if self._closed:
                self._refuse(job)
                return
            insort(self._queue, job, key=_PRIORITY)
            if not self._idle:
                return
            self._idle -= 1
            # In a list that the worker empties, or this batch would live for as long as the worker is busy.
            first = [self._take_batch()]
        self._pool.submit_call(lambda predictor: self._work(predictor, first.pop(), loop))

    def _is_quick(self, job: Job) -> bool:
        cost = self._costs.get(job.shapes)
        if cost is None:
            return False
        if cost < QUICK_NS:
            return True
        # Bytes fresh from the socket are in this core's cache, so their copy costs more on another thread.
        return cost < 2 * QUICK_NS and any(type(data) is Scattered for data in job.inputs.values())

    def _expire(self, job: Job) -> None:
        self._withdraw(job, RequestError("The request's timeout expired in the queue.", Status.UNAVAILABLE))

    def _abandon(self, future: "asyncio.Future[InferResponse]") -> None:
        if future.cancelled():
            with self._lock:
                left = [job for job in self._queue if job.future is future]
            for job in left:
                self._withdraw(job, RequestError("The client left.", Status.ABANDONED))

    def _withdraw(self, job: Job, error: RequestError) -> None:
        with self._lock:
            if job not in self._queue:
                return
            self._queue.remove(job)
        job.outcome = error
        self._settle([job], [])

    def close(self) -> None:
        """Refuse what waits and what comes later, so that the workers stop. Any thread may call it."""
        with self._lock:
            self._closed = True
            waiting, self._queue = self._queue, []
        for job in waiting:
            self._refuse(job)

    def _refuse(self, job: Job) -> None:
        job.outcome = RequestError("The server is shutting down.", Status.UNAVAILABLE)
        with suppress(RuntimeError):  # The loop has closed, so nobody waits.
            job.future.get_loop().call_soon_threadsafe(self._settle, [job], [])

    def _work(self, predictor: Predictor, jobs: list[Job], loop: asyncio.AbstractEventLoop) -> None:
        while jobs:
            executions = self._run(predictor, jobs)
            with self._lock:
                done, jobs = jobs, self._take_batch() if self._queue else []
                self._idle += not jobs
            loop.call_soon_threadsafe(self._settle, done, executions)

    def _take_batch(self) -> list[Job]:
        first = self._queue.pop(0)
        batch, room = [first], self._max_rows - first.rows
        if first.batch_key is not None:
            passed_over = []
            for job in self._queue:
                if job.rows <= room and job.batch_key == first.batch_key:
                    batch.append(job)
                    room -= job.rows
                else:
                    passed_over.append(job)
            self._queue = passed_over
        return batch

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
            if len(costs) > _REMEMBERED_SHAPES:
                costs.clear()
            # Noise only ever adds time, so the estimate falls at once and rises slowly. A batch
            # gives only an upper bound.
            costs[shapes] = min(elapsed, (1.2 if len(jobs) == 1 else 1) * costs.get(shapes, elapsed))
        return executions
