"""Follows one axis of a model's inputs, the batch or a length, to its outputs.

A value is *sound* if it holds, at the places of one row or of one sequence's elements, what it would hold in
a run of that row or sequence alone. The tracer finds where the axis lies in each sound value, and for every
other value the node that spoilt it.
"""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from onnx import NodeProto

from tensorbind.graph import operators as family
from tensorbind.graph.analysis.axes import AxisMap, passing_axes
from tensorbind.graph.flattening import CHOICE
from tensorbind.graph.outline import RANDOM_OPERATORS
from tensorbind.graph.shapes import GraphShapes
from tensorbind.graph.sizes import Dim, product, quotient, symbols_of
from tensorbind.graph.walking import operator_name, subgraphs

# The operands that only give a result its shape, which is then checked.
_SIZING = {"ConstantOfShape": (0,), "Range": (0, 1, 2), "Slice": (1, 2), "Resize": (3,)}
_SIZING |= dict.fromkeys(("Expand", "Reshape", "Tile"), (1,))
# Through these an index stays an index.
_MOVING = family.RESHAPING | {"Cast", "Expand", "Identity", "Transpose"}


class Level(enum.IntEnum):
    """How far a value is sound. The two in the middle arise only with padding."""

    PROVED = enum.auto()
    IF_FINITE = enum.auto()
    """Arithmetic masks the padding, which works unless the values there are huge or not finite."""
    UNKNOWN = enum.auto()
    SPOILT = enum.auto()


@dataclass(frozen=True, slots=True)
class Along:
    """Where the traced axis lies: an axis of the value is `outer` blocks, each as long as it or longer."""

    axis: int
    outer: Dim = 1
    fill: Any = None
    """The number at padded places, if that is known."""


@dataclass(frozen=True, slots=True)
class Trace:
    level: Level = Level.PROVED
    along: tuple[Along, ...] = ()
    cause: str = ""
    """The operator that set the level."""
    step: Dim = 0
    """Above 0 if the value is the index along the axis times this, plus an offset if `is_offset`."""
    is_offset: bool = False


UNTOUCHED = Trace()


