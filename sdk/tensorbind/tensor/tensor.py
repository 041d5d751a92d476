"""Tensor: the ways to make one. Its other methods are in `members/`."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, SupportsIndex

import numpy as np

from tensorbind.dtypes import DataType, DataTypeLike
from tensorbind.errors import ArgumentError, UsageError
from tensorbind.memory.cuda.stream import Stream
from tensorbind.memory.storage import Storage
from tensorbind.place import CPU, Place, PlaceLike
from tensorbind.tensor import following, pickling, raw
from tensorbind.tensor.copying import zero_region
from tensorbind.tensor.layout import Layout
from tensorbind.tensor.lod import LoD
from tensorbind.tensor.members.contents import Contents
from tensorbind.tensor.members.conversion import Conversion
from tensorbind.tensor.members.interchange import Interchange
from tensorbind.tensor.members.ownership import Ownership
from tensorbind.tensor.members.views import Views
from tensorbind.tensor.region import Region
from tensorbind.tensor.requirements import Requirements, calc_requirements
from tensorbind.tensor.shapes import ShapeLike, parse_integer, parse_integers, parse_shape

_MOST_SHOWN = 16


class Tensor(Contents, Views, Ownership, Conversion, Interchange):
    """An n-dimensional array in host, pinned or CUDA memory, which it allocates and zeroes when first needed.

    `shape` may be a Layout. `stream` is a PyTorch or CuPy stream, a raw handle, or "new". A type or place
    that is left out is taken from the first data. The last three arguments declare a storage format.
    """

    _block: Region | None = None

    def __init__(
        self,
        shape: ShapeLike | Layout | None = None,
        dtype: DataTypeLike | None = None,
        place: PlaceLike | None = None,
        *,
        labels: str | None = None,
        name: str = "",
        stream: Any = None,
        origin_format: str | None = None,
        storage_format: str | None = None,
        storage_shape: ShapeLike | None = None,
    ) -> None:
        if not isinstance(name, str):
            raise ArgumentError(f"A tensor's name is a string, not {name!r}.")
        self._name = name
        if isinstance(shape, Layout):
            if dtype is not None or labels is not None:
                raise ArgumentError(f"{self._subject}: a Layout has its own type and labels. Leave them out.")
            dtype, labels, shape = shape.dtype, shape.labels, shape.shape
        self._dtype = None if dtype is None else DataType.of(dtype)
        self._place = None if place is None else Place.of(place)
        self._region = None
        itemsize = (self._dtype or DataType.FLOAT32).itemsize
        self._pending = None if shape is None else parse_shape(shape, itemsize, self._subject)
        self._stream = None if stream is None else _stream_for(self._place, stream)
        declared = labels, origin_format, storage_format, storage_shape
        if any(part is not None for part in declared):
            self._declare(*declared)
            self._dtype = self.dtype() if self._format else self._dtype

    @staticmethod
    def from_address(
        address: Any,
        shape: ShapeLike | Layout,
        dtype: DataTypeLike | None = None,
        place: PlaceLike = "cpu",
        *,
        manager: Callable[..., Any] | None = None,
        strides: ShapeLike | None = None,
        offset: int = 0,
        nbytes: int | None = None,
        owner: object = None,
        **options: Any,
    ) -> Tensor:
        """A Tensor over memory that the caller vouches for. No copy. `strides` and `offset` count bytes.

        With a `manager` the tensor owns the memory: `manager(address)` is called once, when the last view
        and the queued work are gone. A manager of two arguments is CANN's; see `AddressOperation`. Without
        one the memory is borrowed, and `owner` is kept alive. `nbytes`, if given, bounds the elements. An
        address of None makes a descriptor with no data. `options` are the constructor's.
        """
        tensor = Tensor(shape, dtype, place, **options)
        subject, element, stored = tensor._subject, tensor.dtype(), tuple(tensor.storage_shape())
        steps = None if strides is None else parse_integers(strides, "the strides", subject)
        offset = parse_integer(offset, "the offset", subject)
        needed = raw.extent(element, stored, steps, offset, subject)
        if nbytes is not None:
            raw.check_capacity(needed, parse_integer(nbytes, "`nbytes`", subject), subject)
        if manager is not None and owner is not None:
            raise ArgumentError(f"{subject}: a manager frees memory, and an owner keeps it. Give only one.")
        if address is None and manager is None:
            if steps is not None or offset:
                raise ArgumentError(f"{subject}: strides and an offset need an address. Give one.")
            tensor._dtype, tensor._described_only = element, True
            return tensor
        where = tensor.place()
        if manager is None:
            storage = Storage.borrow(raw.parse_address(address, where, subject), needed, where, owner)
        else:
            storage = raw.managed(address, manager, needed, where, subject)
        return tensor._holding(Region(storage, element, stored, steps, offset), shared=manager is None)

    @staticmethod
    def from_requirements(
        requirements: Requirements, allocator: Any = None, *, place: PlaceLike | None = None, **options: Any
    ) -> Tensor:
        """A zeroed Tensor with aligned rows, allocated now. Its shape is fixed. `options`: name and stream.

        `allocator(nbytes, alignment)` returns a buffer, which is kept alive, or an address at `place`. It may
        also be an object with that `allocate` and with `free(memory, nbytes, alignment)`, called once.
        """
        if not isinstance(requirements, Requirements):
            raise ArgumentError(f"{requirements!r} is not a Requirements. Call calc_requirements().")
        tensor = Tensor(requirements.layout, None, place, **options)
        tensor._require_plain("given aligned rows")
        nbytes, alignment = requirements.nbytes, requirements.base_align
        if allocator is None:
            whole = Region(
                Storage.allocate_aligned(nbytes, tensor.place(), alignment), DataType.UINT8, (nbytes,)
            )
        else:
            whole = raw.from_allocator(
                allocator, nbytes, alignment, tensor._place, tensor._borrow, tensor._subject
            )
        zero_region(whole, tensor._stream)
        region = Region(
            whole.storage, requirements.dtype, tuple(requirements.shape), tuple(requirements.strides)
        )
        return tensor._holding(region, anchored=True)

    @staticmethod
    def for_images(
        count: int,
        size: ShapeLike,
        image_format: str,
        row_align: int = 0,
        base_align: int = 0,
        allocator: Any = None,
        **options: Any,
    ) -> Tensor:
        """`count` images of `(width, height)`: NHWC, or NCHW for a planar format. See `from_requirements`."""
        count = parse_integer(count, "the image count", "for_images")
        requirements = calc_requirements(count, size, image_format, row_align, base_align)
        return Tensor.from_requirements(requirements, allocator, **options)

    @staticmethod
    def following_nbytes(shape: ShapeLike | Layout, dtype: DataTypeLike | None = None, **options: Any) -> int:
        """The size of the block that `create_following` needs for the same arguments."""
        return Tensor(shape, dtype, CPU, **options)._header().block_nbytes

    @staticmethod
    def create_following(
        shape: ShapeLike | Layout, dtype: DataTypeLike | None = None, buffer: Any = None, **options: Any
    ) -> Tensor:
        """A zeroed host Tensor whose header and data are one block, which `from_following` opens anywhere.

        The block lies in new memory, or in `buffer`: a SharedMemory, an mmap or any writable buffer, which
        is kept alive, or the path of a new file. `options` are the constructor's.
        """
        header = Tensor(shape, dtype, CPU, **options)._header()
        return _following_tensor(header, following.create(header, buffer))

    @staticmethod
    def from_following(buffer: Any, *, writable: bool | None = None) -> Tensor:
        """The Tensor in a block, given as a buffer or a path. No copy; the buffer is kept alive.

        By default a file is read-only, and a buffer is as writable as it was.
        """
        return _following_tensor(*following.open_block(buffer, writable=writable))

    def following_block(self) -> memoryview:
        """The whole block of a following tensor, to save or send. No copy; it keeps the memory alive."""
        block, region = self._block, self._region
        if block is None or region is None or region.storage is not block.storage:
            raise UsageError(f"{self._subject} does not lie in a block. Make one with create_following().")
        written = following.parse_header(block.view().data)
        if (written.dtype, written.format.stored) != (region.dtype, region.shape):
            raise UsageError(
                f"{self._subject} no longer has the layout in its block's header, {written.dtype} "
                f"{list(written.format.shape)}. Change it back, and use view() for other shapes."
            )
        return block.view().data

    def version(self) -> int:
        """The version of the descriptor, as a following block stores it."""
        return following.VERSION

    def __copy__(self) -> Tensor:
        """Another owner of the same memory. Nothing is copied."""
        twin = Tensor(**self._description(), place=self.place(), stream=self._stream)
        if self._known_shape() is not None or not self._is_standalone:
            twin._holding(self._read(), shared=self._shared, anchored=self._anchored)
        twin._lod, twin._block, twin._user_data = tuple(map(tuple, self.lod())), self._block, self._user_data
        return twin

    def __deepcopy__(self, memo: object) -> Tensor:
        twin = self.__copy__()
        if twin._region is not None:
            twin._adopt_copy(twin.place())
        twin._block = None
        return twin

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        unallocated = self._is_standalone and self._region is None
        data = None if unallocated else pickling.payload(self._read(), self._stream, operator.index(protocol))
        # Pinning is for this process's transfers, and the reader may have no GPU.
        place = None if unallocated and self._place is None else str(self.place()).replace("pinned", "cpu")
        state = {**self._description(), "place": place, "lod": self.lod(), "null": self._described_only}
        return _unpickle, (pickling.VERSION, state, data)

    def __repr__(self) -> str:
        """Never waits, allocates or raises. Small host tensors show their values."""
        region = self._region
        facts = [f"name={self._name!r}"] if self._name else []
        facts += [f"shape={self.shape()}", f"dtype={self.dtype()}", f"place={self.place()}"]
        if labels := self._known_labels():
            facts.append(f"labels={labels}")
        if self._format:
            facts.append(f"stored={self._format.name}{list(self._format.stored)}")
        if self._lod:
            facts.append(f"sequences={[len(level) - 1 for level in self._lod]}")
        if region and not region.is_contiguous:
            facts.append(f"strides={list(region.strides)}")
        if self._shared:
            facts.append("shared")
        if region is None:
            facts.append("no data")
        elif self._is_standalone:
            facts += [] if region.writable else ["read-only"]
            if region.place == CPU and not self._format and 0 < self.numel() <= _MOST_SHOWN:
                values = np.array2string(region.host(), separator=", ", precision=4)
                facts.append(f"values={' '.join(values.split())}")
        return f"{self.__class__.__name__}({', '.join(facts)})"

    @staticmethod
    def _over(region: Region, name: str = "", lod: LoD = (), stream: Stream | None = None) -> Tensor:
        tensor = Tensor.__new__(Tensor)
        tensor._name, tensor._dtype, tensor._place = name, region.dtype, region.place
        tensor._region, tensor._lod, tensor._stream = region, lod, stream
        return tensor

    def _holding(self, region: Region, *, shared: bool = False, anchored: bool = False) -> Tensor:
        """This new tensor, with `region` as the memory that it was declared to have."""
        self._region, self._dtype, self._place = region, region.dtype, region.place
        self._shared, self._anchored = shared, anchored
        return self

    def _description(self) -> dict[str, Any]:
        """The constructor's arguments for a tensor like this one, as plain values."""
        description: dict[str, Any] = {"name": self._name, "dtype": self._dtype and str(self._dtype)}
        if self._known_shape() is None:
            description |= {"labels": self._labels}
        else:
            description |= {"shape": self.shape(), "labels": self._known_labels()}
            description |= {"storage_format": self._format_name or None}
            description |= {"storage_shape": self.storage_shape() if self._format_name else None}
        return description

    def _header(self) -> following.Header:
        return following.Header(self.dtype(), self._full_format(), self._known_labels(), self._name)


