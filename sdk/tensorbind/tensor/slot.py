"""Slot: what a Tensor has, and the rules for changing it.

Note [Slots]. A Tensor keeps all its state in a Slot, and reaches memory only through `read`, `write`,
`prepare`, `adopt`, `resize` and `move`, or through methods that are built on them. A tensor of its own has a
StandaloneSlot. A predictor's handle has one of the predictor's slots, which override those methods, and so
put the predictor's rules on every method of Tensor at once.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from tensorbind.dtypes import Array, DataType
from tensorbind.errors import ArgumentError, DataTypeError, OutOfMemoryError, ShapeError, SharingError
from tensorbind.memory.cuda.stream import Stream
from tensorbind.place import CPU, Place
from tensorbind.tensor import borrowing, indexing
from tensorbind.tensor.convert import to_array
from tensorbind.tensor.copying import (
    canonical_bools,
    copy_region,
    read_array,
    region_of_array,
    write_array,
    zero_region,
)
from tensorbind.tensor.formats import StorageFormat
from tensorbind.tensor.lod import LoD
from tensorbind.tensor.region import Region
from tensorbind.tensor.shapes import Shape, ShapeLike, parse_shape

_Result = TypeVar("_Result")


class Slot:  # With no ABCMeta, whose `isinstance` is slow. mypy checks the abstract methods.
    __slots__ = (
        "__weakref__",
        "anchored",
        "dtype",
        "format",
        "format_name",
        "home",
        "labels",
        "name",
        "stream",
    )

    def __init__(self, name: str, dtype: DataType | None, home: Place | None, stream: Stream | None) -> None:
        self.name = name
        self.dtype = dtype
        # Where its own memory goes. Shared memory lies wherever its owner has it.
        self.home = home
        self.stream = stream
        self.labels = ""
        # Set only when the Region's elements are not the logical ones, in order.
        self.format: StorageFormat | None = None
        self.format_name = ""
        # A view or a block of fixed size: copies write through it, and may not point it elsewhere.
        self.anchored = False

    @property
    @abc.abstractmethod
    def region(self) -> Region | None:
        """The memory, if there is any, to describe it by. Only `read` and `write` give it out."""

    @property
    @abc.abstractmethod
    def pending(self) -> Shape | None:
        """The shape to allocate. Once there is a Region, its shape counts instead."""

    @property
    @abc.abstractmethod
    def shared(self) -> bool: ...

    @property
    @abc.abstractmethod
    def lod(self) -> LoD: ...

    @property
    @abc.abstractmethod
    def subject(self) -> str:
        """How an error names the tensor."""

    @abc.abstractmethod
    def set_lod(self, lod: LoD) -> None: ...

    @abc.abstractmethod
    def read(self) -> Region:
        """The memory, as a Region that holds it."""

    def write(self) -> Region:
        """Like `read`, for memory that is to be changed in place."""
        region = self.read()
        if not region.writable:
            raise SharingError(f"{self.subject} is read-only. Change a copy of it instead.")
        return region

    @abc.abstractmethod
    def prepare(self, shape: Shape, dtype: DataType) -> Region:
        """Own memory of this layout, which the caller then overwrites whole."""

    @abc.abstractmethod
    def adopt(self, region: Region, *, shared: bool) -> None:
        """Point at other memory, or at the same memory under another layout."""

    @abc.abstractmethod
    def resize(self, shape: Shape) -> None:
        """Take a shape that the present data, if any, does not fill."""

    @abc.abstractmethod
    def move(self, place: Place) -> None: ...

    @abc.abstractmethod
    def checkpoint(self) -> Any:
        """What `roll_back` needs, should the next change fail."""

    @abc.abstractmethod
    def roll_back(self, checkpoint: Any) -> None: ...

    def attempt(self, action: Callable[[], _Result]) -> _Result:
        """Call a method of Tensor. If anything interrupts it, no half-made change stays."""
        checkpoint = self.checkpoint()
        try:
            return action()
        except BaseException as error:
            self.roll_back(checkpoint)
            if isinstance(error, MemoryError):
                raise self.out_of_memory(error) from None
            raise

    def out_of_memory(self, error: MemoryError) -> OutOfMemoryError:
        if isinstance(error, OutOfMemoryError):
            return error
        return OutOfMemoryError(f"{self.subject}: out of memory. {error}. Use less data.")

    # Descriptions.

    def element(self) -> DataType:
        return self.dtype or DataType.FLOAT32

    def place(self) -> Place:
        return self.region.place if self.region else self.home or CPU

    def known_shape(self) -> Shape | None:
        if self.format:
            return self.format.shape
        return self.region.shape if self.region else self.pending

    def shape(self) -> Shape:
        """The shape to show, which is `known_shape` if there is one."""
        shape = self.known_shape()
        return (0,) if shape is None else shape

    def numel(self) -> int:
        shape = self.known_shape()
        return 0 if shape is None or -1 in shape else math.prod(shape)

    def known_labels(self) -> str:
        return self.labels if self.labels and len(self.labels) == len(self.shape()) else ""

    def set_format(self, storage_format: StorageFormat) -> None:
        self.format = None if storage_format.is_plain else storage_format
        self.format_name = storage_format.name

    def require_plain(self, action: str) -> None:
        if self.format:
            raise SharingError(
                f"{self.subject} is stored as {self.format.name}, so it cannot be {action}. "
                "Copy it, or convert it with to_format('ND')."
            )

    def rename(self, name: str) -> None:
        if name != self.name:
            raise ArgumentError(f"{self.subject} is named by its model. Rename a copy of it instead.")

    def is_unallocated(self) -> bool:
        """Whether a read would allocate the memory, so that copies and pickles had better not read."""
        return False

    def is_placeholder(self) -> bool:
        """Whether it was made for a null address, and so has no data where others read as zeros."""
        return False

    def has_lasting_memory(self) -> bool:
        """Whether a consumer that holds only the Tensor may go on using the memory."""
        return False

    # Reading.

    def lend(self) -> Region:
        """The memory, for another tensor to read or hold."""
        self.require_plain("shared or viewed")
        return self.read().pinned()  # A new Region, so that each holder counts.

    def logical(self) -> Region:
        """The elements in their logical shape: the memory itself, or in a storage format a converted copy."""
        return self.format.unpack(self.read(), self.stream, self.subject) if self.format else self.read()

    def locate(self) -> Region:
        """The memory whose address is asked for."""
        return self.read()

    def copy_out(self, out: Array | None) -> Any:
        region, subject = self.logical(), self.subject
        if out is not None:
            if not isinstance(out, np.ndarray) or not out.flags.writeable:
                raise ArgumentError(f"{subject}: `out` must be a writable NumPy array. Pass one, or none.")
            if out.dtype != region.dtype.dtype:
                raise DataTypeError(f"{subject} is {region.dtype}, but `out` is {out.dtype}. Match them.")
            if out.shape != region.shape:
                raise ShapeError(
                    f"{subject} has shape {list(region.shape)}, but `out` has {list(out.shape)}. Match them."
                )
        return read_array(region, self.stream, out)

    def as_array(self, dtype: Any, copy: bool | None) -> Array:
        if copy is False:
            self.require_plain("given to NumPy without a copy")
        region = self.logical()
        if not region.place.is_cuda:
            return np.asarray(region.view(), dtype=dtype, copy=copy)
        if copy is False:
            raise SharingError(f"{self.subject} is on {region.place}, so NumPy needs a copy of it.")
        return np.asarray(read_array(region, self.stream), dtype=dtype)

    # Changing. Wherever `data` is another Tensor, its Slot is passed.

    def reshape(self, shape: ShapeLike) -> None:
        self.require_plain("reshaped")
        count = None if self.known_shape() is None else self.numel()
        new = parse_shape(shape, self.element().itemsize, self.subject, count=count)
        if self.region is None or math.prod(new) != count:
            self.resize(new)
        else:
            self.adopt(indexing.regrouped(self.region, new, self.subject), shared=self.shared)
        if len(self.labels) != len(new):
            self.labels = self.format_name = ""

    def write_at(self, place: Place | None) -> Region:
        """Like `write`, once the data is at `place`. Pinned memory will do for the CPU."""
        if place is not None and place != self.place() and (place.kind != "cpu" or self.place().is_cuda):
            self.move(place)
        return self.write()

    def renew(self, shape: Shape, dtype: DataType) -> None:
        """Take zeroed memory of its own."""
        zero_region(self.prepare(shape, dtype), self.stream)

    def outgrow(self, shape: Shape, dtype: DataType) -> None:
        """Like `renew`, though the memory may wait until it is needed."""
        self.renew(shape, dtype)

    def room(self, region: Region) -> int:
        """The bytes that another layout may use. Beyond a handle's lie those of earlier requests."""
        return region.nbytes

    def borrow(self, data: Any) -> Region:
        return data.lend() if isinstance(data, Slot) else borrowing.borrow(data, self.stream, self.subject)

    def share(self, region: Region) -> None:
        self.adopt(region, shared=True)

    def stop_sharing(self) -> None:
        if self.shared:
            self.store(self.read())

    def check_given(self, data: Any) -> None:
        """Refuse data that the caller has converted itself, going by the form in which it was given."""

    def accept(self, data: Any) -> Any:
        """Check and convert what is to be copied in, for `store`, changing nothing yet."""
        if isinstance(data, Slot):
            region = data.logical()
        elif type(data) is np.ndarray and data.dtype.kind == "b" and self.dtype in (None, DataType.BOOL):
            return data  # `store` makes each byte 0 or 1 as it copies, which saves a pass.
        elif type(data) is not np.ndarray and borrowing.is_on_device(data):
            region = borrowing.borrow(data, self.stream, self.subject)
        else:
            return to_array(data, self.dtype, self.subject)
        if self.dtype is None or self.dtype is region.dtype:
            return region
        return to_array(read_array(region, self.stream), self.dtype, self.subject)

    def accept_region(self, data: Any) -> Region:
        """Like `accept`, for a caller that copies from a Region."""
        value = self.accept(data)
        return (
            value if isinstance(value, Region) else region_of_array(to_array(value, self.dtype, self.subject))
        )

    def store(self, value: Any) -> None:
        if not isinstance(value, Region):
            if value.dtype.kind == "b":
                self._store_bools(value)
            else:
                write_array(
                    self.prepare(value.shape, self.dtype or DataType.of(value.dtype)), value, self.stream
                )
        elif value.dtype is DataType.BOOL and not value.place.is_cuda:
            self._store_bools(value.host())
        else:
            copy_region(self.prepare(value.shape, value.dtype), value, self.stream)

    def _store_bools(self, values: Array) -> None:
        target = self.prepare(values.shape, DataType.BOOL)
        if target.place.is_cuda:
            write_array(target, canonical_bools(values), self.stream)
        else:
            canonical_bools(values, target.host())

    def store_as_is(self, source: Slot, place: Place | None) -> None:
        """Copy in `source`, and take its type and `place` where this slot is free to."""
        self.store(self.accept(source))

    def follow_place(self, value: Any) -> None:
        """Choose a place for `value`, which is about to be stored."""

    def check_side(self, place: Place) -> None:
        """Refuse memory that is on the host where this was declared on a device, or the reverse."""
