"""The protocol's HTTP routes, as an ASGI application."""

import asyncio
import base64
import time
from typing import Any

import numpy as np

from tensorbind.config.base import brief
from tensorbind.serving.budget import Claim
from tensorbind.serving.failures import RequestError, Status
from tensorbind.serving.frontends.asgi import (
    JSON,
    JSON_LENGTH,
    Call,
    Message,
    Receive,
    Reply,
    Send,
    error_reply,
    json_reply,
)
from tensorbind.serving.frontends.routes import find_route
from tensorbind.serving.metrics import CONTENT_TYPE, Metrics
from tensorbind.serving.protocol import compression, http_codec, json_values
from tensorbind.serving.protocol.descriptors import as_plain
from tensorbind.serving.protocol.messages import InferResponse, flag, natural, text
from tensorbind.serving.protocol.request_templates import RequestTemplateCache
from tensorbind.serving.protocol.tensors import LARGE_BYTES
from tensorbind.serving.service import Service

_WITHOUT_TOKEN = ("_live", "_ready")
_BINARY = (b"content-type", b"application/octet-stream")
# More JSON than this, or more bytes to compress, is handled off the event loop.
_HEAVY_BYTES = 256 << 10
_WORTH_COMPRESSING = 256


class InferenceApp:
    """An ASGI application that speaks the Open Inference Protocol. `create_app` makes one."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._metrics = Metrics(service)
        self._templates = RequestTemplateCache(service.limits)

    async def aclose(self) -> None:
        """Free the models. A server does this through the ASGI lifespan, which a mounted app is not sent."""
        await self._service.close()

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        service = self._service
        service.start()
        if scope["type"] != "http":
            await self._other_scope(scope, receive, send)
            return
        started = time.perf_counter()
        call = Call(scope, receive, Claim(service.budget), service.limits)
        try:
            try:
                reply = await self._route(scope, call)
            except Exception as error:
                reply = error_reply(service.refusal("http", error))
            status, headers, body = reply
            headers.append((b"content-length", b"%d" % len(body)))
            if len(body) >= LARGE_BYTES or not (call.shortcut and call.shortcut.reply(reply)):
                await send({"type": "http.response.start", "status": status, "headers": headers})
                if len(body) >= LARGE_BYTES:  # The next send waits until the client has taken this one.
                    await send({"type": "http.response.body", "body": body, "more_body": True})
                    body = b""
                await send({"type": "http.response.body", "body": body})
        finally:
            call.claim.release()
        if service.settings.access_log:
            service.log_access("http", f"{scope['method']} {scope['path']}", status, call.client, started)

    async def _other_scope(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            await send({"type": "websocket.close"})
            return
        while (await receive())["type"] == "lifespan.startup":
            await send({"type": "lifespan.startup.complete"})
        await self.aclose()
        await send({"type": "lifespan.shutdown.complete"})

    def _route(self, scope: Message, call: Call) -> Any:
        path, root = scope["path"], scope.get("root_path")
        if root and path.startswith(root + "/"):
            path = path[len(root) :]
        route = find_route(path)
        if route is None:
            raise RequestError(
                f"There is no route {brief(path)}. The protocol's begin with /v2.", Status.NOT_FOUND
            )
        method, handler, arguments = route
        if handler not in _WITHOUT_TOKEN:
            self._service.authorize(call.headers.get(b"authorization"))
        if scope["method"] != method and (scope["method"], method) != ("HEAD", "GET"):
            raise RequestError(f"{brief(path)} takes {method}.", Status.WRONG_METHOD)
        if handler == "_infer":
            return self._infer(call, arguments["name"], arguments["version"])
        # The content type is ignored, so any page could otherwise post to a server on localhost.
        if method == "POST" and b"origin" in call.headers:
            raise RequestError("A web page may not control the server.", Status.FORBIDDEN)
        return getattr(self, handler)(call, **arguments)

    async def _infer(self, call: Call, name: str, version: str) -> Reply:
        service = self._service
        json_length = call.length(JSON_LENGTH)
        body = call.ready_body() or await call.body()
        if (len(body) if json_length is None else json_length) < _HEAVY_BYTES:
            request = self._templates.decode(body, json_length)
        else:
            request = await asyncio.to_thread(http_codec.decode_request, body, json_length, service.limits)
        future = service.infer(name, version, request, call.claim, call.client)
        if not future.done():
            await call.unless_client_leaves(future)
        response = future.result()
        is_owed = request.sequence is not None
        if _is_heavy(response):
            call.claim.answer(response.nbytes(), is_owed=is_owed)
            content, json_length = await asyncio.to_thread(http_codec.encode_response, response)
        else:
            content, json_length = http_codec.encode_response(response)
        headers = [JSON] if json_length is None else [_BINARY, (JSON_LENGTH, b"%d" % json_length)]
        accepted = call.headers.get(b"accept-encoding") if len(content) >= _WORTH_COMPRESSING else None
        if accepted and (coding := compression.choose_coding(accepted.decode("latin-1"))):
            if len(content) < _HEAVY_BYTES // 16:
                content = compression.compress(content, coding)
            else:
                content = await asyncio.to_thread(compression.compress, content, coding)
            headers.append((b"content-encoding", coding.encode()))
        if len(content) >= LARGE_BYTES:
            call.claim.answer(len(content), is_owed=is_owed)
        return Reply(200, headers, content)

    async def _live(self, call: Call) -> Reply:
        return json_reply({"live": True})

    async def _ready(self, call: Call) -> Reply:
        if self._service.is_ready():
            return json_reply({"ready": True})
        return json_reply(
            {"ready": False, "error": "The server is draining, or a model failed to load."}, 503
        )

    async def _model_ready(self, call: Call, name: str, version: str) -> Reply:
        self._service.repository.find(name, version)
        if self._service.is_model_ready(name, version):
            return json_reply({"name": name, "ready": True})
        return json_reply({"name": name, "ready": False, "error": "The server is draining."}, 503)

    async def _metadata(self, call: Call) -> Reply:
        return json_reply(self._service.metadata())

    async def _model_metadata(self, call: Call, name: str, version: str) -> Reply:
        return json_reply(self._service.model_metadata(name, version))

    async def _model_config(self, call: Call, name: str, version: str) -> Reply:
        return json_reply(as_plain(self._service.repository.find(name, version).configuration))

    async def _statistics(self, call: Call, name: str = "", version: str = "") -> Reply:
        return json_reply(self._service.statistics(name, version))

    async def _render_metrics(self, call: Call) -> Reply:
        return Reply(200, [(b"content-type", CONTENT_TYPE)], self._metrics.render())

    async def _index(self, call: Call) -> Reply:
        only_ready = flag((await self._arguments(call)).get("ready", False), "ready")
        return json_reply(await self._service.repository.index(only_ready))

    async def _load(self, call: Call, name: str) -> Reply:
        given = json_values.parameters_of(await self._arguments(call))
        await self._service.load(
            name,
            {
                key: _from_base64(item, key) if key.startswith("file:") else item
                for key, item in given.items()
            },
        )
        return json_reply({})

    async def _unload(self, call: Call, name: str) -> Reply:
        await self._arguments(call)
        await self._service.unload(name)
        return json_reply({})

    async def _region_status(self, call: Call, kind: str, name: str) -> Reply:
        self._service.check_shared_memory(call.client, only_tidies=True)
        return json_reply(self._service.regions.status(kind, name))

    async def _register(self, call: Call, kind: str, name: str) -> Reply:
        self._service.check_shared_memory(call.client)
        given, regions = await self._arguments(call), self._service.regions
        size = natural(given.get("byte_size"), "byte_size")
        if kind == "system":
            regions.register_system(
                name, text(given.get("key"), "key"), natural(given.get("offset", 0), "offset"), size
            )
        else:
            handle = _from_base64(
                json_values.as_object(given.get("raw_handle"), "raw_handle").get("b64"), "b64"
            )
            regions.register_cuda(name, handle, natural(given.get("device_id"), "device_id"), size)
        return json_reply({})

    async def _unregister(self, call: Call, kind: str, name: str) -> Reply:
        self._service.check_shared_memory(call.client, only_tidies=True)
        self._service.regions.unregister(kind, name)
        return json_reply({})

    async def _arguments(self, call: Call) -> dict[str, Any]:
        body = bytes(await call.body())
        return json_values.parse_object(body, self._service.limits) if body.strip() else {}


def _is_heavy(response: InferResponse) -> bool:
    for tensor in response.outputs:
        is_slow = not tensor.binary or tensor.datatype == "BYTES"
        if is_slow and isinstance(tensor.data, np.ndarray) and tensor.data.nbytes > _HEAVY_BYTES:
            return True
    return False


def _from_base64(value: object, what: str) -> bytes:
    encoded = text(value, brief(what))
    try:
        return base64.b64decode(encoded)
    except ValueError:
        raise RequestError(f"{brief(what)} is not base64.") from None
