"""An inference request and its response, whichever protocol carried them."""

from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass, field

import numpy as np

from tensorbind.config.base import brief
from tensorbind.dtypes import Array
from tensorbind.serving.failures import RequestError
from tensorbind.serving.protocol.pieces import Pieces, Scattered
from tensorbind.serving.settings import Limits
from tensorbind.tensor import Tensor

Parameters = Mapping[str, object]

MAX_ID_LENGTH = 1024
MAX_MEMBERS = 128
_WANTS_FINAL = "triton_enable_empty_final_response"
_OWN_PARAMETERS = frozenset(
    (
        "binary_data_output",
        "priority",
        "timeout",
        "sequence_id",
        "sequence_start",
        "sequence_end",
        _WANTS_FINAL,
    )
)


@dataclass(slots=True)
class SharedSpan:
    """Bytes of a registered shared memory region."""

    region: str
    offset: int
    size: int

    def parameters(self) -> dict[str, str | int]:
        return {
            "shared_memory_region": self.region,
            "shared_memory_offset": self.offset,
            "shared_memory_byte_size": self.size,
        }


@dataclass(slots=True)
class WireTensor:
    """A tensor whose elements are in `data`, or in the shared memory that it names."""

    name: str
    datatype: str
    shape: tuple[int, ...]
    data: Array | Scattered | Tensor | SharedSpan
    """A Tensor is on a GPU, on its way from one model to another."""
    binary: bool = True
    packed: bytes | memoryview | None = None
    """Many strings in the binary layout, which would take the event loop too long to make."""


@dataclass(slots=True)
class RequestedOutput:
    name: str
    binary: bool = True
    classes: int = 0
    span: SharedSpan | None = None
    on_device: bool = False
    """Whether a result on a GPU may stay there."""


@dataclass(slots=True)
class SequenceStep:
    id: int | str
    start: bool
    end: bool


@dataclass(slots=True)
class InferRequest:
    id: str = ""
    inputs: list[WireTensor] = field(default_factory=list)
    outputs: list[RequestedOutput] = field(default_factory=list)
    binary_outputs: bool = True
    sequence: SequenceStep | None = None
    priority: int = 0
    timeout_microseconds: int = 0
    parameters: Parameters | None = None
    """Those that mean nothing to the server."""
    wants_final: bool = False
    """Whether a decoupled model's last word is sent even if it holds no output."""
    bare_input: memoryview | Pieces | None = None
    """The bytes of the model's only input, when the request has nothing else."""
    shares_memory: bool = False
    on_device: bool = False
    """Whether an input is a Tensor."""
    is_step: bool = False
    """Whether an ensemble has accepted it already."""
    emit: "Emit | None" = None
    """Set by a caller that can take many responses. A model that gives only one clears it."""

    def again(self, request_id: str, inputs: list[WireTensor]) -> "InferRequest":
        """A request with the same outputs and parameters."""
        return InferRequest(
            request_id,
            inputs,
            self.outputs.copy(),
            self.binary_outputs,
            self.sequence,
            self.priority,
            self.timeout_microseconds,
            self.parameters,
            self.wants_final,
        )


@dataclass(slots=True)
class InferResponse:
    model: str
    version: str
    id: str
    outputs: list[WireTensor]
    parameters: Parameters | None = None

    def nbytes(self) -> int:
        """About the size of its tensors on the host, but for the text of strings."""
        return sum(tensor.data.nbytes for tensor in self.outputs if isinstance(tensor.data, np.ndarray))


Emit = Callable[[InferResponse | RequestError, Callable[[], None]], None]
"""Takes each response of a decoupled model but the final one, on the event loop.

It calls the function once the response has left. A model that is far ahead of those calls must wait.
"""


def natural(value: object, what: str) -> int:
    """`value`, which must be a whole number that is not negative."""
    if type(value) is not int or value < 0:
        raise RequestError(f"{what} must be a whole number from 0 up, but it is {described(value)}.")
    return value


