"""Lists of sequences to packed rows with a LoD, and back."""

import reprlib
from collections.abc import Iterable
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np

from tensorbind.dtypes import Array, DataType
from tensorbind.errors import ArgumentError, LoDError, ShapeError
from tensorbind.tensor.convert import to_array
from tensorbind.tensor.lod import LoD

MAX_LEVELS = 16


def pack(
    items: list[Any], levels: int | None, dtype: DataType | None, row: tuple[int, ...], subject: str
) -> tuple[Array, LoD]:
    """The rows of all sequences in one new array, and their LoD. `row` is a row's shape if there are none."""
    levels = _depth_of_arrays(items) if levels is None else levels
    if not 1 <= levels <= MAX_LEVELS:
        raise ArgumentError(f"{subject}: sequences nest from 1 to {MAX_LEVELS} levels deep, not {levels}.")
    lod = []
    for level in range(levels):
        if not items:
            raise LoDError(f"{subject}: there are no sequences at level {level}. Pass one, even if empty.")
        lod.append((0, *accumulate(_lengths(items, subject))))
        if level < levels - 1:
            items = list(chain.from_iterable(items))
    return _concatenate(items, dtype, row, subject), tuple(lod)


def unpack(rows: Array, lod: LoD) -> list[Any]:
    """Views of `rows`, in lists nested as deep as the LoD."""
    items: Any = rows
    for level in reversed(lod):
        items = [items[start:end] for start, end in pairwise(level)]
    return list(items)


def as_list(value: Any, what: str, subject: str) -> list[Any]:
    if isinstance(value, str | bytes | dict | set) or not isinstance(value, Iterable) or not _has_axes(value):
        raise ArgumentError(
            f"{subject}: {what} must be a list, such as [[1, 2], [3]], not {reprlib.repr(value)}."
        )
    return list(value)


def _depth_of_arrays(items: list[Any]) -> int:
    """An array is one sequence, so the lists around the first one are the levels. Plain lists have one."""
    for depth in range(1, MAX_LEVELS + 2):
        if any(_is_array(item) for item in items):
            return depth
        first = next((item for item in items if isinstance(item, list | tuple) and item), None)
        if first is None:
            break
        # A sequence of numbers ends the search at once, however long it is.
        items = list(first) if isinstance(first[0], list | tuple) else [first[0]]
    return 1


def _is_array(item: object) -> bool:
    return hasattr(item, "__array__") and _has_axes(item)


def _has_axes(item: object) -> bool:
    return bool(getattr(item, "ndim", 1))


def _lengths(items: list[Any], subject: str) -> list[int]:
    lengths = []
    for index, item in enumerate(items):
        if not isinstance(item, list | tuple | range) and not _is_array(item):
            raise ArgumentError(
                f"{subject}: sequence {index} is {reprlib.repr(item)}, not a list or an array. "
                "Pass a list of sequences, such as [[1, 2], [3]]."
            )
        lengths.append(len(item))
    return lengths


def _concatenate(items: list[Any], dtype: DataType | None, row: tuple[int, ...], subject: str) -> Array:
    filled = {index: item for index, item in enumerate(items) if len(item)}
    if not filled:
        shaped = next((np.asarray(item) for item in items if _is_array(item)), None)
        return np.empty((0, *row), (dtype or DataType.FLOAT32).dtype) if shaped is None else shaped.copy()
    if dtype is DataType.STRING:
        return np.array(list(chain.from_iterable(filled.values())), object)
    try:
        if all(isinstance(item, list | tuple | range) for item in filled.values()):
            return to_array(list(chain.from_iterable(filled.values())), dtype, subject)
        first = next(iter(filled.values()))
        if all(type(item) is np.ndarray and item.dtype == first.dtype for item in filled.values()):
            return to_array(np.concatenate(list(filled.values())), dtype, subject)
    except (ValueError, AttributeError):
        pass  # The slow way below converts them one by one, and so can name the sequence at fault.
    arrays: list[Array] = []
    for index, item in filled.items():
        array = _one_sequence(item, dtype, f"{subject}, sequence {index}")
        if arrays and array.shape[1:] != arrays[0].shape[1:]:
            raise ShapeError(
                f"{subject}: the rows of sequence {index} have shape {list(array.shape[1:])}, and earlier "
                f"ones {list(arrays[0].shape[1:])}. Make them alike, or use copy_from_sequences(levels=2)."
            )
        arrays.append(array)
    return np.concatenate(arrays)


def _one_sequence(item: Any, dtype: DataType | None, subject: str) -> Array:
    try:
        return to_array(item, dtype, subject)
    except ShapeError:
        raise ShapeError(
            f"{subject}: its rows differ in shape. Make them alike, or use copy_from_sequences(levels=2)."
        ) from None
