"""uvicorn's HTTP connection, with the limits that it lacks.

Left alone, it waits for ever for a request's headers, keeps headers of any size, and holds an unread answer
for as long as the client keeps the socket.
"""

import asyncio
import time
from collections.abc import Sized
from typing import Any, ClassVar

import httptools
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from tensorbind.serving.failures import RequestError, Status
from tensorbind.serving.frontends import eager
from tensorbind.serving.frontends.asgi import SHORTCUT, Reply, error_reply
from tensorbind.serving.frontends.long_body import WORTH_BYPASSING, LongBody
from tensorbind.serving.frontends.write_coalescer import WriteCoalescer
from tensorbind.serving.settings import Limits

_BLANK_LINE = b"\r\n\r\n"
_MOST_FRAMING = 1 << 20
_FIRST_REQUEST_SECONDS = 1.0
_LONGEST_HELD_REPLY = 4 << 10


class _FlowControl(FlowControl):
    """Reads no further while requests that were sent ahead wait their turn, or they would pile up."""

    def __init__(self, transport: asyncio.Transport, sent_ahead: Sized) -> None:
        super().__init__(transport)
        self._sent_ahead = sent_ahead

    def resume_reading(self) -> None:
        if self.read_paused and not self._sent_ahead:
            super().resume_reading()


