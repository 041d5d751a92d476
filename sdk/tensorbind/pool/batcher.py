"""The one batcher: a worker that comes free takes along the waiting requests that can share its run.

There is no batching delay. A request starts at once if a worker is free, so batches grow with the load and
only with the load.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from tensorbind.errors import RunCancelledError, RunTimeoutError
from tensorbind.pool.dispatcher import Dispatcher
from tensorbind.pool.feed import Feed
from tensorbind.pool.request_queue import Request

F = TypeVar("F", bound=Feed)
T = TypeVar("T")

# A sequence that is left for a later run adds about this share of a run's cost there.
_SHARE_OF_A_RUN = 0.3
# Where a run, or a hundred elements of one, take less, our own cost for each run outweighs any padding.
_COSTLY_SECONDS = 0.002


class Joinable(Request, Generic[F]):
    """A request that can run together with others."""

    feed: F
    batch: Sequence[Any] = ()
    """Once it has a worker: itself, and the requests that it took along and now answers for."""


class Batcher:
    """`run` is called on a worker's thread, with that worker's predictor and feeds of one key.

    `run_cost` is for a model that pads: what a run costs, in elements of padding.
    """

    def __init__(
        self, dispatcher: Dispatcher, run: Callable[[Any, list[Any]], Any], max_rows: int, run_cost: int = 0
    ) -> None:
        self._dispatcher = dispatcher
        self._run = run
        self._max_rows = max_rows
        self._most_padding = run_cost * _SHARE_OF_A_RUN
        self._is_costly = False

    def serve(self, first: Joinable[Any], predictor: Any) -> Any:
        """The work of a Joinable. It sets `first.batch`, and gives what `run` does."""
        first.batch = [first]
        if first.feed.key is not None:
            first.batch = [first, *self._dispatcher.take_along(lambda queued: self._pick(first, queued))]
        feeds, started = [request.feed for request in first.batch], time.thread_time()
        result = self._run(predictor, feeds)
        if first.feed.length:
            elements = sum(feed.length for feed in feeds) + self._most_padding / _SHARE_OF_A_RUN
            self._is_costly = time.thread_time() - started > _COSTLY_SECONDS * max(elements / 100, 1)
        return result

    def _pick(self, first: Joinable[Any], queued: list[Request]) -> list[Request]:
        key, room = first.feed.key, self._max_rows - first.feed.rows
        alike = [each for each in queued if isinstance(each, Joinable) and each.feed.key == key]
        if self._is_costly and first.feed.length:
            alike = _of_like_length(first.feed.length, alike, self._most_padding)
        picked: list[Request] = []
        for request in alike:
            if request.feed.rows <= room:
                room -= request.feed.rows
                picked.append(request)
        return picked


def _of_like_length(length: int, waiting: list[Joinable[Any]], most_padding: float) -> list[Joinable[Any]]:
    """Those that fill one padded run best, beside a sequence of `length`.

    Taking all would make several runs. Taking one run's worth answers those sooner, and lets more of each
    other length gather. Nobody starves, since a batch always begins with the oldest request.
    """
    near = [own for each in waiting if abs((own := each.feed.length) - length) < 3 * most_padding]

    def saving(width: int) -> float:
        return length - width + sum(most_padding - (width - n) for n in near if 0 <= width - n < most_padding)

    width = max({length, *(own for own in near if own > length)}, key=saving)
    return [each for each in waiting if 0 <= width - each.feed.length < most_padding]


def run_or_halve(
    batch: list[T], run: Callable[[list[T]], None], fail: Callable[[T, Exception], None]
) -> None:
    """Call `run` on the batch. If that raises, halve the batch until the requests at fault fail alone."""
    try:
        run(batch)
        return
    except Exception as error:
        # A cancellation is meant for all of them.
        if len(batch) == 1 or (
            isinstance(error, RunCancelledError) and not isinstance(error, RunTimeoutError)
        ):
            for each in batch:
                fail(each, error)
            return
    run_or_halve(batch[: len(batch) // 2], run, fail)
    run_or_halve(batch[len(batch) // 2 :], run, fail)
