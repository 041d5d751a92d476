"""PredictorPool: one model for many threads and tasks."""

import numbers
import operator
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, asynccontextmanager
from functools import partial
from typing import Any, NoReturn, Self, TypeAlias, TypeVar

from tensorbind.config.base import brief
from tensorbind.config.config import MAX_TIMEOUT
from tensorbind.errors import ArgumentError, ClosedError, IndexingError, QueueFullError, UsageError
from tensorbind.locks import SafeLock
from tensorbind.place import PlaceLike
from tensorbind.pool import mapping
from tensorbind.pool.batched_predictions import BatchedPredictions
from tensorbind.pool.dispatcher import Dispatcher
from tensorbind.pool.lease import Lease, check_can_wait, none_came_free
from tensorbind.pool.plan import plan, whole_number
from tensorbind.pool.snapshot import snapshot
from tensorbind.pool.work_item import WorkItem
from tensorbind.pool.worker import Prediction, call_on_loan
from tensorbind.predictor import Predictor
from tensorbind.predictor.predictor import ConfigLike, as_config

T = TypeVar("T")
Inputs: TypeAlias = Mapping[str, Any]
Outputs: TypeAlias = dict[str, Any]

MAX_QUEUE = 2**31
CLOSE_SECONDS = 5.0


class PredictorPool:
    """`size` predictors of one model behind one bounded queue. Any thread may call any method.

    `size` defaults to `Config.pool_size`, or else one member for each GPU or for each `Config.threads`
    cores. `devices` are assigned to the members round-robin. Members on one device share the weights, unless
    `share_weights` is False. `max_queue` bounds the requests that wait: by default 8 a member, or with
    `batching` two batches, and at least 64.

    With `batching`, requests that wait are joined into runs of up to `max_batch_size` rows, if the model's
    graph proves that no row can change another. `batching_obstacle()` says if it does not.
    """

    def __init__(
        self,
        config: ConfigLike,
        size: int | None = None,
        *,
        devices: Iterable[PlaceLike] | PlaceLike | None = None,
        max_queue: int | None = None,
        share_weights: bool = True,
        batching: bool = False,
        max_batch_size: int = 32,
    ) -> None:
        if not isinstance(batching, bool):
            raise ArgumentError(f"batching must be True or False, but it is {brief(batching)}.")
        self._max_batch_size = whole_number("max_batch_size", max_batch_size, 1, MAX_QUEUE)
        self._plan = plan(as_config(config), size, devices, share_weights)
        if max_queue is None:
            max_queue = max(64, (2 * self._max_batch_size if batching else 8) * len(self))
        max_queue = whole_number("max_queue", max_queue, 1, MAX_QUEUE)
        predictors = self._plan.load()
        self._has_state = bool(predictors[0].state_pairs())
        self._dispatcher = Dispatcher(predictors, max_queue)
        self._batched = (
            BatchedPredictions(self._dispatcher, predictors[0], self._max_batch_size) if batching else None
        )
        # Two callers that each held some of the members would wait for each other.
        self._gathering = SafeLock()
        weakref.finalize(self, self._dispatcher.stop_threads).atexit = False

    def size(self) -> int:
        """The number of members."""
        return len(self._plan.configs)

    __len__ = size

    def threads(self) -> int:
        """Each member's share of the threads."""
        return self._plan.threads

    def queued(self) -> int:
        """How many requests wait in the queue at this moment."""
        return len(self._dispatcher)

    def batching_obstacle(self) -> str | None:
        """Why each request runs alone, or None if those that wait are joined."""
        return "batching is off" if self._batched is None else self._batched.rules.obstacle

    def retrieve(self, index: int) -> Predictor:
        """Predictor `index`, for one thread of yours, as in Paddle. It is the same object every time.

        It shares the weights of that member, and the queue never uses it. The pool closes it.
        """
        if isinstance(index, bool) or not hasattr(index, "__index__") or not 0 <= index < len(self):
            raise IndexingError(f"The pool has predictors 0 to {len(self) - 1}, and none at {brief(index)}.")
        return self._dispatcher.retrieve(operator.index(index))

    def acquire(self, *, wait: float | None = None) -> AbstractContextManager[Predictor]:
        """Have a member to yourself for a `with` block. It starts with no inputs set and fresh state.

        It blocks until one is free, or raises QueueFullError after `wait` seconds. After the block the
        predictor and its handles raise ClosedError, and results that you hold stay valid.
        """
        return Lease(self._dispatcher, self._patience(wait), owner=self)

    def submit(
        self, inputs: Inputs, *, wait: float | None = None, timeout: float | None = None, copy: bool = True
    ) -> Future[Outputs]:
        """Queue `predict(inputs, timeout=timeout)`. The future's arrays are the caller's own.

        The inputs are copied before it returns; with `copy=False`, leave them unchanged until the future
        is done. It blocks while the queue is full, or raises QueueFullError after `wait` seconds.
        """
        return self.submit_call(self._prediction(inputs, timeout, copy), wait=wait)

    def submit_call(self, function: Callable[[Predictor], T], *, wait: float | None = None) -> Future[T]:
        """Queue `function(predictor)`, which has a member to itself. It blocks as `submit` does."""
        wait, item = self._patience(wait), self._work_item(function)
        try:
            self._dispatcher.enter(item)
            self._dispatcher.wait(item, wait)
            self._check_admitted(item)
        except BaseException:
            item.cancel()
            raise
        return item

    def predict(self, inputs: Inputs, *, wait: float | None = None, timeout: float | None = None) -> Outputs:
        """`Predictor.predict` on a free member, in the calling thread. One copy in; it blocks.

        In a pool that joins requests, it runs on a member's thread.
        """
        prediction = self._prediction(inputs, timeout, copy=False)
        if self._batched is not None and (item := self._batched.item(prediction, self)) is not None:
            return self._joined(item, self._patience(wait))
        results: Outputs = self._with_members(1, wait, lambda leases: leases[0].worker.perform(prediction))
        return results

    def map(
        self,
        requests: Iterable[Inputs],
        *,
        progress: bool = False,
        return_exceptions: bool = False,
        timeout: float | None = None,
        copy: bool = True,
    ) -> Iterator[Any]:
        """The outputs of each request, in order. It reads only a few requests ahead of what it has yielded.

        A failure is raised in its turn and ends the iteration, or with `return_exceptions` is yielded.
        `progress` draws a bar on stderr. Each request is copied as by `submit`.
        """
        self._check_batch(requests, Iterable)

        def start(inputs: Inputs) -> Future[Outputs]:
            check_can_wait(self._dispatcher)
            return self.submit(inputs, timeout=timeout, copy=copy)

        return mapping.ordered(start, requests, mapping.Options(self._window(), progress, return_exceptions))

    def warmup(self, inputs: Inputs | None = None, *, shapes: Any = None, runs: int = 3) -> None:
        """`Predictor.warmup` on every member. It blocks, and needs all the members at once."""
        self.for_each(lambda predictor: predictor.warmup(inputs, shapes=shapes, runs=runs))

    def for_each(self, function: Callable[[Predictor], T]) -> list[T]:
        """Call `function(predictor)` on every member, in the calling thread, once all of them are free.

        A thread that holds a member gets UsageError, since it would wait for itself.
        """
        check_can_wait(self._dispatcher, needed=len(self))

        def call_on_each(leases: list[Lease]) -> list[T]:
            return [function(predictor) for predictor in [lease.predictor() for lease in leases]]

        with self._gathering:
            return self._with_members(len(self), None, call_on_each, recorded=True)

    async def predict_async(
        self, inputs: Inputs, *, wait: float | None = None, timeout: float | None = None, copy: bool = True
    ) -> Outputs:
        """`submit`, awaited. Neither the run nor a full queue blocks the event loop."""
        return await self.call_async(self._prediction(inputs, timeout, copy), wait=wait)

    async def call_async(self, function: Callable[[Predictor], T], *, wait: float | None = None) -> T:
        """`submit_call`, awaited. Cancelling the task withdraws a call that has not started."""
        import asyncio

        wait, item = _seconds("wait", wait), self._work_item(function)
        try:
            self._dispatcher.enter(item)
            if wait is not None:
                await self._dispatcher.wait_async(item, wait)
                self._check_admitted(item)
            return await asyncio.wrap_future(item)
        finally:
            item.cancel()

    def map_async(
        self,
        requests: Iterable[Inputs] | AsyncIterable[Inputs],
        *,
        progress: bool = False,
        return_exceptions: bool = False,
        timeout: float | None = None,
        copy: bool = True,
    ) -> AsyncIterator[Any]:
        """`map` for `async for`. The requests may come from an asynchronous iterable."""
        self._check_batch(requests, Iterable | AsyncIterable)
        return mapping.ordered_async(
            lambda inputs: self.call_async(self._prediction(inputs, timeout, copy)),
            requests,
            mapping.Options(self._window(), progress, return_exceptions),
        )

    @asynccontextmanager
    async def acquire_async(self, *, wait: float | None = None) -> AsyncIterator[Predictor]:
        """`acquire` for `async with`. Use the predictor's `run_async` to keep the loop free."""
        lease = Lease(self._dispatcher, _seconds("wait", wait))
        try:
            await lease.take_async()
            yield lease.predictor()
            lease.end()
        except BaseException:  # Also for an interrupt inside the first `end`.
            lease.end()
            raise

    def close(self, timeout: float | None = CLOSE_SECONDS) -> None:
        """Take no more requests, and free the model. It blocks for at most `timeout` plus two seconds.

        Requests already taken get `timeout` seconds to finish, or with None as long as they need. The rest
        fail with ClosedError, and their runs are cancelled. An acquired member closes when its block ends.
        """
        self._dispatcher.close(_seconds("timeout", timeout))

    async def close_async(self, timeout: float | None = CLOSE_SECONDS) -> None:
        """`close`, without blocking the event loop."""
        import asyncio

        await asyncio.to_thread(self.close, timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(CLOSE_SECONDS if kind is None else 0)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await self.close_async(CLOSE_SECONDS if kind is None else 0)

    def __reduce__(self) -> NoReturn:
        raise UsageError("A PredictorPool cannot be pickled or copied. Send its Config and make another.")

    def __repr__(self) -> str:
        devices = list(dict.fromkeys(config.device for config in self._plan.configs))
        status = "closed" if self._dispatcher.closed else f"queued={self.queued()}"
        return f"<PredictorPool size={len(self)} threads={self.threads()} devices={devices} {status}>"

    def _with_members(
        self, count: int, wait: float | None, use: Callable[[list[Lease]], T], *, recorded: bool = False
    ) -> T:
        leases = [Lease(self._dispatcher, self._patience(wait)) for _ in range(count)]
        try:
            for lease in leases:
                lease.take(recorded=recorded)
            result = use(leases)
            for lease in leases:
                lease.end()
        except BaseException:  # Also for an interrupt inside the first `end`.
            for lease in leases:
                lease.end()
            raise
        return result

    def _joined(self, item: WorkItem[Outputs], wait: float | None) -> Outputs:
        item.waits_for_worker = True
        try:
            self._dispatcher.enter(item)
            if wait is not None:
                self._dispatcher.wait(item, wait)
                if item.cancel():
                    raise none_came_free(self._dispatcher, wait)
            elif not item.was_assigned:
                check_can_wait(self._dispatcher)
            return item.result()
        except BaseException:
            item.cancel()
            raise
        finally:
            del item  # The traceback of its error must not hold it.

    def _work_item(self, function: Callable[[Predictor], T]) -> WorkItem[T]:
        if (
            isinstance(function, Prediction)
            and self._batched
            and (item := self._batched.item(function, self))
        ):
            return item
        if not callable(function):
            raise ArgumentError(f"Expected a function of a predictor, but got {brief(function)}.")
        work: Any = function if isinstance(function, Prediction) else partial(call_on_loan, function)
        return WorkItem(self._dispatcher, work, owner=self)

    def _check_admitted(self, item: WorkItem[Any]) -> None:
        """Raise unless the item got into the queue, if only at the last moment."""
        if item.was_assigned or not self._dispatcher.withdraw(item, only_outside=True):
            return
        if isinstance(refusal := item.done() and item.exception(), ClosedError):
            raise refusal
        if not refusal:
            raise QueueFullError(
                f"The pool's queue is full: {self._dispatcher.queue.capacity:,} requests wait for "
                f"{len(self)} predictors. Try again later, or raise max_queue."
            )

    def _prediction(self, inputs: Inputs, timeout: float | None, copy: bool) -> Prediction:
        self._refuse_state()
        return Prediction(snapshot(inputs, deep=copy), timeout)

    def _refuse_state(self) -> None:
        if self._has_state:
            raise UsageError(
                "This model has state, and separate requests go to any member in any order. Run each "
                "stream inside `with pool.acquire() as predictor`, or as one function with submit_call."
            )

    def _check_batch(self, requests: object, kinds: Any) -> None:
        self._refuse_state()
        if isinstance(requests, Mapping) or not isinstance(requests, kinds):
            raise ArgumentError(
                f"map takes an iterable of requests, as in [{{'x': a}}, {{'x': b}}], not {brief(requests)}."
            )

    def _window(self) -> int:
        # Enough to keep every member busy while one request is slow, and to leave the queue to others.
        each = 3 if self.batching_obstacle() else 2 * self._max_batch_size
        return len(self) + min(each * len(self), self._dispatcher.queue.capacity)

    def _patience(self, wait: float | None) -> float | None:
        # A member that waits for its own pool without limit may be waiting for itself.
        return 0 if wait is None and self._dispatcher.is_own_thread() else _seconds("wait", wait)


def dispatcher_of(pool: PredictorPool) -> Dispatcher:
    """For a caller that queues requests of its own kind. It must keep the pool alive."""
    return pool._dispatcher


def _seconds(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) >= 0:
        raise ArgumentError(f"{name} must be None or seconds, 0 or more, but it is {brief(value)}.")
    return min(float(value), MAX_TIMEOUT)
