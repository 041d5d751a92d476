"""Finds scaled dot-product attention, in the forms that exporters write it."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from onnx import NodeProto

from tensorbind.graph.editing import Graph, is_operator
from tensorbind.graph.facts import Facts
from tensorbind.graph.operators import FLOAT_TYPES
from tensorbind.graph.walking import attributes_of

_BY_HEAD = [0, 1, 2, 3]


@dataclass
class Operand:
    """A query, key or value, which is `source` times `scale`, transposed to [batch, heads, length, width]."""

    source: str
    order: list[int]
    scale: float = 1.0
    nodes: list[NodeProto] = field(default_factory=list)
    """Those between `source` and the product."""


@dataclass
class Attention:
    """`softmax(query @ key.T * scale + sum(biases)) @ value`, which is `result`."""

    query: Operand
    key: Operand
    value: Operand
    scale: float
    biases: list[tuple[str, float]]
    """Each with the factor that it is multiplied by."""
    result: str
    zeroes_nan: bool
    """Whether a row of weights that is NaN, as when all its keys are masked, becomes zeros."""
    nodes: list[NodeProto]
    heads: int
    width: int


def find_attention(graph: Graph, *, mixed: bool = False) -> Iterator[Attention]:
    """The graph may be edited along the way. With `mixed`, its parts may be in different float types."""
    for softmax in graph.find("Softmax"):
        if found := _around(graph, softmax, mixed):
            yield found


def without_repeats(graph: Graph, operand: Operand) -> Operand:
    """For grouped heads, a key or value before each of its heads was repeated. Otherwise `operand` itself."""
    dims = graph.trusted_shapes.dims
    merged = graph.producer(operand.source, "Reshape")
    repeated = graph.producer(merged.input[0], "Expand") if merged else None
    grouped = graph.producer(repeated.input[0], "Unsqueeze", "Reshape") if repeated else None
    if not merged or not repeated or not grouped or operand.order != _BY_HEAD:
        return operand
    match [dims.get(name) for name in (grouped.input[0], grouped.output[0], merged.input[0], operand.source)]:
        case [[rows, int(groups), *rest], single, [_, _, int(count), _, _] as many, whole] if (
            single == [rows, groups, 1, *rest]
            and many == [rows, groups, count, *rest]
            and whole == [rows, groups * count, *rest]
        ):
            return Operand(
                grouped.input[0], _BY_HEAD, operand.scale, [*operand.nodes, merged, repeated, grouped]
            )
    return operand


def _around(graph: Graph, softmax: NodeProto, mixed: bool) -> Attention | None:
    nodes, weights, zeroes_nan = [softmax], softmax.output[0], False
    if not any(is_operator(each, "Cast", "Dropout", "MatMul", "Where") for each in graph.readers(weights)):
        return None
    facts = graph.trusted_shapes
    last = attributes_of(softmax).get("axis", -1 if graph.opset >= 13 else 1) in (-1, 3)
    if not last or len(facts.dims.get(weights, ())) != 4:
        return None
    while not (product := graph.only_reader(weights, "MatMul")):
        readers = {node.op_type: node for node in graph.readers(weights)}
        if (node := graph.only_reader(weights)) is not None and _changes_nothing(facts, node, mixed):
            nodes.append(node)
        elif (
            len(graph.readers(weights)) == 2
            and readers.keys() == {"IsNaN", "Where"}
            and not graph.is_kept(weights)
        ):
            test, node = readers["IsNaN"], readers["Where"]
            if graph.only_reader(test.output[0]) is not node or graph.scalar(node.input[1]) != 0:
                return None
            nodes, zeroes_nan = [*nodes, test, node], True
        else:
            return None
        weights = node.output[0]
    if product.input[0] != weights:
        return None

    scores, scale, biases = softmax.input[0], 1.0, list[tuple[str, float]]()
    while (
        (node := graph.producer(scores)) is not None
        and graph.only_reader(scores)
        and node.op_type != "MatMul"
    ):
        if scaled := _scaled(graph, node):
            scores, scale = scaled[0], scale * scaled[1]
        elif _changes_nothing(facts, node, mixed):
            scores = node.input[0]
        elif is_operator(node, "Add"):
            at = int(not _leads_to_product(graph, node.input[0]))
            scores, biases = node.input[at], [*biases, (node.input[1 - at], scale)]
        else:
            return None
        nodes.append(node)
    if node is None or not is_operator(node, "MatMul") or not graph.only_reader(scores):
        return None
    query, key = (
        _operand(graph, node.input[0], _BY_HEAD, mixed),
        _operand(graph, node.input[1], [0, 1, 3, 2], mixed),
    )
    value = _operand(graph, product.input[1], _BY_HEAD, mixed)
    if any(len(facts.dims.get(each.source, ())) != 4 for each in (query, key, value)):
        return None
    q, k, v = ([facts.dims[each.source][axis] for axis in each.order] for each in (query, key, value))
    heads, width, scale = q[1], q[3], scale * query.scale * key.scale
    if not isinstance(heads, int) or not isinstance(width, int) or value.scale != 1 or not scale > 0:
        return None
    if k != [q[0], heads, k[2], width] or v != k or facts.dims[weights][:2] != q[:2]:
        return None
    nodes += [node, product, *query.nodes, *key.nodes, *value.nodes]
    return Attention(query, key, value, scale, biases, product.output[0], zeroes_nan, nodes, heads, width)


def _leads_to_product(graph: Graph, name: str) -> bool:
    for _ in range(4):
        node = graph.producer(name, "Add", "Cast", "Div", "MatMul", "Mul")
        if node is None or node.op_type == "MatMul":
            return node is not None
        name = node.input[0]
    return False


def _changes_nothing(facts: Facts, node: NodeProto, mixed: bool) -> bool:
    if is_operator(node, "Dropout"):
        return len(node.input) < 3 and len(node.output) == 1
    if not is_operator(node, "Cast"):
        return False
    types = {facts.types.get(node.input[0]), attributes_of(node)["to"]}
    return len(types) == 1 or (mixed and types <= FLOAT_TYPES)


def _scaled(graph: Graph, node: NodeProto) -> tuple[str, float] | None:
    """The operand and the factor, if the node multiplies by one number."""
    facts = graph.trusted_shapes
    for at in (1, 0) if is_operator(node, "Mul") else (1,) if is_operator(node, "Div") else ():
        is_single = facts.count(node.input[at]) == 1 and len(facts.dims[node.input[at]]) <= 4
        if is_single and (factor := graph.scalar(node.input[at], facts)):
            return node.input[1 - at], factor if node.op_type == "Mul" else 1 / factor
    return None


def _operand(graph: Graph, name: str, order: list[int], mixed: bool) -> Operand:
    found, facts = Operand(name, order), graph.trusted_shapes
    while (node := graph.producer(found.source)) is not None:
        if scaled := _scaled(graph, node):
            found.source, found.scale = scaled[0], found.scale * scaled[1]
        elif _changes_nothing(facts, node, mixed):
            found.source = node.input[0]
        elif is_operator(node, "Transpose") and len(permutation := attributes_of(node).get("perm", ())) == 4:
            found.source, found.order = node.input[0], [permutation[axis] for axis in found.order]
        elif inner := _flat_transpose(graph, node):
            found.source, found.order = inner[-1].input[0], [[0, 1, 3, 2][axis] for axis in found.order]
            found.nodes += inner
        else:
            break
        found.nodes.append(node)
    return found


def _flat_transpose(graph: Graph, node: NodeProto) -> list[NodeProto]:
    """The two nodes before a Reshape, if the three swap the last two axes by way of rank 3."""
    swap = graph.producer(node.input[0], "Transpose") if is_operator(node, "Reshape") else None
    flat = graph.producer(swap.input[0], "Reshape") if swap else None
    if not swap or not flat or attributes_of(swap).get("perm") != [0, 2, 1]:
        return []
    match [graph.trusted_shapes.dims.get(name) for name in (flat.input[0], flat.output[0], node.output[0])]:
        case [[rows, heads, length, width], [_, *inner], after] if inner == [length, width]:
            return [swap, flat] if after == [rows, heads, width, length] else []
    return []
