"""The members and their line: handing in tickets, and closing."""

import atexit
import math
import os
import threading
import time
import weakref
from concurrent.futures import Future
from typing import Any

from tensorbind.errors import ClosedError, QueueFullError
from tensorbind.pool.request_queue import CLOSED, RequestQueue, WorkItem
from tensorbind.pool.worker import Worker, on_pool_thread, try_closing
from tensorbind.predictor import Predictor

# How long a cancelled run gets to notice. onnxruntime looks between one operator and the next.
STOP_SECONDS = 2.0
_POLL_SECONDS = 0.02

_open: "weakref.WeakSet[Dispatcher]" = weakref.WeakSet()


class Dispatcher:
    def __init__(self, predictors: list[Predictor], max_queue: int) -> None:
        self.line = RequestQueue(len(predictors), max_queue)
        self.members = [Worker(index, predictor, self.line) for index, predictor in enumerate(predictors)]
        self._retrieved: dict[int, Predictor] = {}
        self._retrieving = threading.Lock()
        self._process = os.getpid()
        _open.add(self)

    @property
    def inherited(self) -> bool:
        """Whether this process is a fork of the one that has the threads."""
        return os.getpid() != self._process

    def check_process(self) -> None:
        if self.inherited:
            raise ClosedError(
                "This pool belongs to the process that this one was forked from. "
                "Make a PredictorPool in each process."
            )

    def retrieve(self, index: int) -> Predictor:
        """A lasting clone of a member. The member itself would be refilled under its user by the queue."""
        self.check_process()
        with self._retrieving:
            if self.line.closed:
                raise ClosedError(CLOSED)
            if index not in self._retrieved:
                self._retrieved[index] = self.members[index].clone()
            return self._retrieved[index]

    def lend_idle(self) -> Worker | None:
        """A free member, to be released afterwards. It spares the cost of a ticket."""
        self.check_process()
        if (index := self.line.take_idle()) is None:
            return None
        self.members[index].lent = True
        return self.members[index]

    def hand_in(self, ticket: WorkItem[Any]) -> Future[None] | None:
        """Start or queue a ticket. If the queue is full, the future of its getting in."""
        self.check_process()
        place = self.line.enter(ticket)
        if not isinstance(place, int):
            return place
        self.members[place].serve(ticket)
        return None

    def give_up_on_room(self, ticket: WorkItem[Any]) -> None:
        """Raise QueueFullError, unless the ticket got in at the last moment."""
        if self.line.withdraw(ticket, only_outside=True):
            raise QueueFullError(
                f"The pool's queue is full: {self.line.capacity:,} requests wait for {len(self.members)} "
                "predictors. Try again later, or raise max_queue."
            )

    def end_loan(self, ticket: WorkItem[int]) -> None:
        """Give back the member that was lent or is on its way, or stop waiting for one."""
        if not self.inherited and not ticket.cancel():
            ticket.add_done_callback(self._take_back)

    def _take_back(self, ticket: Future[int]) -> None:
        if ticket.exception() is None:
            self.members[ticket.result()].release()

    def close(self, timeout: float | None) -> None:
        """Take no more work, give what was taken `timeout` seconds, then fail and cancel the rest."""
        if self.inherited:
            return
        for index in self.line.close():
            self.members[index].retire()
        # A member cannot wait for itself. The queue drains, and each member retires after it.
        if on_pool_thread(self.line):
            return
        try:
            self._wait(timeout)
        finally:
            self._stop()

    def _finished_within(self, seconds: float) -> bool:
        """Whether all is closed by then. A lent member counts only while requests wait behind it."""
        with self._retrieving:
            self._retrieved = {key: each for key, each in self._retrieved.items() if not try_closing(each)}
        waiting = len(self.line) > 0
        busy = [each for each in self.members if not each.retired.is_set() and (waiting or not each.lent)]
        if busy:
            busy[0].retired.wait(seconds)
        elif self._retrieved:
            time.sleep(seconds)
        return not busy and not self._retrieved

    def _wait(self, timeout: float | None) -> None:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while (left := deadline - time.monotonic()) > 0:
            if self._finished_within(min(left, _POLL_SECONDS)):
                return

    def _stop(self) -> None:
        dropped = "The pool closed before this request was done. To wait for it, call close(timeout=None)."
        for ticket in self.line.clear():
            ticket.work = ticket.owner = None
            ticket.fail(ClosedError(dropped))
        deadline = time.monotonic() + STOP_SECONDS
        # Again and again, since a cancellation that comes just before a run starts does not stop it.
        while time.monotonic() < deadline:
            for member in self.members:
                member.interrupt(ClosedError(dropped))
            for predictor in self._retrieved.values():
                predictor.cancel()
            if self._finished_within(_POLL_SECONDS):
                break
        for member in self.members:
            if member.retired.is_set():
                member.join(max(0.0, deadline - time.monotonic()))

    def stop_threads(self) -> None:
        """For a pool that was dropped with no work in hand."""
        for member in self.members:
            member.stop_thread()


@atexit.register
def _close_at_exit() -> None:
    # A thread that comes back from onnxruntime while the interpreter shuts down aborts the process.
    for crew in list(_open):
        crew.close(timeout=0)
