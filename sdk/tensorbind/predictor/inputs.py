"""Input handles."""

import math
import operator
import sys
import weakref
from collections.abc import Iterable
from itertools import islice
from threading import get_ident
from typing import Any

import numpy as np
from numpy import ndarray

from tensorbind.dtypes import Array, DataType
from tensorbind.errors import DataTypeError, LoDError, NotReadyError, OutOfMemoryError
from tensorbind.graph.specs import TensorSpec
from tensorbind.memory import transfer
from tensorbind.memory.cuda.stream import Stream
from tensorbind.place import PINNED, Place, PlaceLike
from tensorbind.predictor.guard import Guard
from tensorbind.predictor.handle import Handle, exclusive
from tensorbind.tensor import Tensor
from tensorbind.tensor.buffer_pool import BufferPool
from tensorbind.tensor.copying import copy_of
from tensorbind.tensor.lod import LoDLike, check_rows
from tensorbind.tensor.region import Region
from tensorbind.tensor.shapes import MAX_BYTES, MAX_RANK, Shape, ShapeLike, parse_shape


class InputHandle(Handle):
    """A model's input. Its data stays from run to run until it is replaced."""

    _role = "Input"

    def __init__(
        self, spec: TensorSpec, guard: Guard, device: Place, stream: Stream | None, home: Place
    ) -> None:
        super().__init__(spec, guard, device, stream)
        # Where its own memory goes. Shared memory lies wherever the caller has it.
        self._place = home
        self._buffers = BufferPool(self._element, home)
        # Its own memory as an array, where a plain assignment is all that a copy takes.
        self._host: Array | None = None
        self._views: list[weakref.ref[Any]] = []
        self._checked_shape: Shape | None = None
        self._lod_set_at = -1
        # A LoD that came with a Tensor, in `run` or `predict`, goes with it.
        self._lod_came_with_data = False

    def copy_from_cpu(self, data: Any) -> None:
        """Copy in any array-like and take its shape, converting the type where no value is harmed.

        It ends any sharing. `data` may be changed as soon as this returns, though on CUDA the upload may
        still be queued. Device tensors are accepted too, and stay on the device.
        """
        guard = self._guard
        if guard.acquire(False):  # See Note [Fast paths].
            try:
                host, me = self._host, get_ident()
                if (
                    host is not None
                    and guard.owner_thread == me
                    and type(data) is ndarray
                    and data.dtype is host.dtype
                ):
                    if data.shape != host.shape:
                        if data.nbytes > MAX_BYTES or data.ndim > MAX_RANK:
                            parse_shape(data.shape, data.itemsize, self._subject)  # Raises.
                        host = self._prepare(data.shape, self._element).host()
                    host[...] = data
                    self._user = me
                    self._used_at = guard.control.runs
                    self._given_in_call = False
                    return
            finally:
                guard.release()
        with guard:
            self._store(self._accept(data))

    @exclusive
    def reshape(self, shape: ShapeLike) -> None:
        """Set the shape. The same number of elements keeps the data; another needs new data before a run.

        One -1 is inferred from the data. With no data yet, it waits for `copy_from_cpu`.
        """
        if self._region is not None:
            super().reshape(shape)
            return
        is_list = isinstance(shape, Iterable) and getattr(shape, "ndim", 1) == 1
        sizes = list(islice(shape, MAX_RANK + 1)) if is_list else shape
        parse_shape(sizes, self._element.itemsize, self._subject, count=0)  # Any count will do for a -1.
        self._resize(tuple(map(operator.index, sizes)))

    @exclusive
    def mutable_data(self, place: PlaceLike | None = None) -> Array | Tensor:
        """A writable view that stays bound: write, run, repeat. New memory is zeroed; nothing else is copied.

        Changing the handle's size, place or sharing makes the view read-only. On a CUDA predictor "cpu"
        gives pinned memory that each run uploads, and "cuda" gives a Tensor over device memory.
        """
        self._size_to_write()  # Refuse before anything has moved.
        if place is not None and Place.of(place) == "cpu" and self._device.is_cuda and not self._shared:
            place = PINNED
        return super().mutable_data(place)

    @exclusive
    def set_lod(self, lod: LoDLike) -> None:
        """Divide the rows into sequences: levels of offsets, outermost first. `[]` clears them."""
        super().set_lod(lod)
        self._lod_set_at, self._lod_came_with_data = self._guard.control.runs, False
        self._guard.steady = None

    @exclusive
    def unset(self) -> None:
        """Forget the data and the LoD. An optional input or overridable initializer is then left out."""
        self._replace(None)
        self._lod = ()

    def _feed(self) -> Any:
        """What a run reads, or None if this input is left out."""
        region = self._region
        if region is None:
            if self._spec.optional and self._pending is None:
                return None
            raise self._not_filled()
        if self._lod:
            check_rows(self._lod, region.shape, self._subject)
        if self._spec.ragged and (not self._lod or self._lod_set_at < self._used_at):
            raise LoDError(
                f"{self._subject} is ragged, and has new data with no LoD set for it. "
                "Call set_lod() with its offsets, or fill it with copy_from_sequences()."
            )
        return region

    def _not_filled(self) -> NotReadyError:
        state = "is not set" if self._pending is None else f"has shape {list(self._pending)} but no data"
        return NotReadyError(
            f"{self._subject} {state}. It takes {self._dtype} of shape {self._spec.shape_text}: fill it with "
            "copy_from_cpu(), mutable_data() or share_external_data()."
        )

    def _read(self) -> Region:
        if self._region is None:
            raise self._not_filled()
        return self._region

    def _size_to_write(self) -> Shape:
        shape = self._expected_shape()
        if self._spec.is_bindable and (
            -1 in shape or (self._known_shape() is None and self._spec.shape is None)
        ):
            raise NotReadyError(
                f"{self._subject} takes shape {self._spec.shape_text}, so its size is not known yet. "
                "Call reshape() with every size first."
            )
        return shape

    def _write(self) -> Region:
        if self._region is None:
            region = self._prepare(self._size_to_write(), self._element)
            transfer.fill_zero(region.storage, 0, region.nbytes, self._stream)
        region = super()._write()
        self._guard.note_fill(self)
        return region

    def _accept(self, data: Any) -> Array | Region:
        try:
            value = super()._accept(data)
        except MemoryError as error:
            raise OutOfMemoryError(f"{self._subject} cannot be converted: {error}. Use less data.") from None
        self._check_shape(value.shape)
        return value

    def _check_shape(self, shape: Shape) -> None:
        if shape != self._checked_shape:
            self._spec.check_shape(shape, self._subject)
            self._checked_shape = shape

    def _prepare(self, shape: Shape, dtype: DataType) -> Region:
        if dtype is not self._dtype:
            raise DataTypeError(f"{self._subject} takes {self._dtype}, not {dtype}. Convert the data first.")
        self._check_shape(shape)
        region = self._region
        if region is None or not self._may_overwrite() or math.prod(shape) != math.prod(region.shape):
            region = self._buffers.take(shape)
            self._replace(region)
        elif shape != region.shape:
            region = region.reshaped(shape)
            self._replace(region)
        self._guard.note_fill(self)
        return region

    def _may_overwrite(self) -> bool:
        return not self._shared

    def _adopt(self, region: Region, *, shared: bool) -> None:
        self._check_bindable(region)
        self._check_shape(region.shape)
        self._check_overlap(region, written=False)
        if not self._is_present(region):
            self._guard.note_fill(self)
        self._replace(region, shared=shared or not region.writable)

    def _resize(self, shape: Shape) -> None:
        self._check_shape(shape)
        self._replace(None)
        self._pending = shape

    def _move(self, place: Place) -> None:
        self._check_place(place)
        if self._region is not None and place != self._region.place:
            self._replace(copy_of(self._region, place, self._stream))
        if place != self._place:
            self._place, self._buffers = place, BufferPool(self._element, place)

    def _is_present(self, region: Region) -> bool:
        old = self._region
        return old is not None and (old.address, old.nbytes) == (region.address, region.nbytes)

    def _replace(self, region: Region | None, *, shared: bool = False) -> None:
        if self._views and (region is None or not self._is_present(region)):
            self._end_views()
        self._region, self._pending, self._shared = region, None, shared
        self._guard.steady = None
        plain = region is not None and not shared and region.place.kind == "cpu" and not self._spec.ragged
        self._host = region.host() if region and plain and region.dtype is not DataType.BOOL else None

    def _note_escape(self, result: Any) -> None:
        if self._region is None:
            return
        storage = self._region.storage
        if isinstance(result, Tensor):
            is_view = result is not self and result._region is not None and result._region.storage is storage
        else:
            is_view = isinstance(result, np.ndarray) and result.flags.writeable
            is_view = is_view and 0 <= result.ctypes.data - storage.address < storage.capacity
        if is_view:
            self._views = [view for view in self._views if view() is not None]
            self._views.append(weakref.ref(result))

    def _end_views(self) -> None:
        """A write through an old view would no longer reach the model, so make it fail."""
        assert self._region is not None
        for view in (reference() for reference in self._views):
            if isinstance(view, np.ndarray):
                view.flags.writeable = False
            elif view is not None and view._region and view._region.storage is self._region.storage:
                view._region = view._region.read_only()
        self._views = []

    def _shrink(self) -> int:
        """Drop idle buffers, and move data that nobody views out of a buffer that is far too large."""
        if self._region and not self._shared and is_oversized(self._region) and not self._is_viewed():
            self._replace(copy_of(self._region, self._region.place, self._stream))
        return self._buffers.shrink()

    def _is_viewed(self) -> bool:
        assert self._region is not None
        # Counted: the Region's reference and this call's, then also the BufferPool' and the handle's.
        return sys.getrefcount(self._region.storage) > 2 or sys.getrefcount(self._region) > 3

    def _release(self) -> None:
        self._buffers = BufferPool(self._element, self._buffers.place)
        self._replace(None)
        super()._release()


def is_oversized(region: Region) -> bool:
    return region.storage.capacity > 2 * region.nbytes + (64 << 10)
