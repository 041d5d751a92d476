"""A pass that moves a slice or a gather up, through the operators that work token by token.

A classifier that reads the first token then runs its last layer for that token alone.
"""

import heapq
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import NodeProto

from tensorbind.graph import operators as family
from tensorbind.graph.analysis.axes import passing_axes
from tensorbind.graph.editing import Graph, edited, is_operator
from tensorbind.graph.shapes import BEYOND
from tensorbind.graph.sizes import symbols_of
from tensorbind.graph.walking import attributes_of, names, operator_name

_COSTLY = names("Conv Gemm MatMul") | names("MatMulNBits", family.MICROSOFT)
# None of these can fail on a value, so skipping a token hides no error.
_PASSED = (
    (family.ELEMENTWISE - {"Mod"}) | family.LAYER_NORMS | family.REDUCTIONS | _COSTLY
    | names("BatchNormalization Concat LogSoftmax Reshape Slice Softmax Transpose")
)  # fmt: skip
_MOST_KEPT = 64
Axes = tuple[int, ...]


@dataclass(frozen=True)
class Cut:
    """What a node picks from its first operand."""

    operator: str
    axes: Axes
    """One axis, or for a GatherND of (row, token) pairs the first two."""
    operands: tuple[Any, ...]

    @property
    def suits_broadcasting(self) -> bool:
        """Whether it also picks the right element of an axis of 1 that is broadcast."""
        return self.operands in (((0,),), ((-1,),), (0, 1, 1), (-1, BEYOND, 1))


def compute_only_what_is_read(graph: Graph) -> None:
    if graph.opset < 11:
        return
    order = {id(node): place for place, node in enumerate(graph.nodes())}
    for node in graph.find("Gather", "GatherND", "Slice"):
        source = node.input[0]
        readers = [reader for reader in graph.readers(source) if not is_operator(reader, "Shape")]
        if not graph.producer(source, *_PASSED) or graph.is_kept(source) or readers[0] is not node:
            continue
        settings = {repr([_setting(graph, name) for name in reader.input[1:]]) for reader in readers}
        cut = _cut(graph, node) if len(settings) == 1 else None
        if cut and all(_cut(graph, reader) == cut for reader in readers):
            _Narrowing(graph, cut, readers, order).apply()


def _setting(graph: Graph, name: str) -> Any:
    stored = graph.stored(name)
    return name if stored is None or len(stored.dims) > 1 else graph.constant(name)


