"""The protocol's gRPC service. Messages arrive as bytes, so that a bad one gets a clear answer."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NoReturn
from urllib.parse import unquote

import grpc

from tensorbind.serving.budget import Claim
from tensorbind.serving.failures import RequestError
from tensorbind.serving.protocol import grpc_codec
from tensorbind.serving.protocol.descriptors import PACKAGE, message_class
from tensorbind.serving.protocol.messages import InferResponse, natural
from tensorbind.serving.protocol.schema import METHODS
from tensorbind.serving.service import Service

_WITHOUT_TOKEN = ("ServerLive", "ServerReady")
# The requests of one stream that may be unanswered. Beyond it the stream is not read.
_STREAM_WINDOW = 64

Context = grpc.aio.ServicerContext[bytes, bytes]
_Pending = tuple[str, "asyncio.Future[InferResponse] | RequestError", Claim, float]


def make_server(service: Service) -> grpc.aio.Server:
    """A server with no port yet."""
    limits, front = service.limits, _FrontEnd(service)
    server = grpc.aio.server(
        maximum_concurrent_rpcs=limits.max_connections,
        options=[
            ("grpc.max_receive_message_length", int(limits.max_request_bytes)),
            # By default a second server would share the port in silence.
            ("grpc.so_reuseport", 0),
            # A client that vanishes gives up its calls.
            ("grpc.keepalive_time_ms", 60_000),
            ("grpc.keepalive_timeout_ms", 20_000),
            # Clients may ping as often as they like. By default gRPC drops those that ping often.
            ("grpc.http2.max_ping_strikes", 0),
        ],
    )
    handlers: dict[str, Any] = {
        name: grpc.unary_unary_rpc_method_handler(front.unary(name)) for name in METHODS
    }
    handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(front.stream)
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(f"{PACKAGE}.GRPCInferenceService", handlers)]
    )
    return server


def _client(context: Context) -> str:
    """The address in a peer such as `ipv6:%5B::1%5D:1234`."""
    return unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]")


class _FrontEnd:
    def __init__(self, service: Service) -> None:
        self._service = service

    def unary(self, method: str) -> Callable[[bytes, Context], Awaitable[bytes]]:
        response_class = message_class(f"{method}Response")

        async def handle(data: bytes, context: Context) -> bytes:
            started, claim = time.perf_counter(), Claim(self._service.budget)
            try:
                if method not in _WITHOUT_TOKEN:
                    self._authorize(context)
                if method == "ModelInfer":
                    response = response_class()
                    parsed = grpc_codec.parse_request(data, self._service.limits)
                    claim.add(len(data))
                    grpc_codec.fill_response(response, await self._submit(*parsed, claim, context))
                else:
                    request = grpc_codec.parse(f"{method}Request", data)
                    response = response_class(**await self._control(method, request, context))
                answer: bytes = response.SerializeToString()
            except Exception as error:
                await self._abort(method, error, context, started)
            finally:
                claim.release()
            self._log(method, "OK", context, started)
            return answer

        return handle

    async def stream(self, requests: AsyncIterator[bytes], context: Context) -> None:
        """Answer in the order of the requests, which run as they arrive. A failure does not end it."""
        try:
            self._authorize(context)
        except RequestError as error:
            await self._abort("ModelStreamInfer", error, context, time.perf_counter())
        pending: asyncio.Queue[_Pending | None] = asyncio.Queue()
        window = asyncio.Semaphore(_STREAM_WINDOW)

        async def read() -> None:
            try:
                async for data in requests:
                    pending.put_nowait(self._accept(data, context))
                    await window.acquire()
            finally:
                pending.put_nowait(None)

        reader = asyncio.create_task(read())
        try:
            while (item := await pending.get()) is not None:
                await self._answer(item, context)
                window.release()
        finally:
            reader.cancel()
            while not pending.empty():
                if (item := pending.get_nowait()) is not None:
                    _forget(item)

    def _accept(self, data: bytes, context: Context) -> _Pending:
        request_id, claim, started = "", Claim(self._service.budget), time.perf_counter()
        try:
            message, raw = grpc_codec.parse_request(data, self._service.limits)
            request_id = message.id
            claim.add(len(data))
            return request_id, self._submit(message, raw, claim, context), claim, started
        except Exception as error:
            return request_id, self._service.refusal("grpc", error), claim, started

    async def _answer(self, item: _Pending, context: Context) -> None:
        request_id, outcome, _, started = item
        reply = message_class("ModelStreamInferResponse")()
        try:
            if not isinstance(outcome, RequestError):
                try:
                    grpc_codec.fill_response(reply.infer_response, await outcome)
                except Exception as error:
                    outcome = self._service.refusal("grpc", error)
            status = "OK"
            if isinstance(outcome, RequestError):
                reply.Clear()
                reply.error_message, reply.infer_response.id, status = (
                    str(outcome),
                    request_id,
                    outcome.status.grpc,
                )
            await context.write(reply.SerializeToString())
            self._log("ModelStreamInfer", status, context, started)
        finally:
            _forget(item)

    def _submit(
        self, message: Any, raw: Any, claim: Claim, context: Context
    ) -> "asyncio.Future[InferResponse]":
        request = grpc_codec.decode_request(message, raw, self._service.limits)
        client = _client(context) if request.shares_memory else ""
        return self._service.infer(message.model_name, message.model_version, request, claim, client)

    async def _control(self, method: str, request: Any, context: Context) -> dict[str, Any]:
        """The fields of the response to any call but inference."""
        service = self._service
        match method:
            case "ServerLive":
                return {"live": True}
            case "ServerReady":
                return {"ready": service.is_ready()}
            case "ModelReady":
                return {"ready": service.is_model_ready(request.name, request.version)}
            case "ServerMetadata":
                return service.metadata()
            case "ModelMetadata":
                return service.model_metadata(request.name, request.version)
            case "ModelConfig":
                return {"config": service.repository.find(request.name, request.version).configuration}
            case "ModelStatistics":
                return service.statistics(request.name, request.version)
            case "RepositoryIndex":
                return {"models": await service.repository.index(request.ready)}
            # KServe's own messages have the model's name where Triton's have the repository's.
            case "RepositoryModelLoad":
                await service.load(
                    request.model_name or request.repository_name, grpc_codec.parameters_of(request)
                )
            case "RepositoryModelUnload":
                await service.unload(request.model_name or request.repository_name)
            case _:
                service.check_shared_memory(_client(context), only_tidies=not method.endswith("Register"))
                return self._shared_memory(method, request)
        return {}

    def _shared_memory(self, method: str, request: Any) -> dict[str, Any]:
        regions = self._service.regions
        kind, _, action = method.lower().partition("sharedmemory")
        if action == "status":
            return {"regions": {status["name"]: status for status in regions.status(kind, request.name)}}
        if action == "unregister":
            regions.unregister(kind, request.name)
        elif kind == "system":
            regions.register_system(request.name, request.key, request.offset, request.byte_size)
        else:
            device_id = natural(request.device_id, "device_id")
            regions.register_cuda(request.name, request.raw_handle, device_id, request.byte_size)
        return {}

    def _authorize(self, context: Context) -> None:
        if self._service.settings.token:
            header = dict(context.invocation_metadata() or ()).get("authorization", "")
            self._service.authorize(header.encode(errors="replace") if isinstance(header, str) else header)

    async def _abort(self, method: str, error: Exception, context: Context, started: float) -> NoReturn:
        told = self._service.refusal("grpc", error)
        self._log(method, told.status.grpc, context, started)
        # Clients drop a status whose text is over 8 KiB once it is percent-encoded.
        await context.abort(
            grpc.StatusCode[told.status.grpc], str(told).encode()[:2000].decode(errors="ignore")
        )

    def _log(self, method: str, status: str, context: Context, started: float) -> None:
        if self._service.settings.access_log:
            self._service.log_access("grpc", method, status, _client(context), started)


def _forget(item: _Pending) -> None:
    _, outcome, claim, _ = item
    claim.release()
    if not isinstance(outcome, RequestError) and not outcome.cancel() and not outcome.cancelled():
        outcome.exception()  # Or asyncio would log a failure that nobody looked at.
