"""A served ensemble: it passes each request through other models, whose own queues batch the steps."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from time import perf_counter_ns
from typing import Any, cast

import numpy as np

from tensorbind.errors import ConfigError
from tensorbind.pool.feed import shape_of
from tensorbind.serving.backends.pipeline import Pipeline, Step, fitted
from tensorbind.serving.failures import RequestError, Status, drop, for_client
from tensorbind.serving.interface import Interface
from tensorbind.serving.logs import log
from tensorbind.serving.model import ServedModel
from tensorbind.serving.protocol.messages import Emit, InferResponse, RequestedOutput, WireTensor
from tensorbind.serving.protocol.tensors import with_shape
from tensorbind.serving.scheduling.answers import Answers
from tensorbind.serving.scheduling.job import Job
from tensorbind.serving.statistics import Execution
from tensorbind.tensor import Tensor

Tensors = dict[str, WireTensor]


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

    def _measure(self, job: Job) -> None:
        """Each request goes its own way, and meets the others in the steps' queues."""

    def _waiting(self) -> int:
        return len(self._tasks)

    def _start(self, job: Job, timeout_microseconds: int) -> None:
        job.started, pipeline = perf_counter_ns(), self._pipeline
        pipeline.hold()
        task = job.future.get_loop().create_task(self._serve(job, pipeline))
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

    async def _serve(self, job: Job, pipeline: Pipeline) -> None:
        ports, inputs = self.interface.inputs, cast(dict[str, Any], job.inputs)
        tensors = {n: WireTensor(n, ports[n].datatype, shape_of(data), data) for n, data in inputs.items()}
        steps = pipeline.needed_for([asked.name for asked in job.outputs])
        try:
            if pipeline.decoupled is None:
                await self._run(job, pipeline, steps, tensors)
                job.outcome = await self._response(job, tensors)
            else:
                job.outcome = await self._stream(job, pipeline, steps, tensors)
        except Exception as error:
            told = for_client(error)
            job.outcome = RequestError(str(told), told.status)  # With no traceback to hold the tensors.

    async def _run(self, job: Job, pipeline: Pipeline, steps: list[Step], tensors: Tensors) -> None:
        """Run each step as soon as those before it are done, and add what they make to `tensors`."""
        waiting, unfinished = steps, set(steps)
        running: dict[asyncio.Future[InferResponse], Step] = {}
        try:
            while unfinished:
                ready = [step for step in waiting if unfinished.isdisjoint(step.after)]
                waiting = [step for step in waiting if step not in ready]
                for step in ready:
                    running[self._submit(job, pipeline, step, tensors)] = step
                if len(running) > 1 and not any(future.done() for future in running):
                    await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                for future in [each for each in running if len(running) == 1 or each.done()]:
                    step = running.pop(future)
                    tensors |= _made_by(step, await _outcome(step, future))
                    unfinished.remove(step)
        finally:
            for future in running:
                drop(future)

    async def _stream(
        self, job: Job, pipeline: Pipeline, steps: list[Step], tensors: Tensors
    ) -> InferResponse:
        """Pass each response of the decoupled step through the steps behind it, in order."""
        source, emit = pipeline.decoupled, job.request.emit
        assert source is not None
        assert emit is not None
        behind = [source]
        for step in steps:
            behind += [step] * any(earlier in behind for earlier in step.after)
        await self._run(job, pipeline, [step for step in steps if step not in behind], tensors)
        responses: asyncio.Queue[tuple[InferResponse | RequestError, Callable[[], None]] | None] = (
            asyncio.Queue()
        )
        final = self._submit(job, pipeline, source, tensors, lambda *item: responses.put_nowait(item))
        final.add_done_callback(lambda _: responses.put_nowait(None))

        async def passed_on(response: InferResponse) -> InferResponse:
            if not response.outputs:
                return InferResponse(self.name, self.version, job.request.id, [])
            own = tensors | _made_by(source, response)
            await self._run(job, pipeline, behind[1:], own)
            return await self._response(job, own)

        try:
            while (item := await responses.get()) is not None:
                response, taken = item
                emit(
                    _from(source, response)
                    if isinstance(response, RequestError)
                    else await passed_on(response),
                    taken,
                )
            return await passed_on(await _outcome(source, final))
        finally:
            drop(final)

    def _submit(
        self, job: Job, pipeline: Pipeline, step: Step, tensors: Tensors, emit: Emit | None = None
    ) -> "asyncio.Future[InferResponse]":
        outer, model = job.request, step.model
        if (sequence := outer.sequence) is not None and model.interface.is_stateful:
            holder = self._neighbours.holder_of(model.name, step.version, sequence)
            if holder is not None and holder is not model and holder.sequences is not None:
                if sequence.start:
                    holder.sequences.forget(sequence.id)
                else:
                    model = holder  # A sequence finishes on the version that it started on.
        request = outer.again(outer.id, [])
        request.is_step, request.emit = True, emit
        for name, source in step.inputs.items():
            if (tensor := tensors.get(source)) is not None:
                shape = fitted(tensor.shape, step.model.interface.inputs[name])
                data = tensor.data if shape is tensor.shape else with_shape(tensor.data, shape)
                request.inputs.append(WireTensor(name, tensor.datatype, shape, data))
                request.on_device |= isinstance(data, Tensor)
        stays = {asked.name for asked in job.outputs if asked.on_device or asked.span}
        request.outputs = [
            RequestedOutput(name, on_device=tensor in pipeline.for_device or tensor in stays)
            for name, tensor in step.outputs.items()
        ]
        try:
            return model.submit(request)
        except RequestError as error:
            raise _from(step, error) from None

    async def _response(self, job: Job, tensors: Tensors) -> InferResponse:
        def wire() -> list[WireTensor]:
            return [self._wire(job, asked, tensors[asked.name]) for asked in made]

        made = [asked for asked in job.outputs if asked.name in tensors]
        blocks = any(a.classes or a.span or isinstance(tensors[a.name].data, Tensor) for a in made)
        return InferResponse(
            self.name, self.version, job.request.id, await asyncio.to_thread(wire) if blocks else wire()
        )

    def _wire(self, job: Job, asked: RequestedOutput, tensor: WireTensor) -> WireTensor:
        port = self.interface.outputs[asked.name]
        shape = fitted(
            tensor.shape, port if port.inner_shape is None else replace(port, shape=port.inner_shape)
        )
        data: Any = tensor.data if isinstance(tensor.data, Tensor) else np.asarray(tensor.data)
        return self._answers.wire(
            job, asked, data if shape is tensor.shape else with_shape(data, shape), tensor.datatype
        )


async def _outcome(step: Step, future: "asyncio.Future[InferResponse]") -> InferResponse:
    try:
        return await future
    except RequestError as error:
        raise _from(step, error) from None


def _made_by(step: Step, response: InferResponse) -> Tensors:
    return {step.outputs[tensor.name]: tensor for tensor in response.outputs}


def _from(step: Step, error: RequestError) -> RequestError:
    return RequestError(f"{step.title} failed. {error}", error.status)
