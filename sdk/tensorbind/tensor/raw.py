"""Memory that comes with no layout of its own: addresses, byte buffers and custom allocators."""

import ctypes
import enum
import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, SupportsIndex

import numpy as np

from tensorbind.dtypes import Array, DataType
from tensorbind.errors import ArgumentError, DataTypeError, OutOfMemoryError, SharingError
from tensorbind.memory.cuda.context import driver
from tensorbind.memory.storage import Storage
from tensorbind.place import CPU, Place
from tensorbind.tensor.region import Region, require_fixed_size
from tensorbind.tensor.shapes import MAX_BYTES, Shape, byte_span, packed_strides, parse_integer

_LOWEST_ADDRESS = 0x1000
_POINTERS = ctypes.c_void_p, ctypes._Pointer
_FIELD_NAME = re.compile(":[^:]*:")


class AddressOperation(enum.IntEnum):
    """What a two-argument address manager is asked to do."""

    GET_ADDRESS = 0
    FREE = 1


def is_address(value: object) -> bool:
    return isinstance(value, _POINTERS) or (
        isinstance(value, SupportsIndex) and not hasattr(value, "__len__")
    )


def parse_address(value: Any, place: Place, subject: str) -> int:
    """An address, checked as far as one can be: it is not null, and is on the GPU that it is said to be."""
    if value is not None and not is_address(value):
        raise ArgumentError(
            f"{subject}: a {type(value).__name__} is not an address. Pass an integer, or use set_data()."
        )
    number = ctypes.cast(value, ctypes.c_void_p).value if isinstance(value, _POINTERS) else value
    address = parse_integer(number or 0, "an address", subject)
    if address < _LOWEST_ADDRESS:
        raise ArgumentError(f"{subject}: {address:#x} is null, or not an address. Pass that of live memory.")
    if place.is_cuda and (device := driver().device_of(address)) != place.device_id:
        actual = "not device memory" if device is None else f"on cuda:{device}"
        raise SharingError(f"{subject}: {address:#x} is {actual}, but the place is {place}. Correct either.")
    return address


def bytes_of(buffer: Any, subject: str) -> Array:
    """A contiguous buffer as a uint8 array, which keeps it alive. No copy."""
    with suppress(TypeError, ValueError):
        view = memoryview(buffer)
        # The bytes of Python objects are pointers, and writing over them would end the process.
        if "O" not in _FIELD_NAME.sub("", view.format):
            return np.asarray(view.cast("B"))
    raise SharingError(
        f"{subject} cannot lie in this {type(buffer).__name__}. Pass an open, contiguous buffer of bytes or "
        "numbers, such as a SharedMemory, an mmap or a bytearray."
    )


def extent(dtype: DataType, shape: Shape, strides: Shape | None, offset: int, subject: str) -> int:
    """How many bytes the elements need, counted from the base address."""
    require_fixed_size(dtype)
    if strides is not None and len(strides) != len(shape):
        raise ArgumentError(f"{subject}: shape {list(shape)} needs {len(shape)} strides, not {len(strides)}.")
    steps = packed_strides(shape, dtype.itemsize) if strides is None else strides
    if any(step % dtype.dtype.alignment for step in (offset, *steps)):
        raise ArgumentError(
            f"{subject}: strides {list(steps)} and offset {offset} count bytes, so for {dtype} they are "
            f"multiples of {dtype.dtype.alignment}. Multiply counts of elements by {dtype.itemsize}."
        )
    low, high = byte_span(shape, steps, dtype.itemsize)
    if offset + low < 0 or max(offset + high, *map(abs, steps), 0) > MAX_BYTES:
        raise ArgumentError(
            f"{subject}: strides {list(steps)} and offset {offset} reach before the address, or more than "
            "1 TiB beyond it. Correct them."
        )
    return offset + high


def check_capacity(needed: int, capacity: int, subject: str) -> None:
    if capacity < needed:
        raise SharingError(
            f"{subject} needs {needed:,} bytes, but the buffer has {capacity:,}. "
            "Pass a larger buffer or a smaller shape."
        )


