"""Nodes that resize as OpenCV's INTER_LINEAR does. `frames.py` repeats the letterbox's arithmetic."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from tensorbind.graph.building import Builder

# Before this, Resize cannot sample at the centres of pixels, and Pad takes no computed sizes.
_OPSET_WITH_RESIZE = 11


def resized(add: Builder, opset: int, value: str, shape: Sequence[Any], fill: float | None) -> str:
    """`value`, float32 NCHW, at the last two sizes of `shape`. With a `fill`, inside a letterbox."""
    size = np.array(shape[2:], np.int64)
    if opset < _OPSET_WITH_RESIZE:
        return _by_gathering(add, value, size, fill)
    is_fixed = all(isinstance(each, int) for each in shape)
    front = np.array(shape[:2], np.int64) if is_fixed else add.sizes(value, [0, 1])
    unused = np.zeros(0, np.float32) if opset < 13 else ""

    def resize(to: Any) -> str:
        return add("Resize", value, unused, unused, add("Concat", front, to, axis=0), mode="linear")

    if fill is None:
        return resize(size)
    inner = add("Cast", _fitted(add, value, size), to=TensorProto.INT64)
    border = add("Sub", size, inner)
    before = add("Div", border, [2, 2])
    pads = add("Concat", [0, 0], before, [0, 0], add("Sub", border, before), axis=0)
    return add("Pad", resize(inner), pads, np.float32(fill))


def _fitted(add: Builder, value: str, size: Any) -> str:
    """In float32, the largest height and width within `size` that keep the aspect ratio."""
    frame = add("Cast", add.sizes(value, [2, 3]), to=TensorProto.DOUBLE)
    exact = add("Mul", frame, add("ReduceMin", add("Div", size.astype(np.float64), frame)))
    # This rounds a half to even, as Python does, in any opset.
    rounded = add("Sub", add("Add", exact, np.float64(2**52)), np.float64(2**52))
    return add("Max", add("Cast", rounded, to=TensorProto.FLOAT), np.ones(2, np.float32))


def _by_gathering(add: Builder, value: str, size: Any, fill: float | None) -> str:
    """Each axis in turn, as a weighted sum of the two nearest rows or columns."""
    half, one = np.float32(0.5), np.float32(1)
    frame = add("Cast", add.sizes(value, [2, 3]), to=TensorProto.FLOAT)
    fitted = size.astype(np.float32) if fill is None else _fitted(add, value, size)

    def at_most(number: str, limit: str) -> str:
        return add("Sub", number, add("Relu", add("Sub", number, limit)))

    def along(vector: str, axis: int) -> str:
        return vector if axis else add("Unsqueeze", vector, axes=[1])

    for axis, total in enumerate(size):
        length, inner = add("Gather", frame, axis), add("Gather", fitted, axis)
        before = add("Floor", add("Mul", add("Sub", np.float32(total), inner), half))
        centres = add("Sub", np.arange(total, dtype=np.float32) + half, before)
        position = add("Relu", add("Sub", add("Mul", centres, add("Div", length, inner)), half))
        last, below = add("Sub", length, one), add("Floor", position)
        low, high = (
            add("Gather", value, add("Cast", at_most(each, last), to=TensorProto.INT64), axis=2 + axis)
            for each in (below, add("Add", below, one))
        )
        value = add("Add", low, add("Mul", add("Sub", high, low), along(add("Sub", position, below), axis)))
        if fill is not None:
            is_inside = add("And", add("Less", np.float32(0), centres), add("Less", centres, inner))
            inside = along(add("Cast", is_inside, to=TensorProto.FLOAT), axis)
            value = add(
                "Add", add("Mul", value, inside), add("Mul", add("Sub", one, inside), np.float32(fill))
            )
    return value
