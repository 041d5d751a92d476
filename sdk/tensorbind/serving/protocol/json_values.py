"""JSON whose numbers go from text to an array with no Python object for each."""

import json
import math
import re
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson
import simdjson

from tensorbind.config.base import brief
from tensorbind.dtypes import Array
from tensorbind.serving.failures import RequestError
from tensorbind.serving.protocol import tensors
from tensorbind.serving.protocol.messages import MAX_MEMBERS, Parameters, described
from tensorbind.serving.settings import Limits

# A call of the encoder keeps the GIL, so even on a thread a long one would hold up the event loop.
_WRITTEN_AT_ONCE = 1 << 13
NUMPY = orjson.OPT_SERIALIZE_NUMPY

# The closing quote is optional so that a string that never ends is scanned once, not once per quote.
_STRING = re.compile(rb'("(?:[^"\\]++|\\.)*+"?)', re.DOTALL)
_SMALL_BYTES = 16 << 10
_SHORT_ARRAY = 256
_MAY_LEAVE_FLOAT32 = re.compile(rb"[eE]|[^0-9][0-9]{38}")
_per_thread = threading.local()
_NESTING = bytes(1 if byte in b"[{" else 255 for byte in range(256))
_NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in b"[]{}")
_NON_FINITE = {b"NaN": math.nan, b"-Infinity": -math.inf, b"Infinity": math.inf}
_WIDE_TYPES: dict[str, tuple[Any, type[np.generic]]] = {"I": ("i", np.int64), "U": ("u", np.uint64)}


def parse_object(body: bytes, limits: Limits) -> dict[str, Any]:
    """The members of the JSON object in `body`."""
    _check_depth(body, limits)
    return _parse(body)


def parse_with_non_finite(body: bytes, limits: Limits) -> tuple[dict[str, Any], Any]:
    """The object in `body`, which may hold the bare NaN and Infinity that Python's clients write.

    JSON has no such numbers. They read as 0.0 in the first result. The second is then the same object with
    1, 2 and 3 in their places, so the difference tells `tensor_values` exactly where they were.
    """
    _check_depth(body, limits)
    if body.find(b"NaN") < 0 and body.find(b"Infinity") < 0:
        return _parse(body), None
    pieces = _STRING.split(body)
    return _parse(_with_numbers(pieces, (0, 0, 0))), _parse(_with_numbers(pieces, (1, 2, 3)))


def _with_numbers(pieces: list[bytes], numbers: tuple[int, int, int]) -> bytes:
    changed = pieces.copy()
    for word, number in zip(_NON_FINITE, numbers, strict=True):
        changed[::2] = [piece.replace(word, b" %d.0 " % number) for piece in changed[::2]]
    return b"".join(changed)


def _check_depth(body: bytes, limits: Limits) -> None:
    if len(body.translate(None, _NOT_BRACKETS)) <= limits.max_json_depth:
        return
    steps = np.frombuffer(_STRING.sub(b"", body).translate(_NESTING, _NOT_BRACKETS), np.int8)
    depth = int(steps.cumsum(dtype=np.int32).max(initial=0))
    if depth > limits.max_json_depth:
        raise RequestError(f"The JSON nests {depth:,} deep, but max_json_depth is {limits.max_json_depth}.")


def _document(body: bytes) -> Any:
    # A parser keeps its buffers, which is worth it only while they are small.
    if len(body) < _SMALL_BYTES:
        try:
            return _per_thread.parser.parse(body)
        except (AttributeError, RuntimeError):  # None yet, or its last document is still in use.
            _per_thread.parser = simdjson.Parser()
            return _per_thread.parser.parse(body)
    return simdjson.Parser().parse(body)


def _parse(body: bytes) -> dict[str, Any]:
    try:
        document = _document(body)
    except (ValueError, RuntimeError) as error:
        cause = "It is not UTF-8." if isinstance(error, UnicodeError) else str(error).partition(": ")[2]
        raise RequestError(f"The body is not valid JSON. {cause}".strip()) from None
    return as_object(document, "The body")


def as_object(value: Any, what: str) -> dict[str, Any]:
    """The members of an object. Those that are arrays or objects stay unread."""
    if type(value) is not simdjson.Object:
        raise RequestError(f"{what} must be an object, but it is {described(value)}.")
    if len(value) > MAX_MEMBERS:
        raise RequestError(f"{what} has {len(value):,} members, but the most is {MAX_MEMBERS}.")
    get = value.get
    return {name: get(name) for name in value}


def as_array(value: object, what: str) -> Any:
    if type(value) is not simdjson.Array:
        raise RequestError(f"{what} must be an array, but it is {described(value)}.")
    return value


