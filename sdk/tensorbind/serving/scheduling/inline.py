"""Running a very quick model on the event loop itself."""

import asyncio
import threading
from collections.abc import Hashable
from time import perf_counter_ns, thread_time_ns

from tensorbind.bounded import BoundedDict
from tensorbind.predictor import Predictor
from tensorbind.serving.protocol.pieces import Scattered
from tensorbind.serving.scheduling.job import Job
from tensorbind.serving.scheduling.scheduler import Run
from tensorbind.serving.statistics import Execution

# A run shorter than this costs less than the trip to another thread and back.
QUICK_NS = 400_000
# Many short runs in one turn of the loop would hold up a health check as one long run does.
_MOST_NS_IN_A_TURN = 10_000_000
_REMEMBERED_SHAPES = 1024


class _Turn(threading.local):
    """The time that all models have run on this thread's loop since it last looked at its sockets."""

    spent = 0

    def end(self) -> None:
        self.spent = 0


_turn = _Turn()


class InlineRunner:
    """For a model of steady cost. It learns from every run which shapes are quick."""

    def __init__(self, predictor: Predictor, run: Run) -> None:
        self._predictor = predictor
        self._run = run
        self._costs = BoundedDict[Hashable, float](_REMEMBERED_SHAPES)
        self._costs_lock = threading.Lock()

    def is_quick(self, job: Job) -> bool:
        cost = self._costs.get(job.shapes)
        if cost is None or _turn.spent > _MOST_NS_IN_A_TURN:
            return False
        if cost < QUICK_NS:
            return True
        # Bytes fresh from the socket are in this core's cache, so their copy costs more on another thread.
        return cost < 2 * QUICK_NS and any(type(data) is Scattered for data in job.inputs.values())

    def run_here(self, jobs: list[Job]) -> list[Execution]:
        """Run one job on the event loop."""
        started = jobs[0].started = perf_counter_ns()
        executions = self._run(self._predictor, jobs)
        elapsed = perf_counter_ns() - started
        if not _turn.spent:
            asyncio.get_running_loop().call_soon(_turn.end)
        _turn.spent += elapsed or 1
        if executions:
            self._learn(jobs, elapsed)
        return executions

    def run_on_worker(self, predictor: Predictor, jobs: list[Job]) -> list[Execution]:
        worked = thread_time_ns()  # It leaves out the waits for the GIL.
        executions = self._run(predictor, jobs)
        if executions:  # A coarse clock shows no time.
            self._learn(jobs, thread_time_ns() - worked or perf_counter_ns() - jobs[0].started)
        return executions

    def _learn(self, jobs: list[Job], elapsed: int) -> None:
        if (shapes := jobs[0].shapes) is None:
            return
        # Noise only ever adds time, so the estimate falls at once and rises slowly. A batch gives only an
        # upper bound.
        with self._costs_lock:
            known = self._costs.get(shapes, elapsed)
            self._costs.put(shapes, min(elapsed, (1.2 if len(jobs) == 1 else 1) * known))
