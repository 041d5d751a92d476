"""A model's responses, and the sender through which a decoupled model gives them."""

import json
import threading
import weakref
from collections.abc import Collection, Iterable
from typing import Any

from .channel import channel
from .errors import TritonError, TritonModelException
from .tensors import Tensor, received, to_send

TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1

# How far a model may be ahead of one client, and the least that a response counts for.
_WINDOW_BYTES = 4 << 20
_LEAST_BYTES = 1 << 10


def checked_parameters(parameters: dict[str, Any] | str | None) -> dict[str, Any]:
    given = json.loads(parameters) if isinstance(parameters, str) else dict(parameters or {})
    for name, value in given.items():
        is_plain = isinstance(value, str | float) or (isinstance(value, int) and -(2**63) <= value < 2**63)
        if not isinstance(name, str) or not is_plain:
            raise TritonModelException(
                f"Parameter {name!r} must be a string, a number or a boolean, not {value!r}."
            )
    # Subclasses, such as an enum or NumPy's float64, become the plain types.
    return json.loads(json.dumps(given)) if given else {}


class InferenceResponse:
    def __init__(
        self,
        output_tensors: Iterable[Tensor] = (),
        error: TritonError | None = None,
        parameters: dict[str, Any] | None = None,
    ) -> None:
        self._tensors = list(output_tensors)
        if not all(isinstance(tensor, Tensor) for tensor in self._tensors):
            raise TritonModelException("output_tensors must be a list of pb_utils.Tensor.")
        self._error = error if error is None or isinstance(error, TritonError) else TritonError(error)
        self._parameters = checked_parameters(parameters)

    def output_tensors(self) -> list[Tensor]:
        return list(self._tensors)

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return json.dumps(self._parameters)


def plain_response(response: InferenceResponse, wanted: Collection[str]) -> Any:
    if not isinstance(response, InferenceResponse):
        raise TritonModelException(
            f"A response must be an InferenceResponse, not a {type(response).__name__}."
        )
    if (error := response.error()) is not None:
        return {}, (error.message(), error.code()), {}
    arrays = {each.name(): to_send(each) for each in response.output_tensors() if each.name() in wanted}
    return arrays, None, response._parameters


def response_of(plain: Any) -> InferenceResponse:
    arrays, error, parameters = plain
    return InferenceResponse(received(arrays), error and TritonError(*error), parameters)


def failure(message: str) -> Any:
    return {}, (message, TritonError.INTERNAL), {}


class InferenceResponseSender:
    """Any thread may use it. `send` blocks while the client is far behind."""

    def __init__(self, number: int, wanted: Collection[str], is_decoupled: bool) -> None:
        self._number, self._wanted, self._is_decoupled = number, wanted, is_decoupled
        self._changed = threading.Condition()
        self._sending = threading.Lock()
        self._ahead = 0
        self._is_cancelled = False
        self._held: Any = None
        # Without this, a client would wait for ever for a request that the model has forgotten.
        forgotten = failure("The model dropped the request without a final response.")
        self._if_dropped = weakref.finalize(
            self, channel.chores.put, ("send", "response", number, forgotten, 0)
        )

    def is_cancelled(self) -> bool:
        return self._is_cancelled

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        if flags not in (0, TRITONSERVER_RESPONSE_COMPLETE_FINAL) or (response is None and not flags):
            raise TritonModelException(
                "send takes a response, the flag TRITONSERVER_RESPONSE_COMPLETE_FINAL, or both."
            )
        plain = None if response is None else plain_response(response, self._wanted)
        with self._sending:
            if not self._if_dropped.alive:
                raise TritonModelException("The request has had its final response, so no more can be sent.")
            if not self._is_decoupled:
                if (plain is None) == (self._held is None):
                    raise TritonModelException("A model that is not decoupled sends exactly one response.")
                plain = self._held = plain or self._held
            if flags:
                self._if_dropped.detach()
                channel.send("response", self._number, plain, 0)
            elif self._is_decoupled and (size := self._wait_for_room(plain)):
                channel.send("response", self._number, plain, size)

    def _wait_for_room(self, plain: Any) -> int:
        """The size that the response counts for, or 0 if nobody wants it."""
        arrays = plain[0].values()
        size = _LEAST_BYTES + sum(
            a.nbytes + (sum(map(len, a.flat)) if a.dtype.hasobject else 0) for a in arrays
        )
        with self._changed:
            self._changed.wait_for(lambda: self._ahead < _WINDOW_BYTES or self._is_cancelled)
            self._ahead += size
        return 0 if self._is_cancelled else int(size)

    def _hear(self, taken: int | None = None) -> None:
        """The client has taken so many bytes, or has left."""
        with self._changed:
            self._ahead -= taken or 0
            self._is_cancelled |= taken is None
            self._changed.notify_all()

    def _close(self) -> bool:
        """Whether it was still open."""
        return self._if_dropped.detach() is not None
