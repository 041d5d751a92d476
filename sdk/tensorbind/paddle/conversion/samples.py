"""Inputs for a check, where the user gives none."""

import math
from collections.abc import Iterator

import numpy as np

from tensorbind.graph.inputs import guess_shapes, random_values
from tensorbind.graph.reading import required_inputs
from tensorbind.graph.sampling import MOST_ELEMENTS, SIZES
from tensorbind.graph.specs import TensorSpec
from tensorbind.paddle.conversion.build import Build
from tensorbind.paddle.conversion.reference import Data, Named
from tensorbind.tensor.shapes import Shape

# Integers lie below the first of these that runs.
_LIMITS = (100, 8, 2)
_SEQUENCES = 4


def made_up_samples(build: Build) -> Iterator[Iterator[Named]]:
    """For each choice of sizes, samples with ever smaller integers. Some may not suit the model."""
    levels = {name: len(offsets) for name, offsets in build.lowered.writer.offsets.items()}
    specs = [spec for spec in required_inputs(build.lowered.model()) if spec.name in build.program.inputs]
    random = np.random.default_rng(0)
    for turn, (rows, size) in enumerate(SIZES):
        shapes = guess_shapes(specs, {}, size, rows=_SEQUENCES if levels else rows + 1, last_axes=3)
        shapes |= {name: (size, *shapes[name][1:]) for name in levels}
        if all(math.prod(shape) <= MOST_ELEMENTS for shape in shapes.values()):
            # Every other sample has no negative number, for operators that need that.
            yield (_sample(specs, shapes, levels, random, limit, turn % 2 - 1) for limit in _LIMITS)


def _sample(
    specs: list[TensorSpec],
    shapes: dict[str, Shape],
    levels: dict[str, int],
    random: np.random.Generator,
    limit: int,
    low: float,
) -> Named:
    sample = {}
    for spec in specs:
        shape = shapes[spec.name]
        array = random_values(spec, shape, random, limit=limit, low=low)
        # PaddleDetection's models take each picture's size and zoom beside it.
        if (
            spec.name in ("im_shape", "scale_factor")
            and len(shapes.get("image", ())) == 4
            and shape[1:] == (2,)
        ):
            array[:] = shapes["image"][2:] if spec.name == "im_shape" else 1
        lod = []
        if depth := levels.get(spec.name):
            inner = [shape[0] * part * part // _SEQUENCES**2 for part in range(_SEQUENCES + 1)]
            lod = [list(range(_SEQUENCES + 1))] * (depth - 1) + [inner]
        sample[spec.name] = Data(array, lod)
    return sample