def check_buffer(buffer: Region, dtype: DataType, needed: int, place: Place | None, subject: str) -> None:
    """Refuse a buffer that cannot be read as `needed` bytes of `dtype` at `place`."""
    if buffer.dtype not in (dtype, DataType.UINT8, DataType.INT8):
        raise DataTypeError(
            f"{subject}: the buffer holds {buffer.dtype}, not {dtype}. Convert it with .astype(), or to "
            "reinterpret its bytes pass .view('uint8')."
        )
    if not buffer.is_contiguous:
        raise SharingError(
            f"{subject}: the buffer has gaps. Pass a contiguous one, or share_external_data()."
        )
    if place is not None and place != buffer.place and (place != CPU or buffer.place.is_cuda):
        raise SharingError(f"{subject}: the buffer is on {buffer.place}, not {place}. Leave the place out.")
    check_capacity(needed, buffer.nbytes, subject)


def check_side(source: Place, own: Place, subject: str) -> None:
    if source != own and (source.is_cuda or own.is_cuda):
        raise SharingError(f"{subject} is on {own}, and cannot share memory on {source}. Use copy_from().")


def managed(handle: Any, manager: Callable[..., Any], capacity: int, place: Place, subject: str) -> Storage:
    """Memory that `manager` frees, exactly once. If this raises, the memory is still the caller's."""
    if _takes(manager, 1):
        return Storage.adopt(parse_address(handle, place, subject), capacity, place, lambda: manager(handle))
    if not _takes(manager, 2):
        raise ArgumentError(
            f"{subject}: a manager is a function, `free(address)` or `manage(handle, operation)`. Pass one."
        )
    found = manager(handle, AddressOperation.GET_ADDRESS)
    address = parse_address(found, place, f"{subject}, from its manager's GET_ADDRESS")
    return Storage.adopt(address, capacity, place, lambda: manager(handle, AddressOperation.FREE))


def _takes(function: Any, count: int) -> bool:
    """Whether `function` can be called with that many arguments."""
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # Functions written in C may have no signature.
        pass
    return True


def from_allocator(
    allocator: Any,
    nbytes: int,
    alignment: int,
    place: Place | None,
    borrow: Callable[[Any], Region],
    subject: str,
) -> Region:
    """Bytes from `allocator(nbytes, alignment)`, or from an object with `allocate` and `free`."""
    allocate, free = getattr(allocator, "allocate", allocator), getattr(allocator, "free", None)
    if not _takes(allocate, 2) or not (free is None or _takes(free, 3)):
        raise ArgumentError(
            f"{subject}: an allocator is called as allocate(nbytes, alignment), and its `free`, if it has "
            "one, as free(memory, nbytes, alignment). Pass one that takes these."
        )
    memory = allocate(nbytes, alignment)
    if memory is None:
        raise OutOfMemoryError(f"{subject}: the allocator gave nothing for {nbytes:,} bytes. Ask for fewer.")
    release = _Release(memory, free, nbytes, alignment)
    try:
        if is_address(memory):
            where = place or CPU
            address = parse_address(memory, where, subject)
        else:
            release.held = buffer = borrow(memory)
            check_buffer(buffer, buffer.dtype, nbytes, place, subject)
            if not buffer.writable:
                raise SharingError(
                    f"{subject}: the allocator gave read-only memory. Return a writable buffer."
                )
            address, where = buffer.address, buffer.place
            if nbytes + (skip := -address % alignment) <= buffer.nbytes:
                address += skip
            buffer.storage.wait()
        if address % alignment:
            raise SharingError(
                f"{subject}: the allocator gave {address:#x}, which is not aligned to the {alignment} bytes "
                "that it was asked for. Align it, return a buffer of nbytes + alignment, or pass a smaller "
                "base_align."
            )
    except BaseException:
        release()
        raise
    return Region(Storage.adopt(address, nbytes, where, release), DataType.UINT8, (nbytes,))


class _Release:
    def __init__(
        self, memory: object, free: Callable[..., object] | None, nbytes: int, alignment: int
    ) -> None:
        self.held: Region | None = None
        self._free = free
        self._arguments = memory, nbytes, alignment

    def __call__(self) -> None:
        self.held = None
        if self._free:
            self._free(*self._arguments)
