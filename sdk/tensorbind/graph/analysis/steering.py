"""Which inputs decide the branch that an If takes."""

from collections import defaultdict

import onnx
import onnx.inliner

from tensorbind.graph.walking import all_nodes, subgraphs


def steering_inputs(model: onnx.ModelProto) -> set[str]:
    """The inputs whose values, and not only their shapes, reach the condition of an If."""
    nodes = all_nodes(onnx.inliner.inline_local_functions(model) if model.functions else model)
    sources: dict[str, set[str]] = defaultdict(set)
    for node in nodes:
        if node.op_type in ("Shape", "Size"):
            continue
        read = set(node.input)
        for body in subgraphs([node]):
            read.update(value.name for value in body.output)
            for value in body.input:
                sources[value.name].update(node.input)
        for name in filter(None, node.output):
            sources[name].update(read)
    found, unvisited = set[str](), [node.input[0] for node in nodes if node.op_type == "If" and node.input]
    while unvisited:
        if (name := unvisited.pop()) not in found:
            found.add(name)
            unvisited += sources[name]
    return found & {value.name for value in model.graph.input}
