"""Whether padding along a length axis reaches a model's results."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper

from tensorbind.graph import operators as family
from tensorbind.graph.analysis.tracing import Along, AxisTracer, Level, Trace
from tensorbind.graph.folding import filling
from tensorbind.graph.shapes import BEYOND, GraphShapes
from tensorbind.graph.sizes import Dim
from tensorbind.graph.walking import attributes_of, names, operator_name

# A score this low has no weight after a softmax.
_MASKING = -1000.0
_KEEPING_VALUES = names("Dropout Expand Identity Slice Split Tile Transpose")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Cast": np.asarray,
    "CastLike": lambda a, _: a,
    "Div": np.divide,
    "Equal": np.equal,
    "Exp": np.exp,
    "Greater": np.greater,
    "IsNaN": np.isnan,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Log": np.log,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pow": np.float_power,
    "Relu": lambda a: np.maximum(a, 0),
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Tanh": np.tanh,
}
# The fills that leave each reduction as it is.
_NEUTRAL: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(
        names("ReduceL1 ReduceL2 ReduceLogSum ReduceSum ReduceSumSquare"), lambda fill: fill == 0
    ),
    **dict.fromkeys(names("ArgMax ReduceLogSumExp ReduceMax"), lambda fill: fill <= _MASKING),
    **dict.fromkeys(names("ArgMin ReduceMin"), lambda fill: fill >= -_MASKING),
    "ReduceProd": lambda fill: fill == 1,
}
# If these let padding in, they do so for nearly all values, so a trial sees it.
_LEAKING_OPENLY = names(
    "Attention Einsum Gather GatherElements GatherND Gemm LogSoftmax MatMul ReduceSum ReverseSequence "
    "RotaryEmbedding Softmax Trilu"
) | names("Attention EmbedLayerNormalization MultiHeadAttention", family.MICROSOFT)
# These give one result for many values, so a trial may miss a leak that comes before them.
_HIDING = (family.COMPARISONS - {"Equal"}) | names(
    """ArgMax ArgMin Ceil Clip Floor GlobalMaxPool Hardmax Max MaxPool Min QuantizeLinear ReduceMax ReduceMin
    Round Shrink Sign ThresholdedRelu TopK"""
)
_OUTSIDE_LENGTH = {
    ("Less", 0): False,
    ("Greater", 1): False,
    ("GreaterOrEqual", 0): True,
    ("LessOrEqual", 1): True,
}


class PaddingTracer(AxisTracer):
    """For a length axis. `lengths` names the inputs that hold each sequence's own length."""

    most_axes = 32

    def __init__(
        self, shapes: GraphShapes, size: Dim, inputs: Mapping[str, Trace], lengths: set[str], *, left: bool
    ) -> None:
        self._lengths, self._left = lengths, left
        self.indices_are_sound = not left
        super().__init__(shapes, size, inputs)

    def use_of_index(self, trace: Trace) -> Trace:
        return Trace(Level.UNKNOWN, cause="Range")

    def lost(self, node: NodeProto) -> Trace:
        return Trace(Level.UNKNOWN, cause=node.op_type)

    def after_unknown(self, node: NodeProto, unknown: Trace) -> Trace:
        reads_floats = any(
            self[name].level is Level.UNKNOWN
            and self.shapes.types.get(name, TensorProto.FLOAT) in family.FLOAT_TYPES
            for name in node.input
        )
        truncates = node.op_type == "Cast" and attributes_of(node)["to"] not in family.FLOAT_TYPES
        hides = reads_floats and (truncates or operator_name(node) in _HIDING)
        return Trace(Level.SPOILT, cause=unknown.cause) if hides else unknown

    def across(self, node: NodeProto, result: int, worked: list[tuple[int, Along]]) -> Trace:
        op, attributes = operator_name(node), attributes_of(node)
        (at, along), fills = worked[0], [each.fill for _, each in worked]
        spoilt, dims = Trace(Level.SPOILT, cause=node.op_type), self.shapes.dims[node.input[at]]
        masked = Trace(Level.IF_FINITE, cause=node.op_type)
        if op in _NEUTRAL and None not in fills:
            return masked if all(map(_NEUTRAL[op], fills)) else spoilt
        if op in ("MatMul", "Gemm", "Einsum") and len(worked) == 2 and 0 in fills:
            return masked
        if dims[along.axis] != self.size:  # The length is merged with another axis.
            return self.lost(node) if op in _LEAKING_OPENLY else spoilt
        if op in ("Softmax", "LogSoftmax") and len(worked) == 1 and along.fill is not None:
            kept = replace(along, fill=0.0 if op == "Softmax" else along.fill)
            return replace(masked, along=(kept,)) if along.fill <= _MASKING else spoilt
        if op == "CumSum":
            looks_away = bool(attributes.get("reverse")) == self._left
            return Trace(along=(Along(along.axis),)) if looks_away else (
                replace(masked, along=(Along(along.axis),)) if along.fill == 0 else spoilt
            )  # fmt: skip
        if op == "Trilu" and not self._left:
            return Trace(along=tuple(Along(each.axis) for _, each in worked))
        if op == "Gather" and (index := self.shapes.uniform(node.input[1])) is not None:
            return Trace() if index == -self._left else spoilt
        if op == "Slice":
            return self._sliced(node, worked) or spoilt
        if op in family.WINDOWS:
            return self._windowed(node, worked) or spoilt
        if op in family.RECURRENT:
            return (
                self._recurrent(node, result)
                if (at, along.axis) == (0, 0) == (len(worked) - 1, 0)
                else spoilt
            )
        return self.lost(node) if op in _LEAKING_OPENLY else spoilt

    def _sliced(self, node: NodeProto, worked: list[tuple[int, Along]]) -> Trace | None:
        cuts = self.shapes.slices(node) or {}
        (start, end, step), *others = (cuts.get(along.axis, (None, None, None)) for _, along in worked)
        to_the_end = type(end) is int and end >= BEYOND
        if others:
            return None
        if step == 1 and (start == -1 and to_the_end if self._left else (start, end) == (0, 1)):
            return Trace()
        return self.lost(node) if start == 0 and to_the_end else None

    def _windowed(self, node: NodeProto, worked: list[tuple[int, Along]]) -> Trace | None:
        (at, along), *others = worked
        if others or at or along.axis < 2:
            return None
        window, is_plain = self.shapes.windows(node)[along.axis - 2], node.op_type == "Conv"
        overhang = window.before if self._left else window.after or attributes_of(node).get("ceil_mode")
        if overhang and not (is_plain and along.fill == 0):
            return None
        if self.shapes.dims[node.output[0]][along.axis] != self.size:
            return self.lost(node)
        return Trace(Level.IF_FINITE if overhang else Level.PROVED, (Along(along.axis),), node.op_type)

    def _recurrent(self, node: NodeProto, result: int) -> Trace:
        knows_lengths = len(node.input) > 4 and self._is_length(node.input[4])
        forward = attributes_of(node).get("direction", b"forward") == b"forward"
        if not self._left and (knows_lengths or (forward and not result and not any(node.input[4:5]))):
            return Trace(along=() if result else (Along(0, fill=0.0 if knows_lengths else None),))
        return self.lost(node) if any(node.input[4:5]) else Trace(Level.SPOILT, cause=node.op_type)

    def _is_length(self, name: str) -> bool:
        while name not in self._lengths:
            node = self.shapes.producers.get(name)
            if node is None or operator_name(node) not in family.RESHAPING | {"Cast", "Identity"}:
                return False
            name = node.input[0]
        return True

    def fill(self, node: NodeProto, fills: dict[int, Any]) -> Any:
        op = operator_name(node)
        for at in fills:
            index = self._traces.get(node.input[at], Trace())
            counts = index.step == 1 and not index.is_offset and not self._left
            if counts and (op, at) in _OUTSIDE_LENGTH and self._is_length(node.input[1 - at]):
                return _OUTSIDE_LENGTH[op, at]
        return _fill(self.shapes, node, fills)


