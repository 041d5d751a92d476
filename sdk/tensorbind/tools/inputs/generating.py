"""Makes up inputs that a model runs on."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tensorbind.dtypes import Array, DataType
from tensorbind.errors import ArgumentError, RunCancelledError, RunError, ShapeError
from tensorbind.graph.inputs import guess_shapes, random_values
from tensorbind.graph.specs import TensorSpec, named_sizes
from tensorbind.predictor import Predictor
from tensorbind.tools.inputs.sample import Sample

MAX_BYTES = 8 << 30

_PICTURE_SIZES = (224, 256, 64, 1)
_OTHER_SIZES = (128, 256, 512, 16, 1)
# Integers lie below the first of these that runs. A vocabulary's first ids are tokens that no text has.
_INTEGER_LIMITS = (20_000, 100, 2)

_Shapes = dict[str, list[int]]


def complete(
    predictor: Predictor,
    given: Sample,
    missing: Sequence[TensorSpec],
    shapes: _Shapes,
    sizes: Mapping[str, int],
    seed: int,
) -> Sample:
    """`given` with seeded values for `missing`. Sizes that nothing settles are tried until a run succeeds."""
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
    known = named_sizes(predictor.input_specs(), shapes | given.shapes()) | dict(sizes)
    # CUDA kernels do not report an index that is out of range, so there the limit cannot be found by trying.
    can_probe = not predictor.place().is_cuda and any(
        spec.dtype and spec.dtype.kind == "int" for spec in missing
    )

    failures: list[tuple[_Shapes, Exception]] = []
    for guess in _guesses(missing, shapes, known):
        for limit in _INTEGER_LIMITS if can_probe else _INTEGER_LIMITS[-1:]:
            random = np.random.default_rng(seed)
            values = {spec.name: _draw(spec, guess[spec.name], limit, random) for spec in missing}
            whole = {spec.name: [[0, guess[spec.name][0]]] for spec in missing if spec.ragged}
            sample = Sample(given.values | values, whole | given.lods, tuple(values))
            try:
                sample.run(predictor)
            except RunCancelledError:
                raise
            except RunError as error:
                failures.append((guess, error))
            else:
                return sample
    first, reason = failures[0]
    listed = ", ".join(f"{name!r} {shape}" for name, shape in first.items())
    raise RunError(
        f"The model does not run on generated inputs ({listed}). Give sizes with --shape NAME=AxBxC, or real "
        f"data with --input NAME=FILE.\n{reason}"
    )


def _is_flat(name: str, specs: Sequence[TensorSpec]) -> bool:
    return any(spec.name == name and len(spec.shape or ()) == 1 for spec in specs)


def _guesses(missing: Sequence[TensorSpec], shapes: _Shapes, known: Mapping[str, int]) -> Iterator[_Shapes]:
    has_pictures = any(len(spec.shape or ()) == 4 for spec in missing)
    seen = []
    for last_axes in (2, 1):
        for size in _PICTURE_SIZES if has_pictures else _OTHER_SIZES:
            guessed = guess_shapes(missing, known, size, last_axes=last_axes)
            guess = {name: shapes.get(name, list(shape)) for name, shape in guessed.items()}
            if guess not in seen:
                seen.append(guess)
                yield guess


def _draw(spec: TensorSpec, shape: list[int], limit: int, random: np.random.Generator) -> Array:
    dtype = spec.dtype or DataType.FLOAT32
    if math.prod(max(size, 1) for size in shape) * dtype.itemsize > MAX_BYTES:
        raise ShapeError(
            f"Input {spec.name!r} of shape {shape} is over the limit of {MAX_BYTES >> 30} GiB for generated "
            "data. Give a smaller --shape, or a file with --input."
        )
    return random_values(spec, shape, random, limit=limit)
