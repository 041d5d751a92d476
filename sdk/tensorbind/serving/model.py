"""One version of a model, loaded and taking requests: all that its kinds have in common."""

import asyncio
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack
from time import perf_counter_ns
from typing import Any, Protocol

from tensorbind.serving.budget import Budget, Claim
from tensorbind.serving.failures import RequestError, Status
from tensorbind.serving.interface import Interface
from tensorbind.serving.logs import log
from tensorbind.serving.protocol.messages import InferRequest, InferResponse, SequenceStep
from tensorbind.serving.repository import model_config
from tensorbind.serving.repository.plan import Plan
from tensorbind.serving.scheduling.admission import Admission
from tensorbind.serving.scheduling.controls import Controls
from tensorbind.serving.scheduling.job import Job
from tensorbind.serving.scheduling.sequences import Sequences
from tensorbind.serving.settings import ServerSettings
from tensorbind.serving.shared_memory import Regions
from tensorbind.serving.statistics import Execution, Statistics

_DELAY_ON_TIMEOUT = 1
# A request from another model names no shared memory, and so claims nothing.
_NO_REGIONS, _NO_CLAIM = Regions(0), Claim(Budget(0))


class Neighbours(Protocol):
    """The other models, for one that calls them. But for `served(name)`, only for the event loop."""

    def find(self, name: str, version: str, step: SequenceStep | None = None) -> "ServedModel": ...

    def served(self, name: str | None = None) -> Iterator["ServedModel"]: ...

    def holder_of(self, name: str, version: str, step: SequenceStep) -> "ServedModel | None": ...


