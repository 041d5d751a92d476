"""Rows that offsets divide into segments. Time and memory are linear in the rows, however uneven."""

import numpy as np

from tensorbind.paddle.lowering.writer import Value, Writer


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
    return x.reshape(offsets[-1:], x.shape(1))


def with_last_row(g: Writer, x: Value, filler: float | Value) -> Value:
    """A copy with one more row, which the index -1 then reads."""
    return g("Concat", x, g("Expand", g.value(filler, x.dtype), g.sizes(1, x.shape(1))), axis=0)


def padded_places(g: Writer, offsets: Value, width: Value | int) -> Value:
    """The rows of each segment side by side, and then -1."""
    places = offsets[:-1].unsqueeze(1) + g.count(width)
    return g("Where", places < offsets[1:].unsqueeze(1), places, -1)
