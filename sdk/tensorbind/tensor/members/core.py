"""A tensor's fields, their accessors, and the hooks through which every other method reaches memory.

Note [Hooks]. Methods reach memory only through `_read`, `_write`, `_prepare`, `_adopt` and `_resize`, or
through `_move`, `_lend`, `_borrow`, `_accept` and `_store`, which are built on them. A predictor's handles
override these, and so put their rules on every method at once. A hook may raise, so a method changes other
fields only after its hook has returned.
"""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from tensorbind.dtypes import Array, DataType
from tensorbind.errors import ArgumentError, NotReadyError, OutOfMemoryError, ShapeError, SharingError
from tensorbind.memory.cuda.stream import Stream, utility_stream
from tensorbind.place import CPU, Place
from tensorbind.tensor import borrowing
from tensorbind.tensor.convert import to_array
from tensorbind.tensor.copying import (
    canonical_bools,
    copy_of,
    copy_region,
    read_array,
    region_of_array,
    write_array,
    zero_region,
)
from tensorbind.tensor.formats import StorageFormat
from tensorbind.tensor.layout import Layout
from tensorbind.tensor.lod import LoD, LoDLike, parse_lod
from tensorbind.tensor.region import Region
from tensorbind.tensor.shapes import MAX_BYTES, MAX_RANK, Shape, packed_strides, parse_shape

if TYPE_CHECKING:
    from tensorbind.tensor.tensor import Tensor

_Method = TypeVar("_Method", bound=Callable[..., Any])


def all_or_nothing(method: _Method) -> _Method:
    """For a method that can still fail after it has allocated or moved the memory: undo that if it does."""

    @functools.wraps(method)
    def attempt(self: Core, /, *arguments: Any, **options: Any) -> Any:
        fields = self.__dict__.copy() if self._is_standalone else None
        unfilled, pending = self._region is None, self._pending
        try:
            return method(self, *arguments, **options)
        except BaseException as error:
            if fields is not None:
                self.__dict__ = fields
            elif unfilled and self._region is not None:  # Or a run would take the new zeros for an input.
                self._resize(self._region.shape)
                self._pending = pending
            if isinstance(error, MemoryError) and not isinstance(error, OutOfMemoryError):
                raise OutOfMemoryError(f"{self._subject}: out of memory. {error}. Use less data.") from None
            raise

    return cast(_Method, attempt)


