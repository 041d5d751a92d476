"""Turns a model's outputs into what a request asked for."""

import numpy as np

from tensorbind.dtypes import Array
from tensorbind.pool.feed import shape_of
from tensorbind.serving.interface import Interface, reshaped
from tensorbind.serving.protocol import tensors
from tensorbind.serving.protocol.classification import top_classes
from tensorbind.serving.protocol.messages import RequestedOutput, WireTensor
from tensorbind.serving.scheduling.job import Job
from tensorbind.serving.settings import Limits
from tensorbind.tensor import Tensor


class Answers:
    """Any thread may use it."""

    def __init__(self, interface: Interface, limits: Limits) -> None:
        self._interface = interface
        self._limits = limits

    def wire(
        self,
        job: Job,
        asked: RequestedOutput,
        value: Array | Tensor,
        datatype: str = "",
        labels: tuple[str, ...] = (),
    ) -> WireTensor:
        """One output, in the port's datatype unless one is given. `labels` are for a port that has none.

        It views `value`, unless that goes to shared memory or leaves a GPU. Those copies block, as does
        packing many strings.
        """
        port = self._interface.outputs[asked.name]
        name, datatype, shape = port.name, datatype or port.datatype, shape_of(value)
        if port.inner_shape is not None and port.shape is not None and len(shape) == len(port.inner_shape):
            shape = reshaped(shape, port.inner_shape, port.shape)
            value = tensors.with_shape(value, shape)
        if isinstance(value, Tensor):
            if asked.on_device:
                return WireTensor(name, datatype, shape, value)
            if asked.span and (span := job.windows[name].write_from_device(name, value)):
                return WireTensor(name, datatype, shape, span)
            value = np.asarray(value.copy_to_cpu())
        if asked.classes:
            by_row = self._interface.classifies_rows and len(shape) > 1
            classes = top_classes(name, value, asked.classes, port.labels or labels, by_row, self._limits)
            value, datatype, shape = classes, "BYTES", classes.shape
        if asked.span:
            return WireTensor(name, datatype, shape, job.windows[name].write(name, tensors.to_binary(value)))
        is_packed = asked.binary and has_many_strings(value) and not job.request.is_step
        return WireTensor(
            name, datatype, shape, value, asked.binary, tensors.to_binary(value) if is_packed else None
        )


def has_many_strings(data: object) -> bool:
    return isinstance(data, np.ndarray) and data.dtype.hasobject and data.size > tensors.MANY_STRINGS
