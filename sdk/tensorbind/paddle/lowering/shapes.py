"""Operators that reshape, join, split or repeat."""

from dataclasses import replace
from typing import Any

import numpy as np

from tensorbind.paddle.lowering.call import Call, lowers
from tensorbind.paddle.lowering.writer import END, Appended, CannotLowerError, Value, Writer


@lowers("shape", "shape64")
def shape(g: Writer, op: Call) -> Value:
    return g("Shape", op.input).cast(op.results[0][0].element)


@lowers("numel")
def numel(g: Writer, op: Call) -> Value:
    return op.like_declared(g("Size", op.input))


@lowers("reshape")
def reshape(g: Writer, op: Call) -> Value:
    result, source = g("Reshape", op.x, g.sizes(op.shape)), op.x.looked_up
    keeps_rows = source and op.shape in ([-1, source[0].declared[1]], [0, source[0].declared[1]])
    return replace(result, looked_up=source) if keeps_rows else result


@lowers("transpose")
def transpose(g: Writer, op: Call) -> Value:
    return g.value(op.x).transpose(*(axis % len(op.perm) for axis in op.perm))


@lowers("squeeze")
def squeeze(g: Writer, op: Call) -> Value:
    x: Value = op.x
    if not op.axis:
        return g("Squeeze", x)
    # Paddle passes over an axis that is longer than 1.
    result = x.squeeze(
        *sorted({axis % x.rank for axis in op.axis if x.rank and op.x.declared[axis] in (1, -1)})
    )
    return op.like_declared(result) if len(op.axis) == x.rank and set(op.x.declared) == {1} else result


@lowers("unsqueeze")
def unsqueeze(g: Writer, op: Call) -> Value:
    x: Value = op.x
    for axis in op.axis:  # Each counts the axes that those before it have added.
        x = x.unsqueeze(axis)
    return x


@lowers("flatten")
def flatten(g: Writer, op: Call) -> Value:
    x: Value = op.x
    if not x.rank:
        return x.reshape(1)
    start, end = op.start_axis % x.rank, op.stop_axis % x.rank + 1
    if (start, end) == (1, x.rank):
        return g("Flatten", x)
    merged = x.size(start)
    for axis in range(start + 1, end):
        merged = merged * x.size(axis)
    return x.reshape(
        [x.size(axis) for axis in range(start)], merged, [x.size(axis) for axis in range(end, x.rank)]
    )


@lowers("/flatten2")
def flatten_to_matrix(g: Writer, op: Call) -> Value:
    return g("Flatten", op.x, axis=op.axis)


@lowers("concat")
def concat(g: Writer, op: Call) -> Value:
    lods = tuple(each.lod for each in op.x)
    appends = op.axis in (0, -op.x[0].rank) and all(lods) and len(set(map(g.depth, lods))) == 1
    return g("Concat", *op.x, axis=op.axis).with_lod(Appended(lods) if appends else lods[0])


@lowers("stack")
def stack(g: Writer, op: Call) -> Value:
    return g("Concat", *(each.unsqueeze(op.axis) for each in op.x), axis=op.axis)


@lowers("unstack", "unbind")
def unstack(g: Writer, op: Call) -> list[Value]:
    x, count = op.get("x") or op.input, len(op.results[0])
    return [
        part.squeeze(op.axis)
        for part in g.several("Split", [x, [1] * count], [x.dtype] * count, axis=op.axis)
    ]


@lowers("split", "split_with_num")
def split(g: Writer, op: Call) -> list[Value]:
    if op.axis < 0:
        raise CannotLowerError("with a negative axis, which Paddle's own kernel does not take")
    count, size = len(op.results[0]), op.x.size(op.axis)
    if op.get("num"):  # With the sections stated, a size that does not divide is an error, as in Paddle.
        sections = g("Expand", size / count, [count])
    else:
        sections = g.sizes(op.sections)
        if sections.constant is None or -1 in sections.constant:
            sections = g("Where", sections < 0, size - sections.reduce("Sum") - 1, sections)
    return g.several("Split", [op.x, sections], [op.x.dtype] * count, axis=op.axis)


@lowers("tile")
def tile(g: Writer, op: Call) -> Value:
    rank, repeats = len(op.results[0][0].shape), g.sizes(op.repeat_times)
    return g("Tile", op.x.unsqueeze(*range(rank - op.x.rank)), g.sizes([1] * rank, repeats)[-rank:])


@lowers("expand")
def expand(g: Writer, op: Call) -> Value:
    sizes = g.sizes(op.shape)
    return g(
        "Expand", op.x, g("Abs", sizes) if sizes.constant is None else np.abs(sizes.constant)
    )  # -1 keeps a size.


@lowers("expand_as")
def expand_as(g: Writer, op: Call) -> Value:
    return g("Expand", op.x, op.y.shape() if op.y else op.target_shape)


@lowers("repeat_interleave")
def repeat_interleave(g: Writer, op: Call) -> Value:
    return g("Gather", op.x, g.count(op.x.size(op.axis) * op.repeats) / op.repeats, axis=op.axis)


@lowers("meshgrid")
def meshgrid(g: Writer, op: Call) -> list[Value]:
    sizes, count = g.sizes([g("Size", each) for each in op.inputs]), len(op.inputs)
    return [
        g("Expand", each.reshape(-1, [1] * (count - axis - 1)), sizes) for axis, each in enumerate(op.inputs)
    ]


@lowers("flip")
def flip(g: Writer, op: Call) -> Value:
    count = len(op.axis)
    return g("Slice", op.x, [-1] * count, [-END] * count, op.axis, [-1] * count)


@lowers("roll")
def roll(g: Writer, op: Call) -> Value:
    x: Value = op.x if op.axis else op.x.reshape(-1)
    for position, axis in enumerate(op.axis or [0]):
        cut = -g.sizes(op.shifts)[[position]] % g("Max", x.size(axis), 1)
        x = g("Concat", x.part(axis, cut, END), x.part(axis, 0, cut), axis=axis)
    return x if op.axis else x.reshape(op.x.shape())


@lowers("tril", "triu", "/tril_triu")
def triangle(g: Writer, op: Call) -> Any:
    return g("Trilu", op.x, op.diagonal, upper=int(not op.get("lower", op.key == "tril")))
