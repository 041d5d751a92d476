"""The process that runs one instance of a Python model, and the messages to and from it.

A process, and not a thread, so that a model cannot hold the server's GIL, crash the server, or share a
module with another model. `stub/` is the other end, and its `channel.py` lists the messages.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from tensorbind.errors import ModelError
from tensorbind.process import start_daemon

Message = tuple[Any, ...]

# The stub imports none of tensorbind, so that a model starts quickly and needs no onnxruntime in memory.
_STUB = str(Path(__file__).with_name("stub"))
_START = "import sys; sys.path[:] = sys.argv[1:]; from triton_python_backend_utils.host import main; main()"


class ModelProcess:
    """`receive` gets each message on a thread of ours, and last of all `("ended", exit status)`."""

    def __init__(self, receive: Callable[["ModelProcess", Message], None]) -> None:
        if sys.platform == "win32":
            raise ModelError("Python models need Linux or macOS. Run the server in a container.")
        self._socket, theirs = socket.socketpair()
        with theirs:
            # With -B, importing a model writes nothing to the repository, where a poll would see a change.
            # In a session of its own, it is spared the Ctrl-C that makes the server drain.
            self._child = subprocess.Popen(
                [sys.executable, "-B", "-P", "-c", _START, _STUB, *sys.path],
                stdin=theirs.fileno(),
                start_new_session=True,
                env=os.environ | {"PYTHONUNBUFFERED": "1"},
            )
        self.has_ended = False
        self._writing = threading.Lock()
        self._posted: SimpleQueue[Message | None] = SimpleQueue()
        start_daemon("tensorbind-python-writer", self._write)
        start_daemon("tensorbind-python-watcher", self._end_its_children)
        self._reader = start_daemon("tensorbind-python-reader", lambda: self._read(receive))

    def send(self, *message: Any) -> None:
        """Copy a message to the process. It blocks while that reads nothing."""
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        with self._writing, suppress(OSError):  # The reader reports that it has ended.
            self._socket.sendall(data)

    def post(self, *message: Any) -> None:
        """As `send`, but it never blocks."""
        self._posted.put(message)

    def kill(self) -> None:
        self._child.kill()
        with suppress(OSError):  # A child of the model's may keep the other end open.
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self, seconds: float) -> None:
        """Let the model finalize for that long, and then kill it. It blocks."""
        self.post("finalize")
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(seconds)
        self._reader.join(0.1)  # For its last words.
        self.kill()
        self._reader.join()

    def _end_its_children(self) -> None:
        """They would outlive it, and a forked one would hide its end by keeping the socket open."""
        self._child.wait()
        with suppress(OSError):
            os.killpg(self._child.pid, signal.SIGKILL)

    def _write(self) -> None:
        while (message := self._posted.get()) is not None:
            self.send(*message)
            del message

    def _read(self, receive: Callable[["ModelProcess", Message], None]) -> None:
        try:
            with self._socket.makefile("rb") as stream, suppress(EOFError, OSError, pickle.UnpicklingError):
                while True:
                    receive(self, pickle.load(stream))
        finally:
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(1)
            self.kill()
            self.has_ended = True
            self._posted.put(None)
            with self._writing:
                self._socket.close()
            receive(self, ("ended", self._child.wait()))
