"""The one walk over a model's subgraphs and functions, and the names that it finds there."""

import graphlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import onnx


def subgraphs(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.GraphProto]:
    """The branches and loop bodies of `nodes`, at any depth."""
    for node in nodes:
        for attribute in node.attribute:
            for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield inner
                yield from subgraphs(inner.node)


def all_graphs(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    """The main graph and every subgraph, those in functions too."""
    owners = model.graph.node, *(function.node for function in model.functions)
    return [model.graph, *(graph for nodes in owners for graph in subgraphs(nodes))]


def all_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    in_functions = [node for function in model.functions for node in function.node]
    return [node for graph in all_graphs(model) for node in graph.node] + in_functions


def all_tensors(message: Any) -> Iterator[onnx.TensorProto]:
    """Every tensor below a model or a part of one. protobuf's parser has already limited the depth."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None and field.message_type.name != "ValueInfoProto":
            for child in [value] if hasattr(value, "DESCRIPTOR") else value:
                yield from all_tensors(child)


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}


def ordered(nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Nodes without subgraphs, each after its operands. Not every tool writes them so."""
    makers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    needs = {i: {makers[name] for name in node.input if name in makers} for i, node in enumerate(nodes)}
    if all(earlier < index for index, wanted in needs.items() for earlier in wanted):
        return nodes
    return [nodes[index] for index in graphlib.TopologicalSorter(needs).static_order()]


def in_order(graph: onnx.GraphProto) -> None:
    """Sort a graph's nodes in place, as `ordered` does."""
    nodes = list(graph.node)
    if (in_turn := ordered(nodes)) is not nodes:
        del graph.node[:]
        graph.node.extend(in_turn)


def operator_name(node: onnx.NodeProto) -> str:
    """The operator's type, after its domain unless that is ONNX's own."""
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def opset_of(model: onnx.ModelProto) -> int:
    """The version of ONNX's own operators."""
    return max((one.version for one in model.opset_import if one.domain in ("", "ai.onnx")), default=0)


def names(listed: str, domain: str = "") -> frozenset[str]:
    """A set of operators as `operator_name` spells them, from a list with spaces."""
    return frozenset(f"{domain}.{name}" if domain else name for name in listed.split())


def relocate(model: onnx.ModelProto, locations: Mapping[str, str]) -> None:
    """Give the files of external data these other names."""
    for tensor in all_tensors(model) if any(old != new for old, new in locations.items()) else ():
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = locations.get(entry.value, entry.value)


def rename(nodes: Iterable[onnx.NodeProto], old: str, new: str) -> None:
    """Give a value another name wherever these nodes and their subgraphs make or read it."""
    nodes = list(nodes)
    bodies = list(subgraphs(nodes))
    for node in nodes + [node for body in bodies for node in body.node]:
        for side in node.input, node.output:
            side[:] = [new if name == old else name for name in side]
    values: list[Any] = [v for body in bodies for v in (*body.input, *body.initializer, *body.output)]
    for value in values:
        if value.name == old:
            value.name = new
