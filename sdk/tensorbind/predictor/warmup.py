"""Runs that leave no trace but warm caches."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorbind.config.base import brief
from tensorbind.dtypes import DataType
from tensorbind.errors import ArgumentError, RunCancelledError, RunError
from tensorbind.graph.specs import TensorSpec
from tensorbind.predictor import feeding
from tensorbind.predictor.executor import Executor, gather
from tensorbind.predictor.guard import Guard
from tensorbind.predictor.inputs import InputHandle
from tensorbind.tensor.shapes import ShapeLike, parse_shape


def warm_up(cycle: Executor, inputs: Mapping[str, Any], shapes: Mapping[str, ShapeLike], runs: int) -> None:
    """Run on scratch handles, which check and place the data as the real ones would."""
    if type(runs) is not int or runs < 1:
        raise ArgumentError(f"runs is a whole number of 1 or more, but it is {runs!r}.")
    if not isinstance(shapes, Mapping):
        raise ArgumentError(f"shapes is a dict by input name, such as {{'x': [1, 4]}}, not {brief(shapes)}.")
    guard = Guard(cycle.guard.control)
    scratch = {name: cycle.new_input(handle._spec, guard) for name, handle in cycle.inputs.items()}
    feeding.fill(scratch, inputs)
    for name, shape in shapes.items():
        _fill_with_zeros(feeding.find(scratch, name, "input"), shape)
    for name, handle in cycle.inputs.items():
        if scratch[name]._known_shape() is None and not handle._spec.optional:
            _stand_in_for(handle, scratch, use_its_data=not inputs and not shapes)
    feeds, lods = gather(scratch.values())
    feeds = cycle.state.initial_feeds(scratch) | feeds
    cycle.guard.steady = None
    for _ in range(runs):
        cycle.guard.control.withdraw()
        try:
            cycle.compute(feeds, lods, {}, cycle.session.config.timeout)
        except RunCancelledError:
            raise
        except RunError as error:
            raise RunError(f"{error} To warm up, give `inputs` or `shapes` that the model accepts.") from None
        cycle.runner.wait()


def _stand_in_for(handle: InputHandle, scratch: Mapping[str, InputHandle], *, use_its_data: bool) -> None:
    spec = handle._spec
    has_data = handle._region is not None or getattr(handle, "_value", None) is not None
    if has_data and (use_its_data or all(isinstance(dim, int) for dim in spec.shape or ())):
        feeding.fill(scratch, {spec.name: handle})
        return
    if spec.shape is None:
        raise ArgumentError(
            f"Input {spec.name!r} has no declared shape to warm up with. Give it in `inputs`."
        )
    sizes = {
        dim: size
        for other in scratch.values()
        for dim, size in zip(other._spec.shape or (), other._known_shape() or (), strict=False)
        if dim is not None
    }
    shape = [dim if isinstance(dim, int) else sizes.get(dim or "", 1) for dim in spec.shape]
    _fill_with_zeros(scratch[spec.name], shape)


def _fill_with_zeros(handle: InputHandle, shape: ShapeLike) -> None:
    spec: TensorSpec = handle._spec
    sizes = parse_shape(shape, handle._element.itemsize, handle._subject)
    handle.copy_from_cpu(np.broadcast_to(np.array("" if spec.dtype is DataType.STRING else False), sizes))
    if spec.ragged:
        handle.set_lod([[0, sizes[0]]])
