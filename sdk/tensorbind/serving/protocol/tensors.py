"""The protocol's datatypes and shapes, and its binary layout of a tensor."""

import math
import struct
from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np

from tensorbind.config.base import brief
from tensorbind.dtypes import Array, DataType
from tensorbind.errors import suggestion
from tensorbind.serving.failures import RequestError, Status
from tensorbind.serving.protocol.messages import described
from tensorbind.serving.protocol.pieces import Pieces, Scattered
from tensorbind.serving.settings import Limits
from tensorbind.tensor import Tensor

# In the order of their numbers in a model configuration, from 1.
DATATYPES = {
    "BOOL": DataType.BOOL,
    "UINT8": DataType.UINT8,
    "UINT16": DataType.UINT16,
    "UINT32": DataType.UINT32,
    "UINT64": DataType.UINT64,
    "INT8": DataType.INT8,
    "INT16": DataType.INT16,
    "INT32": DataType.INT32,
    "INT64": DataType.INT64,
    "FP16": DataType.FLOAT16,
    "FP32": DataType.FLOAT32,
    "FP64": DataType.FLOAT64,
    "BYTES": DataType.STRING,
    "BF16": DataType.BFLOAT16,
}
WIRE_NAMES = {data_type: name for name, data_type in DATATYPES.items()}

MAX_RANK = 32
# Below this size a copy costs less than avoiding it.
LARGE_BYTES = 64 << 10
# More than this many strings take the event loop too long to read or write.
MANY_STRINGS = 1 << 13
_LENGTH = struct.Struct("<I")

Shape = tuple[int, ...]


def checked_shape(name: str, datatype: str, dimensions: Any, limits: Limits) -> Shape:
    """The shape of an input, once its datatype, rank and size are known to be within bounds."""
    if datatype not in DATATYPES:
        raise RequestError(
            f"Input {brief(name)} has the unknown datatype {brief(datatype)}. "
            f"{suggestion(datatype, DATATYPES)}"
        )
    if len(dimensions) > MAX_RANK:
        raise RequestError(f"Input {brief(name)} has {len(dimensions):,} axes, but the most is {MAX_RANK}.")
    shape = tuple(dimensions)
    # An empty tensor is measured by its other axes, from which a model may size its outputs.
    extent = 1
    for size in shape:
        if type(size) is not int or size < 0:
            raise RequestError(
                f"The shape of input {brief(name)} must hold whole numbers from 0 up, not {described(size)}."
            )
        extent *= size or 1
    if datatype == "BYTES":
        most, limit = limits.max_strings, "max_strings"
    else:
        most, limit = limits.max_request_bytes // DATATYPES[datatype].itemsize, "max_request_bytes"
    if extent > most:
        raise RequestError(
            f"Input {brief(name)} has shape {list(shape)}, but {limit} allows {most:,} {datatype} elements. "
            "Send less at once.",
            Status.TOO_LARGE,
        )
    return shape


def check_byte_size(name: str, datatype: str, shape: Shape, size: int) -> None:
    expected = math.prod(shape) * DATATYPES[datatype].itemsize
    if size != expected:
        raise RequestError(
            f"Input {brief(name)} is {datatype} {list(shape)}, which takes {expected:,} bytes, "
            f"but it came with {size:,}."
        )


def from_binary(name: str, datatype: str, shape: Shape, raw: bytes | memoryview) -> Array:
    """The array in `raw`. Numbers are a view that may be unaligned; strings are copied."""
    if datatype == "BYTES":
        return from_strings(shape, _split_strings(name, math.prod(shape), raw))
    check_byte_size(name, datatype, shape, len(raw))
    array = np.ndarray(shape, DATATYPES[datatype].dtype, raw)
    if datatype == "BOOL" and array.size and array.view(np.uint8).max() > 1:
        return np.asarray(array.view(np.uint8) != 0)
    return array


