"""A model's bytes without its weights. Like `outline`, whose walk it shares, it needs no `onnx`."""

import re

from tensorbind.graph.outline import (
    _NAME,
    _PATHS_TO_TENSORS,
    _SIZED,
    Contents,
    _field,
    _fields,
    is_ort_format,
)

_LARGEST_KEPT = 1024
_QUANTISED = re.compile(rb"Integer|QLinear|QGemm|uantize")


def quantised_skeleton(data: Contents) -> bytes | None:
    """The model without the values of its large tensors, or None if it names no quantised operator."""
    if is_ort_format(data) or not _names_quantised(data, "model", 0, len(data)):
        return None
    return b"".join(_pruned(data, "model", 0, len(data)))


def _names_quantised(data: Contents, message: str, *extent: int) -> bool:
    for number, kind, _, start, end in _fields(data, *extent):
        inner = _PATHS_TO_TENSORS[message].get(number) if kind == _SIZED else None
        if end - start <= _LARGEST_KEPT:
            if (inner or message == "node") and _QUANTISED.search(data[start:end]):
                return True
        elif inner and inner != "tensor" and _names_quantised(data, inner, start, end):
            return True
    return False


def _pruned(data: Contents, message: str, *extent: int) -> list[bytes]:
    pieces, paths = [], _PATHS_TO_TENSORS.get(message, {})
    for number, _, head, start, end in _fields(data, *extent):
        is_large = end - start > _LARGEST_KEPT
        if is_large and number in paths:
            pieces += _field(number, _pruned(data, paths[number], start, end))
        elif not is_large or message != "tensor" or number == _NAME:
            pieces.append(data[head:end])
    return pieces
