"""A rewrite that takes the images of a batch through a network one at a time.

A network of depthwise convolutions does little arithmetic for each value, so it waits on memory. One image's
values stay in the CPU's caches from node to node, and a whole batch's do not. It is a loss on a GPU.
"""

import math
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from tensorbind.graph.analysis.rows import Rows
from tensorbind.graph.building import Builder
from tensorbind.graph.editing import Graph, edited, is_operator
from tensorbind.graph.passes.convolution import Convolution
from tensorbind.graph.walking import attributes_of

# These gain from the loop, and keep the rank and the type.
_LOOPED = (
    *("AveragePool", "GlobalAveragePool", "MaxPool", "ReduceMean", "Conv", "ConvTranspose", "DepthToSpace"),
    *("Clip", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Tanh"),
    *("Add", "Sub", "Mul", "Div", "Concat", "BatchNormalization"),
)
_FEWEST_CONVOLUTIONS = 16  # A shallow network may be for images so small that the loop costs more.
_MOST_WEIGHT_BYTES = 16 << 20  # The weights are read again for each image.
_MOST_RESULTS = 4  # Each is copied out of the loop.


def loop_over_images(graph: Graph) -> None:
    """Put the convolutional start of a small, deep, depthwise network into a Scan over the batch."""
    # More threads need a whole batch to share out.
    if (
        not graph.target.few_threads
        or graph.opset < 11
        or not _waits_on_memory(graph, list(graph.find("Conv")))
    ):
        return
    shapes = graph.shapes
    sources = [
        name
        for name in graph.inputs()
        if shapes.types.get(name) == TensorProto.FLOAT and len(shapes.dims.get(name, ())) == 4
        if not isinstance(shapes.dims[name][0], int)
    ]
    if len(sources) != 1:
        return
    rows = Rows(graph.to_model(), {sources[0]: 0})
    values, trunk = set(sources), []
    for node in graph.nodes():
        if rows.are_apart(node.output[0]) and _can_be_looped(graph, node, values):
            values.add(node.output[0])
            trunk.append(node)
    inside = {id(node) for node in trunk}
    read_outside = {name for node in graph.nodes() if id(node) not in inside for name in node.input}
    results = [name for node in trunk for name in node.output if name in read_outside or graph.is_kept(name)]
    if 0 < len(results) <= _MOST_RESULTS and _waits_on_memory(graph, trunk):
        graph.replace(trunk, _loop(graph, sources[0], trunk, results))


def _can_be_looped(graph: Graph, node: NodeProto, values: set[str]) -> bool:
    """Whether it needs nothing but constants and `values`, which are in the loop."""
    others = (name for name in node.input if name and name not in values)
    keeps_rank = attributes_of(node).get("keepdims", 1) == 1
    return (
        is_operator(node, *_LOOPED)
        and keeps_rank
        and all(graph.constant(name) is not None for name in others)
    )


def _waits_on_memory(graph: Graph, trunk: list[NodeProto]) -> bool:
    convolutions = [each for node in trunk if (each := Convolution.of(graph, node))]
    depthwise = sum(each.groups > 1 and each.shape[1] == 1 for each in convolutions)
    weight_bytes = 4 * sum(math.prod(each.shape) for each in convolutions)
    is_deep = len(convolutions) >= _FEWEST_CONVOLUTIONS
    return is_deep and 5 * depthwise >= len(convolutions) and weight_bytes <= _MOST_WEIGHT_BYTES


def _loop(graph: Graph, source: str, trunk: list[NodeProto], results: list[str]) -> list[NodeProto]:
    inner = {name: graph.new_name() for name in (source, *(node.output[0] for node in trunk))}
    constants: list[TensorProto] = []

    def keep(value: Any) -> str:
        """onnxruntime lays out only the weights that the body itself holds."""
        constants.append(numpy_helper.from_array(np.asarray(value), graph.new_name()))
        return str(constants[-1].name)

    step, image = Builder(graph.opset, graph.new_name, keep), graph.new_name()
    step("Unsqueeze", image, axes=[0], name=inner[source])
    for node in trunk:
        operands = [inner.get(name) or (name and keep(graph.constant(name))) for name in node.input]
        step.add(edited(node, operands, inner[node.output[0]]))
    parts = [step("Squeeze", inner[name], axes=[0]) for name in results]
    ends = (
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, [None] * 3) for n in each]
        for each in ([image], parts)
    )
    body = helper.make_graph(step.nodes, "one image", next(ends), next(ends), constants)

    # A Scan refuses an empty batch, so that gets one image of zeros, whose results are cut off.
    add = graph.builder()
    rows = add.sizes(source, [0])
    extra = add("Cast", add("Equal", rows, [0]), to=TensorProto.INT64)
    padded = add("Pad", source, add("Concat", [0] * 4, extra, [0] * 3, axis=0))
    stacked = [graph.new_name() for _ in results]
    add.add(helper.make_node("Scan", [padded], stacked, body=body, num_scan_inputs=1))
    for name, whole in zip(results, stacked, strict=True):
        add("Slice", whole, [0], rows, name=name)
    return add.nodes
