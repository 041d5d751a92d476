"""Arithmetic on shapes, done ahead of the run: the elements of small tensors of integers."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from tensorbind.graph.facts import INDEX_TYPES, MOST_ELEMENTS, Elements, Facts
from tensorbind.graph.flattening import CHOICE
from tensorbind.graph.operators import RESHAPING
from tensorbind.graph.sizes import Size, product, quotient
from tensorbind.graph.walking import attributes_of, operator_name

_BOOL = onnx.TensorProto.BOOL
_POLYNOMIAL: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
}
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    "Abs": abs,
    "And": operator.and_,
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Max": lambda *values: max(values),
    "Min": lambda *values: min(values),
    "Not": operator.not_,
    "Or": operator.or_,
}
_ARITHMETIC = {*_POLYNOMIAL, *_ON_NUMBERS, "Div", "Mod", "Where"}


def fold(facts: Facts, node: onnx.NodeProto) -> Elements | None:
    """The elements of the node's one result, whose type and shape are known by now."""
    op, output = operator_name(node), node.output[0]
    count = facts.count(output)
    if count is None or count > MOST_ELEMENTS or len(node.output) > 1 or not node.input:
        return None
    attributes, first = attributes_of(node), node.input[0]
    if op in ("Shape", "Size") and first in facts.dims:
        dims = facts.dims[first]
        return [product(dims)] if op == "Size" else dims[attributes.get("start") : attributes.get("end")]
    if op == CHOICE:
        taken = facts.uniform(first)
        return None if taken is None else facts.elements.get(node.input[1 if taken else 2])
    if op == "ConstantOfShape":
        return [filling(node)] * count
    if op == "Concat" and len(facts.dims[output]) == 1 and any(name in facts.elements for name in node.input):
        pieces = [facts.integers(name) for name in node.input]
        return None if None in pieces else [item for piece in pieces for item in piece or ()]
    operands = [facts.elements.get(name) for name in node.input]
    if None in operands[: 1 if op in RESHAPING or op == "Slice" else None]:
        return None
    found = _moved(facts, node, operands) if op not in _ARITHMETIC else _computed(facts, node, operands)
    return found if found is not None and len(found) == count and None not in found else None


def filling(node: onnx.NodeProto) -> Any:
    """The number that a ConstantOfShape repeats."""
    value = attributes_of(node).get("value")
    return 0.0 if value is None else onnx.numpy_helper.to_array(value).item()


def _moved(facts: Facts, node: onnx.NodeProto, operands: list[Any]) -> Elements | None:
    op, first, output = operator_name(node), operands[0], node.output[0]
    if op in RESHAPING or op == "Identity":
        return list(first)
    if op == "Cast":
        whole = facts.types.get(node.input[0]) in (*INDEX_TYPES, _BOOL)
        if facts.types[output] == _BOOL and whole:
            return [None if isinstance(item, Size) else bool(item) for item in first]
        fits = facts.types[output] == onnx.TensorProto.INT64 or all(map(_fits_32_bits, first))
        return [item + 0 for item in first] if whole and fits and facts.types[output] in INDEX_TYPES else None
    if op == "Range" and facts.types[output] in INDEX_TYPES:
        return [first[0] + step * operands[2][0] for step in range(facts.count(output) or 0)]
    if op == "Expand" and len(first) == 1:
        return list(first * (facts.count(output) or 0))
    if op == "ReduceProd" and facts.types[output] in INDEX_TYPES:
        return [product(first)]
    if any(isinstance(item, Size) for operand in operands[1:] for item in operand or ()):
        return None
    array = np.array(first, object).reshape(facts.dims[node.input[0]])  # type: ignore[arg-type]
    if op == "Transpose":
        return list(array.transpose(attributes_of(node).get("perm")).flat)
    if op == "Gather" and array.ndim == 1 and all(-len(first) <= at < len(first) for at in operands[1]):
        return [first[at] for at in operands[1]]
    if op == "Slice" and (cuts := facts.slices(node)) and all(step for _, _, step in cuts.values()):
        return list(array[tuple(slice(*cuts.get(axis, (None,))) for axis in range(array.ndim))].flat)
    return None


def _fits_32_bits(item: Any) -> bool:
    return isinstance(item, Size) or abs(item) < 2**31


def _computed(facts: Facts, node: onnx.NodeProto, operands: list[Any]) -> Elements | None:
    """Floats are left to onnxruntime, which rounds them in its own way."""
    if any(facts.types.get(name) not in (*INDEX_TYPES, _BOOL) for name in node.input):
        return None
    arrays = [
        np.array(values, object).reshape(facts.dims[name])  # type: ignore[arg-type]
        for name, values in zip(node.input, operands, strict=True)
    ]
    places = zip(*(array.flat for array in np.broadcast_arrays(*arrays)), strict=True)
    found = [_element(facts, node.op_type, values) for values in places]
    bits = 31 if facts.types[node.output[0]] == onnx.TensorProto.INT32 else 63
    return None if any(type(item) is int and not -(2**bits) <= item < 2**bits for item in found) else found


def _element(facts: Facts, op: str, values: tuple[Any, ...]) -> Any:
    if op in _POLYNOMIAL:
        return _POLYNOMIAL[op](*values)
    if op == "Where":
        return values[1 if values[0] else 2]
    are_numbers = not any(isinstance(value, Size) for value in values)
    if are_numbers and op in _ON_NUMBERS:
        return _ON_NUMBERS[op](*values)
    if op == "Equal":
        gap = values[0] - values[1]
        return gap == 0 or (False if facts.is_natural(gap - 1) or facts.is_natural(-gap - 1) else None)
    if op == "Div" and (exact := quotient(*values)) is not None:
        return exact
    if op not in ("Div", "Mod", "Min", "Max") or not all(map(facts.is_natural, values)):
        return None
    if are_numbers:
        return divmod(values[0], values[1])[op == "Mod"] if values[1] else None
    return values[0] if op in ("Min", "Max") and len(set(values)) == 1 else facts.derived(op, *values)
