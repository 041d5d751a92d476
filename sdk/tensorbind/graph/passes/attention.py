"""A pass that turns attention into onnxruntime's MultiHeadAttention."""

from typing import Any

import numpy as np
from onnx import TensorProto, helper

from tensorbind.graph.analysis.attention import Attention, Operand, find_attention
from tensorbind.graph.building import Builder
from tensorbind.graph.editing import Graph

# On the CPU the fused kernel gains only by working in blocks, which it does for long keys with no mask.
_FEWEST_KEYS_ON_CPU = 512
_BIAS_ALIGNMENT = 8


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
            else kind in (TensorProto.FLOAT, TensorProto.FLOAT16) and _runs_at_every_length(graph, attention)
        )
        if pays:
            graph.replace(
                attention.nodes,
                _fused(graph, attention, helper.tensor_dtype_to_np_dtype(kind or 0)).nodes,
                facts,
            )


def _runs_at_every_length(graph: Graph, attention: Attention) -> bool:
    """With a bias, CUDA's memory-efficient kernel is picked for aligned queries, but needs aligned keys."""
    queries, keys = (
        graph.trusted_shapes.dims[each.source][each.order[2]] for each in (attention.query, attention.key)
    )
    return (
        not attention.biases
        or (keys is not None and keys == queries)
        or (isinstance(keys, int) and keys % _BIAS_ALIGNMENT == 0)
        or (isinstance(queries, int) and queries % _BIAS_ALIGNMENT != 0)
    )


def _with_a_row(add: Builder, value: str, rank: int, kind: np.dtype[np.generic]) -> str:
    """The value, or one row of zeros if it has none."""
    missing = add("Cast", add("Equal", add.sizes(value, [0]), [0]), to=TensorProto.INT64)
    shape = add("Concat", missing, add.sizes(value, range(1, rank)), axis=0)
    return add("Concat", value, add("Expand", np.zeros((), kind), shape), axis=0)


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
    # CUDA's kernels cannot be launched for an empty batch.
    needs_a_row = graph.target.device != "cpu" and not all(isinstance(count, int) for count in rows)
    queries = operands[0]
    if needs_a_row:
        operands = [_with_a_row(add, each, 3, kind) for each in operands]
    if attention.biases:
        lengths = add.sizes(operands[0], [1]), add.sizes(operands[1], [1])
        bias = _bias(graph, add, attention, kind)
        operands += ["", "", add("Expand", bias, add("Concat", [1, 1], *lengths, axis=0))]
    settings: dict[str, Any] = {"num_heads": attention.heads, "scale": float(attention.scale)}
    result = add("com.microsoft.MultiHeadAttention", *operands, **settings)
    if needs_a_row:
        result = add("Slice", result, [0], add.sizes(queries, [0]), [0])
    if attention.zeroes_nan:
        result = add("Where", add("IsNaN", result), np.zeros((), kind), result)
    by_head(add, result, attention)
    return add


def _bias(graph: Graph, add: Builder, attention: Attention, kind: np.dtype[np.generic]) -> str:
    terms = []
    for name, factor in attention.biases:
        dims = graph.trusted_shapes.dims.get(name, [])
        term = _with_a_row(add, name, 4, kind) if len(dims) == 4 and not isinstance(dims[0], int) else name
        terms.append(term if factor == 1 else add("Mul", term, np.array(factor, kind)))
    bias = terms[0] if len(terms) == 1 else add("Sum", *terms)
    if kind != np.float32:
        return bias
    # The memory-efficient kernel multiplies scores by log2(e), so a row masked with the lowest float would
    # overflow and give NaN. Halve how far a bias lies below -2**100, where only the order of values counts.
    return add("Max", bias, add("Sub", add("Mul", bias, np.float32(0.5)), np.float32(2.0**99)))
