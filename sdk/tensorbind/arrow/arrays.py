"""Arrow arrays as Tensors and back. The values are shared; only offsets are copied."""

import math
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tensorbind.dtypes import Array, DataType
from tensorbind.errors import ArgumentError, DataTypeError, ShapeError, SharingError
from tensorbind.tensor import Tensor
from tensorbind.tensor.lod import check_rows, parse_lod
from tensorbind.tensor.shapes import MAX_RANK

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
_MOST_IN_A_LIST = 2**31 - 1


def to_tensor(array: Any, *, rank: int | None = None, allow_copy: bool = False) -> Tensor:
    """A read-only host Tensor over an Arrow array's values, which it keeps alive. Each list is a LoD level.

    The innermost fixed-size lists are axes instead. With `rank`, the innermost `rank - 1` lists are, and
    must be of equal lengths. What cannot be shared, such as booleans or several chunks, needs `allow_copy`.
    """
    values, lod = unpack(array, "The Arrow array", rank=rank, allow_copy=allow_copy)
    if values.dtype == object:
        raise DataTypeError("The Arrow array holds strings, and a Tensor holds numbers. Use to_pylist().")
    if lod and lod[-1] == [0]:
        if lod[0] != [0]:
            raise ShapeError(
                "The Arrow array has only empty outer lists, which a LoD cannot describe. Skip it."
            )
        lod = []
    tensor = Tensor()
    tensor.share_external_data(values)
    tensor.set_lod(lod)
    return tensor


def from_tensor(tensor: Tensor, *, fixed_size: bool = True, allow_copy: bool = False) -> pa.Array:
    """An Arrow array over a Tensor's memory, which it keeps alive. Each LoD level is a list.

    Axes after the first are fixed-size lists, or with `fixed_size=False` plain ones. A predictor's result
    never changes; writes to another Tensor show in the array. What cannot be shared, such as booleans or
    device memory, needs `allow_copy`, and then blocks.
    """
    if not isinstance(tensor, Tensor):
        raise ArgumentError(f"from_tensor takes a Tensor, not {reprlib.repr(tensor)}. Use pyarrow.array().")
    subject = f"Tensor {tensor.name()!r}" if tensor.name() else "The tensor"
    if tensor.place().is_cuda:
        _permit_copy(allow_copy, subject, f"is on {tensor.place()}")
    elif tensor.type() is DataType.STRING:
        _permit_copy(allow_copy, subject, "holds Python strings")
    on_host = not tensor.place().is_cuda and tensor.type() is not DataType.STRING
    values = np.asarray(tensor.data() if on_host else tensor.copy_to_cpu())
    return pack(values, tensor.lod(), subject, fixed_size=fixed_size, allow_copy=allow_copy)


def unpack(array: Any, subject: str, *, rank: int | None, allow_copy: bool) -> tuple[Array, list[list[int]]]:
    """The values of nested lists, and their offsets. A level with no lists is `[0]`."""
    array = _as_array(array, subject, allow_copy)
    depth = depth_of(array.type)
    if depth >= MAX_RANK:
        raise ShapeError(f"{subject} nests {depth} lists, and the limit is {MAX_RANK - 1}. Flatten some.")
    if rank is not None and (type(rank) is not int or not 1 <= rank <= depth + 1):
        raise ShapeError(f"{subject} has type {array.type}, which gives rank 1 to {depth + 1}, not {rank!r}.")

    levels: list[Array] = []
    sizes: list[int | None] = []
    while True:
        array, axes = _plain(array, subject, allow_copy)
        if array.null_count:
            row = _row_of(array.is_null().index(True).as_py(), levels)
            raise ArgumentError(f"{subject} has a null in row {row}. Drop such rows, or fill the nulls.")
        if not isinstance(array.type, _LISTS):
            break
        if isinstance(array.type, pa.FixedSizeListType):
            count = len(array)
            for size in axes or [array.type.list_size]:
                levels.append(np.arange(count + 1) * size)
                sizes.append(size)
                count *= size
        else:
            lengths = array.value_lengths().to_numpy()
            if isinstance(array.type, pa.ListViewType | pa.LargeListViewType):
                starts = array.offsets.to_numpy()
                if (starts[1:] != (starts + lengths)[:-1]).any():
                    _permit_copy(allow_copy, subject, "is a list view whose lists do not follow one another")
            levels.append(np.concatenate([[0], lengths.cumsum(dtype=np.int64)]))
            sizes.append(None)
        array = array.flatten()

    if rank is None:
        outer = max((index + 1 for index, size in enumerate(sizes) if size is None), default=0)
    else:
        outer = depth + 1 - rank
    axes = [sizes[index] or _axis_size(levels, index, subject) for index in range(outer, depth)]
    rows = len(levels[outer]) - 1 if outer < depth else len(array)
    values = _values(array, subject, allow_copy).reshape(rows, *axes)
    return values, [level.tolist() for level in levels[:outer]]


def pack(
    values: Array, lod: Sequence[Sequence[int]], subject: str, *, fixed_size: bool, allow_copy: bool
) -> pa.Array:
    """Nested lists over `values`."""
    if not values.ndim:
        raise ShapeError(f"{subject} is a scalar, and an Arrow array has rows. Reshape it to [1].")
    check_rows(parse_lod(lod, subject), values.shape, subject)
    dtype = DataType.of(values.dtype)
    element = arrow_type(dtype, subject)
    if dtype is DataType.BOOL:
        _permit_copy(allow_copy, subject, "holds booleans, which Arrow stores as bits")
    elif dtype.is_extended:
        _permit_copy(allow_copy, subject, f"is {dtype}, which Arrow lacks")
        values = values.astype(element.to_pandas_dtype())
    elif not values.flags.c_contiguous:
        _permit_copy(allow_copy, subject, "is strided")
    flat = np.ascontiguousarray(values).reshape(-1)
    if dtype.kind in ("bool", "string"):
        array = pa.array(flat, element)
    else:
        array = pa.Array.from_buffers(element, len(flat), [None, pa.py_buffer(flat)])

    for axis in reversed(range(1, values.ndim)):
        count, size = math.prod(values.shape[:axis]), values.shape[axis]
        if fixed_size:
            array = pa.Array.from_buffers(pa.list_(array.type, size), count, [None], children=[array])
        else:
            array = _lists(np.arange(count + 1) * size, array)
    for level in reversed(lod):
        array = _lists(np.array(level), array)
    return array


