"""Small models on which the stand-in has something to do."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import onnx

from tensorbind.ragged.step.masks import MaskPlan
from tests.support import graphs

WORDS, POSITIONS, WIDTH = 50, 64, 512
_RANDOM = np.random.default_rng(0)
_WEIGHTS = {
    "words": _RANDOM.normal(size=(WORDS, WIDTH)),
    "places": _RANDOM.normal(size=(POSITIONS, WIDTH)),
    "dense": _RANDOM.normal(size=(WIDTH, WIDTH)) / WIDTH,
    "head": _RANDOM.normal(size=(WIDTH, 2)),
}
OUTPUTS = {
    "score": "float[batch, 2] score",
    "hidden": "float[batch, length, 512] hidden",
    "noise": "float[batch, length, 512] noise",
    "across": "float[batch, 512, length] across",
}

# Its scale is folded into its convolution.
SCALED = graphs.model(
    "(float[n, 2, h, w] x) => (float[n, 3, h, w] y) { c = Conv(x, kernel) y = Mul(c, scale) }",
    kernel=np.float32([[1, 2], [3, 4], [5, 6]]).reshape(3, 2, 1, 1),
    scale=np.float32([1, 2, 3]).reshape(3, 1, 1),
)
PICTURES = {"x": graphs.floats(2, 2, 3, 3)}


def encoder(
    *outputs, batch="batch", before="e = Identity(placed)", after="hidden = Identity(mixed)", low=-1e4
):
    """One layer of attention with positions. `before` and `after` replace the steps around it."""
    text = f"""(int64[batch, length] ids, int64[batch, length] mask) => (
        {", ".join(OUTPUTS[name] for name in outputs or ["score"])}
    ) <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64 first = {{0}}, float unit = {{1}}> {{
        looked_up = Gather(words, ids)
        size = Shape<start = 1>(ids)
        table = Slice(places, zero, size)
        placed = Add(looked_up, table)
        {before}
        queries = MatMul(e, dense)
        keys = Transpose<perm = [0, 2, 1]>(e)
        products = MatMul(queries, keys)
        real = Cast<to = 1>(mask)
        padding = Sub(unit, real)
        penalty = Mul(padding, low)
        bias = Unsqueeze(penalty, one)
        masked = Add(products, bias)
        weights = Softmax(masked)
        mixed = MatMul(weights, e)
        {after}
        across = Transpose<perm = [0, 2, 1]>(hidden)
        pooled = Gather<axis = 1>(hidden, first)
        score = MatMul(pooled, head)
    }}"""
    weights = {name: value.astype(np.float32) for name, value in _WEIGHTS.items()}
    return graphs.model(text.replace("[batch", f"[{batch}"), low=np.float32(low), **weights)


def batch(lengths=(60, 3, 5, 4, 58, 1, 3, 2, 30, 2) * 2, width=60):
    """The padding holds words too, so that nothing rests on its being zero."""
    mask = np.arange(width) < np.array(lengths)[:, None]
    return {"ids": np.random.default_rng(1).integers(0, WORDS, mask.shape), "mask": mask.astype(np.int64)}


def saved(model, path, **options):
    onnx.save(onnx.load_from_string(model), path, **options)
    return path


def assert_close(found, expected):
    for one, other in zip(found, expected, strict=True):
        scale = np.abs(other[np.isfinite(other)]).max(initial=0)
        np.testing.assert_allclose(one, other, rtol=0, atol=1e-4 * scale, strict=True)


@contextmanager
def recorded_shapes(mask="mask"):
    """The mask's shape in each run of a part of the batch."""
    shapes, original = [], MaskPlan.cut

    def cut(*arguments):
        part = original(*arguments)
        shapes.append(part[mask].shape)
        return part

    with patch.object(MaskPlan, "cut", cut):
        yield shapes
