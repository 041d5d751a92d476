"""One stream's inputs for a step: checked, and joined with those of others."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorbind.bounded import BoundedDict
from tensorbind.config.base import brief
from tensorbind.errors import ArgumentError, NotReadyError, ShapeError, TensorbindError
from tensorbind.graph.specs import TensorSpec
from tensorbind.predictor import feeding
from tensorbind.predictor.row_stepping import RowStepping
from tensorbind.predictor.rows import Row
from tensorbind.predictor.state.auto import real_tokens
from tensorbind.predictor.state.stepper import Span
from tensorbind.runtime.runner import Values
from tensorbind.tensor.copying import canonical_bools
from tensorbind.tensor.region import Region
from tensorbind.tensor.tensor import unwrap

_MOST_FORMS = 64


class Request(NamedTuple):
    values: dict[str, Any]
    span: Span | None
    key: Hashable
    """Requests can share a run only if this is equal."""


class RequestReader:
    def __init__(self, model: RowStepping) -> None:
        self._model, self._plan = model, model.stepper.plan
        self._state = {*model.stepper.hidden, *self._plan.fed_back().values()}
        self._slots = {name: slot for name, slot in model.inputs.items() if name not in self._state}
        self._required = [name for name, slot in self._slots.items() if not slot.spec.optional]
        self._axes = model.stepper.row_axes
        self._checked = BoundedDict[Hashable, list[str]](_MOST_FORMS)
        self._main = next(iter(self._plan.row_axes), None)
        objects = [
            slot.name
            for slot in (*self._slots.values(), *model.outputs.values())
            if not slot.spec.is_bindable
        ]
        self.obstacle = f"{objects[0]!r} is no tensor of numbers" if objects else self._plan.obstacle

    def specs(self, specs: Sequence[TensorSpec]) -> list[TensorSpec]:
        return [spec for spec in specs if spec.name not in self._state]

    def row_axes(self) -> dict[str, int]:
        """The axis of each input on which a stream must have one row."""
        return {
            name: axis
            for name, axis in self._axes.items()
            if axis is not None and name in self._slots and (name == self._main or not self.obstacle)
        }

    def read(self, stream: object, given: Mapping[str, Any], row: Row) -> Request:
        """Nothing is copied yet."""
        try:
            return self._read(given, row)
        except TensorbindError as error:
            error.args = (f"{stream}: {error}",)
            raise

    def joined(self, requests: Sequence[Request]) -> Values:
        """A copy of the inputs of requests that have one key, with a row for each."""
        feeds, maker = dict(requests[0].values), self._model.stepper.maker
        for name, first in feeds.items():
            if not self._slots[name].spec.is_bindable:
                continue
            axis = self._axes.get(name)
            if axis is not None and len(requests) > 1:
                first = np.concatenate([request.values[name] for request in requests], axis)
            feeds[name] = maker.copy_in(name, canonical_bools(first) if first.dtype == bool else first)
        return feeds

    def _read(self, given: Mapping[str, Any], row: Row) -> Request:
        if type(given) is not dict and not isinstance(given, Mapping):
            raise ArgumentError(f"Its inputs are a dict with the keys {self._required}, not {brief(given)}.")
        # Most steps bring arrays like those of the last, which need no second check.
        form = _form(given)
        if len(form) == len(given) and (shared := self._checked.get(form)) is not None:
            return Request(dict(given), None, (form, True, *[given[name].tobytes() for name in shared]))
        values = {}
        for name, data in given.items():
            slot = self._slots[name] if name in self._slots else feeding.find(self._slots, name, "input")
            if data is None and slot.spec.optional:
                continue
            value = slot.accept(data if type(data) is np.ndarray else unwrap(data))
            values[name] = value = self._model.on_host(value) if type(value) is Region else value
            axis = self._axes.get(name)
            if axis is not None and (name == self._main or not self.obstacle) and np.shape(value)[axis] != 1:
                raise ShapeError(
                    f"{slot.subject} has shape {list(np.shape(value))}, and a stream has a batch of one on "
                    f"its axis {axis}. Open a stream for each row."
                )
        for name in self._required:
            if name not in values:
                raise NotReadyError(f"Input {name!r} is not given. Each step needs {self._required}.")
        spans = real_tokens(self._model.stepper, values, (row,))
        # An input with no rows is the same for a whole run.
        shared = [] if self.obstacle else sorted(name for name in values if self._axes.get(name) is None)
        form = _form(values)
        if not self.obstacle and len(form) == len(values):
            self._checked.put(form, shared)
        key = form, spans is None, *[values[name].tobytes() for name in shared]
        return Request(values, spans[0] if spans else None, key)


def _form(inputs: Mapping[str, Any]) -> frozenset[Hashable]:
    return frozenset([(name, v.dtype, v.shape) for name, v in inputs.items() if type(v) is np.ndarray])
