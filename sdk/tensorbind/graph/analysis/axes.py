"""Which axes an operator leaves alone.

An operand's axis *passes* to an axis of a result if the result at index i of that axis is made from the
operand at index i alone, in the same way for every i. The rules follow onnxruntime's kernels, which may read
more than the operator's definition says: a term with weight 0 still spreads a NaN. An operator with no rule
passes nothing, so a mistake by omission costs speed and never a wrong result.
"""

from collections.abc import Callable, Iterable
from typing import TypeAlias

from onnx import NodeProto

from tensorbind.graph import operators as family
from tensorbind.graph.facts import Dims, Facts
from tensorbind.graph.operators import MICROSOFT, ML
from tensorbind.graph.walking import attributes_of, names, operator_name

AxisMap: TypeAlias = dict[int, int]
"""For each axis of an operand that passes, the axis of the result."""


def passing_axes(facts: Facts, node: NodeProto, result: int = 0) -> list[AxisMap] | None:
    """A map for each operand, to the node's result of that number. None if the operator has no rule."""
    rule = _RULES.get(operator_name(node))
    if rule is None or any(name not in facts.dims for name in (*node.input, node.output[result]) if name):
        return None
    try:
        maps = rule(_Node(facts, node, result))
    except LookupError:  # A setting is not known before the run.
        return None
    return [*maps, *({} for _ in node.input)][: len(node.input)]


class _Node:
    def __init__(self, facts: Facts, proto: NodeProto, result: int) -> None:
        self.facts, self.proto, self.result = facts, proto, result
        self.op, self.attributes = proto.op_type, attributes_of(proto)
        self.operands: list[Dims] = [facts.dims.get(name, []) for name in proto.input]
        self.ranks = [len(dims) for dims in self.operands]
        self.rank = len(facts.dims[proto.output[result]])

    def axis(self, default: int) -> int:
        return int(self.attributes.get("axis", default)) % max(self.ranks[0], 1)

    def all_but(self, axes: Iterable[int] | None) -> AxisMap:
        if axes is None:
            raise LookupError
        return {axis: axis for axis in set(range(self.ranks[0])).difference(axes)}

    def broadcast(self, but_last: int = 0) -> list[AxisMap]:
        return [{axis: axis + self.rank - rank for axis in range(rank - but_last)} for rank in self.ranks]


_Rule: TypeAlias = Callable[[_Node], list[AxisMap]]
_RULES: dict[str, _Rule] = {}


def _rule(operators: Iterable[str]) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(operators, rule))
        return rule

    return register


@_rule(family.ELEMENTWISE | family.QUANTIZED_ELEMENTWISE | names("Binarizer CategoryMapper LabelEncoder", ML))
def _elementwise(node: _Node) -> list[AxisMap]:
    return node.broadcast()


@_rule(names("CastLike Expand"))
def _first_operand(node: _Node) -> list[AxisMap]:
    return node.broadcast()[:1]


@_rule(names("Dropout"))
def _dropout(node: _Node) -> list[AxisMap]:
    is_off = not any(node.proto.input[2:]) or node.facts.uniform(node.proto.input[2]) is False
    return node.broadcast()[:1] if is_off else []


@_rule(names("BatchNormalization"))
def _batch_norm(node: _Node) -> list[AxisMap]:
    trains = node.attributes.get("training_mode") or len(node.proto.output) > 1
    return [] if trains else [node.all_but([1] if node.attributes.get("spatial", 1) else range(1, node.rank))]


@_rule(names("DequantizeLinear QuantizeLinear"))
def _quantize(node: _Node) -> list[AxisMap]:
    if node.attributes.get("block_size"):
        return [node.all_but([node.axis(1)])] * 3
    return [node.all_but([] if node.operands[1] in ([], [1]) else [node.axis(1)])]


@_rule(names("Hardmax LogSoftmax Softmax"))
def _softmax(node: _Node) -> list[AxisMap]:
    return [node.all_but([node.axis(-1)] if node.facts.opset >= 13 else range(node.axis(1), node.rank))]


@_rule(names("LpNormalization Split TopK"))
def _along_one_axis(node: _Node) -> list[AxisMap]:
    return [node.all_but([node.axis(0 if node.op == "Split" else -1)])]


@_rule(names("CumSum"))
def _cumulative(node: _Node) -> list[AxisMap]:
    axis = node.facts.uniform(node.proto.input[1])
    return [] if axis is None else [node.all_but([axis % node.rank])]


@_rule(family.LAYER_NORMS | family.SKIP_NORMS)
def _layer_norm(node: _Node) -> list[AxisMap]:
    return node.broadcast(but_last=node.rank - node.axis(-1))


@_rule(names("Det Trilu"))
def _matrices(node: _Node) -> list[AxisMap]:
    return [node.all_but(range(node.ranks[0] - 2, node.ranks[0]))]


