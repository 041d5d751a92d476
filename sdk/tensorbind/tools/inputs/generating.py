"""Makes up inputs that a model runs on."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tensorbind.dtypes import Array, DataType
from tensorbind.errors import ArgumentError, NotReadyError, RunCancelledError, RunError, ShapeError
from tensorbind.graph.inputs import guess_shapes, is_mask, picture_layout, random_values
from tensorbind.graph.specs import TensorSpec, named_sizes
from tensorbind.predictor import Predictor
from tensorbind.predictor.predictor import session_of
from tensorbind.tools.inputs.request import Request
from tensorbind.tools.inputs.sample import Sample

MAX_BYTES = 8 << 30

_PICTURE_SIZES = (224, 256, 64, 1)
_OTHER_SIZES = (128, 256, 512, 16, 1)
# Integers lie below the first of these that runs. A vocabulary's first ids are tokens that no text has.
_INTEGER_LIMITS = (20_000, 100, 2)

_Shapes = dict[str, list[int]]


def complete(
    predictor: Predictor, request: Request, given: Sample, index: int, *, generate: bool, steer: bool
) -> Sample:
    """`given` with seeded values for what it lacks. Open sizes are tried until a run from no state works."""
    shapes, plan = request.shapes, session_of(predictor).state_plan
    needed = {*shapes, *given.lods, *(plan.first_only if plan and (generate or not index) else ())}
    needed -= request.state if index and given.follows else set()
    missing = [
        spec
        for name, spec in request.specs.items()
        if name not in given.values and (not spec.optional or name in needed)
    ]
    if not missing:
        return given
    if not generate:
        listed = ", ".join(f"{spec.name!r} ({spec.dtype or spec.kind} {spec.shape_text})" for spec in missing)
        raise NotReadyError(f"No data for {listed}. Give it with --input {missing[0].name}=FILE.")
    if not steer and not index:
        _refuse_steering(predictor, missing)
    for spec in missing:
        if spec.kind != "tensor" or spec.dtype is None:
            raise ArgumentError(
                f"Input {spec.name!r} is a {spec.kind}. Give it with --input {spec.name}=FILE."
            )
        if spec.name in shapes:
            spec.check_shape(tuple(shapes[spec.name]), f"Input {spec.name!r}")
        elif spec.shape is None:
            raise ShapeError(
                f"Input {spec.name!r} declares no rank. Give one with --shape {spec.name}=AxBxC."
            )
    shapes = {
        name: [lod[-1][-1]] for name, lod in given.lods.items() if lod[-1] and _is_flat(name, missing)
    } | shapes
    known = named_sizes(predictor.input_specs(), shapes | given.shapes()) | request.sizes
    layouts = {name: declared.layouts()[0] for name, declared in request.formats.items()}
    raw = {name for name, declared in request.formats.items() if declared.scale != (1,) or layouts[name]}
    # A mask is often as long as the given tokens, under another name.
    lengths = [shape[1] for shape in given.shapes().values() if len(shape) == 2]
    # CUDA kernels do not report an index that is out of range, so there the limit cannot be found by trying.
    can_probe = not predictor.place().is_cuda and any(
        spec.dtype and spec.dtype.kind == "int" for spec in missing
    )

    failures: list[tuple[_Shapes, Exception]] = []
    for guess in _guesses(missing, shapes, known, layouts, lengths, plan.limit if plan else None):
        for limit in _INTEGER_LIMITS if can_probe else _INTEGER_LIMITS[-1:]:
            random = np.random.default_rng([request.seed, index] if index else request.seed)
            values = {
                spec.name: _draw(spec, guess[spec.name], limit, random, spec.name in raw) for spec in missing
            }
            whole = {spec.name: [[0, guess[spec.name][0]]] for spec in missing if spec.ragged}
            sample = Sample(given.values | values, whole | given.lods, tuple(values))
            try:
                sample.run(predictor)
            except RunCancelledError:
                raise
            except RunError as error:
                failures.append((guess, error))
            else:
                return replace(sample, origin=given.origin)
    first, reason = failures[0]
    listed = ", ".join(f"{name!r} {shape}" for name, shape in first.items())
    raise RunError(
        f"The model does not run on generated inputs ({listed}). Give sizes with --shape NAME=AxBxC, or real "
        f"data with --input NAME=FILE.\n{reason}"
    )


def _is_flat(name: str, specs: Sequence[TensorSpec]) -> bool:
    return any(spec.name == name and len(spec.shape or ()) == 1 for spec in specs)


def _refuse_steering(predictor: Predictor, missing: Sequence[TensorSpec]) -> None:
    """A random value would choose a branch, and so a model, that the user may never run."""
    scalars = [spec for spec in missing if spec.shape is not None and all(dim == 1 for dim in spec.shape)]
    if not scalars or (graph := session_of(predictor).graph) is None:
        return
    from tensorbind.graph.analysis.steering import steering_inputs  # It imports onnx, which is slow.

    steering = steering_inputs(graph)
    for spec in scalars:
        if spec.name in steering:
            rank, value = len(spec.shape or ()), "true" if spec.dtype is DataType.BOOL else "NUMBER"
            raise NotReadyError(
                f"Input {spec.name!r} ({spec.dtype}) chooses a branch of the model, so it is not generated. "
                f"Give it, as in --input {spec.name}={'[' * rank}{value}{']' * rank}."
            )


def _guesses(
    missing: Sequence[TensorSpec],
    shapes: _Shapes,
    known: Mapping[str, int],
    layouts: Mapping[str, str],
    lengths: Sequence[int],
    context: int | None,
) -> Iterator[_Shapes]:
    has_pictures = any(
        len(spec.shape or ()) == 4 or "H" in (layouts.get(spec.name) or picture_layout(spec))
        for spec in missing
    )
    first: Sequence[int] = lengths if any(is_mask(spec.name) for spec in missing) and not has_pictures else ()
    if context:  # Later steps need room too.
        first = [min(_OTHER_SIZES[0], max(context // 2, 1))]
    seen = []
    for last_axes in (2, 1):
        for size in (*first, *(_PICTURE_SIZES if has_pictures else _OTHER_SIZES)):
            for channels in (3, 1):
                guessed = guess_shapes(
                    missing, known, size, last_axes=last_axes, channels=channels, layouts=layouts
                )
                guess = {name: shapes.get(name, list(shape)) for name, shape in guessed.items()}
                if guess not in seen:
                    seen.append(guess)
                    yield guess


def _draw(spec: TensorSpec, shape: list[int], limit: int, random: np.random.Generator, is_raw: bool) -> Array:
    dtype = spec.dtype or DataType.FLOAT32
    if math.prod(max(size, 1) for size in shape) * dtype.itemsize > MAX_BYTES:
        raise ShapeError(
            f"Input {spec.name!r} of shape {shape} is over the limit of {MAX_BYTES >> 30} GiB for generated "
            "data. Give a smaller --shape, or a file with --input."
        )
    if is_raw and dtype.kind == "int" and dtype.bits <= 16:  # Pixels or samples, which the model scales.
        levels = np.iinfo(dtype.dtype)
        return np.asarray(random.integers(levels.min, levels.max, shape, dtype.dtype, endpoint=True))
    return random_values(spec, shape, random, limit=limit)
