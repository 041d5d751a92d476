"""Handing a tensor to other code: NumPy, DLPack, the array interfaces and plain addresses."""

from __future__ import annotations

from typing import Any, TypeVar, overload

import numpy as np

from tensorbind.dtypes import Array
from tensorbind.errors import ArgumentError, SharingError
from tensorbind.memory.cuda.stream import LEGACY_STREAM, Stream
from tensorbind.memory.external_use import ExternalUse
from tensorbind.memory.storage import Storage
from tensorbind.tensor import cuda_interface, dlpack
from tensorbind.tensor.copying import read_array
from tensorbind.tensor.exported import CudaTensorData, HostTensorData, TensorData
from tensorbind.tensor.members.core import Core, all_or_nothing

_Data = TypeVar("_Data", bound=TensorData)


class Interchange(Core):
    _external_uses: dict[Storage, ExternalUse] | None = None

    @overload
    def export_data(self) -> TensorData: ...

    @overload
    def export_data(self, kind: type[_Data]) -> _Data | None: ...

    def export_data(self, kind: Any = TensorData) -> Any:
        """The address, shape and strides of the stored elements. No copy; blocks until they are there.

        With `HostTensorData` or `CudaTensorData` as `kind`, gives None for memory of the other kind.
        """
        if not isinstance(kind, type) or kind not in (TensorData, HostTensorData, CudaTensorData):
            raise ArgumentError(f"{self._subject}: {kind!r} is not HostTensorData or CudaTensorData.")
        region = self._read()
        actual = CudaTensorData if region.place.is_cuda else HostTensorData
        if not issubclass(actual, kind):
            return None
        region.storage.wait()
        labels = "" if self._format else self._known_labels()
        geometry = region.address, list(region.shape), list(region.strides), region.dtype, labels
        return actual(*geometry, region.place, not region.writable, region.storage)

    @all_or_nothing
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            self._require_plain("given to NumPy without a copy")
        region = self._logical() if self._format else self._read()
        if not region.place.is_cuda:
            return np.asarray(region.view(), dtype=dtype, copy=copy)
        if copy is False:
            raise SharingError(f"{self._subject} is on {region.place}, so NumPy needs a copy of it.")
        return np.asarray(read_array(region, self._stream), dtype=dtype)

    @all_or_nothing
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if not copy:
            self._require_plain("exported")
        region = self._logical() if self._format else self._read()
        options: dict[str, Any] = {"stream": stream, "max_version": max_version, "dl_device": dl_device}
        return dlpack.export(region, self._stream, self._subject, copy=copy, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_of(self.place())

    @property
    def __array_interface__(self) -> dict[str, Any]:
        if not self._has_interface(on_cuda=False):
            raise AttributeError(f"{self._subject} has no array interface. Use np.asarray() or DLPack.")
        region = self._read()
        region.storage.wait()
        # A buffer rather than an address, so that the consumer holds the Storage and not just this Tensor.
        return {
            "version": 3,
            "shape": region.shape,
            "typestr": region.dtype.dtype.str,
            "strides": None if region.is_contiguous else region.strides,
            "data": region.storage.as_bytes(writable=region.writable),
            "offset": region.offset,
        }

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if not self._has_interface(on_cuda=True):
            raise AttributeError(f"{self._subject} has no CUDA array interface. Use data() or DLPack.")
        region = self._read()
        interface = cuda_interface.describe(region, self._stream)
        # The consumer holds only this Tensor, so the Tensor holds all memory that it has ever described.
        # The consumer names no stream either, so assume that it uses the default one.
        self._external_uses = self._external_uses or {}
        if region.storage not in self._external_uses:
            default = Stream.wrap(region.place.device_id, LEGACY_STREAM)
            self._external_uses[region.storage] = ExternalUse(region.storage, default)
        return interface

    def _has_interface(self, *, on_cuda: bool) -> bool:
        if not self._is_standalone or self._format or self._described_only or self._known_shape() is None:
            return False
        return self.place().is_cuda == on_cuda and not self.dtype().is_extended
