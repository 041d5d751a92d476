"""An editable view of an ONNX graph, which takes a rewrite only once it is checked.

Note [Names keep their meaning]. A rewrite may compute a value in another way, but a value that it changes
gets a new name. So the check compares the values that the old and the new nodes both define.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from tensorbind.dtypes import Array
from tensorbind.graph import verification
from tensorbind.graph.building import Builder
from tensorbind.graph.facts import Dims, Facts
from tensorbind.graph.shapes import GraphShapes
from tensorbind.graph.verification import Load, Sample
from tensorbind.graph.walking import attributes_of, names, operator_name, opset_of, ordered, subgraphs

# None of these can make a constant much larger than its sources.
_FOLDED = names("Add Cast Concat Constant Div Mul Neg Reshape Slice Sqrt Squeeze Sub Transpose Unsqueeze")
_MOST_FOLDED_NODES = 32


@dataclass(frozen=True)
class Target:
    """Where the model will run."""

    device: str = "any"
    """"cpu" or "cuda". For "any", only standard operators are written, and nothing that suits one device."""
    few_threads: bool = False


ReadTensor = Callable[[TensorProto], bytes]
"""Gives the bytes of an external tensor."""


class Graph:
    """A copy of a model's top-level graph. The bodies of If, Loop and Scan are left as they are."""

    def __init__(self, model: onnx.ModelProto, load: Load, read: ReadTensor, target: Target) -> None:
        self._model = onnx.ModelProto()
        self._model.CopyFrom(model)
        graph = self._model.graph
        self.target, self.opset, self._load, self._read = target, opset_of(model), load, read
        self.changes, self.refusals = 0, list[str]()
        self._stored = {tensor.name: tensor for tensor in graph.initializer}
        # Before IR 4 every constant had to be listed as an input, and none could be overridden.
        self._inputs = {v.name: v for v in graph.input if model.ir_version >= 4 or v.name not in self._stored}
        self._in_bodies = set(_names_in_bodies(graph.node))
        self._kept = {value.name for value in graph.output} | self._in_bodies
        self._taken = {*self._stored, *self._inputs, *self._kept, *_names(graph.node)}
        self._taken |= {tensor.values.name for tensor in graph.sparse_initializer}
        self._serial = itertools.count()
        self._folded: dict[str, Array | None] = {}
        # By id, each node and its place in the order.
        self._nodes: dict[int, tuple[tuple[int, ...], NodeProto]] = {}
        self._producers: dict[str, NodeProto] = {}
        self._readers: dict[str, dict[int, NodeProto]] = defaultdict(dict)
        aliases: dict[str, str] = {}
        for place, node in enumerate(ordered(list(graph.node))):
            node.input[:] = [aliases.get(name, name) for name in node.input]
            is_inner = self._kept.isdisjoint(node.output)
            if is_inner and is_operator(node, "Identity"):  # It would hide a node from its neighbour.
                aliases[node.output[0]] = node.input[0]
            elif is_inner and is_operator(node, "Constant") and node.attribute[0].name == "value":
                self._stored[node.output[0]] = node.attribute[0].t
                node.attribute[0].t.name = node.output[0]
            else:
                self._link(node, (place,))
        self._drop_if_unread(self.nodes())

    # Looking.

    def nodes(self) -> list[NodeProto]:
        return ordered([node for _, node in sorted(self._nodes.values(), key=lambda each: each[0])])

    def find(self, *operators: str) -> Iterator[NodeProto]:
        """The nodes that run one of `operators`. The graph may be edited along the way."""
        for _, node in list(self._nodes.values()):
            if is_operator(node, *operators) and id(node) in self._nodes:
                yield node

    def producer(self, name: str, *operators: str) -> NodeProto | None:
        """The node that gives `name`, if it runs one of `operators` or none is listed."""
        node = self._producers.get(name)
        return node if not operators or is_operator(node, *operators) else None

    def readers(self, name: str) -> list[NodeProto]:
        return list(self._readers[name].values())

    def only_reader(self, name: str, *operators: str) -> NodeProto | None:
        """The node that reads `name`, if nothing else needs the value."""
        readers = self._readers[name]
        if len(readers) != 1 or name in self._kept:
            return None
        (node,) = readers.values()
        return (
            node
            if list(node.input).count(name) == 1 and (not operators or is_operator(node, *operators))
            else None
        )

    def is_kept(self, name: str) -> bool:
        """Whether the graph's outputs, or the body of a node, refer to `name`."""
        return name in self._kept

    def is_read_in_a_body(self, name: str) -> bool:
        return name in self._in_bodies

    def inputs(self) -> list[str]:
        """Those that have no stored value."""
        return [name for name in self._inputs if name not in self._stored]

    def stored(self, name: str) -> TensorProto | None:
        """The tensor, perhaps without its values, unless it is computed or a caller may override it."""
        return None if name in self._inputs else self._stored.get(name)

    def constant(self, name: str, facts: Facts | None = None) -> Array | None:
        """The value of `name`, unless it depends on an input. onnxruntime does any computing.

        With `facts`, it may be computed from sizes that they fix.
        """
        if (tensor := self.stored(name)) is not None:
            return self._values(tensor)
        if name not in self._folded:
            self._folded[name] = self._fold(name)
        value = self._folded[name]
        return self._fold(name, facts) if value is None and facts is not None else value

    def scalar(self, name: str, facts: Facts | None = None) -> float | None:
        """The one element of a `constant`."""
        if (tensor := self.stored(name)) is not None and any(size != 1 for size in tensor.dims):
            return None
        value = self.constant(name, facts)
        return None if value is None or value.size != 1 or value.dtype.kind not in "fiu" else value.item()

    def run(self, nodes: Sequence[NodeProto], results: Sequence[str], samples: Sequence[Sample]) -> list[Any]:
        """What these nodes give for each sample of their operands, stored ones apart. Blocks."""
        stored = {name: self.stored(name) for name in verification.free_operands(nodes)}
        constants = {name: self._values(tensor) for name, tensor in stored.items() if tensor is not None}
        return verification.run_nodes(self._load, self._model, nodes, constants, results, samples)

    @cached_property
    def shapes(self) -> GraphShapes:
        """What holds for every input that the model accepts, of the values that it had before this pass."""
        return GraphShapes(self.to_model())

    @cached_property
    def trusted_shapes(self) -> GraphShapes:
        """Like `shapes`, but `trusting`."""
        return GraphShapes(self.to_model(), trusting=True)

    # Changing.

    def begin_pass(self) -> None:
        if self.changes:
            for name in "shapes", "trusted_shapes":
                vars(self).pop(name, None)
        self.changes, self.refusals = 0, []

    def new_name(self) -> str:
        names = (f"rewritten.{number}" for number in self._serial)
        return next(name for name in names if name not in self._taken)

    def builder(self) -> Builder:
        return Builder(self.opset, self.new_name, self.store)

    def store(self, value: Any) -> str:
        """Add a constant, and give its name. Python's integers become int64."""
        name = self.new_name()
        self._stored[name] = numpy_helper.from_array(np.asarray(value), name)
        return name

    def add_input(self, value: onnx.ValueInfoProto) -> None:
        self._inputs[value.name] = value

    def store_reshaped(self, tensor: TensorProto, shape: Sequence[int]) -> str:
        """Add a stored tensor again under another shape. An external one is not read."""
        copy = TensorProto()
        copy.CopyFrom(tensor)
        copy.name, copy.dims[:] = self.new_name(), shape
        self._stored[copy.name] = copy
        return str(copy.name)

    def replace(
        self,
        old: Sequence[NodeProto],
        new: Sequence[NodeProto],
        facts: Facts | None = None,
        floats: Mapping[str, Dims] | None = None,
    ) -> bool:
        """Have `new` give the values that it shares with `old`, if a check finds them the same. Blocks.

        Nodes that nothing needs any more go. The check takes its inputs' shapes from `facts`, by default
        `shapes`, and `floats` gives those of float32 values that they lack.
        """
        old = sorted({id(node): node for node in old}.values(), key=lambda node: self._nodes[id(node)][0])
        rewrite = verification.Rewrite(self._model, old, new, self._known, self._values)
        if fault := rewrite.fault(self._load, facts or self.shapes, floats or {}):
            self.refusals.append(fault)
            return False
        self.swap(old, new)
        return True

    def _known(self, name: str) -> TensorProto | None:
        """A constant that a pass has folded is no input of the check, which would make up its values."""
        value = self._folded.get(name)
        return self.stored(name) if value is None else numpy_helper.from_array(value, name)

    def swap(self, old: Sequence[NodeProto], new: Sequence[NodeProto]) -> None:
        """Like `replace`, for a caller that has made a check of its own."""
        place, defined = max(self._nodes[id(node)][0] for node in old), set(_outputs(new))
        redefined = [node for node in old if not defined.isdisjoint(node.output)]
        for node in redefined:
            self._unlink(node)
        for number, node in enumerate(new):
            self._link(node, (*place, number))
        sources = (self._producers.get(name) for node in redefined for name in node.input)
        self._drop_if_unread([*new, *filter(None, sources)])
        self.changes += 1

    def to_model(self) -> onnx.ModelProto:
        """A new model, without the constants that nothing reads."""
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        graph = model.graph
        for field in ("node", "initializer", "value_info", "input"):
            graph.ClearField(field)
        graph.node.extend(self.nodes())
        seen = Counter[str]()
        for node in graph.node:  # A node and its edited copy may both be needed.
            seen[node.name] += 1
            node.name = node.name if seen[node.name] == 1 else ""
        graph.input.extend(self._inputs.values())
        needed = {*self._kept, *self._inputs, *(name for name, readers in self._readers.items() if readers)}
        graph.initializer.extend(tensor for name, tensor in self._stored.items() if name in needed)
        graph.value_info.extend(
            value for value in self._model.graph.value_info if value.name in self._producers
        )
        model.ir_version = max(model.ir_version, 4)
        if any(node.domain == "com.microsoft" for node in graph.node):
            verification.import_microsoft(model)
        return model

    def _values(self, tensor: TensorProto) -> Array:
        if tensor.data_location != TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        inside = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=self._read(tensor))
        return numpy_helper.to_array(inside)

    def _fold(self, name: str, facts: Facts | None = None) -> Array | None:
        nodes: dict[int, NodeProto] = {}
        values, unknown = {}, [name]
        while unknown:
            each = unknown.pop()
            elements = facts.elements.get(each) if facts else None
            if facts and elements and all(type(item) is int for item in elements):
                kind = helper.tensor_dtype_to_np_dtype(facts.types[each])
                values[each] = np.array(elements, kind).reshape(facts.dims[each])  # type: ignore[arg-type]
            elif (node := self.producer(each, *_FOLDED)) is not None and len(nodes) < _MOST_FOLDED_NODES:
                unknown += [] if id(node) in nodes else filter(None, node.input)
                nodes[id(node)] = node
            elif self.stored(each) is None:
                return None
        for each in {each for node in nodes.values() for each in node.input} - values.keys():
            if (tensor := self.stored(each)) is not None:
                values[each] = self._values(tensor)
        if name in values:
            return values[name]
        return verification.evaluate(self._load, self._model, ordered(list(nodes.values())), values, name)

    def _link(self, node: NodeProto, place: tuple[int, ...]) -> None:
        self._nodes[id(node)] = place, node
        self._producers.update(dict.fromkeys(filter(None, node.output), node))
        for name in node.input:
            self._readers[name][id(node)] = node

    def _unlink(self, node: NodeProto) -> None:
        del self._nodes[id(node)]
        for name in node.output:
            self._producers.pop(name, None)
        for name in node.input:
            self._readers[name].pop(id(node), None)

    def _drop_if_unread(self, nodes: list[NodeProto]) -> None:
        while nodes:
            node = nodes.pop()
            is_read = any(name and (name in self._kept or self._readers[name]) for name in node.output)
            # A custom operator may have effects of its own.
            if id(node) in self._nodes and not is_read and node.domain in ("", "com.microsoft"):
                self._unlink(node)
                nodes += filter(None, map(self._producers.get, node.input))


def is_operator(node: NodeProto | None, *operators: str) -> bool:
    return node is not None and operator_name(node) in operators


def edited(node: NodeProto, inputs: Sequence[str], output: str | None = None, **attributes: Any) -> NodeProto:
    """A copy of `node` that reads `inputs`, and has this `output` and these attributes if they are given."""
    copy = NodeProto()
    copy.CopyFrom(node)
    copy.input[:] = inputs
    if output is not None:
        copy.output[0] = output
    if attributes:
        del copy.attribute[:]
        copy.attribute.extend(
            itertools.starmap(helper.make_attribute, (attributes_of(node) | attributes).items())
        )
    return copy


def _outputs(nodes: Iterable[NodeProto]) -> Iterator[str]:
    return (name for node in nodes for name in node.output if name)


def _names(nodes: Iterable[NodeProto]) -> Iterator[str]:
    for node in nodes:
        yield from filter(None, (*node.input, *node.output))


def _names_in_bodies(nodes: Iterable[NodeProto]) -> Iterator[str]:
    for body in subgraphs(nodes):
        yield from (value.name for values in (body.input, body.initializer, body.output) for value in values)
        yield from _names(body.node)
