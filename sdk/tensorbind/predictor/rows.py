"""State as rows that lie in blocks.

Note [Rows]. A Row names a place in a Block and a length, and never changes. So reordering, rewinding and
forking state copy nothing, and a step is committed by taking its new Rows in place of the old. A step writes
only to new blocks, to places that no Row names, or beyond the length of every Row that names the place.
"""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

from tensorbind.config.base import brief
from tensorbind.errors import ArgumentError, UsageError
from tensorbind.graph.state_plan import Piece
from tensorbind.memory.cuda.stream import Stream
from tensorbind.tensor.copying import copy_region
from tensorbind.tensor.region import Region
from tensorbind.tensor.shapes import Shape

Cuts: TypeAlias = Iterable[tuple[int | None, int, int]]
"""Axes, each with a start and a count. An axis of None is passed over."""


@dataclass(eq=False, slots=True)
class Block:
    """`size` rows of every piece, with `length` places on the axes that grow. Its Regions are holders."""

    regions: dict[str, Region]
    size: int
    length: int


class Row(NamedTuple):
    block: Block | None = None
    """None before the first step."""
    place: int = 0
    length: int = 0
    marks: Mapping[str, bytes] = MappingProxyType({})
    """A sample of each input from which held state was made."""


Rows: TypeAlias = tuple[Row, ...]
FRESH = Row()


def part_of(region: Region, cuts: Cuts) -> Region:
    """A view, with no copy."""
    shape, strides, skip = list(region.shape), region.strides, 0
    for axis, start, count in cuts:
        if axis is not None:
            shape[axis], skip = count, skip + start * strides[axis]
    return region.strided(tuple(shape), strides, skip)


def resized(shape: Shape, *sizes: tuple[int | None, int]) -> Shape:
    changes = dict(sizes)
    return tuple(changes.get(axis, size) for axis, size in enumerate(shape))


def shape_in(block: Block, piece: Piece, size: int, length: int) -> Shape:
    """The shape that a piece like the block's has, with so many rows of that length."""
    shape, axis = block.regions[piece.input].shape, piece.length_axis if piece.kind == "grows" else None
    # Pieces need not be equally long.
    return resized(
        shape, (piece.row_axis, size), (axis, shape[axis] + length - block.length if axis is not None else 0)
    )


def copy_row(pieces: Sequence[Piece], row: Row, target: Block, place: int, stream: Stream | None) -> None:
    """Copy the part that is in use. Blocks as `copy_region` does."""
    assert row.block is not None
    for piece in pieces:
        shape, axis = shape_in(row.block, piece, 1, row.length), piece.length_axis
        used = axis, 0, 0 if axis is None else shape[axis]
        source = part_of(row.block.regions[piece.input], [(piece.row_axis, row.place, 1), used])
        if source.nbytes:
            copy_region(
                part_of(target.regions[piece.input], [(piece.row_axis, place, 1), used]), source, stream
            )


def gathered(pieces: Sequence[Piece], rows: Sequence[Row], stream: Stream | None) -> Block:
    """A copy of rows of one length, in the memory where they lie."""
    like, length = rows[0].block, rows[0].length
    assert like is not None
    regions = {
        piece.input: Region.allocate(own.dtype, shape_in(like, piece, len(rows), length), own.place)
        for piece in pieces
        for own in [like.regions[piece.input]]
    }
    block = Block(regions, len(rows), length)
    for place, row in enumerate(rows):
        copy_row(pieces, row, block, place, stream)
    return block


def reordered(pieces: Sequence[Piece], rows: Rows, order: Any) -> Rows:
    if lacking := [piece.input for piece in pieces if piece.row_axis is None]:
        raise UsageError(
            f"State input {lacking[0]!r} has no one free axis for its rows, so they cannot be reordered. "
            "Export the model with a free batch size, or use get_state() and set_state()."
        )
    if not rows:
        raise UsageError(
            "The state has no rows yet. Run a step, or call set_state(), before reorder_state()."
        )
    chosen = _whole_numbers(order)
    if not chosen or not all(0 <= index < len(rows) for index in chosen):
        raise ArgumentError(
            f"rows is a list of row numbers from 0 to {len(rows) - 1}, which may repeat, not {brief(order)}."
        )
    return tuple(rows[index] for index in chosen)


def truncated(pieces: Sequence[Piece], rows: Rows, length: Any) -> Rows:
    """`length` is one for each row, or one for all that are longer."""
    if fixed := [piece.input for piece in pieces if piece.kind == "fixed"]:
        raise UsageError(
            f"State input {fixed[0]!r} has a fixed size, so it cannot be rewound. "
            "Keep a get_state() of the earlier step, and give it to set_state()."
        )
    lengths, longest = [row.length for row in rows], max((row.length for row in rows), default=0)
    if (single := _whole_numbers([length])) and 0 <= single[0] <= longest:
        wanted = [min(single[0], each) for each in lengths]
    else:
        wanted = _whole_numbers(length)
        if (
            not wanted
            or len(wanted) != len(rows)
            or not all(0 <= n <= most for n, most in zip(wanted, lengths, strict=True))
        ):
            raise ArgumentError(
                f"length is a whole number from 0 to {longest}, or one for each row, up to {brief(lengths)}. "
                f"It cannot be {brief(length)}."
            )
    return tuple(row._replace(length=n) if n else FRESH for row, n in zip(rows, wanted, strict=True))


def _whole_numbers(values: Any) -> list[int]:
    try:
        return [] if any(type(each) is bool for each in values) else list(map(operator.index, values))
    except TypeError:
        return []
