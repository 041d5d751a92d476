"""Resizing, sampling, padding and moving pixels."""

from typing import Any

import numpy as np

from tensorbind.paddle.lowering.call import Call, channels_first, lowers
from tensorbind.paddle.lowering.writer import CannotLowerError, Value, Writer

_RESIZES = [f"{name}_interp" for name in ("linear", "bilinear", "trilinear", "bicubic", "nearest")]


@lowers(*_RESIZES, "/bilinear_interp", "/nearest_interp")
def interpolate(g: Writer, op: Call) -> Value:
    return channels_first(op.x, op.data_format, lambda x: _resized(g, op, x, op.x.rank - 2))


def _resized(g: Writer, op: Call, x: Value, count: int) -> Value:
    sizes, scales = _target(g, op, x, count)
    if op.interp_method == "nearest":
        return _nearest(g, op, x, count, sizes, scales)
    if op.interp_method == "bicubic":
        return _cubic(g, op, x, sizes, scales)
    mapping = "pytorch_half_pixel" if op.align_mode == 0 else "asymmetric"
    settings = {
        "mode": "linear",
        "coordinate_transformation_mode": "align_corners" if op.align_corners else mapping,
    }
    if scales is None:
        return g("Resize", x, None, None, g.sizes(x.shape(0, 2), sizes), **settings)
    return g("Resize", x, None, _for_every_axis(g, scales), **settings)


def _target(g: Writer, op: Call, x: Value, count: int) -> tuple[Value, Value | None]:
    """The new sizes, and the scales where it is those that place the samples."""
    is_scaled = np.size(op.scale) and np.min(op.scale) > 0
    if op.out_size and not op.size_tensor and (is_scaled or op.scale_tensor) and not op.key.startswith("/"):
        raise CannotLowerError("with both an output size and a scale")
    if op.size_tensor or op.out_size:
        return g.sizes(op.size_tensor or op.out_size).reshape(count), None
    if op.scale_tensor:
        scales = g("Expand", op.scale_tensor.reshape(-1), [count])
    elif is_scaled:
        scales = g.constant(np.broadcast_to(op.scale, count), np.float32)
    else:
        return g.sizes([op.out_d, op.out_h, op.out_w][-count:]), None
    return (x.shape(2).cast(np.float32) * scales).cast(np.int64), None if op.key.startswith("/") else scales


def _for_every_axis(g: Writer, scales: Value) -> Value:
    if scales.constant is None:
        return g("Concat", [1, 1], scales, axis=0)
    return g.constant([1, 1, *scales.constant], np.float32)


def _nearest(g: Writer, op: Call, x: Value, count: int, sizes: Value, scales: Value | None) -> Value:
    """onnxruntime divides where Paddle multiplies. That picks the same pixels only for powers of 2."""
    exact = (
        scales is not None
        and scales.constant is not None
        and np.isin(scales.constant, 2 ** np.arange(8)).all()
    )
    if scales is not None and exact and not op.align_corners:
        settings = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return g("Resize", x, None, _for_every_axis(g, scales), mode="nearest", **settings)
    steps = _steps(g, op, x, sizes, scales)
    for axis in reversed(range(count)):
        places = g.count(sizes[axis]).cast(np.float32) * steps[axis] + 0.5 * op.align_corners
        x = g("Gather", x, g("Min", places.cast(np.int64), x.size(axis + 2) - 1), axis=axis + 2)
    return x


def _cubic(g: Writer, op: Call, x: Value, sizes: Value, scales: Value | None) -> Value:
    """onnxruntime's kernel places a lone sample elsewhere, and fails behind a Transpose."""
    steps, shift, taps = _steps(g, op, x, sizes, scales), 0.5 * (not op.align_corners), [-1, 0, 1, 2]
    for axis in (3, 2):
        places = ((g.count(sizes[axis - 2]).cast(np.float32) + shift) * steps[axis - 2] - shift).unsqueeze(1)
        near = g("Floor", places) + taps
        gap = g("Abs", places - near)
        inner, outer = (1.25 * gap - 2.25) * gap * gap + 1, ((3.75 - 0.75 * gap) * gap - 6) * gap + 3
        weights = g("Where", gap <= 1, inner, outer).cast(x.dtype).unsqueeze(*range(axis - 3, 0))
        taken = g("Gather", x, g("Clip", near.cast(np.int64), 0, g.scalar(x.size(axis) - 1)), axis=axis)
        x = (taken * weights).reduce("Sum", axis + 1)
    return x


