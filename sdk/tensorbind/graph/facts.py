"""What is known of a graph's values before it runs: types, shapes, and the elements of small tensors."""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import onnx

from tensorbind.graph.sizes import Dim, Size, symbols_of
from tensorbind.graph.walking import attributes_of

MOST_ELEMENTS = 64
INDEX_TYPES = {onnx.TensorProto.INT32, onnx.TensorProto.INT64}

_FUNCTIONS: dict[str, Callable[..., int]] = {
    "Broadcast": max,
    "Div": operator.floordiv,
    "Max": max,
    "Min": min,
    "Mod": operator.mod,
    "Range": lambda *bounds: len(range(*bounds)),
    "Slice": lambda size, *bounds: len(range(size)[slice(*bounds)]),
}

Dims: TypeAlias = list[Dim]
Elements: TypeAlias = list[Any]
"""A small tensor, flat. Each element is a number or a Size."""


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a symbol comes from: it is a function of other symbols, or else belongs to a value."""

    parents: frozenset[int] = frozenset()
    recipe: tuple[Any, ...] = ()
    """The function's name, and its operands."""
    value: str | None = None
    is_element: bool = False
    """Whether it is an element of `value`, and so may be negative. Otherwise it is the size of an axis."""


class Window(NamedTuple):
    """How a convolution or a pooling moves along one axis."""

    span: int
    stride: int
    before: int
    after: int


class Facts:
    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.types: dict[str, int] = {}
        self.dims: dict[str, Dims] = {}
        """Only for tensors of known rank."""
        self.elements: dict[str, Elements] = {}
        self.producers: dict[str, onnx.NodeProto] = {}
        self.origins: list[Origin] = []
        self._derived: dict[Hashable, Size] = {}

    def symbol(self, origin: Origin) -> Size:
        self.origins.append(origin)
        return Size({(len(self.origins) - 1,): 1})

    def derived(self, function: str, *operands: Any) -> Size:
        """A size that no polynomial gives. The same function of the same operands is the same symbol."""
        key = function, *operands
        if key not in self._derived:
            self._derived[key] = self.symbol(Origin(frozenset().union(*map(symbols_of, operands)), key))
        return self._derived[key]

    def evaluate(self, size: Any, free: Callable[[int], int]) -> Any:
        """The number that a size is, given that of each symbol that is no function of others."""

        def value(symbol: int) -> int:
            function, *operands = self.origins[symbol].recipe or ("",)
            if function not in _FUNCTIONS:
                return free(symbol)
            return _FUNCTIONS[function](*(self.evaluate(operand, free) for operand in operands))

        if not isinstance(size, Size):
            return size
        return sum(count * math.prod(map(value, symbols)) for symbols, count in size.terms.items())

    def roots(self, size: Any) -> set[int]:
        """The symbols that a size is a function of, at any remove."""
        found, unseen = set(), list(symbols_of(size))
        while unseen:
            if (symbol := unseen.pop()) not in found:
                found.add(symbol)
                unseen += self.origins[symbol].parents
        return found

    def is_natural(self, value: Any) -> bool:
        """Whether an element is never negative."""
        if not isinstance(value, Size):
            return bool(value >= 0)
        return min(value.terms.values()) > 0 and not any(self.origins[s].is_element for s in value.symbols)

    def integers(self, name: str) -> Elements | None:
        """The elements of a few integers, with a symbol for each that only a run can tell."""
        if name not in self.elements and self.types.get(name) in INDEX_TYPES:
            count = self.count(name)
            if count is not None and count <= MOST_ELEMENTS and len(self.dims[name]) <= 1:
                self.elements[name] = [self.symbol(Origin(value=name, is_element=True)) for _ in range(count)]
        return self.elements.get(name)

    def count(self, name: str) -> int | None:
        """The number of elements, if it is fixed."""
        count = 1
        for dim in self.dims.get(name, [None]):
            if not isinstance(dim, int):
                return None
            count *= dim
        return count

    def uniform(self, name: str) -> Any:
        """The number that every element is, or None."""
        found = set(self.elements.get(name, ()))
        return None if len(found) != 1 or isinstance(only := found.pop(), Size) else only

    def setting(self, node: onnx.NodeProto, attribute: str, position: int, default: Any = None) -> Any:
        """A list that some opsets make an attribute and others an operand. None if only a run can tell."""
        if position < len(node.input) and node.input[position]:
            return self.integers(node.input[position])
        return attributes_of(node).get(attribute, default)

    def axes(
        self, node: onnx.NodeProto, position: int, rank: int, default: Sequence[int]
    ) -> list[int] | None:
        """The `axes` setting, counted from the front."""
        axes = self.setting(node, "axes", position, default)
        if axes is None or not all(type(axis) is int and -rank <= axis < rank for axis in axes):
            return None
        return [axis % rank for axis in axes]

    def slices(self, node: onnx.NodeProto) -> dict[int, tuple[Any, Any, Any]] | None:
        """The start, end and step for each axis that a Slice names."""
        starts, ends = self.setting(node, "starts", 1), self.setting(node, "ends", 2)
        if starts is None or ends is None or node.input[0] not in self.dims:
            return None
        axes = self.axes(node, 3, len(self.dims[node.input[0]]), range(len(starts)))
        steps = self.setting(node, "steps", 4, [1] * len(starts))
        if axes is None or steps is None or not len(axes) == len(starts) == len(ends) == len(steps):
            return None
        return dict(zip(axes, zip(starts, ends, steps, strict=True), strict=True))

    def windows(self, node: onnx.NodeProto) -> list[Window]:
        """One for each axis after the channels. Raises LookupError if they cannot be known."""
        attributes = attributes_of(node)
        kernel = (
            attributes.get("kernel_shape") or self.dims[node.input[3 if "QLinear" in node.op_type else 1]][2:]
        )
        if any(isinstance(size, Size) for size in kernel):
            raise LookupError(node.name)
        count, mode = len(kernel), attributes.get("auto_pad", b"NOTSET")
        dilations, strides = (attributes.get(name) or [1] * count for name in ("dilations", "strides"))
        spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
        pads = (mode == b"NOTSET" and attributes.get("pads")) or [0] * 2 * count
        if mode.startswith(b"SAME") and max(dilations) > 1:  # The kernels pad less than ONNX says.
            raise LookupError(node.name)
        if mode.startswith(b"SAME"):  # With a stride above 1 these are the most that it pads.
            less, more = [(span - 1) // 2 for span in spans], [span // 2 for span in spans]
            pads = less + more if mode == b"SAME_UPPER" else more + less
        return list(map(Window, spans, strides, pads[:count], pads[count:]))
