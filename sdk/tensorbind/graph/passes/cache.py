"""A pass that makes a decoder append to its cache, where the export copies the whole of it at each step.

It changes what the model takes: each cache is a buffer with room to spare, bound as both past and present,
and lengths take the place of the mask. So it is exact only for masks that we make, and only `state="auto"`
applies it.
"""

from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper

from tensorbind.dtypes import Array
from tensorbind.graph.analysis.attention import Attention, Operand, find_attention, without_repeats
from tensorbind.graph.analysis.causal import Step, biases_at, is_causal, steps_to_check
from tensorbind.graph.building import Builder
from tensorbind.graph.editing import Graph, is_operator
from tensorbind.graph.passes.attention import by_head, by_token
from tensorbind.graph.shapes import GraphShapes
from tensorbind.graph.state_plan import Piece, Role, StatePlan
from tensorbind.graph.verification import free_operands, mismatch
from tensorbind.graph.walking import attributes_of, ordered

ENDS, TOTAL = "tensorbind.ends", "tensorbind.total"
_BY_HEAD = [0, 1, 2, 3]
# The types for which each device has GroupQueryAttention.
_FUSED_TYPES = {
    "cpu": (TensorProto.FLOAT, TensorProto.FLOAT16),
    "cuda": (TensorProto.FLOAT16,),
}
_WIDEST_HEAD = 256


class UnsuitableError(Exception):
    """Why a model keeps its own cache."""


@dataclass
class _Cache:
    piece: Piece
    new: Operand
    nodes: list[NodeProto]


@dataclass
class _Layer:
    attention: Attention
    keys: _Cache
    values: _Cache


def append_cache_in_place(graph: Graph, plan: StatePlan, *, has_query_lengths: bool) -> StatePlan:
    """Rewrite `graph` and give its plan. After an exception the graph is not to be used. Blocks.

    `has_query_lengths` says whether onnxruntime's GroupQueryAttention takes `query_seqlens`.
    """
    if not plan.token_axes and not plan.fixed_tokens:
        raise UnsuitableError("no input tells how many tokens a step adds")
    if any(piece.kind == "held" for piece in plan.pieces):
        raise UnsuitableError("the decoder of an encoder has its cache inside a branch")
    if graph.opset < 13 or any(
        p.kind != "grows" or p.length_axis != 2 or len(p.shape) != 4 for p in plan.pieces
    ):
        raise UnsuitableError("it needs opset 13, and state that is all [batch, heads, length, width]")
    if any(piece.row_axis != 0 and (piece.row_axis or piece.shape[0] != 1) for piece in plan.pieces):
        raise UnsuitableError("its batch size is fixed above 1, or is not the cache's first axis")
    facts = graph.trusted_shapes = _named_shapes(graph.to_model(), plan)
    layers = [layer for each in find_attention(graph, mixed=True) if (layer := _layer(graph, plan, each))]
    covered = sorted(each.piece.input for layer in layers for each in (layer.keys, layer.values))
    if covered != sorted(piece.input for piece in plan.pieces):
        raise UnsuitableError("not every cache feeds one attention of a form that is known")

    is_fused = facts.types[plan.pieces[0].input] in _FUSED_TYPES.get(graph.target.device, ()) and all(
        one.attention.width % 8 == 0 and one.attention.width <= _WIDEST_HEAD for one in layers
    )
    # On a GPU that operand would rule out the fastest kernels.
    takes_chunks = not is_fused or (has_query_lengths and graph.target.device == "cpu")
    steps = steps_to_check(facts, plan, takes_chunks=takes_chunks)
    biases = [name for one in layers for name, _ in one.attention.biases]
    try:
        masks = biases_at(graph, plan, list(dict.fromkeys(biases)), steps)
    except LookupError:
        raise UnsuitableError("its attention has a bias that depends on more than the mask") from None
    for step, mask in zip(steps, masks, strict=True):
        if not all(is_causal([(mask[n], by) for n, by in one.attention.biases], step) for one in layers):
            raise UnsuitableError(
                "its attention is not plainly causal: it has a window or a bias, or no mask"
            )

    writer = _Writer(graph, plan, takes_chunks)
    changes = [(layer, (writer.fused if is_fused else writer.spelled_out)(layer)) for layer in layers]
    for layer, new in changes:
        _check(graph, layer, [*writer.shared.nodes, *new], steps[:-1], masks)
    graph.add_input(helper.make_tensor_value_info(ENDS, TensorProto.INT32, [None]))
    graph.add_input(helper.make_tensor_value_info(TOTAL, TensorProto.INT32, []))
    for index, (layer, new) in enumerate(changes):
        graph.swap(_old_nodes(layer), new if index else [*writer.shared.nodes, *new])
    _state_sizes(graph, plan, facts)
    _check_readers(
        graph, plan, facts, {id(node) for _, new in changes for node in (*new, *writer.shared.nodes)}
    )
    made: dict[str, Role] = {**plan.made, ENDS: "ends", TOTAL: "total"}
    unread = [name for name in made if not graph.readers(name)]
    # Where the batch size is fixed at 1, the buffer still has a row for each stream, and a run takes one.
    plan = replace(
        plan, pieces=[replace(piece, row_axis=0) for piece in plan.pieces], made=made, unread=unread
    )
    return replace(plan, in_place=True, takes_chunks=takes_chunks, reads_unused=not is_fused)


