"""One version of a model, loaded and taking requests."""

import asyncio
import ctypes
import logging
import math
import sys
from contextlib import ExitStack
from time import perf_counter_ns
from typing import Any

from tensorbind.pool.pool import MAX_QUEUE, PredictorPool
from tensorbind.predictor.predictor import session_of
from tensorbind.serving.budget import Claim
from tensorbind.serving.failures import RequestError, Status
from tensorbind.serving.interface import Interface
from tensorbind.serving.logs import log
from tensorbind.serving.protocol.messages import InferRequest, InferResponse, SequenceStep
from tensorbind.serving.repository import model_config
from tensorbind.serving.repository.plan import Plan
from tensorbind.serving.scheduling import graph_facts
from tensorbind.serving.scheduling.admission import Admission
from tensorbind.serving.scheduling.execution import BatchRunner
from tensorbind.serving.scheduling.job import Job
from tensorbind.serving.scheduling.policy import batching_obstacle
from tensorbind.serving.scheduling.scheduler import Scheduler
from tensorbind.serving.scheduling.sequences import Sequences
from tensorbind.serving.settings import ServerSettings
from tensorbind.serving.shared_memory import Regions
from tensorbind.serving.statistics import Execution, Statistics
from tensorbind.serving.warmup import warm_up

_DELAY_ON_TIMEOUT = 1


class ServedModel:
    """The constructor and `close` block, on any thread. The rest belongs to the event loop."""

    def __init__(self, plan: Plan, settings: ServerSettings) -> None:
        self.name, self.version = plan.name, plan.version
        self.statistics = Statistics()
        self.pending = 0
        self._changed = asyncio.Event()
        self._batching = plan.declared.dynamic_batching
        self._max_queue = self._batching.default_queue_policy.max_queue_size or settings.limits.max_queue
        with ExitStack() as resources:
            self._load(plan, settings, resources)
            self._resources = resources.pop_all()

    def _load(self, plan: Plan, settings: ServerSettings, resources: ExitStack) -> None:
        declared, limits, count = plan.declared, settings.limits, len(plan.devices)
        pool = PredictorPool(
            plan.config, count, devices=plan.devices, max_queue=MAX_QUEUE
        )  # `submit` sets the limit.
        resources.callback(pool.close, 0)
        with pool.acquire() as predictor:
            self._interface = interface = Interface(predictor, plan)
            graph = session_of(predictor).graph
        facts = graph_facts.examine(graph, [p.name for p in interface.outputs.values() if not p.lod_of])
        inline = None
        on_cpu = not any(pool.for_each(lambda member: member.place().is_cuda))
        if facts.steady_cost and on_cpu and not (interface.is_stateful or interface.is_ragged):
            inline = pool.retrieve(0)
            warm_up(inline, plan, interface, limits)
        pool.for_each(lambda member: warm_up(member, plan, interface, limits))
        obstacle = batching_obstacle(plan, interface, facts, settings.batching)
        runner = BatchRunner(self.name, self.version, interface, limits, inline, joins=obstacle is None)
        max_rows = declared.max_batch_size or settings.max_batch_size
        self._admission = Admission(interface, limits)
        self._scheduler = Scheduler(pool, inline, runner, max_rows, self._settle)
        self.sequences = None
        idle = declared.sequence_batching.max_sequence_idle_microseconds / 1e6 or limits.sequence_idle_seconds
        if interface.is_stateful:
            self.sequences = Sequences(
                self._schedule,
                self._changed.set,
                most=limits.max_sequences,
                most_bytes=limits.max_state_bytes,
                idle_seconds=idle,
            )
        self.configuration = _configuration(plan, interface, obstacle, idle)
        batching = f"off, as {obstacle}" if obstacle else f"up to {max_rows}"
        log(
            logging.INFO,
            "model loaded",
            model=self.name,
            version=self.version,
            devices=plan.devices,
            batching=batching,
        )
        if ignored := list(model_config.settings_without_effect(declared)):
            log(logging.WARNING, "settings have no effect", model=self.name, settings=ignored)

    def metadata(self) -> dict[str, Any]:
        return {
            "platform": model_config.PLATFORM,
            "inputs": [port.metadata() for port in self._interface.inputs.values()],
            "outputs": [port.metadata() for port in self._interface.outputs.values()],
        }

    def submit(
        self, request: InferRequest, regions: Regions, claim: Claim
    ) -> "asyncio.Future[InferResponse]":
        """Queue a request, or answer it at once."""
        received, sequences = perf_counter_ns(), self.sequences
        try:
            if len(self._scheduler) + (0 if sequences is None else sequences.waiting) >= self._max_queue:
                raise RequestError(
                    f"Model {self.name!r} has max_queue, {self._max_queue:,}, requests waiting. Try again.",
                    Status.UNAVAILABLE,
                )
            job = self._admission.job(request, regions, claim)
            job.received = received
            job.priority = request.priority or self._batching.default_priority_level or math.inf
            if sequences is None:
                request.sequence = None
                self._schedule(job)
            else:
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
        policy = self._batching.default_queue_policy
        timeout = job.request.timeout_microseconds or policy.default_timeout_microseconds
        self._scheduler.submit(job, 0 if timeout and policy.timeout_action == _DELAY_ON_TIMEOUT else timeout)

    def _settle(self, jobs: list[Job], executions: list[Execution]) -> None:
        now, statistics = perf_counter_ns(), self.statistics
        for execution in executions:
            statistics.add_execution(execution)
        for job in jobs:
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
            elif outcome is not None:
                statistics.add_success(now - job.received, job.started - job.received)
                if wanted:
                    job.future.set_result(outcome)
        self.pending -= len(jobs)
        self._changed.set()

    def continues(self, step: SequenceStep) -> bool:
        return self.sequences is not None and self.sequences.is_open(step.id)

    def end_sequences(self) -> None:
        if self.sequences is not None:
            self.sequences.end_all()

    async def until_idle(self) -> None:
        """Wait until no request is in hand and no sequence is open."""
        while self.pending or self.sequences:
            self._changed.clear()
            await self._changed.wait()

    def close(self) -> None:
        """Free the model. It blocks until the runs in progress are cancelled."""
        self._resources.close()
        # glibc keeps what was freed for the process's next use unless it is told otherwise.
        if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)


def _configuration(plan: Plan, interface: Interface, obstacle: str | None, idle_seconds: float) -> Any:
    """The ModelConfig message that clients are shown: what was declared, completed with what is so."""
    config = type(plan.declared)()
    config.CopyFrom(plan.declared)
    config.name, config.platform, config.backend = plan.name, model_config.PLATFORM, model_config.BACKEND
    config.ClearField("model_operations")  # Paths on the server are not for clients.
    interface.describe(config)
    if interface.is_stateful:
        config.sequence_batching.max_sequence_idle_microseconds = min(round(idle_seconds * 1e6), 2**63)
    elif obstacle is None:
        config.dynamic_batching.SetInParent()
    else:
        config.ClearField("dynamic_batching")
        config.parameters["batching_obstacle"].string_value = obstacle
    return config
