"""A model's tensors, which are NumPy arrays on the host, and the names of their types."""

import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import TritonModelException
from .text import as_text

# In the order of their numbers, from 1.
TRITON_STRING_TO_NUMPY: dict[str, Any] = {
    "TYPE_BOOL": bool,
    **{
        f"TYPE_{kind.upper()}{bits}": np.dtype(f"{kind}{bits}").type
        for kind in ("uint", "int")
        for bits in (8, 16, 32, 64)
    },
    **{f"TYPE_FP{bits}": np.dtype(f"float{bits}").type for bits in (16, 32, 64)},
    "TYPE_STRING": np.object_,
}
_DTYPES = [np.dtype(kind) for kind in TRITON_STRING_TO_NUMPY.values()]
_LENGTH = struct.Struct("<I")


def triton_string_to_numpy(triton_type_string: str) -> Any:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> Any:
    return _DTYPES[data_type - 1].type if 0 < data_type <= len(_DTYPES) else None


def numpy_to_triton_type(data_type: Any) -> int | None:
    dtype = np.dtype(object if np.dtype(data_type).kind in "SUT" else data_type)
    return _DTYPES.index(dtype) + 1 if dtype in _DTYPES else None


def as_bytes(array: NDArray[Any]) -> NDArray[Any]:
    """A new array of bytes. Anything else becomes its text, in UTF-8."""
    items = (
        bytes(item) if isinstance(item, bytes | bytearray) else str(item).encode() for item in array.flat
    )
    return np.fromiter(items, object, array.size).reshape(array.shape)


def serialize_byte_tensor(input_tensor: NDArray[Any]) -> bytes:
    return b"".join(_LENGTH.pack(len(item)) + item for item in as_bytes(input_tensor).flat)


def deserialize_bytes_tensor(encoded_tensor: Any) -> NDArray[Any]:
    raw, items, end = bytes(encoded_tensor), [], 0
    while end < len(raw):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(raw, end)[0]
        items.append(raw[start:end])
    return np.fromiter(items, object, len(items))


class _Capsule:
    """NumPy takes only an object that gives a capsule."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule


class Tensor:
    """It views its array, which is copied when a response or a call is sent."""

    def __init__(self, name: str, numpy_array: NDArray[Any]) -> None:
        if not isinstance(name, str | bytes) or not name:
            raise TritonModelException(
                f"A tensor's name must be a string that is not empty, but it is {name!r}."
            )
        if not isinstance(numpy_array, np.ndarray | np.generic):
            raise TritonModelException(
                f"Tensor {name!r} takes a NumPy array, but it got a {type(numpy_array).__name__}. Convert it."
            )
        array = np.asarray(numpy_array, order="C")
        if numpy_to_triton_type(array.dtype) is None:
            raise TritonModelException(f"Tensor {name!r} is {array.dtype}, which Python models cannot carry.")
        self._name, self._array = as_text(name), array

    @staticmethod
    def from_dlpack(name: str, source: Any) -> "Tensor":
        try:
            return Tensor(name, np.from_dlpack(source if hasattr(source, "__dlpack__") else _Capsule(source)))
        except (BufferError, RuntimeError, ValueError) as error:
            raise TritonModelException(
                f"Tensor {name!r} must be on the host, in a type that NumPy has: {error} Call .cpu() first."
            ) from None

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> NDArray[Any]:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int | None:
        return numpy_to_triton_type(self._array.dtype)

    def is_cpu(self) -> bool:
        return True

    def to_dlpack(self) -> Any:
        return self._array.__dlpack__()

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()


def received(arrays: dict[str, NDArray[Any]]) -> list[Tensor]:
    """Tensors that the model may write to."""
    return [
        Tensor(name, as_bytes(array) if array.dtype.hasobject else np.require(array, requirements=["A", "W"]))
        for name, array in arrays.items()
    ]


def to_send(tensor: Tensor) -> NDArray[Any]:
    array = tensor.as_numpy()
    return as_bytes(array) if array.dtype.kind in "OSUT" else array