def _cut(graph: Graph, node: NodeProto) -> Cut | None:
    if not is_operator(node, "Gather", "GatherND", "Slice"):
        return None
    facts = graph.trusted_shapes
    if (dims := facts.dims.get(node.input[0])) is None:
        return None
    if node.op_type == "GatherND":
        is_pairs = (
            facts.dims.get(node.input[1], [])[1:] == [2]
            and len(dims) > 2
            and not attributes_of(node).get("batch_dims")
        )
        return Cut("GatherND", (0, 1), (node.input[1],)) if is_pairs else None
    if node.op_type == "Gather":
        axis, indices = attributes_of(node).get("axis", 0) % len(dims), facts.elements.get(node.input[1])
        if (
            not indices
            or len(facts.dims[node.input[1]]) > 1
            or any(type(each) is not int for each in indices)
        ):
            return None
        cut, count = Cut("Gather", (axis,), (tuple(indices),)), len(indices)
    else:
        bounds = facts.slices(node) or {}
        if any(type(each) is not int for three in bounds.values() for each in three):
            return None
        bounds = {axis: (start, min(end, BEYOND), step) for axis, (start, end, step) in bounds.items()}
        parts = [(axis, three) for axis, three in bounds.items() if three != (0, BEYOND, 1)]
        if len(parts) != 1 or parts[0][1][2] < 1:
            return None
        ((axis, three),) = parts
        size = dims[axis] if isinstance(dims[axis], int) else BEYOND
        cut, count = Cut("Slice", (axis,), three), len(range(size)[slice(*three)])  # type: ignore[arg-type]
    size = dims[axis]
    return cut if count <= (size // 2 if isinstance(size, int) else _MOST_KEPT) else None


class _Narrowing:
    """The nodes that can work on the picked places alone, found from the picking nodes upwards."""

    def __init__(self, graph: Graph, cut: Cut, pickers: list[NodeProto], order: dict[int, int]) -> None:
        self._graph, self._cut, self._pickers, self._facts = graph, cut, pickers, graph.trusted_shapes
        self._add = graph.builder()
        # For each node that is taken: the axes of its result that are cut, and those of each operand.
        self._taken: list[tuple[NodeProto, Axes, dict[str, Axes]]] = []
        source = pickers[0].input[0]
        wanted = {source: {id(picker): cut.axes for picker in pickers}}
        waiting = [(0, source)]
        while waiting:  # From the last to the first, so that all the readers of a value come before it.
            name = heapq.heappop(waiting)[1]
            node, axes = graph.producer(name, *_PASSED), set(wanted[name].values())
            others = (
                r for r in graph.readers(name) if id(r) not in wanted[name] and not is_operator(r, "Shape")
            )
            if node is None or len(node.output) > 1 or len(axes) > 1 or graph.is_kept(name) or any(others):
                continue
            if id(node) not in order or (operands := self._operands(node, *axes)) is None:
                continue
            self._taken.append((node, axes.pop(), operands))
            reader = (self._dense(node) or [node])[0]
            for operand, own in operands.items():
                if operand not in wanted:
                    heapq.heappush(waiting, (-order.get(id(graph.producer(operand)), -1), operand))
                wanted.setdefault(operand, {})[id(reader)] = own

    def apply(self) -> None:
        graph, add = self._graph, self._add
        if not any(operator_name(node) in _COSTLY or self._dense(node) for node, _, _ in self._taken):
            return
        old = list(self._pickers)
        narrow: dict[tuple[str, Axes], str] = {}
        # For each narrow value, one that is whole and has its sizes on the axes that were cut.
        whole: dict[str, tuple[str, Axes]] = {}
        for node, axes, operands in reversed(self._taken):
            name, dense = node.output[0], self._dense(node)
            for operand, own in operands.items():
                if (operand, own) not in narrow:
                    narrow[operand, own] = self._picked(operand, own)
            cut = {operand: narrow[operand, own] for operand, own in operands.items()}
            narrow[name, axes] = self._rebuilt(node, axes, cut)
            sizes = [self._facts.dims[name][axis] for axis in axes]
            operand = next(n for n, own in operands.items() if [self._facts.dims[n][a] for a in own] == sizes)
            whole[name] = whole.get(operand, (operand, operands[operand]))
            shape_readers = [reader for reader in graph.readers(name) if is_operator(reader, "Shape")]
            for reader in shape_readers:
                self._shape(reader, narrow[name, axes], axes, *whole[name])
            old += [node, *dense, *shape_readers]
        result = narrow[self._pickers[0].input[0], self._cut.axes]
        for picker in self._pickers:
            if len(self._facts.dims[picker.output[0]]) < len(self._facts.dims[picker.input[0]]):
                add("Squeeze", result, axes=[self._cut.axes[-1]], name=picker.output[0])
            else:
                add("Identity", result, name=picker.output[0])
        graph.replace(old, add.nodes, self._facts)

    def _operands(self, node: NodeProto, axes: Axes) -> dict[str, Axes] | None:
        """The axes to cut in each operand that has them, or None if the node needs more than the cut."""
        facts, result = self._facts, node.output[0]
        if result not in facts.dims or (
            len(axes) > 1 and any(symbols_of(size) for size in facts.dims[result][2:])
        ):
            return None
        if dense := self._dense(node):
            return {dense[0].input[0]: axes} if max(axes) < len(facts.dims[result]) - 1 else None
        if node.op_type == "Reshape":
            return {node.input[0]: axes} if self._reshape_target(node, axes) else None
        maps = passing_axes(facts, node)
        is_integer_division = node.op_type == "Div" and facts.types.get(result) not in family.FLOAT_TYPES
        if maps is None or is_integer_division:
            return None
        found: dict[str, Axes] = {}
        sizes = [facts.dims[result][axis] for axis in axes]
        for name, passing in zip(node.input, maps, strict=True):
            own = tuple(axis for target in axes for axis in passing if passing[axis] == target)
            if not name or all(facts.dims[name][axis] == 1 for axis in own):
                continue
            is_sure = len(node.input) == 1 or len(axes) > 1 or self._is_same_size(name, own, result, axes)
            is_alike = [facts.dims[name][axis] for axis in own] == sizes and is_sure
            if not (is_alike or self._cut.suits_broadcasting) or (len(axes) > 1 and own != (0, 1)):
                return None
            if any(other != passing for each, other in zip(node.input, maps, strict=True) if each == name):
                return None
            found[name] = own
        has_sizes = any([facts.dims[name][axis] for axis in own] == sizes for name, own in found.items())
        return found if has_sizes else None

    def _is_same_size(self, name: str, own: Axes, result: str, axes: Axes) -> bool:
        if self._cut.suits_broadcasting:
            return True
        dims = self._graph.shapes.dims
        return name in dims and result in dims and dims[name][own[0]] == dims[result][axes[0]]

    def _dense(self, node: NodeProto) -> list[NodeProto]:
        """The Reshape and the Gemm before a Reshape, if the three are a MatMul of tokens, as in GPT-2."""
        graph, dims = self._graph, self._facts.dims
        product = graph.producer(node.input[0], "Gemm") if node.op_type == "Reshape" else None
        rows = graph.producer(product.input[0], "Reshape") if product else None
        if not product or not rows or not all(graph.only_reader(each.output[0]) for each in (product, rows)):
            return []
        settings = {"alpha": 1, "beta": 1, "transA": 0, "transB": 0}
        before, after = dims.get(rows.input[0], []), dims.get(node.output[0], [])
        is_plain = settings | attributes_of(product) == settings and len(dims.get(product.input[-1], ())) == 1
        keeps_tokens = (
            before and before[:-1] == after[:-1] and before[-1:] == dims.get(rows.output[0], [])[1:]
        )
        return [rows, product] if is_plain and keeps_tokens else []

    def _reshape_target(self, node: NodeProto, axes: Axes) -> list[int] | None:
        """A constant target, if the node leaves the cut axes and those before them alone."""
        before, after = (self._facts.dims.get(name) for name in (node.input[0], node.output[0]))
        count = max(axes) + 1
        if before is None or after is None or before[:count] != after[:count]:
            return None
        rest = [size for size in after[count:] if isinstance(size, int) and size > 0]
        return [0] * count + rest if count + len(rest) == len(after) else None

    def _picked(self, name: str, axes: Axes) -> str:
        add, cut = self._add, self._cut
        if cut.operator == "GatherND":
            return add("GatherND", name, add("Unsqueeze", cut.operands[0], axes=[1]))
        if cut.operator == "Gather":
            return add("Gather", name, list(cut.operands[0]), axis=axes[0])
        start, end, step = cut.operands
        return add("Slice", name, [start], [2**63 - 1 if end == BEYOND else end], list(axes), [step])

    def _rebuilt(self, node: NodeProto, axes: Axes, cut: dict[str, str]) -> str:
        add, name = self._add, self._graph.new_name()
        if dense := self._dense(node):
            _, weights, bias = dense[1].input
            return add("Add", add("MatMul", cut[dense[0].input[0]], weights), bias)
        if node.op_type == "Reshape":
            return add("Reshape", cut[node.input[0]], self._reshape_target(node, axes))
        return add.add(edited(node, [cut.get(operand, operand) for operand in node.input], name))

    def _shape(self, reader: NodeProto, narrow: str, axes: Axes, whole: str, own: Axes) -> None:
        """Give a Shape node's result without the value that it read."""
        add, dims, settings = self._add, self._facts.dims[reader.input[0]], attributes_of(reader)
        # Which tokens are picked may itself follow from this shape, so fixed sizes are not read.
        is_fixed = all(isinstance(size, int) for axis, size in enumerate(dims) if axis not in axes)
        rest = [size if isinstance(size, int) else 0 for size in dims] if is_fixed else add("Shape", narrow)
        places = [len(dims) + own[axes.index(axis)] if axis in axes else axis for axis in range(len(dims))]
        wanted = np.array(places[settings.get("start") : settings.get("end")], np.int64)
        add("Gather", add("Concat", rest, add("Shape", whole), axis=0), wanted, name=reader.output[0])
