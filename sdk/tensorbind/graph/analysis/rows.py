"""A proof, from the graph, that a model's rows are independent.

They are when every value computed from the inputs keeps them on axis 0, and row i of it is made from row i of
the inputs alone. The number of rows may be used only to size that axis. Each rule below is sufficient for one
node. A node with no rule ends the proof, so a mistake by omission costs speed and never a wrong answer.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import onnx

from tensorbind.graph.outline import RANDOM_OPERATORS
from tensorbind.graph.reading import required_inputs
from tensorbind.graph.shapes import GraphShapes, Mark
from tensorbind.graph.walking import attributes_of, names, subgraphs

_BROADCASTING = names(
    "Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast "
    "Ceil Celu Clip Cos Cosh Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish "
    "Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu "
    "Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Tan Tanh "
    "ThresholdedRelu Where Xor"
)
# These treat axis 0 of their first input as the batch, by definition.
_PER_SAMPLE = names(
    "AveragePool BatchNormalization Conv ConvInteger ConvTranspose DepthToSpace GlobalAveragePool "
    "GlobalLpPool GlobalMaxPool GroupNormalization InstanceNormalization LpPool LRN MaxPool QLinearConv "
    "SpaceToDepth"
)
_PER_SAMPLE_ML = names(
    "Binarizer Imputer LinearClassifier LinearRegressor Normalizer Scaler SVMClassifier SVMRegressor "
    "TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor ZipMap"
)
# The default of the axis that each works along, or from.
_ALONG_AN_AXIS = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax", "LpNormalization", "TopK"), -1),
    **dict.fromkeys(("ArgMax", "ArgMin", "Split", "Gather"), 0),
}


def row_obstacle(model: onnx.ModelProto) -> str | None:
    """Why the rows are not known to be independent, or None if they are."""
    inputs = required_inputs(model)
    for spec in sorted(inputs, key=lambda spec: spec.name):
        if not spec.shape or isinstance(spec.shape[0], int):
            return f"input {spec.name!r} has no free first axis"
    rows = {spec.name for spec in inputs}
    for node in trace_rows(model, rows):
        return f"its {node.op_type} node may mix rows"
    return next(
        (f"output {out.name!r} has no rows" for out in model.graph.output if out.name not in rows), None
    )


def trace_rows(model: onnx.ModelProto, rows: set[str]) -> Iterator[onnx.NodeProto]:
    """Add to `rows`, which names inputs, each value that keeps them apart. Yields the nodes that may not."""
    graph, mixed = GraphShapes(model), set[str]()
    for node in model.graph.node:
        from_rows = [name in rows for name in node.input]
        graph.visit(node, any(from_rows))
        if not mixed.isdisjoint(node.input) or not _is_safe(graph, node, from_rows):
            mixed.update(filter(None, node.output))
            yield node
        elif any(from_rows) and node.op_type != "Shape":
            rows.update(filter(None, node.output))


def _is_safe(graph: GraphShapes, node: onnx.NodeProto, from_rows: list[bool]) -> bool:
    if node.op_type in RANDOM_OPERATORS or any(subgraphs([node])):
        return False
    counting = [graph.counts_rows(name) for name in node.input]
    if node.op_type == "Shape" or (any(counting) and not any(from_rows)):
        # Safe for as long as it is known which elements are the number of rows.
        return node.output[0] in graph.elements or not any(from_rows + counting)
    if not any(counting):
        return not any(from_rows) or _holds(graph, node, from_rows)
    sizes, plain = graph.elements.get(node.input[-1], []), node.domain in ("", "ai.onnx")
    sizes_rows = sizes[:1] == [Mark.BATCH] and Mark.BATCH not in sizes[1:] and not any(counting[:-1])
    resizes = node.op_type == "Resize" and len(node.input) == 4 and _resizes_plainly(attributes_of(node))
    return plain and sizes_rows and not any(from_rows[1:]) and (node.op_type == "Reshape" or resizes)


def _holds(graph: GraphShapes, node: onnx.NodeProto, from_rows: list[bool]) -> bool:
    """Whether the node keeps rows apart. `from_rows` marks the inputs that have them."""
    op, shapes = node.op_type, [graph.shape(name) for name in node.input]
    attributes = attributes_of(node)
    only_first = from_rows[0] and not any(from_rows[1:])
    if node.domain not in ("", "ai.onnx"):
        # These read a vector as one sample.
        return node.domain == "ai.onnx.ml" and op in _PER_SAMPLE_ML and len(shapes[0] or ()) == 2
    if op in _PER_SAMPLE:
        # MaxPool's second output indexes the whole batch, and BatchNormalization's are for training.
        return only_first and len(node.output) == 1 and not attributes.get("training_mode")
    if op == "Dropout":
        return only_first and len(node.input) < 3
    if any(shape is None for name, shape in zip(node.input, shapes, strict=True) if name):
        return False
    known = [shape or [] for shape in shapes]
    if op in _BROADCASTING or op == "LayerNormalization":
        normalizes_rows = op == "LayerNormalization" and not _spares([attributes.get("axis", -1)], known[0])
        return not normalizes_rows and _broadcasts(known, from_rows, max(map(len, known)))
    if op == "Gemm":
        plain = from_rows[:2] == [True, False] and not attributes.get("transA")
        return plain and _broadcasts(known[2:], from_rows[2:], 2)
    if op == "MatMul":
        by_weights = only_first and len(known[0]) >= 2 and len(known[1]) <= 2
        stacked = min(map(len, known)) >= 3 and _broadcasts(known, from_rows, max(map(len, known)))
        return by_weights or stacked
    if op == "Concat":
        return all(from_rows) and _spares([attributes["axis"]], known[0])
    if op == "Gather" and from_rows == [False, True]:
        return not attributes.get("axis")
    return only_first and _holds_for_one(graph, node, known, attributes)


def _holds_for_one(
    graph: GraphShapes, node: onnx.NodeProto, shapes: list[list[Any]], attributes: dict[str, Any]
) -> bool:
    op, shape = node.op_type, shapes[0]
    given = partial(graph.given, node)

    if op in _ALONG_AN_AXIS:
        return _spares([attributes.get("axis", _ALONG_AN_AXIS[op])], shape)
    if op.startswith("Reduce") or op == "Squeeze":
        return _spares(given("axes", 1), shape)
    if op == "Unsqueeze":
        axes = given("axes", 1)
        return _spares(axes, shape + (axes or []))
    if op == "Slice":
        return _spares(given("axes", 3), shape)
    if op == "Flatten":
        return attributes.get("axis", 1) in (1, 1 - len(shape)) and attributes.get("axis") != 0
    if op == "Transpose":
        return bool(attributes.get("perm", [1])[0] == 0)
    if op in ("QuantizeLinear", "DequantizeLinear"):
        return not shapes[1] or (len(shapes[1]) == 1 and _spares([attributes.get("axis", 1)], shape))
    if op == "Pad" and (pads := given("pads", 1)) and len(node.input) < 4:
        return bool(pads[0] == pads[len(pads) // 2] == 0)
    if op == "Resize" and _resizes_plainly(attributes) and len(node.input) < 4:
        return bool((given("", len(node.input) - 1) or [0])[0] == 1)
    if op == "Reshape" and (target := graph.elements.get(node.input[-1])) and not attributes.get("allowzero"):
        known = None not in shape[1:] + target[1:]
        same_size = known and math.prod(shape[1:]) == math.prod(target[1:]) > 0
        return bool(target[0] == 0 or (target[0] == -1 and same_size))
    return False


def _resizes_plainly(attributes: dict[str, Any]) -> bool:
    """Whether an axis that keeps its size keeps its values."""
    shifts = attributes.get("coordinate_transformation_mode", b"").startswith(b"tf_")
    return (
        not shifts
        and "axes" not in attributes
        and attributes.get("keep_aspect_ratio_policy", b"stretch") == b"stretch"
    )


def _spares(axes: list[int] | None, shape: list[Any]) -> bool:
    """Whether the axes are known, and the first is not among them. No axes at all means every one."""
    return bool(axes and shape) and all(axis % len(shape) for axis in axes or ())


def _broadcasts(shapes: list[list[Any]], from_rows: list[bool], rank: int) -> bool:
    """Whether broadcasting to `rank` leaves rows on axis 0, and gives each the same constants."""
    return all(
        len(shape) == rank if rows else len(shape) < rank or shape[0] == 1
        for shape, rows in zip(shapes, from_rows, strict=True)
    )
