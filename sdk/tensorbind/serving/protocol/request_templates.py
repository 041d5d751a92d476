"""Decoding that remembers the template of HTTP requests, as a client mostly repeats all but the values.

A template is the request's JSON without its flat arrays of numbers. It is kept only once the full decoder has
accepted it, and it holds no values. Whatever does not fit one goes to the full decoder, which words the
errors. The checks against the model come later.
"""

import re
from typing import NamedTuple

from tensorbind.bounded import BoundedDict
from tensorbind.serving.failures import RequestError
from tensorbind.serving.protocol import json_values, tensors
from tensorbind.serving.protocol.http_codec import decode_request
from tensorbind.serving.protocol.messages import InferRequest, WireTensor
from tensorbind.serving.protocol.pieces import Body
from tensorbind.serving.settings import Limits

# Each open sequence has one.
MOST_TEMPLATES = 2048
_LONGEST_JSON = 8 << 10
_LONGEST_TEMPLATE = 1 << 10
# With no quote or bracket inside, one such array can replace another and leave the structure alone.
_NUMBERS = re.compile(rb'"data": ?(\[[-+0-9.eE, ]*+\])')


class _Input(NamedTuple):
    name: str
    datatype: str
    shape: tensors.Shape
    binary_size: int | None
    """None if its values are the next array in the JSON."""


class _Template(NamedTuple):
    inputs: list[_Input]
    binary_size: int
    settings: InferRequest
    """The request without its inputs."""


class RequestTemplateCache:
    """Only the event loop's thread touches it."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        # None marks a template that only the full decoder can read.
        self._known = BoundedDict[tuple[bytes, ...], _Template | None](MOST_TEMPLATES)

    def __len__(self) -> int:
        return len(self._known)

    def decode(self, body: Body, json_length: int | None) -> InferRequest:
        """What `decode_request` gives. Binary tensors are views of `body`."""
        size = len(body)
        end = size if json_length is None else json_length
        if not 0 < end <= _LONGEST_JSON or end > size:
            return decode_request(body, json_length, self._limits)
        parts = _NUMBERS.split(bytes(body[:end]))
        key = tuple(parts[::2])
        template = self._known.get(key)
        if template is not None and template.binary_size == size - end:
            try:
                return _filled(template, parts, body, end)
            except RequestError:
                pass
        request = decode_request(body, json_length, self._limits)
        step = request.sequence
        seldom_repeats = request.id or request.shares_memory or (step and (step.start or step.end))
        if not seldom_repeats and key not in self._known and sum(map(len, key)) <= _LONGEST_TEMPLATE:
            self._known.put(key, self._template(key, request, size - end))
        return request

    def _template(self, key: tuple[bytes, ...], request: InferRequest, binary_size: int) -> _Template | None:
        """Number the arrays that were cut out, to prove that they are the inputs' data, all and in order."""
        numbered = key[0] + b"".join(b'"data":[%d]%s' % pair for pair in enumerate(key[1:]))
        try:
            entries = json_values.parse_object(numbered, self._limits)["inputs"]
        except RequestError:  # It has a bare NaN.
            return None
        inputs, arrays = [], []
        for entry, tensor in zip(entries, request.inputs, strict=True):
            size = None
            if (data := entry.get("data")) is None:
                size = entry["parameters"]["binary_data_size"]
            else:
                arrays.append(data.mini)
            inputs.append(_Input(tensor.name, tensor.datatype, tensor.shape, size))
        # An array that was not cut out could pass for a number, but then some other "data" was.
        if arrays != [b"[%d]" % index for index in range(len(key) - 1)] or any(b'"data"' in k for k in key):
            return None
        if any(b"\\" in part for part in key):  # An escape can spell "data" another way.
            return None
        return _Template(inputs, binary_size, request.again("", []))


def _filled(template: _Template, parts: list[bytes], body: Body, start: int) -> InferRequest:
    inputs, index = [], 1
    for name, datatype, shape, size in template.inputs:
        if size is None:
            values = json_values.flat_values(name, datatype, shape, parts[index])
            inputs.append(WireTensor(name, datatype, shape, values))
            index += 2
        else:
            raw = (memoryview(body) if isinstance(body, bytes) else body)[start : start + size]
            inputs.append(WireTensor(name, datatype, shape, tensors.from_body(name, datatype, shape, raw)))
            start += size
    return template.settings.again("", inputs)
