"""Both front ends on one event loop, from binding the ports to draining on a signal."""

import asyncio
import atexit
import ctypes
import gc
import logging
import signal
import socket
import ssl
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import grpc
import uvicorn

from tensorbind.errors import ConfigError
from tensorbind.serving.frontends.connection import GuardedConnection
from tensorbind.serving.frontends.grpc import make_server
from tensorbind.serving.frontends.http import InferenceApp
from tensorbind.serving.logs import log, log_to_stderr, only_errors_from_uvicorn
from tensorbind.serving.service import Service, is_loopback
from tensorbind.serving.settings import ServerSettings

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def run(source: Path, settings: ServerSettings) -> None:
    """Serve until SIGTERM or SIGINT, as the process's only work."""
    log_to_stderr(settings.log_level)
    _keep_freed_memory()

    def on_listening(_: "_HttpServer") -> None:
        # What is alive now stays, so the collector need not walk it again while requests wait.
        gc.collect()
        gc.freeze()

    _run(source, settings, on_listening)


def _keep_freed_memory() -> None:
    """glibc would return each large body's pages to the system, and fault them in again for the next one.

    Higher values would let each thread's heap keep the weights of an unloaded model.
    """
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        mallopt(_M_TRIM_THRESHOLD, 8 << 20)


class Server:
    """A server on a thread of this process. `start_server` makes one."""

    def __init__(self, source: Path, settings: ServerSettings) -> None:
        listening: Future[_HttpServer] = Future()

        def work() -> None:
            try:
                _run(source, settings, listening.set_result)
            except BaseException as error:
                if listening.done():
                    raise
                listening.set_exception(error)

        self._thread = threading.Thread(target=work, name="tensorbind-server", daemon=True)
        self._thread.start()
        self._http = listening.result()
        atexit.register(self.close)

    def http_address(self) -> str:
        """`host:port`, as Triton's clients take it."""
        return self._http.http_address

    def grpc_address(self) -> str | None:
        """`host:port`, or None if gRPC is off."""
        return self._http.grpc_address

    def close(self) -> None:
        """Drain as on SIGTERM, and free the models. It blocks."""
        atexit.unregister(self.close)
        self._http.stop()
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _run(source: Path, settings: ServerSettings, on_listening: "Callable[[_HttpServer], None]") -> None:
    _check_certificate(settings)
    with _bind(settings.host, settings.http_port) as listener:
        service = Service(source, settings)
        with only_errors_from_uvicorn(), asyncio.Runner(loop_factory=_new_loop) as runner:
            runner.run(_serve(service, listener, on_listening))


def _new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


def _check_certificate(settings: ServerSettings) -> None:
    if settings.tls_certificate is None:
        return
    try:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(settings.tls_certificate, settings.tls_key, password="")
    except OSError as error:
        raise ConfigError(
            f"{settings.tls_certificate} and {settings.tls_key} are not a PEM certificate and its "
            "unencrypted "
            f"key: {error.strerror}."
        ) from None


def _bind(host: str, port: int) -> socket.socket:
    """A socket that holds the port while the models load, and refuses connections until then."""
    listener = None
    try:
        family, kind, _, _, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind)
        if sys.platform != "win32":
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        raise ConfigError(f"HTTP cannot listen on {host} port {port}: {error}. Choose another.") from None
    return listener


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _add_grpc_port(server: grpc.aio.Server, address: str, settings: ServerSettings) -> int:
    try:
        if settings.tls_key is None or settings.tls_certificate is None:
            return server.add_insecure_port(address)
        pair = settings.tls_key.read_bytes(), settings.tls_certificate.read_bytes()
        return server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
    except RuntimeError:
        raise ConfigError(f"gRPC cannot listen on {address}. Choose another port.") from None


class _HttpServer(uvicorn.Server):
    """Starts the drain of everything else along with its own, and exits with status 0 after it."""

    def __init__(
        self, service: Service, host: str, port: int, on_listening: "Callable[[_HttpServer], None]"
    ) -> None:
        settings = service.settings
        config = uvicorn.Config(
            InferenceApp(service),
            http=GuardedConnection.with_limits(settings.limits),
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,  # This, log_level and access_log would act on the whole process.
            workers=1,  # Or it reads WEB_CONCURRENCY.
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=int(settings.limits.client_seconds) + 1,
            timeout_lame_duck=settings.drain_delay_seconds,
            timeout_graceful_shutdown=settings.drain_seconds,
            ssl_certfile=settings.tls_certificate,
            ssl_keyfile=settings.tls_key,
        )
        super().__init__(config)
        self._service, self._on_listening = service, on_listening
        self._loop, self._stopping = asyncio.get_running_loop(), asyncio.Event()
        self.http_address = _address(host, port)
        self.grpc_address: str | None = None
        self._rpc: grpc.aio.Server | None = None
        if settings.grpc_port is not None:
            self._rpc = make_server(service)
            self.grpc_address = _address(
                host, _add_grpc_port(self._rpc, _address(host, settings.grpc_port), settings)
            )

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
        previous = {number: signal.signal(number, self.handle_exit) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if self._rpc:
            await self._rpc.start()
        self._service.start()
        self._on_listening(self)
        log(logging.INFO, "listening", http=self.http_address, grpc=self.grpc_address, tls=self.config.is_ssl)

    def stop(self) -> None:
        """Begin to drain. Any thread may call it."""
        with suppress(RuntimeError):  # It has stopped already.
            self._loop.call_soon_threadsafe(self._stopping.set)

    async def main_loop(self) -> None:
        # uvicorn looks for a reason to stop only ten times a second.
        waits = [asyncio.create_task(super().main_loop()), asyncio.create_task(self._stopping.wait())]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for wait in waits:
            wait.cancel()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.draining = True
        log(logging.INFO, "draining")
        await asyncio.gather(self._drain_http(sockets), self._drain_grpc())

    async def _drain_http(self, sockets: list[socket.socket] | None) -> None:
        if self.config.timeout_lame_duck or self.server_state.connections or self.server_state.tasks:
            await super().shutdown(sockets)  # It pauses even with nothing to wait for.
        for server in self.servers:
            server.close()

    async def _drain_grpc(self) -> None:
        if self._rpc is None:
            return
        settings = self._service.settings
        stopping = asyncio.ensure_future(
            _stop_after(self._rpc, settings.drain_delay_seconds, settings.drain_seconds)
        )
        while not (stopping.done() or self.force_exit):
            await asyncio.wait([stopping], timeout=0.1)
        await self._rpc.stop(None)


async def _stop_after(rpc: grpc.aio.Server, delay: float, grace: float) -> None:
    await asyncio.sleep(delay)
    await rpc.stop(grace)


async def _serve(
    service: Service, listener: socket.socket, on_listening: Callable[[_HttpServer], None]
) -> None:
    host, port = listener.getsockname()[:2]
    try:
        if not is_loopback(host) and service.settings.token is None:
            log(logging.WARNING, "anyone who can reach this address can use the models", host=host)
        await _HttpServer(service, host, port, on_listening).serve([listener])
    finally:
        await service.close()
    log(logging.INFO, "stopped")
