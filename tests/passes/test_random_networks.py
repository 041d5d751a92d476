"""Each pass, without its check, on seeded random graphs around its pattern, at every opset."""

import itertools
from collections import Counter

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from tensorbind.graph.building import Builder
from tensorbind.runtime.environment import release
from tests.passes.models import assert_same_results, rewritten

OPSETS = range(7, 24 if release() >= (1, 32) else 22)


class Network:
    def __init__(self, seed, opset, shape):
        self.random, self.opset, self.shape = np.random.default_rng(seed), opset, shape
        self.stored, self.values, names = [], ["x"], map("v{}".format, itertools.count())
        self.inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)]
        self.add, self._names = Builder(opset, names.__next__, self.store), names

    def store(self, value):
        """Now and then a constant is a node, or one that the caller may override."""
        tensor, chance = numpy_helper.from_array(np.asarray(value), next(self._names)), self.random.random()
        if chance < 0.1 and (self.opset >= 9 or tensor.data_type == TensorProto.FLOAT):
            return self.add("Constant", value=tensor)
        self.stored.append(tensor)
        if chance < 0.13 and tensor.data_type == TensorProto.FLOAT:
            self.inputs.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        return tensor.name

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def weights(self, *shape):
        return (self.random.normal(size=shape) / np.sqrt(np.prod(shape[1:]) or 1)).astype(np.float32)

    def positive(self, *shape):
        return self.random.uniform(0.5, 1.5, shape).astype(np.float32)

    def sliced(self, x, start, end, axis):
        if self.opset < 10:
            return self.add("Slice", x, starts=[start], ends=[end], axes=[axis])
        return self.add("Slice", x, [start], [end], [axis])

    def model(self, steps, ending=lambda n, x: x):
        for _ in range(self.random.integers(2, 8)):
            self.values.append(self.pick(*steps)(self, self.values[-1]))
        results = {ending(self, self.values[-1]), *self.values[1:2] * (self.random.random() < 0.15)}
        outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in sorted(results)]
        graph = helper.make_graph(self.add.nodes, "random", self.inputs, outputs, self.stored)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=8)


