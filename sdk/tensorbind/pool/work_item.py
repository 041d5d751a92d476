"""A function that waits for a worker, and the future of its result."""

from collections.abc import Callable, Generator
from concurrent.futures import InvalidStateError
from contextlib import suppress
from typing import Any, TypeVar

from tensorbind.futures import SafeFuture
from tensorbind.pool.dispatcher import Dispatcher
from tensorbind.pool.request_queue import Request
from tensorbind.predictor import Predictor

T = TypeVar("T")


class WorkItem(SafeFuture[T], Request):
    def __init__(self, dispatcher: Dispatcher, work: Callable[[Predictor], T] | None, owner: object) -> None:
        super().__init__()
        self._dispatcher: Dispatcher | None = dispatcher
        self.work = work
        # Keeps the pool, and so its threads, alive until the work is done.
        self._owner = owner

    def running(self) -> bool:
        return self.was_assigned and not self.done()

    def cancel(self) -> bool:
        # Only an item that has left the queue can be cancelled, so a worker never receives a cancelled one.
        try:
            self._cancel_if_waiting()
        except BaseException:
            self._cancel_if_waiting()
            raise
        return self.cancelled()

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio

        return asyncio.wrap_future(self).__await__()

    def succeed(self, result: T) -> None:
        self.set_result(result)

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self.set_exception(error)

    def release(self) -> None:
        """A future that the caller keeps must not keep the model."""
        self.work = self._owner = self._dispatcher = None

    def _cancel_if_waiting(self) -> None:
        dispatcher = self._dispatcher
        if dispatcher is not None and dispatcher.withdraw(self) and super().cancel():
            self.release()
            with suppress(RuntimeError):  # Another thread has done so.
                self.set_running_or_notify_cancel()
