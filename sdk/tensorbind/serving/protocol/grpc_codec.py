"""Inference requests and responses as protobuf messages."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from tensorbind.bounded import BoundedDict
from tensorbind.config.base import brief
from tensorbind.dtypes import Array
from tensorbind.serving.failures import RequestError
from tensorbind.serving.protocol import tensors
from tensorbind.serving.protocol.descriptors import message_class
from tensorbind.serving.protocol.messages import (
    MAX_ID_LENGTH,
    MAX_MEMBERS,
    InferRequest,
    InferResponse,
    Parameters,
    SharedSpan,
    WireTensor,
    add_requested_output,
    check_count,
    new_request,
    shared_span,
)
from tensorbind.serving.settings import Limits

_CONTENTS: dict[str, tuple[str, Any]] = {
    "BOOL": ("bool_contents", np.bool_),
    **dict.fromkeys(("INT8", "INT16", "INT32"), ("int_contents", np.int32)),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), ("uint_contents", np.uint32)),
    "INT64": ("int64_contents", np.int64),
    "UINT64": ("uint64_contents", np.uint64),
    "FP32": ("fp32_contents", np.float32),
    "FP64": ("fp64_contents", np.float64),
    "BYTES": ("bytes_contents", object),
}
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}
_LENGTH_DELIMITED = 2
_RAW_INPUT_TAG = 7 << 3 | _LENGTH_DELIMITED
_ID_TAG = 3 << 3 | _LENGTH_DELIMITED
_RAW_OUTPUT_TAG = 6 << 3 | _LENGTH_DELIMITED
_STREAM_RESPONSE_TAG = 2 << 3 | _LENGTH_DELIMITED
_FINAL = "triton_final_response"
# Each open sequence has one.
_MOST_TEMPLATES = 1024
_LONGEST_TEMPLATE = 1 << 10
_NO_DATA = np.empty(0)


def parse(name: str, data: bytes) -> Any:
    """The message of type `name` in `data`."""
    try:
        return message_class(name).FromString(data)
    except DecodeError:
        raise RequestError(f"The message is not a valid {name}.") from None


class Decoder:
    """Reads ModelInferRequests. It remembers them without their id and raw inputs, which is all that varies.

    Only the event loop's thread touches it.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._known = BoundedDict[bytes, tuple[str, str, InferRequest]](_MOST_TEMPLATES)

    def is_slow(self, data: bytes) -> bool:
        """Whether a request has so many strings or typed contents that it must be read on another thread."""
        if len(data) < tensors.LARGE_BYTES:
            return False
        fields = _split(data, self._limits)
        rest = data if fields is None else fields[0]
        if len(rest) >= tensors.LARGE_BYTES:
            return True
        inputs = parse("ModelInferRequest", rest).inputs if b"BYTES" in rest else ()
        counts = (math.prod(each.shape[: tensors.MAX_RANK]) for each in inputs if each.datatype == "BYTES")
        return sum(counts) > tensors.MANY_STRINGS

    def decode_afresh(self, data: bytes) -> tuple[str, str, InferRequest]:
        """As `decode`, but it copies the inputs and remembers nothing, so any thread may call it."""
        message = parse("ModelInferRequest", data)
        request = decode_request(message, message.raw_input_contents, self._limits)
        return message.model_name, message.model_version, request

    def decode(self, data: bytes) -> tuple[str, str, InferRequest]:
        """The model, the version and the request. Raw inputs are views of `data`, and contents are copied."""
        if (fields := _split(data, self._limits)) is None:
            return self.decode_afresh(data)
        rest, request_id, raw = fields
        known = self._known.get(rest)
        if known is not None and len(known[2].inputs) == len(raw):
            model, version, like = known
            inputs = [
                WireTensor(
                    t.name, t.datatype, t.shape, tensors.from_binary(t.name, t.datatype, t.shape, content)
                )
                for t, content in zip(like.inputs, raw, strict=True)
            ]
            return model, version, like.again(request_id, inputs)
        message = parse("ModelInferRequest", rest)
        message.id = request_id
        request = decode_request(message, raw, self._limits)
        if raw and len(rest) <= _LONGEST_TEMPLATE and not request.shares_memory:
            forms = [WireTensor(each.name, each.datatype, each.shape, _NO_DATA) for each in request.inputs]
            self._known.put(rest, (message.model_name, message.model_version, request.again("", forms)))
        return message.model_name, message.model_version, request


def id_in(data: bytes) -> str:
    """The id of a request that was refused, if it has one that can be sent back."""
    try:
        return str(parse("ModelInferRequest", data).id)[:MAX_ID_LENGTH]
    except RequestError:
        return ""


def _split(data: bytes, limits: Limits) -> tuple[bytes, str, list[memoryview]] | None:
    """The message without its id and raw inputs, and those. None leaves an unusual message to protobuf."""
    view, size, most = memoryview(data), len(data), 4 * limits.max_tensors + MAX_MEMBERS + 3
    others: list[memoryview] = []
    raw: list[memoryview] = []
    request_id, start, count = b"", 0, 0
    try:
        while start < size:
            tag, length, position = data[start], data[start + 1], start + 2
            if tag & 0x87 != _LENGTH_DELIMITED:
                return None
            if (count := count + 1) > most:
                raise RequestError(f"The message has more tensors than max_tensors, {limits.max_tensors:,}.")
            if length >= 0x80:
                length &= 0x7F
                for shift in (7, 14, 21, 28):
                    length, position = length | (data[position] & 0x7F) << shift, position + 1
                    if data[position - 1] < 0x80:
                        break
                else:
                    return None
            end = position + length
            if tag == _RAW_INPUT_TAG:
                raw.append(view[position:end])
            elif tag == _ID_TAG:
                request_id = data[position:end]
            else:
                others.append(view[start:end])
            start = end
        if start > size or len(request_id) > MAX_ID_LENGTH:
            return None
        return b"".join(others), request_id.decode(), raw
    except (IndexError, UnicodeDecodeError):
        return None