def _named_shapes(model: onnx.ModelProto, plan: StatePlan) -> GraphShapes:
    """Exporters' names of axes may be missing, or be the same for sizes that differ."""
    inputs = {value.name: value.type.tensor_type.shape.dim for value in model.graph.input}
    named: dict[tuple[str, int], int | str] = dict.fromkeys(plan.row_axes.items(), "rows")
    named |= dict.fromkeys(plan.token_axes.items(), "new")
    named |= {(n, len(inputs[n]) - 1): "total" if role == "mask" else "new" for n, role in plan.made.items()}
    for piece in plan.pieces:
        named |= {(piece.input, 0): "rows", (piece.input, 2): "past"}
    free = {
        (n, at): size for (n, at), size in named.items() if n in inputs and not inputs[n][at].dim_value > 0
    }
    return GraphShapes(model, free, trusting=True)


def _layer(graph: Graph, plan: StatePlan, attention: Attention) -> _Layer | None:
    keys, values = (
        _cache(graph, plan, without_repeats(graph, each)) for each in (attention.key, attention.value)
    )
    return (
        _Layer(attention, keys, values)
        if keys and values and keys.piece.shape == values.piece.shape
        else None
    )


def _cache(graph: Graph, plan: StatePlan, operand: Operand) -> _Cache | None:
    joined = graph.producer(operand.source, "Concat")
    if joined is None or operand.order != _BY_HEAD or len(joined.input) != 2:
        return None
    piece = next((piece for piece in plan.pieces if piece.input == joined.input[0]), None)
    if piece is None or attributes_of(joined)["axis"] not in (2, -2):
        return None
    last = graph.producer(piece.output or "")
    if last is None or (
        last is not joined and not (is_operator(last, "Identity") and last.input[0] == operand.source)
    ):
        return None
    new, nodes = Operand(joined.input[1], _BY_HEAD), [*operand.nodes, joined, last]
    swap = graph.producer(new.source, "Transpose")
    if swap and len(order := attributes_of(swap).get("perm", ())) == 4:
        new, nodes = Operand(swap.input[0], order), [*nodes, swap]
    return _Cache(piece, new, nodes)


def _old_nodes(layer: _Layer) -> list[NodeProto]:
    nodes = *layer.attention.nodes, *layer.keys.nodes, *layer.values.nodes
    return ordered(list({id(node): node for node in nodes}.values()))


