"""Frees the sizes of a converted model's inputs. Paddle does not enforce them, and onnxruntime does."""

from collections.abc import Mapping

import onnx

from tensorbind.graph.analysis.rows import row_obstacle
from tensorbind.graph.shapes import inferred_types

Axis = tuple[str, int]


def relax(model: onnx.ModelProto, has_sizes_built_in: bool) -> tuple[onnx.ModelProto, dict[str, list[int]]]:
    """The model with the fewest fixed input sizes that are safe.

    With it come the shapes of the inputs that it takes in fewer sizes than Paddle, with -1 for a free axis.
    """
    declared = {
        (value.name, index): axis.dim_value
        for value in model.graph.input
        for index, axis in enumerate(value.type.tensor_type.shape.dim)
        if axis.dim_value > 0
    }
    by_weights = _axes_that_weights_fix(model)
    kept = needed = {axis: size for axis, size in declared.items() if axis in by_weights}
    if has_sizes_built_in:
        all_but_rows = {axis: size for axis, size in declared.items() if axis[1] > 0} | needed
        kept = declared if row_obstacle(_declared(model, all_but_rows)) else all_but_rows
    model = _declared(model, kept)
    restricted = {name for name, _ in kept.keys() - needed.keys()}
    return model, {
        value.name: [axis.dim_value or -1 for axis in value.type.tensor_type.shape.dim]
        for value in model.graph.input
        if value.name in restricted
    }


def _axes_that_weights_fix(model: onnx.ModelProto) -> set[Axis]:
    """Paddle takes no other size on these either, and keeping them lets a wrong one be named early."""
    graph = model.graph
    constants = {tensor.name for tensor in graph.initializer}
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in graph.input}
    return {
        (node.input[0], 1 if node.op_type == "Conv" else ranks[node.input[0]] - 1)
        for node in graph.node
        if node.op_type in ("Conv", "MatMul") and node.input[0] in ranks and node.input[1] in constants
    }


def _declared(original: onnx.ModelProto, sizes: Mapping[Axis, int]) -> onnx.ModelProto:
    """A copy whose inputs have only these fixed sizes, and whose outputs follow from them.

    An output's first axis then has the name of an input's where they are the same rows, which carries LoD.
    """
    model = onnx.ModelProto()
    model.CopyFrom(original)
    names = set()
    for value in model.graph.input:
        for index, axis in enumerate(value.type.tensor_type.shape.dim):
            if (value.name, index) in sizes:
                axis.dim_value = sizes[value.name, index]
            else:
                axis.dim_param = f"{value.name}.{index}"
                names.add(axis.dim_param)
    inferred = inferred_types(model, from_values=True)
    for value in model.graph.output:
        value.type.CopyFrom(inferred[value.name])
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param and axis.dim_param not in names:
                axis.Clear()
    return model
