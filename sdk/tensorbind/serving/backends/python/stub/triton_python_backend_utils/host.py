"""The main program of a model's process: it imports model.py, and calls it as the server says."""

import importlib
import json
import os
import sys
import threading
import traceback
from collections.abc import Coroutine, Iterator
from functools import cached_property, partial
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary

from .channel import channel
from .configuration import ModelConfig, using_decoupled_model_transaction_policy
from .errors import TritonModelException, unsupported
from .requests import InferenceRequest
from .responses import InferenceResponseSender, failure, plain_response
from .tensors import received

Requests = dict[int, InferenceRequest]


class Host:
    def __init__(self) -> None:
        self._senders: WeakValueDictionary[int, InferenceResponseSender] = WeakValueDictionary()
        self._model: Any = None
        self._background: set[Any] = set()

    def listen(self, messages: Iterator[tuple[Any, ...]]) -> None:
        """On a thread of its own, so that answers and cancellations arrive while `execute` runs."""
        try:
            for kind, *rest in messages:
                self._hear(kind, *rest)
                del rest
        except BaseException:
            traceback.print_exc()
        os._exit(1)  # The server has gone, and nobody else would end this process.

    def _hear(self, kind: str, *rest: Any) -> None:
        if kind == "answer":
            number, value, is_last = rest
            (channel.calls.pop(number) if is_last else channel.calls[number]).put((value, is_last))
        elif kind in ("cancel", "taken"):
            if (sender := self._senders.get(rest[0])) is not None:
                sender._hear(*rest[1:])
        elif kind == "execute":
            # The senders are made here, so that a cancellation that follows finds them.
            for number, plain in rest[0].items():
                plain["sender"] = InferenceResponseSender(number, plain["outputs"], self._is_decoupled)
                self._senders[number] = plain["sender"]
            channel.chores.put((kind, *rest))
        else:
            channel.chores.put((kind, *rest))

    def work(self) -> None:
        while (chore := channel.chores.get())[0] != "finalize":
            kind, *rest = chore
            try:
                if kind == "send":
                    channel.send(*rest)
                elif kind == "import":
                    self._import(*rest)
                else:
                    channel.send("done", getattr(self, f"_{kind}")(*rest))
            except BaseException as error:
                _report(error, is_awaited=True)
            del chore, rest
        try:
            getattr(self._model, "finalize", lambda: None)()
        except BaseException as error:
            _report(error, is_awaited=False)

    def _import(self, path: str, version: str) -> None:
        file = Path(path)
        channel.model_folder = str(file.parent)
        # As in Triton, the file is part of a package that is named for its version, and its neighbours can
        # be imported both ways. The server's working folder comes after them.
        here = [entry for entry in sys.path if Path(entry).resolve() == Path.cwd()]
        own = [file.parent, *([file.parent.parent] if file.parent.name == version else [])]
        sys.path[:] = [*(entry for entry in sys.path if entry not in here), *map(str, own), *here]
        sys.modules[version] = package = ModuleType(version)
        package.__path__ = [str(file.parent)]
        self._class = getattr(importlib.import_module(f"{version}.{file.stem}"), "TritonPythonModel", None)
        if not callable(getattr(self._class, "execute", None)):
            raise TritonModelException(f"{file.name} needs a class TritonPythonModel with a method execute.")

    def _complete(self, config: str) -> str:
        completed = getattr(self._class, "auto_complete_config", lambda same: same)(ModelConfig(config))
        if not isinstance(completed, ModelConfig):
            raise TritonModelException("auto_complete_config must return the ModelConfig that it was given.")
        return json.dumps(completed.as_dict())

    def _initialize(self, arguments: dict[str, str]) -> None:
        self._is_decoupled = using_decoupled_model_transaction_policy(json.loads(arguments["model_config"]))
        model = self._class()  # type: ignore[misc]
        getattr(model, "initialize", lambda _: None)(arguments)
        self._model = model

    def _execute(self, plains: dict[int, Any]) -> dict[int, Any]:
        """The responses that `execute` returned, by the number of their request."""
        try:
            requests = {number: _request(plain) for number, plain in plains.items()}
            result = self._model.execute(list(requests.values()))
            if isinstance(result, Coroutine):
                result = self._await(result, requests)
            return self._returned(result, requests)
        except BaseException:
            for plain in plains.values():
                plain["sender"]._close()
            raise

    def _returned(self, result: Any, requests: Requests) -> dict[int, Any]:
        if result is None:
            return {}
        if self._is_decoupled:
            raise TritonModelException(
                "A decoupled model's execute returns None, and uses the response senders."
            )
        if not isinstance(result, list | tuple) or len(result) != len(requests):
            got = f"{len(result)}" if isinstance(result, list | tuple) else f"a {type(result).__name__}"
            raise TritonModelException(
                f"execute must return a list of {len(requests)} responses, but it gave {got}."
            )
        responses = {
            number: plain_response(response, request.requested_output_names())
            for (number, request), response in zip(requests.items(), result, strict=True)
            if response is not None
        }
        return {n: plain for n, plain in responses.items() if requests[n].get_response_sender()._close()}

    @cached_property
    def _loop(self) -> Any:
        import asyncio

        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, daemon=True).start()
        return loop

    def _await(self, coroutine: Coroutine[Any, Any, Any], requests: Requests) -> Any:
        """A decoupled model's goes on beside later ones."""
        import asyncio

        future = asyncio.run_coroutine_threadsafe(_without_exit(coroutine), self._loop)
        if not self._is_decoupled:
            return future.result()
        self._background.add(future)
        future.add_done_callback(partial(self._finished, requests))
        return None

    def _finished(self, requests: Requests, future: Any) -> None:
        self._background.discard(future)
        try:
            self._returned(future.result(), requests)
        except BaseException as error:
            summary = _report(error, is_awaited=False)
            for number, request in requests.items():
                if request.get_response_sender()._close():
                    channel.send("response", number, failure(summary), 0)


async def _without_exit(coroutine: Coroutine[Any, Any, Any]) -> Any:
    try:
        return await coroutine
    except (SystemExit, KeyboardInterrupt) as error:  # It would stop the loop, and every later request.
        raise TritonModelException(f"execute raised {error!r}.") from error


def _request(plain: dict[str, Any]) -> InferenceRequest:
    correlation_id, flags = plain["sequence"]
    request = InferenceRequest(
        plain["id"],
        correlation_id,
        inputs=received(plain["inputs"]),
        requested_output_names=plain["outputs"],
        model_name="",
        flags=flags,
        timeout=plain["timeout"],
    )
    request._sender, request._parameters = plain["sender"], plain["parameters"]
    return request


def _report(error: BaseException, *, is_awaited: bool) -> str:
    summary = f"{type(error).__name__}: {error}"[:2000]
    if isinstance(error, ImportError) and error.name == __package__:
        summary = f"{summary.partition(' (')[0]}. {unsupported('That name')}"
    channel.send("failed", summary, "".join(traceback.format_exception(error)), is_awaited)
    return summary


def main() -> None:
    del sys.argv[1:]  # A model's code may parse them.
    host = Host()
    threading.Thread(target=host.listen, args=[channel.open()], daemon=True).start()
    host.work()
