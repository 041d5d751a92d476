"""A long body, handed to the application as views of the bytes that the socket gave.

The parser and uvicorn would copy it three times on the way. Its length is known and it has no structure, so
it can go round both.
"""

from collections import deque
from typing import Any

from tensorbind.serving.frontends.asgi import Message

WORTH_BYPASSING = 64 << 10
_MOST_UNREAD = 8


class LongBody:
    def __init__(self, cycle: Any, length: int) -> None:
        """Take over `receive` of uvicorn's RequestResponseCycle, whose application has yet to start."""
        self.missing = length
        self._executor = cycle
        self._pieces: deque[memoryview] = deque()
        self._wait = cycle.receive
        cycle.receive = self._receive

    def take(self, data: memoryview) -> memoryview:
        """Keep what belongs to the body, and return the rest."""
        piece, cycle = data[: self.missing], self._executor
        self.missing -= len(piece)
        if piece and not cycle.response_complete:
            self._pieces.append(piece)
            cycle.message_event.set()
            if len(self._pieces) > _MOST_UNREAD:
                cycle.flow.pause_reading()
        return data[len(piece) :]

    def detach(self) -> None:
        """Break the cycle of references, once the response is complete or the client has gone."""
        self._pieces.clear()
        vars(self._executor).pop("receive", None)

    async def _receive(self) -> Message:
        while not self._pieces:
            message: Message = await self._wait()
            if message["type"] != "http.request":
                return message
        piece = self._pieces.popleft()
        return {"type": "http.request", "body": piece, "more_body": bool(self.missing or self._pieces)}
