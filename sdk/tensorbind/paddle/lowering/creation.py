"""Operators that make new tensors."""

import math
from typing import Any

import numpy as np

from tensorbind.paddle.lowering.call import Call, lowers
from tensorbind.paddle.lowering.writer import Value, Writer

# A larger constant is made when the model loads, and is not stored in its file.
_MOST_STORED = 64


def _filler(op: Call) -> Any:
    """A .pdmodel may keep the value as text too, which holds the digits that a float does not."""
    text = op.get("str_value")
    if not text or isinstance(op.value, Value):
        return op.value
    return int(text) if text.lstrip("-").isdigit() else float(text)


@lowers("full", "full_with_tensor")
def full(g: Writer, op: Call) -> Value:
    value, sizes = g.scalar(_filler(op), op.dtype), g.sizes(op.shape)
    if value.constant is None or sizes.constant is None or math.prod(sizes.constant.tolist()) > _MOST_STORED:
        return g("Expand", value, sizes)
    return g.constant(np.full(sizes.constant, value.constant))


@lowers("full_int_array")
def full_int_array(g: Writer, op: Call) -> Value:
    return g.constant(op.value, op.dtype)


@lowers("full_like", "/fill_zeros_like")
def full_like(g: Writer, op: Call) -> Value:
    return g.fill(op.get("value", 0), op.get("dtype") or op.x.dtype, op.x.shape())


@lowers("full_batch_size_like")
def full_batch_size_like(g: Writer, op: Call) -> Value:
    sizes, rows = list(op.shape), op.input.size(op.input_dim_idx)
    if op.input_dim_idx == 0 and g.has_lod(op.input.lod):
        rows = g.levels(op.input.lod)[-1].size(0) - 1  # A batch of sequences has as many rows as sequences.
    sizes[op.output_dim_idx] = rows
    return g.fill(_filler(op), op.dtype, sizes)


def listed_values(op: Call) -> Any:
    """An older .pdmodel has an attribute for each type."""
    lists = [op.get(f"{kind}_values") for kind in ("bool", "fp32", "fp64", "int32", "int64")]
    return np.reshape(next(filter(None, lists), op.values), op.shape)


@lowers("assign_value_", "/assign_value")
def assign_value(g: Writer, op: Call) -> Value:
    return g.constant(listed_values(op), op.dtype)


@lowers("arange")
def arange(g: Writer, op: Call) -> Value:
    return g("Range", *(g.scalar(each, op.dtype or op.start.dtype) for each in (op.start, op.end, op.step)))


@lowers("linspace")
def linspace(g: Writer, op: Call) -> Value:
    """Paddle counts the second half from the end."""
    start, stop = (g.scalar(each, op.dtype).cast(np.float64) for each in (op.start, op.stop))
    last = g.scalar(op.number) - 1
    places, step = g.count(last + 1), (stop - start) / g("Max", last, 1).cast(np.float64)
    forward, backward = start + step * places.cast(np.float64), stop - step * (last - places).cast(np.float64)
    return g("Where", places < g("Max", (last + 1) / 2, 1), forward, backward).cast(op.dtype)


@lowers("eye")
def eye(g: Writer, op: Call) -> Value:
    columns = op.num_rows if op.num_columns == -1 else op.num_columns
    return g.count(op.num_rows).unsqueeze(1).equals(g.count(columns)).cast(op.dtype)


@lowers("sequence_mask")
def sequence_mask(g: Writer, op: Call) -> Value:
    lengths: Value = op.x.cast(np.int64)
    longest = lengths.reduce("Max") if not isinstance(op.max_len, Value) and op.max_len < 0 else op.max_len
    return (g.count(longest) < lengths.unsqueeze(-1)).cast(op.out_dtype)