def parameters_of(owner: dict[str, Any]) -> Parameters:
    """The `parameters` member of an object."""
    given = owner.get("parameters")
    if given is None:
        return {}
    parameters = as_object(given, "parameters")
    for name, value in parameters.items():
        if not isinstance(value, str | int | float):
            raise RequestError(
                f"Parameter {brief(name)} must be a string, a number or a boolean, "
                f"but it is {described(value)}."
            )
    return parameters


def tensor_values(name: str, datatype: str, shape: tensors.Shape, data: Any, marked: Any = None) -> Array:
    """A new array of the flat or nested values in `data`. `marked` is its twin, if it has non-finite ones."""
    if len(shape) > 1:
        _check_nesting(name, shape, data)
    return _values(name, datatype, shape, data, marked)


def flat_values(name: str, datatype: str, shape: tensors.Shape, array: bytes) -> Array:
    """A new array of the values in the text of one flat JSON array of numbers."""
    try:
        data = _document(array)
    except (ValueError, RuntimeError):
        raise RequestError(f"The data of input {brief(name)} is not valid JSON.") from None
    if datatype == "FP32" and len(array) < _SHORT_ARRAY and not _MAY_LEAVE_FLOAT32.search(array):
        # Watching for an overflow costs more than converting a few numbers.
        flat = np.frombuffer(data.as_buffer(of_type="d")).astype(np.float32)
        tensors.check_value_count(name, shape, flat.size)
        return flat.reshape(shape)
    return _values(name, datatype, shape, data, None)


def _values(name: str, datatype: str, shape: tensors.Shape, data: Any, marked: Any) -> Array:
    try:
        if datatype == "BYTES":
            flat = np.fromiter(_strings(data, math.prod(shape)), object)
        elif datatype == "BOOL":
            flat = _booleans(data)
        else:
            flat = tensors.narrowed(name, datatype, _numbers(datatype, data, marked))
    except RequestError:
        raise
    except (TypeError, ValueError):
        kind = {"BYTES": "strings", "BOOL": "true and false"}.get(datatype, "numbers")
        whole = " that are whole and in its range" if "INT" in datatype else ""
        raise RequestError(f"Input {brief(name)} is {datatype}, so its data must be {kind}{whole}.") from None
    tensors.check_value_count(name, shape, flat.size)
    return flat.reshape(shape)


def _check_nesting(name: str, shape: tensors.Shape, data: Any) -> None:
    """Catch a transposed array, by the first element of each level."""
    sizes = []
    while type(data) is simdjson.Array and len(data):
        sizes.append(len(data))
        data = data[0]
    if len(sizes) == len(shape) and tuple(sizes) != shape:
        raise RequestError(f"Input {brief(name)} has shape {list(shape)}, but its data is nested as {sizes}.")


def _numbers(datatype: str, data: Any, marked: Any) -> Array:
    code, dtype = _WIDE_TYPES.get(datatype[0], ("d", np.float64))
    wide = np.frombuffer(data.as_buffer(of_type=code), dtype)
    if marked is None or code != "d":
        return wide
    marks = np.frombuffer(marked.as_buffer(of_type=code), np.float64)
    return np.select([(wide == 0) & (marks == mark) for mark in (1, 2, 3)], list(_NON_FINITE.values()), wide)


def _booleans(data: Any) -> Array:
    digits = data.mini.translate(None, b"[],")
    flat = np.frombuffer(digits.replace(b"true", b"\1").replace(b"false", b"\0"), np.uint8)
    if flat.max(initial=0) > 1:
        raise TypeError
    return flat.view(np.bool_)


def _strings(data: Any, most: int) -> Iterator[str]:
    open_arrays, count = [iter(data)], 0
    while open_arrays:
        for item in open_arrays[-1]:
            if type(item) is simdjson.Array:
                open_arrays.append(iter(item))
                break
            if type(item) is not str:
                raise TypeError
            if (count := count + 1) > most:
                raise RequestError(f"A BYTES input has more strings than the {most:,} that its shape takes.")
            yield item
        else:
            open_arrays.pop()


def serializable(array: Array) -> object:
    """The flat elements of `array` in a form that orjson writes without loss."""
    flat = array.ravel()
    if len(flat) > _WRITTEN_AT_ONCE:
        parts = (flat[at : at + _WRITTEN_AT_ONCE] for at in range(0, len(flat), _WRITTEN_AT_ONCE))
        texts = [orjson.dumps(serializable(part), option=NUMPY)[1:-1] for part in parts]
        return orjson.Fragment(b"[%b]" % b",".join(texts))
    if flat.dtype.hasobject:
        return flat.tolist()
    if flat.dtype.kind in "biu":
        return flat
    written = orjson.dumps(flat.astype(np.float32) if flat.itemsize < 4 else flat, option=NUMPY)
    # orjson writes null for NaN and the infinities.
    return orjson.Fragment(
        json.dumps(flat.astype(np.float64).tolist()) if written.find(b"n") >= 0 else written
    )