def from_start_of(name: str, datatype: str, shape: Shape, raw: bytes) -> Array:
    """As `from_binary`, but `raw` may go on after the tensor."""
    if datatype == "BYTES":
        return from_strings(shape, islice(_split_strings(name, math.prod(shape), raw), math.prod(shape)))
    return from_binary(name, datatype, shape, raw[: math.prod(shape) * DATATYPES[datatype].itemsize])


def from_body(name: str, datatype: str, shape: Shape, raw: memoryview | Pieces) -> Array | Scattered:
    """As `from_binary`, but a large tensor of numbers that is in pieces stays so."""
    if isinstance(raw, memoryview):
        return from_binary(name, datatype, shape, raw)
    if len(raw) < LARGE_BYTES or datatype in ("BYTES", "BOOL"):
        return from_binary(name, datatype, shape, bytes(raw))
    check_byte_size(name, datatype, shape, len(raw))
    return Scattered(raw, shape, DATATYPES[datatype].dtype)


def _split_strings(name: str, count: int, raw: bytes | memoryview) -> Iterable[bytes | memoryview]:
    end = 0
    for index in range(count):
        start = end + _LENGTH.size
        end = start + (_LENGTH.unpack_from(raw, end)[0] if start <= len(raw) else 0)
        if end > len(raw):
            raise RequestError(
                f"The {len(raw):,} bytes of input {brief(name)} end inside string {index} of {count}."
            )
        yield raw[start:end]
    if end != len(raw):
        raise RequestError(f"Input {brief(name)} has {len(raw) - end:,} bytes after its {count} strings.")


def from_strings(shape: Shape, encoded: Iterable[bytes | memoryview]) -> Array:
    """A new array of as many strings as the shape takes: of str if all are UTF-8, and otherwise of bytes."""
    items = list(map(bytes, encoded))  # A million views would keep the garbage collector busy.
    try:
        return np.fromiter((str(item, "utf-8") for item in items), object).reshape(shape)
    except UnicodeDecodeError:
        return np.fromiter(items, object).reshape(shape)


def is_text(strings: Any) -> bool:
    """Whether the array of a BYTES tensor holds str."""
    return not strings.size or isinstance(strings.flat[0], str)


def with_shape(data: Any, shape: Shape) -> Any:
    """A tensor's data in another shape. No copy."""
    return data.view(shape) if isinstance(data, Tensor) else data.reshape(shape)


def check_value_count(name: str, shape: Shape, count: int) -> None:
    if count != math.prod(shape):
        raise RequestError(
            f"Input {brief(name)} has shape {list(shape)}, which takes {math.prod(shape):,} values, "
            f"but it came with {count:,}."
        )


@np.errstate(over="raise", under="ignore", invalid="ignore")
def _to_float32(wide: Array) -> Array:
    return wide.astype(np.float32)


def narrowed(name: str, datatype: str, wide: Array) -> Array:
    """`wide` in its datatype, copied unless it has that type already. Values out of range are refused."""
    dtype = DATATYPES[datatype].dtype
    if wide.dtype == dtype:
        return wide
    if datatype == "FP32":
        try:
            return _to_float32(wide)
        except FloatingPointError:
            pass  # Find the value to name.
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = wide.astype(dtype)
    if dtype.kind in "iu":
        harmed = narrow != wide
    else:
        harmed = np.isinf(narrow)
        if np.count_nonzero(harmed):
            harmed &= np.isfinite(wide)
    if np.count_nonzero(harmed):
        raise RequestError(f"Input {brief(name)} holds {wide[harmed][0]}, which does not fit {datatype}.")
    return narrow


def to_binary(array: Array) -> bytes | memoryview:
    """The elements in the binary layout: a view of contiguous numbers, and otherwise a copy."""
    if array.dtype.hasobject:
        encoded = (item.encode() for item in array.flat) if is_text(array) else array.flat
        return b"".join(_LENGTH.pack(len(item)) + item for item in encoded)
    return array.ravel().view(np.uint8).data