class AxisTracer:
    """For the batch, along which no operator may work. `size` is that of the axis."""

    most_axes = 1
    indices_are_sound = False
    """Whether a row's index is the same when it runs alone."""

    def __init__(self, shapes: GraphShapes, size: Dim, inputs: Mapping[str, Trace]) -> None:
        self.shapes, self.size = shapes, size
        self._traces = dict(inputs)
        self._varying = dict.fromkeys(symbols_of(size), True)
        for node in shapes.nodes:
            for result, name in enumerate(node.output):
                if name:
                    self._traces[name] = self._visit(node, result)

    def __getitem__(self, name: str) -> Trace:
        """The trace of a value whose elements are used as numbers."""
        trace = self._traces.get(name, UNTOUCHED)
        if any(map(self.varies, self.shapes.elements.get(name, ()))) and trace == UNTOUCHED:
            return Trace(Level.SPOILT, cause="Shape")
        if trace.step and not self.indices_are_sound:
            return self.use_of_index(trace)
        return trace

    def varies(self, size: Any) -> bool:
        """Whether a size may depend on the size of the axis, or on other rows."""
        return any(map(self._symbol_varies, symbols_of(size)))

    # What a tracer for padding does otherwise.

    def use_of_index(self, trace: Trace) -> Trace:
        return Trace(Level.SPOILT, cause="Range")

    def lost(self, node: NodeProto) -> Trace:
        """For a result in which the axis cannot be found again."""
        return Trace(Level.SPOILT, cause=node.op_type)

    def after_unknown(self, node: NodeProto, unknown: Trace) -> Trace:
        return unknown

    def across(self, node: NodeProto, result: int, worked: list[tuple[int, Along]]) -> Trace:
        """For a node that works along the axis in these operands: what the result gets from that."""
        return self.lost(node)

    def fill(self, node: NodeProto, fills: dict[int, Any]) -> Any:
        """What padded places hold in the result, given what they hold in the operands that have them."""
        return None

    # The walk.

    def _symbol_varies(self, symbol: int) -> bool:
        if symbol not in self._varying:
            origin = self.shapes.origins[symbol]
            if origin.value is None:
                varies = any(map(self._symbol_varies, origin.parents))
            elif origin.value not in self._traces:
                return False  # An input's, or one of the result that is being checked.
            else:
                trace = self._traces[origin.value]
                varies = trace != UNTOUCHED if origin.is_element else trace.level >= Level.UNKNOWN
            self._varying[symbol] = varies
        return self._varying[symbol]

    def _visit(self, node: NodeProto, result: int) -> Trace:
        op, name, shapes = operator_name(node), node.output[result], self.shapes
        inner = [each for body in subgraphs([node]) for each in body.node]
        if any(each.op_type in RANDOM_OPERATORS for each in (node, *inner)):
            return Trace(Level.SPOILT, cause=node.op_type)
        if name in shapes.elements and not self._has_own_elements(name):
            return UNTOUCHED  # Each element is judged where it is used.
        if op in ("Shape", "Size"):
            return UNTOUCHED if self._traces.get(node.input[0], UNTOUCHED) == UNTOUCHED else self.lost(node)
        if op == CHOICE:
            return self._choice(node)
        if index := self._index(node) or self._own_places(node) or self._own_writes(node):
            return self._checked(node, name, index)
        sizing = [
            at for at in _SIZING.get(op, ()) if at < len(node.input) and node.input[at] in shapes.elements
        ]
        operands = [UNTOUCHED if at in sizing else self[each] for at, each in enumerate(node.input)]
        if op == "CastLike":
            operands[1] = UNTOUCHED
        worst = max(operands, key=lambda trace: trace.level, default=UNTOUCHED)
        if worst.level >= Level.UNKNOWN:
            return worst if worst.level is Level.SPOILT else self.after_unknown(node, worst)
        sizes = [size for at in sizing for size in shapes.elements[node.input[at]] if self.varies(size)]
        if not sizes and not any(trace.along for trace in operands):
            return Trace(worst.level, cause=worst.cause)
        found = (
            self._reshaped(node, operands[0])
            if op in family.RESHAPING
            else self._mapped(node, result, operands)
        )
        if sizes and found.level < Level.UNKNOWN:
            is_plain = all(self._is_multiple(size) for size in sizes)
            found = self._grown(node, found) if is_plain else self.lost(node)
        found = self._checked(node, name, found)
        return found if found.level >= worst.level else replace(found, level=worst.level, cause=worst.cause)

    def _is_multiple(self, size: Dim) -> bool:
        """Whether it is the size of the axis, times something that does not vary."""
        return (rest := quotient(size, self.size)) is not None and not self.varies(rest)

    def _has_own_elements(self, name: str) -> bool:
        symbols = (symbol for element in self.shapes.elements[name] for symbol in symbols_of(element))
        return any(self.shapes.origins[symbol].value == name for symbol in symbols)

    def _choice(self, node: NodeProto) -> Trace:
        condition, one, other = (self[name] for name in node.input)
        if (taken := self.shapes.uniform(node.input[0])) is not None:
            return one if taken else other
        worst = max(condition, one, other, key=lambda trace: trace.level)
        places = [[replace(along, fill=None) for along in trace.along] for trace in (one, other)]
        if worst.level is Level.SPOILT:
            return worst
        if (
            condition.along
            or condition.level is Level.UNKNOWN
            or (worst.level < Level.UNKNOWN and places[0] != places[1])
        ):
            return Trace(Level.SPOILT, cause="If")
        if worst.level is Level.UNKNOWN:
            return worst
        return self._checked(node, node.output[0], Trace(worst.level, tuple(places[0]), worst.cause))

    def _mapped(self, node: NodeProto, result: int, operands: list[Trace]) -> Trace:
        if operator_name(node) in ("ConstantOfShape", "Range"):
            return UNTOUCHED
        maps = passing_axes(self.shapes, node, result)
        if maps is None:
            return Trace(Level.SPOILT, cause=node.op_type)
        passed: dict[int, dict[int, Along]] = {}
        worked = []
        for at, (trace, axes) in enumerate(zip(operands, maps, strict=True)):
            for along in trace.along:
                if along.axis in axes:
                    passed.setdefault(axes[along.axis], {})[at] = along
                else:
                    worked.append((at, along))
        found = self.across(node, result, worked) if worked else UNTOUCHED
        if found.level >= Level.UNKNOWN:
            return found
        places = list(found.along)
        for axis, sources in passed.items():
            outer = {along.outer for along in sources.values()}
            if len(outer) > 1 or not self._fits(node, result, axis, maps, sources):
                return Trace(Level.SPOILT, cause=node.op_type)
            places.append(
                Along(axis, outer.pop(), self.fill(node, {at: each.fill for at, each in sources.items()}))
            )
        return replace(found, along=tuple(places))

    def _fits(
        self, node: NodeProto, result: int, axis: int, maps: list[AxisMap], sources: Mapping[int, Along]
    ) -> bool:
        """Whether each operand has the traced axis there whole, or else is the same all along it."""
        size = self.shapes.dims[node.output[result]][axis]
        return all(
            self.shapes.dims[node.input[at]][own] == (size if at in sources else 1)
            for at, axes in enumerate(maps)
            for own, target in axes.items()
            if target == axis and node.input[at]
        )

    def _reshaped(self, node: NodeProto, trace: Trace) -> Trace:
        """The elements keep their order, so the axis lies behind as many blocks as it did."""
        before, after = (self.shapes.dims.get(name) for name in (node.input[0], node.output[0]))
        if (
            before is None
            or after is None
            or (node.op_type == "Squeeze" and not self.shapes.setting(node, "axes", 1))
        ):
            return self.lost(node)
        places = []
        for along in trace.along:
            blocks = product(before[: along.axis]) * along.outer
            for axis, dim in enumerate(after):
                outer = quotient(blocks, product(after[:axis]))
                if outer is not None and quotient(dim, outer * self.size) is not None:
                    places.append(Along(axis, outer, along.fill))
                    break
            else:
                return self.lost(node)
        return Trace(along=tuple(places))

    def _grown(self, node: NodeProto, trace: Trace) -> Trace:
        """With the axes that a node makes from the size of the traced one."""
        op, taken = node.op_type, {along.axis for along in trace.along}
        before, after = self.shapes.dims.get(node.input[0], []), self.shapes.dims.get(node.output[0], [])
        before = [1] * len(after) if op == "ConstantOfShape" else [1] * (len(after) - len(before)) + before
        places = list(trace.along)
        for axis, dim in enumerate(after):
            if axis in taken or not self.varies(dim):
                continue
            if op in ("ConstantOfShape", "Expand", "Tile") and before[axis] == 1:
                places.append(Along(axis, 1, self.fill(node, {})))
            elif op == "Slice" and self.indices_are_sound and dim == self.size:
                places.append(Along(axis))
        cuts = self.shapes.slices(node) if op == "Slice" else None
        if op == "Range" or any(self.varies(cut[0]) for cut in (cuts or {}).values()):
            return self.lost(node)
        return replace(trace, along=tuple(places))

    def _checked(self, node: NodeProto, name: str, trace: Trace) -> Trace:
        """`trace`, if it accounts for every size of the result that varies."""
        if trace.level >= Level.UNKNOWN:
            return trace
        places = {along.axis: along for along in trace.along}
        if name not in self.shapes.dims or len(places) < len(trace.along) or len(places) > self.most_axes:
            return self.lost(node)
        for axis, dim in enumerate(self.shapes.dims[name]):
            if not self._is_multiple(dim) if axis in places else self.varies(dim):
                return self.lost(node)
        return trace

    # Exporters look a mask up by the indices of its rows and columns.

    def _index(self, node: NodeProto) -> Trace | None:
        """The trace of a result that counts along the axis."""
        op, shapes = operator_name(node), self.shapes
        if op == "Range" and [shapes.elements.get(name) for name in node.input] == [[0], [self.size], [1]]:
            return Trace(along=(Along(0),), step=1)
        traces = [self._traces.get(name, UNTOUCHED) for name in node.input]
        at = next((at for at, trace in enumerate(traces) if trace.step), None)
        if at is None:
            return None
        index = traces[at]
        step, is_offset = index.step, index.is_offset
        if op in ("Add", "Mul") and self[other := node.input[1 - at]] == UNTOUCHED:
            factor = shapes.elements.get(other, [])
            if op == "Add" and self._is_natural(other):
                is_offset = is_offset or shapes.uniform(other) != 0
            elif op == "Mul" and len(factor) == 1 and shapes.is_natural(factor[0]) and not is_offset:
                step = step * factor[0]
            else:
                return None
        elif (
            op not in _MOVING
            or at
            or (op == "Cast" and shapes.types[node.output[0]] != shapes.types[node.input[0]])
        ):
            return None
        traces = [replace(index, step=0) if place == at else UNTOUCHED for place in range(len(traces))]
        found = self._reshaped(node, index) if op in family.RESHAPING else self._mapped(node, 0, traces)
        return (
            replace(found, step=step, is_offset=is_offset) if found.level is Level.PROVED and step else None
        )

    def _is_natural(self, name: str) -> bool:
        node = self.shapes.producers.get(name)
        if name in self.shapes.elements or node is None:
            return all(map(self.shapes.is_natural, self.shapes.elements.get(name, [-1])))
        if operator_name(node) == "Range":
            return self._is_natural(node.input[0]) and self._is_natural(node.input[2])
        return operator_name(node) in _MOVING - {"Cast"} and self._is_natural(node.input[0])

    def _own_places(self, node: NodeProto) -> Trace | None:
        """The trace of a gather along the axis in which each index reads its own place."""
        op, shapes = operator_name(node), self.shapes
        if op not in ("Gather", "GatherND") or len((data := self[node.input[0]]).along) != 1 or data.step:
            return None
        (along,), maps, indices = data.along, passing_axes(shapes, node), [node.input[1]]
        if maps is None or along.axis in maps[0] or along.outer != 1:
            return None
        if op == "GatherND":
            if not (parts := self._coordinates(node)):
                return None
            indices = [parts.pop(along.axis), *parts]
        index, others = self._traces.get(indices[0], UNTOUCHED), [self[name] for name in indices[1:]]
        # An offset that passes a row's end is out of range in the last row, which fails the run.
        block = quotient(shapes.dims[node.input[0]][along.axis], self.size)
        if not index.step or index.step != block or (index.is_offset and self.most_axes > 1):
            return None
        places = [(each.axis, each.outer) for each in index.along]
        if any(t.level is not Level.PROVED or [(a.axis, a.outer) for a in t.along] != places for t in others):
            return None
        (own,) = index.along
        return Trace(data.level, (Along(maps[1][own.axis], own.outer, along.fill),), data.cause)

    def _own_writes(self, node: NodeProto) -> Trace | None:
        """The trace of an assignment to a slice, in which each row writes to its own place."""
        if operator_name(node) != "ScatterND" or self.indices_are_sound:
            return None
        data, parts = self[node.input[0]], self._coordinates(node)
        if data.level is not Level.PROVED or len(data.along) != 1 or data.along[0].axis >= len(parts):
            return None
        (along,) = data.along
        index = self._traces.get(parts.pop(along.axis), UNTOUCHED)
        if index.step != 1 or index.is_offset or along.outer != 1:
            return None
        alike = all(self[name] == Trace(along=index.along) for name in (*parts, node.input[2]))
        return data if alike else None

    def _coordinates(self, node: NodeProto) -> list[str]:
        """The values that a Concat joins into a GatherND's or ScatterND's indices: one for each axis."""
        joined, dims = self.shapes.producers.get(node.input[1]), self.shapes.dims
        if joined is None or operator_name(joined) != "Concat" or any(a.i for a in node.attribute):
            return []
        *outer, depth = dims.get(node.input[1], [None])
        fits = len(joined.input) == depth and all(dims.get(part) == [*outer, 1] for part in joined.input)
        return list(joined.input) if fits else []
