"""One predictor, one thread at a time.

Note [Turns]. The lock refuses calls that overlap. But two threads can also take turns call by call, and
each then reads a result of the other's input. So the guard notes whose inputs have not been run and whose
outputs have not been read. When another thread replaces either, the one that lost it is told at its next
call. A predictor may still move between threads, and one thread may fill it for another to run.

Note [Fast paths]. While one thread alone uses the predictor it is `owner_thread`, and has no turns to track.
`steady` is then the last run, ready to repeat, and the one before it if the two alternate between buffers.
Whatever would change their bindings clears it.
"""

import os
import threading
import weakref
from collections.abc import Callable, Iterable
from threading import get_ident
from typing import TYPE_CHECKING

from tensorbind.errors import ClosedError, ConcurrentUseError, UsageError
from tensorbind.runtime.control import RunControl

if TYPE_CHECKING:
    from tensorbind.predictor.handle import Handle
    from tensorbind.predictor.steady import BoundRun

_CURE = "Give each thread its own predictor.clone(), or use a PredictorPool."
_MOST_THREADS_TRACKED = 1024


class Guard:
    """The state that a predictor and its handles share. `with guard:` admits one thread, or raises."""

    __slots__ = (
        "__weakref__",
        "_lost_inputs",
        "_lost_outputs",
        "_readers",
        "acquire",
        "control",
        "handles",
        "has_result",
        "obstacle",
        "owner_thread",
        "release",
        "steady",
    )

    def __init__(self, control: RunControl) -> None:
        lock = threading.RLock()
        self.acquire = lock.acquire
        self.release = lock.release
        self.control = control
        # Weak, so that dropping a predictor frees its memory at once.
        self.handles: weakref.WeakValueDictionary[int, Handle] = weakref.WeakValueDictionary()
        self.has_result = False
        self.obstacle: Callable[[], UsageError] | None = None
        self.owner_thread = 0
        self.steady: tuple[BoundRun, BoundRun | None] | None = None
        self._readers: set[int] = set()
        self._lost_inputs: dict[int, set[str]] = {}
        self._lost_outputs: dict[int, set[str]] = {}
        _guards.add(self)

    def __enter__(self) -> None:
        if not self.acquire(False):
            raise overlapping() if self.obstacle is None else self.obstacle()
        if self.owner_thread != get_ident():
            self.owner_thread = 0
            if (obstacle := self.obstacle) is not None:
                self.release()
                raise obstacle()

    def __exit__(self, *_: object) -> None:
        self.release()

    def block(self, obstacle: Callable[[], UsageError]) -> None:
        """Refuse every call with this error, until `obstacle` is cleared."""
        self.obstacle = obstacle
        self.owner_thread = 0
        self.steady = None

    def forget_turns(self) -> None:
        """The last user has given up what it had not run or read, so no thread has lost anything."""
        self._lost_inputs.clear()
        self._lost_outputs.clear()
        self._readers = set()
        self.owner_thread = 0
        for handle in list(self.handles.values()):
            handle._used_at = -1

    def note_fill(self, handle: "Handle") -> None:
        me, runs = get_ident(), self.control.runs
        if not self.owner_thread:
            if handle._used_at == runs and handle._user != me:
                _note(self._lost_inputs, handle._user, [handle._name])
            self._lost_inputs.get(me, set()).discard(handle._name)
            self._lost_outputs.pop(me, None)
        handle._user, handle._used_at, handle._given_in_call = me, runs, False

    def note_run(self, inputs: Iterable["Handle"], outputs: Iterable["Handle"]) -> None:
        """Call this before the run is counted."""
        if self.owner_thread:
            return
        me, runs = get_ident(), self.control.runs
        if lost := self._lost_inputs.pop(me, None):
            raise ConcurrentUseError(
                f"Another thread replaced input {min(lost)!r} after this thread had filled it, so this run "
                f"would have used the other's data. {_CURE}"
            )
        self._lost_outputs.pop(me, None)
        fillers = {handle._user for handle in inputs if handle._used_at == runs}
        readers = (fillers or self._readers) | {me}
        unread = [handle._name for handle in outputs if handle._used_at != runs]
        for thread in self._readers - readers:
            _note(self._lost_outputs, thread, unread)
        self._readers = readers
        if readers == {me}:
            self.owner_thread = me

    def note_read(self, handle: "Handle") -> None:
        if not self.owner_thread and handle._name in (lost := self._lost_outputs.get(get_ident(), set())):
            lost.remove(handle._name)
            raise ConcurrentUseError(
                f"Another thread ran the predictor before this thread had read output {handle._name!r}, "
                f"so its result is gone. {_CURE}"
            )
        handle._used_at = self.control.runs


def _note(losses: dict[int, set[str]], thread: int, names: list[str]) -> None:
    if names:
        losses.setdefault(thread, set()).update(names)
        if len(losses) > _MOST_THREADS_TRACKED:
            del losses[next(iter(losses))]


def overlapping() -> UsageError:
    return ConcurrentUseError(f"Another thread is using this predictor. {_CURE}")


def in_flight() -> UsageError:
    return ConcurrentUseError(
        "This predictor has a run_async() in flight. Wait for its result first, or use a clone() to overlap."
    )


def closed() -> UsageError:
    return ClosedError("The predictor is closed. Create a new one; results that you hold are still valid.")


def forked() -> UsageError:
    return ClosedError(
        "This predictor was created before a fork, and its threads did not survive it. "
        "Create a predictor in this process: a Config can be pickled and sent."
    )


_guards: weakref.WeakSet[Guard] = weakref.WeakSet()


def _block_inherited_predictors() -> None:
    for guard in list(_guards):
        guard.block(forked)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_block_inherited_predictors)
