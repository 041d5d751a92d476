"""A pass that turns attention into onnxruntime's MultiHeadAttention."""

from typing import Any

import numpy as np
from onnx import TensorProto, helper

from tensorbind.graph.analysis.attention import Attention, Operand, find_attention
from tensorbind.graph.building import Builder
from tensorbind.graph.editing import Graph

# On the CPU the fused kernel gains only by working in blocks, which it does for long keys with no mask.
_FEWEST_KEYS_ON_CPU = 512


def fuse_attention(graph: Graph) -> None:
    on_cpu = graph.target.device == "cpu"
    if graph.opset < 11 or (
        on_cpu and all(graph.producer(each.input[0], "Add") for each in graph.find("Softmax"))
    ):
        return
    for attention in find_attention(graph):
        facts, key = graph.trusted_shapes, attention.key
        kind, keys = facts.types.get(attention.result), facts.dims[key.source][key.order[2]]
        is_long = isinstance(keys, int) and keys >= _FEWEST_KEYS_ON_CPU and not attention.biases
        pays = (
            is_long and kind == TensorProto.FLOAT
            if on_cpu
            else kind in (TensorProto.FLOAT, TensorProto.FLOAT16)
        )
        if pays:
            graph.replace(
                attention.nodes,
                _fused(graph, attention, helper.tensor_dtype_to_np_dtype(kind or 0)).nodes,
                facts,
            )


def by_token(add: Builder, operand: Operand, size: int) -> str:
    """The operand as [batch, length, size], with its heads side by side."""
    order = [operand.order[axis] for axis in (0, 2, 1, 3)]
    source = operand.source if order == sorted(order) else add("Transpose", operand.source, perm=order)
    return add("Reshape", source, [0, 0, size])


def by_head(add: Builder, tokens: str, attention: Attention) -> None:
    """Give the attention's result from one that has its heads side by side."""
    heads = add("Reshape", tokens, [0, 0, attention.heads, attention.width])
    add("Transpose", heads, perm=[0, 2, 1, 3], name=attention.result)


def _fused(graph: Graph, attention: Attention, kind: np.dtype[np.generic]) -> Builder:
    add, size = graph.builder(), attention.heads * attention.width
    operands = [by_token(add, each, size) for each in (attention.query, attention.key, attention.value)]
    rows = [
        graph.shapes.dims.get(each.source, [None] * 4)[each.order[0]]
        for each in (attention.query, attention.key)
    ]
    if rows[0] is None or rows[0] != rows[1]:  # A MatMul broadcasts one row, and the fused kernel does not.
        sizes = [add("Concat", add.sizes(each, [0]), [1, 1], axis=0) for each in operands[:2]]
        operands = [
            add("Expand", each, size)
            for each, size in zip(operands, (sizes[1], sizes[0], sizes[0]), strict=True)
        ]
    if attention.biases:
        terms = [
            name if factor == 1 else add("Mul", name, np.array(factor, kind))
            for name, factor in attention.biases
        ]
        lengths = add.sizes(operands[0], [1]), add.sizes(operands[1], [1])
        bias = add(
            "Expand",
            terms[0] if len(terms) == 1 else add("Sum", *terms),
            add("Concat", [1, 1], *lengths, axis=0),
        )
        operands += ["", "", bias]
    settings: dict[str, Any] = {"num_heads": attention.heads, "scale": float(attention.scale)}
    result = add("com.microsoft.MultiHeadAttention", *operands, **settings)
    if attention.zeroes_nan:
        result = add("Where", add("IsNaN", result), np.zeros((), kind), result)
    by_head(add, result, attention)
    return add
