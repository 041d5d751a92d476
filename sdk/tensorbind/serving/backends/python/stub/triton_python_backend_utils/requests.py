"""The requests that a model gets, and those that it sends to other models."""

import json
import weakref
from collections.abc import Iterable
from typing import Any

from .channel import channel
from .errors import TritonModelException, unsupported
from .responses import InferenceResponse, InferenceResponseSender, checked_parameters, response_of
from .tensors import Tensor, to_send
from .text import as_text

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START, TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 1, 2
TRITONSERVER_MEMORY_GPU, TRITONSERVER_MEMORY_CPU = 0, 1


class PreferredMemory:
    """Only a preference: tensors always reach a model on the host."""

    def __init__(self, preferred_memory_type: int, preferred_device_id: int = 0) -> None:
        self.memory_type, self.device_id = preferred_memory_type, preferred_device_id


class InferenceTrace:
    def get_context(self) -> None:
        """Requests are not traced."""


class InferenceRequest:
    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        *,
        inputs: Iterable[Tensor],
        requested_output_names: Iterable[str],
        model_name: str,
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory | None = None,
        trace: InferenceTrace | None = None,
        parameters: dict[str, Any] | str | None = None,
    ) -> None:
        self._id, self._flags, self._timeout = as_text(request_id), int(flags), int(timeout)
        self._correlation_id = (as_text if isinstance(correlation_id, str | bytes) else int)(correlation_id)
        self._inputs, self._outputs = list(inputs), list(dict.fromkeys(map(as_text, requested_output_names)))
        if not all(isinstance(tensor, Tensor) for tensor in self._inputs):
            raise TritonModelException(
                f"The inputs for model {model_name!r} must be a list of pb_utils.Tensor."
            )
        self._model, self._version = as_text(model_name), int(model_version)
        self._parameters = checked_parameters(parameters)
        self._sender: InferenceResponseSender | None = None

    def inputs(self) -> list[Tensor]:
        return list(self._inputs)

    def request_id(self) -> str:
        return self._id

    def correlation_id(self) -> int | str:
        return self._correlation_id

    def flags(self) -> int:
        return self._flags

    def set_flags(self, flags: int) -> None:
        self._flags = flags

    def timeout(self) -> int:
        return self._timeout

    def parameters(self) -> str:
        return json.dumps(self._parameters)

    def requested_output_names(self) -> set[str]:
        return set(self._outputs)

    def trace(self) -> InferenceTrace:
        return InferenceTrace()

    def get_response_sender(self) -> InferenceResponseSender:
        if self._sender is None:
            raise TritonModelException("Only a request that was given to execute has a response sender.")
        return self._sender

    def is_cancelled(self) -> bool:
        return self.get_response_sender().is_cancelled()

    def set_release_flags(self, flags: int) -> None:
        raise TritonModelException(unsupported("InferenceRequest.set_release_flags"))

    def exec(self, decoupled: bool = False) -> "InferenceResponse | ResponseIterator":
        """Copy the inputs to the other model. Unless `decoupled`, it blocks until that has answered."""
        responses = self._send(decoupled)
        return responses if decoupled else next(responses)

    def async_exec(self, decoupled: bool = False) -> Any:
        """As `exec`, to be awaited."""
        import asyncio

        loop, responses = asyncio.get_running_loop(), self._send(decoupled)
        return loop.run_in_executor(None, iter if decoupled else next, responses)

    def _send(self, streams: bool) -> "ResponseIterator":
        own = {"timeout": self._timeout, "sequence_id": self._correlation_id}
        if self._correlation_id:
            own["sequence_start"] = bool(self._flags & TRITONSERVER_REQUEST_FLAG_SEQUENCE_START)
            own["sequence_end"] = bool(self._flags & TRITONSERVER_REQUEST_FLAG_SEQUENCE_END)
        plain = {
            "id": self._id,
            "model": self._model,
            "version": str(self._version) if self._version > 0 else "",
            "inputs": [(tensor.name(), to_send(tensor)) for tensor in self._inputs],
            "outputs": self._outputs,
            "parameters": self._parameters | own,
        }
        return ResponseIterator(*channel.ask("call", plain, bool(streams)))


class ResponseIterator:
    """Another model's responses. As in Triton, a decoupled model's last one may hold nothing."""

    def __init__(self, number: int, answers: Any) -> None:
        self._number, self._answers = number, answers
        self._if_dropped = weakref.finalize(self, channel.chores.put, ("send", "stop", number))

    def __iter__(self) -> "ResponseIterator":
        return self

    def __next__(self) -> InferenceResponse:
        if not self._if_dropped.alive:
            raise StopIteration
        plain, is_last = self._answers.get()
        if is_last:
            self._if_dropped.detach()
        else:
            channel.send("read", self._number)
        return response_of(plain)

    def cancel(self) -> None:
        channel.send("stop", self._number)


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    return bool(channel.ask("is_ready", as_text(model_name), as_text(model_version))[1].get()[0])
