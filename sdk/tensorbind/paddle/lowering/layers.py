"""Convolutions, normalisations, products and embeddings."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensorbind.paddle.lowering.call import Call, channels_first, lowers
from tensorbind.paddle.lowering.writer import Value, Writer


def explicit_pads(paddings: Sequence[int], algorithm: str, count: int) -> list[int]:
    """In ONNX's order: all the beginnings, then all the ends."""
    if algorithm != "EXPLICIT":
        return [0] * 2 * count
    return [*paddings, *paddings] if len(paddings) == count else [*paddings[::2], *paddings[1::2]]


def same_pads(g: Writer, sizes: Value, kernel: Any, strides: Sequence[int]) -> tuple[Value, Value]:
    """The beginnings and the ends that padding_algorithm="SAME" stands for."""
    total = g("Max", (sizes - 1) / strides * strides + kernel - sizes, 0)
    return total / 2, total - total / 2


@lowers("conv2d", "depthwise_conv2d", "conv3d")
def convolution(g: Writer, op: Call) -> Value:
    def convolve(x: Value) -> Value:
        settings: dict[str, Any] = {"strides": op.strides, "group": op.groups}
        if op.filter.constant is not None:
            settings["kernel_shape"] = op.filter.constant.shape[2:]
        if op.padding_algorithm != "SAME":
            pads = explicit_pads(op.paddings, op.padding_algorithm, len(op.strides))
            return g("Conv", x, op.filter, pads=pads, dilations=op.dilations, **settings)
        # With SAME, Paddle drops the dilations.
        if "kernel_shape" in settings and all(np.greater_equal(settings["kernel_shape"], op.strides)):
            return g("Conv", x, op.filter, auto_pad="SAME_UPPER", **settings)
        before, after = same_pads(g, x.shape(2), op.filter.shape(2), op.strides)
        return g("Conv", g("Pad", x, g.sizes(0, 0, before, 0, 0, after)), op.filter, **settings)

    return channels_first(op.input, op.data_format, convolve)


@lowers("conv2d_transpose", "depthwise_conv2d_transpose", "conv3d_transpose")
def transposed_convolution(g: Writer, op: Call) -> Value:
    count = len(op.strides)
    pads = explicit_pads(op.paddings, op.padding_algorithm, count)
    extra = op.output_padding or [0] * count

    def convolve(x: Value) -> Value:
        is_same = op.padding_algorithm == "SAME"
        settings = {
            "strides": op.strides,
            "group": op.groups,
            "dilations": [1] * count if is_same else op.dilations,
        }
        if not is_same and not op.output_size:
            return g(
                "ConvTranspose", x, op.filter, pads=pads, output_padding=op.output_padding or None, **settings
            )
        whole = g("ConvTranspose", x, op.filter, **settings)
        before, after = g.sizes(pads[:count]), g.sizes(pads[count:])
        if is_same:
            before, after = same_pads(g, x.shape(2), op.filter.shape(2), op.strides)
        sizes = g.sizes(op.output_size) if op.output_size else whole.shape(2) - before - after + extra
        longer = g("Pad", whole, g.sizes([0] * (count + 4), g("Max", before + sizes - whole.shape(2), 0)))
        return g("Slice", longer, before, before + sizes, list(range(2, 2 + count)))

    return channels_first(op.input, op.data_format, convolve)


def _scale_and_bias(g: Writer, op: Call, shape: Value) -> tuple[Value, Value]:
    return op.scale or g.fill(1, op.x.dtype, shape), op.bias or g.fill(0, op.x.dtype, shape)


@lowers("batch_norm")
def batch_norm(g: Writer, op: Call) -> Value:
    def normalise(x: Value) -> Value:
        mean, variance = op.mean, op.variance
        if not op.use_global_stats and (op.trainable_statistics or not op.is_test):
            axes = [0, *range(2, op.x.rank)]
            centred = x - x.reduce("Mean", *axes, keep=True)
            mean, variance = x.reduce("Mean", *axes), (centred * centred).reduce("Mean", *axes)
        return g(
            "BatchNormalization", x, *_scale_and_bias(g, op, mean.shape()), mean, variance, epsilon=op.epsilon
        )

    return channels_first(op.x, op.data_format, normalise)