def parameters_of(owner: Any) -> Parameters:
    given = owner.parameters
    if not given:
        return {}
    if len(given) > MAX_MEMBERS:
        raise RequestError(f"There are {len(given):,} parameters, but the most is {MAX_MEMBERS}.")
    return {name: getattr(item, kind) for name, item in given.items() if (kind := item.WhichOneof("choice"))}


def decode_request(message: Any, raw: Sequence[bytes | memoryview], limits: Limits) -> InferRequest:
    """The request in a ModelInferRequest. Raw inputs are viewed, and typed contents are copied."""
    request = new_request(message.id, parameters_of(message), binary_by_default=True)
    check_count(message.inputs, "inputs", limits)
    check_count(message.outputs, "outputs", limits)
    used = 0
    for entry in message.inputs:
        name, datatype = entry.name, entry.datatype
        shape = tensors.checked_shape(name, datatype, entry.shape, limits)
        data: Array | SharedSpan | None = shared_span(parameters_of(entry), name, request)
        if (data is not None or raw) and entry.contents.ListFields():
            raise RequestError(f"Input {brief(name)} mixes contents with raw or shared data. Use one kind.")
        if data is None and not raw:
            data = _from_contents(name, datatype, shape, entry.contents)
        elif data is None:
            if used == len(raw):
                raise RequestError(f"raw_input_contents has {used} entries, and none for {brief(name)}.")
            data = tensors.from_binary(name, datatype, shape, raw[used])
            used += 1
        request.inputs.append(WireTensor(name, datatype, shape, data))
    if used != len(raw):
        raise RequestError(f"raw_input_contents has {len(raw):,} entries, but {used} inputs need one.")
    for entry in message.outputs:
        add_requested_output(request, entry.name, parameters_of(entry))
    return request


def _from_contents(name: str, datatype: str, shape: tensors.Shape, contents: Any) -> Array:
    if datatype not in _CONTENTS:
        raise RequestError(f"Input {brief(name)} is {datatype}, which travels only in raw_input_contents.")
    field, dtype = _CONTENTS[datatype]
    for other, _ in contents.ListFields():
        if other.name != field:
            raise RequestError(f"Input {brief(name)} is {datatype}, so it goes in {field}, not {other.name}.")
    values = getattr(contents, field)
    tensors.check_value_count(name, shape, len(values))
    if datatype == "BYTES":
        return tensors.from_strings(shape, values)
    return tensors.narrowed(name, datatype, np.fromiter(values, dtype, len(values))).reshape(shape)


def encode_response(response: InferResponse, final: bool | None = None) -> bytes:
    """A ModelInferResponse, or with `final` a ModelStreamInferResponse. It copies each tensor once.

    Protobuf would copy each three times. It writes the other fields, and messages merge when they are joined.
    """
    forms = []
    raw: list[bytes | memoryview] = []
    for tensor in response.outputs:
        data = tensor.data
        span = tuple(data.parameters().items()) if isinstance(data, SharedSpan) else ()
        forms.append((tensor.name, tensor.datatype, tensor.shape, span))
        # Clients find them by position.
        content = b"" if span else tensor.packed or tensors.to_binary(np.asarray(data))
        raw += (_field_head(_RAW_OUTPUT_TAG, len(content)), content)
    parts: list[Any] = [_head(response.model, response.version, tuple(forms), final)]
    if response.id or response.parameters:
        own = message_class("ModelInferResponse")(id=response.id)
        _set_parameters(own, {name: v for name, v in (response.parameters or {}).items() if name != _FINAL})
        parts.append(own.SerializeToString())
    parts += raw
    if final is not None:
        parts.insert(0, _field_head(_STREAM_RESPONSE_TAG, sum(map(len, parts))))
    return b"".join(parts)


def encode_stream_error(error: RequestError, request_id: str, final: bool) -> bytes:
    reply = message_class("ModelStreamInferResponse")(error_message=str(error) or "The model failed.")
    reply.infer_response.id = request_id
    _set_parameters(reply.infer_response, {_FINAL: final})
    return bytes(reply.SerializeToString())


@lru_cache(_MOST_TEMPLATES)
def _head(
    model: str, version: str, forms: tuple[tuple[str, str, tensors.Shape, Any], ...], final: bool | None
) -> bytes:
    message = message_class("ModelInferResponse")(model_name=model, model_version=version)
    if final is not None:
        _set_parameters(message, {_FINAL: final})
    for name, datatype, shape, parameters in forms:
        _set_parameters(message.outputs.add(name=name, datatype=datatype, shape=shape), dict(parameters))
    return bytes(message.SerializeToString())


def _field_head(tag: int, length: int) -> bytes:
    head = [tag]
    while length >= 0x80:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    head.append(length)
    return bytes(head)


def _set_parameters(owner: Any, parameters: Parameters) -> None:
    for name, value in parameters.items():
        setattr(owner.parameters[name], _PARAMETER_FIELDS[type(value)], value)
