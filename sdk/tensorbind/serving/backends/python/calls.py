"""A Python model's calls to other models, which Triton calls business logic scripting."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tensorbind.serving.backends.python.process import ModelProcess
from tensorbind.serving.backends.python.values import plain_response
from tensorbind.serving.failures import RequestError, Status, for_client
from tensorbind.serving.model import Neighbours, ServedModel
from tensorbind.serving.protocol.messages import InferResponse, RequestedOutput, new_request


@dataclass(slots=True)
class _Call:
    future: "asyncio.Future[InferResponse]"
    unread: deque[Callable[[], None]] = field(default_factory=deque)


class Calls:
    """Those of one served model. Only the event loop's thread touches it."""

    def __init__(self, caller: ServedModel, neighbours: Neighbours) -> None:
        self._caller = caller
        self._neighbours = neighbours
        self._calls: dict[tuple[ModelProcess, int], _Call] = {}

    def receive(self, process: ModelProcess, kind: str, number: int, *rest: Any) -> None:
        call = self._calls.get((process, number))
        if kind == "call":
            try:
                self._start(process, number, *rest)
            except Exception as error:
                process.post("answer", number, plain_response(for_client(error)), True)
        elif call is not None and kind == "read":
            call.unread.popleft()()
        elif call is not None:
            call.future.cancel()

    def is_ready(self, name: str, version: str) -> bool:
        """Any thread may call this one, so that a model can ask while it loads."""
        return any(version in ("", model.version) for model in self._neighbours.served(name))

    def cancel_all(self, process: ModelProcess) -> None:
        for (owner, _), call in self._calls.items():
            if owner is process:
                call.future.cancel()

    def _start(self, process: ModelProcess, number: int, given: dict[str, Any], streams: bool) -> None:
        request = new_request(given["id"], given["parameters"], binary_by_default=True)
        request.inputs = given["inputs"]
        request.outputs = [RequestedOutput(name) for name in given["outputs"]]
        model = self._neighbours.find(given["model"], given["version"], request.sequence)
        if model is self._caller and len(model.plan.devices) == 1 and not model.is_decoupled:
            raise RequestError(f"Model {model.name!r} calls itself, and would wait for its one instance.")
        if model.is_decoupled and not streams:
            raise RequestError(f"Model {model.name!r} is decoupled. Call it with exec(decoupled=True).")
        request.emit = partial(self._pass_on, process, number)
        future = model.submit(request)
        self._calls[process, number] = _Call(future)
        future.add_done_callback(partial(self._finish, process, number))

    def _pass_on(
        self,
        process: ModelProcess,
        number: int,
        outcome: InferResponse | RequestError,
        taken: Callable[[], None],
    ) -> None:
        if (call := self._calls.get((process, number))) is not None:
            call.unread.append(taken)
            process.post("answer", number, plain_response(outcome), False)

    def _finish(self, process: ModelProcess, number: int, future: "asyncio.Future[InferResponse]") -> None:
        del self._calls[process, number]
        if future.cancelled():
            outcome: InferResponse | RequestError = RequestError("The call was cancelled.", Status.ABANDONED)
        else:
            outcome = for_client(error) if (error := future.exception()) else future.result()
        process.post("answer", number, plain_response(outcome), True)
