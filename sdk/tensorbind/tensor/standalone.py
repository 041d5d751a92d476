"""The slot of a tensor that belongs to no predictor."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tensorbind.dtypes import Array, DataType
from tensorbind.errors import ArgumentError, NotReadyError, ShapeError
from tensorbind.memory.cuda.stream import Stream
from tensorbind.place import CPU, PINNED, Place
from tensorbind.tensor import raw
from tensorbind.tensor.copying import copy_of, copy_region, write_array, zero_region
from tensorbind.tensor.formats import IMAGE_ORDERS, StorageFormat, check_labels, origin_of, parse_format
from tensorbind.tensor.layout import parse_labels
from tensorbind.tensor.lod import LoD
from tensorbind.tensor.region import Region
from tensorbind.tensor.shapes import MAX_BYTES, MAX_RANK, Shape, ShapeLike, parse_shape
from tensorbind.tensor.slot import Slot

_CHANGEABLE = (
    *("region", "pending", "shared", "lod", "placeholder"),
    *("anchored", "dtype", "format", "format_name", "home", "labels"),
)
_fields = operator.attrgetter(*_CHANGEABLE)


class StandaloneSlot(Slot):
    """It allocates and zeroes its memory on first use, and takes a type or place that it lacks from data."""

    __slots__ = ("lod", "pending", "placeholder", "region", "shared")
    region: Region | None
    pending: Shape | None
    shared: bool
    lod: LoD

    def __init__(self, name: str, dtype: DataType | None, home: Place | None, stream: Stream | None) -> None:
        super().__init__(name, dtype, home, stream)
        self.region = self.pending = None
        self.shared = self.placeholder = False
        self.lod = ()

    @staticmethod
    def over(region: Region, name: str = "", lod: LoD = (), stream: Stream | None = None) -> StandaloneSlot:
        """A slot that holds `region`. No copy."""
        slot = StandaloneSlot(name, region.dtype, region.place, stream)
        slot.region, slot.lod = region, lod
        return slot

    def hold(self, region: Region, *, shared: bool = False, anchored: bool = False) -> None:
        """Take `region` as the memory that this new slot was declared to have."""
        self.region, self.dtype, self.home = region, region.dtype, region.place
        self.shared, self.anchored = shared, anchored

    def declare(
        self, labels: str | None, origin: str | None, storage: str | None, stored: ShapeLike | None
    ) -> None:
        """Take the labels and formats that a constructor was given."""
        subject, shape = self.subject, self.pending
        order = "ND" if origin is None else parse_format(origin, subject)
        if order in IMAGE_ORDERS and not parse_labels(labels, None, subject):
            labels = order
        self.labels = parse_labels(labels, None if shape is None else len(shape), subject)
        if origin is not None and order != origin_of(self.labels):
            raise ArgumentError(
                f"{subject}: the origin format is ND, NCHW or NHWC, and agrees with any labels, but it is "
                f"{order} with labels {self.labels!r}. Blocked formats go in storage_format."
            )
        if storage is not None or stored is not None:
            if shape is None:
                raise ArgumentError(f"{subject}: a storage format describes a shape. Give the shape too.")
            order = origin_of(self.labels)
            name = order if storage is None else parse_format(storage, subject)
            check_labels(self.labels, name, subject)
            self.set_format(StorageFormat.describe(order, name, shape, self.element(), stored, subject))
        self.dtype = self.element() if self.format else self.dtype

    @property
    def subject(self) -> str:
        return f"Tensor {self.name!r}" if self.name else "The tensor"

    def rename(self, name: str) -> None:
        self.name = name

    def set_lod(self, lod: LoD) -> None:
        self.lod = lod

    def is_unallocated(self) -> bool:
        return self.region is None

    def is_placeholder(self) -> bool:
        return self.placeholder

    def has_lasting_memory(self) -> bool:
        return not self.placeholder and self.known_shape() is not None

    def checkpoint(self) -> Any:
        return _fields(self)

    def roll_back(self, checkpoint: Any) -> None:
        for field, value in zip(_CHANGEABLE, checkpoint, strict=True):
            setattr(self, field, value)

    def read(self) -> Region:
        if self.region is not None:
            return self.region
        if self.pending is None:
            raise NotReadyError(f"{self.subject} has no shape yet. Call reshape() or copy_from_cpu().")
        if self.placeholder:
            raise NotReadyError(f"{self.subject} was given no address, so it has no data. Copy some in.")
        region = Region.allocate(
            self.element(), self.format.stored if self.format else self.pending, self.place()
        )
        zero_region(region, self.stream)
        with self._same_format():
            self.adopt(region, shared=False)
        return region

    def prepare(self, shape: Shape, dtype: DataType) -> Region:
        region = self.region
        if region is not None and not self.shared:
            if region.writable and region.shape == shape and region.dtype is dtype:
                return region
            self.write()
            if self.anchored:
                raise ShapeError(
                    f"{self.subject} is a view or a fixed block of {region.dtype} {list(region.shape)}, and "
                    f"cannot take {dtype} {list(shape)}. Match it, or copy into a new Tensor()."
                )
        region = Region.allocate(dtype, shape, self.place())
        self.adopt(region, shared=False)
        return region

    def adopt(self, region: Region, *, shared: bool) -> None:
        if len(region.shape) > MAX_RANK or region.nbytes > MAX_BYTES:
            parse_shape(region.shape, region.dtype.itemsize, self.subject)  # It names the limit.
        stays = not shared and self.region is not None and region.storage is self.region.storage
        self.hold(region, shared=shared, anchored=self.anchored and stays)
        self.placeholder, self.format, self.format_name = False, None, ""
        if len(self.labels) != len(region.shape):
            self.labels = ""

    def resize(self, shape: Shape) -> None:
        if self.region is not None:
            raise ShapeError(
                f"{self.subject} has {self.numel()} elements, and shape {list(shape)} has "
                f"{math.prod(shape)}. Keep the count, or copy in data of the new shape."
            )
        self.pending = shape

    def move(self, place: Place) -> None:
        if self.region is None:
            self.home = place
        elif place != self.region.place:
            self.adopt_copy(place)

    def adopt_copy(self, place: Place) -> None:
        with self._same_format():
            self.adopt(copy_of(self.read(), place, self.stream), shared=False)

    def renew(self, shape: Shape, dtype: DataType) -> None:
        region = Region.allocate(dtype, shape, self.place())  # New, so that earlier views keep their values.
        zero_region(region, self.stream)
        self.adopt(region, shared=False)

    def outgrow(self, shape: Shape, dtype: DataType) -> None:
        self.region, self.pending, self.dtype, self.format = None, shape, dtype, None

    def room(self, region: Region) -> int:
        """Beyond a view's own bytes lie its parent's, and beyond a result's those of earlier runs."""
        is_whole = not self.anchored and not self.shared and region.storage.pin is None
        return region.storage.capacity - region.offset if is_whole else region.nbytes

    def stop_sharing(self) -> None:
        if self.shared and self.format:
            self.adopt_copy(self.place())
        else:
            super().stop_sharing()

    def store(self, value: Any) -> None:
        if not self.format:
            super().store(value)
            return
        if value.shape != self.format.shape:
            raise ShapeError(
                f"{self.subject} stores {list(self.format.shape)} as {self.format.name}, and cannot "
                f"take {list(value.shape)}. Copy into a new Tensor(), and call to_format() on that."
            )
        source = value if isinstance(value, Region) else self.accept_region(value)
        if source.place != self.place():
            source = copy_of(source, self.place(), self.stream)
        stored = self.format.pack(source, self.place(), self.stream, self.subject)
        with self._same_format():
            copy_region(self.prepare(stored.shape, stored.dtype), stored, self.stream)

    def _store_bools(self, values: Array) -> None:
        if self.anchored or self.place().is_cuda:
            super()._store_bools(values)
        else:  # No model reads this, so a plain copy will do.
            write_array(self.prepare(values.shape, DataType.BOOL), values, self.stream)

    def store_as_is(self, source: Slot, place: Place | None) -> None:
        self.adopt(copy_of(source.read(), place or self.home or source.place(), self.stream), shared=False)

    def follow_place(self, value: Any) -> None:
        if self.region is None and isinstance(value, Region):
            if self.home is None:
                self.home = value.place
            elif self.home == CPU and self.pending is None and value.place.is_cuda:
                self.home = PINNED

    def check_side(self, place: Place) -> None:
        if self.home is not None:
            raw.check_side(place, self.home, self.subject)

    @contextmanager
    def _same_format(self) -> Iterator[None]:
        """Around an `adopt` of memory that holds the same stored elements."""
        kept = self.format, self.format_name, self.labels
        yield
        self.format, self.format_name, self.labels = kept
