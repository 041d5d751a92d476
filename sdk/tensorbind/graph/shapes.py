"""The shapes of a graph's values, and the values that are computed from shapes, found one node at a time."""

import enum
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import defs, helper, shape_inference
from onnx.checker import ValidationError

from tensorbind.graph.walking import attributes_of

_LARGEST_KEPT_CONSTANT = 64


class Mark(enum.Enum):
    BATCH = enum.auto()
    """The number of rows."""


Dims: TypeAlias = list[int | None]
Elements: TypeAlias = list[Any]
"""A small tensor, flat. Each element is a number, Mark.BATCH, or None for any other unknown."""


def inferred_types(model: onnx.ModelProto, *, from_values: bool = False) -> dict[str, onnx.TypeProto]:
    """The types that ONNX infers for a whole model, with the names of axes. It believes what is declared."""
    graph = shape_inference.infer_shapes(model, data_prop=from_values).graph
    return {value.name: value.type for value in (*graph.input, *graph.value_info, *graph.output)}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


class GraphShapes:
    """Only the inputs' declared shapes are believed, as onnxruntime checks no others."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._opsets = list(model.opset_import)
        self._versions = {_domain(opset.domain): opset.version for opset in self._opsets}
        self._types: dict[str, onnx.TypeProto] = {}
        self._constants: dict[str, onnx.TensorProto] = {}
        self.elements: dict[str, Elements] = {}
        for value in model.graph.input:
            self._types[value.name] = value.type
            if (dims := self.shape(value.name)) is not None:
                self._set_shape(value.name, value.name, dims)
        for tensor in model.graph.initializer:
            self._add_constant(tensor.name, tensor)

    def shape(self, name: str) -> Dims | None:
        kind = self._types.get(name)
        if kind is None or not kind.tensor_type.HasField("shape"):
            return None
        dims = kind.tensor_type.shape.dim
        return [dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None for dim in dims]

    def count(self, name: str) -> int | None:
        """The number of elements, if it is fixed."""
        dims = self.shape(name)
        return None if dims is None or None in dims else math.prod(size or 0 for size in dims)

    def element_type(self, name: str) -> int | None:
        return self._types[name].tensor_type.elem_type if name in self._types else None

    def given(self, node: onnx.NodeProto, attribute: str, position: int) -> Any:
        """The known numbers of a setting that some opsets make an attribute and others an input."""
        found = attributes_of(node).get(attribute)
        if found is None and position < len(node.input):
            found = self.elements.get(node.input[position])
        return found if found and all(isinstance(item, int | float) for item in found) else None

    def counts_rows(self, name: str) -> bool:
        return Mark.BATCH in self.elements.get(name, ())

    def visit(self, node: onnx.NodeProto, from_rows: bool) -> None:
        """Learn a node's outputs. Nodes come in the graph's order."""
        domain, output = _domain(node.domain), node.output[0]
        if not domain and node.op_type == "Constant":
            kind, value = node.attribute[0].name, helper.get_attribute_value(node.attribute[0])
            if kind in ("value_int", "value_ints"):
                kind, value = "value", onnx.numpy_helper.from_array(np.array(value, np.int64))
            if kind == "value":
                self._add_constant(output, value)
                return
        self._infer(node, domain)
        if domain:
            return
        self._sharpen(node)
        if (elements := self._fold(node, from_rows)) is not None and len(elements) <= _LARGEST_KEPT_CONSTANT:
            self.elements[output] = elements

    def _add_constant(self, name: str, tensor: onnx.TensorProto) -> None:
        self._types[name] = helper.make_tensor_type_proto(tensor.data_type, list(tensor.dims))
        if math.prod(tensor.dims) <= _LARGEST_KEPT_CONSTANT and not tensor.external_data:
            self._constants[name] = tensor
            self.elements[name] = onnx.numpy_helper.to_array(tensor).ravel().tolist()

    def _set_shape(self, name: str, typed_like: str, dims: Sequence[int | None]) -> None:
        if typed_like in self._types:
            element = self._types[typed_like].tensor_type.elem_type
            self._types[name] = helper.make_tensor_type_proto(element, dims)

    def _infer(self, node: onnx.NodeProto, domain: str) -> None:
        names = [name for name in node.input if name]
        if domain not in self._versions or not all(name in self._types for name in names):
            return
        types = {name: self._types[name] for name in names}
        data = {name: self._constants[name] for name in names if name in self._constants}
        try:
            schema = defs.get_schema(node.op_type, self._versions[domain], domain)
            self._types |= shape_inference.infer_node_outputs(
                schema, node, types, data, opset_imports=self._opsets
            )
        except (defs.SchemaError, shape_inference.InferenceError, ValidationError):
            return

    def _sharpen(self, node: onnx.NodeProto) -> None:
        """ONNX forgets every axis when one size is computed, so put back what is known."""
        source, output = node.input[0] if node.input else "", node.output[0]
        dims = self.shape(source)
        if node.op_type == "Reshape" and node.input[-1] not in self._constants:
            if target := self.elements.get(node.input[-1]):
                self._set_shape(output, source, [n if type(n) is int and n > 0 else None for n in target])
        elif node.op_type == "Slice" and dims and not any(self.shape(output) or ()):
            if axes := self.given(node, "axes", 3):
                cut = {axis % len(dims) for axis in axes}
                self._set_shape(output, source, [None if axis in cut else n for axis, n in enumerate(dims)])
        elif node.op_type == "Resize" and dims and self.shape(output) is None:
            self._set_shape(output, source, [None] * len(dims))

    def _fold(self, node: onnx.NodeProto, from_rows: bool) -> Elements | None:
        op, attributes = node.op_type, attributes_of(node)
        dims = self.shape(node.input[0]) if node.input else None
        if dims is None:
            return None
        if op == "Shape":
            sizes: Elements = [Mark.BATCH, *dims[1:]] if from_rows else dims
            return sizes[attributes.get("start") : attributes.get("end")]
        if from_rows or len(dims) > 1:
            return None
        if op == "Concat":
            pieces = [self._elements_or_unknown(name) for name in node.input]
            return None if None in pieces else [item for piece in pieces for item in piece or ()]
        elements = self.elements.get(node.input[0])
        if elements is None:
            return None
        keeps_integers = (
            op == "Cast" and attributes["to"] == onnx.TensorProto.INT64 and float not in map(type, elements)
        )
        if op in ("Identity", "Squeeze", "Unsqueeze") or keeps_integers:
            return elements
        if op == "Gather" and (indices := self.given(node, "", 1)):
            inside = all(-len(elements) <= index < len(elements) for index in indices)
            return [elements[index] for index in indices] if inside else None
        if (
            op == "Slice"
            and (starts := self.given(node, "starts", 1))
            and (ends := self.given(node, "ends", 2))
        ):
            by_one = not any(node.input[4:]) or self.given(node, "", 4) == [1]
            return elements[starts[0] : ends[0]] if by_one else None
        return None

    def _elements_or_unknown(self, name: str) -> Elements | None:
        match self.elements.get(name), self.shape(name):
            case None, [int(length)] if length <= _LARGEST_KEPT_CONSTANT:
                return [None] * length
            case elements, _:
                return elements
