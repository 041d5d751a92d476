"""Where the values of a model's inputs go."""

from collections.abc import Callable, Iterable, Iterator

import onnx

from tensorbind.graph import operators as family
from tensorbind.graph.flattening import CHOICE
from tensorbind.graph.reading import declared_spec, required_inputs
from tensorbind.graph.shapes import GraphShapes
from tensorbind.graph.walking import names, operator_name

GROUP_QUERY = "com.microsoft.GroupQueryAttention"
# For each result that is a cache, the operand that it continues.
CACHING = {
    "Attention": {1: 4, 2: 5},
    "com.microsoft.Attention": {1: 4},
    "com.microsoft.MultiHeadAttention": {1: 6, 2: 7},
    GROUP_QUERY: {1: 3, 2: 4},
}
_UPDATING = (
    CACHING
    | dict.fromkeys(family.RECURRENT, {1: 5, 2: 6})  # noqa: RUF024
    | dict.fromkeys(names("ScatterElements ScatterND TensorScatter"), {0: 0})  # noqa: RUF024
)
MOVING = family.RESHAPING | names("Cast Expand Gather Identity Slice Split Tile Transpose")


class Flow:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.facts = GraphShapes(model, trusting=True)
        self.inputs = {spec.name: spec for spec in required_inputs(model)}
        self.outputs = {value.name: declared_spec(value) for value in model.graph.output}
        self._bits = {name: 1 << index for index, name in enumerate(self.inputs)}
        self._reads = dict(self._bits)
        self._carried = {name: {name: False} for name in self.inputs}
        for node in self.facts.nodes:
            self._visit(node)

    def reads(self, value: str) -> list[str]:
        """The inputs whose elements, and not only their shapes, reach a value."""
        return [name for name, bit in self._bits.items() if self._reads.get(value, 0) & bit]

    def carried(self, value: str) -> dict[str, bool]:
        """The inputs that a value holds or continues, in order. True for one that was added to or updated."""
        return self._carried.get(value, {})

    def nodes(self, *operators: str) -> Iterator[onnx.NodeProto]:
        return (node for node in self.facts.nodes if operator_name(node) in operators)

    def upstream(
        self, values: Iterable[str], operands: Callable[[onnx.NodeProto], Iterable[str]]
    ) -> set[str]:
        """`values`, and all that is reached from them through the `operands` of their nodes."""
        found, unseen = set(), list(values)
        while unseen:
            if (name := unseen.pop()) and name not in found:
                found.add(name)
                unseen += operands(node) if (node := self.facts.producers.get(name)) else ()
        return found

    def source(self, value: str, *operators: str) -> str:
        """The value before any nodes of these kinds."""
        while (node := self.facts.producers.get(value)) is not None and operator_name(node) in operators:
            value = node.input[0]
        return value

    def _visit(self, node: onnx.NodeProto) -> None:
        op, bits = operator_name(node), 0
        for name in () if op in ("Shape", "Size") else node.input:
            bits |= self._reads.get(name, 0)
        for at, output in enumerate(node.output):
            self._reads[output] = bits if output else 0
            if op in _UPDATING:
                operands = node.input[_UPDATING[op].get(at, len(node.input)) :][:1]
            else:
                operands = node.input[:] if op == "Concat" else node.input[1:] if op == CHOICE else []
            changes = op in _UPDATING or (op == "Concat" and len(operands) > 1)
            carried: dict[str, bool] = {}
            for operand in node.input[:1] if op in MOVING else operands:
                for name, changed in self.carried(operand).items():
                    carried[name] = changes or changed or carried.get(name, False)
            if carried and output:
                self._carried[output] = carried
