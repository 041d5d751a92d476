"""This process's end of its connection to the server. Messages are pickled tuples of plain values and arrays.

From the server:
    import FILE VERSION, complete CONFIG, initialize ARGUMENTS, execute {NUMBER: REQUEST}, finalize
    cancel NUMBER, taken NUMBER SIZE        about a request
    answer NUMBER VALUE IS_LAST             to a call
To the server:
    done VALUE, failed SUMMARY TRACEBACK IS_AWAITED, log LEVEL TEXT
    response NUMBER RESPONSE SIZE           with size 0, the final one
    call NUMBER REQUEST STREAMS, is_ready NUMBER NAME VERSION, read NUMBER, stop NUMBER
"""

import itertools
import os
import pickle
import socket
import threading
from collections.abc import Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import Any


class Channel:
    def __init__(self) -> None:
        self.model_folder = ""
        self.calls: dict[int, SimpleQueue[tuple[Any, bool]]] = {}
        self.chores: SimpleQueue[tuple[Any, ...]] = SimpleQueue()
        """For the main thread. The garbage collector may put one there at any moment."""
        self._numbers = itertools.count()
        self._writing = threading.Lock()

    def open(self) -> Iterator[tuple[Any, ...]]:
        """Take the socket from standard input, and give the server's messages until it goes."""
        self._socket = socket.socket(fileno=os.dup(0))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        return self._messages()

    def _messages(self) -> Iterator[tuple[Any, ...]]:
        with self._socket.makefile("rb") as stream, suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                yield pickle.load(stream)

    def send(self, *message: Any) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        with self._writing, suppress(OSError):  # The server has gone, which ends this process.
            self._socket.sendall(data)

    def ask(self, kind: str, *rest: Any) -> tuple[int, SimpleQueue[tuple[Any, bool]]]:
        """Send a call, and give its number and the queue of its answers."""
        number, answers = next(self._numbers), SimpleQueue[tuple[Any, bool]]()
        self.calls[number] = answers
        self.send(kind, number, *rest)
        return number, answers


channel = Channel()