class ServedModel(ABC):
    """The constructor and `close` block, on any thread. The rest belongs to the event loop."""

    interface: Interface
    is_decoupled = False
    """Whether it answers a request any number of times."""

    def __init__(self, plan: Plan, settings: ServerSettings, neighbours: Neighbours) -> None:
        self.name, self.version, self.plan = plan.name, plan.version, plan
        self.statistics = Statistics()
        self.pending = 0
        self.idle_seconds: float = (
            plan.declared.sequence_batching.max_sequence_idle_microseconds / 1e6
            or settings.limits.sequence_idle_seconds
        )
        self._settings, self._neighbours = settings, neighbours
        self._holders = 0
        self._changed = asyncio.Event()
        with ExitStack() as resources:
            obstacle = self._load(resources)
            self._prepare(obstacle)
            self._resources = resources.pop_all()

    @abstractmethod
    def _load(self, resources: ExitStack) -> str | None:
        """Set `interface`, and return why requests are not joined, if they are not."""

    @abstractmethod
    def _measure(self, job: Job) -> None:
        """Give a job its key, if it may run together with others."""

    @abstractmethod
    def _waiting(self) -> int:
        """How many jobs count against the queue's limit."""

    @abstractmethod
    def _start(self, job: Job, timeout_microseconds: int) -> None:
        """See that `_settle` is called for the job, once it has an outcome."""

    def _max_rows(self) -> int:
        return int(self.plan.declared.max_batch_size) or self._settings.max_batch_size

    def _prepare(self, obstacle: str | None) -> None:
        plan, limits = self.plan, self._settings.limits
        batching = plan.declared.dynamic_batching
        self._priority = batching.default_priority_level or math.inf
        self._policy = batching.default_queue_policy if batching.HasField("default_queue_policy") else None
        self._own_max_queue = batching.default_queue_policy.max_queue_size
        self._max_queue = self._own_max_queue or limits.max_queue
        self._controls = Controls(plan.declared) if plan.declared.sequence_batching.control_input else None
        takes_bytes = plan.backend != model_config.BACKEND
        self._admission = Admission(self.interface, limits, self._measure, takes_bytes=takes_bytes)
        self.sequences = None
        if self.interface.is_stateful:
            self.sequences = Sequences(
                self._schedule,
                self._changed.set,
                most=limits.max_sequences,
                most_bytes=limits.max_state_bytes,
                idle_seconds=self.idle_seconds,
            )
        self.configuration = self._configuration(obstacle)
        joined = f"off, as {obstacle}" if obstacle else f"up to {self._max_rows()}"
        log(
            logging.INFO,
            "model loaded",
            model=self.name,
            version=self.version,
            devices=plan.devices,
            batching="by its steps" if plan.backend == model_config.ENSEMBLE else joined,
        )
        if ignored := list(model_config.settings_without_effect(plan.declared, plan.backend)):
            log(logging.WARNING, "settings have no effect", model=self.name, settings=ignored)

    def _configuration(self, obstacle: str | None) -> Any:
        """The ModelConfig message that clients are shown: what was declared, completed with what is so."""
        config = model_config.named(self.plan.declared, self.name, self.plan.backend)
        config.ClearField("model_operations")  # Paths on the server are not for clients.
        self.interface.describe(config, self._max_rows())
        if self.is_decoupled:
            config.model_transaction_policy.decoupled = True
        if self.plan.backend == model_config.ENSEMBLE:
            return config
        if self.interface.is_stateful:
            config.sequence_batching.max_sequence_idle_microseconds = min(
                round(self.idle_seconds * 1e6), 2**63
            )
        elif obstacle is None:
            config.dynamic_batching.SetInParent()
        else:
            config.ClearField("dynamic_batching")
        if obstacle is not None:
            config.parameters["batching_obstacle"].string_value = obstacle
        return config

    def metadata(self) -> dict[str, Any]:
        return {
            "platform": self.configuration.platform or self.configuration.backend,
            "inputs": [port.metadata() for port in self.interface.inputs.values()],
            "outputs": [port.metadata() for port in self.interface.outputs.values()],
        }

    def labels_of(self, output: str) -> tuple[str, ...]:
        return self.interface.outputs[output].labels

    def submit(
        self, request: InferRequest, regions: Regions = _NO_REGIONS, claim: Claim = _NO_CLAIM
    ) -> "asyncio.Future[InferResponse]":
        """Queue a request, or answer it at once. For a decoupled model the future is the final response."""
        received, sequences = perf_counter_ns(), self.sequences
        try:
            if not self.is_decoupled:
                request.emit = None
            elif request.emit is None:
                raise RequestError(
                    f"Model {self.name!r} is decoupled: it answers a request any number of times. "
                    "Call it on a gRPC stream.",
                    Status.UNSUPPORTED,
                )
            waiting = self._waiting() + (0 if sequences is None else sequences.waiting)
            # An ensemble bounds its own requests, and one that it has begun should finish.
            if waiting >= self._max_queue and (self._own_max_queue or not request.is_step):
                raise RequestError(
                    f"Model {self.name!r} has max_queue, {self._max_queue:,}, requests waiting. Try again.",
                    Status.UNAVAILABLE,
                )
            job = self._admission.job(request, regions, claim)
            job.received, job.priority = received, request.priority or self._priority
            if sequences is None:
                self._schedule(job)
            else:
                if self._controls and request.sequence:
                    job.inputs.update(self._controls.inputs(request.sequence))
                sequences.submit(job)
        except RequestError as error:
            self.statistics.add_failure(error.status.name.lower(), perf_counter_ns() - received)
            raise
        self.pending += 1
        return job.future

    def _schedule(self, job: Job) -> None:
        if job.outcome is not None:  # A step that its sequence has refused already.
            job.future.get_loop().call_soon(self._settle, [job], [])
            return
        timeout = job.request.timeout_microseconds
        if (policy := self._policy) is not None:
            # A request may shorten the operator's limit, and only where the policy lets it.
            limits = (policy.default_timeout_microseconds, timeout * policy.allow_timeout_override)
            timeout = (
                0 if policy.timeout_action == _DELAY_ON_TIMEOUT else min(filter(None, limits), default=0)
            )
        self._start(job, timeout)

    def _settle(self, jobs: list[Job], executions: list[Execution]) -> None:
        """Hand out the outcomes. A job that has none yet is settled by a later call."""
        now, statistics = perf_counter_ns(), self.statistics
        for execution in executions:
            statistics.add_execution(execution)
        for job in jobs:
            if job.outcome is None or job.settled:
                continue
            job.settled = True
            self.pending -= 1
            if job.timer:
                job.timer.cancel()
            if job.on_settled:
                job.on_settled()
            outcome, wanted = job.outcome, not job.future.done()
            # The future outlives the job, and a traceback would keep the request's memory until a collection.
            job.outcome = job.on_settled = job.timer = None
            if isinstance(outcome, RequestError):
                statistics.add_failure(outcome.status.name.lower(), now - job.received)
                if wanted:
                    job.future.set_exception(RequestError(str(outcome), outcome.status))
            else:
                statistics.add_success(now - job.received, job.started - job.received)
                if wanted:
                    job.future.set_result(outcome)
        self._changed.set()

    def continues(self, step: SequenceStep) -> bool:
        return self.sequences is not None and self.sequences.is_open(step.id)

    def end_sequences(self) -> None:
        if self.sequences is not None:
            self.sequences.end_all()

    def hold(self) -> None:
        """Keep it loaded for an ensemble, even once it has been replaced, until `release`."""
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        self._changed.set()

    async def retire(self) -> None:
        """Wait until no request is in hand, no sequence is open and nothing holds it. Then free it."""
        while self.pending or self.sequences or self._holders:
            self._changed.clear()
            await self._changed.wait()
        await asyncio.to_thread(self.close)

    def close(self) -> None:
        """Free the model. It blocks until the runs in progress are cancelled."""
        self._resources.close()
