"""Rewrites that move per-channel scales and shifts into the convolutions beside them.

Each such step is a whole pass over memory. It also makes onnxruntime leave its blocked channel layout
and enter it again, which costs two more.
"""

from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, helper

from tensorbind.dtypes import Array
from tensorbind.graph.editing import Graph, edited, is_operator
from tensorbind.graph.passes.convolution import Convolution, is_padded, rank_and_channels
from tensorbind.graph.walking import attributes_of

# A shift that is moved across a sum or a scale is rounded apart from the value that it nearly cancels. These
# bound the whole shift and each constant that is added: activations are about 1, and pixels up to 255.
_LARGEST_SHIFT, _LARGEST_OFFSET = 16, 256
# No weight then overflows or underflows.
_LARGEST_SCALE = 2.0**40
_STEPS = "Add", "BatchNormalization", "Div", "Mul", "Sub"


@dataclass(frozen=True)
class Affine:
    """`nodes` compute `source * scale + shift`, with one scale and one shift for each channel."""

    nodes: tuple[NodeProto, ...]
    source: str
    scale: Array
    shift: Array
    largest_offset: float = 0
    """The largest constant that a step adds, before any scale that follows."""

    @property
    def result(self) -> str:
        return str(self.nodes[-1].output[0])

    @property
    def is_mild(self) -> bool:
        """Whether its shift can be moved across a sum or a scale with no loss of accuracy."""
        return (
            self.is_in_range
            and np.abs(self.shift).max() <= _LARGEST_SHIFT
            and self.largest_offset <= _LARGEST_OFFSET
        )

    @property
    def is_in_range(self) -> bool:
        scale = np.abs(self.scale[self.scale != 0])
        return bool(((scale > 1 / _LARGEST_SCALE) & (scale < _LARGEST_SCALE)).all())

    def then(self, other: "Affine") -> "Affine":
        shift = self.shift * other.scale + other.shift
        offset = max(self.largest_offset, other.largest_offset)
        return Affine(self.nodes + other.nodes, self.source, self.scale * other.scale, shift, offset)

    def as_node(self, graph: Graph, source: str, result: str) -> NodeProto:
        zeros = np.zeros_like(self.scale)
        # The variance and epsilon add up to exactly one.
        operands = (self.scale, self.shift, zeros, zeros + 0.75)
        inputs = [source, *(graph.store(values.astype(np.float32)) for values in operands)]
        return helper.make_node("BatchNormalization", inputs, [result], epsilon=0.25)


def fold_output_scales(graph: Graph) -> None:
    """Fold the Mul, Div, Add, Sub and BatchNormalization nodes after a convolution into it."""
    for convolution in Convolution.find(graph, "Conv", "ConvTranspose"):
        node, rank = convolution.node, len(convolution.shape)
        chain = _chain_after(graph, node.output[0], rank, convolution.channels_out)
        # onnxruntime folds a lone BatchNormalization into a Conv by itself.
        if chain is None or [each.op_type for each in (node, *chain.nodes)] == ["Conv", "BatchNormalization"]:
            continue
        along, weights = [1] * rank, convolution.weights
        along[node.op_type == "ConvTranspose"] = -1
        weights, bias = weights * chain.scale.reshape(along), convolution.bias * chain.scale + chain.shift
        folded = convolution.rebuilt(node.input[0], weights, bias, chain.result)
        graph.replace([node, *chain.nodes], [folded], floats={node.input[0]: convolution.source_dims()})


def fold_input_scales(graph: Graph) -> None:
    """Fold the same nodes into the convolution that follows them, unless its padding would be shifted."""
    for convolution in Convolution.find(graph, "Conv"):
        node = convolution.node
        chain = _chain_before(graph, node.input[0])
        if chain is None or graph.only_reader(chain.result) is not node:
            continue
        if convolution.is_padded and chain.shift.any():
            continue
        weights = convolution.weights
        scale, shift = (_per_weight(convolution, values) for values in (chain.scale, chain.shift))
        bias = convolution.bias + (weights * shift).reshape(len(weights), -1).sum(axis=1)
        folded = convolution.rebuilt(chain.source, weights * scale, bias, node.output[0])
        graph.replace([*chain.nodes, node], [folded], floats={chain.source: convolution.source_dims()})


def pool_before_scaling(graph: Graph) -> None:
    """Move the same nodes behind an unpadded average, where there are fewer values."""
    for pooling in graph.find("AveragePool", "GlobalAveragePool"):
        chain = _chain_before(graph, pooling.input[0])
        if chain is None or graph.only_reader(chain.result) is not pooling:
            continue
        if is_padded(attributes_of(pooling)) or attributes_of(pooling).get("ceil_mode"):
            continue
        pooled = edited(pooling, [chain.source], graph.new_name())
        graph.replace(
            [*chain.nodes, pooling], [pooled, chain.as_node(graph, pooled.output[0], pooling.output[0])]
        )


