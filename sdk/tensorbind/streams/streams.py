"""Streams: each has a row of state of its own, and any of them share a run."""

import itertools
import logging
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, NoReturn, Self, TypeVar

import numpy as np

from tensorbind.config.base import brief
from tensorbind.errors import ArgumentError, ClosedError, ConfigError, ShapeError, UsageError
from tensorbind.graph.specs import TensorSpec
from tensorbind.predictor.predictor import ConfigLike, Predictor, create_predictor
from tensorbind.predictor.row_stepping import RowStepping
from tensorbind.predictor.rows import FRESH, Row, Rows, truncated
from tensorbind.state.saved import SavedState
from tensorbind.streams.requests import Request, RequestReader

_Result = TypeVar("_Result")
_logger = logging.getLogger("tensorbind")


class Stream:
    """One sequence of steps, with a state that no other stream can change. `Streams.open` makes it."""

    def __init__(self, owner: "Streams", number: int) -> None:
        self._owner, self._number = owner, number
        # Any thread may end a stream at any time, so its owner is only told.
        self._end = weakref.finalize(self, owner._ended.append, number)
        self._end.atexit = False

    def length(self) -> int:
        """The tokens in its cache. It is 0 for a model whose state has no length."""
        return self._owner._with_row(self, lambda row: row.length)

    def get_state(self) -> SavedState:
        """A copy of its state, with a batch of one, which the caller owns and may pickle. Blocks."""
        return self._owner._with_row(self, lambda row: self._owner._model.stepper.saved((row,)))

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Copy in a state with a batch of one, from a stream or a Predictor."""
        self._owner._change(self, lambda _: self._owner._model.stepper.restored(state))

    def truncate(self, length: int) -> None:
        """Keep the first `length` tokens of its cache. Nothing is copied."""
        self._owner._change(self, lambda row: truncated(self._owner._plan.pieces, (row,), length))

    def fork(self) -> "Stream":
        """A new stream with the same state. A cache is copied only when both go on."""
        return self._owner._with_row(self, self._owner._open)

    def close(self) -> None:
        """Give its memory to later streams. It does not block, and dropping the stream does the same."""
        self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise UsageError("A stream cannot be pickled or copied. Send its get_state(), or call fork().")

    def __repr__(self) -> str:
        return f"Stream({self._number}{'' if self._end.alive else ', closed'})"


class Streams:
    """Steps any of its streams together, for one thread at a time.

    `config` must have `state`. Given a Predictor, it shares that one's weights, and leaves its state alone.
    """

    def __init__(self, config: ConfigLike | Predictor) -> None:
        predictor = config.clone() if isinstance(config, Predictor) else create_predictor(config)
        if not predictor.state_pairs():
            raise ConfigError("Streams needs a model with state. Give Config(model, state='auto').")
        self._predictor, self._model = predictor, RowStepping(predictor)
        self._plan, self._reader = self._model.stepper.plan, RequestReader(self._model)
        self._rows: dict[int, Row] = {}
        self._ended, self._numbers = deque[int](), itertools.count(1)
        if obstacle := self.batching_obstacle():
            _logger.warning("The streams are stepped one by one, because %s.", obstacle)

    def batching_obstacle(self) -> str | None:
        """Why streams are stepped one by one, or None if they share runs."""
        return self._reader.obstacle

    def input_specs(self) -> list[TensorSpec]:
        """What a step takes for each stream. Inputs that are made or held are `optional`."""
        return self._reader.specs(self._predictor.input_specs())

    def output_specs(self) -> list[TensorSpec]:
        return self._reader.specs(self._predictor.output_specs())

    def stats(self) -> dict[str, int]:
        """As `Predictor.stats`. `runs` counts the steps."""
        return self._predictor.stats()

    def open(self) -> Stream:
        """A stream with the initial state. It takes no memory until its first step."""
        return self._model.call(partial(self._open, FRESH))

    def step(
        self, inputs: Mapping[Stream, Mapping[str, Any]], *, timeout: float | None = None
    ) -> dict[Stream, dict[str, Any]]:
        """Run one step of these streams, and give each one's outputs as arrays that the caller owns. Blocks.

        Each stream's inputs have a batch of one, and are copied. If it raises, no stream has changed.
        """
        if not isinstance(inputs, Mapping):
            raise ArgumentError(
                f"step() takes a dict, as in {{stream: {{'x': array}}}}, not {brief(inputs)}."
            )
        return self._model.run(partial(self._step, inputs), timeout)

    def cancel(self) -> None:
        """Make the step in progress, if any, raise RunCancelledError. Any thread may call it."""
        self._predictor.cancel()

    def close(self) -> None:
        """Free the model and every stream's state."""
        self._predictor.close()
        self._rows = {}
        self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        """The number of open streams."""
        return len(self._rows.keys() - set(self._ended.copy()))

    def __bool__(self) -> bool:
        return True

    def _open(self, row: Row) -> Stream:
        self._forget_ended()
        stream = Stream(self, next(self._numbers))
        self._rows[stream._number] = row
        return stream

    def _forget_ended(self) -> None:
        while self._ended:
            self._rows.pop(self._ended[0], None)
            self._ended.popleft()

    def _row(self, stream: Stream) -> Row:
        if not isinstance(stream, Stream) or stream._owner is not self:
            raise ArgumentError(f"{brief(stream)} is not one of these streams. Use what open() gave.")
        if not stream._end.alive:
            raise ClosedError(
                f"{stream} cannot be used. Open another, with set_state() to go on from a copy."
            )
        return self._rows[stream._number]

    def _with_row(self, stream: Stream, action: Callable[[Row], _Result]) -> _Result:
        return self._model.call(lambda: action(self._row(stream)))

    def _change(self, stream: Stream, change: Callable[[Row], Rows]) -> None:
        def apply(row: Row) -> None:
            if len(rows := change(row)) != 1:
                raise ShapeError(f"A stream's state has one row, and this has {len(rows)}. Give one of them.")
            self._rows[stream._number] = rows[0]

        self._with_row(stream, apply)

    def _step(self, inputs: Mapping[Stream, Mapping[str, Any]]) -> dict[Stream, dict[str, Any]]:
        self._forget_ended()
        stepper, groups = self._model.stepper, dict[Hashable, list[tuple[Stream, Request]]]()
        for stream, given in inputs.items():
            row = self._row(stream)
            request = self._reader.read(stream, given, row)
            key = stream if self._reader.obstacle else (request.key, stepper.store.key(row))
            groups.setdefault(key, []).append((stream, request))
        places = {number: at for at, number in enumerate(self._rows)}
        rows, results = tuple(self._rows.values()), dict[Stream, dict[str, Any]]()
        for group in groups.values():
            # In the order in which they lie, which spares the state a copy.
            group.sort(key=lambda each: rows[places[each[0]._number]].place)
            streams, requests = zip(*group, strict=True)
            chosen = [places[stream._number] for stream in streams]
            spans = None if requests[0].span is None else [request.span for request in requests]
            outputs, rows = stepper.step(rows, chosen, self._reader.joined(requests), spans)
            results.update(zip(streams, self._split(outputs, len(group)), strict=True))
        ordered = {stream: results[stream] for stream in inputs}
        self._rows = dict(zip(places, stepper.store.tidied(rows), strict=True))
        return ordered

    def _split(self, outputs: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
        """Copies, since a view would show the other streams' results through its base."""
        parts: list[dict[str, Any]] = [{} for _ in range(count)]
        for name, value in outputs.items():
            if count == 1:
                parts[0][name] = self._model.copy_of(name, value)
                continue
            axis, whole = self._model.stepper.row_axes[name] or 0, self._model.on_host(value)
            by_row = np.expand_dims(np.moveaxis(whole, axis, 0), axis + 1)
            for part, row in zip(parts, by_row, strict=True):
                part[name] = row.copy()
        return parts
