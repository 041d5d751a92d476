"""A lock that an interrupt cannot leave held."""

import threading
from collections.abc import Callable


class SafeLock:
    """Re-entrant, for `with`. See Note [Interrupts].

    Python 3.14 can raise a signal's exception between a plain lock's `__enter__` and the block.
    """

    __slots__ = ("__exit__", "_lock")
    __exit__: Callable[..., None]

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self.__exit__ = self._lock.__exit__  # In C, where nothing can interrupt it.

    def __enter__(self) -> None:
        held: list[bool] = []
        try:
            held.extend(map(self._lock.acquire, (True,)))  # One call both takes it and notes that.
        except BaseException:
            if held:
                self._lock.release()
            raise
