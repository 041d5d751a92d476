"""The operators that read a LoD."""

import math

import numpy as np

from tensorbind.paddle.lowering import segments
from tensorbind.paddle.lowering.call import Call, lowers
from tensorbind.paddle.lowering.indexing import scatter_rows
from tensorbind.paddle.lowering.writer import CannotLowerError, Value, Writer

# Scattering is slow, so rows are first pooled in runs of this many.
_RUN = 16


def _packed(g: Writer, x: Value) -> tuple[Value, Value]:
    """The rows, and the innermost offsets."""
    offsets = g.levels(x.lod)[-1]
    return segments.checked(x, offsets), offsets


@lowers("/sequence_pool")
def pool(g: Writer, op: Call) -> Value:
    x, offsets = _packed(g, op.x)
    lengths = segments.lengths_of(offsets)
    column = lengths.unsqueeze(*range(1, op.x.rank))
    if op.pooltype in ("FIRST", "LAST"):
        places = offsets[:-1] if op.pooltype == "FIRST" else offsets[1:] - 1
        result = segments.with_last_row(g, x, op.pad_value)[g("Where", lengths > 0, places, -1)]
    else:
        result = _pooled(g, x, offsets, is_max=op.pooltype == "MAX")
        # A looked-up row may have axes of 1 that the table's does not.
        sizes = (
            [*[1] * (op.x.rank - 2), result.size(-1)]
            if x.looked_up
            else [x.size(axis) for axis in range(1, op.x.rank)]
        )
        result = result.reshape(lengths.size(0), sizes)
        if op.pooltype in ("AVERAGE", "SQRT"):
            result = result / (
                g("Sqrt", column.cast(x.dtype)) if op.pooltype == "SQRT" else column.cast(x.dtype)
            )
        result = g("Where", column > 0, result, op.pad_value)
    return result.with_lod(g.levels(op.x.lod)[:-1])


def _pooled(g: Writer, x: Value, offsets: Value, *, is_max: bool) -> Value:
    neutral, lengths = -math.inf if is_max else 0, segments.lengths_of(offsets)
    owners, numbers = segments.rows_of(g, segments.offsets_of(g, (lengths + (_RUN - 1)) / _RUN))
    places = (offsets[owners] + numbers * _RUN).unsqueeze(1) + np.arange(_RUN)
    ends = offsets[owners + 1].unsqueeze(1)
    places = g("Min", places, ends - 1) if is_max else g("Where", places < ends, places, -1)
    runs = segments.over_rows(
        g, x, places, lambda rows: rows.reduce("Max" if is_max else "Sum", 1), has_gaps=not is_max
    )
    start = g.fill(neutral, x.dtype, lengths.shape(), runs.shape(1))
    return scatter_rows(g, start, owners, runs, "max" if is_max else "add")


@lowers("/sequence_softmax")
def softmax(g: Writer, op: Call) -> Value:
    x, offsets = _packed(g, op.x)
    flat, owners = x.reshape(x.size(0)), segments.segment_of_each_row(g, offsets)

    def over_sequence(values: Value, neutral: float, reduction: str) -> Value:
        start = g.fill(neutral, x.dtype, offsets.shape())
        return g("ScatterElements", start, owners, values, reduction=reduction)[owners]

    powers = g("Exp", flat - over_sequence(flat, -math.inf, "max"))
    return (powers / over_sequence(powers, 0, "add")).reshape(x.shape())


@lowers("/sequence_conv")
def convolution(g: Writer, op: Call) -> Value:
    if op.paddingTrainable or op.contextStride != 1:
        raise CannotLowerError("with paddingTrainable, or a contextStride other than 1")
    x, offsets = _packed(g, op.x)
    owners = segments.segment_of_each_row(g, offsets).unsqueeze(1)
    places = g.count(offsets[-1]).unsqueeze(1) + (np.arange(op.contextLength) + op.contextStart)
    places = g("Where", (places >= offsets[owners]) & (places < offsets[owners + 1]), places, -1)
    result = segments.over_rows(
        g, x, places, lambda rows: g("MatMul", g("Flatten", rows), op.filter), has_gaps=True
    )
    return result.reshape(places.size(0), op.filter.size(1))


@lowers("/sequence_expand")
def expand(g: Writer, op: Call) -> Value:
    """Repeats each sequence of x, or each row if it has no LoD, as often as y's sequence is long."""
    repeats = g.levels(op.y.lod)[op.ref_level]
    copies = segments.segment_of_each_row(g, repeats)
    if not g.has_lod(op.x.lod):
        return segments.checked(op.x, repeats.size(0) - 1)[copies]
    x, offsets = _packed(g, op.x)
    offsets = offsets.reshape(repeats.shape())
    expanded = segments.offsets_of(g, segments.lengths_of(offsets)[copies])
    owners, places = segments.rows_of(g, expanded)
    return x[offsets[copies][owners] + places].with_lod((expanded,))


@lowers("/sequence_expand_as")
def expand_as(g: Writer, op: Call) -> Value:
    lod = g.levels(op.y.lod)
    return segments.checked(op.x, lod[0].size(0) - 1)[segments.segment_of_each_row(g, lod[0])].with_lod(lod)


@lowers("/sequence_pad")
def pad(g: Writer, op: Call) -> tuple[Value, Value]:
    x, _ = _packed(g, op.x)
    offsets, *inner = g.levels(op.x.lod)
    if inner:
        raise CannotLowerError("on a LoD of several levels")
    lengths = segments.lengths_of(offsets)
    places = segments.padded_places(g, offsets, g("Max", lengths.reduce("Max"), op.padded_length))
    if op.padded_length != -1:  # A longer sequence fails the run, as in Paddle.
        places = places.reshape(lengths.shape(), op.padded_length)
    filler = op.pad_value if op.x.rank > 1 else op.pad_value.reshape()
    return segments.with_last_row(g, x, filler)[places], lengths


@lowers("/sequence_unpad")
def unpad(g: Writer, op: Call) -> Value:
    offsets = segments.offsets_of(g, op.length.reshape(op.x.size(0)))
    places = g("Concat", *(each.unsqueeze(1) for each in segments.rows_of(g, offsets)), axis=1)
    rows = g("GatherND", op.x, places)
    return (rows.unsqueeze(1) if op.x.rank == 2 else rows).with_lod((offsets,))


@lowers("/sequence_reverse")
def reverse(g: Writer, op: Call) -> Value:
    x, offsets = _packed(g, op.x)
    owners, places = segments.rows_of(g, offsets)
    return x[offsets[owners + 1] - 1 - places]
