"""The state of each client's sequence, and the order of its steps."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tensorbind.config.base import brief
from tensorbind.serving.failures import RequestError, Status
from tensorbind.serving.protocol.messages import SequenceStep
from tensorbind.serving.scheduling.job import Job


@dataclass(slots=True)
class _Sequence:
    steps: deque[tuple[Job, SequenceStep]] = field(default_factory=deque)
    """The step that is with the scheduler, then those behind it."""
    open: bool = True
    forgotten: bool = False
    begun: bool = False
    """Whether a start has succeeded, and no end since."""
    start_failed: bool = False
    """Whether the steps in hand follow a start that failed, and so have no state to continue."""
    state: Any = None
    state_bytes: int = 0
    expiry: asyncio.TimerHandle | None = None


class Sequences:
    """Hands the steps of a sequence to `run` one at a time. Only the event loop's thread touches it."""

    def __init__(
        self,
        run: Callable[[Job], None],
        on_end: Callable[[], None],
        *,
        most: int,
        most_bytes: int,
        idle_seconds: float,
    ) -> None:
        self._run = run
        self._on_end = on_end
        self._most, self._most_bytes, self._idle_seconds = most, most_bytes, idle_seconds
        self._table: dict[int | str, _Sequence] = {}
        self._bytes = 0
        self.waiting = 0

    def __len__(self) -> int:
        return len(self._table)

    def is_open(self, sequence_id: int | str) -> bool:
        sequence = self._table.get(sequence_id)
        return sequence is not None and sequence.open and not sequence.forgotten

    def submit(self, job: Job) -> None:
        step = job.step = job.request.sequence
        if step is None:
            raise RequestError(
                "The model keeps state, so each request needs a sequence_id, and the first sequence_start."
            )
        if not step.start and not self.is_open(step.id):
            raise RequestError(
                f"Sequence {brief(step.id)} is not open: it never started, has ended, or was idle for "
                f"{self._idle_seconds:g} s. Begin again with sequence_start."
            )
        if step.id not in self._table and len(self._table) >= self._most:
            raise RequestError(
                f"The model has max_sequences, {self._most:,}, open. End one or try again.",
                Status.UNAVAILABLE,
            )
        sequence = self._table.setdefault(step.id, _Sequence())
        if sequence.expiry:
            sequence.expiry.cancel()
        sequence.open = not step.end
        sequence.steps.append((job, step))
        if len(sequence.steps) == 1:
            self._start(sequence)
        else:
            self.waiting += 1

    def end_all(self) -> None:
        for sequence_id in list(self._table):
            self.forget(sequence_id)

    def forget(self, sequence_id: int | str) -> None:
        """Drop a sequence, if there is one, once the steps that were accepted have run."""
        if sequence := self._table.get(sequence_id):
            sequence.forgotten = True
            if not sequence.steps:
                self._drop(sequence_id)

    def _start(self, sequence: _Sequence) -> None:
        job, step = sequence.steps[0]
        job.state = None if step.start else sequence.state
        job.on_settled = lambda: self._settled(sequence)
        if sequence.start_failed and not step.start:
            job.outcome = RequestError(
                f"Sequence {brief(step.id)} is not open, as its start failed. Begin again."
            )
        self._run(job)

    def _settled(self, sequence: _Sequence) -> None:
        job, step = sequence.steps.popleft()
        growth = job.state_bytes - sequence.state_bytes
        if not step.end and growth > 0 and self._bytes + growth > self._most_bytes:
            job.outcome = RequestError(
                f"The step would take the model's sequences past max_state_bytes, {self._most_bytes:,}. "
                "It had no effect. End a sequence or try again.",
                Status.UNAVAILABLE,
            )
        failed = isinstance(job.outcome, RequestError)
        if not failed:
            self._keep(sequence, job.state, job.state_bytes)
            sequence.begun = not step.end
        sequence.start_failed = bool(sequence.steps) and (failed if step.start else sequence.start_failed)
        job.state = None
        if sequence.steps:
            self.waiting -= 1
            self._start(sequence)
        elif sequence.forgotten or not sequence.begun:
            self._drop(step.id)
        else:
            # A step that failed can be sent again, the last one too.
            sequence.open = True
            sequence.expiry = job.future.get_loop().call_later(self._idle_seconds, self._drop, step.id)

    def _keep(self, sequence: _Sequence, state: Any, size: int) -> None:
        self._bytes += size - sequence.state_bytes
        sequence.state, sequence.state_bytes = state, size

    def _drop(self, sequence_id: int | str) -> None:
        sequence = self._table.pop(sequence_id)
        if sequence.expiry:
            sequence.expiry.cancel()
        self._keep(sequence, None, 0)
        self._on_end()
