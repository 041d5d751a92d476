"""A rewrite for the hard swish that exporters spell out in four operators."""

import numpy as np
from onnx import NodeProto, helper

from tensorbind.graph.editing import Graph, is_operator
from tensorbind.graph.passes.convolution import rank_and_channels
from tensorbind.graph.walking import attributes_of


def fuse_hard_swish(graph: Graph) -> None:
    """Compute `clip(x + 3, 0, 6) / 6` as one HardSigmoid, also where a product comes before the division.

    onnxruntime can run that inside its blocked layout, which Clip would make it leave and enter again.
    """
    for clip in graph.find("Clip"):
        shift = graph.producer(clip.input[0])
        if shift is None or not is_operator(shift, "Add") or graph.only_reader(clip.input[0]) is not clip:
            continue
        source = _other_operand(graph, shift, 3)
        after = graph.only_reader(clip.output[0])
        bounds = [attributes_of(clip).get(name) for name in ("min", "max")]
        if (
            source is None
            or after is None
            or ([_scalar(graph, name) for name in clip.input[1:]] or bounds) != [0, 6]
        ):
            continue
        last = graph.only_reader(after.output[0])
        if _divides_by_six(graph, after):
            graph.replace([shift, clip, after], [_hard_sigmoid(source, after.output[0])])
        elif last is not None and is_operator(after, "Mul") and _divides_by_six(graph, last):
            factor = after.input[after.input[0] == clip.output[0]]
            gate = _hard_sigmoid(source, graph.new_name())
            product = helper.make_node("Mul", [factor, gate.output[0]], last.output)
            graph.replace([shift, clip, after, last], [gate, product])


def _hard_sigmoid(source: str, result: str) -> NodeProto:
    return helper.make_node("HardSigmoid", [source], [result], alpha=1 / 6, beta=0.5)


def _divides_by_six(graph: Graph, node: NodeProto) -> bool:
    if is_operator(node, "Div"):
        return _other_operand(graph, node, 6) == node.input[0]
    return is_operator(node, "Mul") and _other_operand(graph, node, float(np.float32(1 / 6))) is not None


def _other_operand(graph: Graph, node: NodeProto, value: float) -> str | None:
    """What `node` combines with the constant `value`, if that constant adds no axes to it."""
    for other, name in (node.input, reversed(node.input)):
        constant = graph.constant(name)
        if constant is not None and _scalar(graph, name) == value:
            rank, _ = rank_and_channels(graph, other) or (0, 0)
            return str(other) if constant.ndim <= rank else None
    return None


def _scalar(graph: Graph, name: str) -> float | None:
    value = graph.constant(name)
    return None if value is None or value.size != 1 or value.dtype != np.float32 else float(value.item())
