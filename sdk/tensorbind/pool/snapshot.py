"""Copies a request's inputs, so that the caller may reuse its buffers while the request waits."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorbind.config.base import brief
from tensorbind.errors import ArgumentError
from tensorbind.tensor.borrowing import is_on_device
from tensorbind.tensor.objects import HoldsObjects, ObjectSlot
from tensorbind.tensor.tensor import Tensor, tensor_over, unwrap


def snapshot(inputs: Mapping[str, Any], *, deep: bool) -> dict[str, Any]:
    """A new dict, which with `deep` shares no memory with `inputs`."""
    if not isinstance(inputs, Mapping):
        raise ArgumentError(
            f"A request is a dict of inputs by name, as in {{'x': array}}, but it is {brief(inputs)}."
        )
    borrowed = {name: _borrowed(name, value) for name, value in inputs.items()}
    return {name: _copied(name, value) for name, value in borrowed.items()} if deep else borrowed


def _borrowed(name: str, value: Any) -> Any:
    """Another library's GPU tensor as a Tensor. Only the caller's thread knows which stream it is on."""
    if isinstance(value, list | tuple) and value and is_on_device(value[0]):
        return [_borrowed(name, item) for item in value]
    if isinstance(value, np.ndarray | Tensor) or not is_on_device(value):
        return value
    tensor = Tensor(name=str(name))
    tensor.share_external_data(value)
    return tensor


def _copied(name: str, value: Any) -> Any:
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    if isinstance(slot := unwrap(value), HoldsObjects):
        return tensor_over(ObjectSlot(slot.name, slot.dtype, value.copy_to_cpu(), slot.lod), Tensor)
    if isinstance(value, Tensor):
        tensor = Tensor(name=value.name())
        tensor.copy_from(value)
        return tensor
    if isinstance(value, memoryview):
        return np.array(value)
    try:
        return copy.deepcopy(value)
    except Exception as error:
        raise ArgumentError(
            f"Input {brief(name)}, a {type(value).__name__}, cannot be copied ({brief(error)}). "
            "Pass a NumPy array, or copy=False and leave it unchanged until the request is done."
        ) from error
