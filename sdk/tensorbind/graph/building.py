"""Writes nodes in the form that a model's opset has them."""

from collections.abc import Callable, Sequence
from typing import Any

from onnx import NodeProto, helper

from tensorbind.graph.operators import REDUCTIONS

# The opset from which each takes its axes as an operand.
_AXES_AS_OPERAND = dict.fromkeys(REDUCTIONS, 18) | dict.fromkeys(("ReduceSum", "Squeeze", "Unsqueeze"), 13)


class Builder:
    """Collects new nodes. An operand that is no name is stored as a constant."""

    def __init__(self, opset: int, new_name: Callable[[], str], store: Callable[[Any], str]) -> None:
        self.nodes: list[NodeProto] = []
        self._opset, self._new_name, self._store = opset, new_name, store

    def __call__(self, operator: str, *operands: Any, name: str | None = None, **attributes: Any) -> str:
        """Add a node, and give the name of its result."""
        domain, _, kind = operator.rpartition(".")
        if "axes" in attributes and self._opset >= _AXES_AS_OPERAND.get(operator, 1000):
            operands = *operands, attributes.pop("axes")
        inputs = [each if isinstance(each, str) else self._store(each) for each in operands]
        return self.add(
            helper.make_node(kind, inputs, [name or self._new_name()], domain=domain, **attributes)
        )

    def add(self, node: NodeProto) -> str:
        self.nodes.append(node)
        return str(node.output[0])

    def sizes(self, value: str, axes: Sequence[int]) -> str:
        """A vector of the sizes of these axes, which are counted from the front."""
        return self("Gather", self("Shape", value), list(axes))
