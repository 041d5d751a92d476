"""A served ONNX model."""

import ctypes
import logging
import sys
from contextlib import ExitStack

from tensorbind.config import Config
from tensorbind.errors import ConfigError
from tensorbind.pool.dispatcher import Dispatcher
from tensorbind.pool.joining import JoinRules
from tensorbind.pool.pool import MAX_QUEUE, PredictorPool, dispatcher_of
from tensorbind.pool.worker import PlainWorker
from tensorbind.predictor import Predictor
from tensorbind.predictor.predictor import session_of
from tensorbind.serving.class_tables import ClassTable, find_class_tables
from tensorbind.serving.interface import Interface
from tensorbind.serving.logs import log
from tensorbind.serving.model import ServedModel
from tensorbind.serving.repository import layout
from tensorbind.serving.repository.plan import usable_gpus, with_free_state_at_one
from tensorbind.serving.scheduling.answers import Answers
from tensorbind.serving.scheduling.execution import BatchRunner
from tensorbind.serving.scheduling.inline import InlineRunner
from tensorbind.serving.scheduling.job import Job
from tensorbind.serving.scheduling.scheduler import Scheduler
from tensorbind.serving.scheduling.steady_cost import has_steady_cost
from tensorbind.serving.scheduling.stepping import Instance, StepRunner
from tensorbind.serving.warmup import warm_up


class OnnxModel(ServedModel):
    def _load(self, resources: ExitStack) -> str | None:
        plan, limits = self.plan, self._settings.limits
        resources.callback(_return_freed_memory)
        pool, tables = self._load_pool(resources)
        with pool.acquire() as predictor:
            self.interface = interface = self._interface_of(predictor, tables)
            self._rules = self._rules_for(predictor)
            has_state = bool(predictor.state_pairs())
            is_steady = not has_state and has_steady_cost(session_of(predictor).graph)
        inline = None
        on_cpu = not any(pool.for_each(lambda member: member.place().is_cuda))
        if is_steady and on_cpu and not (interface.is_stateful or interface.is_ragged):
            inline = pool.retrieve(0)
            warm_up(inline, plan, interface, limits)
        pool.for_each(lambda member: warm_up(member, plan, interface, limits))
        answers = Answers(interface, limits)
        runner = BatchRunner(self.name, self.version, interface, answers, self._rules, inline)
        self._inline = None if inline is None else InlineRunner(inline, runner.run)
        self._joining: JoinRules | StepRunner = self._rules
        if has_state:
            self._schedule_on_streams(pool, answers, runner, resources)
        else:
            run = runner.run if self._inline is None else self._inline.run_on_worker
            self._scheduler = Scheduler(
                [dispatcher_of(pool)], run, self._settle, self._max_rows(), self._rules.run_cost
            )
        # Triton would take the GPUs.
        is_tritons = (plan.folder / layout.PBTXT).is_file() and not plan.declared.instance_group
        if on_cpu and is_tritons and usable_gpus():
            log(logging.WARNING, "a GPU is unused; pass --device or add an instance_group", model=self.name)
        return self._joining.obstacle

    def _schedule_on_streams(
        self, pool: PredictorPool, answers: Answers, alone: BatchRunner, resources: ExitStack
    ) -> None:
        """A sequence's state lies with one instance, so each has a queue of its own."""
        instances = [Instance(pool.retrieve(index)) for index in range(len(pool))]
        dispatchers = [Dispatcher([each], MAX_QUEUE, kind=PlainWorker) for each in instances]
        for dispatcher in dispatchers:
            resources.callback(dispatcher.close, 0)
        share = self._settings.limits.max_state_bytes // len(pool)
        steps = StepRunner(self.name, self.version, self.interface, answers, alone, instances[0], share)
        if self._settings.batching == "off":
            steps.obstacle = "batching is off"
        self._joining, self._scheduler = (
            steps,
            Scheduler(dispatchers, steps.run, self._settle, self._max_rows()),
        )

    def _load_pool(self, resources: ExitStack) -> tuple[PredictorPool, dict[str, ClassTable]]:
        def load(config: Config) -> PredictorPool:
            devices = self.plan.devices  # `submit` limits the queue.
            pool = PredictorPool(config, len(devices), devices=devices, max_queue=MAX_QUEUE)
            resources.callback(pool.close, 0)
            return pool

        config = self.plan.config
        try:
            pool = load(config)
        except ConfigError:
            if (other := with_free_state_at_one(self.plan)) is None:
                raise
            pool = load(config := other)
        with pool.acquire() as predictor:
            names, has_maps = (
                predictor.get_output_names(),
                any(s.kind != "tensor" for s in predictor.output_specs()),
            )
            graph = session_of(predictor).graph if has_maps else None
        if graph is None or not (tables := find_class_tables(graph)):
            return pool, {}
        pool.close(0)
        outputs = config.outputs or dict.fromkeys(names, "all")
        chosen = {tables[name].source if name in tables else name: how for name, how in outputs.items()}
        return load(config.replace(outputs=chosen)), tables

    def _interface_of(self, predictor: Predictor, tables: dict[str, ClassTable]) -> Interface:
        # A weight that can be overridden is an input only if the configuration says so.
        named = {*predictor.get_input_names(), *(entry.name for entry in self.plan.declared.input)}
        inputs = [spec for spec in predictor.input_specs() if spec.name in named]
        return Interface(self.plan, inputs, predictor.output_specs(), predictor.state_pairs(), tables)

    def _rules_for(self, predictor: Predictor) -> JoinRules:
        declared, setting = self.plan.declared, self._settings.batching
        is_asked = bool(declared.max_batch_size and declared.HasField("dynamic_batching"))
        outputs = [port.source or port.name for port in self.interface.outputs.values() if not port.lod_of]
        rules = JoinRules(predictor, outputs, vouched=is_asked or setting == "on")
        if self.interface.is_stateful:
            rules.obstacle = "the model keeps state"
        elif setting == "off" and not is_asked:
            rules.obstacle = "batching is off"
        return rules

    def _measure(self, job: Job) -> None:
        self._joining.measure(job)

    def _waiting(self) -> int:
        return len(self._scheduler)

    def _start(self, job: Job, timeout_microseconds: int) -> None:
        if self._inline is not None and self._inline.is_quick(job):
            jobs = [job]
            self._settle(jobs, self._inline.run_here(jobs))
        else:
            self._scheduler.submit(job, timeout_microseconds)


def _return_freed_memory() -> None:
    """glibc keeps what was freed for the process's next use unless it is told otherwise."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
