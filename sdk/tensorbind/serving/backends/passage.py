"""One request's way through the steps of an ensemble."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import numpy as np

from tensorbind.pool.feed import shape_of
from tensorbind.serving.backends.pipeline import Pipeline, Step, fitted
from tensorbind.serving.failures import RequestError, Status, drop, for_client
from tensorbind.serving.model import Neighbours, ServedModel
from tensorbind.serving.protocol.messages import Emit, InferResponse, RequestedOutput, WireTensor
from tensorbind.serving.protocol.tensors import with_shape
from tensorbind.serving.scheduling.answers import Answers, has_many_strings
from tensorbind.serving.scheduling.job import Job
from tensorbind.tensor import Tensor

Tensors = dict[str, WireTensor]


class Passage:
    """`serve` gives the job its outcome. Only for the event loop."""

    def __init__(
        self, ensemble: ServedModel, neighbours: Neighbours, answers: Answers, pipeline: Pipeline, job: Job
    ) -> None:
        self._ensemble, self._neighbours, self._answers = ensemble, neighbours, answers
        self._pipeline, self._job = pipeline, job
        self._with_state: dict[Step, asyncio.Future[InferResponse]] = {}

    async def serve(self) -> None:
        ports, inputs = self._ensemble.interface.inputs, cast(dict[str, Any], self._job.inputs)
        tensors = {n: WireTensor(n, ports[n].datatype, shape_of(data), data) for n, data in inputs.items()}
        steps = self._pipeline.needed_for([asked.name for asked in self._job.outputs])
        try:
            if self._pipeline.decoupled is None:
                await self._run(steps, tensors)
                self._job.outcome = await self._response(tensors)
            else:
                self._job.outcome = await self._stream(steps, tensors)
        except Exception as error:
            self._job.outcome = self._failure(for_client(error))

    def _failure(self, told: RequestError) -> RequestError:
        """A new error, with no traceback to hold the tensors."""
        for step, future in self._with_state.items():
            # A step of a sequence runs even if it is cancelled. A failed start opens nothing, though.
            has_run = future.cancelled() or not future.exception()
            if has_run and self._job.step and not self._job.step.start:
                return RequestError(
                    f"{told} {step.title} has taken the request into its state, so do not send it again.",
                    Status.INTERNAL if told.status is Status.UNAVAILABLE else told.status,
                )
        return RequestError(str(told), told.status)

    async def _run(self, steps: list[Step], tensors: Tensors) -> None:
        """Run each step as soon as those before it are done, and add what they make to `tensors`."""
        waiting, unfinished = steps, set(steps)
        running: dict[asyncio.Future[InferResponse], Step] = {}
        try:
            while unfinished:
                ready = [step for step in waiting if unfinished.isdisjoint(step.after)]
                waiting = [step for step in waiting if step not in ready]
                for step in ready:
                    running[self._submit(step, tensors)] = step
                if len(running) > 1 and not any(future.done() for future in running):
                    await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                for future in [each for each in running if len(running) == 1 or each.done()]:
                    step = running.pop(future)
                    tensors |= _made_by(step, await _outcome(step, future))
                    unfinished.remove(step)
        finally:
            for future in running:
                drop(future)

    async def _stream(self, steps: list[Step], tensors: Tensors) -> InferResponse:
        """Pass each response of the decoupled step through the steps behind it, in order."""
        source, emit = self._pipeline.decoupled, self._job.request.emit
        assert source is not None
        assert emit is not None
        behind = [source]
        for step in steps:
            behind += [step] * any(earlier in behind for earlier in step.after)
        await self._run([step for step in steps if step not in behind], tensors)
        responses: asyncio.Queue[tuple[InferResponse | RequestError, Callable[[], None]] | None] = (
            asyncio.Queue()
        )
        final = self._submit(source, tensors, lambda *item: responses.put_nowait(item))
        final.add_done_callback(lambda _: responses.put_nowait(None))
        # Even in a sequence, or the step would wait for ever for a client that has left to read on.
        self._job.future.add_done_callback(lambda _: final.cancel())

        async def passed_on(response: InferResponse) -> InferResponse:
            if not response.outputs:
                return InferResponse(self._ensemble.name, self._ensemble.version, self._job.request.id, [])
            own = tensors | _made_by(source, response)
            await self._run(behind[1:], own)
            return await self._response(own)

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
        self, step: Step, tensors: Tensors, emit: Emit | None = None
    ) -> "asyncio.Future[InferResponse]":
        outer, model = self._job.request, step.model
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
        stays = {asked.name for asked in self._job.outputs if asked.on_device or asked.span}
        request.outputs = [
            RequestedOutput(name, on_device=tensor in self._pipeline.for_device or tensor in stays)
            for name, tensor in step.outputs.items()
        ]
        try:
            future = model.submit(request)
        except RequestError as error:
            raise _from(step, error) from None
        if model.interface.is_stateful:
            self._with_state[step] = future
        return future

    async def _response(self, tensors: Tensors) -> InferResponse:
        def wire() -> list[WireTensor]:
            return [self._wire(asked, tensors[asked.name]) for asked in made]

        made = [asked for asked in self._job.outputs if asked.name in tensors]
        blocks = any(
            a.classes or a.span or isinstance(data := tensors[a.name].data, Tensor) or has_many_strings(data)
            for a in made
        )
        return InferResponse(
            self._ensemble.name,
            self._ensemble.version,
            self._job.request.id,
            await asyncio.to_thread(wire) if blocks else wire(),
        )

    def _wire(self, asked: RequestedOutput, tensor: WireTensor) -> WireTensor:
        port = self._ensemble.interface.outputs[asked.name]
        shape = fitted(
            tensor.shape, port if port.inner_shape is None else replace(port, shape=port.inner_shape)
        )
        data: Any = tensor.data if isinstance(tensor.data, Tensor) else np.asarray(tensor.data)
        data = data if shape is tensor.shape else with_shape(data, shape)
        labels = self._pipeline.labels_of(asked.name)
        return self._answers.wire(self._job, asked, data, tensor.datatype, labels)


async def _outcome(step: Step, future: "asyncio.Future[InferResponse]") -> InferResponse:
    try:
        return await future
    except RequestError as error:
        raise _from(step, error) from None


def _made_by(step: Step, response: InferResponse) -> Tensors:
    return {step.outputs[tensor.name]: tensor for tensor in response.outputs}


def _from(step: Step, error: RequestError) -> RequestError:
    return RequestError(f"{step.title} failed. {error}", error.status)