def merge_scales(graph: Graph) -> None:
    """Make one BatchNormalization, which keeps the blocked layout, of the nodes that could not be folded."""
    for node in graph.find("Conv", "AveragePool", "GlobalAveragePool", "MaxPool"):
        chain = _chain_before(graph, node.input[0])
        if chain is not None and [step.op_type for step in chain.nodes] != ["BatchNormalization"]:
            graph.replace(chain.nodes, [chain.as_node(graph, chain.source, chain.result)])


def _per_weight(convolution: Convolution, values: Array) -> Array:
    """One value for each input channel, arranged to multiply the weights."""
    weights, groups = convolution.weights, convolution.groups
    rows = np.repeat(values.reshape(groups, -1), len(weights) // groups, axis=0)
    return rows.reshape(rows.shape + (1,) * (weights.ndim - 2))


def _chain_after(graph: Graph, name: str, rank: int, channels: int) -> Affine | None:
    chain = None
    while step := _step(graph, graph.only_reader(name), rank, channels):
        longer = chain.then(step) if chain else step
        if not longer.is_in_range or longer.largest_offset > _LARGEST_OFFSET:
            break
        chain, name = longer, step.result
    return chain


def _chain_before(graph: Graph, name: str) -> Affine | None:
    source = graph.producer(name, *_STEPS)
    if source is None or all(graph.constant(each) is None for each in source.input[:2]):
        return None
    rank, channels = rank_and_channels(graph, name) or (0, 0)
    if not channels:
        return None
    chain = None
    while (step := _step(graph, graph.producer(name), rank, channels)) and not _ends_gelu(graph, step):
        # A step that broadcasts its source to more channels or axes does more than scale it.
        if rank_and_channels(graph, step.source) != (rank, channels):
            break
        if not (longer := step.then(chain) if chain else step).is_mild:
            break
        chain, name = longer, step.source
        if graph.only_reader(name) is None:
            break
    return chain


def _ends_gelu(graph: Graph, step: Affine) -> bool:
    """Whether it is the half in `x * (1 + erf(...)) * 0.5`, without which onnxruntime fuses none of that."""
    product = graph.producer(step.source, "Mul")
    if product is None or not (step.scale == 0.5).all():
        return False
    sums = filter(None, (graph.producer(name, "Add") for name in product.input))
    return any(graph.producer(name, "Erf", "Tanh") for node in sums for name in node.input)


def _step(graph: Graph, node: NodeProto | None, rank: int, channels: int) -> Affine | None:
    if node is None:
        return None
    if is_operator(node, "BatchNormalization"):
        step = _normalization(graph, node, channels)
    elif is_operator(node, *_STEPS):
        step = _arithmetic(graph, node, rank, channels)
    else:
        return None
    return step if step and np.isfinite([step.scale, step.shift]).all() else None


def _normalization(graph: Graph, node: NodeProto, channels: int) -> Affine | None:
    operands = [graph.constant(name) for name in node.input[1:]]
    known = [values.astype(np.float64) for values in operands if values is not None]
    settings = attributes_of(node)
    if [values.shape for values in known] != [(channels,)] * 4:
        return None
    if len(node.output) > 1 or settings.get("training_mode"):
        return None
    gain, offset, mean, variance = known
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + settings.get("epsilon", 1e-5))
        return Affine((node,), node.input[0], scale, offset - mean * scale, np.abs(mean).max())


def _arithmetic(graph: Graph, node: NodeProto, rank: int, channels: int) -> Affine | None:
    left, right = map(graph.constant, node.input)
    constant, source = (left, node.input[1]) if right is None else (right, node.input[0])
    if constant is None or constant.ndim > rank or (node.op_type == "Div" and right is None):
        return None
    shape = (1,) * (rank - constant.ndim) + constant.shape
    if constant.size != shape[1] or shape[1] not in (1, channels):
        return None
    values = np.broadcast_to(constant.astype(np.float64).ravel(), channels)
    ones, zeros = np.ones(channels), np.zeros(channels)
    match node.op_type:
        case "Mul":
            return Affine((node,), source, values, zeros)
        case "Div":
            return Affine((node,), source, 1 / values, zeros) if values.all() else None
        case "Sub" if right is None:
            return Affine((node,), source, -ones, values, np.abs(values).max())
        case "Sub":
            return Affine((node,), source, ones, -values, np.abs(values).max())
    return Affine((node,), source, ones, values, np.abs(values).max())
