"""Runs two models on the same inputs and says how they differ. The caller supplies the means to run them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx

from tensorbind.dtypes import Array, DataType
from tensorbind.errors import RunTimeoutError, TensorbindError
from tensorbind.graph.comparison import scaled_error
from tensorbind.graph.inputs import guess_shapes, random_values
from tensorbind.graph.reading import required_inputs

Sample: TypeAlias = Mapping[str, Array]
Results: TypeAlias = list[dict[str, Any]]
Load: TypeAlias = Callable[[bytes], Callable[[Sample], dict[str, Any]]]
"""Loads a serialised model, and gives the function that runs it. Both raise TensorbindError."""

# Sizes for the batch and for the other free axes. Multiples of 32 suit most image models.
_SIZES = ((2, 64), (1, 96), (2, 48), (1, 48), (1, 224), (2, 2), (1, 1))
_MOST_ELEMENTS = 1 << 24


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
    for rows, size in _SIZES:
        shapes = guess_shapes(specs, {}, size, rows=rows, last_axes=3)
        if any(math.prod(shape) > _MOST_ELEMENTS for shape in shapes.values()):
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


def first_mismatch(expected: Results, actual: Results, tolerance: float, floor: float = 1.0) -> str | None:
    """How the first output differs whose `scaled_error`, with `floor` as the least scale, is too large."""
    for before, after in zip(expected, actual, strict=True):
        if list(before) != list(after):
            return f"the outputs are {list(after)}, not {list(before)}"
        for name in before:
            wanted, found = np.asarray(before[name]), np.asarray(after[name])
            if (wanted.shape, wanted.dtype) != (found.shape, found.dtype):
                return (
                    f"{name!r} is {found.dtype} {list(found.shape)}, not {wanted.dtype} {list(wanted.shape)}"
                )
            error = scaled_error(wanted, found, floor)
            if error == math.inf:
                return f"{name!r} has other {'infinite or NaN ' * (wanted.dtype.kind == 'f')}values"
            if error > tolerance:
                return f"{name!r} is off by {error:.3g} of its scale, and at most {tolerance:.3g} is allowed"
    return None
