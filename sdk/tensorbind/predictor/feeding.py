"""Inputs given all at once, to `run`, `predict` and `warmup`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tensorbind.errors import ArgumentError, UnknownNameError, suggestion
from tensorbind.graph.specs import TensorSpec
from tensorbind.predictor.inputs import InputSlot
from tensorbind.predictor.workspace import Workspace
from tensorbind.tensor.copying import copy_of
from tensorbind.tensor.lod import LoD
from tensorbind.tensor.region import Region
from tensorbind.tensor.shapes import MAX_RANK
from tensorbind.tensor.slot import Slot
from tensorbind.tensor.tensor import Tensor, unwrap

Inputs: TypeAlias = Mapping[str, Any] | Sequence[Any]
_Handle = TypeVar("_Handle")


def find(handles: Mapping[str, _Handle], name: str, role: str) -> _Handle:
    try:
        return handles[name]
    except (KeyError, TypeError):
        raise UnknownNameError(f"The predictor has no {role} {name!r}. {suggestion(name, handles)}") from None


def by_name(inputs: Inputs, names: list[str], required: list[str]) -> Mapping[str, Any]:
    """A list's Tensors go by their names if those are inputs' names, and anything else by position."""
    if isinstance(inputs, Mapping):
        return inputs
    if not isinstance(inputs, list | tuple):
        raise ArgumentError(
            f"The inputs are a {type(inputs).__name__}. Pass a list in the order {names}, or a dict by name."
        )
    named = {item.name(): item for item in inputs if isinstance(item, Tensor)}
    if len(named) == len(inputs) and named.keys() <= set(names):
        return named
    for order in names, required:
        if len(inputs) == len(order):
            return dict(zip(order, inputs, strict=True))
    raise ArgumentError(f"The model takes {len(names)} input(s), {names}, but the list has {len(inputs)}.")


def fill(
    slots: Mapping[str, InputSlot],
    inputs: Mapping[str, Any],
    workspace: Workspace,
    earlier: Iterable[str] = (),
) -> None:
    """Copy every input in, or if one is refused none. `earlier` names those that must not carry over."""
    accepted: list[tuple[InputSlot, Any, LoD | None]] = []
    for name, data in inputs.items():
        slot = slots[name] if name in slots else find(slots, name, "input")
        if type(data) is np.ndarray and data.dtype is slot.plain_dtype and data.shape == slot.host_shape:
            accepted.append((slot, data, None))  # It needs no check, and fits the memory that is there.
            continue
        workspace.state.is_draft = False  # So that it can be restored.
        if data is None and slot.spec.optional:
            accepted.append((slot, None, ()))
        else:
            if slot.spec.ragged and slot.spec.is_bindable and isinstance(data, list | tuple):
                sequences, data = data, packed(data, slot.spec)
                if data is not sequences:
                    slot.check_given(sequences)
            data = unwrap(data)
            accepted.append((slot, slot.accept(data), data.lod if isinstance(data, Slot) else ()))
    if len(accepted) > 1 and any(map(InputSlot.is_viewed, slots.values())):
        # Swapping two inputs' data would otherwise overwrite one before it is read.
        accepted = [(slot, _detached(value, slot), lod) for slot, value, lod in accepted]
    state = workspace.state
    try:
        if len(accepted) < len(slots):
            _reset(slots[name] for name in earlier if name not in inputs and slots[name].given_in_call)
        _store(accepted, workspace)
    except BaseException:  # Some are new and some are old, so no run may use them.
        for slot in [*(each[0] for each in accepted), *(slots[n] for n in earlier if slots[n].given_in_call)]:
            slot.replace(None)
        workspace.state = state
        raise


# These loops are apart from `fill`, because since Python 3.12 the end of a loop can lie outside its `try`.


def _reset(slots: Iterable[InputSlot]) -> None:
    for slot in slots:
        slot.reset()


def _store(accepted: list[tuple[InputSlot, Any, LoD | None]], workspace: Workspace) -> None:
    for slot, value, lod in accepted:
        if lod is None:
            workspace.guard.note_fill(slot)
            slot.host[...] = value
        elif value is None:
            slot.reset()
            continue
        else:
            slot.store(value)
        slot.given_in_call = True
        if lod or slot.lod_came_with_data:
            slot.set_lod(lod or ())
            slot.lod_came_with_data = bool(lod)


def _detached(value: Any, slot: InputSlot) -> Any:
    if isinstance(value, Region):
        return copy_of(value, value.place, slot.stream)
    return value.copy() if isinstance(value, np.ndarray) and value.base is not None else value


def packed(sequences: Sequence[Any], spec: TensorSpec) -> Any:
    """A list of sequences as a Tensor with their LoD. A list of rows is packed already."""
    first: Any = sequences
    depth = 0
    while isinstance(first, list | tuple) and first and depth <= MAX_RANK:
        first, depth = first[0], depth + 1
    # An empty list can only be an empty sequence.
    if not isinstance(first, list | tuple) and depth + np.ndim(first) <= len(spec.shape or ()):
        return sequences
    tensor = Tensor([0, *(size if type(size) is int else 0 for size in (spec.shape or ())[1:])], spec.dtype)
    tensor.set_name(spec.name)
    tensor.copy_from_sequences(sequences)
    return tensor
