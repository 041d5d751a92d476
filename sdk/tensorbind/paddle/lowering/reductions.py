"""Reductions, norms, sorting and running sums."""

import math
from collections.abc import Sequence

import numpy as np

from tensorbind.paddle.lowering.call import Call, lowers
from tensorbind.paddle.lowering.writer import Value, Writer

_KINDS = {
    "sum": "Sum",
    "mean": "Mean",
    "mean_all": "Mean",
    "max": "Max",
    "min": "Min",
    "amax": "Max",
    "amin": "Min",
    "prod": "Prod",
    "logsumexp": "LogSumExp",
    "all": "Min",
    "any": "Max",
}


@lowers(*_KINDS)
def reduction(g: Writer, op: Call) -> Value:
    x: Value = op.x
    axes = (
        []
        if op.get("reduce_all", True) or not x.rank
        else sorted({a % x.rank for a in np.ravel(op.axis).tolist()})
    )
    keep, is_whole = op.get("keepdim", False), len(axes) in (0, x.rank)
    if op.key in ("all", "any"):  # As a sum, which is right for no elements too.
        found = (
            (~x.cast(bool) if op.key == "all" else x.cast(bool))
            .cast(np.int32)
            .reduce("Sum", *axes, keep=keep)
        )
        result = found.equals(0) if op.key == "all" else found > 0
    else:
        if op.key == "sum":
            is_narrow = x.dtype in (bool, np.int32)
            x = x.cast(op.dtype or (op.results[0][0].element if is_narrow else x.dtype))
        result = x.reduce(_KINDS[op.key], *axes, keep=keep)
    return op.like_declared(result) if is_whole and not keep else result


def _norm(g: Writer, x: Value, order: float, axes: Sequence[int], keep: bool) -> Value:
    if order in (1, 2):
        return x.reduce(f"L{order:.0f}", *axes, keep=keep)
    if order == 0:
        return (~x.equals(0)).cast(x.dtype).reduce("Sum", *axes, keep=keep)
    if math.isinf(order):
        return g("Abs", x).reduce("Max" if order > 0 else "Min", *axes, keep=keep)
    return g("Pow", g("Pow", g("Abs", x), order).reduce("Sum", *axes, keep=keep), 1 / order)


@lowers("p_norm")
def p_norm(g: Writer, op: Call) -> Value:
    result = _norm(g, op.x, op.porder, [] if op.asvector else [op.axis], op.keepdim)
    return op.like_declared(result) if (op.asvector or op.x.rank == 1) and not op.keepdim else result


@lowers("norm")
def normalise(g: Writer, op: Call) -> Value:
    return g("Div", op.x, g("Sqrt", op.x.reduce("SumSquare", op.axis, keep=True) + op.epsilon))


@lowers("dist")
def distance(g: Writer, op: Call) -> Value:
    return op.like_declared(_norm(g, op.x - op.y, op.p, [], False))


@lowers("argmax", "argmin")
def best_place(g: Writer, op: Call) -> Value:
    kind, dtype = "ArgMax" if op.key == "argmax" else "ArgMin", op.dtype or np.int64
    if op.flatten or op.x.rank <= 1:
        return g(kind, op.x.reshape(-1)).reshape([1] * len(op.results[0][0].shape)).cast(dtype)
    return g(kind, op.x, axis=op.axis, keepdims=int(op.keepdims)).cast(dtype)


@lowers("argsort")
def argsort(g: Writer, op: Call) -> tuple[Value, ...]:
    return tuple(g.top(op.x, op.x.size(op.axis), op.axis, largest=op.descending))


@lowers("topk", "/top_k")
def topk(g: Writer, op: Call) -> tuple[Value, ...]:
    return tuple(g.top(op.x, op.k, op.get("axis", -1), largest=op.get("largest", True)))


@lowers("cumsum")
def cumsum(g: Writer, op: Call) -> Value:
    x, axis = (op.x.reshape(-1), 0) if op.flatten else (op.x, op.axis)
    return g("CumSum", x, axis, exclusive=int(op.exclusive), reverse=int(op.reverse))
