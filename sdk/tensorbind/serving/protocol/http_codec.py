"""Inference requests and responses as HTTP bodies: JSON, then any binary tensors."""

from typing import Any

import numpy as np
import orjson

from tensorbind.config.base import brief
from tensorbind.serving.failures import RequestError
from tensorbind.serving.protocol import json_values, tensors
from tensorbind.serving.protocol.json_values import as_array, as_object, parameters_of
from tensorbind.serving.protocol.messages import (
    InferRequest,
    InferResponse,
    SharedSpan,
    WireTensor,
    add_requested_output,
    check_count,
    natural,
    new_request,
    shared_span,
    text,
)
from tensorbind.serving.protocol.pieces import Body, Pieces
from tensorbind.serving.settings import Limits


def decode_request(body: Body, json_length: int | None, limits: Limits) -> InferRequest:
    """The request in `body`, whose first `json_length` bytes are JSON. Binary tensors are views of `body`."""
    if json_length == 0:
        return InferRequest(bare_input=body if isinstance(body, Pieces) else memoryview(body))
    if json_length is None:
        json_length = len(body)
    elif not 0 < json_length <= len(body):
        raise RequestError(
            f"Inference-Header-Content-Length is {json_length:,}, but the body has {len(body):,} bytes."
        )
    document, marked = json_values.parse_with_non_finite(bytes(body[:json_length]), limits)
    request_id = document.get("id")
    request = new_request(
        "" if request_id is None else request_id, parameters_of(document), binary_by_default=False
    )
    inputs = as_array(document.get("inputs"), "inputs")
    check_count(inputs, "inputs", limits)
    rest = (memoryview(body) if isinstance(body, bytes) else body)[json_length:]
    for index, entry in enumerate(inputs):
        twin = None if marked is None else marked["inputs"][index]
        rest = _add_input(request, as_object(entry, "Each input"), twin, rest, limits)
    if rest:
        raise RequestError(f"The body has {len(rest):,} bytes that no input's binary_data_size accounts for.")
    if (outputs := document.get("outputs")) is not None:
        check_count(as_array(outputs, "outputs"), "outputs", limits)
        for entry in outputs:
            output = as_object(entry, "Each output")
            add_requested_output(request, text(output.get("name"), "An output's name"), parameters_of(output))
    return request


def _add_input(
    request: InferRequest, entry: Any, twin: Any, rest: memoryview | Pieces, limits: Limits
) -> memoryview | Pieces:
    """Add one input, and return what it leaves of the binary part."""
    name = text(entry.get("name"), "An input's name")
    datatype = text(entry.get("datatype"), "An input's datatype")
    shape = tensors.checked_shape(name, datatype, as_array(entry.get("shape"), "An input's shape"), limits)
    parameters = parameters_of(entry)
    values, size = entry.get("data"), parameters.get("binary_data_size")
    data: Any = shared_span(parameters, name, request)
    sources = (values is not None) + (size is not None) + (data is not None)
    if sources != 1:
        raise RequestError(
            f"Input {brief(name)} needs exactly one of data, binary_data_size and shared_memory_region, "
            f"but it has {sources}."
        )
    if values is not None:
        marked = None if twin is None else twin["data"]
        data = json_values.tensor_values(name, datatype, shape, as_array(values, "An input's data"), marked)
    elif size is not None:
        size = natural(size, "binary_data_size")
        if size > len(rest):
            raise RequestError(
                f"Input {brief(name)} has binary_data_size {size:,}, but only {len(rest):,} bytes are left. "
                "Check Inference-Header-Content-Length."
            )
        data, rest = tensors.from_body(name, datatype, shape, rest[:size]), rest[size:]
    request.inputs.append(WireTensor(name, datatype, shape, data))
    return rest


def encode_response(response: InferResponse) -> tuple[bytes, int | None]:
    """The body, as a copy, and the length of its JSON if binary tensors follow that."""
    outputs, binary = [], []
    for tensor in response.outputs:
        entry: dict[str, object] = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape}
        if isinstance(tensor.data, SharedSpan):
            pass  # Triton's C++ client takes any parameters here to hold binary_data_size.
        elif tensor.binary:
            binary.append(tensor.packed or tensors.to_binary(np.asarray(tensor.data)))
            entry["parameters"] = {"binary_data_size": len(binary[-1])}
        elif tensor.datatype == "BYTES" and not tensors.is_text(tensor.data):
            raise RequestError(f"Output {tensor.name!r} is not UTF-8, as JSON must be. Ask for binary_data.")
        else:
            entry["data"] = json_values.serializable(np.asarray(tensor.data))
        outputs.append(entry)
    document: dict[str, object] = {
        "model_name": response.model,
        "model_version": response.version,
        "outputs": outputs,
    }
    if response.id:
        document["id"] = response.id
    if response.parameters:
        document["parameters"] = response.parameters
    head = orjson.dumps(document, option=json_values.NUMPY)
    return (b"".join([head, *binary]), len(head)) if binary else (head, None)
