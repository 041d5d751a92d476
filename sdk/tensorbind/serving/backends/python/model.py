"""A served Python model."""

import asyncio
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter_ns
from typing import Any

from tensorbind.errors import ModelNotFoundError
from tensorbind.pool.batcher import run_or_halve
from tensorbind.pool.dispatcher import Dispatcher
from tensorbind.pool.feed import shape_of
from tensorbind.pool.pool import MAX_QUEUE
from tensorbind.pool.worker import PlainWorker
from tensorbind.serving.backends.python.calls import Calls
from tensorbind.serving.backends.python.instance import Instance
from tensorbind.serving.backends.python.values import PlainResponse, error_of, from_plain, to_plain
from tensorbind.serving.failures import RequestError, Status, for_client
from tensorbind.serving.interface import Interface
from tensorbind.serving.model import ServedModel
from tensorbind.serving.protocol.descriptors import as_plain
from tensorbind.serving.protocol.messages import InferResponse
from tensorbind.serving.repository import model_config
from tensorbind.serving.scheduling.answers import Answers
from tensorbind.serving.scheduling.execution import fail
from tensorbind.serving.scheduling.job import Job
from tensorbind.serving.scheduling.scheduler import Scheduler
from tensorbind.serving.statistics import Execution
from tensorbind.serving.warmup import samples

# For a worker to hand in the last of its work.
_CLOSE_SECONDS = 1.0


class PythonModel(ServedModel):
    def _load(self, resources: ExitStack) -> str | None:
        file, limits = self.plan.config.model, self._settings.limits
        if not isinstance(file, Path) or not file.is_file():
            raise ModelNotFoundError(f"{file!s} does not exist. Put the model's code there.")
        self.calls = Calls(self, self._neighbours)
        self._instances: list[Instance] = []
        for index in range(len(self.plan.devices)):
            self._instances.append(Instance(self, index, self._settings.drain_seconds))
            resources.callback(self._instances[-1].close)
        completed = self._instances[0].complete(self._shown_to_the_model())
        declared = model_config.from_json(completed.encode(), "What auto_complete_config gave")
        model_config.check_for(declared, model_config.PYTHON)
        self.plan = replace(self.plan, declared=declared)
        self.interface = interface = Interface.as_declared(self.plan)
        self.is_decoupled = declared.model_transaction_policy.decoupled
        self._answers = Answers(interface, limits)
        self._of_any_shape = {entry.name for entry in declared.input if entry.allow_ragged_batch}
        for instance in self._instances:
            instance.initialize(self._shown_to_the_model())
        for instance in self._instances:
            instance.until_ready()
            for inputs in samples(self.plan, interface, limits):
                instance.warm_up(inputs, list(interface.outputs))
        # A sequence's state is in one process, so each of those has a queue of its own.
        lanes = [[each] for each in self._instances] if interface.is_stateful else [self._instances]
        dispatchers = [Dispatcher(lane, MAX_QUEUE, kind=PlainWorker) for lane in lanes]
        for dispatcher in dispatchers:
            resources.callback(dispatcher.close, _CLOSE_SECONDS)
        self._scheduler = Scheduler(dispatchers, self._run, self._settle, self._max_rows())
        self._obstacle = self._find_obstacle()
        return self._obstacle

    def _shown_to_the_model(self) -> dict[str, Any]:
        config = model_config.named(self.plan.declared, self.name, model_config.PYTHON)
        for group in config.instance_group or [config.instance_group.add(count=len(self.plan.devices))]:
            group.name, group.count = group.name or self.name, group.count or 1
            group.kind = group.kind or ("KIND_GPU" if "cuda" in self.plan.devices[0] else "KIND_CPU")
        return as_plain(config)

    def _find_obstacle(self) -> str | None:
        # If `execute` raises, the innocent requests of a batch run again, which these two cannot.
        if self.interface.is_stateful:
            return "the model keeps state"
        if self.is_decoupled:
            return "the model is decoupled"
        if not (self.plan.declared.max_batch_size and self.plan.declared.HasField("dynamic_batching")):
            return "its configuration lacks max_batch_size or dynamic_batching"
        return None

    def _measure(self, job: Job) -> None:
        if self._obstacle is None:
            job.key = frozenset(
                (name, name in self._of_any_shape or shape_of(data)[1:]) for name, data in job.inputs.items()
            )

    def _waiting(self) -> int:
        return len(self._scheduler)

    def _start(self, job: Job, timeout_microseconds: int) -> None:
        job.future.add_done_callback(partial(self._abandon, job))
        self._scheduler.submit(job, timeout_microseconds)

    def _abandon(self, job: Job, future: "asyncio.Future[InferResponse]") -> None:
        if future.cancelled():
            for instance in self._instances:
                instance.abandon(job)

    def _run(self, instance: Instance, jobs: list[Job]) -> list[Execution]:
        executions: list[Execution] = []
        answered: set[Job] = set()

        def run(batch: list[Job]) -> None:
            if batch := [job for job in batch if job not in answered]:
                instance.revive()
                _check_same_process(instance, batch[0])
                began = perf_counter_ns()
                instance.execute(batch, answered)
                executions.append(
                    Execution(sum(job.rows for job in batch), len(batch), 0, perf_counter_ns() - began, 0)
                )

        run_or_halve(jobs, run, lambda job, error: None if job in answered else fail(job, error))
        return executions

    def outcome_of(self, job: Job, response: PlainResponse | None) -> InferResponse | RequestError:
        """What the client gets for one of the model's responses. Any thread may call it."""
        arrays, error, parameters = response or ({}, None, {})
        if error is not None:
            return error_of(*error)
        try:
            made = [
                (asked, from_plain(asked.name, arrays[asked.name]))
                for asked in job.outputs
                if asked.name in arrays
            ]
            outputs = [
                self._answers.wire(job, asked, to_plain(each.data), each.datatype) for asked, each in made
            ]
        except Exception as failure:
            return for_client(failure)
        return InferResponse(self.name, self.version, job.request.id, outputs, parameters)

    def finish(self, job: Job, outcome: InferResponse | RequestError) -> None:
        """Settle a job that the model has answered through its response sender."""
        job.outcome = outcome
        self._settle([job], [])


def _check_same_process(instance: Instance, job: Job) -> None:
    if job.step is None:
        return
    if job.state not in (None, instance.process):
        raise RequestError(
            "The model has crashed, and lost the sequence's state. Begin again.", Status.INTERNAL
        )
    job.state = instance.process
