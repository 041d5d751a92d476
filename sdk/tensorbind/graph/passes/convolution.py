"""A float32 convolution node with constant weights, as the rewrites see it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import NodeProto

from tensorbind.dtypes import Array
from tensorbind.graph.editing import Graph, edited, is_operator
from tensorbind.graph.walking import attributes_of


@dataclass(frozen=True)
class Convolution:
    """`weights` and `bias` are float64 copies, so that a chain of folds rounds only once per step."""

    node: NodeProto
    weights: Array
    bias: Array
    settings: dict[str, Any]

    @classmethod
    def of(cls, graph: Graph, node: NodeProto | None, operator: str = "Conv") -> "Convolution | None":
        if node is None or not is_operator(node, operator):
            return None
        weights, settings = graph.constant(node.input[1]), attributes_of(node)
        if weights is None or weights.dtype != np.float32:
            return None
        if operator == "ConvTranspose" and settings.get("group", 1) != 1:
            return None
        channels = weights.shape[operator == "ConvTranspose"]
        bias = graph.constant(node.input[2]) if any(node.input[2:]) else np.zeros(channels)
        if bias is None:
            return None
        return cls(node, weights.astype(np.float64), bias.astype(np.float64), settings)

    @classmethod
    def find(cls, graph: Graph, *operators: str) -> "Iterator[Convolution]":
        for node in graph.find(*operators):
            if convolution := cls.of(graph, node, node.op_type):
                yield convolution

    @property
    def groups(self) -> int:
        return int(self.settings.get("group", 1))

    @property
    def is_padded(self) -> bool:
        return is_padded(self.settings)

    def rebuilt(self, graph: Graph, source: str, weights: Array, bias: Array, result: str) -> NodeProto:
        """A node with these settings and other operands."""
        stored = [graph.store(values.astype(np.float32)) for values in (weights, bias)]
        return edited(self.node, [source, *stored], result)


def is_padded(settings: dict[str, Any]) -> bool:
    """Whether a convolution or pooling with these attributes may reach beyond its input."""
    automatic = settings.get("auto_pad", b"NOTSET") not in (b"NOTSET", b"VALID")
    return automatic or any(settings.get("pads", ()))
