"""Runs whole models on made-up inputs, and says how their results differ."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx

from tensorbind.dtypes import DataType
from tensorbind.errors import RunTimeoutError, TensorbindError
from tensorbind.graph.inputs import guess_shapes, random_values
from tensorbind.graph.reading import required_inputs
from tensorbind.graph.verification import Load, Sample, mismatch

Results: TypeAlias = list[dict[str, Any]]

# Sizes for the batch and for the other free axes. Multiples of 32 suit most image models.
SIZES = ((2, 64), (1, 96), (2, 48), (1, 48), (1, 224), (2, 2), (1, 1))
MOST_ELEMENTS = 1 << 24


def run_all(load: Load, model: onnx.ModelProto, samples: Sequence[Sample]) -> Results:
    """The model's outputs for each sample. Blocks."""
    return list(map(load(model.SerializeToString()), samples))


def make_samples(load: Load, model: onnx.ModelProto, count: int = 2) -> list[Sample]:
    """Up to `count` seeded random inputs, of different sizes where it can be, that `model` runs on."""
    run, specs = load(model.SerializeToString()), required_inputs(model)
    if any(spec.shape is None or spec.dtype in (None, DataType.STRING) for spec in specs):
        return []
    random = np.random.default_rng(0)
    samples: list[Sample] = []
    for rows, size in SIZES:
        shapes = guess_shapes(specs, {}, size, rows=rows, last_axes=3)
        if any(math.prod(shape) > MOST_ELEMENTS for shape in shapes.values()):
            continue
        sample = {spec.name: random_values(spec, shapes[spec.name], random, low=-1) for spec in specs}
        try:
            run(sample)
        except RunTimeoutError:
            break
        except TensorbindError:
            continue
        samples.append(sample)
        if len(samples) == count:
            break
    return samples


def first_mismatch(expected: Results, actual: Results, tolerance: float) -> str | None:
    """How the first output differs whose error is more than `tolerance` of its scale, or of 1."""
    faults = (mismatch(*pair, tolerance, 1.0) for pair in zip(expected, actual, strict=True))
    return next(filter(None, faults), None)
