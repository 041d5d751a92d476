"""Memory that clients on this machine register, so that tensors need not cross a socket.

System memory is read and written through its file descriptor and never mapped. A client can shrink it at
any moment, and touching a mapped page that is gone would kill the server.
"""

import os
import stat
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tensorbind.config.base import brief
from tensorbind.dtypes import Array, DataType
from tensorbind.errors import DeviceError
from tensorbind.memory.ipc import open_ipc
from tensorbind.memory.storage import Storage
from tensorbind.serving.failures import RequestError, Status, logged
from tensorbind.serving.protocol.messages import SharedSpan
from tensorbind.tensor.region import Region as Elements
from tensorbind.tensor.standalone import StandaloneSlot
from tensorbind.tensor.tensor import Tensor, tensor_over

_SEGMENTS = Path("/dev/shm")
_MAX_NAME_LENGTH = 255


class _SystemRegion:
    """It closes with its last holder, so a request in flight outlasts the unregistering."""

    kind = "system"

    def __init__(self, name: str, key: str, offset: int, size: int) -> None:
        self.name, self.size, self._key, self._offset = name, size, key, offset
        file_name = key.lstrip("/")
        if file_name in ("", ".", "..") or "/" in file_name or not file_name.isprintable():
            raise RequestError(f"Key {brief(key)} must be the name of a shared memory object, as in /input.")
        # One answer for every cause, so that a client learns nothing of what else is there.
        unusable = RequestError(
            f"Key {brief(key)} names no shared memory that the server can read and write."
        )
        if not _SEGMENTS.is_dir():
            raise RequestError("System shared memory needs Linux. Send the tensors in the request.")
        try:
            self._file = os.open(_SEGMENTS / file_name, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError:
            raise unusable from None
        weakref.finalize(self, os.close, self._file)
        found = os.fstat(self._file)
        # The server makes no segment, but libraries in it may make semaphores.
        if not stat.S_ISREG(found.st_mode) or file_name.startswith("sem."):
            raise unusable
        _check_fits(name, offset, size, found.st_size)

    def status(self) -> dict[str, Any]:
        return {"name": self.name, "key": self._key, "offset": self._offset, "byte_size": self.size}

    def read(self, offset: int, size: int) -> memoryview:
        copy = np.empty(size, np.uint8).data
        if size and os.preadv(self._file, [copy], self._offset + offset) != size:
            raise self._shrunk()
        return copy

    def write(self, offset: int, data: bytes | memoryview) -> None:
        start = self._offset + offset
        if start + len(data) > os.fstat(self._file).st_size:
            raise self._shrunk()
        rest = memoryview(data)
        while rest:
            written = os.pwrite(self._file, rest, start)
            rest, start = rest[written:], start + written

    def _shrunk(self) -> RequestError:
        return RequestError(f"The memory of region {brief(self.name)} has shrunk. Register it again.")


class _CudaRegion:
    """It is unmapped with its last holder."""

    kind = "cuda"

    def __init__(self, name: str, raw_handle: bytes, device_id: int, size: int) -> None:
        self.name, self.size = name, size
        try:
            self.storage: Storage = open_ipc(raw_handle, device_id)
        except (DeviceError, ImportError) as error:
            raise RequestError(
                f"The CUDA memory of region {brief(name)} cannot be opened on device {device_id}. "
                + logged("CUDA memory refused", error)
            ) from None
        _check_fits(name, 0, size, self.storage.capacity)

    def status(self) -> dict[str, Any]:
        return {"name": self.name, "device_id": self.storage.place.device_id, "byte_size": self.size}

    def tensor(self, offset: int, dtype: DataType, shape: tuple[int, ...]) -> Tensor:
        return tensor_over(StandaloneSlot.over(Elements(self.storage, dtype, shape, None, offset)), Tensor)

    def read(self, offset: int, size: int) -> memoryview:
        copy: Array = self.tensor(offset, DataType.UINT8, (size,)).copy_to_cpu()
        return copy.data

    def write(self, offset: int, data: bytes | memoryview) -> None:
        self.tensor(offset, DataType.UINT8, (len(data),)).copy_from_cpu(np.frombuffer(data, np.uint8))


def _check_fits(name: str, offset: int, size: int, available: int) -> None:
    if offset + size > available:
        raise RequestError(
            f"Region {brief(name)} would end at byte {offset + size:,}, past the end of its memory. "
            "Lower its offset or byte_size."
        )


@dataclass(slots=True)
class Window:
    """Bytes of a region that are known to lie inside it. It keeps the region open."""

    region: _SystemRegion | _CudaRegion
    span: SharedSpan

    def read(self) -> memoryview:
        """A copy on the host, which the client can no longer change. It blocks."""
        return self.region.read(self.span.offset, self.span.size)

    def on_device(self, dtype: DataType, shape: tuple[int, ...]) -> Tensor | None:
        """A view with no copy, if this is CUDA memory that can hold such elements as they are."""
        plain = dtype not in (DataType.STRING, DataType.BOOL) and not self.span.offset % dtype.itemsize
        if plain and isinstance(self.region, _CudaRegion):
            return self.region.tensor(self.span.offset, dtype, shape)
        return None

    def write(self, output: str, data: bytes | memoryview) -> SharedSpan:
        """Copy `data` in, and return the bytes that it took. It blocks until they are there."""
        used = self._fit(output, len(data))
        self.region.write(used.offset, data)
        return used

    def write_from_device(self, output: str, source: Tensor) -> SharedSpan | None:
        """As `write`, without a trip through the host. None if this window cannot take it that way."""
        used = self._fit(output, source.numel() * source.type().itemsize)
        target = self.on_device(source.type(), tuple(source.shape()))
        if target is None:
            return None
        target.copy_from(source)
        return used

    def _fit(self, output: str, size: int) -> SharedSpan:
        if size > self.span.size:
            raise RequestError(
                f"Output {output!r} takes {size:,} bytes, but its shared_memory_byte_size is "
                f"{self.span.size:,}."
            )
        return SharedSpan(self.span.region, self.span.offset, size)


class Regions:
    """The registered regions of both kinds, which share one namespace."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._regions: dict[str, _SystemRegion | _CudaRegion] = {}

    def register_system(self, name: str, key: str, offset: int, size: int) -> None:
        self._check_new(name)
        self._regions[name] = _SystemRegion(name, key, offset, size)

    def register_cuda(self, name: str, raw_handle: bytes, device_id: int, size: int) -> None:
        self._check_new(name)
        self._regions[name] = _CudaRegion(name, raw_handle, device_id, size)

    def _check_new(self, name: str) -> None:
        if not 0 < len(name) <= _MAX_NAME_LENGTH:
            raise RequestError(f"A region's name has 1 to {_MAX_NAME_LENGTH} characters, not {len(name):,}.")
        if name in self._regions:
            raise RequestError(f"Region {brief(name)} is registered. Unregister it first.", Status.DUPLICATE)
        if len(self._regions) >= self._most:
            raise RequestError(f"The server has max_regions, {self._most:,}, registered. Unregister one.")

    def unregister(self, kind: str, name: str) -> None:
        """Forget one region of a kind, or all of them if `name` is empty."""
        for region in self._matching(kind, name):
            del self._regions[region.name]

    def status(self, kind: str, name: str) -> list[dict[str, Any]]:
        found = self._matching(kind, name)
        if name and not found:
            raise RequestError(f"There is no {kind} shared memory region {brief(name)}.", Status.NOT_FOUND)
        return [region.status() for region in found]

    def _matching(self, kind: str, name: str) -> list[_SystemRegion | _CudaRegion]:
        return [each for each in self._regions.values() if each.kind == kind and name in ("", each.name)]

    def window(self, tensor: str, span: SharedSpan) -> Window:
        region = self._regions.get(span.region)
        if region is None:
            raise RequestError(f"{brief(tensor)} is in region {brief(span.region)}. Register that first.")
        if span.offset + span.size > region.size:
            raise RequestError(
                f"{brief(tensor)} would end at byte {span.offset + span.size:,} of region "
                f"{brief(span.region)}, "
                f"which has {region.size:,}."
            )
        return Window(region, span)