def arrow_type(dtype: DataType, subject: str) -> pa.DataType:
    """The Arrow type that holds every value of `dtype`."""
    if dtype.kind == "complex":
        raise DataTypeError(f"{subject} is {dtype}, and Arrow has no complex numbers. Split them into parts.")
    if dtype.is_extended:
        return pa.float32() if dtype.kind == "float" else pa.int8()
    return pa.string() if dtype is DataType.STRING else pa.from_numpy_dtype(dtype.dtype)


def depth_of(kind: pa.DataType) -> int:
    """How many axes or LoD levels a type has within each row."""
    depth = 0
    while True:
        if isinstance(kind, pa.FixedShapeTensorType):
            depth, kind = depth + max(len(kind.shape), 1), kind.value_type
        elif isinstance(kind, pa.BaseExtensionType):
            kind = kind.storage_type
        elif isinstance(kind, (*_LISTS, pa.DictionaryType)) and not isinstance(kind, pa.MapType):
            depth, kind = depth + isinstance(kind, _LISTS), kind.value_type
        else:
            return depth


def _as_array(array: Any, subject: str, allow_copy: bool) -> pa.Array:
    if not isinstance(array, pa.Array | pa.ChunkedArray):
        if hasattr(array, "__arrow_c_array__"):
            array = pa.array(array)
        elif hasattr(array, "__arrow_c_stream__"):
            array = pa.chunked_array(array)
        else:
            raise ArgumentError(f"Expected an Arrow array, not {reprlib.repr(array)}. Use pyarrow.array().")
    if isinstance(array, pa.Array):
        return array
    chunks = [chunk for chunk in array.chunks if len(chunk)]
    if len(chunks) > 1:
        _permit_copy(allow_copy, subject, f"is in {len(chunks)} chunks")
    return chunks[0] if len(chunks) == 1 else array.combine_chunks()


def _plain(array: pa.Array, subject: str, allow_copy: bool) -> tuple[pa.Array, list[int]]:
    """The array without its encodings, and its axes if it is one of tensors."""
    kind = array.type
    if isinstance(kind, pa.FixedShapeTensorType):
        if kind.permutation and list(kind.permutation) != sorted(kind.permutation):
            raise ShapeError(f"{subject} holds permuted tensors. Convert it with to_numpy_ndarray().")
        return array.storage, list(kind.shape)
    if isinstance(kind, pa.BaseExtensionType):
        return _plain(array.storage, subject, allow_copy)
    if isinstance(kind, pa.DictionaryType):
        _permit_copy(allow_copy, subject, "is dictionary-encoded")
        values = array.dictionary
        if pa.types.is_string_view(values.type):  # pyarrow cannot take rows of these.
            values = pa.array(values.to_pylist(), pa.large_string())
        return _plain(values.take(array.indices), subject, allow_copy)
    if isinstance(kind, pa.MapType):
        raise DataTypeError(f"{subject} holds maps. Give numbers, or lists of them.")
    return array, []


def _values(array: pa.Array, subject: str, allow_copy: bool) -> Array:
    kind = array.type
    if pa.types.is_boolean(kind):
        _permit_copy(allow_copy, subject, "holds booleans, which Arrow stores as bits")
    elif pa.types.is_null(kind):  # What pyarrow infers for lists that are all empty.
        return np.empty(0, np.float32)
    elif not (
        pa.types.is_integer(kind)
        or pa.types.is_floating(kind)
        or kind in (pa.string(), pa.large_string(), pa.string_view())
    ):
        raise DataTypeError(f"{subject} holds {kind}. Cast it to integers, floats or booleans.")
    return np.asarray(array.to_numpy(zero_copy_only=False))


def _axis_size(levels: list[Array], index: int, subject: str) -> int:
    lengths = np.diff(levels[index])
    uneven = np.flatnonzero(lengths != lengths[:1])
    if len(uneven):
        raise ShapeError(
            f"{subject} needs lists of one length to make an axis, but the first has {lengths[0]} items and "
            f"one in row {_row_of(int(uneven[0]), levels[:index])} has {lengths[uneven[0]]}. Correct the "
            "data. A model takes sequences of different lengths through Config(ragged=...)."
        )
    return int(lengths[0]) if len(lengths) else 0


def _row_of(position: int, levels: list[Array]) -> int:
    """The outermost row that holds an item of the last level."""
    for level in reversed(levels):
        position = int(level.searchsorted(position, "right")) - 1
    return position


def _lists(offsets: Array, items: pa.Array) -> pa.Array:
    if len(items) > _MOST_IN_A_LIST:
        return pa.LargeListArray.from_arrays(offsets.astype(np.int64), items)
    return pa.ListArray.from_arrays(offsets.astype(np.int32), items)


def _permit_copy(allow_copy: bool, subject: str, reason: str) -> None:
    if not allow_copy:
        raise SharingError(f"{subject} {reason}, so its values cannot be shared. Pass allow_copy=True.")
