"""Operator forms that paddle2onnx converts wrongly and in silence. Each is mended or refused."""

import math

import onnx
from onnx import helper

from tensorbind.graph.walking import all_graphs
from tensorbind.paddle.conversion.program import Operation, Program
from tensorbind.paddle.errors import ConversionError

# The converter ignores softplus's threshold. From here up, that changes a result by less than 5e-5.
_LEAST_THRESHOLD = 10

# With u = x / sqrt(2), approximate GELU has tanh(u * (_LINEAR + _CUBIC * u * u)) in place of erf(u).
_LINEAR = 2 / math.sqrt(math.pi)
_CUBIC = 2 * 0.044715 * _LINEAR


def refuse_wrong_forms(program: Program, origin: str) -> None:
    for operation in program.operations:
        if fault := _fault(operation, program):
            raise ConversionError(
                f"{origin} cannot run here: paddle2onnx cannot convert its operator {operation.kind}. "
                f"It would give wrong results for {fault}. "
                "Export the model without that, or run it on Paddle."
            )


def mend(model: onnx.ModelProto, program: Program) -> None:
    """Correct, in place, the conversion of a program that `refuse_wrong_forms` let through."""
    if any(map(_is_approximate_gelu, program.operations)):
        for graph in reversed(all_graphs(model)):  # Inner ones first, as an edit copies the nodes.
            _approximate_erf(graph)


def _fault(operation: Operation, program: Program) -> str | None:
    if "pool" in operation.kind:
        return _pooling_fault(operation)
    if operation.kind == "softplus":
        beta, threshold = operation.numbers.get("beta", 1), operation.numbers.get("threshold", 20)
        if beta != 1 or threshold < _LEAST_THRESHOLD:
            return f"beta={beta:g} and threshold={threshold:g}"
    if _is_approximate_gelu(operation) and any(map(_needs_erf, program.operations)):
        # All of them become Erf nodes, which can no longer be told apart.
        return "approximate=True in a model that also has an exact gelu or an erf"
    return None


def _pooling_fault(pooling: Operation) -> str | None:
    if pooling.layout.endswith("C"):
        return f"data_format={pooling.layout}"
    if not pooling.numbers.get("adaptive") or pooling.numbers.get("global_pooling"):
        return None
    before, after = pooling.input_shape[2:], pooling.window
    if after and all(size == 1 for size in after):
        return None
    # The converter uses one window and one stride, where Paddle's vary along the axis.
    if len(before) == len(after) > 0 and all(
        old > 0 and new > 0 and old % new == 0 for old, new in zip(before, after, strict=True)
    ):
        return None
    return f"adaptive pooling from {before} to {after}: the first sizes must be fixed multiples of the second"


def _is_approximate_gelu(operation: Operation) -> bool:
    return operation.kind == "gelu" and bool(operation.numbers.get("approximate"))


def _needs_erf(operation: Operation) -> bool:
    return operation.kind in ("erf", "gelu") and not _is_approximate_gelu(operation)


def _approximate_erf(graph: onnx.GraphProto) -> None:
    nodes = []
    for node in graph.node:
        nodes += _as_tanh(node.input[0], node.output[0]) if node.op_type == "Erf" else [node]
    graph.ClearField("node")
    graph.node.extend(nodes)


def _as_tanh(value: str, result: str) -> list[onnx.NodeProto]:
    """The converter computes GELU in float32, whatever the model's type."""
    linear, cubic, square, scaled, factor, inner = (f"{result}.tanh.{step}" for step in range(6))
    return [
        helper.make_node("Constant", [], [linear], value_float=_LINEAR),
        helper.make_node("Constant", [], [cubic], value_float=_CUBIC),
        helper.make_node("Mul", [value, value], [square]),
        helper.make_node("Mul", [square, cubic], [scaled]),
        helper.make_node("Add", [scaled, linear], [factor]),
        helper.make_node("Mul", [value, factor], [inner]),
        helper.make_node("Tanh", [inner], [result]),
    ]
