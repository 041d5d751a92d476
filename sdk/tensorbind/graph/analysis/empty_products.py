"""The quantised products that empty inputs leave with nothing to add up.

onnxruntime's integer kernels write no result when the inner size is 0, where its float kernels write zeros.
"""

from collections.abc import Mapping
from contextlib import suppress

import onnx
import onnx.inliner

from tensorbind.graph.reading import parse_model
from tensorbind.graph.walking import all_graphs, all_nodes, attributes_of

# Which input is the second operand.
_INTEGER = {"ConvInteger": 1, "DynamicQuantizeMatMul": 1, "MatMulInteger": 1, "MatMulIntegerToFloat": 1}
_INTEGER |= {"QGemm": 3, "QLinearConv": 3, "QLinearMatMul": 3}
# onnxruntime turns these into the above when their second operand is dequantised.
_FUSED = {"Conv": 1, "Gemm": 1, "MatMul": 1}
_KEEP_SIZE = {"Cast", "DequantizeLinear", "Identity", "QuantizeLinear", "Transpose"}


def has_free_products(skeleton: bytes) -> bool:
    """Whether any quantised product has an inner size that no weight fixes."""
    return bool(_free_products(parse_model(skeleton)))


def unwritten_products(skeleton: bytes, shapes: Mapping[str, tuple[int, ...]]) -> list[tuple[str, str]]:
    """The operator and the output of each product that inputs of these shapes may leave unwritten."""
    model = parse_model(skeleton)
    with suppress(Exception):  # What cannot be inlined or inferred is left unknown.
        model = onnx.inliner.inline_local_functions(model)
    known = _shapes(model, shapes)
    empty = _maybe_empty(model, known, {name for name, shape in shapes.items() if 0 in shape})
    found = []
    for node, first, second in _free_products(model):
        left, right = list(known.get(first, [None])), list(known.get(second, [None]))
        options = attributes_of(node)
        if "Conv" in node.op_type:
            inner = [_take(left, 1), _take(right, 1)]
        else:
            inner = [_take(left, 0 if options.get("transA") else -1)]
            inner.append(_take(right, -1 if options.get("transB") or len(right) == 1 else -2))
        has_no_result = 0 in left or 0 in right
        if not has_no_result and not any(inner) and (0 in inner or {first, second} <= empty):
            found.append((node.op_type, node.output[0]))
    return found


def _take(dims: list[int | None], axis: int) -> int | None:
    return dims.pop(axis) if -len(dims) <= axis < len(dims) else None


def _free_products(model: onnx.ModelProto) -> list[tuple[onnx.NodeProto, str, str]]:
    nodes = all_nodes(model)
    makers = {name: node for node in nodes for name in node.output}
    weights = {tensor.name for graph in all_graphs(model) for tensor in graph.initializer}
    for node in nodes:
        if node.op_type == "Constant" or (node.op_type in _KEEP_SIZE and node.input[0] in weights):
            weights.add(node.output[0])
    products = []
    for node in nodes:
        if position := _INTEGER.get(node.op_type) or _FUSED.get(node.op_type):
            first, second = node.input[0], node.input[position]
            maker = makers.get(second)
            if maker and maker.op_type in ("Identity", "Transpose"):
                maker = makers.get(maker.input[0])
            is_integer = node.op_type in _INTEGER or (maker and maker.op_type == "DequantizeLinear")
            if is_integer and first not in weights and second not in weights:
                products.append((node, first, second))
    return products


def _shapes(model: onnx.ModelProto, given: Mapping[str, tuple[int, ...]]) -> dict[str, list[int | None]]:
    """The shapes that follow from the inputs' alone."""
    for graph in all_graphs(model):
        graph.ClearField("value_info")
    model.graph.ClearField("output")
    for value in model.graph.input:
        if value.name in given:
            element = value.type.tensor_type.elem_type
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(element, given[value.name]))
    with suppress(Exception):
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    inner = [value for graph in all_graphs(model) for value in graph.value_info]
    return {
        value.name: [dim.dim_value if dim.HasField("dim_value") else None for dim in tensor.shape.dim]
        for value in (*model.graph.input, *inner)
        if (tensor := value.type.tensor_type).HasField("shape")
    }


def _maybe_empty(model: onnx.ModelProto, known: Mapping[str, list[int | None]], empty: set[str]) -> set[str]:
    """The values that are made from the elements of empty inputs, and are not known to have any."""
    inner = [value.name for graph in all_graphs(model)[1:] for value in graph.input]
    empty = empty.union(inner, *(function.input for function in model.functions))
    for node in all_nodes(model):
        sources = [name in empty for name in node.input if name]
        has_graphs = any(attribute.HasField("g") for attribute in node.attribute)
        passes_on = all(sources) if node.op_type == "Concat" else any(sources) or has_graphs
        if passes_on and node.op_type not in ("Shape", "Size"):
            empty.update(name for name in node.output if not all(known.get(name, [None])))
    return empty
