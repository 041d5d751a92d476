"""A rewrite for squeeze-and-excitation blocks with a shortcut."""

import numpy as np
from onnx import helper

from tensorbind.graph.editing import Graph, is_operator
from tensorbind.graph.facts import Origin
from tensorbind.graph.passes.convolution import Convolution


def fold_gate_shortcuts(graph: Graph) -> None:
    """Compute `x + x * gate` as `x * (gate + 1)`: the gate has one value per channel, and x is large."""
    for total in graph.find("Add"):
        for source, gated in (total.input, reversed(total.input)):
            product = graph.producer(gated)
            if product is None or not is_operator(product, "Mul") or source not in product.input:
                continue
            gate = product.input[product.input[0] == source]
            if graph.only_reader(gated) is not total or not _is_gate(graph, gate):
                continue
            raised = helper.make_node("Add", [gate, graph.store(np.ones((), np.float32))], [graph.new_name()])
            scaled = helper.make_node("Mul", [source, raised.output[0]], total.output)
            dims = graph.shapes.dims[gate]
            whole = [*dims[:2], *(graph.shapes.symbol(Origin()) for _ in dims[2:])]
            graph.replace([product, total], [raised, scaled], floats={source: whole, gate: dims})
            break


def _is_gate(graph: Graph, name: str) -> bool:
    squash = graph.producer(name)
    if squash is None or not is_operator(squash, "HardSigmoid", "Sigmoid"):
        return False
    dims = graph.shapes.dims.get(name, [])
    is_small = len(dims) > 2 and all(size == 1 for size in dims[2:])
    return is_small and Convolution.of(graph, graph.producer(squash.input[0])) is not None