def convolution(n, x):
    channels, count = n.shape[1], len(n.shape) - 2
    size, groups, step = n.pick(1, 3, 3), n.pick(1, 1, 1, 2, channels), n.pick(1, 1, 2)
    padding = n.pick(
        {"pads": [step * (size // 2)] * 2 * count, "dilations": [step] * count}, {"auto_pad": "SAME_UPPER"}
    )
    bias = [n.weights(channels)] * n.pick(0, 1)
    return n.add(
        "Conv", x, n.weights(channels, channels // groups, *[size] * count), *bias, group=groups, **padding
    )


def arithmetic(n, x):
    ones = [1] * (len(n.shape) - 2)
    constant = n.positive(*n.pick([], [1], [n.shape[1], *ones], [1, n.shape[1], *ones]))
    op = n.pick("Add", "Sub", "Mul", "Div")
    return n.add(op, *([x, constant] if op == "Div" or n.pick(0, 1) else [constant, x]))


def hard_swish(n, x):
    shifted, top = n.add("Add", x, np.float32(n.pick(3, 3, 3, 2))), n.pick(6.0, 6.0, 6.0, 5.0)
    gate = (
        n.add("Clip", shifted, min=0.0, max=top)
        if n.opset < 11
        else n.add("Clip", shifted, *np.float32([0, top]))
    )
    return n.add("Div", n.add("Mul", x, gate), np.float32(6))


def gated(n, x):
    summary = n.add("GlobalAveragePool", x) if n.pick(0, 1, 1) else x
    gate = n.add(
        "HardSigmoid", n.add("Conv", summary, n.weights(n.shape[1], n.shape[1], *[1] * (len(n.shape) - 2)))
    )
    return n.add("Add", x, n.add("Mul", x, gate))


def pooling(n, x):
    count = len(n.shape) - 2
    size = n.pick(1, 3)
    return n.add(
        n.pick("AveragePool", "MaxPool"), x, kernel_shape=[size] * count, pads=[size // 2] * 2 * count
    )


def upsampling(n, x):
    size, extra = n.pick(2, 2, 3), n.pick({}, {}, {"output_padding": [1, 1]}, {"pads": [1, 0, 0, 0]})
    return n.add("Relu", n.add("ConvTranspose", x, n.weights(4, 4, size, size), strides=[2, 2], **extra))


IMAGE_STEPS = [
    *[convolution, arithmetic] * 3,
    *(hard_swish, gated, pooling),
    lambda n, x: n.add("BatchNormalization", x, *(n.positive(n.shape[1]) for _ in range(4))),
    lambda n, x: n.add(n.pick("Add", "Mul"), x, n.pick(*n.values)),
    lambda n, x: n.add(n.pick("Identity", "Tanh", "LeakyRelu"), x),
]
IMAGE_ENDINGS = [
    lambda n, x: x,
    upsampling,
    lambda n, x: upsampling(n, upsampling(n, x)),
    lambda n, x: n.add("Softmax", x, axis=1),
    lambda n, x: n.add("Conv", n.add("GlobalAveragePool", arithmetic(n, x)), n.weights(2, 4, 1, 1)),
    lambda n, x: n.add(
        "Add", n.add("MatMul", n.add("Transpose", x, perm=[0, 2, 3, 1]), n.weights(4, 1024)), n.weights(1024)
    ),
]


def attention(n, x):
    def heads(order):
        return n.add(
            "Transpose", n.add("Reshape", n.add("MatMul", x, n.weights(8, 8)), [0, 0, 2, 4]), perm=order
        )

    query, key, value = heads([0, 2, 1, 3]), heads([0, 2, 3, 1]), heads([0, 2, 1, 3])
    scores = n.add("MatMul", n.add("Mul", query, np.float32(n.pick(1, 0.5, -1))), key)
    for _ in range(n.pick(0, 1, 2, 3)):
        bias = n.add("Unsqueeze", n.add("ReduceMean", x, axes=[2], keepdims=0), axes=n.pick([1, 2], [1, 3]))
        scores = n.pick(
            n.add("Add", scores, bias), n.add("Add", bias, scores), n.add("Div", scores, np.float32(2))
        )
    mixed = n.add("MatMul", n.add("Softmax", scores, axis=n.pick(3, 3, 3, 2)), value)
    return n.add("Reshape", n.add("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, 8])


def flat_dense(n, x):
    rows = n.add(
        "Gemm", n.add("Reshape", x, [-1, 8]), n.weights(8, 8), n.weights(8), **n.pick({}, {}, {"transB": 1})
    )
    return n.add("Reshape", rows, n.add("Shape", x))


def over_the_length(n, x):
    return n.add("Div", x, n.add("Cast", n.add("Gather", n.add("Shape", x), 1), to=TensorProto.FLOAT))


TOKEN_STEPS = [
    *[lambda n, x: n.add("Add", n.add("MatMul", x, n.weights(8, 8)), n.weights(8))] * 2,
    *(attention, flat_dense, over_the_length),
    lambda n, x: n.add("Sub", x, n.add("ReduceMean", x, axes=[n.pick(2, 2, 1, 0)])),
    lambda n, x: n.add("Softmax", x, axis=n.pick(1, 2, 2)),
    lambda n, x: n.add("Add", x, n.pick(*n.values)),
    lambda n, x: n.add("MatMul", n.add("Tanh", n.add("MatMul", x, n.add("Transpose", x, perm=[0, 2, 1]))), x),
    lambda n, x: n.add("Concat", n.sliced(x, 4, 8, 2), n.sliced(x, 0, 4, 2), axis=2),
]


def dense_then(ending):
    return lambda n, x: ending(n, n.add("Add", n.add("MatMul", x, n.weights(8, 8)), n.weights(8)))


TOKEN_ENDINGS = [
    lambda n, x: n.add("Gather", x, n.pick(0, -1, 1, [0], [2, 0]), axis=n.pick(1, 1, 1, 0, 2)),
    lambda n, x: n.sliced(x, *n.pick((0, 1), (-1, 2**62), (1, 3), (-2, -1)), 1),
    lambda n, x: n.add("Add", n.add("Gather", x, 0, axis=1), n.add("Gather", x, n.pick(0, 1), axis=1)),
    lambda n, x: n.add("GatherND", x, [[0, 1], [1, 0], [0, 0]]) if n.opset >= 11 else x,
    dense_then(
        lambda n, x: n.add(
            n.pick("ReduceMean", "ReduceSum"), x, axes=n.pick([1], [2], [0, 1]), keepdims=n.pick(0, 1)
        )
    ),
]
KINDS = {
    "images": (
        ["n", 4, "h", "w"],
        IMAGE_STEPS,
        IMAGE_ENDINGS,
        [(2, 4, 6, 7), (1, 4, 1, 1), (0, 4, 3, 3)],
        "flatten_wide_layers fold_gate_shortcuts fold_input_scales fold_output_scales "
        "fuse_hard_swish merge_scales "
        "pool_before_scaling softmax_across_planes unfold_transposed_convolutions",
    ),
    "sound": (
        ["n", 16, "t"], IMAGE_STEPS, IMAGE_ENDINGS[:1],
        [(2, 16, 9), (1, 16, 1), (0, 16, 3)], "convolve_in_two_dimensions"),
    "tokens": (
        ["n", "t", 8],
        TOKEN_STEPS,
        TOKEN_ENDINGS,
        [(2, 5, 8), (3, 3, 8), (1, 1, 8), (0, 4, 8), (2, 0, 8)],
        "compute_only_what_is_read fuse_attention pool_before_dense",
    ),
}  # fmt: skip


@pytest.mark.parametrize("kind", KINDS)
def test_no_pass_changes_a_result(kind):
    shape, steps, endings, shapes, expected = KINDS[kind]
    applied, random = Counter(), np.random.default_rng(0)
    for seed, opset in enumerate([*OPSETS] * 14):
        network = Network(seed, opset, shape)
        model = network.model(steps, network.pick(*endings))
        # What is written for a GPU runs on the CPU too.
        result = rewritten(model, device="cuda" if kind == "tokens" and seed % 2 else "cpu", checked=False)
        assert result.rejected == {}, seed
        feeds = [{"x": random.normal(size=each).astype(np.float32)} for each in shapes]
        overrides = {
            v.name: network.positive(*[d.dim_value for d in v.type.tensor_type.shape.dim])
            for v in network.inputs[1:]
        }
        assert_same_results(model, result.model, [*feeds, feeds[0] | overrides], f"{seed}: {result.applied}")
        applied.update(result.applied.keys())
    assert [name for name in expected.split() if applied[name] < 3] == []
