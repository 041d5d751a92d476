"""Gives a converted model the inputs and outputs that Paddle would show.

Paddle does not enforce declared sizes, and onnxruntime does. Merely erasing them is not safe: the converter
builds some into the graph, such as the window of an adaptive pooling, and other sizes would then give wrong
results with no error.
"""

from collections.abc import Mapping, Sequence

import onnx

from tensorbind.errors import TensorbindError
from tensorbind.graph.analysis.rows import row_obstacle
from tensorbind.graph.sampling import Results, first_mismatch, run_all
from tensorbind.graph.shapes import inferred_types
from tensorbind.graph.verification import Sample
from tensorbind.paddle.conversion.program import Program
from tensorbind.paddle.errors import ConversionError
from tensorbind.runtime.plain import load_on_cpu

TOLERANCE = 1e-4

Axis = tuple[str, int]


def restore_names(model: onnx.ModelProto, program: Program) -> None:
    """Put the inputs in the program's order, and give the outputs the program's names."""
    graph = model.graph
    inputs = [value.name for value in graph.input]
    if sorted(inputs) != sorted(program.inputs) or len(graph.output) != len(program.outputs):
        raise ConversionError(
            f"it has the inputs {inputs} and {len(graph.output)} outputs, where the program has "
            f"{program.inputs} and {len(program.outputs)}"
        )
    graph.input.sort(key=lambda value: program.inputs.index(value.name))
    if sorted(value.name for value in graph.output) == sorted(program.outputs):
        graph.output.sort(key=lambda value: program.outputs.index(value.name))
    for value, name in zip(graph.output, program.outputs, strict=True):
        if value.name != name:
            graph.node.append(onnx.helper.make_node("Identity", [value.name], [name]))
            value.name = name


def relax(
    sized: onnx.ModelProto, unsized: onnx.ModelProto | None, samples: Sequence[Sample]
) -> tuple[onnx.ModelProto, dict[str, list[int]]]:
    """The model with the fewest fixed input sizes that is shown to compute what `sized` does.

    With it come the shapes of the inputs that it takes in fewer sizes than Paddle, with -1 for a free axis.
    """
    declared = {
        (value.name, index): axis.dim_value
        for value in sized.graph.input
        for index, axis in enumerate(value.type.tensor_type.shape.dim)
        if axis.dim_value > 0
    }
    by_weights = _axes_that_weights_fix(sized)
    needed = {axis: size for axis, size in declared.items() if axis in by_weights}
    model, kept = sized, declared
    if samples and declared != needed:
        expected = run_all(load_on_cpu, sized, samples)
        all_but_rows = {axis: size for axis, size in declared.items() if axis[1] > 0} | needed
        if unsized is not None and _gives(_declared(unsized, needed), samples, expected):
            model, kept = unsized, needed
        elif row_obstacle(_declared(sized, all_but_rows)) is None:
            kept = all_but_rows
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
    constants |= {node.output[0] for node in graph.node if node.op_type == "Constant"}
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in graph.input}
    return {
        (node.input[0], 1 if node.op_type == "Conv" else ranks[node.input[0]] - 1)
        for node in graph.node
        if node.op_type in ("Conv", "MatMul") and node.input[0] in ranks and node.input[1] in constants
    }


def _gives(model: onnx.ModelProto, samples: Sequence[Sample], expected: Results) -> bool:
    try:
        return first_mismatch(expected, run_all(load_on_cpu, model, samples), TOLERANCE) is None
    except TensorbindError:
        return False


def _declared(original: onnx.ModelProto, sizes: Mapping[Axis, int]) -> onnx.ModelProto:
    """A copy whose inputs have only these fixed sizes, and whose outputs follow from them.

    An output's first axis then has the name of an input's where they are the same rows, which carries LoD.
    """
    model = onnx.ModelProto()
    model.CopyFrom(original)
    model.graph.ClearField("value_info")
    names = set()
    for value in model.graph.input:
        for index, axis in enumerate(value.type.tensor_type.shape.dim):
            if (value.name, index) in sizes:
                axis.dim_value = sizes[value.name, index]
            else:
                axis.dim_param = f"{value.name}.{index}"
                names.add(axis.dim_param)
    for value in model.graph.output:
        value.type.tensor_type.ClearField("shape")
    inferred = inferred_types(model, from_values=True)
    for value, before in zip(model.graph.output, original.graph.output, strict=True):
        is_known = inferred[value.name].tensor_type.HasField("shape")
        value.type.CopyFrom(inferred[value.name] if is_known else before.type)
        for axis in value.type.tensor_type.shape.dim:
            if not is_known or (axis.dim_param and axis.dim_param not in names):
                axis.Clear()
    return model
