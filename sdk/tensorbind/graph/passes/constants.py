"""Rewrites that bring constants into view, so that the other rewrites can use them."""

import numpy as np
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from tensorbind.graph.editing import Graph
from tensorbind.graph.walking import attributes_of

# None of these can make a constant much larger than its sources.
_REARRANGING = ("Identity", "Cast", "Concat", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


def fold_constants(graph: Graph) -> int:
    """Turn Constant nodes, and rearrangements of constants, into stored constants."""
    count = 0
    for node in graph.find("Constant", *_REARRANGING):
        if graph.is_kept(node.output[0]):
            continue
        if node.op_type == "Constant":
            if "value" not in attributes_of(node):
                continue
            value = numpy_helper.to_array(attributes_of(node)["value"])
        else:
            sources = {name: graph.constant(name) for name in node.input if name}
            if any(source is None for source in sources.values()):
                continue
            evaluator = ReferenceEvaluator(node, opsets={"": graph.opset})
            value = np.asarray(next(iter(evaluator.run(None, sources))))
        graph.replace([node], [])
        graph.store(value, node.output[0])
        count += 1
    return count


def drop_identities(graph: Graph) -> int:
    """Remove Identity nodes, which would hide a node from its neighbour."""
    count = 0
    for name in [node.output[0] for node in graph.find("Identity")]:
        node = graph.producer(name)
        if node is not None and not graph.is_kept(name):
            graph.replace([node], [])
            graph.redirect(name, node.input[0])
            count += 1
    return count
