"""Gives CUDA kernels the sizes that they compute with, without a copy from the host.

onnxruntime does arithmetic on shapes on the CPU, and copies a result to the device if a kernel takes it as a
tensor. A CUDA graph cannot hold that copy. Range reads its bounds on the host and passes them as kernel
arguments, which a graph does hold, so a Range of one element carries an integer across.
"""

import itertools

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tensorbind.graph.analysis.placement import Placement, device_operands
from tensorbind.graph.facts import INDEX_TYPES
from tensorbind.graph.walking import opset_of

_FIRST_OPSET_WITH_RANGE = 11
# Each element costs a kernel.
_MOST_ELEMENTS = 16


def keep_sizes_on_device(model: onnx.ModelProto, placement: Placement) -> bool:
    """Rewrite `model` in place, and say whether it changed."""
    if opset_of(model) < _FIRST_OPSET_WITH_RANGE:
        return False
    graph = model.graph
    builder = _Builder(graph)
    carried: dict[str, str] = {}
    for position, node in enumerate(graph.node):
        builder.position = position
        if node.op_type == "Size":  # Its readers would wait for the device, as those of Shape do not.
            node.input[0] = builder.node("Shape", node.input[0])
            node.op_type = "ReduceProd"
            node.attribute.append(helper.make_attribute("keepdims", 0))
        elif placement.on_host.isdisjoint(node.output):
            for index, name in device_operands(node).items():
                if name in placement.on_host:
                    carried[name] = node.input[index] = carried.get(name) or _carry(name, placement, builder)
    for position, added in reversed(builder.nodes):
        graph.node.insert(position, added)
    return bool(builder.nodes)


def _carry(name: str, placement: Placement, builder: "_Builder") -> str:
    """The same value on the device, or `name` itself if it is not a few integers."""
    element, count = placement.shapes.types.get(name), placement.shapes.count(name)
    if element not in INDEX_TYPES or not count or count > _MOST_ELEMENTS:
        return name
    zero = builder.constant(0, element)
    flat = builder.node("Reshape", name, builder.constant([-1]))
    pieces = []
    for index in range(count):
        start = builder.node("Gather", flat, builder.constant(index))
        # One step to 0, or from 0 to 1. Range counts in doubles, where start + 1 can equal start.
        limit = builder.node("Cast", builder.node("Equal", start, zero), to=element)
        pieces.append(builder.node("Range", start, limit, builder.node("Sub", limit, start)))
    joined = builder.node("Concat", *pieces, axis=0) if count > 1 else pieces[0]
    return builder.node("Reshape", joined, builder.constant(placement.shapes.dims[name]))


class _Builder:
    """New nodes, each with the position of the node that it must precede."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.nodes: list[tuple[int, onnx.NodeProto]] = []
        self.position = 0
        taken = {name for node in graph.node for name in (node.name, *node.input, *node.output)}
        taken |= {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
        self._names = (name for n in itertools.count() if (name := f"device_size_{n}") not in taken)

    def node(self, operator: str, *inputs: str, **attributes: object) -> str:
        name = next(self._names)
        self.nodes.append((self.position, helper.make_node(operator, inputs, [name], name, **attributes)))  # type: ignore[arg-type]
        return name

    def constant(self, value: object, element: int = onnx.TensorProto.INT64) -> str:
        array = np.array(value, helper.tensor_dtype_to_np_dtype(element))
        return self.node("Constant", value=numpy_helper.from_array(array))