@_rule(family.REDUCTIONS | names("ArgMax ArgMin"))
def _reduce(node: _Node) -> list[AxisMap]:
    axes = [node.axis(0)] if node.op.startswith("Arg") else node.facts.axes(node.proto, 1, node.ranks[0], [])
    if axes == [] and not node.attributes.get("noop_with_empty_axes"):
        return []
    kept = sorted(node.all_but(axes))
    return [dict(zip(kept, kept if node.attributes.get("keepdims", 1) else range(len(kept)), strict=True))]


@_rule(names("Transpose"))
def _transpose(node: _Node) -> list[AxisMap]:
    order = node.attributes.get("perm") or reversed(range(node.rank))
    return [{source: target for target, source in enumerate(order)}]


@_rule(names("Concat"))
def _concat(node: _Node) -> list[AxisMap]:
    return [node.all_but([node.axis(1)] if len(node.ranks) > 1 else [])] * len(node.ranks)


@_rule(names("Slice"))
def _slice(node: _Node) -> list[AxisMap]:
    cuts, sizes = node.facts.slices(node.proto), node.facts.dims[node.proto.output[0]]
    if cuts is None:
        return []
    return [
        node.all_but(a for a, cut in cuts.items() if cut[::2] != (0, 1) or sizes[a] != node.operands[0][a])
    ]


@_rule(names("Pad"))
def _pad(node: _Node) -> list[AxisMap]:
    pads, axes = (
        node.facts.setting(node.proto, "pads", 1),
        node.facts.axes(node.proto, 3, node.rank, range(node.rank)),
    )
    if pads is None or axes is None:
        return []
    return [node.all_but(axis for i, axis in enumerate(axes) if pads[i] != 0 or pads[i + len(axes)] != 0)]


@_rule(names("Tile"))
def _tile(node: _Node) -> list[AxisMap]:
    repeats = node.facts.integers(node.proto.input[1])
    return [] if repeats is None else [node.all_but(axis for axis, count in enumerate(repeats) if count != 1)]


@_rule(names("Resize Upsample"))
def _resize(node: _Node) -> list[AxisMap]:
    if node.attributes.get("coordinate_transformation_mode", b"").startswith(b"tf_"):
        return []
    sizes = zip(node.operands[0], node.facts.dims[node.proto.output[0]], strict=True)
    same = node.all_but(axis for axis, (before, after) in enumerate(sizes) if before != after)
    if node.attributes.get("mode", b"nearest") == b"nearest":
        return [same]
    # Below rank 4 the kernel interpolates along every axis, if only with weight 0.
    return [{0: 0}] if node.rank >= 4 and 0 in same else []


@_rule(names("Gather"))
def _gather(node: _Node) -> list[AxisMap]:
    at, added = node.axis(0), node.ranks[1]
    data = {axis: axis if axis < at else axis + added - 1 for axis in node.all_but([at])}
    return [data, {axis: at + axis for axis in range(added)}]


@_rule(names("GatherElements"))
def _gather_elements(node: _Node) -> list[AxisMap]:
    return [node.all_but([node.axis(0)]), node.all_but([])]


@_rule(names("ScatterElements"))
def _scatter_elements(node: _Node) -> list[AxisMap]:
    return [node.all_but([node.axis(0)])] * 3


@_rule(names("GatherND"))
def _gather_nd(node: _Node) -> list[AxisMap]:
    shared, depth, outer = node.attributes.get("batch_dims", 0), node.operands[1][-1], node.ranks[1] - 1
    if not isinstance(depth, int):
        return []
    rest = {axis: axis + node.rank - node.ranks[0] for axis in range(shared + depth, node.ranks[0])}
    return [{axis: axis for axis in range(shared)} | rest, {axis: axis for axis in range(outer)}]


@_rule(names("OneHot") | names("OneHotEncoder", ML))
def _one_hot(node: _Node) -> list[AxisMap]:
    added = node.attributes.get("axis", -1) % node.rank
    return [{axis: axis + (axis >= added) for axis in range(node.ranks[0])}]


@_rule(names("MatMul MatMulInteger QLinearMatMul"))
def _matmul(node: _Node) -> list[AxisMap]:
    second = 3 if node.op == "QLinearMatMul" else 1
    rows, columns = node.ranks[0] > 1, node.ranks[second] > 1
    stacked = node.rank - rows - columns
    maps: list[AxisMap] = [{} for _ in node.ranks]
    for index in 0, second:
        maps[index] = {axis: axis + stacked - node.ranks[index] + 2 for axis in range(node.ranks[index] - 2)}
    # A scale or a zero point may be given for each row or column.
    uniform = [all(dim == 1 for dim in dims) for dims in node.operands]
    if rows and all(uniform[1:3] if second == 3 else uniform[2:3]):
        maps[0][node.ranks[0] - 2] = stacked
    if columns and node.op == "MatMul":
        maps[second][node.ranks[second] - 1] = node.rank - 1
    return maps