class Core:
    _name = ""
    _dtype: DataType | None = None
    _place: Place | None = None
    _stream: Stream | None = None
    _region: Region | None = None
    # The shape to allocate. Once there is a Region, its shape counts instead.
    _pending: Shape | None = None
    _shared = False
    _lod: LoD = ()
    _labels = ""
    # Set only when the Region's elements are not the logical ones, in order.
    _format: StorageFormat | None = None
    _format_name = ""
    # A view or a block of fixed size: copies write through it, and may not point it elsewhere.
    _anchored = False
    # A descriptor with a null address has no data, where any other new tensor reads as zeros.
    _described_only = False
    _user_data: object = None

    def name(self) -> str:
        return self._name

    def set_name(self, name: str) -> None:
        if not isinstance(name, str):
            raise ArgumentError(f"{self._subject}: a name is a string, not {name!r}.")
        if not self._is_standalone and name != self._name:
            raise ArgumentError(f"{self._subject} is named by its model. Rename a copy of it instead.")
        self._name = name

    def dtype(self) -> DataType:
        """The element type: float32 until one is given or copied in."""
        return self._dtype or DataType.FLOAT32

    def type(self) -> DataType:
        """Paddle's name for `dtype`."""
        return self.dtype()

    def place(self) -> Place:
        return self._region.place if self._region else self._place or CPU

    def is_pinned_host(self) -> bool:
        return self.place().kind == "pinned"

    def stream(self) -> Stream | None:
        """The stream that this tensor's work is queued on. A host tensor has one only if it was given one."""
        place, own = self.place(), self._stream
        if place.is_cuda and (own is None or own.device != place.device_id):
            return utility_stream(place.device_id)
        return own

    def shape(self) -> list[int]:
        """The logical shape: `[0]` until one is given or copied in."""
        shape = self._known_shape()
        return [0] if shape is None else list(shape)

    def storage_shape(self) -> list[int]:
        """The shape of what is stored. It differs from `shape` only in a storage format."""
        return list(self._format.stored) if self._format else self.shape()

    def rank(self) -> int:
        return len(self.shape())

    def numel(self) -> int:
        shape = self._known_shape()
        return 0 if shape is None else math.prod(shape)

    def nbytes(self) -> int:
        """The bytes of the stored elements, without the gaps of a view or of aligned rows."""
        return (math.prod(self._format.stored) if self._format else self.numel()) * self.dtype().itemsize

    def layout(self) -> Layout:
        return Layout(self._settled(self.shape()), self.dtype(), self._known_labels())

    def strides(self) -> list[int]:
        """Bytes from one stored element to the next, along each axis of `storage_shape`."""
        if self._region:
            return list(self._region.strides)
        return list(packed_strides(self._settled(self.storage_shape()), self.dtype().itemsize))

    def offset(self) -> int:
        """Bytes from the start of the underlying memory to the first element."""
        return self._region.offset if self._region else 0

    def is_contiguous(self) -> bool:
        return self._region is None or self._region.is_contiguous

    def is_shared(self) -> bool:
        """Whether the memory is borrowed."""
        return self._shared

    def lod(self) -> list[list[int]]:
        return [list(level) for level in self._lod]

    def set_lod(self, lod: LoDLike) -> None:
        """Divide the rows into sequences: levels of offsets, outermost first. `[]` clears them."""
        self._lod = parse_lod(lod, self._subject)

    def user_data(self) -> Any:
        return self._user_data

    def set_user_data(self, value: object) -> None:
        """Attach any object to this tensor. Views and pickles do not carry it."""
        self._user_data = value

    @staticmethod
    @abc.abstractmethod
    def _over(region: Region, name: str = "", lod: LoD = (), stream: Stream | None = None) -> Tensor:
        """A plain Tensor that holds `region`."""

    @property
    def _is_standalone(self) -> bool:
        """False where a subclass provides the memory: a handle's name, type and place are its predictor's."""
        return self.__class__._prepare is Core._prepare

    @property
    def _subject(self) -> str:
        return f"Tensor {self._name!r}" if self._name else "The tensor"

    def _known_shape(self) -> Shape | None:
        if self._format:
            return self._format.shape
        return self._region.shape if self._region else self._pending

    def _settled(self, shape: list[int]) -> Shape:
        """Refuse a handle's declared shape where a size is still open."""
        if -1 in shape:
            raise NotReadyError(
                f"{self._subject} has no data, and shape {shape} is open. Fill or run it first."
            )
        return tuple(shape)

    def _known_labels(self) -> str:
        return self._labels if self._labels and len(self._labels) == len(self.shape()) else ""

    def _set_format(self, storage_format: StorageFormat) -> None:
        self._format = None if storage_format.is_plain else storage_format
        self._format_name = storage_format.name

    def _require_plain(self, action: str) -> None:
        if self._format:
            raise SharingError(
                f"{self._subject} is stored as {self._format.name}, so it cannot be {action}. "
                "Copy it, or convert it with to_format('ND')."
            )

    def _read(self) -> Region:
        """The memory, allocated and zeroed on first use."""
        if self._region is not None:
            return self._region
        if self._pending is None:
            raise NotReadyError(f"{self._subject} has no shape yet. Call reshape() or copy_from_cpu().")
        if self._described_only:
            raise NotReadyError(f"{self._subject} was given no address, so it has no data. Copy some in.")
        kept = self._format, self._format_name, self._labels
        region = self._prepare(self._format.stored if self._format else self._pending, self.dtype())
        self._format, self._format_name, self._labels = kept
        zero_region(region, self._stream)
        return region

    def _write(self) -> Region:
        """The memory, to be changed in place."""
        region = self._read()
        if not region.writable:
            raise SharingError(f"{self._subject} is read-only. Change a copy of it instead.")
        return region

    def _prepare(self, shape: Shape, dtype: DataType) -> Region:
        """Own memory of this layout, which the caller then overwrites whole."""
        region = self._region
        if region is not None and not self._shared:
            if region.writable and region.shape == shape and region.dtype is dtype:
                return region
            self._write()
            if self._anchored:
                raise ShapeError(
                    f"{self._subject} is a view or a fixed block of {region.dtype} {list(region.shape)}, and "
                    f"cannot take {dtype} {list(shape)}. Match it, or copy into a new Tensor()."
                )
        region = Region.allocate(dtype, shape, self.place())
        self._adopt(region, shared=False)
        return region

    def _adopt(self, region: Region, *, shared: bool) -> None:
        """Point at other memory, or at the same memory under another layout."""
        if len(region.shape) > MAX_RANK or region.nbytes > MAX_BYTES:
            parse_shape(region.shape, region.dtype.itemsize, self._subject)  # It names the limit.
        if self._anchored and (shared or self._region is None or region.storage is not self._region.storage):
            self._anchored = False
        if len(self._labels) != len(region.shape):
            self._labels = ""
        self._region, self._shared, self._described_only = region, shared, False
        self._dtype, self._place = region.dtype, region.place
        self._format, self._format_name = None, ""

    def _resize(self, shape: Shape) -> None:
        """Take a shape that the present data, if any, does not fill."""
        if self._region is not None:
            raise ShapeError(
                f"{self._subject} has {self.numel()} elements, and shape {list(shape)} has "
                f"{math.prod(shape)}. Keep the count, or copy in data of the new shape."
            )
        self._pending = shape

    def _move(self, place: Place) -> None:
        if self._region is None:
            self._place = place
        elif place != self._region.place:
            self._adopt_copy(place)

    def _adopt_copy(self, place: Place) -> None:
        kept = self._format, self._format_name, self._labels
        self._adopt(copy_of(self._read(), place, self._stream), shared=False)
        self._format, self._format_name, self._labels = kept

    def _view_of(self, region: Region) -> Array | Tensor:
        if not region.place.is_cuda:
            return region.view()
        plain = self._format is None
        return self._anchored_over(region, self._known_labels() if plain else "", self._lod if plain else ())

    def _anchored_over(self, region: Region, labels: str = "", lod: LoD = ()) -> Tensor:
        view = self._over(region, self._name, lod, self._stream)
        view._labels, view._anchored = labels, True
        return view

    def _borrow(self, data: Any) -> Region:
        return data._lend() if isinstance(data, Core) else borrowing.borrow(data, self._stream, self._subject)

    def _lend(self) -> Region:
        """The memory, for another tensor to read or hold."""
        if self._format:
            self._require_plain("shared or viewed")
        return self._read()

    def _logical(self) -> Region:
        """The elements in their logical shape: the memory itself, or in a storage format a converted copy."""
        if self._format:
            return self._format.unpack(self._read(), self._stream, self._subject)
        return self._lend()

    def _accept(self, data: Any) -> Array | Region:
        """Check and convert what is to be copied in, changing nothing yet."""
        if isinstance(data, Core):
            region = data._logical()
        elif type(data) is np.ndarray and data.dtype.kind == "b" and self._dtype in (None, DataType.BOOL):
            return data  # `_store_bools` makes each byte 0 or 1 as it copies, which saves a pass.
        elif type(data) is not np.ndarray and borrowing.is_on_device(data):
            region = borrowing.borrow(data, self._stream, self._subject)
        else:
            return to_array(data, self._dtype, self._subject)
        if self._dtype is None or self._dtype is region.dtype:
            return region
        return to_array(read_array(region, self._stream), self._dtype, self._subject)

    def _accept_region(self, data: Any) -> Region:
        """Like `_accept`, for a caller that copies from a Region."""
        value = self._accept(data)
        return (
            value
            if isinstance(value, Region)
            else region_of_array(to_array(value, self._dtype, self._subject))
        )

    def _store(self, value: Array | Region) -> None:
        if self._format:
            self._store_formatted(value, self._format)
        elif isinstance(value, Region):
            if value.dtype is DataType.BOOL and not value.place.is_cuda:
                self._store_bools(value.host())
            else:
                copy_region(self._prepare(value.shape, value.dtype), value, self._stream)
        elif value.dtype.kind == "b":
            self._store_bools(value)
        else:
            target = self._prepare(value.shape, self._dtype or DataType.of(value.dtype))
            write_array(target, value, self._stream)

    def _store_bools(self, values: Array) -> None:
        target = self._prepare(values.shape, DataType.BOOL)
        if target.place.is_cuda:
            write_array(target, canonical_bools(values), self._stream)
        elif self._is_standalone and not self._anchored:  # No model reads this, so a plain copy will do.
            write_array(target, values, self._stream)
        else:
            canonical_bools(values, target.host())

    def _store_formatted(self, value: Array | Region, storage_format: StorageFormat) -> None:
        if value.shape != storage_format.shape:
            raise ShapeError(
                f"{self._subject} stores {list(storage_format.shape)} as {storage_format.name}, and cannot "
                f"take {list(value.shape)}. Copy into a new Tensor(), and call to_format() on that."
            )
        source = value if isinstance(value, Region) else self._accept_region(value)
        if source.place != self.place():
            source = copy_of(source, self.place(), self._stream)
        stored = storage_format.pack(source, self.place(), self._stream, self._subject)
        labels = self._labels
        copy_region(self._prepare(stored.shape, stored.dtype), stored, self._stream)
        self._labels = labels
        self._set_format(storage_format)
