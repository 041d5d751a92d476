"""Makes up inputs that a model runs on."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tensorbind.dtypes import Array, DataType
from tensorbind.errors import ArgumentError, RunCancelledError, RunError, ShapeError
from tensorbind.graph.specs import TensorSpec
from tensorbind.predictor import Predictor
from tensorbind.tools.inputs.sample import Sample

MAX_BYTES = 8 << 30

_PICTURE_SIZES = (224, 256, 64, 1)
_OTHER_SIZES = (128, 256, 512, 16, 1)
# Integers lie below the first of these that runs. A vocabulary's first ids are tokens that no text has.
_INTEGER_LIMITS = (20_000, 100, 2)
_TOKENS = re.compile(r"ids$|token", re.IGNORECASE)
_MASK = re.compile(r"mask", re.IGNORECASE)
_ZEROS = re.compile(r"token_type|segment", re.IGNORECASE)
_WORDS = np.array(["alpha", "beta", "gamma", "delta"], dtype=object)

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
    known = _named_sizes(predictor.input_specs(), shapes | given.shapes()) | dict(sizes)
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


def _named_sizes(specs: Sequence[TensorSpec], shapes: _Shapes) -> dict[str, int]:
    return {
        dim: size
        for spec in specs
        for dim, size in zip(spec.shape or (), shapes.get(spec.name, ()), strict=False)
        if isinstance(dim, str)
    }


def _guesses(missing: Sequence[TensorSpec], shapes: _Shapes, known: Mapping[str, int]) -> Iterator[_Shapes]:
    has_pictures = any(len(spec.shape or ()) == 4 for spec in missing)
    seen = []
    for inner_axes_too in (True, False):
        for size in _PICTURE_SIZES if has_pictures else _OTHER_SIZES:
            named = dict(known)
            guess = {
                spec.name: shapes[spec.name]
                if spec.name in shapes
                else _guess(spec, named, size, inner_axes_too)
                for spec in missing
            }
            if guess not in seen:
                seen.append(guess)
                yield guess


def _guess(spec: TensorSpec, named: dict[str, int], size: int, inner_axes_too: bool) -> list[int]:
    declared = spec.shape or []
    # A recurrent state is [layers, batch, units].
    is_recurrent = [isinstance(dim, int) for dim in declared] == [True, False, True] and declared[0] != 1
    shape = []
    for axis, dim in enumerate(declared):
        is_batch = is_recurrent or (axis == 0 and not spec.ragged) or "batch" in str(dim).lower()
        # Five free axes of 128 would be 128 GiB, so only the last two grow.
        grows = not is_batch and axis >= len(declared) - 1 - inner_axes_too
        guessed = size if grows or (spec.ragged and axis == 0) else 1
        shape.append(dim if isinstance(dim, int) else named.setdefault(dim, guessed) if dim else guessed)
    return shape


def _draw(spec: TensorSpec, shape: list[int], limit: int, random: np.random.Generator) -> Array:
    dtype = spec.dtype or DataType.FLOAT32
    if math.prod(max(size, 1) for size in shape) * dtype.itemsize > MAX_BYTES:
        raise ShapeError(
            f"Input {spec.name!r} of shape {shape} is over the limit of {MAX_BYTES >> 30} GiB for generated "
            "data. Give a smaller --shape, or a file with --input."
        )
    values: object
    if dtype is DataType.STRING:
        values = _WORDS[random.integers(0, len(_WORDS), shape)]
    elif _MASK.search(spec.name):
        values = np.ones(shape, np.uint8)
    elif dtype.kind in ("float", "complex"):
        values = random.random(shape, np.float32)
    elif _ZEROS.search(spec.name):
        values = np.zeros(shape, np.uint8)
    elif dtype.kind == "int" and dtype.bits >= 16 and _TOKENS.search(spec.name):
        values = random.integers(0, limit, shape, np.int16)
    else:
        is_narrow = dtype.kind == "bool" or dtype.bits < 8
        values = random.integers(0, 2 if is_narrow else min(limit, 100), shape, np.int8)
    return np.asarray(values).astype(dtype.dtype, copy=False)
