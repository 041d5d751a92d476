"""A served ensemble: it passes each request through other models, whose own queues batch the steps."""

import asyncio
import logging
from contextlib import ExitStack
from functools import partial
from time import perf_counter_ns

from tensorbind.errors import ConfigError
from tensorbind.serving.backends.passage import Passage
from tensorbind.serving.backends.pipeline import Pipeline
from tensorbind.serving.failures import RequestError, Status
from tensorbind.serving.interface import Interface
from tensorbind.serving.logs import log
from tensorbind.serving.model import ServedModel
from tensorbind.serving.scheduling.answers import Answers
from tensorbind.serving.scheduling.job import Job
from tensorbind.serving.statistics import Execution


class Ensemble(ServedModel):
    """Unlike other models it is made on the event loop, since it looks its steps up."""

    def _load(self, resources: ExitStack) -> None:
        self.interface = Interface.as_declared(self.plan)
        self._answers = Answers(self.interface, self._settings.limits)
        self._pipeline = pipeline = self._linked()
        self.is_decoupled, self.interface.is_stateful = (
            pipeline.decoupled is not None,
            bool(pipeline.stateful),
        )
        self.idle_seconds = max((step.model.idle_seconds for step in pipeline.stateful), default=0)
        self._misfit = ""
        self._tasks: set[asyncio.Task[None]] = set()
        pipeline.hold()

    def _linked(self) -> Pipeline:
        return Pipeline(self.name, self.plan.declared, self.interface, self._neighbours)

    def follow_steps(self) -> None:
        """Take up the steps that have been reloaded. If they do not fit, go on with the old ones."""
        try:
            pipeline = self._linked()
            if (pipeline.decoupled is not None, bool(pipeline.stateful)) != (
                self.is_decoupled,
                self.interface.is_stateful,
            ):
                raise ConfigError("A step has changed whether it is decoupled or keeps state.")
        except ConfigError as error:
            if self._misfit != str(error):
                log(logging.WARNING, "ensemble keeps its old steps", model=self.name, cause=str(error))
            self._misfit = str(error)
            return
        pipeline.hold()
        self._pipeline.release()
        self._pipeline, self._misfit = pipeline, ""

    async def retire(self) -> None:
        await super().retire()
        self._pipeline.release()

    def labels_of(self, output: str) -> tuple[str, ...]:
        return super().labels_of(output) or self._pipeline.labels_of(output)

    def _measure(self, job: Job) -> None:
        """Each request goes its own way, and meets the others in the steps' queues."""

    def _waiting(self) -> int:
        return len(self._tasks)

    def _start(self, job: Job, timeout_microseconds: int) -> None:
        job.started, pipeline = perf_counter_ns(), self._pipeline
        pipeline.hold()
        passage = Passage(self, self._neighbours, self._answers, pipeline, job)
        task = job.future.get_loop().create_task(passage.serve())
        self._tasks.add(task)
        task.add_done_callback(partial(self._finish, job, pipeline))
        if job.step is None:  # A step of a sequence runs even if its client leaves.
            job.future.add_done_callback(lambda _: task.cancel())

    def _finish(self, job: Job, pipeline: Pipeline, task: "asyncio.Task[None]") -> None:
        self._tasks.discard(task)
        pipeline.release()
        job.outcome = job.outcome or RequestError("The client left.", Status.ABANDONED)
        ran = Execution(job.rows, 1, 0, perf_counter_ns() - job.started, 0)
        self._settle([job], [] if isinstance(job.outcome, RequestError) else [ran])
