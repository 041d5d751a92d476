"""Rows of state to arrays, and back. The arrays are the same whether or not the cache is kept in place."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorbind.config.base import brief
from tensorbind.dtypes import Array
from tensorbind.errors import ArgumentError, ShapeError
from tensorbind.graph.specs import TensorSpec
from tensorbind.graph.state_plan import Piece, StatePlan
from tensorbind.memory.cuda.stream import Stream
from tensorbind.place import CPU, Place
from tensorbind.predictor import feeding
from tensorbind.predictor.rows import FRESH, Block, Row, Rows, copy_row, resized, shape_in
from tensorbind.state.saved import LENGTHS, SavedState
from tensorbind.tensor.convert import to_array
from tensorbind.tensor.copying import copy_of, region_of_array


def check_is_mapping(state: object) -> None:
    if not isinstance(state, Mapping):
        raise ArgumentError(f"A state is a dict of arrays, but this is a {type(state).__name__}.")


def read_piece(piece: Piece, spec: TensorSpec, rows: Rows, stream: Stream | None) -> Array:
    """A copy that the caller owns. A row that is shorter than the others ends in zeros. Blocks."""
    longest = max(rows or [FRESH], key=lambda row: (row.length, row.block is not None))
    if longest.block is None:
        first = tuple(size if isinstance(size, int) else 1 for size in piece.shape)
        shape = resized(first, (piece.row_axis, len(rows) or 1))
    else:
        shape = shape_in(longest.block, piece, len(rows), longest.length)
    assert spec.dtype is not None
    array = np.full(shape, piece.fill, spec.dtype.dtype)
    target = Block({piece.input: region_of_array(array)}, len(rows), longest.length)
    for place, row in enumerate(rows):
        if row.block is not None:
            copy_row([piece], row, target, place, stream)
    return array


def saved(plan: StatePlan, specs: Mapping[str, TensorSpec], rows: Rows, stream: Stream | None) -> SavedState:
    state = SavedState()
    for piece in plan.pieces:
        array = read_piece(piece, specs[piece.input], rows, stream)
        if piece.output or (array != piece.fill).any():
            state[piece.input] = array
    lengths = {row.length for row in rows}
    if len(lengths) > 1 or (any(lengths) and all(piece.kind != "grows" for piece in plan.pieces)):
        state[LENGTHS] = np.array([row.length for row in rows], np.int64)
    return state


def restored(
    plan: StatePlan,
    specs: Mapping[str, TensorSpec],
    places: Mapping[str, Place],
    state: Mapping[str, Any],
    stream: Stream | None,
) -> Rows:
    """Rows over a copy of `state`."""
    check_is_mapping(state)
    pieces = {piece.input: piece for piece in plan.pieces}
    for name in state.keys() - {LENGTHS}:
        feeding.find(pieces, name, "state input")
    if missing := [name for name, piece in pieces.items() if piece.output and name not in state]:
        raise ArgumentError(f"The state lacks {brief(missing)}. Give all of it, as get_state() does.")
    arrays = {
        name: _array(piece, specs[name], state[name]) for name, piece in pieces.items() if name in state
    }
    for name, array in arrays.items() if plan.is_found else ():
        _check_sizes(pieces[name], array)
    size = _agreed(arrays, {n: p.row_axis for n, p in pieces.items()}, "number of rows", 1)
    # Only pairs that a Config gives may differ in length.
    growing = [(n, p.length_axis) for n, p in pieces.items() if p.kind == "grows"][
        : None if plan.is_found else 1
    ]
    length = _agreed(arrays, dict(growing), "length", 0)
    held = _agreed(
        arrays, {n: p.length_axis for n, p in pieces.items() if p.kind == "held"}, "held length", 0
    )
    for name in pieces.keys() - arrays.keys():
        arrays[name] = _array(pieces[name], specs[name], np.full((size, held), pieces[name].fill, bool))
    lengths = _lengths(plan, state.get(LENGTHS), size, length if growing else None)
    if any(lengths) and not held and any(piece.kind == "held" for piece in plan.pieces):
        raise ShapeError(
            "The state has a cache but its held part is empty. Give all of it, as get_state() does."
        )
    regions = {
        name: copy_of(region_of_array(array), places.get(name, CPU), stream) for name, array in arrays.items()
    }
    block, is_all_cache = Block(regions, size, length), all(piece.kind != "fixed" for piece in plan.pieces)
    return tuple(FRESH if is_all_cache and not n else Row(block, place, n) for place, n in enumerate(lengths))


def _array(piece: Piece, spec: TensorSpec, value: Any) -> Array:
    subject = f"State input {spec.name!r}"
    array = np.asarray(to_array(value, spec.dtype, subject), order="C")
    spec.check_shape(array.shape, subject)
    if array.ndim != len(piece.shape):
        raise ShapeError(
            f"{subject} has rank {len(piece.shape)}, but the shape given is {list(array.shape)}."
        )
    return array


def _check_sizes(piece: Piece, array: Array) -> None:
    """An export may leave free a size that its graph fixes, such as the width of a head."""
    for axis, (size, found) in enumerate(zip(piece.shape, array.shape, strict=True)):
        if axis not in (piece.row_axis, piece.length_axis) and size != found:
            raise ShapeError(
                f"State input {piece.input!r} has size {size} on axis {axis}, but the shape given is "
                f"{list(array.shape)}. Give a state of this model."
            )


def _agreed(arrays: Mapping[str, Array], axes: Mapping[str, int | None], what: str, default: int) -> int:
    sizes = {
        arrays[name].shape[axis]: name for name, axis in axes.items() if axis is not None and name in arrays
    }
    if len(sizes) > 1:
        (one, first), (other, second), *_ = sizes.items()
        raise ShapeError(f"The state's {what} is {one} in {first!r} and {other} in {second!r}. Match them.")
    return next(iter(sizes), default)


def _lengths(plan: StatePlan, given: Any, size: int, room: int | None) -> list[int]:
    lengths = np.full(size, room or 0) if given is None else np.asarray(given)
    most = min(each for each in (room, plan.limit, 2**31 - 1) if each is not None)
    if lengths.shape != (size,) or lengths.dtype.kind not in "iu" or ((lengths < 0) | (lengths > most)).any():
        raise ShapeError(
            f"The state's {size} row(s) have the lengths {brief(lengths.tolist())}, and each must be a whole "
            f"number from 0 to {most}."
        )
    return [int(each) for each in lengths]