def from_dlpack(source: Any) -> Tensor:
    """A Tensor over the memory of a DLPack producer or capsule. No copy; the source is kept alive."""
    tensor = Tensor()
    tensor.share_external_data(source)
    return tensor


def _stream_for(place: Place | None, stream: Any) -> Stream:
    if place is not None and place.is_cuda:
        device = place.device_id
    elif isinstance(stream, Stream):
        device = stream.device
    else:
        device = max(0, getattr(stream, "device_index", getattr(stream, "device_id", 0)))
    if isinstance(stream, str) and stream == "new":
        return Stream.create(device)
    return Stream.wrap(device, stream)


def _following_tensor(header: following.Header, block: Region) -> Tensor:
    region = Region(block.storage, header.dtype, header.format.stored, None, header.data_offset)
    tensor = Tensor._over(region, header.name)
    tensor._labels, tensor._anchored, tensor._block = header.labels, True, block
    if not header.format.is_plain or header.format.name != header.format.origin:
        tensor._set_format(header.format)
    return tensor


def _unpickle(version: int, state: dict[str, Any], data: Any) -> Tensor:
    """Pickles name this function, so it keeps its name and its place."""
    if version != pickling.VERSION:
        raise ArgumentError(
            f"The pickled tensor has version {version}, and this tensorbind reads {pickling.VERSION}. "
            "Upgrade tensorbind."
        )
    tensor = Tensor(**{key: value for key, value in state.items() if key not in ("lod", "null")})
    tensor.set_lod(state["lod"])
    tensor._described_only = state["null"]
    if data is None:
        return tensor
    region, shared = pickling.restore(data, tensor.dtype(), tuple(tensor.storage_shape()), tensor.place())
    return tensor._holding(region, shared=shared)
