"""Reading and writing parts of a tensor."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorbind.paddle.lowering.call import Call, lowers
from tensorbind.paddle.lowering.creation import listed_values
from tensorbind.paddle.lowering.writer import END, Value, Writer


def _sliced(g: Writer, x: Value, op: Call, steps: Any, dropped: Sequence[int]) -> Value:
    starts, ends = g.sizes(op.starts), g.sizes(op.ends)
    # x[-1] can be stored as the slice from -1 to 0.
    is_index = np.array([axis in dropped for axis in op.axes], bool)
    if starts.constant is not None and ends.constant is not None:
        ends = g.constant(np.where(is_index & (starts.constant == -1), END, ends.constant))
    elif dropped:
        ends = g("Where", starts.equals(-1) & g.constant(is_index), END, ends)
    if steps and op.key.startswith("/"):  # Paddle 2 stores x[::-1] with -1 for its end.
        ends = g("Where", ends.equals(-1) & (g.sizes(steps) < 0), -END, ends)
    return g("Slice", x, starts, ends, op.axes, g.sizes(steps) if steps else None) if op.axes else x


@lowers("slice", "strided_slice", "/strided_slice")
def slice_(g: Writer, op: Call) -> Value:
    x = op.get("x") or op.input
    if x.is_array:
        return g("SequenceAt", x, g.scalar(g.sizes(op.starts)))
    result = _sliced(g, x, op, op.get("strides"), op.decrease_axis).squeeze(*op.decrease_axis)
    return op.like_declared(result) if len(op.decrease_axis) == x.rank else result


@lowers("set_value", "/set_value", "set_value_with_tensor")
def set_value(g: Writer, op: Call) -> Value:
    """The same slice of the elements' own numbers says where each value goes."""
    x: Value = op.x
    values = op.get("value_tensor") or g.constant(listed_values(op), x.dtype)
    places = _sliced(g, g.count(g("Size", x)).reshape(x.shape()), op, op.steps, op.decrease_axes)
    added = [
        axis + count - sum(each < axis for each in op.decrease_axes)
        for count, axis in enumerate(op.none_axes)
    ]
    places = places.squeeze(*op.decrease_axes).unsqueeze(*added)
    updates = g("Expand", values.cast(x.dtype), places.shape()).reshape(-1)
    return g("ScatterElements", x.reshape(-1), places.reshape(-1), updates).reshape(x.shape())


@lowers("gather", "index_select")
def gather(g: Writer, op: Call) -> Value:
    return g("Gather", op.x, op.index.reshape(-1) if op.index.rank == 2 else op.index, axis=op.axis)


@lowers("gather_nd")
def gather_nd(g: Writer, op: Call) -> Value:
    return g("GatherND", op.x, op.index.cast(np.int64))


@lowers("index_sample")
def index_sample(g: Writer, op: Call) -> Value:
    return g("GatherElements", op.x, op.index, axis=1)


@lowers("take_along_axis")
def take_along_axis(g: Writer, op: Call) -> Value:
    return g("GatherElements", op.arr, op.indices, axis=op.axis)


def scatter_rows(g: Writer, x: Value, rows: Value, updates: Value, reduction: str) -> Value:
    """Rows may repeat. ScatterND would then let its threads race."""
    width = x.shape(1).reduce("Prod", keep=True)
    flat = updates.reshape(g("Size", rows), width)
    places = g("Expand", rows.reshape(-1, 1), flat.shape())
    return g("ScatterElements", x.reshape(x.size(0), width), places, flat, reduction=reduction).reshape(
        x.shape()
    )


@lowers("scatter")
def scatter(g: Writer, op: Call) -> Value:
    updates = op.updates[: g("Size", op.index)] if op.index.rank else op.updates
    if op.overwrite:
        return scatter_rows(g, op.x, op.index, updates, "none")
    cleared = scatter_rows(g, op.x, op.index, g.fill(0, updates.dtype, updates.shape()), "none")
    return scatter_rows(g, cleared, op.index, updates, "add")


@lowers("scatter_nd_add")
def scatter_nd_add(g: Writer, op: Call) -> Value:
    x: Value = op.x
    places = g("GatherND", g.count(g("Size", x)).reshape(x.shape()), op.index.cast(np.int64)).reshape(-1)
    return g("ScatterElements", x.reshape(-1), places, op.updates.reshape(-1), reduction="add").reshape(
        x.shape()
    )


@lowers("masked_select")
def masked_select(g: Writer, op: Call) -> Value:
    x = g("Expand", op.x, op.mask.shape())
    return x.reshape(-1)[g.places(g("Expand", op.mask, x.shape()))]


@lowers("nonzero")
def nonzero(g: Writer, op: Call) -> Value:
    return g("NonZero", op.condition.cast(bool)).transpose(1, 0)


@lowers("one_hot")
def one_hot(g: Writer, op: Call) -> Value:
    return g("Equal", op.x.cast(np.int64).unsqueeze(-1), g.count(op.num_classes)).cast(op.dtype)
