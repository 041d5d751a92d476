"""A rewrite that takes the images of a batch through a network one at a time.

A network of depthwise convolutions does little arithmetic for each value, so it waits on memory. One image's
values stay in the CPU's caches from node to node, and a whole batch's do not. It is a loss on a GPU.
"""

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from tensorbind.graph.analysis.rows import Rows
from tensorbind.graph.editing import Graph, edited, is_operator
from tensorbind.graph.passes.convolution import Convolution

# These gain from the loop, and keep the rank and the type.
_LOOPED = (
    *("AveragePool", "GlobalAveragePool", "MaxPool", "Conv", "ConvTranspose", "DepthToSpace"),
    *("Clip", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Tanh"),
    *("Add", "Sub", "Mul", "Div", "Concat", "BatchNormalization"),
)
_FEWEST_CONVOLUTIONS = 16  # A shallow network may be for images so small that the loop costs more.
_MOST_WEIGHT_BYTES = 16 << 20  # The weights are read again for each image.
_MOST_RESULTS = 4  # Each is copied out of the loop.


def loop_over_images(graph: Graph) -> int:
    """Put the convolutional start of a small, deep, depthwise network into a Scan over the batch."""
    sources = graph.batched_images()
    if len(sources) != 1 or graph.opset < 13:
        return 0
    rows = Rows(graph.to_model(), {sources[0]: 0})
    values, trunk = set(sources), []
    for node in graph.nodes:
        if rows.are_apart(node.output[0]) and _can_be_looped(graph, node, values):
            values.add(node.output[0])
            trunk.append(node)
    inside = {id(node) for node in trunk}
    read_outside = {name for node in graph.nodes if id(node) not in inside for name in node.input}
    results = [name for node in trunk for name in node.output if name in read_outside or graph.is_kept(name)]
    if not 0 < len(results) <= _MOST_RESULTS or not _waits_on_memory(graph, trunk):
        return 0
    graph.replace(trunk[1:], [])
    graph.replace(trunk[:1], [_loop(graph, sources[0], trunk, results)])
    return 1


def _can_be_looped(graph: Graph, node: NodeProto, values: set[str]) -> bool:
    """Whether it needs nothing but constants and `values`, which are in the loop."""
    others = (name for name in node.input if name and name not in values)
    return is_operator(node, *_LOOPED) and all(graph.constant(name) is not None for name in others)


def _waits_on_memory(graph: Graph, trunk: list[NodeProto]) -> bool:
    convolutions = [each for node in trunk if (each := Convolution.of(graph, node))]
    depthwise = sum(each.groups > 1 and each.weights.shape[1] == 1 for each in convolutions)
    weight_bytes = 4 * sum(each.weights.size for each in convolutions)
    is_deep = len(convolutions) >= _FEWEST_CONVOLUTIONS
    return is_deep and 5 * depthwise >= len(convolutions) and weight_bytes <= _MOST_WEIGHT_BYTES


def _loop(graph: Graph, source: str, trunk: list[NodeProto], results: list[str]) -> NodeProto:
    used = dict.fromkeys(name for node in trunk for name in (*node.input, *node.output) if name)
    inner = {name: graph.new_name() for name in used} | {"": ""}
    image, axis, slices = graph.new_name(), graph.new_name(), [graph.new_name() for _ in results]
    nodes = [helper.make_node("Unsqueeze", [image, axis], [inner[source]])]
    nodes += [edited(node, [inner[name] for name in node.input], inner[node.output[0]]) for node in trunk]
    nodes += [
        helper.make_node("Squeeze", [inner[name], axis], [part])
        for name, part in zip(results, slices, strict=True)
    ]
    constants = {inner[name]: value for name in used if (value := graph.constant(name)) is not None}
    constants[axis] = np.zeros(1, np.int64)
    body = helper.make_graph(
        nodes,
        "one image",
        [helper.make_tensor_value_info(image, TensorProto.FLOAT, [None] * 3)],
        [helper.make_tensor_value_info(part, TensorProto.FLOAT, [None] * 3) for part in slices],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    return helper.make_node("Scan", [source], results, body=body, num_scan_inputs=1)
