"""DLPack, both ways, for host and CUDA memory.

NumPy builds and consumes the capsules, so that the deleters are its C code and not Python callbacks. It
knows neither device memory nor the ml_dtypes types, so it is shown unsigned integers on the host, which it
never reads, and the capsule's device and type fields are rewritten around it.
"""

import ctypes
from contextlib import suppress
from typing import Any

import numpy as np

from tensorbind.dtypes import DataType
from tensorbind.errors import DataTypeError, SharingError
from tensorbind.memory.cuda.context import driver
from tensorbind.memory.cuda.stream import LEGACY_STREAM, Stream, utility_stream
from tensorbind.memory.external_use import ExternalUse
from tensorbind.place import CPU, Place
from tensorbind.tensor.copying import copy_of
from tensorbind.tensor.exporting import may_alias
from tensorbind.tensor.region import Region

_HOST, _CUDA, _CUDA_HOST, _CUDA_MANAGED = 1, 2, 3, 13
_READ_ONLY_FLAG, _COPIED_FLAG = 1, 2
_UNORDERED = -1
_UINT_CODE = 1
_SPECIAL_CODES = {
    DataType.BFLOAT16: 4,
    DataType.FLOAT8_E4M3FN: 10,
    DataType.FLOAT8_E4M3FNUZ: 11,
    DataType.FLOAT8_E5M2: 12,
    DataType.FLOAT8_E5M2FNUZ: 13,
    DataType.FLOAT8_E8M0FNU: 14,
}
_SPECIAL_TYPES = {code: dtype for dtype, code in _SPECIAL_CODES.items()}
# Libraries whose tensors can all be changed in place, which a capsule before DLPack 1.0 cannot say.
_MUTABLE_PRODUCERS = frozenset({"cupy", "onnxruntime", "paddle", "torch"})


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def is_capsule(value: object) -> bool:
    return type(value).__name__ == "PyCapsule"


def is_on_device(producer: Any) -> bool:
    try:
        return producer.__dlpack_device__()[0] in (_CUDA, _CUDA_MANAGED)
    except (BufferError, TypeError):  # Older Arrow releases raise for any type that they cannot export.
        return False


def device_of(place: Place) -> tuple[int, int]:
    """DLPack's device. Pinned memory counts as the CPU's, which every consumer accepts."""
    return (_CUDA, place.device_id) if place.is_cuda else (_HOST, 0)


def export(
    region: Region,
    own_stream: Stream | None,
    subject: str,
    *,
    stream: int | None,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
) -> Any:
    """A capsule that holds the Storage, or a copy: see Note [Exports].

    On CUDA the consumer's `stream` is made to wait, not the host.
    """
    if region.dtype.bits < 8:
        raise SharingError(f"{subject}: DLPack expects {region.dtype} to be packed. Use copy_to_cpu().")
    place = region.place
    if dl_device is not None and tuple(dl_device) != device_of(place):
        if tuple(dl_device) != (_HOST, 0) or copy is False:
            raise SharingError(
                f"{subject} is on {place} and cannot be exported to DLPack device {tuple(dl_device)} "
                "as it is. Move it with set_place() first."
            )
        place, copy = CPU, True
    versioned = max_version is not None and max_version[0] >= 1
    if copy:
        region = copy_of(region, place, own_stream)
    elif region.storage.readonly and not versioned:
        raise SharingError(f"{subject} is read-only, which DLPack before 1.0 cannot say. Export a copy.")
    elif not may_alias(region):
        if copy is False:
            raise SharingError(
                f"{subject} is state, read-only memory or a result that something else holds, and a DLPack "
                "consumer could write to it. Leave out copy=False."
            )
        region, copy = copy_of(region, place, own_stream).read_only(), True
    elif region.nbytes and any(n > 1 and s < 0 for n, s in zip(region.shape, region.strides, strict=True)):
        raise SharingError(
            f"{subject} steps backwards through memory, on which PyTorch ends the process. "
            "Pass copy=True, or use np.asarray() for a view."
        )
    holder = _order_consumer(region, stream, subject)
    dtype = np.dtype(f"u{region.dtype.itemsize}") if region.dtype.is_extended else region.dtype.dtype
    # NumPy gives an older consumer only writable memory.
    array = region.window(dtype, writable=region.writable or not versioned, holder=holder)
    try:
        capsule = array.__dlpack__(max_version=(1, 0) if versioned else None)
    except BufferError as error:
        raise SharingError(f"{subject} cannot be exported through DLPack: {error} Export a copy.") from None
    tensor, managed = _fields(capsule, subject)
    tensor.device_type, tensor.device_id = device_of(place)
    tensor.code = _SPECIAL_CODES.get(region.dtype, tensor.code)
    if managed is not None and copy:
        managed.flags |= _COPIED_FLAG
    return capsule


