"""Runs the steps of sequences on Streams: they share runs, and their state stays where the model is."""

from functools import partial
from time import perf_counter_ns
from typing import Any

import numpy as np

from tensorbind.pool.batcher import run_or_halve
from tensorbind.pool.feed import shape_of
from tensorbind.predictor import Predictor
from tensorbind.serving.failures import RequestError, Status
from tensorbind.serving.interface import Interface
from tensorbind.serving.protocol.messages import InferResponse
from tensorbind.serving.scheduling.answers import Answers
from tensorbind.serving.scheduling.execution import BatchRunner, fail
from tensorbind.serving.scheduling.job import Job
from tensorbind.serving.statistics import Execution
from tensorbind.streams import Stream, Streams, sizes
from tensorbind.tensor import Tensor


class Instance:
    """What a worker steps sequences with. One with several rows is no stream, and runs on the predictor."""

    def __init__(self, predictor: Predictor) -> None:
        self.predictor, self.streams = predictor, Streams(predictor)

    def cancel(self) -> None:
        self.streams.cancel()
        self.predictor.cancel()

    def close(self) -> None:
        self.streams.close()


class StepRunner:
    """Any number of threads may use it at once, each with an Instance of its own.

    A step runs on a fork of its sequence's stream, which takes that one's place only once the step has been
    answered. So a step that fails at any point changes nothing. `most_bytes` bounds one instance's cache.
    """

    def __init__(
        self,
        name: str,
        version: str,
        interface: Interface,
        answers: Answers,
        alone: BatchRunner,
        like: Instance,
        most_bytes: int,
    ) -> None:
        self._name, self._version, self._answers, self._alone = name, version, answers, alone
        self._sources = {name: port.source or name for name, port in interface.outputs.items()}
        self._state_inputs, self._row_axes = like.predictor.state_pairs(), sizes.row_axes(like.streams)
        self._most_bytes = most_bytes
        self.obstacle = like.streams.batching_obstacle()

    def measure(self, job: Job) -> None:
        if self.obstacle is None and self._has_one_row(job):
            job.rows, job.key = 1, frozenset((name, shape_of(data)) for name, data in job.inputs.items())

    def run(self, instance: Instance, jobs: list[Job]) -> list[Execution]:
        """Give every job its outcome, and its sequence's new state."""
        executions: list[Execution] = []
        streamed = []
        for job in jobs:
            if not isinstance(job.state, dict) and (job.key is not None or self._has_one_row(job)):
                streamed.append(job)
                continue
            if isinstance(job.state, Stream):
                job.state = job.state.get_state()
            executions += self._alone.run(instance.predictor, [job])
        if streamed:
            run_or_halve(streamed, partial(self._step, instance.streams, executions), fail)
        return executions

    def _has_one_row(self, job: Job) -> bool:
        return all(
            shape_of(job.inputs[name])[axis : axis + 1] == (1,)
            for name, axis in self._row_axes.items()
            if name in job.inputs
        )

    def _step(self, streams: Streams, executions: list[Execution], jobs: list[Job]) -> None:
        began = perf_counter_ns()
        inputs = {streams.open() if job.state is None else job.state.fork(): _inputs_of(job) for job in jobs}
        # Ending a sequence takes a step, which must be possible when the cache is full.
        only_ends = all(job.step and job.step.end for job in jobs)
        try:
            if sizes.cache_bytes(streams, inputs) > self._most_bytes * (1.5 if only_ends else 1):
                raise RequestError(
                    "The step would take the model's cache past max_state_bytes, as each sequence needs the "
                    "room of the longest. It had no effect. End a sequence or try again.",
                    Status.UNAVAILABLE,
                )
            filled = perf_counter_ns()
            results = streams.step(inputs)
        except Exception:
            for stream in inputs:
                stream.close()
            raise
        computed = perf_counter_ns()
        for job, (stream, outputs) in zip(jobs, results.items(), strict=True):
            try:
                job.outcome = self._response(job, stream, outputs)
                if job.step and job.step.end:
                    job.state = None
                else:
                    job.state, job.state_bytes = stream, sizes.state_bytes(stream)
            except Exception as error:
                stream.close()
                fail(job, error)
        executions.append(
            Execution(len(jobs), len(jobs), filled - began, computed - filled, perf_counter_ns() - computed)
        )

    def _response(self, job: Job, stream: Stream, outputs: dict[str, Any]) -> InferResponse:
        tensors = []
        for asked in job.outputs:
            source = self._sources[asked.name]
            value = outputs[source] if source in outputs else stream.get_state()[self._state_inputs[source]]
            tensors.append(self._answers.wire(job, asked, value))
        return InferResponse(self._name, self._version, job.request.id, tensors)


def _inputs_of(job: Job) -> dict[str, Any]:
    return {
        name: np.asarray(data.copy_to_cpu() if isinstance(data, Tensor) else data)
        for name, data in job.inputs.items()
    }
