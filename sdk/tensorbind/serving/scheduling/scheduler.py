"""Puts one model version's jobs through the pool's queue and batcher, and settles them on the event loop."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from time import perf_counter_ns
from typing import Any

from tensorbind.errors import ClosedError
from tensorbind.pool.batcher import Batcher, Joinable
from tensorbind.pool.dispatcher import Dispatcher
from tensorbind.serving.failures import RequestError, Status, for_client
from tensorbind.serving.protocol.messages import InferResponse
from tensorbind.serving.scheduling.job import Job
from tensorbind.serving.statistics import Execution

Settle = Callable[[list[Job], list[Execution]], None]
Run = Callable[[Any, list[Job]], list[Execution]]


class _Queued(Joinable[Job]):
    def __init__(self, job: Job, settle: Settle) -> None:
        self.feed, self.priority = job, job.priority
        self._executions: list[Execution] = []
        self._settle = settle

    def succeed(self, result: list[Execution]) -> None:
        self._executions = result

    def fail(self, error: BaseException) -> None:
        closed = RequestError("The server is shutting down.", Status.UNAVAILABLE)
        for job in (queued.feed for queued in self.batch or [self]):
            job.outcome = job.outcome or (closed if isinstance(error, ClosedError) else for_client(error))

    def release(self) -> None:
        batch, self.batch = self.batch or [self], ()
        for queued in batch:
            queued.work = None
        with suppress(RuntimeError):  # The loop has closed, so nobody waits.
            self.feed.future.get_loop().call_soon_threadsafe(
                self._settle, [queued.feed for queued in batch], self._executions
            )


class Scheduler:
    """Call it from the event loop, where `settle` is called too. `run` gives jobs their outcomes.

    With several dispatchers, the steps of one sequence always go to the same one.
    """

    def __init__(
        self, dispatchers: Sequence[Dispatcher], run: Run, settle: Settle, max_rows: int, run_cost: int = 0
    ) -> None:
        timed = partial(_timed, run)
        self._lanes = [(each, Batcher(each, timed, max_rows, run_cost)) for each in dispatchers]
        self._queues = [each.queue.queued for each in dispatchers]
        self._settle = settle

    def __len__(self) -> int:
        return sum(map(len, self._queues))

    def submit(self, job: Job, timeout_microseconds: int) -> None:
        step = job.step
        dispatcher, batcher = self._lanes[hash(step.id) % len(self._lanes) if step else 0]
        queued = _Queued(job, self._settle)
        queued.work = partial(batcher.serve, queued)
        if timeout_microseconds:
            expired = RequestError("The request's timeout expired in the queue.", Status.UNAVAILABLE)
            seconds = min(timeout_microseconds / 1e6, 1e6)
            job.timer = job.future.get_loop().call_later(seconds, _withdraw, dispatcher, queued, expired)
        if step is None:
            job.future.add_done_callback(partial(_abandon, dispatcher, queued))
        try:
            dispatcher.enter(queued)
        except ClosedError as error:
            queued.fail(error)
            queued.release()


def _timed(run: Run, member: Any, jobs: list[Job]) -> list[Execution]:
    started = perf_counter_ns()
    for job in jobs:
        job.started = started
    return run(member, jobs)


def _abandon(dispatcher: Dispatcher, queued: _Queued, future: "asyncio.Future[InferResponse]") -> None:
    if future.cancelled():
        _withdraw(dispatcher, queued, RequestError("The client left.", Status.ABANDONED))


def _withdraw(dispatcher: Dispatcher, queued: _Queued, error: RequestError) -> None:
    if dispatcher.withdraw(queued):
        queued.fail(error)
        queued.release()