def ones_hide(shapes: GraphShapes, mask: str) -> bool:
    """Whether a mask of ones leaves a softmax no score, as PyTorch's masks of booleans do."""
    known: dict[str, Any] = {mask: 1}
    for node in shapes.nodes:
        fills = {at: known[name] for at, name in enumerate(node.input) if known.get(name) is not None}
        if fills and node.op_type == "Softmax" and fills[0] <= _MASKING:
            return True
        if fills:
            is_moved = operator_name(node) in family.RESHAPING
            known[node.output[0]] = fills.get(0) if is_moved else _fill(shapes, node, fills)
    return False


def _fill(shapes: GraphShapes, node: NodeProto, fills: dict[int, Any]) -> Any:
    """What the result holds where these operands hold these numbers, if that decides it."""
    op = operator_name(node)
    values = [fills[at] if at in fills else _constant(shapes, name) for at, name in enumerate(node.input)]
    if op == "ConstantOfShape":
        return filling(node)
    if op in _KEEPING_VALUES or (op == "Gather" and 0 in fills):
        return values[0]
    if op == "Concat":
        return values[0] if len(set(values)) == 1 else None
    if op == "Where":
        condition, one, other = values
        return (one if condition else other) if condition is not None else one if one == other else None
    if None in values[: 1 if op == "CastLike" else None]:
        return _absorbed(op, values)
    kind = shapes.types.get(node.output[0])
    if op not in _FUNCTIONS or kind in (None, TensorProto.STRING) or len(values) > 2:
        return None
    with np.errstate(all="ignore"):
        return np.asarray(_FUNCTIONS[op](*values)).astype(helper.tensor_dtype_to_np_dtype(kind)).item()


def _constant(shapes: GraphShapes, name: str) -> Any:
    """The number that a value holds everywhere."""
    node = shapes.producers.get(name)
    if (found := shapes.uniform(name)) is not None or node is None:
        return found
    if operator_name(node) == "ConstantOfShape":
        return filling(node)
    moves = operator_name(node) in family.RESHAPING | _KEEPING_VALUES
    return _constant(shapes, node.input[0]) if moves else None


def _absorbed(op: str, values: list[Any]) -> Any:
    """The result, where one operand decides it as long as the other is finite and not huge."""
    known = [value for value in values if value is not None]
    if len(values) != 2 or not known:
        return None
    (value,) = known
    if op in ("Mul", "And") or (op == "Div" and values[0] is not None):
        return value if value == 0 else None
    if op == "Or":
        return value or None
    is_huge = abs(value) >= -_MASKING and not math.isnan(value)
    if op in ("Add", "Sub") and is_huge:
        return -value if op == "Sub" and values[0] is None else value
    return None
