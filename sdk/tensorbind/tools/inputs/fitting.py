"""Gives what a file held the type and shape that a model's input declares."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorbind.config import InputFormat
from tensorbind.dtypes import Array, DataType
from tensorbind.errors import DataTypeError, ShapeError
from tensorbind.graph.specs import TensorSpec
from tensorbind.predictor.formatted import check_type
from tensorbind.tensor.convert import to_array
from tensorbind.tools.files.media import Picture, Sound
from tensorbind.tools.files.non_finite import restored
from tensorbind.tools.files.tables import Table
from tensorbind.tools.inputs.media import fit_picture, fit_sound


def fit_steps(
    value: Any, spec: TensorSpec, shape: list[int] | None, given: InputFormat, *, has_state: bool, bgr: bool
) -> Sequence[Any]:
    """What `value` holds for the input `spec`: one value, or one for each step. They may share its memory."""
    subject = f"Input {spec.name!r}"
    if isinstance(value, Picture | Sound):
        if isinstance(value, Picture):
            steps = [fit_picture(value, spec, shape, given, bgr=bgr)]
        else:
            steps = fit_sound(value, spec, shape, given)
        spec.check_shape(steps[0].shape, subject)
        return steps
    if spec.kind == "sequence" and spec.dtype is not None and isinstance(value, list | np.ndarray):
        return [[_array(item, spec, spec.dtype, subject) for item in value]]
    if spec.kind != "tensor" or spec.dtype is None:
        if isinstance(value, Table):
            raise DataTypeError(f"{subject} is a {spec.kind}, which a table cannot hold. Use JSON.")
        return [value]
    if given.dtype and isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        check_type(spec, given, DataType.of(value.dtype), value.shape)
    array = _array(value, spec, spec.dtype, subject)
    if has_state and (stream := _stream(array, spec, shape, is_table=isinstance(value, Table))) is not None:
        spec.check_shape(stream.shape[1:], f"Each step of input {spec.name!r}")
        return [stream[step, ...] for step in range(len(stream))]
    return [_shaped(array, value, spec, shape, subject)]


def _stream(array: Array, spec: TensorSpec, shape: list[int] | None, *, is_table: bool) -> Array | None:
    """The array with the steps as its first axis, if it is too much for one step."""
    if spec.shape is None or not array.size:
        return None
    if shape is None and not is_table and array.ndim == len(spec.shape) + 1:
        return array
    sizes = [size for size in shape or spec.shape if isinstance(size, int)]
    count = math.prod(sizes)
    if len(sizes) != len(spec.shape) or not 0 < count < array.size or array.size % count:
        return None
    is_flat = array.size in array.shape
    return array.reshape(-1, *sizes) if is_flat or array[0].size == count else None


def _shaped(array: Array, value: Any, spec: TensorSpec, shape: list[int] | None, subject: str) -> Array:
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


def _array(value: Any, spec: TensorSpec, dtype: DataType, subject: str) -> Array:
    if dtype is DataType.STRING:
        has_columns = len(spec.shape or ()) > 1 and (spec.shape or ())[1:] != [1]
        return _strings(
            value.strings(has_columns=has_columns) if isinstance(value, Table) else value, subject
        )
    if isinstance(value, Table):
        return value.numbers(dtype, subject)
    if isinstance(value, bytes):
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
