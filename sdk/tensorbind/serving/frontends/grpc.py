"""The protocol's gRPC service. Messages arrive as bytes, so that a bad one gets a clear answer."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NoReturn
from urllib.parse import unquote

import grpc

from tensorbind.serving.budget import Claim
from tensorbind.serving.failures import RequestError
from tensorbind.serving.frontends.grpc_stream import Context, InferenceStream, when_over
from tensorbind.serving.protocol import grpc_codec
from tensorbind.serving.protocol.descriptors import PACKAGE, message_class
from tensorbind.serving.protocol.messages import Emit, InferRequest, InferResponse, natural
from tensorbind.serving.protocol.schema import METHODS
from tensorbind.serving.protocol.tensors import LARGE_BYTES
from tensorbind.serving.service import Service

_WITHOUT_TOKEN = ("ServerLive", "ServerReady")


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
    handlers["ModelInfer"] = grpc.unary_unary_rpc_method_handler(front.infer)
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
        self._decoder = grpc_codec.Decoder(service.limits)

    def unary(self, method: str) -> Callable[[bytes, Context], Awaitable[bytes]]:
        response_class = message_class(f"{method}Response")

        async def handle(data: bytes, context: Context) -> bytes:
            started = time.perf_counter()
            try:
                if method not in _WITHOUT_TOKEN:
                    self._authorize(context)
                request = grpc_codec.parse(f"{method}Request", data)
                answer: bytes = response_class(
                    **await self._control(method, request, context)
                ).SerializeToString()
            except Exception as error:
                await self._abort(method, error, context, started)
            self._log(method, "OK", context, started)
            return answer

        return handle

    async def infer(self, data: bytes, context: Context) -> bytes:
        started, claim = time.perf_counter(), Claim(self._service.budget)
        try:
            self._authorize(context)
            claim.add(len(data))
            request, future = await self._submit(data, claim, context, None)
            answer = grpc_codec.encode_response(await future)
            if len(answer) >= LARGE_BYTES:
                self._hold(len(answer), claim, context, is_owed=request.sequence is not None)
        except Exception as error:
            await self._abort("ModelInfer", error, context, started)
        finally:
            claim.release()
        self._log("ModelInfer", "OK", context, started)
        return answer

    def _hold(self, size: int, request: Claim, context: Context, *, is_owed: bool) -> None:
        """Count an answer until its call is over, which is when the client has taken it or left."""
        request.release()
        claim = Claim(self._service.budget)
        claim.answer(size, reader=context.peer(), is_owed=is_owed)
        when_over(context, claim.release)

    async def stream(self, requests: AsyncIterator[bytes], context: Context) -> None:
        started = time.perf_counter()
        try:
            self._authorize(context)
            await InferenceStream(self._service, context, self._submit, self._log).serve()
        except RequestError as error:
            await self._abort("ModelStreamInfer", error, context, started)

    async def _submit(
        self, data: bytes, claim: Claim, context: Context, emit: Emit | None
    ) -> tuple[InferRequest, "asyncio.Future[InferResponse]"]:
        if self._decoder.is_slow(data):
            model, version, request = await asyncio.to_thread(self._decoder.decode_afresh, data)
        else:
            model, version, request = self._decoder.decode(data)
        request.emit = emit
        client = _client(context) if request.shares_memory else ""
        return request, self._service.infer(model, version, request, claim, client)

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