class _Writer:
    """Writes each layer's new nodes. `shared` has those that all layers read."""

    def __init__(self, graph: Graph, plan: StatePlan, takes_chunks: bool) -> None:
        self._graph, self._takes_chunks = graph, takes_chunks
        self._any_cache = plan.pieces[0].input
        self._types = graph.trusted_shapes.types
        self._type = self._types[self._any_cache]
        self.shared = graph.builder()
        self._first: Operand | None = None
        self._once = cache(lambda write, *arguments: write(*arguments))

    def fused(self, layer: _Layer) -> list[NodeProto]:
        add, attention, groups = self._graph.builder(), layer.attention, _groups(layer)
        self._first = self._first or attention.query
        operands = [
            by_token(add, self._query(add, attention), attention.heads * attention.width),
            *(by_token(add, each.new, groups * attention.width) for each in (layer.keys, layer.values)),
            *(layer.keys.piece.input, layer.values.piece.input, ENDS, TOTAL),
            *([*[""] * 9, self._once(self._counts)] if self._takes_chunks else []),
        ]
        settings: dict[str, Any] = {
            "num_heads": attention.heads,
            "kv_num_heads": groups,
            "scale": float(attention.scale),
        }
        result = add("com.microsoft.GroupQueryAttention", *operands, **settings)
        add.nodes[-1].output.extend(each.piece.output or "" for each in (layer.keys, layer.values))
        by_head(add, self._cast(add, result, self._type, self._types[attention.result]), attention)
        return add.nodes

    def spelled_out(self, layer: _Layer) -> list[NodeProto]:
        """For a type or a width that the fused operator lacks. In place, a scatter copies nothing."""
        add, attention, groups = self._graph.builder(), layer.attention, _groups(layer)
        self._first = self._first or attention.query
        number = partial(np.array, dtype=helper.tensor_dtype_to_np_dtype(self._type))
        places = self._once(self._places, groups, attention.width)
        keys, values = (
            add(
                "ScatterElements",
                each.piece.input,
                places,
                _by_head(add, each.new),
                axis=2,
                name=each.piece.output,
            )
            for each in (layer.keys, layer.values)
        )
        # The heads of a group go side by side, so that no key is repeated or transposed.
        query = add("Mul", _by_head(add, self._query(add, attention)), number(attention.scale))
        query = add("Transpose", add("Reshape", query, [0, groups, -1, attention.width]), perm=[0, 1, 3, 2])
        scores = add("Transpose", add("MatMul", keys, query), perm=[0, 1, 3, 2])
        scores = add("Where", self._once(self._seen, attention.heads // groups), scores, number(-np.inf))
        result = add("MatMul", add("Softmax", scores, axis=-1), values)
        result = self._cast(add, result, self._type, self._types[attention.result])
        add("Reshape", result, [0, attention.heads, -1, attention.width], name=attention.result)
        return add.nodes

    def _query(self, add: Builder, attention: Attention) -> Operand:
        query = attention.query
        return replace(query, source=self._cast(add, query.source, self._types[query.source], self._type))

    def _cast(self, add: Builder, name: str, before: int, after: int) -> str:
        return name if before == after else add("Cast", name, to=after)

    def _count(self) -> str:
        assert self._first is not None
        return self.shared("Gather", self.shared("Shape", self._first.source), self._first.order[2])

    def _counts(self) -> str:
        add = self.shared
        return add("Expand", add("Cast", self._count(), to=TensorProto.INT32), add("Shape", ENDS))

    def _positions(self) -> str:
        """Of the new tokens, as [batch, 1, new, 1]."""
        add = self.shared
        back = add("Reshape", add("Range", add("Sub", 1, self._count()), 1, 1), [1, 1, -1, 1])
        return add("Add", add("Reshape", add("Cast", ENDS, to=TensorProto.INT64), [-1, 1, 1, 1]), back)

    def _places(self, groups: int, width: int) -> str:
        """The position of each element of the new keys."""
        return self.shared("Expand", self._once(self._positions), [1, groups, 1, width])

    def _seen(self, repeats: int) -> str:
        add = self.shared
        places = add("Range", 0, add("Gather", add("Shape", self._any_cache), 2), 1)
        ends = add("Add", self._once(self._positions), 1)
        return add("Less", places, add("Concat", *[ends] * repeats, axis=2) if repeats > 1 else ends)


def _groups(layer: _Layer) -> int:
    return int(layer.keys.piece.shape[1] or 0)


def _by_head(add: Builder, operand: Operand) -> str:
    return (
        operand.source if operand.order == _BY_HEAD else add("Transpose", operand.source, perm=operand.order)
    )


def _check(graph: Graph, layer: _Layer, new: list[NodeProto], steps: list[Step], masks: list[Any]) -> None:
    """Run one layer's old and new nodes on the same made-up steps."""
    old, caches = _old_nodes(layer), [layer.keys.piece, layer.values.piece]
    results = [layer.attention.result, *(piece.output or "" for piece in caches)]
    random, before, after = np.random.default_rng(0), [], []
    for step, mask in zip(steps, masks, strict=False):
        feeds: dict[str, Array] = {
            ENDS: np.full(step.rows, step.past + step.new - 1, np.int32),
            TOTAL: np.array(step.past + step.new, np.int32),
        }
        for name in sorted(free_operands(old) | free_operands(new)):
            if name in mask or name in step.facts.elements:
                feeds[name] = mask[name] if name in mask else step.value(name)
            elif (value := None if name in feeds else graph.constant(name, step.facts)) is not None:
                feeds[name] = value
            elif name not in feeds:
                feeds[name] = random.standard_normal(step.shape(name)).astype(step.dtype(name))
        before.append(feeds)
        room = ((0, 0), (0, 0), (0, step.new + 2), (0, 0))
        pasts = [name for name in feeds if name in step.facts.dims and graph.producer(name) is None]
        after.append(
            feeds
            | {
                n: np.pad(feeds[n], room)
                for n in pasts
                if len(feeds[n].shape) == 4 and graph.stored(n) is None
            }
        )
    for step, expected, found in zip(
        steps, graph.run(old, results, before), graph.run(new, results, after), strict=True
    ):
        cut = {name: found[name][:, :, : step.past + step.new] for name in results[1:]}
        # The cache's type sets the tolerance, even where the sums are made in a wider one.
        kind = step.dtype(caches[0].input)
        expected, found = ({n: v.astype(kind) for n, v in side.items()} for side in (expected, found | cut))
        if fault := mismatch(expected, found):
            raise UnsuitableError(f"the check fails: {fault}")


def _lengths(facts: GraphShapes) -> set[int]:
    return facts.roots(facts.derived("named", "past")) | facts.roots(facts.derived("named", "total"))


def _state_sizes(graph: Graph, plan: StatePlan, facts: GraphShapes) -> None:
    """An exporter may read the batch size or a head's width from a cache, even from a repeated copy."""
    rows, lengths = facts.derived("named", "rows"), _lengths(facts)
    for node in list(graph.find("Gather", "Shape", "Slice")):
        name, add = node.output[0], graph.builder()
        sizes, shape = (
            facts.elements.get(name),
            graph.producer(name, "Shape") or graph.producer(node.input[0], "Shape"),
        )
        if (
            not sizes
            or not shape
            or not any(facts.roots(n) & lengths for n in facts.dims.get(shape.input[0], ()))
        ):
            continue
        if all(type(size) is int for size in sizes):
            add("Identity", np.reshape(sizes, facts.dims[name]), name=name)
        elif sizes == [rows] and (batched := next(iter(plan.row_axes.items()), None)):
            add("Gather", add("Shape", batched[0]), np.full(facts.dims[name], batched[1]), name=name)
        if add.nodes:
            graph.swap([node], add.nodes)


def _check_readers(graph: Graph, plan: StatePlan, facts: GraphShapes, ours: set[int]) -> None:
    """Nothing else may need the mask, a cache or its length, since a buffer is longer than its rows."""
    lengths = _lengths(facts)
    caches = {*plan.fed_back(), *plan.fed_back().values()}
    for node in graph.nodes():
        is_size = node.output[0] in facts.elements and not graph.is_kept(node.output[0])
        for name in () if id(node) in ours else (*node.input, *(() if is_size else node.output)):
            is_counted = any(facts.roots(item) & lengths for item in facts.elements.get(name, ()))
            if name == plan.input_for("mask") or (not is_size and (name in caches or is_counted)):
                raise UnsuitableError(f"its {node.op_type} node needs the mask, or the cache's length")
    if any(graph.is_read_in_a_body(name) for name in (*caches, plan.input_for("mask") or "")):
        raise UnsuitableError("a branch or a loop reads the mask or the cache")