@lowers("layer_norm")
def layer_norm(g: Writer, op: Call) -> Value:
    shape = op.x.shape(op.begin_norm_axis)
    weights = _scale_and_bias(g, op, shape)
    axis = op.begin_norm_axis % op.x.rank - op.x.rank
    shaped = weights if axis == -1 else [each.reshape(shape) for each in weights]
    return g("LayerNormalization", op.x, *shaped, axis=axis, epsilon=op.epsilon)


@lowers("instance_norm")
def instance_norm(g: Writer, op: Call) -> Value:
    x = op.x.unsqueeze(2) if op.x.rank == 2 else op.x
    result = g("InstanceNormalization", x, *_scale_and_bias(g, op, x.size(1)), epsilon=op.epsilon)
    return result.squeeze(2) if op.x.rank == 2 else result


@lowers("group_norm")
def group_norm(g: Writer, op: Call) -> Value:
    def normalise(x: Value) -> Value:
        ones = np.ones(op.groups, x.dtype)
        groups = g(
            "InstanceNormalization", g("Reshape", x, [0, op.groups, -1]), ones, ones * 0, epsilon=op.epsilon
        )
        scale, bias = (each.reshape(-1, [1] * (op.x.rank - 2)) for each in _scale_and_bias(g, op, x.size(1)))
        return groups.reshape(x.shape()) * scale + bias

    return channels_first(op.x, op.data_format, normalise)


@lowers("affine_channel")
def affine_channel(g: Writer, op: Call) -> Value:
    trailing = [1] * (op.x.rank - 2 if op.data_layout == "NCHW" else 0)
    return g("Add", op.x * op.scale.reshape(-1, trailing), op.bias.reshape(-1, trailing))


@lowers("matmul", "/matmul", "bmm", "mv")
def matmul(g: Writer, op: Call) -> Value:
    def operand(value: Value, is_transposed: bool) -> Value:
        last = value.rank - 1
        return value.transpose(*range(last - 1), last, last - 1) if is_transposed and last else value

    x, y = operand(op.x, op.get("transpose_x")), operand(op.y, op.get("transpose_y"))
    # onnxruntime's fusion of a Transpose with its product with a vector gives wrong results.
    is_vector = op.y.rank == 1 < op.x.rank
    result = g("MatMul", x, y.unsqueeze(1)).squeeze(-1) if is_vector else g("MatMul", x, y)
    if op.x.rank == op.y.rank == 1:
        result = op.like_declared(result)
    return result if op.get("alpha", 1) == 1 else result * op.alpha


@lowers("/mul")
def flat_product(g: Writer, op: Call) -> Value:
    rows, columns = op.x_num_col_dims, op.y_num_col_dims
    if (op.x.rank - rows, op.y.rank, columns) == (1, 2, 1):
        return g("MatMul", op.x, op.y)
    product = g("MatMul", g("Flatten", op.x, axis=rows), g("Flatten", op.y, axis=columns))
    return product.reshape(op.x.shape(0, rows), op.y.shape(columns))


@lowers("dot")
def dot(g: Writer, op: Call) -> Value:
    return g("Mul", op.x, op.y).reduce("Sum", -1, keep=len(op.results[0][0].shape) == op.x.rank)


@lowers("bilinear")
def bilinear(g: Writer, op: Call) -> Value:
    result: Value = (g("MatMul", op.x, op.weight) * op.y).reduce("Sum", 2).transpose(1, 0)
    return g("Add", result, op.bias) if op.bias else result


@lowers("embedding", "/lookup_table")
def embedding(g: Writer, op: Call) -> Value:
    ids: Value = op.x.squeeze(-1) if op.key == "/lookup_table" else op.x
    table: Value = op.weight
    is_stored = table.constant is not None and op.padding_idx in range(len(table.constant))
    if table.constant is not None and is_stored and table.constant[op.padding_idx].any():
        cleared = table.constant.copy()
        cleared[op.padding_idx] = 0
        table = g.constant(cleared)
    if op.padding_idx == -1 or is_stored:
        shape = op.results[0][0].shape
        has_one_a_row = table.constant is not None and len(shape) > 1 and set(shape[1:-1]) <= {1}
        return replace(
            table[ids], looked_up=(table, ids.cast(np.int64).reshape(-1)) if has_one_a_row else None
        )
    is_padding = ids.equals(op.padding_idx)
    return g("Where", is_padding.unsqueeze(-1), 0, table[g("Where", is_padding, 0, ids)])
