"""One predictor, one thread at a time.

Note [Turns]. The guard refuses calls that overlap. But two threads can also take turns call by call, and
each then reads a result of the other's input. So the guard notes whose inputs have not been run and whose
outputs have not been read. When another thread replaces either, the one that lost it is told at its next
call. A predictor may still move between threads, and one thread may fill it for another to run. While one
thread alone uses it, that thread is the `owner_thread`, and there are no turns to track.

Note [Interrupts]. CPython raises a signal's exception, and switches threads, only on entering a function,
after a call into C, and at the end of a loop. So assignments with no call between them happen together or
not at all, and a `finally` that only assigns always completes. A plain lock cannot be used that way, because
the exception may come between `acquire()` and the `try`: use a SafeLock.
"""

import time
import weakref
from collections.abc import Callable, Iterable
from threading import get_ident
from typing import Any, Protocol, TypeVar

from tensorbind.bounded import BoundedDict
from tensorbind.errors import ClosedError, ConcurrentUseError, UsageError
from tensorbind.process import after_exit_handlers, after_fork, end_thread_if_exiting
from tensorbind.runtime.control import RunControl

_Result = TypeVar("_Result")

_CURE = "Give each thread its own predictor.clone(), or use a PredictorPool."
_MOST_THREADS_TRACKED = 1024
# How long the end of the program waits for a node to finish.
_EXIT_SECONDS = 60.0


class Used(Protocol):
    """What the guard notes on a slot: the thread that last filled it, and the run count at its last use."""

    name: str
    user: int
    used_at: int


class Guard:
    __slots__ = (
        "__weakref__",
        "_lost_inputs",
        "_lost_outputs",
        "_readers",
        "control",
        "inside",
        "obstacle",
        "owner_thread",
    )

    def __init__(self, control: RunControl) -> None:
        self.control = control
        # The thread that is in a call, or 0.
        self.inside = 0
        self.owner_thread = 0
        self.obstacle: Callable[[], UsageError] | None = None
        self.forget_turns()
        _guards.add(weakref.ref(self, _guards.discard))

    def call(self, action: Callable[[Any], _Result], argument: Any) -> _Result:
        """`action(argument)`, or raise if another thread is in a call. See Note [Interrupts]."""
        me, outer = get_ident(), self.inside
        try:
            self.inside = self.inside or me
            if self.inside != me or self.owner_thread != me:
                self._admit(me)
            return action(argument)
        finally:
            if self.inside == me != outer:
                self.inside = 0

    def _admit(self, me: int) -> None:
        end_thread_if_exiting()
        if self.inside != me:
            raise (self.obstacle or overlapping)()
        self.owner_thread = 0
        if (obstacle := self.obstacle) is not None:
            raise obstacle()

    def block(self, obstacle: Callable[[], UsageError]) -> None:
        """Refuse every call with this error, until `obstacle` is cleared."""
        self.obstacle, self.owner_thread = obstacle, 0

    def forget_turns(self) -> None:
        """The last user has given up what it had not run or read, so no thread has lost anything."""
        self._lost_inputs = BoundedDict[int, set[str]](_MOST_THREADS_TRACKED)
        self._lost_outputs = BoundedDict[int, set[str]](_MOST_THREADS_TRACKED)
        self._readers: set[int] = set()
        self.owner_thread = 0

    def note_fill(self, slot: Used) -> None:
        me, runs = self.inside, self.control.runs
        if not self.owner_thread:
            if slot.used_at == runs and slot.user != me:
                _note(self._lost_inputs, slot.user, [slot.name])
            self._lost_inputs.get(me, set()).discard(slot.name)
            self._lost_outputs.pop(me, None)
        slot.user, slot.used_at = me, runs

    def note_run(self, inputs: Iterable[Used], outputs: Iterable[Used]) -> None:
        """Call this before the run is counted, if there is no `owner_thread`."""
        me, runs = self.inside, self.control.runs
        if lost := self._lost_inputs.pop(me, None):
            raise ConcurrentUseError(
                f"Another thread replaced input {min(lost)!r} after this thread had filled it, so this run "
                f"would have used the other's data. {_CURE}"
            )
        self._lost_outputs.pop(me, None)
        fillers = {slot.user for slot in inputs if slot.used_at == runs}
        readers = (fillers or self._readers) | {me}
        unread = [slot.name for slot in outputs if slot.used_at != runs]
        for thread in self._readers - readers:
            _note(self._lost_outputs, thread, unread)
        self._readers = readers
        if readers == {me}:
            self.owner_thread = me

    def note_read(self, slot: Used) -> None:
        """Call this if there is no `owner_thread`."""
        if slot.name in (lost := self._lost_outputs.get(get_ident(), set())):
            lost.remove(slot.name)
            raise ConcurrentUseError(
                f"Another thread ran the predictor before this thread had read output {slot.name!r}, "
                f"so its result is gone. {_CURE}"
            )
        slot.used_at = self.control.runs


def _note(losses: BoundedDict[int, set[str]], thread: int, names: list[str]) -> None:
    if names:
        losses.put(thread, lost := losses.get(thread, set()))
        lost.update(names)


def overlapping() -> UsageError:
    return ConcurrentUseError(f"Another thread is using this predictor. {_CURE}")


def in_flight() -> UsageError:
    return ConcurrentUseError(
        "This predictor has a run_async() in flight. Wait for its result first, or use a clone() to overlap."
    )


def closed() -> UsageError:
    return ClosedError("The predictor is closed. Create a new one; results that you hold are still valid.")


def lease_ended() -> UsageError:
    return ClosedError(
        "This predictor was lent by a pool, and the loan has ended. Read the results before it ends, as "
        "with data() or copy_to_cpu(): those stay valid."
    )


def forked() -> UsageError:
    return ClosedError(
        "This predictor was created before a fork, and its threads did not survive it. "
        "Create a predictor in this process: a Config can be pickled and sent."
    )


# Not a WeakSet, which cannot be listed while another thread adds to it.
_guards: set[weakref.ref[Guard]] = set()


def _live_guards() -> list[Guard]:
    return [guard for reference in list(_guards) if (guard := reference())]


def _block_inherited_predictors() -> None:
    for guard in _live_guards():
        guard.block(forked)


def _stop_other_threads() -> None:
    """A thread that comes back from onnxruntime while the interpreter shuts down aborts the process."""
    deadline = time.monotonic() + _EXIT_SECONDS
    for guard in _live_guards():
        while guard.obstacle is not forked and time.monotonic() < deadline:
            guard.owner_thread = 0
            if not guard.inside and guard.obstacle is not in_flight:
                break
            guard.control.stop(guard.control.runs)
            time.sleep(0.001)


after_fork(_block_inherited_predictors)
after_exit_handlers(_stop_other_threads)
