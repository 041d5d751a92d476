"""A look at a model's bytes that skips the weights and needs no `onnx`, which is slow to import."""

import math
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from tensorbind.dtypes import DataType

RANDOM_OPERATORS = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
    | {"BiasDropout", "BitmaskBiasDropout", "BitmaskDropout", "Sampling"}
)
_MAYBE_RANDOM = re.compile("|".join([*RANDOM_OPERATORS, "Dropout"]).encode())
# By message, the numbers of the fields that lead to nodes or tensors, and the message that each holds.
_PATHS_TO_NODES = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node"},
    "node": {5: "attribute"},
    "attribute": {6: "graph", 11: "graph"},
}
_PATHS_TO_TENSORS = _PATHS_TO_NODES | {
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}
_NODE_INPUT, _NODE_OPERATOR = 1, 4
_DIMS, _TYPE, _FLOAT_DATA, _NAME, _RAW_DATA, _EXTERNAL_DATA, _DATA_LOCATION = 1, 2, 4, 8, 9, 13, 14
OWN_FILE = "/"
"""The location of a tensor that lies in the model's own bytes. No model that loads has an absolute one."""
_LARGEST_KEPT = 1024
# How the key of a tensor's `location` entry is encoded. Without it, nothing need be walked.
_LOCATION_KEY = b"\n\x08location"
_OWN_ENTRY = _LOCATION_KEY + b"\x12\x01" + OWN_FILE.encode()
_DTYPES = {dtype.value: dtype for dtype in DataType if dtype is not DataType.STRING}
_NUMBER, _SIZED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class Contents(Protocol):
    """Bytes, or a file that is read where it is sliced."""

    def __len__(self) -> int: ...
    def __getitem__(self, part: slice, /) -> bytes: ...


@dataclass(frozen=True)
class ExternalTensor:
    """A tensor whose values lie in another file. `entries` are as the model writes them, unchecked."""

    name: str
    entries: dict[str, str]
    size: int
    """The bytes that its shape and type call for."""
    in_main_graph: bool
    """Whether it is a dense initializer of the main graph."""

    @property
    def location(self) -> str:
        return self.entries.get("location", "")

    @property
    def extent(self) -> tuple[int, int]:
        """Its offset and length in the file. Raises ValueError if either is no number."""
        return int(self.entries.get("offset", 0)), int(self.entries.get("length", 0)) or self.size


def is_ort_format(data: Contents) -> bool:
    """Whether this is onnxruntime's own flatbuffer format."""
    return data[4:8] == b"ORTM"


def may_have(skeleton: bytes, operator: str) -> bool:
    """False only if no node of an ONNX model is of this type. Give the model without its weights."""
    return bytes([_NODE_OPERATOR << 3 | _SIZED, len(operator)]) + operator.encode() in skeleton


def may_be_random(data: bytes) -> bool:
    """Whether a model that onnxruntime has loaded has a random operator, at any depth."""
    if is_ort_format(data):  # It has each name after its length.
        spelled = (len(name).to_bytes(4, "little") + name.encode() for name in (*RANDOM_OPERATORS, "Dropout"))
        return any(map(data.__contains__, spelled))
    random = {name.encode() for name in RANDOM_OPERATORS}
    unread = [("model", 0, len(data))]
    while unread:
        message, *extent = unread.pop()
        inputs, operator, paths = 0, b"", _PATHS_TO_NODES[message]
        for number, kind, _, start, end in _fields(data, *extent):
            if number in paths and kind == _SIZED:
                unread += [(paths[number], start, end)] * bool(_MAYBE_RANDOM.search(data, start, end))
            elif message == "node":
                inputs += number == _NODE_INPUT
                operator = data[start:end] if number == _NODE_OPERATOR else operator
        # Only its third input can put a Dropout into training mode.
        if operator in random or (operator == b"Dropout" and inputs > 2):
            return True
    return False


def may_have_external_data(skeleton: bytes) -> bool:
    """False only if every tensor of a model that `without_weights` gave lies in the model's own file."""
    return skeleton.count(_LOCATION_KEY) > skeleton.count(_OWN_ENTRY)


def declared_scalars(data: Contents) -> set[str]:
    """The inputs and outputs of an ONNX model whose shape is declared, and has no axis."""

    def inner(extents: list[tuple[int, int]], *numbers: int) -> list[tuple[int, int]]:
        fields = (field for extent in extents for field in _fields(data, *extent))
        return [
            (start, end) for number, kind, _, start, end in fields if number in numbers and kind == _SIZED
        ]

    found = set[str]()
    for value in [] if is_ort_format(data) else inner(inner([(0, len(data))], 7), 11, 12):
        shapes = inner(inner(inner([value], 2), 1), 2)  # Its type, that of a tensor, and its shape.
        if shapes and not inner(shapes, 1):
            found.update(os.fsdecode(data[start:end]) for start, end in inner([value], 1))
    return found


