"""The first runs of a model, made before it takes any request."""

import logging
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorbind.config.base import brief
from tensorbind.dtypes import Array
from tensorbind.errors import ConfigError, DeviceError, TensorbindError, suggestion
from tensorbind.graph.inputs import guess_shapes, random_values, zeros
from tensorbind.graph.specs import TensorSpec
from tensorbind.predictor import Predictor
from tensorbind.serving.interface import Interface, reshaped
from tensorbind.serving.logs import log
from tensorbind.serving.protocol import tensors
from tensorbind.serving.protocol.messages import SequenceStep
from tensorbind.serving.repository.model_config import inside
from tensorbind.serving.repository.plan import Plan
from tensorbind.serving.scheduling.controls import Controls
from tensorbind.serving.settings import Limits

_MOST_RUNS = 100
# Convolutions refuse an input that is smaller than their kernel.
_GUESSED_SIZES = (1, 64, 256)
_LARGEST_GUESS = 1 << 20


def warm_up(predictor: Predictor, plan: Plan, interface: Interface, limits: Limits) -> None:
    """Run the configuration's samples, which must work, or else made-up inputs, which may not. It blocks."""
    for inputs in samples(plan, interface, limits):
        for name, array in inputs.items():
            handle = predictor.get_input_handle(name)
            handle.copy_from_cpu(array)
            if name in interface.inputs and interface.inputs[name].ragged:
                handle.set_lod([[0, len(array)]])
        predictor.run()
    if not plan.declared.model_warmup:
        _warm_up_by_guess(predictor, plan.name, interface)
    for name, port in interface.inputs.items():
        if not port.lod_of:
            predictor.get_input_handle(name).unset()


def samples(plan: Plan, interface: Interface, limits: Limits) -> Iterator[dict[str, Array]]:
    """The inputs of each run that the configuration asks for."""
    controls = Controls(plan.declared).inputs(SequenceStep(1, start=True, end=True))
    for sample in plan.declared.model_warmup:
        given = {name: entry for name, entry in sample.inputs.items() if name not in controls}
        inputs = {name: _input(name, entry, sample, plan, interface, limits) for name, entry in given.items()}
        yield from [inputs | controls] * min(sample.count or 1, _MOST_RUNS)


def _warm_up_by_guess(predictor: Predictor, model: str, interface: Interface) -> None:
    specs = [spec for spec in predictor.input_specs() if spec.name in interface.required]
    cause = ""
    for size in _GUESSED_SIZES:
        shapes = guess_shapes(specs, {}, size, last_axes=3)
        if size > 1 and any(math.prod(shape) > _LARGEST_GUESS for shape in shapes.values()):
            break
        try:
            predictor.warmup(shapes=shapes, runs=2)
            return
        except DeviceError:
            raise
        except TensorbindError as error:
            cause = cause or str(error)
    log(logging.WARNING, "no warm-up; add model_warmup to config.pbtxt", model=model, cause=cause)


def _input(name: str, entry: Any, sample: Any, plan: Plan, interface: Interface, limits: Limits) -> Array:
    port = interface.inputs.get(name)
    if port is None or port.lod_of:
        raise ConfigError(
            f"model_warmup has the unknown input {brief(name)}. {suggestion(name, interface.inputs)}"
        )
    shape = tensors.checked_shape(name, port.datatype, entry.dims, limits)
    dtype = tensors.DATATYPES[port.datatype]
    if entry.input_data_file:
        file = inside(plan.folder / "warmup", entry.input_data_file, "input_data_file")
        array = tensors.from_start_of(name, port.datatype, shape, file.read_bytes())
    elif entry.random_data and "FP" in port.datatype:
        array = random_values(TensorSpec("", dtype, None), shape, np.random.default_rng(0))
    else:
        # Random integers would be indices out of range.
        array = zeros(dtype, shape)
    if interface.max_batch_size or (interface.is_batched and len(shape) < len(port.shape or ())):
        shape = tensors.checked_shape(name, port.datatype, (sample.batch_size or 1, *shape), limits)
        array = np.broadcast_to(array, shape)
    if not port.admits(shape):
        raise ConfigError(
            f"model_warmup gives {name!r} shape {list(shape)}, but it takes {list(port.shape or ())}."
        )
    if port.inner_shape is None or port.shape is None:
        return array
    return array.reshape(reshaped(shape, port.shape, port.inner_shape))