@_rule(names("Gemm"))
def _gemm(node: _Node) -> list[AxisMap]:
    rows, columns = node.attributes.get("transA", 0), 1 - node.attributes.get("transB", 0)
    return [{rows: 0}, {columns: 1}, *node.broadcast()[2:]]


@_rule(names("Einsum"))
def _einsum(node: _Node) -> list[AxisMap]:
    terms, arrow, result = node.attributes["equation"].decode().replace(" ", "").partition("->")

    def letters(term: str, rank: int) -> list[object]:
        before, _, after = term.partition("...")
        return [*before, *range(len(before) + len(after) - rank, 0), *after]

    kept = letters(result, node.rank)
    operands = list(map(letters, terms.split(","), node.ranks)) if arrow else []
    return [
        {axis: kept.index(one) for axis, one in enumerate(term) if one in kept and term.count(one) == 1}
        for term in operands
    ]


@_rule(family.WINDOWS)
def _windows(node: _Node) -> list[AxisMap]:
    if node.result:  # MaxPool's indices count through the whole batch.
        return []
    pointwise = (2 + axis for axis, each in enumerate(node.facts.windows(node.proto)) if each == (1, 1, 0, 0))
    return [{axis: axis for axis in (0, *pointwise)}]


@_rule(
    names(
        """ConvTranspose DepthToSpace GlobalAveragePool GlobalLpPool GlobalMaxPool GroupNormalization
        InstanceNormalization LRN STFT SpaceToDepth"""
    )
)
def _per_sample(node: _Node) -> list[AxisMap]:
    return [{0: 0}]


@_rule(names("GridSample"))
def _grid_sample(node: _Node) -> list[AxisMap]:
    return [{0: 0}, {0: 0}]


@_rule(
    names(
        """ArrayFeatureExtractor Imputer LinearClassifier LinearRegressor Normalizer Scaler SVMClassifier
        SVMRegressor TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor""",
        ML,
    )
    | names("TfIdfVectorizer")
)
def _per_table_row(node: _Node) -> list[AxisMap]:
    return [{0: 0}] if node.ranks[0] == 2 else []  # These read a vector as one sample.


@_rule(names("FeatureVectorizer", ML))
def _feature_vectorizer(node: _Node) -> list[AxisMap]:
    return [{0: 0} if rank == 2 else {} for rank in node.ranks]


@_rule(names("MatMulNBits", MICROSOFT))
def _quantized_weights(node: _Node) -> list[AxisMap]:
    return node.broadcast(but_last=1)[:1]


@_rule(family.RECURRENT)
def _recurrent(node: _Node) -> list[AxisMap]:
    if node.attributes.get("layout"):
        return []
    rows = 1 if node.result else 2
    return [{1: rows}, {}, {}, {}, {0: rows}, {1: rows}, {1: rows}]


@_rule(names("ReverseSequence"))
def _reverse_sequence(node: _Node) -> list[AxisMap]:
    return [node.all_but([node.attributes.get("time_axis", 0)]), {0: node.attributes.get("batch_axis", 1)}]


@_rule(names("Attention"))
def _attention(node: _Node) -> list[AxisMap]:
    maps: list[AxisMap] = [{0: 0} for _ in node.ranks]
    if len(maps) > 3 and node.ranks[3] < 4:  # The mask is broadcast from the right.
        maps[3] = {}
    return maps


@_rule(names("RotaryEmbedding"))
def _rotary(node: _Node) -> list[AxisMap]:
    return [{0: 0}, {}, {}, {0: 0}] if any(node.proto.input[3:]) else [{0: 0}] * 3


# For the fused operators of onnxruntime's transformer optimiser: the operands that hold the batch first.
_BATCHED_OPERANDS = {
    "Attention": (0, 3, 5),
    "EmbedLayerNormalization": (0, 1, 7, 8),
    "MultiHeadAttention": (0, 1, 2, 4, 5),
}


@_rule(names(" ".join(_BATCHED_OPERANDS), MICROSOFT))
def _fused(node: _Node) -> list[AxisMap]:
    return [
        {0: 0} if index in _BATCHED_OPERANDS[node.op] and rank else {}
        for index, rank in enumerate(node.ranks)
    ]


@_rule(names("GroupQueryAttention", MICROSOFT))
def _group_query(node: _Node) -> list[AxisMap]:
    # Not with a bias, which may be broadcast, or with a cache that is quantised.
    return [] if any(node.proto.input[10:]) else [*[{0: 0}] * 6, {}, {}, {}, {0: 0}]
