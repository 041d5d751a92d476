"""A pool's `predict` requests, for a pool that joins them."""

import logging
from concurrent.futures import InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tensorbind.dtypes import Array, DataType
from tensorbind.errors import TensorbindError
from tensorbind.graph.specs import TensorSpec
from tensorbind.pool.batcher import Batcher, Joinable, run_or_halve
from tensorbind.pool.dispatcher import Dispatcher
from tensorbind.pool.feed import Feed, fill_joined
from tensorbind.pool.joining import JoinRules, parts_of
from tensorbind.pool.work_item import WorkItem
from tensorbind.pool.worker import Prediction
from tensorbind.predictor import Predictor
from tensorbind.predictor.feeding import packed
from tensorbind.predictor.formatted import check_given
from tensorbind.predictor.loan import reset_for_reuse
from tensorbind.tensor import Tensor
from tensorbind.tensor.convert import to_array

_logger = logging.getLogger("tensorbind")


@dataclass(slots=True, eq=False, kw_only=True)
class _PredictionFeed(Feed):
    prediction: Prediction
    outcome: dict[str, Any] | Exception | None = None


class _Item(WorkItem[dict[str, Any]], Joinable[_PredictionFeed]):
    def succeed(self, result: object) -> None:
        for item in self.batch:
            outcome, item.feed.outcome = item.feed.outcome, None
            with suppress(InvalidStateError):  # The pool has closed.
                item.set_exception(outcome) if isinstance(outcome, Exception) else item.set_result(outcome)

    def fail(self, error: BaseException) -> None:
        for item in self.batch or [self]:
            WorkItem.fail(item, error)

    def release(self) -> None:
        batch, self.batch = self.batch or [self], ()
        for item in batch:
            WorkItem.release(item)
            item.feed = Feed({}, {})  # A future that the caller keeps must not keep the inputs.


class BatchedPredictions:
    def __init__(self, dispatcher: Dispatcher, predictor: Predictor, max_rows: int) -> None:
        self._dispatcher, self._formats = dispatcher, predictor.config().inputs
        self._outputs = {spec.name: spec for spec in predictor.output_specs()}
        self.rules = JoinRules(predictor, self._outputs)
        self._batcher = Batcher(dispatcher, self._run, max_rows, self.rules.run_cost)
        if self.rules.obstacle:
            _logger.warning("The pool runs each request alone, as %s.", self.rules.obstacle)

    def item(self, prediction: Prediction, owner: object) -> WorkItem[Any] | None:
        """The prediction as a request that can be joined, or None if it must run alone."""
        if self.rules.obstacle:
            return None
        feed = _PredictionFeed({}, {}, prediction=prediction)
        try:
            for name, value in prediction.inputs.items():
                if (spec := self.rules.specs.get(name)) is None or not _add(feed, spec, value):
                    return None
                if name in self._formats:
                    check_given(spec, self._formats[name], value)
        except TensorbindError:  # Its own run will raise that.
            return None
        self.rules.measure(feed)
        if feed.key is None or not isinstance(prediction.timeout, int | float | None):
            return None
        feed.key = feed.key, repr(prediction.timeout)
        item = _Item(self._dispatcher, None, owner)
        item.feed, item.work = feed, partial(self._batcher.serve, item)
        return item

    def _run(self, predictor: Predictor, feeds: list[_PredictionFeed]) -> None:
        run_or_halve(feeds, partial(self._run_together, predictor), _fail)

    def _run_together(self, predictor: Predictor, feeds: list[_PredictionFeed]) -> None:
        if len(feeds) == 1:
            feeds[0].outcome = feeds[0].prediction(predictor)
            return
        try:
            fill_joined(predictor, feeds, self.rules.shared, [])
            predictor.run(timeout=feeds[0].prediction.timeout)
            results: list[dict[str, Any]] = [{} for _ in feeds]
            for name, spec in self._outputs.items():
                handle = predictor.get_output_handle(name)
                whole = (
                    handle.copy_to_cpu() if handle.place().is_cuda or not spec.is_bindable else handle.data()
                )
                for result, part in zip(
                    results, parts_of(handle, whole, feeds, ragged=spec.ragged), strict=True
                ):
                    result[name] = np.array(part)  # A view would show the other callers' rows.
        finally:
            reset_for_reuse(predictor)
        for feed, result in zip(feeds, results, strict=True):
            feed.outcome = result


def _fail(feed: _PredictionFeed, error: Exception) -> None:
    feed.outcome = error


def _add(feed: Feed, spec: TensorSpec, value: Any) -> bool:
    """Add an input as `predict` would read it. False if only `predict` itself can."""
    lod: Any = ()
    if spec.ragged and spec.is_bindable and isinstance(value, list | tuple):
        value = packed(value, spec)
    if isinstance(value, Tensor):
        if value.place().is_cuda or not spec.is_bindable or value.storage_shape() != value.shape():
            return False
        value, lod = value.data(), value.lod()
    if len(lod) != spec.ragged or (lod and lod[0][-1] != len(value)):
        return False
    if spec.dtype is DataType.STRING:
        if type(value) is not np.ndarray or not all(isinstance(item, str) for item in value.flat):
            return False
        array: Array = value.astype(object, copy=False)
    else:
        array = to_array(value, spec.dtype, spec.name)
    feed.inputs[spec.name] = array
    if lod:
        feed.lods[spec.name] = np.array(lod[0])
    return True
