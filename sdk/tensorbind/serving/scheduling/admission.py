"""Checks a request against a model's interface, and makes it a job."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from tensorbind.bounded import BoundedDict
from tensorbind.config.base import brief
from tensorbind.dtypes import Array
from tensorbind.errors import suggestion
from tensorbind.pool.feed import shape_of
from tensorbind.serving.budget import Claim
from tensorbind.serving.failures import RequestError
from tensorbind.serving.interface import Interface, Port, reshaped
from tensorbind.serving.protocol import tensors
from tensorbind.serving.protocol.messages import InferRequest, RequestedOutput, SharedSpan, WireTensor
from tensorbind.serving.protocol.pieces import Pieces
from tensorbind.serving.scheduling.job import Job
from tensorbind.serving.settings import Limits
from tensorbind.serving.shared_memory import Regions, Window
from tensorbind.tensor import Tensor

_REMEMBERED_FORMS = 256

_Form = tuple[tuple[str, tensors.Shape, str], ...]


class Admission:
    """`measure` tells which jobs may run together. Only `takes_bytes` admits BYTES that are no text."""

    def __init__(
        self, interface: Interface, limits: Limits, measure: Callable[[Job], None], *, takes_bytes: bool
    ) -> None:
        self._interface = interface
        self._limits = limits
        self._measure = measure
        self._takes_bytes = takes_bytes
        # The checks of inputs that need no offsets and no reshaping depend on their form alone.
        self._admitted = BoundedDict[_Form, tuple[Hashable, int, Hashable]](_REMEMBERED_FORMS)
        self._all_outputs = {
            binary: [RequestedOutput(name, binary) for name in interface.outputs] for binary in (False, True)
        }

    def job(self, request: InferRequest, regions: Regions, claim: Claim) -> Job:
        """The job for a request. Inputs in system shared memory are copied now, and others are not."""
        form = _plain_form(request)
        if form is not None and (known := self._admitted.get(form)):
            shapes, rows, key = known
            arrays: dict[str, Any] = {tensor.name: tensor.data for tensor in request.inputs}
            asked = self._outputs(request) if request.outputs else self._all_outputs[request.binary_outputs]
            return Job(arrays, {}, rows, key, request=request, outputs=asked, windows={}, shapes=shapes)
        job = self._checked_job(request, regions, claim)
        if (
            form is not None
            and not self._interface.is_ragged
            and job.shapes == tuple(each[:2] for each in form)
            and (self._takes_bytes or all(datatype != "BYTES" for _, _, datatype in form))
        ):
            self._admitted.put(form, (job.shapes, job.rows, job.key))
        return job

    def _checked_job(self, request: InferRequest, regions: Regions, claim: Claim) -> Job:
        interface = self._interface
        if request.bare_input is not None:
            request.inputs = [self._bare(request.bare_input)]
        inputs: dict[str, Any] = {}
        for tensor in request.inputs:
            port = interface.inputs.get(tensor.name)
            if port is None:
                hint = suggestion(tensor.name, interface.inputs)
                raise RequestError(f"The model has no input {brief(tensor.name)}. {hint}")
            if tensor.name in inputs:
                raise RequestError(f"Input {tensor.name!r} is given twice. Send it once.")
            shape, data = _inner_shape(port, tensor), tensor.data
            if isinstance(data, SharedSpan):
                data = self._shared(port, shape, regions.window(tensor.name, data), claim)
            elif shape is not tensor.shape:
                data = tensors.with_shape(data, shape)
            if port.datatype == "BYTES" and not self._takes_bytes and not tensors.is_text(data):
                raise RequestError(f"Input {port.name!r} is not UTF-8, which ONNX strings must be.")
            inputs[tensor.name] = data
        if not inputs.keys() >= interface.required:
            missing = [name for name in interface.inputs if name in interface.required and name not in inputs]
            raise RequestError(f"The request lacks these inputs: {', '.join(map(repr, missing[:20]))}.")
        outputs = self._outputs(request) if request.outputs else self._all_outputs[request.binary_outputs]
        windows = {}
        if request.shares_memory:
            windows = {each.name: regions.window(each.name, each.span) for each in outputs if each.span}
        job = Job(inputs, {}, request=request, outputs=outputs, windows=windows)
        if interface.is_ragged:
            self._find_offsets(job)
        else:
            self._count_rows(job)
        self._measure(job)
        return job

    def _outputs(self, request: InferRequest) -> list[RequestedOutput]:
        ports, seen = self._interface.outputs, set()
        for output in request.outputs:
            if output.name not in ports:
                raise RequestError(
                    f"The model has no output {brief(output.name)}. {suggestion(output.name, ports)}"
                )
            if output.name in seen:
                raise RequestError(f"Output {output.name!r} is asked for twice. Ask once.")
            if output.classes and ports[output.name].datatype in ("BYTES", "BOOL"):
                raise RequestError(f"Output {output.name!r} holds no scores, so it has no classification.")
            seen.add(output.name)
        return request.outputs

    def _bare(self, raw: memoryview | Pieces) -> WireTensor:
        """The tensor in a body with no JSON. Its size settles the one free axis."""
        ports = [self._interface.inputs[name] for name in self._interface.required]
        if len(ports) != 1:
            raise RequestError(
                f"A body with no JSON is for a model with one input, but this has {len(ports)}."
            )
        name, datatype, pattern = ports[0].name, ports[0].datatype, ports[0].shape
        if datatype == "BYTES":
            shape = (1,) * (1 if pattern is None else len(pattern))
            return WireTensor(name, datatype, shape, tensors.from_strings(shape, [bytes(raw)]))
        pattern = (-1,) if pattern is None else pattern
        if pattern.count(-1) > 1 and pattern[0] < 0:
            pattern = (1, *pattern[1:])
        if pattern.count(-1) > 1:
            raise RequestError(f"Input {name!r} has several free axes, so a request must give its shape.")
        free = len(raw) // (tensors.DATATYPES[datatype].itemsize * abs(math.prod(pattern)) or 1)
        shape = tuple(free if size < 0 else size for size in pattern)
        return WireTensor(name, datatype, shape, tensors.from_body(name, datatype, shape, raw))

    def _shared(self, port: Port, shape: tensors.Shape, window: Window, claim: Claim) -> Array | Tensor:
        if port.datatype != "BYTES":
            tensors.check_byte_size(port.name, port.datatype, shape, window.span.size)
        elif window.span.size > self._limits.max_request_bytes:
            raise RequestError(
                f"Input {port.name!r} is over max_request_bytes, {self._limits.max_request_bytes:,}."
            )
        view = window.on_device(tensors.DATATYPES[port.datatype], shape)
        if view is not None and not self._interface.is_ragged:
            return view
        claim.add(window.span.size)
        return tensors.from_binary(port.name, port.datatype, shape, window.read())

    def _count_rows(self, job: Job) -> None:
        shapes = tuple((name, shape_of(data)) for name, data in job.inputs.items())
        if not any(isinstance(data, Tensor) for data in job.inputs.values()):
            job.shapes = shapes
        counts, most = {shape[0] if shape else 0 for _, shape in shapes}, self._interface.max_batch_size
        rows = counts.pop() if len(counts) == 1 else 0
        if most and shapes and not 0 < rows <= most:
            given = ", ".join(f"{name!r} {list(shape)}" for name, shape in shapes[:20])
            raise RequestError(
                f"All inputs need the same number of rows, from 1 to max_batch_size, {most}, "
                f"but they are {given}."
            )
        job.rows = rows or 1

    def _find_offsets(self, job: Job) -> None:
        ports, inputs = self._interface.inputs, job.inputs
        for name in [name for name in inputs if ports[name].lod_of]:
            data = inputs.pop(name)
            job.lods[ports[name].lod_of] = np.asarray(
                data.copy_to_cpu() if isinstance(data, Tensor) else data
            )
        given = next(iter(job.lods.values()), None)
        for name, data in inputs.items():
            if ports[name].ragged:
                length = (shape_of(data) or (0,))[0]
                offsets = job.lods.setdefault(name, np.array([0, length]) if given is None else given)
                if given is not None:
                    _check_offsets(name, offsets, length, self._limits)
                job.rows = len(offsets) - 1


def _plain_form(request: InferRequest) -> _Form | None:
    """The name, shape and datatype of each input, if the request itself holds them all, on the host."""
    if request.shares_memory or request.on_device or request.bare_input is not None:
        return None
    return tuple([(tensor.name, tensor.shape, tensor.datatype) for tensor in request.inputs])


def _inner_shape(port: Port, tensor: WireTensor) -> tensors.Shape:
    if tensor.datatype != port.datatype:
        raise RequestError(f"Input {port.name!r} takes {port.datatype}, but it came as {tensor.datatype}.")
    if not port.admits(tensor.shape):
        # Triton has no scalars, so programs written for it send one element.
        if port.shape == () and tensor.shape == (1,):
            return ()
        cure = " Pack the sequences along the first axis, with no batch axis." if port.ragged else ""
        raise RequestError(
            f"Input {port.name!r} takes shape {list(port.shape or ())}, where -1 is any size, "
            f"but it came with {list(tensor.shape)}.{cure}"
        )
    if port.inner_shape is None or port.shape is None:
        return tensor.shape
    return reshaped(tensor.shape, port.shape, port.inner_shape)


def _check_offsets(name: str, offsets: Array, length: int, limits: Limits) -> None:
    if len(offsets) > limits.max_ragged_sequences + 1:
        raise RequestError(
            f"Input {name!r} has {len(offsets) - 1:,} sequences, but max_ragged_sequences is "
            f"{limits.max_ragged_sequences:,}. Send fewer at once."
        )
    if len(offsets) < 2 or offsets[0] or offsets[-1] != length or (offsets[1:] < offsets[:-1]).any():
        raise RequestError(
            f"The offsets of input {name!r} must rise from 0 to its {length:,} rows, but they are "
            f"{brief(offsets[:7].tolist())}. Lengths 2 and 3 are [0, 2, 5]."
        )