def _steps(g: Writer, op: Call, x: Value, sizes: Value, scales: Value | None) -> Value:
    """For each axis, how far apart the samples lie."""
    old, new = x.shape(2).cast(np.float32), sizes.cast(np.float32)
    steps = (
        (old - 1) / g("Max", new - 1, 1) if op.align_corners else old / new if scales is None else 1 / scales
    )
    return g("Where", (old - new).reduce("L1").equals(0), 1, g("Where", new > 1, steps, 0))


@lowers("grid_sample")
def grid_sample(g: Writer, op: Call) -> Value:
    settings = {"mode": op.mode, "padding_mode": op.padding_mode, "align_corners": int(op.align_corners)}
    return g("GridSample", op.x, op.grid, **settings)


@lowers("pixel_shuffle")
def pixel_shuffle(g: Writer, op: Call) -> Value:
    return channels_first(
        op.x, op.data_format, lambda x: g("DepthToSpace", x, blocksize=op.upscale_factor, mode="CRD")
    )


@lowers("pixel_unshuffle")
def pixel_unshuffle(g: Writer, op: Call) -> Value:
    def unshuffle(x: Value) -> Value:
        factor = op.downscale_factor
        return _swap_groups(g("SpaceToDepth", x, blocksize=factor), factor * factor)

    return channels_first(op.x, op.data_format, unshuffle)


@lowers("channel_shuffle")
def channel_shuffle(g: Writer, op: Call) -> Value:
    return channels_first(op.x, op.data_format, lambda x: _swap_groups(x, op.groups))


def _swap_groups(x: Value, groups: int) -> Value:
    return (
        x.reshape(x.size(0), groups, x.size(1) / groups, x.shape(2))
        .transpose(0, 2, 1, 3, 4)
        .reshape(x.shape())
    )


@lowers("unfold")
def unfold(g: Writer, op: Call) -> Value:
    x = g("Pad", op.x, [0, 0, *op.paddings[:2], 0, 0, *op.paddings[2:]])
    for axis in (3, 2):
        offsets = np.arange(op.kernel_sizes[axis - 2]) * op.dilations[axis - 2]
        starts = g("Range", 0, g.scalar(x.size(axis) - offsets[-1]), op.strides[axis - 2])
        x = g("Gather", x, starts + offsets[:, None], axis=axis)
    rows = x.size(1) * int(np.prod(op.kernel_sizes))
    return x.transpose(0, 1, 2, 4, 3, 5).reshape(x.size(0), rows, x.size(3) * x.size(5))


@lowers("pad")
def pad(g: Writer, op: Call) -> Value:
    return g("Pad", op.x, [*op.paddings[::2], *op.paddings[1::2]], g.scalar(op.pad_value, op.x.dtype))


@lowers("pad3d")
def pad3d(g: Writer, op: Call) -> Value:
    """Its paddings start from the last axis of the volume."""
    x: Value = op.x
    axes, pads = [3, 2, 1] if op.data_format == "NDHWC" else [4, 3, 2], g.sizes(op.paddings)
    if op.mode == "circular":
        for position, axis in enumerate(axes):
            size = g.scalar(x.size(axis))
            places = g("Range", -pads[2 * position], size + pads[2 * position + 1], 1)
            x = g("Gather", x, places % size, axis=axis)
        return x
    order: Any = np.full((2, 5), 6)
    order[:, axes] = [[0, 2, 4], [1, 3, 5]]
    mode = "edge" if op.mode == "replicate" else op.mode
    return g("Pad", x, g.sizes(pads, 0)[order.ravel()], g.constant(op.pad_value, x.dtype), mode=mode)
