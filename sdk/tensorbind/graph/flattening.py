"""A model as one list of nodes, for analyses. It is not meant to be run."""

import itertools
from collections.abc import Iterator, Mapping

import onnx
import onnx.inliner
from onnx import NodeProto, TensorProto, helper

from tensorbind.graph.walking import attributes_of, operator_name, ordered, subgraphs

CHOICE = "tensorbind.Choice"
"""One result of an If. Its operands are the condition, and that result in each branch."""


def flattened(model: onnx.ModelProto) -> tuple[list[NodeProto], dict[str, TensorProto]]:
    """The nodes in order and the stored tensors, with functions and both branches of each If inlined.

    The outer values that a loop's body reads follow its other operands.
    """
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    return ordered(list(_nodes(model.graph, {}, stored, itertools.count()))), stored


def _nodes(
    graph: onnx.GraphProto, renamed: Mapping[str, str], stored: dict[str, TensorProto], serial: Iterator[int]
) -> Iterator[NodeProto]:
    for node in graph.node:
        inputs, outputs = ([renamed.get(name, name) for name in side] for side in (node.input, node.output))
        if operator_name(node) == "If":
            results = []
            for branch in map(attributes_of(node).__getitem__, ("then_branch", "else_branch")):
                # Two branches may use one name for different values.
                scope = next(serial)
                inner = {**renamed, **{name: f"{name}\0{scope}" for name in _defined(branch)}}
                stored |= {inner[tensor.name]: tensor for tensor in branch.initializer}
                yield from _nodes(branch, inner, stored, serial)
                results.append([inner.get(value.name, value.name) for value in branch.output])
            for output, *pair in zip(outputs, *results, strict=False):
                yield helper.make_node("Choice", [inputs[0], *pair], [output], domain="tensorbind")
            continue
        bodies = list(subgraphs([node]))
        if bodies or renamed:
            read = {name for body in bodies for inner in body.node for name in inner.input}
            read |= {value.name for body in bodies for value in body.output}
            outer = read.difference([""], *map(_defined, bodies))
            original, node = node, NodeProto()
            node.CopyFrom(original)
            node.input[:], node.output[:] = (
                inputs + [renamed.get(name, name) for name in sorted(outer)],
                outputs,
            )
        yield node


def _defined(graph: onnx.GraphProto) -> set[str]:
    names = {name for node in graph.node for name in node.output if name}
    return names.union(value.name for values in (graph.input, graph.initializer) for value in values)
