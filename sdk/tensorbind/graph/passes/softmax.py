"""A pass for a softmax across a few channels, as in the heads of detectors."""

import math

from onnx import TensorProto

from tensorbind.graph.editing import Graph
from tensorbind.graph.walking import attributes_of

_MOST_CHANNELS = 32
_FEWEST_PLACES = 1024


def softmax_across_planes(graph: Graph) -> None:
    """Spell it out in operators on whole planes. The kernel would transpose, and work on very short rows."""
    for node in graph.find("Softmax") if graph.opset >= 13 else ():
        source, axis = node.input[0], attributes_of(node).get("axis", -1)
        if axis == -1 or graph.shapes.types.get(source) != TensorProto.FLOAT:
            continue
        channels, *rest = graph.shapes.dims.get(source, [])[axis:] or [0]
        places = math.prod(size if isinstance(size, int) else _FEWEST_PLACES for size in rest)
        if isinstance(channels, int) and 0 < channels <= _MOST_CHANNELS and places >= _FEWEST_PLACES:
            add = graph.builder()
            raised = add("Exp", add("Sub", source, add("ReduceMax", source, axes=[axis])))
            add("Div", raised, add("ReduceSum", raised, axes=[axis]), name=node.output[0])
            graph.replace([node], add.nodes)
