"""The two events that threads do not survive: a fork, and the end of the program."""

import atexit
import os
from _thread import start_new_thread
from collections.abc import Callable
from queue import SimpleQueue
from threading import Thread, get_ident


class Process:
    """Keep one with anything that a forked child must not use or free."""

    forked = False
    """True in a child of the process that this stands for."""
    exiting_thread = 0
    """The thread that is ending the program, once its exit handlers are done."""


_current = Process()
_after_fork: list[Callable[[], None]] = []


def this_process() -> Process:
    return _current


def after_fork(action: Callable[[], None]) -> None:
    """Call `action` in each forked child."""
    _after_fork.append(action)


def _start_child() -> None:
    global _current
    _current.forked, _current = True, Process()
    for action in _after_fork:
        action()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_child)


def end_thread_if_exiting() -> None:
    """End the calling thread, with no traceback, if another is ending the program."""
    if _current.exiting_thread not in (0, get_ident()):
        raise SystemExit


def start_daemon(name: str, target: Callable[[], None]) -> Thread:
    """A thread that the end of the program does not wait for, so that its work can first be cancelled.

    If this is interrupted the thread may run all the same, so it must tolerate a twin.
    """
    thread = Thread(target=target, name=name, daemon=True)
    outcome: SimpleQueue[BaseException | None] = SimpleQueue()

    def start() -> None:
        try:
            thread.start()
        except BaseException as error:
            outcome.put(error)
        else:
            outcome.put(None)

    # An interrupt inside `Thread.start` can leave a lock of `threading` held, and then no thread ever starts
    # again. So a bare thread, which gets no signals, calls it.
    start_new_thread(start, ())
    if error := outcome.get():
        raise error
    return thread


class _CalledWhenDropped:
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def __call__(self) -> None:
        """Its turn among the handlers is too early."""

    def __del__(self) -> None:
        _current.exiting_thread = get_ident()
        self._action()


def after_exit_handlers(action: Callable[[], None]) -> None:
    """Call `action` after the program's own `atexit` handlers, and before Python stops the daemon threads.

    `atexit` drops its handlers only once it has called them all, whatever order they came in.
    """
    atexit.register(_CalledWhenDropped(action))
