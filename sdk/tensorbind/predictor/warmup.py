"""Runs that leave no trace but warm caches."""

from collections.abc import Mapping
from typing import Any

from tensorbind.config.base import brief
from tensorbind.errors import ArgumentError, RunCancelledError, RunError
from tensorbind.graph.inputs import guess_shapes, zeros
from tensorbind.graph.specs import named_sizes
from tensorbind.predictor import feeding
from tensorbind.predictor.executor import Executor
from tensorbind.predictor.inputs import InputSlot
from tensorbind.predictor.slots import Slots
from tensorbind.tensor.shapes import ShapeLike, parse_shape


def warm_up(
    executor: Executor, inputs: Mapping[str, Any], shapes: Mapping[str, ShapeLike], runs: int
) -> None:
    """Run on scratch slots, which check and place the data as the real ones would."""
    if type(runs) is not int or runs < 1:
        raise ArgumentError(f"runs is a whole number of 1 or more, but it is {runs!r}.")
    if not isinstance(shapes, Mapping):
        raise ArgumentError(f"shapes is a dict by input name, such as {{'x': [1, 4]}}, not {brief(shapes)}.")
    scratch = executor.new_slots()
    feeding.fill(scratch.inputs, inputs, scratch.workspace)
    for name, shape in shapes.items():
        _fill_with_zeros(feeding.find(scratch.inputs, name, "input"), shape)
    given = {name: known for name, slot in scratch.inputs.items() if (known := slot.known_shape())}
    sizes = named_sizes([slot.spec for slot in scratch.inputs.values()], given)
    first_only = executor.state_plan().first_only if scratch.auto else []
    for name, slot in executor.slots.inputs.items():
        is_needed = not slot.spec.optional or name in first_only
        if (stand_in := scratch.inputs[name]).known_shape() is None and is_needed:
            _stand_in_for(slot, scratch, sizes, use_its_data=not inputs and not shapes)
            for dim, size in named_sizes([slot.spec], {name: stand_in.shape()}).items():
                sizes.setdefault(dim, size)
    _not_to_be_overwritten = executor.slots.pins()
    for _ in range(runs):
        executor.guard.control.withdraw()
        try:
            executor.compute(scratch, executor.runner.session.config.timeout)
        except RunCancelledError:
            raise
        except RunError as error:
            raise RunError(f"{error} To warm up, give `inputs` or `shapes` that the model accepts.") from None
        executor.wait()


def _stand_in_for(slot: InputSlot, scratch: Slots, sizes: Mapping[str, int], *, use_its_data: bool) -> None:
    spec = slot.spec
    has_data = slot.known_shape() is not None and slot.pending is None
    if has_data and (use_its_data or all(isinstance(dim, int) for dim in spec.shape or ())):
        feeding.fill(scratch.inputs, {spec.name: slot}, scratch.workspace)
        return
    if spec.shape is None:
        raise ArgumentError(
            f"Input {spec.name!r} has no declared shape to warm up with. Give it in `inputs`."
        )
    _fill_with_zeros(scratch.inputs[spec.name], guess_shapes([spec], sizes, 1)[spec.name])


def _fill_with_zeros(slot: InputSlot, shape: ShapeLike) -> None:
    sizes = parse_shape(shape, slot.element().itemsize, slot.subject)
    slot.store(slot.accept(zeros(slot.element(), sizes)))
    if slot.spec.ragged:
        slot.set_lod(((0, sizes[0]),))