def flag(value: object, what: str) -> bool:
    if type(value) is not bool:
        raise RequestError(f"{what} must be true or false, but it is {described(value)}.")
    return value


def text(value: object, what: str) -> str:
    if type(value) is not str:
        raise RequestError(f"{what} must be a string, but it is {described(value)}.")
    return value


def described(value: object) -> str:
    """A short account of a value from a request."""
    if value is None:
        return "missing"
    if isinstance(value, str | bytes | int | float):
        return brief(value)
    return "an object" if hasattr(value, "keys") else "an array"


def check_count(items: Sized, what: str, limits: Limits) -> None:
    if len(items) > limits.max_tensors:
        raise RequestError(f"There are {len(items):,} {what}, but max_tensors is {limits.max_tensors:,}.")


def new_request(request_id: object, parameters: Parameters, *, binary_by_default: bool) -> InferRequest:
    """A request with no tensors yet."""
    request = InferRequest(text(request_id, "id"), [], [], binary_by_default)
    if len(request.id) > MAX_ID_LENGTH:
        raise RequestError(f"id has {len(request.id):,} characters, but the most is {MAX_ID_LENGTH:,}.")
    if not parameters:
        return request
    for name in parameters:
        if name.startswith("triton_") and name != _WANTS_FINAL:
            raise RequestError(f"Parameter {brief(name)} has a reserved prefix. Rename it.")
    binary = flag(parameters.get("binary_data_output", False), "binary_data_output")
    request.binary_outputs = binary or binary_by_default
    request.priority = natural(parameters.get("priority", 0), "priority")
    request.timeout_microseconds = natural(parameters.get("timeout", 0), "timeout")
    request.sequence = _sequence_step(parameters)
    request.wants_final = flag(parameters.get(_WANTS_FINAL, False), _WANTS_FINAL)
    request.parameters = {name: value for name, value in parameters.items() if name not in _OWN_PARAMETERS}
    return request


def _sequence_step(parameters: Parameters) -> SequenceStep | None:
    given = parameters.get("sequence_id", 0)
    sequence_id = given if isinstance(given, str) else natural(given, "sequence_id, unless a string,")
    start = flag(parameters.get("sequence_start", False), "sequence_start")
    end = flag(parameters.get("sequence_end", False), "sequence_end")
    if isinstance(sequence_id, str) and len(sequence_id) > MAX_ID_LENGTH:
        raise RequestError(f"sequence_id has {len(sequence_id):,} characters; the most is {MAX_ID_LENGTH:,}.")
    if sequence_id:
        return SequenceStep(sequence_id, start, end)
    if start or end:
        raise RequestError("sequence_start and sequence_end need a sequence_id that is not 0 or empty.")
    return None


def shared_span(parameters: Parameters, name: str, request: InferRequest) -> SharedSpan | None:
    """The shared memory that a tensor's parameters name, if any. Marks `request` as using it."""
    if "shared_memory_region" not in parameters:
        return None
    request.shares_memory = True
    of = f" of {brief(name)}"
    return SharedSpan(
        text(parameters["shared_memory_region"], "shared_memory_region" + of),
        natural(parameters.get("shared_memory_offset", 0), "shared_memory_offset" + of),
        natural(parameters.get("shared_memory_byte_size"), "shared_memory_byte_size" + of),
    )


def add_requested_output(request: InferRequest, name: str, parameters: Parameters) -> None:
    output = RequestedOutput(name, request.binary_outputs)
    if parameters:
        output.binary = flag(parameters.get("binary_data", output.binary), "binary_data")
        output.classes = natural(parameters.get("classification", 0), "classification")
        output.span = shared_span(parameters, name, request)
    if output.classes and output.span:
        raise RequestError(f"Output {brief(name)} asks for both classification and shared memory. Pick one.")
    request.outputs.append(output)
