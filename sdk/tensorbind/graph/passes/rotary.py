"""A pass that turns `x * cos + rotate_half(x) * sin` into onnxruntime's RotaryEmbedding."""

from collections.abc import Iterator
from typing import NamedTuple

from onnx import NodeProto, TensorProto

from tensorbind.graph.analysis.attention import Operand
from tensorbind.graph.building import Builder
from tensorbind.graph.editing import Graph, is_operator
from tensorbind.graph.passes.attention import by_token
from tensorbind.graph.walking import attributes_of

# On the way from the angles to a table, these treat both halves of the last axis alike.
_KEEPING_HALVES = "Cast", "Cos", "Mul", "Sin", "Unsqueeze"


class _Rotation(NamedTuple):
    source: str
    """[batch, heads, length, width]"""
    heads: int
    width: int
    tables: tuple[str, str]
    nodes: list[NodeProto]


def fuse_rotary(graph: Graph) -> None:
    if graph.opset < 13:
        return
    # All layers read the same tables, so the nodes that prepare them are written once.
    prepared: dict[tuple[str, str], tuple[list[str], list[NodeProto]]] = {}
    for total in graph.find("Add"):
        if (found := next(_rotations(graph, total), None)) is None:
            continue
        add, facts = graph.builder(), graph.trusted_shapes
        heads, width = found.heads, found.width
        tokens = by_token(add, Operand(found.source, [0, 1, 2, 3]), heads * width)
        before, key = len(add.nodes), found.tables
        operands, shared = prepared.get(key) or (_prepare(add, found.tables, width // 2), [])
        own = add.nodes[before:]
        rotated = add(
            "com.microsoft.RotaryEmbedding", tokens, *operands, num_heads=heads, rotary_embedding_dim=width
        )
        add(
            "Transpose",
            add("Reshape", rotated, [0, 0, heads, width]),
            perm=[0, 2, 1, 3],
            name=total.output[0],
        )
        if graph.replace([*found.nodes, *shared], add.nodes, facts):
            prepared.setdefault(key, (operands, own))


def _prepare(add: Builder, tables: tuple[str, str], half: int) -> list[str]:
    """The fused operator looks angles up by position, so each token gets a row of the tables to itself."""
    rows, length = (add("Gather", add("Shape", tables[0]), axis) for axis in (0, 2))
    starts = add("Unsqueeze", add("Mul", add("Range", 0, rows, 1), length), axes=[1])
    positions = add("Add", starts, add("Range", 0, length, 1))
    # It wants at least as many rows as a sequence has tokens, even for an empty batch.
    pads = add("Mul", length, [0, 0, 1, 0])
    halves = (add("Flatten", add("Slice", each, [0], [half], [3]), axis=3) for each in tables)
    return [positions, *(add("Pad", each, pads) for each in halves)]


def _rotations(graph: Graph, total: NodeProto) -> Iterator[_Rotation]:
    products = [graph.producer(name, "Mul") for name in total.input]
    for plain, turned in (products, products[::-1]):
        joined = graph.producer(turned.input[0], "Concat") if turned else None
        if not plain or not turned or not joined or len(joined.input) != 2:
            continue
        negated, low = graph.producer(joined.input[0], "Neg"), graph.producer(joined.input[1], "Slice")
        high = graph.producer(negated.input[0], "Slice") if negated else None
        if not negated or not low or not high or not low.input[0] == high.input[0] == plain.input[0]:
            continue
        facts, source, tables = graph.trusted_shapes, plain.input[0], (plain.input[1], turned.input[1])
        match facts.dims.get(source), facts.slices(low), facts.slices(high):
            case [rows, int(heads), length, int(width)], {3: (0, int(end), 1)}, {
                3: (int(start), int(last), 1)
            } if (
                2 * end == 2 * start == width <= last
                and attributes_of(joined)["axis"] in (-1, 3)
                and facts.types.get(source) == TensorProto.FLOAT
                and all(facts.dims.get(name) == [rows, 1, length, width] for name in tables)
                and all(facts.dims[each.output[0]][:3] == facts.dims[source][:3] for each in (low, high))
            ):
                cos, sin = (_from_equal_halves(graph, name) for name in tables)
                if cos and sin:
                    yield _Rotation(
                        source,
                        heads,
                        width,
                        tables,
                        [*cos, *sin, low, high, negated, joined, plain, turned, total],
                    )


def _from_equal_halves(graph: Graph, name: str) -> list[NodeProto]:
    """The nodes that make a table, if its last axis holds the same values twice."""
    nodes = []
    while (node := graph.producer(name, *_KEEPING_HALVES)) is not None:
        if is_operator(node, "Mul") and graph.scalar(node.input[1]) is None:
            return []
        nodes.append(node)
        name = node.input[0]
    joined, rank = graph.producer(name, "Concat"), len(graph.trusted_shapes.dims.get(name, ()))
    is_twice = joined and list(joined.input) == [joined.input[0]] * 2
    return [*nodes, joined] if joined and is_twice and attributes_of(joined)["axis"] in (-1, rank - 1) else []
