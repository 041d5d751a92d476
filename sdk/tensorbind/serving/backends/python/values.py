"""Tensors, responses and errors in the plain form in which they cross to a model's process."""

from typing import Any, TypeAlias

import numpy as np

from tensorbind.dtypes import Array, DataType
from tensorbind.serving.failures import RequestError, Status
from tensorbind.serving.protocol import tensors
from tensorbind.serving.protocol.messages import InferResponse, WireTensor
from tensorbind.tensor import Tensor

# In the order of TritonError's codes.
_STATUSES = (
    Status.INTERNAL,
    Status.INTERNAL,
    Status.NOT_FOUND,
    Status.INVALID,
    Status.UNAVAILABLE,
    Status.UNSUPPORTED,
    Status.DUPLICATE,
    Status.ABANDONED,
)
_CODES = {status: code for code, status in enumerate(_STATUSES)}

PlainResponse: TypeAlias = tuple[dict[str, Array], tuple[str, int] | None, dict[str, Any]]
"""The outputs, the error's message and code, and the parameters."""


def to_plain(data: Any) -> Array:
    """An array on the host. Leaving a GPU blocks."""
    return np.asarray(data.copy_to_cpu() if isinstance(data, Tensor) else data)


def from_plain(name: str, array: Array) -> WireTensor:
    if array.dtype.hasobject:
        return WireTensor(name, "BYTES", array.shape, tensors.from_strings(array.shape, array.flat))
    return WireTensor(name, tensors.WIRE_NAMES[DataType.of(array.dtype)], array.shape, array)


def plain_response(outcome: InferResponse | RequestError) -> PlainResponse:
    if isinstance(outcome, RequestError):
        return {}, (str(outcome), _CODES.get(outcome.status, _CODES[Status.INTERNAL])), {}
    return {each.name: to_plain(each.data) for each in outcome.outputs}, None, dict(outcome.parameters or {})


def error_of(message: str, code: int) -> RequestError:
    return RequestError(message, _STATUSES[code])
