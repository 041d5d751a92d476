"""Writes an ONNX graph as ordinary expressions."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tensorbind.dtypes import Array
from tensorbind.graph.specs import offsets_name
from tensorbind.graph.walking import names

OPSET = 18
END = 2**63 - 1

_COMPARISONS = names("Equal Greater GreaterOrEqual Less LessOrEqual")
# A Python number among the operands of these takes the type of the others.
_OF_ONE_TYPE = _COMPARISONS | names("Add Clip Concat Div Max Min Mod Mul Pow Range Sub Where")
_RESULT_TYPES: dict[str, Any] = {
    **dict.fromkeys(_COMPARISONS | names("IsInf IsNaN"), bool),
    **dict.fromkeys(names("ArgMax ArgMin NonMaxSuppression NonZero SequenceLength Shape Size"), np.int64),
}

# Levels of offsets, or the name of the input whose LoD it is, if that has one.
LoD: TypeAlias = "tuple[Value, ...] | str | Appended"


@dataclass(frozen=True)
class Appended:
    """The sequences of several LoDs, one after another. It is computed only if something reads it."""

    parts: tuple[LoD, ...]


class CannotLowerError(Exception):
    """The first argument names the form, as in "with is_test=False". Any others are further sentences."""


def _operator(kind: str, *, reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    return lambda self, other: self.writer(kind, *((other, self) if reflected else (self, other)))


@dataclass(frozen=True, eq=False)
class Value:
    writer: "Writer"
    name: str
    dtype: np.dtype[Any]
    constant: Array | None = None
    is_array: bool = False
    declared: Sequence[int] | None = None
    """The shape in the program, of which only the rank can be relied on."""
    lod: LoD = ()
    is_sizes: bool = False
    """Whether it is known to be a vector of int64."""
    looked_up: "tuple[Value, Value] | None" = None
    """A stored table and a vector of ids, if each of its rows is the table's row for one id."""

    __add__, __radd__ = _operator("Add"), _operator("Add", reflected=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __and__, __or__, __mod__ = _operator("And"), _operator("Or"), _operator("Mod")
    equals = _operator("Equal")
    # Python would loop over __getitem__ for ever, and NumPy would apply an operator to each element.
    __iter__ = __array_ufunc__ = None

    def __invert__(self) -> "Value":
        return self.writer("Not", self)

    def __neg__(self) -> "Value":
        return self.writer("Neg", self)

    def __getitem__(self, rows: Any) -> "Value":
        """Rows by a slice or by their numbers."""
        if isinstance(rows, slice):
            return self.part(
                0, 0 if rows.start is None else rows.start, END if rows.stop is None else rows.stop
            )
        return self.writer("Gather", self, rows)

    @property
    def rank(self) -> int:
        assert self.declared is not None
        return len(self.declared)

    def part(self, axis: int, start: Any, end: Any) -> "Value":
        return self.writer("Slice", self, self.writer.sizes(start), self.writer.sizes(end), [axis])

    def cast(self, dtype: Any) -> "Value":
        if self.dtype == dtype:
            return self
        if self.constant is not None:
            return self.writer.constant(self.constant, dtype)
        return self.writer("Cast", self, to=element_type(dtype), dtype=dtype)

    def shape(self, start: int = 0, end: int | None = None) -> "Value":
        return replace(self.writer("Shape", self, start=start or None, end=end), is_sizes=True)

    def size(self, axis: int) -> "Value":
        """A vector of one number."""
        return self.shape(axis, axis + 1 or None)

    def reshape(self, *sizes: Any) -> "Value":
        """Here a size of 0 means 0."""
        return self.writer("Reshape", self, self.writer.sizes(*sizes), allowzero=1)

    def unsqueeze(self, *axes: int) -> "Value":
        return self.writer("Unsqueeze", self, list(axes)) if axes else self

    def squeeze(self, *axes: int) -> "Value":
        return self.writer("Squeeze", self, list(axes)) if axes else self

    def transpose(self, *order: int) -> "Value":
        return self if list(order) == sorted(order) else self.writer("Transpose", self, perm=order)

    def reduce(self, kind: str, *axes: int, keep: bool = False) -> "Value":
        """Over every axis, if none is named."""
        return self.writer(f"Reduce{kind}", self, *([list(axes)] if axes else []), keepdims=int(keep))

    def with_lod(self, lod: LoD) -> "Value":
        return replace(self, lod=lod)

    def describe(self, shape: Sequence[Any] | None = None) -> onnx.ValueInfoProto:
        make = helper.make_tensor_sequence_value_info if self.is_array else helper.make_tensor_value_info
        return make(self.name, element_type(self.dtype), shape)


def element_type(dtype: Any) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


class Writer:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, Array] = {}
        self.offsets: dict[str, tuple[Value, ...]] = {}
        """The hidden inputs, by the input whose LoD they hold."""
        self.lod_levels: dict[str, int] = {}
        self.label = ""
        """What new names start with, so that onnxruntime's errors point at Paddle's operator."""
        self._numbers = itertools.count()
        self._small: dict[Any, Value] = {}

    def __call__(self, kind: str, *operands: Any, dtype: Any = None, **attributes: Any) -> Value:
        """Add a node. An operand is a Value, a constant, or None if it is left out."""
        like = next((each for each in operands[kind == "Where" :] if isinstance(each, Value)), None)
        if like is not None and kind in _OF_ONE_TYPE:
            operands = tuple(None if each is None else self.value(each, like.dtype) for each in operands)
        if dtype is None:
            dtype = _RESULT_TYPES.get(kind) or self.value(operands[kind == "Where"]).dtype
        return self.several(kind, operands, [dtype], **attributes)[0]

    def several(
        self, kind: str, operands: Sequence[Any], dtypes: Sequence[Any], **attributes: Any
    ) -> list[Value]:
        results = [self.new(dtype) for dtype in dtypes]
        self.add(kind, operands, results, **attributes)
        return results

    def add(self, kind: str, operands: Sequence[Any], results: Sequence[Value], **attributes: Any) -> None:
        inputs = ["" if each is None else self.value(each).name for each in operands]
        outputs = [each.name for each in results]
        self.nodes.append(helper.make_node(kind, inputs, outputs, outputs[0], **attributes))

    def new(self, dtype: Any, *, is_array: bool = False) -> Value:
        return Value(self, f"{self.label}%{next(self._numbers)}", np.dtype(dtype), is_array=is_array)

    def value(self, given: Any, dtype: Any = None) -> Value:
        """A Value as it is, and anything else as a constant."""
        return given if isinstance(given, Value) else self.constant(given, dtype)

    def constant(self, data: Any, dtype: Any = None) -> Value:
        """It keeps `data` without a copy, if that is an array of the type."""
        array = np.asarray(data)
        if dtype is None and not isinstance(data, np.ndarray | np.generic):
            dtype = np.int64 if not array.size else np.float32 if array.dtype.kind == "f" else None
        with np.errstate(all="ignore"):
            array = array.astype(dtype or array.dtype, copy=False)
        key = (array.dtype, array.shape, array.tobytes()) if array.size <= 8 else None
        if key is None or key not in self._small:
            self._small[key] = made = replace(self.new(array.dtype), constant=array, declared=array.shape)
            self.constants[made.name] = array
        return self._small[key]

    def sizes(self, *parts: Any) -> Value:
        """One int64 vector of numbers, lists, and Values of any shape."""
        flat = [each for part in parts for each in (part if isinstance(part, list | tuple) else [part])]
        known: list[Any] = [each.constant if isinstance(each, Value) else each for each in flat]
        if all(each is not None for each in known):
            return self.constant([size for each in known for size in np.ravel(each)], np.int64)
        pieces = [
            self.sizes(constant) if constant is not None else self._as_sizes(each)
            for each, constant in zip(flat, known, strict=True)
        ]
        return replace(self("Concat", *pieces, axis=0) if len(pieces) > 1 else pieces[0], is_sizes=True)

    def _as_sizes(self, value: Value) -> Value:
        return value if value.is_sizes else self("Reshape", value.cast(np.int64), [-1])

    def scalar(self, given: Any, dtype: Any = np.int64) -> Value:
        return given.reshape().cast(dtype) if isinstance(given, Value) else self.constant(given, dtype)

    def count(self, end: Any) -> Value:
        """0, 1 and so on, up to `end`."""
        return self("Range", 0, self.scalar(end), 1)

    def fill(self, value: Any, dtype: Any, *sizes: Any) -> Value:
        return self("Expand", self.scalar(value, dtype), self.sizes(*sizes))

    def top(self, values: Value, count: Any, axis: int = -1, *, largest: bool = True) -> list[Value]:
        """The best values in order, and their places. Of equal ones, the earlier comes first."""
        operands = [values, self.sizes(count)]
        return self.several("TopK", operands, [values.dtype, np.int64], axis=axis, largest=int(largest))

    def places(self, mask: Value) -> Value:
        """Where the flattened mask is true."""
        return self("NonZero", mask.reshape(-1)).squeeze(0)

    def has_lod(self, lod: LoD) -> bool:
        """Whether the program says so. For an input, Paddle would look at each run."""
        if isinstance(lod, Appended):
            return all(map(self.has_lod, lod.parts))
        return bool(self.lod_levels[lod] if isinstance(lod, str) else lod)

    def levels(self, lod: LoD) -> tuple[Value, ...]:
        """The levels of offsets. Those of an input become hidden inputs when they are first needed."""
        if not lod:
            raise CannotLowerError("on a value that has no LoD")
        if isinstance(lod, Appended):
            parts = map(self.levels, lod.parts)
            return tuple(reduce(self._append, level) for level in zip(*parts, strict=True))
        if not isinstance(lod, str):
            return lod
        levels = range(self.depth(lod))
        hidden = tuple(Value(self, offsets_name(lod, level), np.dtype(np.int64)) for level in levels)
        return self.offsets.setdefault(lod, hidden)

    def depth(self, lod: LoD) -> int:
        """How many levels it has, if it is set."""
        if isinstance(lod, Appended):
            return self.depth(lod.parts[0])
        return max(self.lod_levels[lod], 1) if isinstance(lod, str) else len(lod)

    def is_known(self, lod: LoD) -> bool:
        """Whether an output can carry it. A model that reads no LoD takes no offsets."""
        if isinstance(lod, Appended):
            return all(map(self.is_known, lod.parts))
        if isinstance(lod, str):
            return lod in self.offsets or (bool(self.offsets) and self.has_lod(lod))
        return bool(lod)

    def _append(self, first: Value, second: Value) -> Value:
        return self("Concat", first, second[1:] + first[-1:], axis=0)

    def branch(self, condition: Value, *sides: Callable[[], Sequence[Value]]) -> list[Value]:
        """The results of the first function if the condition holds, and else those of the second."""
        (first, results), (second, _) = (self._subgraph(side, []) for side in sides)
        made = self.several(
            "If", [condition], [v.dtype for v in results], then_branch=first, else_branch=second
        )
        return [replace(new, is_array=old.is_array) for new, old in zip(made, results, strict=True)]

    def loop(
        self, condition: Value, state: Sequence[Value], step: Callable[..., Sequence[Value]]
    ) -> list[Value]:
        """The last state. `step` takes the state, and gives the condition and the state for the next turn."""
        inner = [self.new(each.dtype, is_array=each.is_array) for each in state]
        inputs = [
            self.new(np.int64).describe([]),
            self.new(bool).describe([]),
            *(v.describe() for v in inner),
        ]

        def body() -> list[Value]:
            again, *after = step(*inner)
            return [again.reshape(), *after]

        operands = [None, condition.reshape(), *state]
        made = self.several("Loop", operands, [v.dtype for v in state], body=self._subgraph(body, inputs)[0])
        return [replace(new, is_array=old.is_array) for new, old in zip(made, state, strict=True)]

    def stacked(self, count: Value, step: Callable[[Value], Value]) -> Value:
        """The results of `step` for 0, 1 and so on, along a new first axis."""
        turn, again = self.new(np.int64), self.new(bool)
        body, (_, result) = self._subgraph(
            lambda: [again, step(turn)], [turn.describe([]), again.describe([])]
        )
        return self("Loop", self.scalar(count), True, dtype=result.dtype, body=body)

    def _subgraph(self, write: Callable[[], Sequence[Value]], inputs: list[Any]) -> tuple[Any, list[Value]]:
        outer, self.nodes = self.nodes, []
        results = [replace(self("Identity", each), is_array=each.is_array) for each in write()]
        graph = helper.make_graph(self.nodes, self.new(bool).name, inputs, [v.describe() for v in results])
        self.nodes = outer
        return graph, results

    def initializers(self, used: set[str]) -> list[onnx.TensorProto]:
        return [
            numpy_helper.from_array(array, name) for name, array in self.constants.items() if name in used
        ]
