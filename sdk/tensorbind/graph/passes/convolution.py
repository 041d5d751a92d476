"""A float32 convolution node with constant weights, as the passes see it."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto

from tensorbind.dtypes import Array
from tensorbind.graph.editing import Graph, edited, is_operator
from tensorbind.graph.facts import Dims, Origin
from tensorbind.graph.walking import attributes_of

# A rewritten weight lies in the model's own file, whose size is limited.
_MOST_WEIGHTS = 1 << 22


class Convolution:
    """`weights` and `bias` are float64 copies, read on first use, so that a fold rounds only once."""

    def __init__(self, graph: Graph, node: NodeProto, shape: tuple[int, ...]) -> None:
        self._graph, self.node, self.shape, self.settings = graph, node, shape, attributes_of(node)
        self.groups = int(self.settings.get("group", 1))
        self.is_transposed = node.op_type == "ConvTranspose"
        self.channels_in, self.channels_out = (
            shape[:2] if self.is_transposed else (shape[1] * self.groups, shape[0])
        )

    @classmethod
    def of(cls, graph: Graph, node: NodeProto | None, operator: str = "Conv") -> "Convolution | None":
        if node is None or not is_operator(node, operator):
            return None
        if (stored := graph.stored(node.input[1])) is not None:
            shape, is_float = tuple(stored.dims), stored.data_type == TensorProto.FLOAT
        elif (folded := graph.constant(node.input[1])) is not None:
            shape, is_float = folded.shape, folded.dtype == np.float32
        else:
            return None
        has_bias = any(node.input[2:])
        if not is_float or len(shape) < 3 or not 0 < np.prod(shape) <= _MOST_WEIGHTS:
            return None
        if has_bias and graph.stored(node.input[2]) is None and graph.constant(node.input[2]) is None:
            return None
        found = cls(graph, node, shape)
        return None if found.is_transposed and found.groups != 1 else found

    @classmethod
    def find(cls, graph: Graph, *operators: str) -> "Iterator[Convolution]":
        for node in graph.find(*operators):
            if convolution := cls.of(graph, node, node.op_type):
                yield convolution

    @cached_property
    def weights(self) -> Array:
        return np.asarray(self._graph.constant(self.node.input[1]), np.float64)

    @cached_property
    def bias(self) -> Array:
        stored = self._graph.constant(self.node.input[2]) if any(self.node.input[2:]) else None
        return np.zeros(self.channels_out) if stored is None else stored.astype(np.float64)

    @property
    def is_padded(self) -> bool:
        return is_padded(self.settings)

    def source_dims(self) -> Dims:
        """A shape that it takes, for a check. Free sizes keep that quick, whatever the model fixes."""
        free = [self._graph.shapes.symbol(Origin()) for _ in self.shape[1:]]
        dilations = self.settings.get("dilations") or [1] * len(free[1:])
        spans = [(size - 1) * step for size, step in zip(self.shape[2:], dilations, strict=True)]
        return [free[0], self.channels_in, *(size + span for size, span in zip(free[1:], spans, strict=True))]

    def rebuilt(self, source: str, weights: Array, bias: Array, result: str) -> NodeProto:
        """A node with these settings and other operands."""
        stored = [self._graph.store(values.astype(np.float32)) for values in (weights, bias)]
        return edited(self.node, [source, *stored], result)


def is_padded(settings: dict[str, Any]) -> bool:
    """Whether a convolution or pooling with these attributes may reach beyond its input."""
    automatic = settings.get("auto_pad", b"NOTSET") not in (b"NOTSET", b"VALID")
    return automatic or any(settings.get("pads", ()))


def rank_and_channels(graph: Graph, name: str) -> tuple[int, int] | None:
    """The rank of a float32 value and the size of its axis 1, or 0 if that is free."""
    dims = graph.shapes.dims.get(name, [])
    if graph.shapes.types.get(name) != TensorProto.FLOAT or len(dims) < 2:
        return None
    return len(dims), dims[1] if isinstance(dims[1], int) else 0
