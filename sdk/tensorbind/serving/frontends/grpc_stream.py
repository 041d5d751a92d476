"""One ModelStreamInfer call. Requests run as they arrive, and a failure does not end the stream."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import grpc

from tensorbind.serving.budget import Claim
from tensorbind.serving.failures import RequestError, Status, drop
from tensorbind.serving.protocol import grpc_codec
from tensorbind.serving.protocol.messages import Emit, InferRequest, InferResponse
from tensorbind.serving.service import Service

# The requests of one stream that may be unanswered. Beyond it the stream is not read.
_WINDOW = 64

Context = grpc.aio.ServicerContext[bytes, bytes]
Submit = Callable[
    [bytes, Claim, Context, Emit], Awaitable[tuple[InferRequest, "asyncio.Future[InferResponse]"]]
]
Log = Callable[[str, str, Context, float], None]


def when_over(context: Any, action: Callable[[], None]) -> None:
    """Call `action` once the client has taken the call's last message, or has left."""
    context.add_done_callback(lambda _: action())


class _Message(NamedTuple):
    data: bytes
    claim: Claim
    sent: Callable[[], None]


@dataclass(slots=True, eq=False)
class _Exchange:
    """A request, until its final response has been written."""

    claim: Claim
    started: float
    id: str = ""
    is_step: bool = False
    is_decoupled: bool = False
    wants_final: bool = False
    future: "asyncio.Future[InferResponse] | None" = None
    is_finished: bool = False
    final: _Message | None = None


class InferenceStream:
    """Answers come in the order of the requests. Only a decoupled model's come as soon as they are made."""

    def __init__(self, service: Service, context: Context, submit: Submit, log: Log) -> None:
        self._service, self._context, self._submit, self._log = service, context, submit, log
        self._reader_name = context.peer()
        self._open: set[_Exchange] = set()
        self._in_turn: deque[_Exchange] = deque()
        self._outbox: deque[_Message] = deque()
        self._has_mail, self._has_room = asyncio.Event(), asyncio.Event()
        self._writing_since = 0.0
        self._is_over = False

    async def serve(self) -> None:
        """Return once the client has finished and is answered. Raises RequestError if it stops reading."""
        reader = asyncio.create_task(self._read())
        reader.add_done_callback(lambda _: self._has_mail.set())
        writer = asyncio.create_task(self._write(reader))
        # gRPC keeps a message that is being written until the call is over.
        when_over(self._context, partial(self._discard, 0))
        seconds = self._service.limits.client_seconds
        try:
            while not (await asyncio.wait([writer], timeout=seconds / 4))[0]:
                if self._writing_since and time.monotonic() - self._writing_since > seconds:
                    self._end(reader)
                    await writer  # Nothing can be said to the client before it has read that message.
                    raise RequestError(
                        f"An answer was not read within client_seconds, {seconds:g}.", Status.TOO_SLOW
                    )
            writer.result()
        finally:
            self._end(reader)
            writer.cancel()

    def _end(self, reader: "asyncio.Task[None]") -> None:
        self._is_over = True
        reader.cancel()
        for exchange in self._open:
            if exchange.future is not None:
                drop(exchange.future)
            if not (self._outbox and exchange.final is self._outbox[0]):
                exchange.claim.release()
            exchange.final = None
        self._open.clear()
        self._in_turn.clear()
        self._discard(bool(self._writing_since))

    def _discard(self, keep: int) -> None:
        while len(self._outbox) > keep:
            self._outbox.pop().claim.release()

    async def _read(self) -> None:
        while isinstance(data := await self._context.read(), bytes):
            await self._accept(data)
            del data
            while len(self._open) >= _WINDOW:
                self._has_room.clear()
                await self._has_room.wait()

    async def _write(self, reader: "asyncio.Task[None]") -> None:
        while not self._is_over and (self._open or not reader.done()):
            if not self._outbox:
                self._has_mail.clear()
                await self._has_mail.wait()
                continue
            message = self._outbox[0]
            if message.data:
                self._writing_since = time.monotonic()
                await self._context.write(message.data)
                self._writing_since = 0
            message.claim.release()
            if not self._is_over:
                self._outbox.popleft().sent()
            del message

    async def _accept(self, data: bytes) -> None:
        exchange = _Exchange(Claim(self._service.budget), time.perf_counter())
        self._open.add(exchange)
        try:
            exchange.claim.add(len(data))
            request, future = await self._submit(
                data, exchange.claim, self._context, partial(self._emit, exchange)
            )
        except Exception as error:
            exchange.id = grpc_codec.id_in(data)
            self._in_turn.append(exchange)
            self._finish(exchange, error)
            return
        exchange.id, exchange.future, exchange.wants_final = request.id, future, request.wants_final
        exchange.is_step, exchange.is_decoupled = request.sequence is not None, request.emit is not None
        if not exchange.is_decoupled:
            self._in_turn.append(exchange)
        if future.done():
            self._settled(exchange, future)
        else:
            future.add_done_callback(partial(self._settled, exchange))

    def _emit(
        self, exchange: _Exchange, outcome: InferResponse | RequestError, taken: Callable[[], None]
    ) -> None:
        if self._is_over or exchange.is_finished:
            return
        claim = Claim(self._service.budget)
        try:
            if isinstance(outcome, RequestError):
                data = grpc_codec.encode_stream_error(
                    self._service.refusal("grpc", outcome), exchange.id, False
                )
            else:
                data = grpc_codec.encode_response(outcome, final=False)
            claim.answer(len(data), reader=self._reader_name)
        except Exception as error:  # The responses that follow would have a gap before them.
            assert exchange.future is not None
            drop(exchange.future)
            self._finish(exchange, error)
            return
        self._outbox.append(_Message(data, claim, taken))
        self._has_mail.set()

    def _settled(self, exchange: _Exchange, future: "asyncio.Future[InferResponse]") -> None:
        if not (self._is_over or future.cancelled() or exchange.is_finished):
            self._finish(exchange, future.exception() or future.result())

    def _finish(self, exchange: _Exchange, outcome: InferResponse | BaseException) -> None:
        exchange.future, exchange.is_finished, status = None, True, "OK"
        if isinstance(outcome, InferResponse):
            is_wanted = (
                outcome.outputs or outcome.parameters or exchange.wants_final or not exchange.is_decoupled
            )
            try:
                data = grpc_codec.encode_response(outcome, final=True) if is_wanted else b""
                exchange.claim.answer(len(data), reader=self._reader_name, is_owed=exchange.is_step)
            except Exception as error:
                outcome = error
        if isinstance(outcome, BaseException):
            told = self._service.refusal("grpc", outcome)
            data, status = grpc_codec.encode_stream_error(told, exchange.id, True), told.status.grpc
            exchange.claim.release()
        exchange.final = _Message(data, exchange.claim, partial(self._close, exchange, status))
        if exchange.is_decoupled:
            self._outbox.append(exchange.final)
        while self._in_turn and (final := self._in_turn[0].final) is not None:
            self._in_turn.popleft()
            self._outbox.append(final)
        self._has_mail.set()

    def _close(self, exchange: _Exchange, status: str) -> None:
        exchange.final = None
        self._open.remove(exchange)
        self._has_room.set()
        self._log("ModelStreamInfer", status, self._context, exchange.started)
