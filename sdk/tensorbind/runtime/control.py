"""Stopping a run: on request, or at a time limit."""

import math
import threading
import time
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from tensorbind.errors import RunCancelledError, RunTimeoutError
from tensorbind.process import after_fork, end_thread_if_exiting, start_daemon


class RunControl:
    """One predictor's stop switch.

    A request names the run that it is for. onnxruntime's flag stays set, so a request that comes too late
    trips the next run, which `raise_if_stopped` then tells to start again.
    """

    __slots__ = ("_request", "options", "runs")

    def __init__(self, *options: Any) -> None:
        self.options = options
        self.runs = 0
        self._request: tuple[int, float | None] = (-1, None)

    def stop(self, run: int, time_limit: float | None = None) -> None:
        """Stop that run before its next node. Any thread may call this, and it does not block."""
        if run >= self._request[0]:
            self._request = run, time_limit
            for options in self.options:
                options.terminate = True

    def withdraw(self) -> None:
        """Forget any request, before work that is not counted as a run."""
        self._request = -1, None

    def raise_if_stopped(self) -> bool:
        """Raise if the present run was stopped. Otherwise, whether a request for an earlier one was set."""
        was_set = False
        for options in self.options:
            was_set |= options.terminate
            options.terminate = False
        run, time_limit = self._request
        if run != self.runs:
            return was_set
        end_thread_if_exiting()
        if time_limit is None:
            raise RunCancelledError("The run was cancelled. The predictor can run again.") from None
        raise RunTimeoutError(
            f"The run passed its time limit of {time_limit:g} s. Raise `timeout`, or use a smaller input."
        ) from None


class _Watchdog:
    """One thread that stops overdue runs. It is woken only for a deadline earlier than its next look.

    It shares no lock with the runs, so a run costs it nothing and an interrupted one cannot block it.
    """

    def __init__(self) -> None:
        self._deadlines: dict[RunControl, tuple[float, int, float]] = {}
        self._wakeups: SimpleQueue[float] = SimpleQueue()
        self._next_look = math.inf
        self._thread: threading.Thread | None = None

    def watch(self, control: RunControl, time_limit: float) -> None:
        deadline = time.monotonic() + time_limit
        self._deadlines[control] = deadline, control.runs, time_limit
        if deadline < self._next_look:
            if self._thread is None:
                self._thread = start_daemon("tensorbind-timeouts", self._patrol)
            self._wakeups.put(deadline)

    def forget(self, control: RunControl) -> None:
        self._deadlines.pop(control, None)

    def _patrol(self) -> None:
        next_look = math.inf
        while True:
            # The look stays planned after its run has ended, so that the runs that follow need not wake it.
            with suppress(Empty):
                wait = min(max(next_look - time.monotonic(), 0), threading.TIMEOUT_MAX)
                next_look = min(next_look, self._wakeups.get(timeout=wait))
            self._next_look = math.inf  # A run that the next line misses now wakes it.
            now = time.monotonic()
            self._next_look = next_look = min(
                self._stop_overdue(now), next_look if next_look > now else math.inf
            )

    def _stop_overdue(self, now: float) -> float:
        """Gives the earliest deadline that is still to come."""
        earliest = math.inf
        for control, (deadline, run, time_limit) in self._deadlines.copy().items():
            if deadline > now:
                earliest = min(earliest, deadline)
            elif run == control.runs:
                control.stop(run, time_limit)
        return earliest


watchdog = _Watchdog()
after_fork(lambda: _Watchdog.__init__(watchdog))
