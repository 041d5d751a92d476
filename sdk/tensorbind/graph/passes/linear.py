"""A rewrite for the wide last layer of sequence classifiers."""

import numpy as np
from onnx import helper

from tensorbind.graph.editing import Graph, is_operator

_FEWEST_COLUMNS = 1024  # Narrower layers gain less than the reshaping costs, and may be parts of attention.


def flatten_wide_layers(graph: Graph) -> int:
    """Run a wide MatMul that follows a Transpose, and its bias, as one Gemm over all the rows.

    onnxruntime would fuse the Transpose instead, and then multiply each sequence by the weights on its own.
    """
    count = 0
    for product in graph.find("MatMul") if graph.opset >= 14 else ():
        source, total = product.input[0], graph.only_reader(product.output[0])
        if (
            total is None
            or not is_operator(total, "Add")
            or not is_operator(graph.producer(source), "Transpose")
        ):
            continue
        bias_name = total.input[total.input[0] == product.output[0]]
        weights, bias = graph.constant(product.input[1]), graph.constant(bias_name)
        if weights is None or bias is None or weights.dtype != np.float32 or weights.ndim != 2:
            continue
        if bias.shape != weights.shape[1:] or bias.size < _FEWEST_COLUMNS:
            continue
        rows, flat, shape, leading, target = (graph.new_name() for _ in range(5))
        first, last, columns = (graph.store(np.array([value], np.int64)) for value in (0, -1, bias.size))
        nodes = [
            helper.make_node("Flatten", [source], [rows], axis=-1),
            helper.make_node("Gemm", [rows, product.input[1], bias_name], [flat]),
            helper.make_node("Shape", [source], [shape]),
            helper.make_node("Slice", [shape, first, last], [leading]),
            helper.make_node("Concat", [leading, columns], [target], axis=0),
            helper.make_node("Reshape", [flat, target], total.output, allowzero=1),
        ]
        graph.replace([product, total], nodes)
        count += 1
    return count
