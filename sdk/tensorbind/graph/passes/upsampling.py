"""Rewrites for the upsampling heads of segmentation and text detection models."""

import numpy as np
from onnx import NodeProto, helper

from tensorbind.dtypes import Array
from tensorbind.graph.editing import Graph, edited, is_operator
from tensorbind.graph.passes.convolution import Convolution

_ACTIVATIONS = ("Relu", "LeakyRelu", "Sigmoid", "HardSigmoid", "Tanh")
_WIDEST_MERGED_BLOCK = 2  # Working on a folded image multiplies the arithmetic by the block's area.


def unfold_transposed_convolutions(graph: Graph) -> None:
    """Run a ConvTranspose whose windows do not overlap as a 1x1 Conv and a DepthToSpace.

    Its activation, and a second such ConvTranspose of few channels, run before the pixels are spread out.
    """
    for first in Convolution.find(graph, "ConvTranspose"):
        block = _block(first)
        if block is None:
            continue
        old, new = [first.node], [_pointwise(graph, first.node.input[0], *_unfolded(first, 1))]
        _take_activation(graph, old, new)
        second = Convolution.of(graph, graph.only_reader(old[-1].output[0]), "ConvTranspose")
        if second and (inner := _block(second)) and _worth_merging(second, block):
            old.append(second.node)
            new.append(_pointwise(graph, new[-1].output[0], *_unfolded(second, block)))
            _take_activation(graph, old, new)
            block *= inner
        spread = helper.make_node("DepthToSpace", new[-1].output, old[-1].output, blocksize=block)
        graph.replace(old, [*new, spread], floats={first.node.input[0]: first.source_dims()})


def _block(convolution: Convolution) -> int | None:
    """The side of the square that each input pixel becomes, if those squares tile the output."""
    kernel, settings = list(convolution.shape[2:]), convolution.settings
    square = len(kernel) == 2 and kernel[0] == kernel[1] > 1
    plain = not any(settings.get("output_padding", ())) and "output_shape" not in settings
    dense = all(step == 1 for step in settings.get("dilations", ()))
    tiles = square and plain and dense and not convolution.is_padded and settings.get("strides") == kernel
    return kernel[0] if tiles else None


def _worth_merging(second: Convolution, block: int) -> bool:
    return block <= _WIDEST_MERGED_BLOCK and second.shape[1] <= 4


def _unfolded(convolution: Convolution, folded: int) -> tuple[Array, Array]:
    """The matrix and bias for an input whose channels hold `folded` by `folded` pixels.

    Channels are ordered (row, column, channel), as DepthToSpace reads them.
    """
    same = np.eye(folded)
    matrix = np.einsum("ra,cb,ioyx->rycxoabi", same, same, convolution.weights)
    matrix = matrix.reshape(-1, folded * folded * len(convolution.weights))
    return matrix, np.tile(convolution.bias, len(matrix) // len(convolution.bias))


def _pointwise(graph: Graph, source: str, matrix: Array, bias: Array) -> NodeProto:
    stored = [graph.store(values.astype(np.float32)) for values in (matrix[..., None, None], bias)]
    return helper.make_node("Conv", [source, *stored], [graph.new_name()], kernel_shape=[1, 1])


def _take_activation(graph: Graph, old: list[NodeProto], new: list[NodeProto]) -> None:
    reader = graph.only_reader(old[-1].output[0])
    if reader is not None and is_operator(reader, *_ACTIVATIONS):
        old.append(reader)
        new.append(edited(reader, new[-1].output, graph.new_name()))
