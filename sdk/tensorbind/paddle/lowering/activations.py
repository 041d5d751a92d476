"""Activations, and dropout at inference."""

import math
from collections.abc import Callable

import numpy as np

from tensorbind.paddle.lowering.call import Call, lowers
from tensorbind.paddle.lowering.writer import CannotLowerError, Value, Writer


def _softplus(g: Writer, x: Value, beta: float, threshold: float) -> Value:
    scaled = x * beta
    return g("Where", scaled > threshold, x, g("Softplus", scaled) / beta)


def _sigmoid(g: Writer, x: Value, op: Call) -> Value:
    """onnxruntime's kernel is off by up to 1e-7. That suits a gate, and not a small probability."""
    if op.readers <= {"multiply", "elementwise_mul"}:
        return g("Sigmoid", x)
    return g("Reciprocal", g("Exp", -x) + 1)


def _gelu(g: Writer, x: Value, op: Call) -> Value:
    """Both forms are written as onnxruntime's fusions expect them."""
    if op.approximate:
        return x * 0.5 * (g("Tanh", (x + g("Pow", x, 3) * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * (g("Erf", x / math.sqrt(2)) + 1) * 0.5


def _hardswish(g: Writer, x: Value, op: Call) -> Value:
    if (op.threshold, op.scale, op.offset) != (6, 6, 3):
        raise CannotLowerError(
            "with another threshold, scale or offset than 6, 6 and 3, on which Paddle's releases differ"
        )
    return x * g("HardSigmoid", x, alpha=1 / 6, beta=0.5)


_FORMULAS: dict[str, Callable[[Writer, Value, Call], Value]] = {
    "relu": lambda g, x, op: g("Relu", x),
    "relu6": lambda g, x, op: g("Clip", x, 0, op.threshold),
    "sigmoid": _sigmoid,
    "silu": lambda g, x, op: x * g("Sigmoid", x),
    "swish": lambda g, x, op: x * g("Sigmoid", x if op.beta == 1 else x * op.beta),
    "softsign": lambda g, x, op: g("Softsign", x),
    "logsigmoid": lambda g, x, op: -g("Softplus", -x),
    "tanh_shrink": lambda g, x, op: x - g("Tanh", x),
    "celu": lambda g, x, op: g("Celu", x, alpha=float(op.alpha)),
    "elu": lambda g, x, op: g("Elu", x, alpha=float(op.alpha)),
    "selu": lambda g, x, op: g("Selu", x, alpha=float(op.alpha), gamma=float(op.scale)),
    "gelu": _gelu,
    "hardshrink": lambda g, x, op: g("Where", g("Abs", x) < op.threshold, 0, x),
    "softshrink": lambda g, x, op: g("Shrink", x, lambd=float(op.threshold), bias=float(op.threshold)),
    "hardsigmoid": lambda g, x, op: g("HardSigmoid", x, alpha=float(op.slope), beta=float(op.offset)),
    "hardswish": _hardswish,
    "hardtanh": lambda g, x, op: g("Clip", x, op.t_min, op.t_max),
    "leaky_relu": lambda g, x, op: g("LeakyRelu", x, alpha=float(op.negative_slope)),
    "mish": lambda g, x, op: x * g("Tanh", _softplus(g, x, 1, op.get("lambda"))),
    "softplus": lambda g, x, op: _softplus(g, x, op.beta, op.threshold),
    "thresholded_relu": lambda g, x, op: g("Where", x > op.threshold, x, op.value),
}


@lowers(*_FORMULAS)
def activation(g: Writer, op: Call) -> Value:
    return _FORMULAS[op.key](g, op.x, op)


@lowers("softmax", "log_softmax")
def softmax(g: Writer, op: Call) -> Value:
    if op.key == "softmax":
        return g("Softmax", op.x, axis=op.axis)
    return _log_softmax(g, op.x, op.axis)


def _log_softmax(g: Writer, x: Value, axis: int) -> Value:
    """Paddle counts a value as at most 64 below the largest."""
    return g("LogSoftmax", g("Max", x - x.reduce("Max", axis, keep=True), -64), axis=axis)


@lowers("cross_entropy_with_softmax")
def cross_entropy(g: Writer, op: Call) -> tuple[Value, Value]:
    logs = _log_softmax(g, op.input, op.axis) if op.use_softmax else g("Log", op.input)
    if op.soft_label:
        loss = -(logs * op.label).reduce("Sum", op.axis, keep=True)
    else:
        labels = op.label.cast(np.int64)
        is_ignored = labels.equals(op.ignore_index)
        loss = g(
            "Where",
            is_ignored,
            0,
            -g("GatherElements", logs, g("Where", is_ignored, 0, labels), axis=op.axis),
        )
    return g("Exp", logs), loss


@lowers("prelu")
def prelu(g: Writer, op: Call) -> Value:
    if op.mode == "element":
        return g("PRelu", op.x, op.alpha.reshape(op.x.shape(1)))
    trailing = 0 if op.mode == "all" or op.data_format.endswith("C") else op.x.rank - 2
    return g("PRelu", op.x, op.alpha.reshape(-1, [1] * trailing))


@lowers("maxout")
def maxout(g: Writer, op: Call) -> Value:
    x: Value = op.x
    axis = op.axis % x.rank
    return x.reshape(x.shape(0, axis), x.size(axis) / op.groups, op.groups, x.shape(axis + 1)).reduce(
        "Max", axis + 1
    )


@lowers("rrelu")
def rrelu(g: Writer, op: Call) -> Value:
    _refuse_training(op)
    return g("LeakyRelu", op.x, alpha=(op.lower + op.upper) / 2)


@lowers("dropout")
def dropout(g: Writer, op: Call) -> Value:
    x: Value = op.x
    if op.p != 0:
        _refuse_training(op)
    return x if op.mode == "upscale_in_train" else x * (1 - op.p)


def _refuse_training(op: Call) -> None:
    if not op.is_test:
        raise CannotLowerError(
            "with is_test=False, which draws random numbers. Call eval() before the export"
        )