def external_tensors(data: Contents) -> list[ExternalTensor]:
    """Those of the main graph, subgraphs, functions, attributes and sparse tensors. It takes any bytes."""
    if is_ort_format(data) or (isinstance(data, bytes) and _LOCATION_KEY not in data):
        return []
    found, unread = [], [("model", 0, 0, len(data))]
    for message, depth, *extent in unread:
        for number, kind, _, start, end in _fields(data, *extent):
            inner = _PATHS_TO_TENSORS[message].get(number) if kind == _SIZED else None
            if inner == "tensor":
                if tensor := _if_external(data, start, end, in_main_graph=depth == 1 and message == "graph"):
                    found.append(tensor)
            elif inner and (inner != "node" or _LOCATION_KEY in data[start:end]):
                unread.append((inner, depth + 1, start, end))
    return found


def with_tensors_inside(data: bytes, read: Callable[[ExternalTensor], bytes | None]) -> list[bytes]:
    """The pieces of a copy of the model, in which each external tensor holds what `read` gives, if any."""

    def pieces(message: str, *extent: int) -> list[bytes]:
        fields = _fields(data, *extent)
        if message == "tensor":
            tensor = _if_external(data, *extent, in_main_graph=False)
            if tensor is None or (values := read(tensor)) is None:
                return [data[slice(*extent)]]
            dropped = _RAW_DATA, _EXTERNAL_DATA, _DATA_LOCATION
            kept = [data[head:end] for number, _, head, _, end in fields if number not in dropped]
            return kept + _field(_RAW_DATA, [values])
        result, paths = [], _PATHS_TO_TENSORS[message]
        for number, kind, head, start, end in fields:
            if kind == _SIZED and number in paths and data.find(_LOCATION_KEY, start, end) >= 0:
                result += _field(number, pieces(paths[number], start, end))
            else:
                result.append(data[head:end])
        return result

    return pieces("model", 0, len(data)) if external_tensors(data) else [data]


def without_weights(data: Contents) -> bytes:
    """A small copy of the model, whose large tensors are external: in OWN_FILE, which is `data`."""

    def pieces(message: str, *extent: int) -> list[bytes]:
        fields, result, last = list(_fields(data, *extent)), [], []
        is_float = message == "tensor" and any(
            number == _TYPE and varint(data, start)[0] == DataType.FLOAT32.value
            for number, _, _, start, _ in fields
        )
        numbers = [field[0] for field in fields]
        for number, kind, head, start, end in fields:
            if kind != _SIZED or end - start <= _LARGEST_KEPT:
                result.append(data[head:end])
            elif message != "tensor":
                inner = _PATHS_TO_TENSORS[message].get(number)
                result += _field(number, pieces(inner, start, end)) if inner else [data[head:end]]
            elif (number == _RAW_DATA or (number == _FLOAT_DATA and is_float)) and numbers.count(number) == 1:
                entries = {"location": OWN_FILE, "offset": str(start), "length": str(end - start)}
                for key, value in entries.items():
                    result += _field(_EXTERNAL_DATA, _field(1, [key.encode()]) + _field(2, [value.encode()]))
                last = [bytes([_DATA_LOCATION << 3, 1])]  # So that it overrides one that the tensor has.
            else:
                result.append(data[head:end])
        return result + last

    return b"".join(pieces("model", 0, len(data)))


def _if_external(data: Contents, *extent: int, in_main_graph: bool) -> ExternalTensor | None:
    name, entries, dims, numbers = "", {}, [], {_TYPE: 0, _DATA_LOCATION: 0}
    for number, kind, _, start, end in _fields(data, *extent):
        if number in numbers and kind == _NUMBER:
            numbers[number] = varint(data, start)[0]
        elif number == _NAME:
            name = os.fsdecode(data[start:end])
        elif number == _EXTERNAL_DATA:
            entry = {n: os.fsdecode(data[first:last]) for n, _, _, first, last in _fields(data, start, end)}
            entries[entry.get(1, "")] = entry.get(2, "")
        while number == _DIMS and start < end:  # They come packed or one by one.
            dim, start = varint(data, start)
            dims.append(dim)
    if numbers[_DATA_LOCATION] != 1:
        return None
    bits = math.prod(dims[:64]) * (_DTYPES[numbers[_TYPE]].bits if numbers[_TYPE] in _DTYPES else 8)
    return ExternalTensor(name, entries, -(-bits // 8), in_main_graph)


def _fields(data: Contents, position: int, end: int) -> Iterator[tuple[int, int, int, int, int]]:
    """Each field's number and wire type, where it begins, and where its value starts and ends.

    What is no field is given as one last field with the number 0.
    """
    while position < end:
        head = position
        key, start = varint(data, head)
        number, kind = key >> 3, key & 7
        if number and kind in _FIXED_SIZES:
            position = start + _FIXED_SIZES[kind]
        elif number and kind in (_NUMBER, _SIZED):
            value, position = varint(data, start)
            if kind == _SIZED:
                start, position = position, position + value
        else:
            number, position = 0, end
        yield number, kind, head, start, min(position, end)


def _field(number: int, pieces: list[bytes]) -> list[bytes]:
    return [_encoded(number << 3 | _SIZED) + _encoded(sum(map(len, pieces))), *pieces]


def _encoded(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encoded(value >> 7)


def varint(data: Contents, position: int) -> tuple[int, int]:
    """Protobuf's integer at `position`, and where it ends: past the data if it is cut."""
    value = shift = 0
    for byte in data[position : position + 10]:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return value, position + shift // 7
    return 0, len(data) + 1
