"""A pass that takes a mean or a sum over tokens before a dense layer, and not after it."""

import numpy as np
from onnx import TensorProto

from tensorbind.graph.editing import Graph, edited


def pool_before_dense(graph: Graph) -> None:
    """`reduce(x @ w + b)` is `reduce(x) @ w + reduce(b)`, with one row to multiply."""
    for pooling in graph.find("ReduceMean", "ReduceSum"):
        total = graph.producer(pooling.input[0], "Add")
        biases = [name for name in total.input if graph.stored(name) is not None] if total else []
        source = next((name for name in total.input if name not in biases), "") if total else pooling.input[0]
        product = graph.producer(source, "MatMul")
        if product is None or not graph.only_reader(source) or not graph.only_reader(pooling.input[0]):
            continue
        weights, facts = graph.stored(product.input[1]), graph.shapes
        if weights is None or len(weights.dims) != 2 or weights.data_type != TensorProto.FLOAT:
            continue
        rank = len(facts.dims.get(source, ()))
        axes = facts.axes(pooling, 1, rank, []) if rank > 1 else None
        if (
            not axes
            or rank - 1 in axes
            or (total and [facts.dims[name] for name in biases] != [weights.dims[1:]])
        ):
            continue
        add = graph.builder()
        pooled = add.add(edited(pooling, [product.input[0], *pooling.input[1:]], graph.new_name()))
        result = add.add(
            edited(product, [pooled, product.input[1]], graph.new_name() if total else pooling.output[0])
        )
        if total:  # How often the bias counts is reduced too, which is right even for no tokens.
            sizes = add("Concat", add.sizes(product.input[0], range(rank - 1)), [1], axis=0)
            ones = add("Expand", np.float32(1), sizes)
            count = add.add(edited(pooling, [ones, *pooling.input[1:]], graph.new_name()))
            add("Add", result, add("Mul", count, biases[0]), name=pooling.output[0])
        graph.replace([product, *filter(None, [total]), pooling], add.nodes)
