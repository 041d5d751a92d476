"""Pooling over windows, fixed or adaptive."""

import numpy as np

from tensorbind.paddle.lowering.call import Call, channels_first, lowers
from tensorbind.paddle.lowering.layers import explicit_pads, same_pads
from tensorbind.paddle.lowering.writer import CannotLowerError, Value, Writer


@lowers("pool2d", "pool3d", "max_pool2d_with_index", "max_pool3d_with_index")
def pool(g: Writer, op: Call) -> Value:
    is_max = op.get("pooling_type", "max") == "max"

    if op.adaptive and (op.global_pooling or op.get("pooling_type") == "max"):
        raise CannotLowerError(
            "with adaptive=True and a maximum or global_pooling, where Paddle's kernels differ"
        )

    def over_planes(x: Value) -> Value:
        if op.global_pooling or (op.adaptive and set(op.kernel_size) == {1}):
            return g("GlobalMaxPool" if is_max else "GlobalAveragePool", x)
        if not op.adaptive:
            return _windows(g, op, x, is_max)
        for axis, count in enumerate(op.kernel_size, 2):
            x = _adaptive(g, x, axis, count, op.x.rank, is_max)
        return x

    return channels_first(op.x, op.get("data_format", ""), over_planes)


def _windows(g: Writer, op: Call, x: Value, is_max: bool) -> Value:
    kernel, strides, count = op.kernel_size, op.strides, len(op.kernel_size)
    algorithm, exclusive = op.get("padding_algorithm", "EXPLICIT"), is_max or op.exclusive
    pads = explicit_pads(op.paddings, algorithm, count)
    kind, window = "MaxPool" if is_max else "AveragePool", {"kernel_shape": kernel, "strides": strides}
    if algorithm == "SAME":
        if exclusive and all(np.greater_equal(kernel, strides)):
            return g(kind, x, auto_pad="SAME_UPPER", **window)
        before, after = same_pads(g, x.shape(2), kernel, strides)
    else:
        # ONNX has no window that lies wholly in the padding, and counts that at the end in another way.
        reach = np.add(pads, [0] * count + [(stride - 1) * op.ceil_mode for stride in strides])
        if all(reach < kernel * 2) and (exclusive or all(reach[count:] <= pads[:count])):
            counted = None if exclusive else 1
            return g(kind, x, pads=pads, ceil_mode=int(op.ceil_mode), count_include_pad=counted, **window)
        before, after = g.sizes(pads[:count]), g.sizes(pads[count:])
    if op.ceil_mode:
        after = after + (g.sizes(kernel) - x.shape(2) - before - after) % strides

    def pooled(value: Value, first: Value, last: Value, filler: float) -> Value:
        padded = g("Pad", value, g.sizes(0, 0, first, 0, 0, last), g.constant(filler, x.dtype))
        return g(kind, padded, **window)

    if is_max:
        return pooled(x, before, after, float(np.finfo(np.float32).min))
    if exclusive:
        share = pooled(g.fill(1, x.dtype, 1, 1, x.shape(2)), before, after, 0)
    else:  # Paddle counts as much padding at the end as there is at the beginning.
        tail = g("Min", before, after)
        share = pooled(g.fill(1, x.dtype, 1, 1, x.shape(2) + before + tail), before * 0, after - tail, 0)
    return pooled(x, before, after, 0) / share


def _adaptive(g: Writer, x: Value, axis: int, count: int, rank: int, is_max: bool) -> Value:
    """The windows differ in length. A short one repeats its last element, which an average leaves out."""
    size, windows = x.size(axis), np.arange(count)[:, None]
    starts, ends = size * windows / count, (size * (windows + 1) + (count - 1)) / count
    places = starts + g.count((ends - starts).reduce("Max"))
    taken = g("Gather", x, g("Min", places, ends - 1), axis=axis)
    if is_max:
        return taken.reduce("Max", axis + 1)
    trailing = range(axis + 1 - rank, 0)
    total = g("Where", (places < ends).unsqueeze(*trailing), taken, 0).reduce("Sum", axis + 1)
    return total / (ends - starts).squeeze(1).cast(x.dtype).unsqueeze(*trailing)
