"""Seeded random models of `x` [batch, length, 2] and `mask` [batch, length], many of them near misses."""

import numpy as np
from onnx import TensorProto, helper

from models.graph import Graph

FLOAT = TensorProto.FLOAT


def ints(*values):
    return np.array(values, np.int64)


def number(value):
    return np.float32(value)


class Builder:
    def __init__(self, seed):
        self.random, self.graph = np.random.default_rng(seed), Graph("random")
        self.node = self.graph.node
        self.x = self.graph.input("x", np.float32, ["batch", "length", 2])
        self.mask = self.graph.input("mask", np.float32, ["batch", "length"])
        self.column = self.node("Unsqueeze", self.mask, ints(2))
        self.is_real = self.node("Cast", self.column, to=TensorProto.BOOL)

    def weights(self, *shape):
        return self.random.normal(size=shape).astype(np.float32)

    def size(self, axis):
        return self.node("Gather", self.node("Shape", self.x), np.int64(axis))

    def count(self, axis):
        return self.node("Range", np.int64(0), self.size(axis), np.int64(1))

    def as_float(self, value, *new_axes):
        value = self.node("Cast", value, to=FLOAT)
        return self.node("Unsqueeze", value, ints(*new_axes)) if new_axes else value

    def masked(self, x, fill=0):
        return self.node("Where", self.is_real, x, number(fill))

    def channels_first(self, x, op, *operands, **attributes):
        result = self.node(op, self.node("Transpose", x, perm=[0, 2, 1]), *operands, **attributes)
        return self.node("Transpose", result, perm=[0, 2, 1])

    def convolved(self, x, pads, **attributes):
        return self.channels_first(x, "Conv", self.weights(2, 2, 3), self.weights(2), pads=pads, **attributes)

    def attention(self, x, penalty, along=1):
        keys = self.node("Transpose", self.node("Tanh", x), perm=[0, 2, 1])
        bias = self.node("Mul", self.node("Sub", number(1), self.mask), number(penalty))
        scores = self.node(
            "Add", self.node("MatMul", self.node("Tanh", x), keys), self.node("Unsqueeze", bias, ints(along))
        )
        return self.node("MatMul", self.node("Softmax", scores, axis=-1), x)

    def recurrent(self, x, direction, *, told):
        lengths = self.node(
            "Cast", self.node("ReduceSum", self.mask, ints(1), keepdims=0), to=TensorProto.INT32
        )
        weights = self.weights(1, 2, 2), self.weights(1, 2, 2)
        by_time = self.node("Transpose", x, perm=[1, 0, 2])
        y = self.node(
            "RNN", by_time, *weights, "", lengths if told else "", hidden_size=2, direction=direction
        )
        return self.node("Transpose", self.node("Squeeze", y, ints(1)), perm=[1, 0, 2])

    def quantised(self, x):
        names = [f"{x}_{part}_{self.random.integers(10**9)}" for part in ("values", "scale", "zero")]
        self.graph._append("DynamicQuantizeLinear", [x], names, {})
        return self.node("DequantizeLinear", *names)

    def regrouped(self, x, *target):
        flat = self.node("Softmax", self.node("Reshape", x, ints(*target)), axis=-1)
        return self.node("Reshape", flat, self.node("Shape", x))

    def branched(self, x, condition):
        def branch(op):
            name = f"{op}_{self.random.integers(10**9)}"
            result = helper.make_tensor_value_info(name, FLOAT, None)
            return helper.make_graph([helper.make_node(op, [x], [name])], name, [], [result])

        return self.node("If", condition, then_branch=branch("Neg"), else_branch=branch("Abs"))


