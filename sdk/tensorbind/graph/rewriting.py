"""Applies the passes, and keeps only those that leave the results as they were."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

import onnx
from onnx.external_data_helper import uses_external_data

from tensorbind.errors import ModelError, TensorbindError
from tensorbind.graph.editing import Graph
from tensorbind.graph.passes import affine, constants, gates, image_loop, linear, swish, upsampling
from tensorbind.graph.shapes import inferred_types
from tensorbind.graph.verification import Load, Results, Sample, first_mismatch, make_samples, run_all

Pass = Callable[[Graph], int]

PASSES: Mapping[str, Pass] = MappingProxyType(
    {
        step.__name__: step
        for step in (
            constants.fold_constants,
            constants.drop_identities,
            swish.fuse_hard_swish,  # Before its division is folded away.
            affine.fold_output_scales,
            affine.pool_before_scaling,
            affine.fold_input_scales,
            affine.merge_scales,
            gates.fold_gate_shortcuts,
            linear.flatten_wide_layers,
            upsampling.unfold_transposed_convolutions,
        )
    }
)

FOR_FEW_CORES: Mapping[str, Pass] = MappingProxyType({"loop_over_images": image_loop.loop_over_images})
"""To follow PASSES, for a model that will run on one or two CPU threads. It then refuses an empty batch."""

_MOST_WITNESSES = 32


@dataclass(frozen=True)
class Rewritten:
    """`applied` counts the places that each kept rewrite changed. `rejected` says why others were not."""

    model: onnx.ModelProto
    applied: dict[str, int]
    rejected: dict[str, str]


def apply_passes(
    load: Load,
    model: onnx.ModelProto,
    samples: Sequence[Sample] | None = None,
    passes: Mapping[str, Pass] = PASSES,
    tolerance: float = 1e-4,
) -> Rewritten:
    """`model` after the passes that keep its results on `samples`, or else on random inputs. Blocks."""
    if any(map(uses_external_data, model.graph.initializer)):
        raise ModelError("A rewrite needs the weights, which are external. Read the model with onnx.load.")
    candidate, counts = _apply(model, passes)
    if not counts:
        return Rewritten(model, {}, {})
    samples = samples or make_samples(load, model)
    if not samples:
        reason = "no generated input runs on the model, so it cannot be checked; give samples"
        return Rewritten(model, {}, dict.fromkeys(counts, reason))
    expected = run_all(load, model, samples)
    if _fault(load, model, candidate, samples, expected, tolerance) is None:
        return Rewritten(candidate, counts, {})

    best, applied, rejected = model, {}, {}
    for name, step in passes.items():
        candidate, counts = _apply(best, {name: step})
        if counts and (fault := _fault(load, model, candidate, samples, expected, tolerance)):
            rejected[name] = fault
        elif counts:
            best = candidate
            applied.update(counts)
    return Rewritten(best, applied, rejected)


def _apply(model: onnx.ModelProto, passes: Mapping[str, Pass]) -> tuple[onnx.ModelProto, dict[str, int]]:
    graph = Graph(model)
    counts = {name: count for name, step in passes.items() if (count := step(graph))}
    return graph.to_model(), counts


def _fault(
    load: Load,
    original: onnx.ModelProto,
    candidate: onnx.ModelProto,
    samples: Sequence[Sample],
    expected: Results,
    tolerance: float,
) -> str | None:
    try:
        if fault := first_mismatch(expected, run_all(load, candidate, samples), tolerance):
            return fault
        # On random input a final Sigmoid or ArgMax can hide any error, so inner values are compared too.
        # See Note [names keep their meaning].
        witnesses = _witnesses(original, candidate)
        if not witnesses:
            return None
        before, after = (
            run_all(load, _showing(model, witnesses), samples) for model in (original, candidate)
        )
        return first_mismatch(before, after, tolerance, floor=1e-2)
    except TensorbindError as error:
        return f"the rewritten model fails: {error}"


def _witnesses(original: onnx.ModelProto, candidate: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """An even spread of the float32 values that both models hold and compute differently."""
    before = {name: node for node in original.graph.node for name in node.output}
    types = inferred_types(original)
    changed = [
        name
        for node in candidate.graph.node
        for name in node.output
        if name in before and name in types and before[name] != node
        if types[name].tensor_type.elem_type == onnx.TensorProto.FLOAT
    ]
    spread = changed[:: -(len(changed) // _MOST_WITNESSES + 1)]
    return [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in spread]


def _showing(model: onnx.ModelProto, outputs: list[onnx.ValueInfoProto]) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    copy.graph.ClearField("output")
    copy.graph.output.extend(outputs)
    return copy
