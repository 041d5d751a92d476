"""An editable view of an ONNX graph.

Note [names keep their meaning]: a rewrite may compute a value in another way, but a value that it
changes gets a new name. The check relies on this to compare values inside the two graphs.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
import onnx
from onnx import NodeProto, numpy_helper

from tensorbind.dtypes import Array
from tensorbind.graph.shapes import inferred_types
from tensorbind.graph.walking import operator_name, opset_of, subgraphs


class Graph:
    """A copy of a model's top-level graph. The bodies of If, Loop and Scan are left as they are."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = onnx.ModelProto()
        self._model.CopyFrom(model)
        graph = self._model.graph
        self.nodes = list(graph.node)
        self.opset = opset_of(model)
        self._stored = {tensor.name: tensor for tensor in graph.initializer}
        self._inputs = {value.name for value in graph.input}
        self._kept = {value.name for value in graph.output} | set(_names_in_bodies(self.nodes))
        self._taken = {*self._stored, *self._inputs, *self._kept, *_names(self.nodes)}
        self._serial = itertools.count()
        self._producers: dict[str, NodeProto] = {}
        self._readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in self.nodes:
            self._link(node)

    def find(self, *operators: str) -> Iterator[NodeProto]:
        """The nodes that run one of `operators`. The graph may be edited along the way."""
        for node in list(self.nodes):
            if is_operator(node, *operators) and self._producers.get(node.output[0]) is node:
                yield node

    def producer(self, name: str) -> NodeProto | None:
        return self._producers.get(name)

    def only_reader(self, name: str) -> NodeProto | None:
        """The node that reads `name`, if nothing else needs the value."""
        readers = self._readers[name]
        return readers[0] if len(readers) == 1 and name not in self._kept else None

    def constant(self, name: str) -> Array | None:
        """The value of `name`, unless it is computed or a caller may override it."""
        if name not in self._stored or name in self._inputs:
            return None
        return numpy_helper.to_array(self._stored[name])

    def rank_and_channels(self, name: str) -> tuple[int, int] | None:
        """The rank of a float32 value and the size of its axis 1 (0 if free), where they can be inferred."""
        declared = self._inferred.get(name, onnx.TypeProto()).tensor_type
        if declared.elem_type != onnx.TensorProto.FLOAT or len(declared.shape.dim) < 2:
            return None
        return len(declared.shape.dim), max(declared.shape.dim[1].dim_value, 0)

    def batched_images(self) -> list[str]:
        """The float32 inputs of rank 4 whose first size is free."""
        declared = {value.name: value.type.tensor_type for value in self._model.graph.input}
        return [
            name
            for name, each in declared.items()
            if each.elem_type == onnx.TensorProto.FLOAT and name not in self._stored
            if len(each.shape.dim) == 4 and each.shape.dim[0].dim_value <= 0
        ]

    @cached_property
    def _inferred(self) -> dict[str, onnx.TypeProto]:
        return inferred_types(self.to_model())

    def store(self, value: Array, name: str | None = None) -> str:
        """Add a constant and return its name."""
        name = name or self.new_name()
        self._stored[name] = numpy_helper.from_array(np.asarray(value), name)
        return name

    def new_name(self) -> str:
        names = (f"rewritten.{number}" for number in self._serial)
        return next(name for name in names if name not in self._taken)

    def is_kept(self, name: str) -> bool:
        """Whether the graph's outputs, or the body of a node, refer to `name`."""
        return name in self._kept

    def replace(self, old: Sequence[NodeProto], new: Sequence[NodeProto]) -> None:
        """Remove the nodes `old`, and put `new` where the last of them stood."""
        gone = {id(node) for node in old}
        places = [place for place, node in enumerate(self.nodes) if id(node) in gone]
        self.nodes[places[-1] : places[-1] + 1] = new
        for place in reversed(places[:-1]):
            del self.nodes[place]
        for node in old:
            for name in node.output:
                self._producers.pop(name, None)
            for name in node.input:
                self._readers[name] = [reader for reader in self._readers[name] if reader is not node]
        for node in new:
            self._link(node)

    def forget_types(self) -> None:
        """Infer types afresh at the next question, for values that were added since the last."""
        vars(self).pop("_inferred", None)

    def redirect(self, old: str, new: str) -> None:
        """Make the nodes that read `old` read `new`, which has the same value."""
        for node in list({id(node): node for node in self._readers[old]}.values()):
            self.replace([node], [edited(node, [new if name == old else name for name in node.input])])

    def to_model(self) -> onnx.ModelProto:
        """A new model, without the nodes and constants that no output needs."""
        needed, live = set(self._kept), []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                needed.update(filter(None, node.input))
                live.append(node)
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        for field in ("node", "initializer", "value_info"):
            model.graph.ClearField(field)
        model.graph.node.extend(reversed(live))
        needed |= self._inputs
        model.graph.initializer.extend(tensor for name, tensor in self._stored.items() if name in needed)
        model.ir_version = max(model.ir_version, 4)  # Before that, every constant had to be an input.
        return model

    def _link(self, node: NodeProto) -> None:
        self._producers.update(dict.fromkeys(filter(None, node.output), node))
        for name in node.input:
            self._readers[name].append(node)


def is_operator(node: NodeProto | None, *operators: str) -> bool:
    return node is not None and operator_name(node) in operators


def edited(node: NodeProto, inputs: Sequence[str], output: str | None = None) -> NodeProto:
    """A copy of `node` that reads `inputs`, and writes `output` if one is given."""
    copy = NodeProto()
    copy.CopyFrom(node)
    copy.input[:] = inputs
    if output is not None:
        copy.output[0] = output
    return copy


def _names(nodes: Iterable[NodeProto]) -> Iterator[str]:
    for node in nodes:
        yield from filter(None, (*node.input, *node.output))


def _names_in_bodies(nodes: Iterable[NodeProto]) -> Iterator[str]:
    for body in subgraphs(nodes):
        yield from (value.name for value in body.output)
        yield from _names(body.node)