def _order_consumer(region: Region, stream: int | None, subject: str) -> object:
    """Make the data safe for the consumer, and give what its capsule must hold."""
    storage = region.storage
    if not region.place.is_cuda:
        if stream not in (None, _UNORDERED):
            raise SharingError(f"{subject} is host memory, so DLPack's stream must be None, not {stream!r}.")
        storage.wait()
        return storage
    if stream == 0:
        raise SharingError(f"{subject}: DLPack forbids stream 0. Pass 1 or None for the default stream.")
    if stream == _UNORDERED:
        return storage
    return ExternalUse(storage, Stream.wrap(region.place.device_id, stream or LEGACY_STREAM))


def borrow(source: Any, subject: str) -> Region:
    """The memory of a DLPack producer or capsule, which is kept alive. No copy.

    Our later work waits for the producer's.
    """
    if is_capsule(source):
        region = _consume(source, None, subject)
        if region.place.is_cuda:  # A bare capsule names no stream, so assume the default one.
            default = Stream.wrap(region.place.device_id, LEGACY_STREAM)
            region.storage.external_users[0] = lambda ours: ours.follow(default)
        return region
    if not is_on_device(source):
        return _consume(_request(source, None, subject), source, subject)
    device = int(source.__dlpack_device__()[1])
    first = utility_stream(device)
    region = _consume(_request_on_device(source, first, subject), source, subject)
    # A producer orders only this thread's current stream, which a later request may no longer see.
    first.mark([], region.storage)

    def order_after_producer(ours: Stream) -> None:
        # The producer may write again at any time, and asking again is the protocol's only way to wait.
        # It can only be given a stream of its own GPU.
        near = ours if ours.device == device else first
        _request_on_device(source, near, subject)
        if near is not ours:
            ours.follow(near)

    region.storage.external_users[0] = order_after_producer
    return region


def _request_on_device(source: Any, stream: Stream, subject: str) -> Any:
    """A capsule whose data is safe for later work on `stream`."""
    with driver().current(stream.device):  # PyTorch exports only from the current GPU.
        try:
            return _request(source, stream.handle, subject)
        except SharingError:  # TensorFlow takes only None, which stands for the default stream.
            capsule = _request(source, None, subject)
            stream.follow(Stream.wrap(stream.device, LEGACY_STREAM))
            return capsule


def _request(source: Any, stream: int | None, subject: str) -> Any:
    try:
        try:
            return source.__dlpack__(stream=stream, max_version=(1, 0), copy=False)
        except TypeError:
            return source.__dlpack__(stream=stream)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise SharingError(f"{subject}: the {type(source).__name__} cannot be shared: {error}") from None


def _fields(capsule: Any, subject: str) -> tuple[_DLTensor, _DLManagedTensorVersioned | None]:
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return _DLTensor.from_address(_capsule_pointer(capsule, name)), None
    if name != b"dltensor_versioned":
        raise SharingError(f"{subject}: a DLPack capsule can be used once, and this one is {name!r}.")
    managed = _DLManagedTensorVersioned.from_address(_capsule_pointer(capsule, name))
    if managed.version[0] != 1:
        raise SharingError(f"{subject}: DLPack {managed.version[0]}.x is not supported. Export version 1.")
    return managed.tensor, managed


class _Ready:
    """A producer whose capsule is already made."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule


def _is_mutable(source: Any) -> bool:
    """Whether a producer is known to allow writes. Arrow, JAX and TensorFlow do not."""
    if any(kind.__module__.partition(".")[0] in _MUTABLE_PRODUCERS for kind in type(source).__mro__):
        return True
    with suppress(Exception):
        interface = getattr(source, "__cuda_array_interface__", None) or source.__array_interface__
        return not interface["data"][1]
    return False


def _consume(capsule: Any, source: Any, subject: str) -> Region:
    tensor, managed = _fields(capsule, subject)
    original = device_type, device_id, code = tensor.device_type, tensor.device_id, tensor.code
    if device_type not in (_HOST, _CUDA, _CUDA_HOST, _CUDA_MANAGED):
        raise SharingError(f"{subject}: DLPack device type {device_type} is not supported. Use CPU or CUDA.")
    special = _SPECIAL_TYPES.get(code)
    tensor.device_type, tensor.device_id, tensor.code = _HOST, 0, _UINT_CODE if special else code
    try:
        owner = np.from_dlpack(_Ready(capsule))
    except (BufferError, RuntimeError):
        raise DataTypeError(
            f"{subject}: DLPack type {code} of {tensor.bits} bits is not supported. Convert the tensor first."
        ) from None
    finally:
        tensor.device_type, tensor.device_id, tensor.code = original
    return Region.borrow(
        tensor.data + tensor.byte_offset,
        Place("cuda", device_id) if device_type in (_CUDA, _CUDA_MANAGED) else CPU,
        (owner, source),  # An OrtValue's capsule does not own the array under it.
        special or DataType.of(owner.dtype),
        owner.shape,
        None if owner.flags.c_contiguous else owner.strides,
        readonly=not _is_mutable(source) if managed is None else bool(managed.flags & _READ_ONLY_FLAG),
    )
