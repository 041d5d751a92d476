"""Answering the requests that arrived together in one go, and only then writing the replies.

A write between two requests wakes the client and pushes the interpreter out of the processor's caches, which
costs more than a small model's run. A round is one callback, so no event can come between a reply and its
write, and a lone request waits for nothing.
"""

import asyncio
from collections.abc import Callable
from time import perf_counter

_LONGEST_HELD_SECONDS = 0.002


class WriteCoalescer:
    """One server's connections share it, on the event loop's thread."""

    def __init__(self) -> None:
        self._waiting: list[Callable[[], None]] = []
        self._held: list[tuple[asyncio.Transport, bytes]] = []
        self._is_running = False

    def add(self, loop: asyncio.AbstractEventLoop, answer: Callable[[], None]) -> None:
        if not self._waiting:
            loop.call_soon(self._run, loop)
        self._waiting.append(answer)

    def write(self, transport: asyncio.Transport, data: bytes) -> None:
        """Write now, or later in this round. Nothing else may be done with the transport in the round."""
        if self._is_running:
            self._held.append((transport, data))
        else:
            transport.write(data)

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        answers, self._waiting = self._waiting, []
        self._is_running, flushed = True, perf_counter()
        try:
            for answer in answers:
                try:
                    answer()
                except Exception as error:  # The others are still owed their answers.
                    loop.call_exception_handler({"message": "An answer failed", "exception": error})
                if perf_counter() - flushed > _LONGEST_HELD_SECONDS:
                    self._flush()
                    flushed = perf_counter()
        finally:
            self._is_running = False
            self._flush()

    def _flush(self) -> None:
        held, self._held = self._held, []
        for transport, data in held:
            if not transport.is_closing():
                transport.write(data)