class GuardedConnection(HttpToolsProtocol):
    limits: ClassVar[Limits]
    coalescer: ClassVar[WriteCoalescer]

    @classmethod
    def with_limits(cls, limits: Limits) -> type["GuardedConnection"]:
        return type(cls.__name__, (cls,), {"limits": limits, "coalescer": WriteCoalescer()})

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.flow = _FlowControl(transport, self.pipeline)
        self.access_log = False  # uvicorn's belongs to the application that hosts the server, if any.
        self._answering: Any = None
        self._awaited: asyncio.Future[Any] | None = None
        self._unstarted: Any = None
        self._part_bytes = 0
        self._in_head = True
        self._long_body: LongBody | None = None
        self._client_turn_began = time.monotonic()
        self._watch: asyncio.TimerHandle = self.loop.call_later(self.limits.client_seconds, self._check)
        if len(self.connections) > self.limits.max_connections:
            self._refuse(
                f"The server has max_connections, {self.limits.max_connections:,}, open. Try again.",
                Status.UNAVAILABLE,
            )

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch.cancel()
        if self._awaited is not None:
            self._awaited.cancel()
        if self._long_body:
            self._long_body.detach()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._long_body and self._long_body.missing:
            self._continue_long_body(self._long_body, memoryview(data))
            return
        end = data.find(_BLANK_LINE) + len(_BLANK_LINE) if self._in_head else 0
        if end > len(_BLANK_LINE) and len(data) > WORTH_BYPASSING // 4:
            # Stop the parser at the end of the headers, in case the body is a long one.
            self._parse(data[:end])
            if self._long_body and self._long_body.missing:
                self._continue_long_body(self._long_body, memoryview(data)[end:])
            elif end < len(data):
                self._parse(data[end:])
        else:
            self._parse(data)

    def _parse(self, data: bytes) -> None:
        if self.transport.is_closing():
            return
        # Reset where the headers end and where the request does, so it counts only the part in hand.
        self._part_bytes += len(data)
        previous = self.cycle
        self._feed(data)
        if self._in_head:
            if self._part_bytes > self.limits.max_header_bytes:
                self._refuse_headers()
        elif self._part_bytes > 2 * self.limits.max_request_bytes + _MOST_FRAMING:
            self.transport.abort()  # The application never sees trailers, so it cannot limit them.
        elif self.cycle is not previous and not self.cycle.body and not self.pipeline:
            # The parser has vouched for the header: it is a number, alone, and the body is not chunked.
            length = int(dict(self.headers).get(b"content-length", b"").lstrip(b"0") or 0)
            if length >= WORTH_BYPASSING and not self.transport.is_closing():
                self._long_body = LongBody(self.cycle, length)

    def _feed(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        while not self.transport.is_closing():
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as offer:
                # Java's client and `curl --http2` offer another protocol, and a server may ignore that. The
                # parser has stopped before the body, so a new one gets the request without the offer.
                method, version = self.parser.get_method(), self.parser.get_http_version().encode()
                if method == b"CONNECT":
                    break
                lines = [b"%s: %s\r\n" % header for header in self.headers if header[0] != b"upgrade"]
                head = b"%s %s HTTP/%s\r\n%s\r\n" % (method, self.url, version, b"".join(lines))
                data = head + data[offer.args[0] :]
                self._renew_parser()
            except httptools.HttpParserError:
                break
        self._refuse("The request is not valid HTTP/1.1.", Status.INVALID)

    def _renew_parser(self) -> None:
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def _continue_long_body(self, body: LongBody, data: memoryview) -> None:
        self._unset_keepalive_if_required()
        rest = body.take(data)
        if body.missing:
            return
        self.on_message_complete()
        self._renew_parser()  # The old one still waits for the body.
        if rest and self.cycle.keep_alive:
            self._parse(bytes(rest))
        else:
            self._start_answer()  # While the body is still in the processor's cache.

    def on_headers_complete(self) -> None:
        size, most = self._part_bytes, self.limits.max_header_bytes
        if size > most and len(self.url) + sum(len(name) + len(value) for name, value in self.headers) > most:
            self._refuse_headers()
        if self.parser.should_upgrade():
            return
        self._in_head, self._part_bytes = False, 0
        self._client_turn_began = time.monotonic()
        super().on_headers_complete()
        if self.transport.is_closing():
            self.cycle.disconnected = True

    def _start_asgi_task(self, cycle: Any, app: Any) -> None:
        self._answering, cycle.scope[SHORTCUT] = cycle, self
        self._unstarted = app
        self.coalescer.add(self.loop, self._start_answer)

    def _start_answer(self) -> None:
        """A request that came whole is often answered with no wait, and so with no need of a task."""
        app, self._unstarted = self._unstarted, None
        if app is not None and (task := eager.start(self.loop, self._answering.run_asgi(app))):
            task.add_done_callback(self.tasks.discard)
            self.tasks.add(task)

    def reply(self, reply: Reply) -> bool:
        """Send headers and body in one write: apart they cost two packets, and wake the client twice."""
        cycle = self._answering
        if self.flow.write_paused or cycle.scope["method"] == "HEAD" or self.transport.is_closing():
            return False
        status, headers, body = reply
        lines = b"\r\n".join(map(b": ".join, cycle.default_headers + headers))
        end = b"\r\n\r\n" if cycle.keep_alive else b"\r\nconnection: close\r\n\r\n"
        head = STATUS_LINE[status] + lines + end
        if cycle.keep_alive and not self.pipeline and len(body) <= _LONGEST_HELD_REPLY:
            self.coalescer.write(self.transport, head + body)
        else:
            self.transport.writelines((head, body))
        cycle.response_started = cycle.response_complete = True
        if not cycle.keep_alive:
            self.transport.close()
        self.on_response_complete()
        return True

    def take_body(self) -> bytes:
        cycle = self._answering
        if cycle.more_body or cycle.disconnected or cycle.waiting_for_100_continue or not cycle.body:
            return b""
        body, cycle.body = bytes(cycle.body), bytearray()
        return body

    def cancel_on_departure(self, future: "asyncio.Future[Any] | None") -> None:
        self._awaited = future
        self.flow.resume_reading()  # Or the end of the stream would go unseen.
        if future is not None and self.transport.is_closing():
            future.cancel()

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._in_head:  # Trailers mean nothing here, and would pile up.
            return
        if (lower := name.lower()) == b"expect":
            super().on_header(name, value)
        else:
            self.headers.append((lower, value.rstrip(b" \t")))

    def on_message_complete(self) -> None:
        if self._in_head:  # It has an offer, and is parsed again.
            return
        self._in_head, self._part_bytes = True, 0
        super().on_message_complete()

    def on_response_complete(self) -> None:
        if self._long_body:
            self._long_body.detach()
        self._client_turn_began = time.monotonic()
        if self.pipeline:
            super().on_response_complete()
        elif not self.transport.is_closing():
            self.flow.resume_reading()  # With no keep-alive timer, as `_check` closes idle connections.

    def pause_writing(self) -> None:
        self._client_turn_began = time.monotonic()
        super().pause_writing()

    def shutdown(self) -> None:
        # A connection that was accepted a moment ago has its request on the way.
        if self.cycle is None:
            self.deadline = 0
            self.loop.call_later(_FIRST_REQUEST_SECONDS, super().shutdown)
        else:
            super().shutdown()

    def _check(self) -> None:
        """Drop the connection if the server has waited on the client for too long."""
        seconds = self.limits.client_seconds
        running = self.cycle is not None and not self.cycle.response_complete and self._in_head
        if (running or self.pipeline) and not self.flow.write_paused:
            self._client_turn_began = time.monotonic()
        left = self._client_turn_began + seconds - time.monotonic()
        if left > 0:
            self._watch = self.loop.call_later(left, self._check)
            return
        if not self._in_head and not self.cycle.response_started:
            self._refuse(f"The body did not arrive within client_seconds, {seconds:g}.", Status.TOO_SLOW)
        self.transport.abort()

    def _refuse_headers(self) -> None:
        self._refuse(
            f"The headers are over max_header_bytes, {self.limits.max_header_bytes:,}.", Status.LONG_HEADERS
        )

    def _refuse(self, message: str, status: Status) -> None:
        if self.transport.is_closing():
            return
        code, headers, body = error_reply(RequestError(message, status))
        fields = dict(headers) | {b"content-length": b"%d" % len(body), b"connection": b"close"}
        self.transport.write(
            STATUS_LINE[code] + b"".join(b"%s: %s\r\n" % item for item in fields.items()) + b"\r\n" + body
        )
        self.transport.close()
