"""A pass that runs one-dimensional convolutions as two-dimensional ones, of height 1.

onnxruntime's CPU provider has its fast kernels, which keep channels in blocks, only for two dimensions.
"""

import numpy as np
from onnx import NodeProto

from tensorbind.graph.building import Builder
from tensorbind.graph.editing import Graph, edited, is_operator
from tensorbind.graph.passes.convolution import Convolution

_BLOCK = 16
# With a kernel of 1, the plain kernel is one matrix product already.
_SHORTEST_KERNEL = 3
# With fewer terms in each sum, a lone convolution does not pay for the changes of layout around it.
_FEWEST_TERMS = 512
_BETWEEN = "Add", "Div", "LeakyRelu", "Mul", "Relu", "Sigmoid", "Sub", "Tanh"


def convolve_in_two_dimensions(graph: Graph) -> None:
    convolutions = {id(each.node): each for each in Convolution.find(graph, "Conv") if _gains(each)}
    if not convolutions:
        return
    # Convolutions and the nodes between them, grouped by the values that they pass on.
    groups: dict[str, list[NodeProto]] = {}
    for node in graph.nodes():
        before = list({id(groups[name]): groups[name] for name in node.input if name in groups}.values())
        if id(node) in convolutions or (
            before and is_operator(node, *_BETWEEN) and _has_rank_three(graph, node)
        ):
            group, *others = sorted(before, key=len, reverse=True) or [[]]
            for joined in [*(each for other in others for each in other), node]:
                group.append(joined)
                groups[joined.output[0]] = group
    places = {id(node): place for place, node in enumerate(graph.nodes())}
    for group in {id(group): group for group in groups.values()}.values():
        own = [convolutions[id(node)] for node in group if id(node) in convolutions]
        if len(own) > 1 or own[0].channels_in * own[0].shape[2] >= _FEWEST_TERMS:
            group.sort(key=lambda node: places[id(node)])
            graph.replace(group, _Planes(graph, group, convolutions).add.nodes)


def _gains(convolution: Convolution) -> bool:
    if len(convolution.shape) != 3 or convolution.groups != 1 or convolution.shape[2] < _SHORTEST_KERNEL:
        return False
    is_plain = convolution.settings.get("auto_pad", b"NOTSET") == b"NOTSET"
    return is_plain and not convolution.channels_in % _BLOCK and not convolution.channels_out % _BLOCK


def _has_rank_three(graph: Graph, node: NodeProto) -> bool:
    return all(len(graph.shapes.dims.get(name, [0])) in (0, 3) for name in node.input)


class _Planes:
    """A group's nodes on values of rank 4, with each of its results given at rank 3 too."""

    def __init__(self, graph: Graph, group: list[NodeProto], convolutions: dict[int, Convolution]) -> None:
        self._graph, self._planes = graph, dict[str, str]()
        self.add: Builder = graph.builder()
        inside = {id(node) for node in group}
        for node in group:
            name = node.output[0]
            if convolution := convolutions.get(id(node)):
                self._planes[name] = self._convolved(convolution)
            else:
                operands = [self._plane(each, as_block=node.op_type == "Add") for each in node.input]
                if node.op_type == "LeakyRelu":
                    operands = [self._through_blocks(operands[0], node.input[0])]
                self._planes[name] = self.add.add(edited(node, operands, graph.new_name()))
            if graph.is_kept(name) or any(id(reader) not in inside for reader in graph.readers(name)):
                self.add("Squeeze", self._planes[name], axes=[2], name=name)

    def _plane(self, name: str, *, as_block: bool = False) -> str:
        if name not in self._planes and self._graph.shapes.dims.get(name) != []:
            plane = self.add("Unsqueeze", name, axes=[2])
            self._planes[name] = self._through_blocks(plane, name) if as_block else plane
        return self._planes.get(name, name)

    def _through_blocks(self, plane: str, name: str) -> str:
        """The same value from a convolution, which onnxruntime keeps in blocks and joins an activation to."""
        channels = self._graph.shapes.dims[name][1]
        if not isinstance(channels, int) or channels % _BLOCK:
            return plane
        return self.add("Conv", plane, np.ones((channels, 1, 1, 1), np.float32), group=channels)

    def _convolved(self, convolution: Convolution) -> str:
        graph, node, (outputs, inputs, length) = self._graph, convolution.node, convolution.shape
        stored, settings = graph.stored(node.input[1]), convolution.settings
        weights = (
            self.add("Unsqueeze", node.input[1], axes=[2])
            if stored is None
            else graph.store_reshaped(stored, [outputs, inputs, 1, length])
        )
        before, after = settings.get("pads") or (0, 0)
        steps = {name: [1, *(settings.get(name) or [1])] for name in ("dilations", "strides")}
        operands = [self._plane(node.input[0]), weights, *node.input[2:]]
        flat = edited(
            node, operands, graph.new_name(), kernel_shape=[1, length], pads=[0, before, 0, after], **steps
        )
        return self.add.add(flat)
