"""A look at a model's bytes that skips the weights and needs no `onnx`, which is slow to import."""

import mmap
from collections.abc import Iterator
from typing import TypeAlias

Contents: TypeAlias = bytes | mmap.mmap

RANDOM_OPERATORS = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
    | {"BiasDropout", "BitmaskBiasDropout", "BitmaskDropout", "Sampling"}
)
# By message, the numbers of the fields that lead to nodes, and the message that each holds.
_PATHS_TO_NODES = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node"},
    "node": {5: "attribute"},
    "attribute": {6: "graph", 11: "graph"},
}
_NODE_INPUT, _NODE_OPERATOR = 1, 4
_FIXED_SIZES = {1: 8, 5: 4}


def is_ort_format(data: Contents) -> bool:
    """Whether this is onnxruntime's own flatbuffer format."""
    return data[4:8] == b"ORTM"


def may_be_random(data: Contents) -> bool:
    """Whether a model that onnxruntime has loaded has a random operator, at any depth."""
    if is_ort_format(data):  # It has each name after its length.
        spelled = (len(name).to_bytes(4, "little") + name.encode() for name in (*RANDOM_OPERATORS, "Dropout"))
        return any(data.find(name) >= 0 for name in spelled)
    random = {name.encode() for name in RANDOM_OPERATORS}
    unread = [("model", 0, len(data))]
    while unread:
        message, *extent = unread.pop()
        inputs, operator, paths = 0, b"", _PATHS_TO_NODES[message]
        for number, start, end in _fields(data, *extent):
            if number in paths:
                unread.append((paths[number], start, end))
            elif message == "node":
                inputs += number == _NODE_INPUT
                operator = data[start:end] if number == _NODE_OPERATOR else operator
        # Only its third input can put a Dropout into training mode.
        if operator in random or (operator == b"Dropout" and inputs > 2):
            return True
    return False


def _fields(data: Contents, position: int, end: int) -> Iterator[tuple[int, int, int]]:
    """The number, start and end of each field of a message that holds a string or another message."""
    while position < end:
        key, position = varint(data, position)
        if key & 7 in _FIXED_SIZES:
            position += _FIXED_SIZES[key & 7]
            continue
        value, position = varint(data, position)
        if key & 7 == 2:
            yield key >> 3, position, min(position + value, end)
            position += value


def varint(data: Contents, position: int) -> tuple[int, int]:
    """Protobuf's integer at `position`, and where it ends: past the data if it is cut."""
    value = shift = 0
    for byte in data[position : position + 10]:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return value, position + shift // 7
    return 0, len(data) + 1
