"""Arithmetic, comparisons and logic."""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from tensorbind.paddle.lowering.call import Call, lowers
from tensorbind.paddle.lowering.writer import CannotLowerError, Value, Writer

_SAME = "abs acos asin atan ceil cos cosh erf exp floor log reciprocal sign sin sinh sqrt tan tanh"
_UNARY = {name: name.capitalize() for name in _SAME.split()} | {"logical_not": "Not", "isnan": "IsNaN"}
_BINARY = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "maximum": "Max",
    "minimum": "Min",
    "elementwise_pow": "Pow",
    "equal": "Equal",
    "less_than": "Less",
    "less_equal": "LessOrEqual",
    "greater_than": "Greater",
    "greater_equal": "GreaterOrEqual",
}


def log1p(g: Writer, x: Value) -> Value:
    """The quotient makes up for the rounding of 1 + x."""
    total = x + 1
    corrected = g("Log", total) * g("Where", x > 1, g.constant(1, x.dtype), x / (total - 1))
    return g("Where", total.equals(1), x, corrected)


_FORMULAS: dict[str, Callable[[Writer, Value], Value]] = {
    "assign": lambda g, x: x,
    "assign_out_": lambda g, x: x,
    "share_data_": lambda g, x: x,
    "square": lambda g, x: x * x,
    "rsqrt": lambda g, x: g("Reciprocal", g("Sqrt", x)),
    "log2": lambda g, x: g("Log", x) / math.log(2),
    "log10": lambda g, x: g("Log", x) / math.log(10),
    "log1p": log1p,
    "expm1": lambda g, x: g("Tanh", x / 2) * (g("Exp", x) + 1),  # exp(x) - 1 would lose a small x.
    "isinf": lambda g, x: g("IsInf", x),
    "isfinite": lambda g, x: g("Abs", x) < math.inf,
    "bitwise_not": lambda g, x: g("Not" if x.dtype == bool else "BitwiseNot", x),
}


@lowers(*_UNARY, *_FORMULAS)
def unary(g: Writer, op: Call) -> Value:
    if op.key in _FORMULAS:
        return _FORMULAS[op.key](g, op.x)
    return g(_UNARY[op.key], op.x.cast(bool) if op.key == "logical_not" else op.x)


@lowers("round")
def round_(g: Writer, op: Call) -> Value:
    if not op.decimals:
        return g("Round", op.x)
    factor: int = 10 ** abs(op.decimals)
    return g("Round", op.x * factor) / factor if op.decimals > 0 else g("Round", op.x / factor) * factor


@lowers("pow")
def power(g: Writer, op: Call) -> Value:
    return g("Pow", op.x, g.scalar(op.y, op.x.dtype))


@lowers("scale")
def scale(g: Writer, op: Call) -> Value:
    x: Value = op.x
    if op.bias and not op.bias_after_scale:
        x = x + op.bias
    if op.scale != 1:
        x = x * g.scalar(op.scale, x.dtype)
    return x + op.bias if op.bias and op.bias_after_scale else x


@lowers("clip")
def clip(g: Writer, op: Call) -> Value:
    bounds = [op.min, op.max]
    if op.x.dtype.kind == "i":  # An absent bound is stored as the largest float.
        limits = np.iinfo(op.x.dtype)
        bounds = [b if isinstance(b, Value) else min(max(int(b), limits.min), limits.max) for b in bounds]
    return g("Clip", op.x, *(g.scalar(bound, op.x.dtype) for bound in bounds))


@lowers("cast")
def cast(g: Writer, op: Call) -> Value:
    x: Value = op.x
    if x.dtype == np.float16:  # onnxruntime would cancel two casts in a row, and with them the rounding.
        x = x.reshape(x.shape())
    return x.cast(op.dtype)


@lowers("increment")
def increment(g: Writer, op: Call) -> Value:
    return g("Add", op.x, op.value)


def _operands(op: Call) -> tuple[Value, Value]:
    """Of one type. In a .pdmodel, `axis` says where the shorter shape starts within the longer."""
    x, y = op.x, op.y
    floats = [each.dtype for each in (x, y) if each.dtype.kind == "f"]
    dtype = np.result_type(*(floats or (x.dtype, y.dtype)))

    def aligned(value: Value) -> Value:
        spare = max(x.rank, y.rank) - value.rank
        missing = spare - op.axis if spare and op.axis >= 0 else 0
        last = range(-abs(missing), 0)
        return value.cast(dtype).unsqueeze(*last) if missing >= 0 else value.cast(dtype).squeeze(*last)

    return aligned(x), aligned(y)


@lowers(*_BINARY)
def binary(g: Writer, op: Call) -> Value:
    x, y = _operands(op)
    if x.dtype == bool and op.key != "equal":
        result = g(_BINARY[op.key], x.cast(np.int32), y.cast(np.int32))
        return result.cast(bool)
    return g(_BINARY[op.key], x, y)


@lowers("not_equal")
def not_equal(g: Writer, op: Call) -> Value:
    return ~g("Equal", *_operands(op))


def _remainder(g: Writer, x: Value, y: Value) -> Value:
    """It has the sign of the divisor."""
    if x.dtype.kind != "f":
        return x % y
    rest = g("Mod", x, y, fmod=1)
    return g("Where", rest * g("Sign", y) < 0, rest + y, rest)


@lowers("remainder")
def remainder(g: Writer, op: Call) -> Value:
    return _remainder(g, *_operands(op))


@lowers("floor_divide")
def floor_divide(g: Writer, op: Call) -> Value:
    x, y = _operands(op)
    quotient = (x - _remainder(g, x, y)) / y
    return g("Round", quotient) if x.dtype.kind == "f" else quotient


@lowers(*(f"{kind}_{name}" for kind in ("logical", "bitwise") for name in ("and", "or", "xor")))
def logic(g: Writer, op: Call) -> Value:
    kind, _, name = op.key.partition("_")
    if kind == "bitwise" and op.x.dtype != bool:
        return g(f"Bitwise{name.capitalize()}", op.x, op.y)
    return g(name.capitalize(), op.x.cast(bool), op.y.cast(bool))


@lowers("where")
def where(g: Writer, op: Call) -> Value:
    return g("Where", op.condition, op.x, op.y)


@lowers("masked_fill")
def masked_fill(g: Writer, op: Call) -> Value:
    return g("Where", op.mask, op.value.cast(op.x.dtype), op.x)


@lowers("add_n")
def add_n(g: Writer, op: Call) -> Value:
    parts: list[Value] = op.inputs
    return reduce(lambda total, part: total + part, parts)


@lowers("quantize_linear", "dequantize_linear")
def quantize(g: Writer, op: Call) -> Value:
    """In floats, as Paddle's own kernels do it. onnxruntime's integer kernels would round the biases too."""
    if not op.is_test or op.round_type or op.bit_length != 8:
        raise CannotLowerError("other than at inference, to 8 bits, with halves rounded to even")
    x: Value = op.x.cast(op.scale.dtype)
    if op.only_observer:
        return x
    limit = (
        op.scale.reshape()
        if op.quant_axis < 0
        else op.scale.reshape(-1, [1] * (op.x.rank - op.quant_axis - 1))
    )
    if op.key == "dequantize_linear":
        return g("Div", x * limit, op.qmax)
    inverse = 1 / g("Where", limit <= 1e-30, limit + 1e-6, limit)
    return g("Clip", g("Round", op.qmax * inverse * x), op.qmin, op.qmax)
