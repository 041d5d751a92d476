"""The steps from a Paddle model to a checked ONNX model."""

import contextlib
from typing import Any

import onnx

from tensorbind.errors import ModelError
from tensorbind.graph.reading import parse_model
from tensorbind.graph.rewriting import portable_passes
from tensorbind.graph.sampling import make_samples
from tensorbind.paddle.conversion import faults, interface
from tensorbind.paddle.conversion.converter import to_onnx
from tensorbind.paddle.conversion.files import Source
from tensorbind.paddle.conversion.parameters import check_parameters
from tensorbind.paddle.conversion.program import Program, parse
from tensorbind.paddle.errors import ConversionError
from tensorbind.runtime.plain import load_on_cpu
from tensorbind.runtime.rewriting import rewrite_in_memory


def build(source: Source, *, optimize: bool) -> tuple[bytes, dict[str, Any]]:
    """The ONNX file, and the facts that `Conversion` reports. Blocks."""
    program = parse(source.program, source.origin)
    check_parameters(program.parameters, source)
    faults.refuse_wrong_forms(program, source.origin)
    sized_file, unsized_file = to_onnx(program, source)
    try:
        sized = _load(sized_file, program)
        samples = make_samples(load_on_cpu, sized)
    except ModelError as error:
        raise ConversionError(
            f"paddle2onnx converted {source.origin}, but the result does not load. "
            f"Export the model again, or run it on Paddle. The cause: {error}"
        ) from None
    unsized = None
    with contextlib.suppress(ModelError):
        unsized = _load(unsized_file, program)
    model, fixed_sizes = interface.relax(sized, unsized, samples)
    applied: dict[str, int] = {}
    if optimize:
        with contextlib.suppress(Exception):  # The conversion is good without them.
            result = rewrite_in_memory(model, portable_passes())
            model, applied = result.model, result.applied
    facts = {
        "inputs": program.inputs,
        "outputs": program.outputs,
        "fixed_sizes": fixed_sizes,
        "rewrites": applied,
    }
    return model.SerializeToString(), facts


def _load(data: bytes, program: Program) -> onnx.ModelProto:
    model = parse_model(data)
    faults.mend(model, program)
    interface.restore_names(model, program)
    return model
