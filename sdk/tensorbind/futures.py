"""A Future that survives Ctrl-C in the thread that waits for it."""

from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from tensorbind.locks import SafeLock

_Result = TypeVar("_Result")


class _Condition(SafeLock):
    """What Future needs of a Condition."""

    __slots__ = ("acquire", "release", "sleepers")

    def __init__(self) -> None:
        super().__init__()
        self.acquire, self.release = self._lock.acquire, self._lock.release
        self.sleepers: set[SimpleQueue[None]] = set()

    def notify_all(self) -> None:
        for sleeper in list(self.sleepers):
            sleeper.put(None)

    def wait(self, timeout: float | None) -> None:
        """SafeFuture has waited already, outside the lock."""


class SafeFuture(Future[_Result]):
    """An exception inside a plain Future's `result` or `done` can leave it locked, and hang its worker."""

    _condition: Any

    def __init__(self) -> None:
        super().__init__()
        self._condition = _Condition()

    def result(self, timeout: float | None = None) -> _Result:
        try:
            self._sleep(timeout)
            return super().result()
        finally:
            del self  # The traceback of the error that it holds must not hold it in turn.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._sleep(timeout)
        return super().exception()

    def _sleep(self, timeout: float | None) -> None:
        sleeper: SimpleQueue[None] = SimpleQueue()
        try:
            self._condition.sleepers.add(sleeper)
            if not self.done():
                sleeper.get(timeout=None if timeout is None else max(timeout, 0))
        except Empty:
            pass
        finally:
            self._condition.sleepers.discard(sleeper)
