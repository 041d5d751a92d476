"""The one shape analysis. It follows computed shapes, which ONNX's own inference gives up on."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, defs, helper, numpy_helper, shape_inference
from onnx.checker import ValidationError

from tensorbind.graph import operators as family
from tensorbind.graph.facts import MOST_ELEMENTS, Dims, Facts, Origin
from tensorbind.graph.flattening import CHOICE, flattened
from tensorbind.graph.folding import fold
from tensorbind.graph.sizes import Dim, Size, product, quotient
from tensorbind.graph.walking import attributes_of, names, operator_name, opset_of, subgraphs

# No axis is this long, so a Slice that ends here ends with the axis.
BEYOND = 2**31 - 1

# tf2onnx's way to say the same.
_FAR = 10**9

_ONE = (0, 1), (-1, BEYOND)
_Guess = Sequence[Dim | None] | None
_LIKE_FIRST = (
    family.SKIP_NORMS
    | names("SimplifiedLayerNormalization")
    | names("QLinearSoftmax RotaryEmbedding", family.MICROSOFT)
    | names("Binarizer Imputer Normalizer Scaler", family.ML)
)
# These keep all but the last axis of their first operand.
_LIKE_FIRST_BUT_LAST = names(
    "Attention GroupQueryAttention MatMulNBits MultiHeadAttention", family.MICROSOFT
) | names("ArrayFeatureExtractor", family.ML)
_SCORING = names(
    "LinearRegressor SVMRegressor TreeEnsemble TreeEnsembleRegressor FeatureVectorizer", family.ML
)
_CLASSIFYING = names("LinearClassifier SVMClassifier TreeEnsembleClassifier", family.ML)


def inferred_types(model: onnx.ModelProto, *, from_values: bool = False) -> dict[str, onnx.TypeProto]:
    """The types that ONNX infers for a whole model, with the names of axes. It believes what is declared."""
    graph = shape_inference.infer_shapes(model, data_prop=from_values).graph
    return {value.name: value.type for value in (*graph.input, *graph.value_info, *graph.output)}


class GraphShapes(Facts):
    """Of all that a model declares, only the inputs' shapes are believed, as onnxruntime checks no others.

    `named` gives axes of inputs a size, or a name for the symbol that they share. `trusting` assumes three
    things that onnxruntime does not check: inputs' axes of one name have one size, no free axis is empty
    or over a billion long, and a table of positions is as long as the slice that is taken from it.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        named: Mapping[tuple[str, int], int | str] | None = None,
        *,
        trusting: bool = False,
    ) -> None:
        super().__init__(opset_of(model))
        self._opsets = list(model.opset_import)
        self._versions = {"" if one.domain == "ai.onnx" else one.domain: one.version for one in self._opsets}
        self._is_trusting = trusting
        self._constants: dict[str, TensorProto] = {}
        self.nodes, stored = flattened(model)
        # Before IR 4 every constant had to be listed as an input, and none could be overridden.
        inputs = [value for value in model.graph.input if model.ir_version >= 4 or value.name not in stored]
        for value in inputs:
            self._add_input(value, named or {})
        for name in stored.keys() - {value.name for value in inputs}:
            self._add_constant(name, stored[name])
        for node in self.nodes:
            self.producers.update(dict.fromkeys(node.output, node))
            # A model that is wrong, if only in a branch that never runs, leaves its values unknown.
            with suppress(LookupError, TypeError, ValueError, ZeroDivisionError):
                self._visit(node)

    def broadcast(self, shapes: Iterable[Sequence[Dim]]) -> Dims:
        shapes = list(shapes)
        result: Dims = []
        for axis in range(-max(map(len, shapes)), 0):
            sizes = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
            fixed = [size for size in sizes if isinstance(size, int)]
            several = len(sizes) > 1 and not fixed
            result.append(
                self.derived("Broadcast", *sorted(sizes, key=repr)) if several else [*fixed, *sizes, 1][0]
            )
        return result

    def _add_input(self, value: onnx.ValueInfoProto, named: Mapping[tuple[str, int], int | str]) -> None:
        kind = value.type.optional_type.elem_type if value.type.HasField("optional_type") else value.type
        if not kind.HasField("tensor_type"):
            return
        self.types[value.name], declared = kind.tensor_type.elem_type, kind.tensor_type.shape.dim
        if not kind.tensor_type.HasField("shape"):
            return
        dims = self.dims[value.name] = []
        for axis, dim in enumerate(declared):
            given = named.get((value.name, axis))
            if given is None and dim.HasField("dim_value") and dim.dim_value >= 0:
                given = dim.dim_value
            # Some exporters give every free axis one name.
            is_telling = self._is_trusting and [each.dim_param for each in declared].count(dim.dim_param) == 1
            if given is not None:
                dims.append(given if isinstance(given, int) else self.derived("named", given))
            elif dim.dim_param and is_telling:
                dims.append(self.derived("declared", dim.dim_param))
            else:
                dims.append(self.symbol(Origin()))

    def _add_constant(self, name: str, tensor: TensorProto) -> None:
        self.types[name], self.dims[name] = tensor.data_type, list(tensor.dims)
        is_small = (self.count(name) or 0) <= MOST_ELEMENTS and not tensor.external_data
        if is_small and tensor.data_type != TensorProto.STRING:
            with suppress(TypeError, ValueError):
                self.elements[name] = numpy_helper.to_array(tensor).ravel().tolist()
                self._constants[name] = tensor

    def _visit(self, node: NodeProto) -> None:
        op = operator_name(node)
        if op == "Constant":
            ((kind, value),) = attributes_of(node).items()
            if kind.startswith(("value_int", "value_float")):
                value = numpy_helper.from_array(np.array(value, np.int64 if "int" in kind else np.float32))
            if isinstance(value, TensorProto):
                self._add_constant(node.output[0], value)
            return
        guesses = self._without_schema(node, op)
        if guesses is None:
            guesses = self._by_schema(node)
            with suppress(LookupError):  # An operand's shape or elements are not known.
                guesses[0] = self._sharper(node, op, guesses[0]) or guesses[0]
        for name, guess in zip(node.output, guesses, strict=False):
            if name and guess is not None:
                self.dims[name] = [self.symbol(Origin(value=name)) if dim is None else dim for dim in guess]
        if (elements := fold(self, node)) is not None:
            self.elements[node.output[0]] = elements

    def _without_schema(self, node: NodeProto, op: str) -> list[_Guess] | None:
        """Operators that are too common to pay for ONNX's inference, or that it does not know."""
        operands = [self.dims.get(name) for name in node.input if name]
        source = node.input[op in ("Where", CHOICE)] if node.input else ""
        first, kind = operands[0] if operands else None, self.types.get(source, 0)
        kinds: list[int] = [kind] * len(node.output)
        guesses: list[_Guess]
        if op in family.ELEMENTWISE or op in family.QUANTIZED_ELEMENTWISE:
            guesses = [None if None in operands else self.broadcast(operands)]  # type: ignore[arg-type]
            kinds = [TensorProto.BOOL if op in family.PREDICATES else attributes_of(node).get("to", kind)]
        elif op == CHOICE:
            guesses = [self._chosen(node)]
        elif op in _LIKE_FIRST:
            guesses = [first, None, None, first]
            kinds = [TensorProto.FLOAT] if op.endswith(("Normalizer", "Scaler")) else kinds
        elif op == "com.microsoft.GroupQueryAttention" and first and node.input[3] in self.dims:
            caches = ([*self.dims[name][:2], None, self.dims[name][3]] for name in node.input[3:5])
            guesses = [first if node.input[1] else [*first[:-1], None], *caches]
        elif op in _LIKE_FIRST_BUT_LAST and first and (len(first) == 3 or "Attention" not in op):
            guesses = [[*first[:-1], attributes_of(node).get("N")] if len(first) > 1 else None]
        elif op == "com.microsoft.EmbedLayerNormalization" and first:
            hidden = [*first, self.dims[node.input[2]][1]]
            guesses, kinds = [hidden, first[:1], hidden], [self.types[node.input[2]], TensorProto.INT32]
        elif (op in _SCORING or op in _CLASSIFYING) and len(first or ()) == 2:
            rows = self.dims[source][0]
            guesses = [[rows, None]] if op in _SCORING else [[rows], [rows, None]]
            self._by_schema(node)
            return guesses
        else:
            return None
        self.types.update((name, kind) for name, kind in zip(node.output, kinds, strict=False) if kind)
        return guesses

    def _chosen(self, node: NodeProto) -> _Guess:
        one, other = (self.dims.get(name) for name in node.input[1:])
        if (taken := self.uniform(node.input[0])) is not None:
            return one if taken else other
        if one is None or other is None or len(one) != len(other):
            return None
        return [a if a == b else None for a, b in zip(one, other, strict=True)]

    def _by_schema(self, node: NodeProto) -> list[_Guess]:
        guesses: list[_Guess] = [None] * len(node.output)
        domain, operands = "" if node.domain == "ai.onnx" else node.domain, set(filter(None, node.input))
        if domain not in self._versions or not operands <= self.types.keys() or any(subgraphs([node])):
            return guesses
        sizes = {repr(dim): dim for name in operands for dim in self.dims.get(name, ())}
        types = {
            name: helper.make_tensor_type_proto(
                self.types[name],
                [d if isinstance(d, int) else repr(d) for d in self.dims[name]]
                if name in self.dims
                else None,
            )
            for name in operands
        }
        data = {name: tensor for name in operands if (tensor := self._as_tensor(name)) is not None}
        with suppress(defs.SchemaError, shape_inference.InferenceError, ValidationError):
            schema = defs.get_schema(node.op_type, self._versions[domain], domain)
            found = shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=self._opsets)
            for index, name in enumerate(node.output):
                if name in found and (tensor_type := found[name].tensor_type).elem_type:
                    self.types[name] = tensor_type.elem_type
                    if tensor_type.HasField("shape"):
                        guesses[index] = [
                            dim.dim_value if dim.HasField("dim_value") else sizes.get(dim.dim_param)
                            for dim in tensor_type.shape.dim
                        ]
        return guesses

    def _as_tensor(self, name: str) -> TensorProto | None:
        elements = self.elements.get(name)
        if name in self._constants or elements is None or any(isinstance(item, Size) for item in elements):
            return self._constants.get(name)
        array = np.array(elements, helper.tensor_dtype_to_np_dtype(self.types[name]))
        return self._constants.setdefault(name, numpy_helper.from_array(array.reshape(self.dims[name])))  # type: ignore[arg-type]

    def _sharper(self, node: NodeProto, op: str, guess: _Guess) -> _Guess:
        """The first result's shape, where a size is computed."""
        attributes = attributes_of(node)
        if op == "ConstantOfShape":
            return self.integers(node.input[0])
        if op == "Range":
            (start,), (limit,), (step,) = (self.elements[name] for name in node.input)
            if guess and guess[0] is not None:
                return guess
            return [
                limit - start
                if step == 1 and self.is_natural(limit - start)
                else self.derived(op, start, limit, step)
            ]
        if op == "Reshape":
            return self._reshaped(node, keeps_zeros=bool(attributes.get("allowzero")))
        if op in ("Conv", "ConvTranspose") and node.input[0] not in self.dims:
            weights = self.dims[node.input[1]]
            channels = weights[0] if op == "Conv" else weights[1] * attributes.get("group", 1)
            return [None, channels, *[None] * len(weights[2:])]
        dims = self.dims[node.input[0]]
        if op == "Expand" and (target := self.integers(node.input[1])) is not None:
            return self.broadcast([dims, target])
        if op == "Tile" and (repeats := self.integers(node.input[1])) is not None:
            return [dim * count for dim, count in zip(dims, repeats, strict=True)]
        if op == "Flatten":
            axis = attributes.get("axis", 1)
            return [product(dims[:axis]), product(dims[axis:])]
        if op == "Concat":
            axis, operands = attributes["axis"] % len(dims), [self.dims[name] for name in node.input]
            return [
                sum(sizes) if index == axis else min(sizes, key=lambda size: isinstance(size, Size))
                for index, sizes in enumerate(zip(*operands, strict=True))
            ]
        if op == "Slice":
            if (cuts := self.slices(node)) is None:
                return [None] * len(dims)
            return [self._cut(dim, *cuts[axis]) if axis in cuts else dim for axis, dim in enumerate(dims)]
        if op == "Pad" and len(node.input) < 4 and (pads := self.setting(node, "pads", 1)) is not None:
            return [dim + pads[axis] + pads[axis + len(dims)] for axis, dim in enumerate(dims)]
        if op in ("Resize", "Upsample"):
            return self._resized(node, dims)
        if op in family.WINDOWS and guess:
            try:
                windows = zip(dims[2:], self.windows(node), guess[2:], strict=True)
            except LookupError:
                return [*guess[:2], *[None] * len(dims[2:])]
            return [
                *guess[:2],
                *(dim + w.before + w.after - w.span + 1 if w.stride == 1 else n for dim, w, n in windows),
            ]
        return None

    def _reshaped(self, node: NodeProto, *, keeps_zeros: bool) -> _Guess:
        target, dims = self.setting(node, "shape", 1), self.dims.get(node.input[0])
        if target is None:
            return None
        sizes: list[Any] = [
            (dims[axis] if dims else None) if size == 0 and not keeps_zeros else size
            for axis, size in enumerate(target)
        ]
        # An element that only a run can tell may be -1 or 0.
        sizes = [size if size in (None, -1) or self.is_natural(size) else None for size in sizes]
        if -1 in sizes:
            known = dims is not None and None not in sizes
            sizes[sizes.index(-1)] = quotient(product(dims or ()), -product(sizes)) if known else None
        return sizes

    def _cut(self, dim: Dim, start: Any, end: Any, step: Any) -> Dim:
        if all(type(number) is int for number in (dim, start, end, step)):
            return len(range(dim)[start:end:step])  # type: ignore[arg-type]
        far = _FAR if self._is_trusting else BEYOND
        if step == 1 and start == 0 and (end == dim or (type(end) is int and end >= far)):
            return dim
        if self._is_trusting and step == 1 and isinstance(dim, int) and start == 0 and isinstance(end, Size):
            return end
        if self._is_trusting and step == 1 and (start, min(end, BEYOND) if type(end) is int else end) in _ONE:
            return 1
        return self.derived("Slice", dim, start, end, step)

    def _resized(self, node: NodeProto, dims: Dims) -> _Guess:
        attributes = attributes_of(node)
        if "axes" in attributes or attributes.get("keep_aspect_ratio_policy", b"stretch") != b"stretch":
            return [None] * len(dims)
        if len(node.input) == 4 and (sizes := self.integers(node.input[3])):
            return sizes
        scales = attributes.get("scales") or self.elements.get(node.input[min(len(node.input), 3) - 1])
        if not scales or len(scales) != len(dims):
            return [None] * len(dims)
        return [
            dim * int(scale) if scale == int(scale) else None for dim, scale in zip(dims, scales, strict=True)
        ]
