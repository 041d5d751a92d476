"""Runs jobs on a predictor, and gives each its answer."""

import logging
from functools import partial
from time import perf_counter_ns
from typing import Any

import numpy as np

from tensorbind.dtypes import Array
from tensorbind.pool.batcher import run_or_halve
from tensorbind.pool.feed import WORTH_SHARING, fill, fill_joined
from tensorbind.pool.joining import JoinRules, RowsMixedError, offsets_of, parts_of
from tensorbind.predictor import Predictor
from tensorbind.serving.failures import for_client
from tensorbind.serving.interface import Interface, Port
from tensorbind.serving.logs import log
from tensorbind.serving.protocol.messages import InferResponse
from tensorbind.serving.scheduling.answers import Answers
from tensorbind.serving.scheduling.job import Job
from tensorbind.serving.statistics import Execution
from tensorbind.tensor import Tensor


class BatchRunner:
    """Any number of threads may use it at once, each with a predictor of its own."""

    def __init__(
        self,
        name: str,
        version: str,
        interface: Interface,
        answers: Answers,
        rules: JoinRules,
        inline: Predictor | None,
    ) -> None:
        self._name, self._version = name, version
        self._interface = interface
        self._answers = answers
        self._rules = rules
        self._optional = [
            name for name, port in interface.inputs.items() if port.optional and not port.lod_of
        ]
        # The pool unsets its members' inputs between calls, so only the event loop's views last.
        self._inline = inline
        self._inline_views: dict[str, Array] = {}

    def run(self, predictor: Predictor, jobs: list[Job]) -> list[Execution]:
        """Give every job its outcome."""
        executions: list[Execution] = []
        run_or_halve(jobs, partial(self._run_together, predictor, executions), fail)
        return executions

    def _run_together(self, predictor: Predictor, executions: list[Execution], jobs: list[Job]) -> None:
        first, began = jobs[0], perf_counter_ns()
        lent: list[str] = []
        keeps_state = self._interface.is_stateful and predictor.state_pairs()
        try:
            if keeps_state:
                predictor.reset_state() if first.state is None else predictor.set_state(first.state)
            if len(jobs) == 1:
                fill(predictor, first, lent, self._inline_views if predictor is self._inline else {})
            else:
                fill_joined(predictor, jobs, self._rules.shared, lent)
            filled = perf_counter_ns()
            predictor.run()
            computed = perf_counter_ns()
            self._answer_one(predictor, first) if len(jobs) == 1 else self._answer_all(predictor, jobs)
            if keeps_state:
                step = first.request.sequence
                first.state = None if step and step.end else predictor.get_state()
                first.state_bytes = sum(array.nbytes for array in (first.state or {}).values())
        except RowsMixedError as error:
            self._rules.obstacle = str(error)
            log(logging.WARNING, "batching stopped", model=self._name, cause=str(error))
            raise
        finally:
            # Inputs persist, and the next client must inherit neither this one's values nor its memory.
            for name in lent + self._optional:
                predictor.get_input_handle(name).unset()
        rows = first.rows if len(jobs) == 1 else sum(job.rows for job in jobs)
        executions.append(
            Execution(rows, len(jobs), filled - began, computed - filled, perf_counter_ns() - computed)
        )

    def _answer_one(self, predictor: Predictor, job: Job) -> None:
        outputs = []
        for asked in job.outputs:
            port = self._interface.outputs[asked.name]
            handle = predictor.get_output_handle(port.lod_of or port.source or port.name)
            if port.lod_of:
                value: Any = np.array(handle.lod()[-1], np.int64)
            else:
                value = _read(handle, port, asked.on_device or asked.span is not None)
            outputs.append(self._answers.wire(job, asked, value))
        job.outcome = InferResponse(self._name, self._version, job.request.id, outputs)

    def _answer_all(self, predictor: Predictor, jobs: list[Job]) -> None:
        on_device: dict[str, bool] = {}
        for asked in (asked for job in jobs for asked in job.outputs):
            on_device[asked.name] = on_device.get(asked.name) or asked.on_device or asked.span is not None
        parts: dict[str, list[Any]] = {}
        for name, stays in on_device.items():
            port = self._interface.outputs[name]
            handle = predictor.get_output_handle(port.lod_of or port.source or port.name)
            if port.lod_of:
                parts[name] = offsets_of(handle, jobs)
            else:
                parts[name] = parts_of(handle, _read(handle, port, stays), jobs, ragged=port.ragged)
        for index, job in enumerate(jobs):
            try:
                outputs = [self._answers.wire(job, each, parts[each.name][index]) for each in job.outputs]
                job.outcome = InferResponse(self._name, self._version, job.request.id, outputs)
            except Exception as error:
                fail(job, error)


def fail(job: Job, error: Exception) -> None:
    job.outcome = for_client(error)


def _read(handle: Tensor, port: Port, on_device: bool) -> Array | Tensor:
    """The output, on the host unless it may stay `on_device`. Later runs leave a view alone."""
    if port.datatype == "BYTES":
        return np.asarray(handle.copy_to_cpu(), object)
    if on_device and handle.place().is_cuda:
        return handle.data()
    if handle.nbytes() < WORTH_SHARING or handle.place().is_cuda:
        return np.asarray(handle.copy_to_cpu())
    return np.asarray(handle.data())
