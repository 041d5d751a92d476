"""Gives what a file held the type and shape that a model's input declares."""

import itertools
import math
from typing import Any

import numpy as np

from tensorbind.dtypes import Array, DataType
from tensorbind.errors import DataTypeError, ShapeError
from tensorbind.graph.specs import TensorSpec
from tensorbind.tensor.convert import to_array
from tensorbind.tools.files.non_finite import restored
from tensorbind.tools.files.tables import Table


def fit(value: Any, spec: TensorSpec, shape: list[int] | None) -> Any:
    """`value` for the input `spec`, reshaped to `shape` if there is one. It may share memory with `value`."""
    subject = f"Input {spec.name!r}"
    if spec.kind == "sequence" and spec.dtype is not None and isinstance(value, list | np.ndarray):
        return [_array(item, spec.dtype, subject) for item in value]
    if spec.kind != "tensor" or spec.dtype is None:
        return value
    array = _array(value, spec.dtype, subject)
    if shape is None and isinstance(value, bytes | Table) and spec.shape is not None:
        shape = _implied_shape(array, spec, is_raw=isinstance(value, bytes))
    if shape is not None:
        if math.prod(shape) != array.size:
            raise ShapeError(
                f"{subject} has {array.size} values, shape {list(array.shape)}, but the shape {shape} holds "
                f"{math.prod(shape)}. Correct the data or --shape."
            )
        array = array.reshape(shape)
    if not spec.ragged:
        spec.check_shape(array.shape, subject)
    return array


def pack_sequences(value: Any, spec: TensorSpec) -> tuple[list[Any], list[list[int]]] | None:
    """The rows and the LoD of a list of sequences for a ragged input. None for anything else."""
    if not spec.ragged or not isinstance(value, list) or not all(isinstance(item, list) for item in value):
        return None
    rows = list(itertools.chain.from_iterable(value))
    return rows, [[0, *itertools.accumulate(map(len, value))]]


def _array(value: Any, dtype: DataType, subject: str) -> Array:
    if dtype is DataType.STRING:
        return _strings(value.lines() if isinstance(value, Table) else value, subject)
    if isinstance(value, Table):
        value = value.numbers()
    elif isinstance(value, bytes):
        if len(value) % dtype.itemsize:
            raise ShapeError(f"{subject} takes {dtype}, but {len(value)} bytes are no whole number of those.")
        value = np.frombuffer(value, dtype.dtype)
    elif isinstance(value, np.ndarray) and dtype.is_extended and value.dtype == f"V{dtype.itemsize}":
        # numpy.save forgets the types of ml_dtypes and keeps their bytes.
        value = value.view(dtype.dtype)
    elif dtype.kind == "float":
        value = restored(value)
    return np.asarray(to_array(value, dtype, subject), order="C")


def _strings(value: Any, subject: str) -> Array:
    array = np.array(value, dtype=object)
    try:
        texts = [item.decode() if isinstance(item, bytes) else item for item in array.flat]
    except UnicodeDecodeError:
        raise DataTypeError(f"{subject} takes strings, but the data is not UTF-8.") from None
    for text in texts:
        if not isinstance(text, str):
            raise DataTypeError(f"{subject} takes strings, but the data holds a {type(text).__name__}.")
    return np.array(texts, dtype=object).reshape(array.shape)


def _implied_shape(array: Array, spec: TensorSpec, *, is_raw: bool) -> list[int] | None:
    """The one shape that data stored without its rank can have."""
    declared = spec.shape or []
    fixed = math.prod(size for size in declared if isinstance(size, int))
    free = sum(not isinstance(size, int) for size in declared)
    if not is_raw and array.ndim == len(declared):
        # numpy.savetxt writes a vector as a column.
        is_one_row = array.ndim == 2 and array.shape[1] == 1 and declared[1] == array.size
        return [1, array.size] if is_one_row else None
    # A table's rows are samples, unless it is a single row or column.
    is_flat = is_raw or array.ndim == 1 or 1 in array.shape
    if free <= 1 and fixed and array.size % fixed == 0:
        shape = [size if isinstance(size, int) else array.size // fixed for size in declared]
        if is_flat or shape[:1] == [len(array)]:
            return shape
    raise ShapeError(
        f"Input {spec.name!r} takes shape {spec.shape_text}, and the file's {array.size} values do not "
        f"settle it. Give the sizes with --shape {spec.name}=AxBxC."
    )