# Each takes a Builder and a value of the shape of `x`, and gives another.
HARMLESS = {
    "dense": lambda b, x: b.node("Add", b.node("MatMul", x, b.weights(2, 2)), b.weights(2)),
    "tanh": lambda b, x: b.node("Tanh", x),
    "shift": lambda b, x: b.node("Sub", x, number(3)),
    "times the mask": lambda b, x: b.node("Mul", x, b.column),
    "selected by the mask": lambda b, x: b.masked(x),
    "tokens as rows": lambda b, x: b.regrouped(x, -1, 2),
    "positions": lambda b, x: b.node("Add", x, b.as_float(b.count(1), 1)),
    "running sum": lambda b, x: b.node("CumSum", x, np.int64(1)),
    "causal convolution": lambda b, x: b.convolved(x, [2, 0]),
    "masked convolution": lambda b, x: b.convolved(b.masked(x), [1, 1]),
    "forward recurrence": lambda b, x: b.recurrent(x, "forward", told=False),
    "plus the first": lambda b, x: b.node("Add", x, b.node("Slice", x, ints(0), ints(1), ints(1))),
    "plus the masked sum": lambda b, x: b.node("Add", x, b.node("ReduceSum", b.masked(x), ints(1))),
    "minus the masked maximum": lambda b, x: b.node(
        "Sub", x, b.node("ReduceMax", b.masked(x, -np.inf), axes=[1])
    ),
    "attention": lambda b, x: b.attention(x, -1e9),
    "a constant branch": lambda b, x: b.branched(x, np.bool_(True)),
}
READING_PADDING = {
    "convolution": lambda b, x: b.convolved(b.node("Add", x, number(1)), [1, 1]),
    "far convolution": lambda b, x: b.convolved(b.node("Sub", x, number(1)), [20, 20], dilations=[20]),
    "pooling": lambda b, x: b.channels_first(b.masked(x), "MaxPool", kernel_shape=[3], pads=[1, 1]),
    "backward sum": lambda b, x: b.node("CumSum", b.node("Add", x, number(1)), np.int64(1), reverse=1),
    "backward recurrence": lambda b, x: b.recurrent(b.node("Add", x, number(1)), "reverse", told=False),
    "plus the last": lambda b, x: b.node("Add", x, b.node("Slice", x, ints(-1), ints(2**40), ints(1))),
    "plus the mean": lambda b, x: b.node("Add", x, b.node("ReduceMean", b.masked(x), axes=[1])),
    "a maximum with zeros": lambda b, x: b.node("Sub", x, b.node("ReduceMax", b.masked(x), axes=[1])),
    "a maximum with -10,000": lambda b, x: b.node("Sub", x, b.node("ReduceMax", b.masked(x, -1e4), axes=[1])),
    "a sum of logarithms": lambda b, x: b.node(
        "Add", x, b.node("ReduceSum", b.node("Mul", b.node("Log", b.node("Abs", b.x)), b.column), ints(1))
    ),
    "over the padded length": lambda b, x: b.node("Div", x, b.as_float(b.size(1))),
    "only when long": lambda b, x: b.branched(x, b.node("Greater", b.size(1), np.int64(20))),
    "a weak mask": lambda b, x: b.attention(x, -5),
    "masked queries": lambda b, x: b.attention(x, -1e9, along=2),
    "instance norm": lambda b, x: b.channels_first(x, "InstanceNormalization", b.weights(2), b.weights(2)),
    "softmax over a row": lambda b, x: b.regrouped(x, 0, -1),
}
MIXING_ROWS = {
    "quantised": lambda b, x: b.quantised(b.masked(x)),
    "plus the batch's mean": lambda b, x: b.node("Add", x, b.node("ReduceMean", x, axes=[0])),
    "plus the row's number": lambda b, x: b.node("Add", x, b.as_float(b.count(0), 1, 2)),
    "over the number of rows": lambda b, x: b.node("Div", x, b.as_float(b.size(0))),
    "the row before": lambda b, x: b.node("Gather", x, b.node("Sub", b.count(0), np.int64(1))),
    "softmax over all": lambda b, x: b.regrouped(x, 1, -1),
    "linear resize": lambda b, x: b.node(
        "Slice", b.node("Resize", x, "", np.float32([1, 1, 2]), mode="linear"), ints(1), ints(3), ints(2)
    ),
    "a branch on all values": lambda b, x: b.branched(
        x, b.node("Greater", b.node("ReduceSum", b.masked(x)), number(0))
    ),
}
STEPS = HARMLESS | READING_PADDING | MIXING_ROWS
ENDINGS = {
    "first": lambda b, x: b.node("Gather", x, np.int64(0), axis=1),
    "masked sum": lambda b, x: b.node("ReduceSum", b.masked(x), ints(1), keepdims=0),
    "last": lambda b, x: b.node("Gather", x, np.int64(-1), axis=1),
    "over a threshold": lambda b, x: b.as_float(
        b.node("Greater", b.node("ReduceSum", x, ints(1), keepdims=0), number(40))
    ),
}


def model_of(steps, ending="first", seed=0):
    """The bytes of a model with the outputs `tokens`, of the shape of `x`, and `pooled` [batch, 2]."""
    builder = Builder(seed)
    value = builder.x
    for step in steps:
        value = STEPS[step](builder, value)
    builder.graph.output(builder.node("Identity", value, name="tokens"), np.float32, ["batch", "length", 2])
    builder.graph.output(
        builder.node("Identity", ENDINGS[ending](builder, value), name="pooled"), np.float32, ["batch", 2]
    )
    return builder.graph.serialize()


def random_model(seed):
    """A description and a model, in which most steps are harmless."""
    random = np.random.default_rng(seed)
    steps = [
        random.choice(list(HARMLESS if random.random() < 0.75 else STEPS))
        for _ in range(random.integers(1, 5))
    ]
    ending = random.choice(list(ENDINGS), p=[0.4, 0.4, 0.1, 0.1])
    return f"{', '.join(steps)}; {ending}", model_of(steps, ending, seed)


def awkward_sequences(seed, lengths=(1, 2, 2, 3, 3, 3, 5, 5, 5, 9, 19, 19, 24)):
    """Some are negative, large, infinite or NaN."""
    random = np.random.default_rng(seed)
    sequences = [random.normal(size=(length, 2)).astype(np.float32) for length in lengths]
    chosen = random.permutation(len(lengths))
    for index, value in zip(chosen, (np.nan, np.inf, -np.inf), strict=False):
        sequences[index][random.integers(lengths[index]), 0] = value
    for index, factor in zip(chosen[3:], (-1, -1e5), strict=False):
        sequences[index] = np.abs(sequences[index]) * np.float32(factor)
    return sequences


def assert_as_alone(session, sequence, tokens, pooled, message=""):
    alone = session.run(None, {"x": sequence[None], "mask": np.ones((1, len(sequence)), np.float32)})
    for found, (wanted,) in zip((tokens, pooled), alone, strict=True):
        scale = max(np.abs(each[np.isfinite(each)]).max(initial=1) for each in (wanted, sequence))
        np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-4 * scale, err_msg=message)
