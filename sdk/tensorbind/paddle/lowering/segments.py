"""Rows that offsets divide into segments. Time and memory are linear in the rows, however uneven."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tensorbind.paddle.lowering.writer import END, Value, Writer

_BLOCK = 1024


def offsets_of(g: Writer, lengths: Value) -> Value:
    return g.sizes(0, g("CumSum", lengths.cast(np.int64).reshape(-1), 0))


def lengths_of(offsets: Value) -> Value:
    return offsets[1:] - offsets[:-1]


def segment_of_each_row(g: Writer, offsets: Value) -> Value:
    ends = offsets[1:]
    marks = g.fill(0, np.int64, offsets[-1:] + 1)
    return g(
        "CumSum", g("ScatterElements", marks, ends, g.fill(1, np.int64, ends.shape()), reduction="add"), 0
    )[:-1]


def rows_of(g: Writer, offsets: Value) -> tuple[Value, Value]:
    """For each row, its segment and its place in that."""
    segments = segment_of_each_row(g, offsets)
    return segments, g.count(offsets[-1]) - offsets[segments]


def checked(x: Value, offsets: Value) -> Value:
    """`x`, unless the offsets do not end at its row count: then the run fails."""
    result = x.reshape(offsets[-1:], x.shape(1))
    if not x.looked_up:
        return result
    table, ids = x.looked_up
    return replace(result, looked_up=(table, ids.reshape(offsets[-1:])))


def with_last_row(g: Writer, x: Value, filler: float | Value) -> Value:
    """A copy with one more row, which the index -1 then reads."""
    return g("Concat", x, g("Expand", g.value(filler, x.dtype), g.sizes(1, x.shape(1))), axis=0)


def padded_places(g: Writer, offsets: Value, width: Value | int) -> Value:
    """The rows of each segment side by side, and then -1."""
    places = offsets[:-1].unsqueeze(1) + g.count(width)
    return g("Where", places < offsets[1:].unsqueeze(1), places, -1)


def over_rows(g: Writer, x: Value, places: Value, work: Callable[[Value], Value], *, has_gaps: bool) -> Value:
    """`work` applied to `x[places]`, in blocks that stay in the CPU's caches. A gap, -1, reads zeros.

    `places` is a matrix, and `work` gives one row for each of its rows.
    """
    rows = x
    if x.looked_up:  # The rows come straight from the table, and `x` need never be made.
        rows, ids = x.looked_up
        # An id outside the table fails the run, as in Paddle, even if it would reach the added row.
        ids = g("Where", (ids < 0) | (ids >= rows.size(0)), END, ids)
        places = with_last_row(g, ids, -1)[places]
    if has_gaps:
        rows = with_last_row(g, rows, 0)
    total = places.size(0)
    count = g("Size", places) / _BLOCK + 1
    each = (total + count - 1) / count
    blocks = g("Pad", places, g.sizes(0, 0, count * each - total, 0)).reshape(count, each, places.size(1))
    results = g.stacked(count, lambda turn: work(rows[blocks[turn]]))
    return results.reshape(count * each, results.shape(2))[:total]
