"""Conversions between lengths and offsets, and between packed and padded data."""

import operator
import reprlib
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any, Literal, SupportsIndex

import numpy as np

from tensorbind.dtypes import Array, DataType
from tensorbind.errors import ArgumentError, LoDError, ShapeError
from tensorbind.ragged.step.placement import RowPlacement
from tensorbind.tensor import Tensor
from tensorbind.tensor.convert import to_array
from tensorbind.tensor.lod import LoD, LoDLike, check_rows, parse_lod
from tensorbind.tensor.shapes import parse_shape

Side = Literal["right", "left"]


def offsets_from_lengths(lengths: Iterable[SupportsIndex]) -> list[int]:
    """One level of a LoD: lengths 2, 0 and 3 give `[0, 2, 2, 5]`."""
    try:
        sizes = list(map(operator.index, lengths))
    except TypeError:
        raise LoDError(
            f"Lengths are a list of integers, as in [2, 3], not {reprlib.repr(lengths)}."
        ) from None
    if min(sizes, default=0) < 0:
        index = next(index for index, size in enumerate(sizes) if size < 0)
        raise LoDError(f"Sequence {index} has length {sizes[index]}. Give lengths of 0 or more.")
    return list(accumulate(sizes, initial=0))


def lengths_from_offsets(offsets: Iterable[SupportsIndex]) -> list[int]:
    """The lengths in one level of a LoD: `[0, 2, 2, 5]` gives 2, 0 and 3."""
    return lengths_from_lod([offsets])[0]


def lod_from_lengths(lengths: LoDLike) -> list[list[int]]:
    """A checked LoD from a list of lengths for each level, outermost first."""
    if not isinstance(lengths, Iterable):
        raise LoDError(f"Give a list of lengths for each level, as in [[2, 3]], not {reprlib.repr(lengths)}.")
    levels = list(lengths)
    if any(not isinstance(level, Iterable) for level in levels):
        raise LoDError(f"Give a list of lengths for each level, as in [[2, 3]], not {reprlib.repr(levels)}.")
    return [list(level) for level in parse_lod(map(offsets_from_lengths, levels), "lod_from_lengths")]


def lengths_from_lod(lod: LoDLike) -> list[list[int]]:
    """The lengths in each level of a LoD."""
    return [[stop - start for start, stop in pairwise(level)] for level in parse_lod(lod, "The offsets")]


def pad(
    data: Any,
    lod: LoDLike | None = None,
    *,
    value: float = 0,
    length: int | None = None,
    side: Side = "right",
) -> tuple[Array, Array]:
    """The innermost sequences as a new `[sequences, length, ...]` array, and a mask that is True for them.

    `data` is a Tensor, or an array with `lod`. `length` defaults to the longest. Blocks for a device tensor.
    """
    packed, levels = packed_rows(data, lod, "pad")
    offsets = np.array(levels[-1])
    lengths = np.diff(offsets)
    width = int(lengths.max()) if length is None else length
    shape = parse_shape((len(lengths), width, *packed.shape[1:]), packed.itemsize, "pad")
    if lengths.max() > width:
        index = np.flatnonzero(lengths > width)[0]
        raise ShapeError(f"pad: sequence {index} has {lengths[index]} elements. Raise length from {width}.")
    placement = RowPlacement(offsets[:-1], lengths, width, left=_is_left(side))
    padded = np.empty(shape, packed.dtype)
    placement.pad(padded, packed, to_array(value, DataType.of(packed.dtype), "pad: the data"))
    return padded, placement.real


def unpad(padded: Any, lengths: Iterable[SupportsIndex], *, side: Side = "right") -> Tensor:
    """A copy of the sequences in a `[sequences, length, ...]` array, as a host Tensor with a LoD."""
    array, offsets = to_array(padded, None, "unpad"), offsets_from_lengths(lengths)
    sizes = lengths_from_offsets(offsets)
    if array.ndim < 2 or len(array) != len(sizes) or array.shape[1] < max(sizes):
        raise ShapeError(
            f"unpad: {len(sizes)} sequences of up to {max(sizes)} elements do not lie in shape "
            f"{list(array.shape)}. Give [sequences, length, ...] data and one length for each sequence."
        )
    packed = np.empty((offsets[-1], *array.shape[2:]), array.dtype)
    RowPlacement(np.array(offsets[:-1]), np.array(sizes), array.shape[1], left=_is_left(side)).unpad(
        packed, array
    )
    tensor = Tensor()
    tensor.share_external_data(packed)
    tensor.set_lod([offsets])
    return tensor


def packed_rows(data: Any, lod: LoDLike | None, subject: str) -> tuple[Array, LoD]:
    """`data` on the host, copied only from a device, and the LoD that divides it."""
    if isinstance(data, Tensor):
        lod = data.lod() if lod is None else lod
        data = data.copy_to_cpu() if data.place().is_cuda else data.data()
    levels = parse_lod(() if lod is None else lod, subject)
    if not levels:
        raise LoDError(f"{subject}: the data has no LoD. Pass a Tensor that has one, or lod=[[0, 2, 5]].")
    array = to_array(data, None, subject)
    check_rows(levels, array.shape, subject)
    return array, levels


def _is_left(side: str) -> bool:
    if side not in ("right", "left"):
        raise ArgumentError(f"side is 'right' or 'left', but it is {reprlib.repr(side)}.")
    return side == "left"
