"""Tensor: every public method. The state that they work on is in a Slot. See Note [Slots]."""

from __future__ import annotations

import builtins
import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, SupportsIndex, TypeVar, cast, overload

import numpy as np

from tensorbind.dtypes import Array, DataType, DataTypeLike
from tensorbind.errors import (
    ArgumentError,
    ClosedError,
    DataTypeError,
    IndexingError,
    LoDError,
    NotReadyError,
    ShapeError,
    UsageError,
)
from tensorbind.memory.cuda.stream import LEGACY_STREAM, Stream, utility_stream
from tensorbind.memory.external_use import ExternalUse
from tensorbind.memory.storage import Storage
from tensorbind.place import CPU, Place, PlaceLike
from tensorbind.tensor import cuda_interface, dlpack, following, indexing, pickling, raw, summary
from tensorbind.tensor import sequences as ragged_rows
from tensorbind.tensor.convert import to_array
from tensorbind.tensor.copying import copy_of, copy_region, read_array, region_of_array, zero_region
from tensorbind.tensor.exported import CudaTensorData, HostTensorData, TensorData
from tensorbind.tensor.exporting import ReadOnlyArray, may_alias
from tensorbind.tensor.formats import StorageFormat, check_labels, origin_of, parse_format
from tensorbind.tensor.layout import Layout, parse_labels, require_layout
from tensorbind.tensor.lod import LoD, LoDLike, check_rows, parse_lod
from tensorbind.tensor.region import Region, require_fixed_size
from tensorbind.tensor.requirements import Requirements, calc_requirements
from tensorbind.tensor.shapes import (
    Position,
    Shape,
    ShapeLike,
    packed_strides,
    parse_integer,
    parse_integers,
    parse_position,
    parse_shape,
)
from tensorbind.tensor.slot import Slot
from tensorbind.tensor.standalone import StandaloneSlot

_Method = TypeVar("_Method", bound=Callable[..., Any])
_Data = TypeVar("_Data", bound=TensorData)
_Tensor = TypeVar("_Tensor", bound="Tensor")


def _atomic(method: _Method) -> _Method:
    """For a method that touches memory. It leaves no half-made change, and a handle locks its predictor."""

    @functools.wraps(method)
    def attempt(self: Tensor, /, *arguments: Any, **options: Any) -> Any:
        return self._slot.attempt(functools.partial(method, self, *arguments, **options))

    return cast(_Method, attempt)


class Tensor:
    """An n-dimensional array in host, pinned or CUDA memory, which it allocates and zeroes when first needed.

    `shape` may be a Layout. `stream` is a PyTorch or CuPy stream, a raw handle, or "new". A type or place
    that is left out is taken from the first data. The last three arguments declare a storage format.
    """

    _slot: Slot
    _user_data: object = None
    _block: Region | None = None
    _external_uses: dict[Hashable, tuple[Region, ExternalUse]] | None = None

    # Making a tensor.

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
        self._slot = slot = StandaloneSlot(name, None, None if place is None else Place.of(place), None)
        if isinstance(shape, Layout):
            if dtype is not None or labels is not None:
                raise ArgumentError(f"{slot.subject}: a Layout has its own type and labels. Leave them out.")
            dtype, labels, shape = shape.dtype, shape.labels, shape.shape
        slot.dtype = None if dtype is None else DataType.of(dtype)
        slot.pending = None if shape is None else parse_shape(shape, slot.element().itemsize, slot.subject)
        slot.stream = None if stream is None else _stream_for(slot.home, stream)
        declared = labels, origin_format, storage_format, storage_shape
        if any(part is not None for part in declared):
            slot.declare(*declared)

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
        tensor, slot = _new(shape, dtype, place, **options)
        subject, element, stored = slot.subject, tensor.dtype(), tuple(tensor.storage_shape())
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
            slot.dtype, slot.placeholder = element, True
            return tensor
        where = tensor.place()
        if manager is None:
            storage = Storage.borrow(raw.parse_address(address, where, subject), needed, where, owner)
        else:
            storage = raw.managed(address, manager, needed, where, subject)
        slot.hold(Region(storage, element, stored, steps, offset), shared=manager is None)
        return tensor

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
        tensor, slot = _new(requirements.layout, None, place, **options)
        slot.require_plain("given aligned rows")
        nbytes, alignment = requirements.nbytes, requirements.base_align
        if allocator is None:
            whole = Region(
                Storage.allocate_aligned(nbytes, tensor.place(), alignment), DataType.UINT8, (nbytes,)
            )
        else:
            whole = raw.from_allocator(allocator, nbytes, alignment, slot.home, slot.borrow, slot.subject)
        zero_region(whole, slot.stream)
        region = Region(
            whole.storage, requirements.dtype, tuple(requirements.shape), tuple(requirements.strides)
        )
        slot.hold(region, anchored=True)
        return tensor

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

    # Its description.

    def name(self) -> str:
        return self._slot.name

    @_atomic
    def set_name(self, name: str) -> None:
        if not isinstance(name, str):
            raise ArgumentError(f"{self._slot.subject}: a name is a string, not {name!r}.")
        self._slot.rename(name)

    def dtype(self) -> DataType:
        """The element type: float32 until one is given or copied in."""
        return self._slot.element()

    def type(self) -> DataType:
        """Paddle's name for `dtype`."""
        return self.dtype()

    def place(self) -> Place:
        return self._slot.place()

    def is_pinned_host(self) -> bool:
        return self.place().kind == "pinned"

    def stream(self) -> Stream | None:
        """The stream that this tensor's work is queued on. A host tensor has one only if it was given one."""
        place, own = self.place(), self._slot.stream
        if place.is_cuda and (own is None or own.device != place.device_id):
            return utility_stream(place.device_id)
        return own

    def shape(self) -> list[int]:
        """The logical shape: `[0]` until there is one, or a handle's declared shape, with -1 if free."""
        return list(self._slot.shape())

    def storage_shape(self) -> list[int]:
        """The shape of what is stored. It differs from `shape` only in a storage format."""
        return list(self._slot.format.stored) if self._slot.format else self.shape()

    def rank(self) -> int:
        return len(self.shape())

    def numel(self) -> int:
        return self._slot.numel()

    def nbytes(self) -> int:
        """The bytes of the stored elements, without the gaps of a view or of aligned rows."""
        return (
            math.prod(self._slot.format.stored) if self._slot.format else self.numel()
        ) * self.dtype().itemsize

    def layout(self) -> Layout:
        return Layout(self._settled(self.shape()), self.dtype(), self._slot.known_labels())

    def strides(self) -> list[int]:
        """Bytes from one stored element to the next, along each axis of `storage_shape`."""
        if self._slot.region:
            return list(self._slot.region.strides)
        return list(packed_strides(self._settled(self.storage_shape()), self.dtype().itemsize))

    def offset(self) -> int:
        """Bytes from the start of the underlying memory to the first element."""
        return self._slot.region.offset if self._slot.region else 0

    def is_contiguous(self) -> bool:
        return self._slot.region is None or self._slot.region.is_contiguous

    def is_shared(self) -> bool:
        """Whether the memory is borrowed."""
        return self._slot.shared

    def lod(self) -> list[list[int]]:
        return [list(level) for level in self._slot.lod]

    @_atomic
    def set_lod(self, lod: LoDLike) -> None:
        """Divide the rows into sequences: levels of offsets, outermost first. `[]` clears them."""
        self._slot.set_lod(parse_lod(lod, self._slot.subject))

    def user_data(self) -> Any:
        return self._user_data

    def set_user_data(self, value: object) -> None:
        """Attach any object to this tensor. Views and pickles do not carry it."""
        self._user_data = value

    def origin_format(self) -> str:
        """The order of the logical axes: "NCHW" or "NHWC" if the labels say so, or else "ND"."""
        return origin_of(self._slot.known_labels())

    def storage_format(self) -> str:
        """How the elements are stored: "ND", "NCHW", "NHWC", "NC1HWC0" or "FRACTAL_NZ"."""
        return self._slot.format_name or self.origin_format()

    def version(self) -> int:
        """The version of the descriptor, as a following block stores it."""
        return following.VERSION

    # Its values.

    @_atomic
    def data(self) -> Array | Tensor:
        """A read-only view, with no copy: an array on the host, a Tensor on CUDA. It keeps the memory alive.

        It has the storage shape. On the host it blocks until queued copies are done, and state is copied.
        """
        return self._view_of(self._slot.read().read_only())

    @_atomic
    def mutable_data(self, place: PlaceLike | None = None) -> Array | Tensor:
        """A writable view, like `data`. Data that is not at `place` is moved there first."""
        return self._view_of(self._slot.write_at(None if place is None else Place.of(place)))

    @_atomic
    def copy_from_cpu(self, data: Any) -> None:
        """Copy in any array-like and take its shape, converting the type where no value is harmed.

        It ends any sharing. `data` may be changed as soon as this returns, though on CUDA the upload may
        still be queued. Device tensors are accepted too, and stay on the device.
        """
        self._slot.store(self._slot.accept(unwrap(data)))

    @_atomic
    def copy_from(self, source: Any) -> None:
        """Like `copy_from_cpu`, and also takes the source's LoD and labels, and its place if this has none.

        A host tensor with no layout that is filled from a device becomes pinned. The two may overlap.
        """
        slot, source = self._slot, unwrap(source)
        value = slot.accept(source)
        slot.follow_place(value)
        slot.store(value)
        if isinstance(source, Slot):
            if source.labels and not slot.format and (labels := source.known_labels()) != slot.labels:
                slot.labels, slot.format_name = labels, ""
            if source.lod:
                slot.set_lod(source.lod)

    @_atomic
    def copy_to_cpu(self, out: Array | None = None) -> Any:
        """Copy the values into `out`, or into a new array that the caller owns. Blocks until done."""
        return self._slot.copy_out(out)

    @_atomic
    def fill_zero(self) -> None:
        """Zero the elements in place, borrowed ones too. On CUDA the work is queued."""
        zero_region(self._slot.write(), self._slot.stream)

    @_atomic
    def copy_from_sequences(self, sequences: Iterable[Any], levels: int | None = None) -> None:
        """Copy in sequences of any lengths, one after another, and set the LoD that divides them.

        An array is one sequence, so lists of lists of arrays make a nested LoD. For nested sequences that
        are plain lists, give the number of `levels`.
        """
        depth = None if levels is None else parse_integer(levels, "`levels`", self._slot.subject)
        row = tuple(max(size, 0) for size in self.shape()[1:])
        items = ragged_rows.as_list(sequences, "the sequences", self._slot.subject)
        rows, lod = ragged_rows.pack(items, depth, self._slot.dtype, row, self._slot.subject)
        self._slot.check_given(items)
        self._slot.store(self._slot.accept(rows))
        self.set_lod(lod)

    @_atomic
    def to_sequences(self) -> list[Any]:
        """One array for each sequence, in lists nested as the LoD is. They divide one new copy. Blocks."""
        rows = np.asarray(self.copy_to_cpu())
        lod = self._slot.lod
        if not lod:
            raise LoDError(
                f"{self._slot.subject} has no LoD to divide it by. Call set_lod(), or copy_to_cpu()."
            )
        check_rows(lod, rows.shape, self._slot.subject)
        return ragged_rows.unpack(rows, lod)

    @_atomic
    def print_info(self, prefix: str = "Debug TensorInfo: ") -> None:
        """Print one line: name, shape, type, place, mean, maximum and minimum. Copies device data; blocks."""
        name = self.name() if self.name().isprintable() else repr(self.name())
        facts = f"name={name}, shape={self.shape()}, dtype={self.dtype()}, place={self.place()}"
        print(f"{prefix}{facts}, {summary.of_values(self._slot)}")

    @_atomic
    def to_format(self, storage_format: str, *, c0: int | None = None) -> Tensor:
        """A new Tensor in the same place, with the same logical shape and values, stored another way.

        Always copies; on CUDA the work is queued. Four unlabelled axes count as NCHW. `c0` is the block
        size: by default 16, or 32 for types of one byte.
        """
        slot = self._slot
        subject = slot.subject
        name = parse_format(storage_format, subject)
        block = None if c0 is None else parse_integer(c0, "c0", subject)
        logical, labels = slot.logical(), slot.known_labels()
        check_labels(labels, name, subject)
        planned = StorageFormat.plan(origin_of(labels), name, logical.shape, logical.dtype, block, subject)
        stored = planned.pack(logical, logical.place, slot.stream, subject)
        converted = _over(stored, slot.name, slot.lod, slot.stream)
        converted._slot.labels = labels
        converted._slot.set_format(planned)
        return converted

    # Shapes and views. None of these copies, but for indexing with lists or arrays.

    @_atomic
    def reshape(self, shape: ShapeLike) -> None:
        """Change the shape in place, with no copy. One -1 is inferred, and 0 means empty.

        Only an input handle, or a tensor with no memory yet, may change its number of elements.
        """
        self._slot.reshape(shape)

    @_atomic
    def expand_dim(self, axis: int = 0, label: str | None = None) -> None:
        """Insert an axis of size 1, in place. The tensor keeps its labels only if the axis gets one too."""
        shape, labels = self._shape_to_edit(), self._slot.known_labels()
        axis = self._axis(axis, len(shape) + 1)
        labels = "" if label is None else f"{labels[:axis]}{label}{labels[axis:]}"
        labels = parse_labels(labels, len(shape) + 1, self._slot.subject)
        self.reshape([*shape[:axis], 1, *shape[axis:]])
        self._slot.labels = labels

    @_atomic
    def squeeze(self, axis: int = 0) -> None:
        """Remove one axis of size 1, in place."""
        shape, labels = self._shape_to_edit(), self._slot.known_labels()
        axis = self._axis(axis, len(shape))
        if shape[axis] != 1:
            raise ShapeError(
                f"{self._slot.subject} has shape {shape}, so axis {axis} cannot be squeezed. "
                "Pick one of size 1."
            )
        self.reshape(shape[:axis] + shape[axis + 1 :])
        self._slot.labels = labels[:axis] + labels[axis + 1 :]

    @_atomic
    def view(self, shape: ShapeLike, labels: str | None = None) -> Tensor:
        """A Tensor of another shape over the same memory, which it keeps alive. No axis may cross padding.

        Without `labels` it keeps this tensor's, if the rank stays the same.
        """
        slot = self._slot
        region = slot.lend()
        new = parse_shape(shape, region.dtype.itemsize, slot.subject, count=math.prod(region.shape))
        if math.prod(new) != math.prod(region.shape):
            raise ShapeError(
                f"{slot.subject} has {math.prod(region.shape)} elements, and a view of shape {list(new)} "
                f"has {math.prod(new)}. Keep the count, or take a slice."
            )
        if labels is None and len(new) == len(region.shape):
            labels = slot.known_labels()
        labels = parse_labels(labels, len(new), slot.subject)
        return self._anchored_over(indexing.regrouped(region, new, slot.subject), labels)

    @_atomic
    def slice(self, start: Position, end: Position, step: Position | None = None) -> Tensor:
        """A view from `start` to `end` inclusive, along the leading axes. It keeps the memory alive.

        Indexing is half-open, as in NumPy: `t.slice([0], [2])` is `t[0:3]`.
        """
        slot = self._slot
        region = slot.lend()
        key = indexing.inclusive_key(region.shape, start, end, step, slot.subject)
        return self._anchored_over(*indexing.select(region, key, slot.known_labels(), slot.subject))

    @_atomic
    def __getitem__(self, key: Any) -> Any:
        """As in NumPy: slices give a view, one element a scalar, and index arrays (host only) a copy."""
        slot = self._slot
        region, parts = slot.lend(), key if isinstance(key, tuple) else (key,)
        if indexing.is_advanced(parts):
            picked = indexing.with_numpy(region, parts, None, slot.subject)
            if not isinstance(picked, np.ndarray):
                return picked
            # NumPy may have kept the order of strided axes, or answered a 0-d index with a view.
            return _over(region_of_array(np.require(picked, requirements=["C", "O"])), slot.name)
        view, labels = indexing.select(region, parts, slot.known_labels(), slot.subject)
        if not view.shape and Ellipsis not in parts:
            return read_array(view, slot.stream)[()]
        return self._anchored_over(view, labels)

    @_atomic
    def __setitem__(self, key: Any, value: Any) -> None:
        """Write in place, into borrowed memory too, broadcasting and converting as `copy_from_cpu` does."""
        slot = self._slot
        slot.require_plain("indexed")
        region, parts = slot.write(), key if isinstance(key, tuple) else (key,)
        source = StandaloneSlot.over(region, slot.name, (), slot.stream).accept_region(unwrap(value))
        if indexing.is_advanced(parts):
            indexing.with_numpy(region, parts, read_array(source, slot.stream), slot.subject)
            return
        target = indexing.select(region, parts, "", slot.subject)[0]
        repeated = indexing.broadcast(source, target.shape, slot.subject)
        if repeated.nbytes > source.nbytes and source.place != target.place:  # Repeat it after the transfer.
            moved = copy_of(source, target.place, slot.stream)
            repeated = indexing.broadcast(moved, target.shape, slot.subject)
        copy_region(target, repeated, slot.stream)

    def __len__(self) -> int:
        shape = self.shape()
        if not shape:
            raise DataTypeError(f"{self._slot.subject} is a scalar, so it has no length. Read it with t[()].")
        return self._settled(shape[:1])[0]

    def __iter__(self) -> Iterator[Any]:
        length = len(self)
        rows = self[...] if length else ()
        return (rows[row] for row in range(length))

    @_atomic
    def __contains__(self, value: object) -> bool:
        """Whether any element equals `value`, as in NumPy. Copies the elements; blocks."""
        return value in read_array(self._slot.logical(), self._slot.stream)

    def __bool__(self) -> bool:
        """Always true, like any object: the values may be on a GPU, or not there yet."""
        return True

    # Whose memory it has.

    @_atomic
    def set_place(self, place: PlaceLike, device: int = -1) -> None:
        """Move the data by copying it, which ends any sharing. Blocks when moving to ordinary host memory."""
        target = Place.of(place)
        if parse_integer(device, "the device", self._slot.subject) >= 0 and target.is_cuda:
            target = Place("cuda", device)
        self._slot.move(target)

    @_atomic
    def allocate(self, dtype: DataTypeLike, shape: ShapeLike) -> None:
        """Take zeroed memory of this type and shape, now, in the present place. It ends any sharing."""
        element = DataType.of(dtype)
        self._slot.renew(parse_shape(shape, element.itemsize, self._slot.subject), element)

    @_atomic
    def set_layout(self, layout: Layout) -> None:
        """Take another shape, type and labels. Where the bytes fit, they and their address are kept.

        Otherwise the tensor gets zeroed memory when next it needs some. Borrowed memory and views refuse.
        """
        slot = self._slot
        layout = require_layout(layout, slot.subject)
        shape, region = tuple(layout.shape), slot.region
        if slot.format and layout == self.layout():
            return
        if region and (region.shape, region.dtype) == (shape, layout.dtype) and not slot.format:
            pass
        elif region and region.is_contiguous and layout.nbytes <= slot.room(region):
            require_fixed_size(layout.dtype)
            refitted = Region(
                region.storage, layout.dtype, shape, None, region.offset, writable=region.writable
            )
            slot.adopt(refitted, shared=slot.shared)
        elif slot.shared or slot.anchored:
            raise ShapeError(
                f"{slot.subject} is a view or is borrowed, and {layout} does not fit its memory without "
                "gaps. Call allocate() for memory of its own."
            )
        else:
            slot.outgrow(shape, layout.dtype)
        slot.labels, slot.format_name = layout.labels, ""

    @_atomic
    def share_external_data(self, data: Any) -> None:
        """Alias an array, a buffer, a Tensor or a DLPack or CUDA array, and keep it alive. Never copies."""
        slot, data = self._slot, unwrap(data)
        slot.share(slot.borrow(data))
        if isinstance(data, Slot):
            slot.labels = data.known_labels() or slot.labels
            if data.lod:
                slot.set_lod(data.lod)

    @_atomic
    def share_memory_with(self, source: Tensor) -> None:
        """Alias another Tensor's memory and take its layout and place. The memory outlives either tensor."""
        if not isinstance(source, Tensor):
            raise ArgumentError(
                f"{self._slot.subject}: a {type(source).__name__} is not a Tensor. Use share_external_data()."
            )
        self._slot.check_side(source.place())
        self.share_external_data(source)
        self._slot.labels = source._slot.known_labels()

    @_atomic
    def stop_sharing(self) -> None:
        """Copy borrowed memory into the tensor's own. Does nothing if it is not borrowed."""
        self._slot.stop_sharing()

    @_atomic
    def set_data(
        self,
        shape: ShapeLike,
        dtype: DataTypeLike,
        buffer: Any,
        copy: bool = False,
        place: PlaceLike | None = None,
    ) -> None:
        """Borrow, or with `copy` copy, the first bytes of a contiguous buffer as this shape and type.

        A borrowed buffer is kept alive. `buffer` may also be an address at `place` (by default the CPU),
        which the caller must then keep valid. A copy may also be taken from a list or a strided array.
        """
        layout, where = Layout(shape, dtype), None if place is None else Place.of(place)
        if copy and not raw.is_address(buffer):
            buffer = self._packed(buffer, layout.dtype)
        source = _over(self._laid_over(buffer, layout, where, None))
        if copy:
            self._slot.store_as_is(source._slot, where and source.place())
        else:
            self.share_external_data(source)

    @_atomic
    def reset(self, buffer: Any, layout: Layout | int | None = None, *, nbytes: int | None = None) -> None:
        """Borrow a contiguous buffer, under `layout` or the present one. No copy, and it is never freed.

        `buffer` may be an address in this tensor's place; `nbytes` is then its size, to be checked. The size
        may also stand in place of the layout.
        """
        slot = self._slot
        if isinstance(layout, SupportsIndex) and nbytes is None:
            nbytes = parse_integer(layout, "`nbytes`", slot.subject)
            layout = None
        if layout is None and slot.known_shape() is None:
            raise NotReadyError(f"{slot.subject} has no layout yet. Pass one: reset(buffer, Layout(...)).")
        layout = self.layout() if layout is None else require_layout(layout, slot.subject)
        kept = slot.format if slot.format and layout == self.layout() else None
        stored = Layout(kept.stored, layout.dtype) if kept else layout
        place = self.place() if raw.is_address(buffer) else None
        self.share_external_data(_over(self._laid_over(buffer, stored, place, nbytes)))
        slot.labels = layout.labels
        if kept:
            slot.set_format(kept)

    # Handing it to other code.

    @_atomic
    def data_ptr(self, index: Position | None = None) -> int:
        """The address of the first stored element, or of the one at `index`, which may leave out last axes.

        Allocates if need be, and blocks until queued work is done. The address does not keep memory alive.
        """
        region, subject = self._slot.locate(), self._slot.subject
        key = () if index is None else parse_position(index, "the index", subject)
        address = indexing.select(region, key, "", subject)[0].address
        region.storage.wait()
        return address

    @overload
    def export_data(self) -> TensorData: ...

    @overload
    def export_data(self, kind: builtins.type[_Data]) -> _Data | None: ...

    @_atomic
    def export_data(self, kind: Any = TensorData) -> Any:
        """The address, shape and strides of the stored elements. No copy; blocks until they are there.

        With `HostTensorData` or `CudaTensorData` as `kind`, gives None for memory of the other kind.
        """
        slot = self._slot
        if not isinstance(kind, type) or kind not in (TensorData, HostTensorData, CudaTensorData):
            raise ArgumentError(f"{slot.subject}: {kind!r} is not HostTensorData or CudaTensorData.")
        region = slot.read()
        actual = CudaTensorData if region.place.is_cuda else HostTensorData
        if not issubclass(actual, kind):
            return None
        region.storage.wait()
        labels = "" if slot.format else slot.known_labels()
        geometry = region.address, list(region.shape), list(region.strides), region.dtype, labels
        return actual(*geometry, region.place, not region.writable, region)

    @_atomic
    def following_block(self) -> memoryview:
        """The whole block of a following tensor, to save or send. No copy; it keeps the memory alive."""
        block, region = self._block, self._slot.region
        if block is None or region is None or region.storage is not block.storage:
            raise UsageError(
                f"{self._slot.subject} does not lie in a block. Make one with create_following()."
            )
        written = following.parse_header(block.view().data)
        if (written.dtype, written.format.stored) != (region.dtype, region.shape):
            raise UsageError(
                f"{self._slot.subject} no longer has the layout in its block's header, {written.dtype} "
                f"{list(written.format.shape)}. Change it back, and use view() for other shapes."
            )
        return block.view().data

    @_atomic
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self._slot.as_array(dtype, copy)

    @_atomic
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        slot = self._slot
        if not copy:
            slot.require_plain("exported")
        region = slot.logical()
        options: dict[str, Any] = {"stream": stream, "max_version": max_version, "dl_device": dl_device}
        return dlpack.export(region, slot.stream, slot.subject, copy=copy, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_of(self.place())

    @property
    def __array_interface__(self) -> dict[str, Any]:
        if not self._has_interface(on_cuda=False):
            raise AttributeError(f"{self._slot.subject} has no array interface. Use np.asarray() or DLPack.")
        region = self._slot.read()
        region.storage.wait()
        if region.storage.is_state:  # See Note [Exports].
            region = copy_of(region, CPU, self._slot.stream).read_only()
        memory, offset = region.own_bytes(writable=region.writable)
        # A buffer rather than an address, so that the consumer holds the Storage and not just this Tensor.
        return {
            "version": 3,
            "shape": region.shape,
            "typestr": region.dtype.dtype.str,
            "strides": None if region.is_contiguous else region.strides,
            "data": memory,
            "offset": offset,
        }

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if not self._has_interface(on_cuda=True):
            raise AttributeError(f"{self._slot.subject} has no CUDA array interface. Use data() or DLPack.")
        region, stream = self._slot.read(), self._slot.stream
        # The consumer holds only this Tensor, so the Tensor holds all memory that it has ever described.
        uses = self._external_uses = self._external_uses or {}
        key = region.storage, region.key, region.strides, region.dtype
        if key not in uses:
            given = region if may_alias(region) else copy_of(region, region.place, stream)
            # The consumer names no stream either, so assume that it uses the default one.
            uses[key] = given, ExternalUse(given.storage, Stream.wrap(region.place.device_id, LEGACY_STREAM))
        elif region.storage.readonly:  # Its lender may have changed it since.
            copy_region(uses[key][0], region, stream)
        return cuda_interface.describe(uses[key][0], stream)

    @_atomic
    def __copy__(self) -> Tensor:
        """Another owner of the same memory. Nothing is copied."""
        slot = self._slot
        twin, its = _new(**self._description(), place=self.place(), stream=slot.stream)
        if slot.known_shape() is not None or not slot.is_unallocated():
            its.hold(slot.read().pinned(), shared=slot.shared, anchored=slot.anchored)
        its.lod, twin._block, twin._user_data = slot.lod, self._block, self._user_data
        return twin

    def __deepcopy__(self, memo: object) -> Tensor:
        twin = self.__copy__()
        if twin._slot.region is not None:
            cast(StandaloneSlot, twin._slot).adopt_copy(twin.place())
        twin._block = None
        return twin

    @_atomic
    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        slot = self._slot
        unallocated = slot.is_unallocated()
        data = None if unallocated else pickling.payload(slot.read(), slot.stream, operator.index(protocol))
        # Pinning is for this process's transfers, and the reader may have no GPU.
        place = None if unallocated and slot.home is None else str(self.place()).replace("pinned", "cpu")
        state = {**self._description(), "place": place, "lod": self.lod(), "null": slot.is_placeholder()}
        return _unpickle, (pickling.VERSION, state, data)

    def __repr__(self) -> str:
        """Never waits, allocates or raises. Small host tensors show their values."""
        try:
            return f"{self.__class__.__name__}({summary.of_layout(self._slot, self.shape())})"
        except ClosedError:
            return f"{self.__class__.__name__}(closed)"

    def _settled(self, shape: list[int]) -> Shape:
        """Refuse a handle's declared shape where a size is still open."""
        if -1 in shape:
            raise NotReadyError(
                f"{self._slot.subject} has no data, and shape {shape} is open. Fill or run it first."
            )
        return tuple(shape)

    def _shape_to_edit(self) -> list[int]:
        if self._slot.known_shape() is None:
            self._slot.read()  # Raises the error that fits this kind of tensor.
        return self.shape()

    def _axis(self, axis: int, count: int) -> int:
        axis = parse_integer(axis, "an axis", self._slot.subject)
        if not 0 <= axis < count:
            cure = f"Use one from 0 to {count - 1}" if count else "A scalar has none"
            raise IndexingError(
                f"{self._slot.subject} has shape {self.shape()}, so axis {axis} is wrong. {cure}."
            )
        return axis

    def _view_of(self, region: Region) -> Array | Tensor:
        if not region.place.is_cuda:
            return region.view().view(ReadOnlyArray) if region.storage.readonly else region.view()
        plain = self._slot.format is None
        return self._anchored_over(
            region, self._slot.known_labels() if plain else "", self._slot.lod if plain else ()
        )

    def _anchored_over(self, region: Region, labels: str = "", lod: LoD = ()) -> Tensor:
        view = _over(region, self._slot.name, lod, self._slot.stream)
        view._slot.labels, view._slot.anchored = labels, True
        return view

    def _packed(self, data: Any, dtype: DataType) -> Tensor:
        """`data` with no gaps, which is a copy only if it had some or was a list."""
        region = self._slot.borrow(
            to_array(data, dtype, self._slot.subject) if isinstance(data, list | tuple) else unwrap(data)
        )
        return _over(region if region.is_contiguous else copy_of(region, region.place, self._slot.stream))

    def _laid_over(self, buffer: Any, layout: Layout, place: Place | None, nbytes: int | None) -> Region:
        shape, dtype, subject = tuple(layout.shape), layout.dtype, self._slot.subject
        require_fixed_size(dtype)
        if nbytes is not None:
            raw.check_capacity(layout.nbytes, parse_integer(nbytes, "`nbytes`", subject), subject)
        if raw.is_address(buffer):
            address = raw.parse_address(buffer, place or CPU, subject)
            return Region.borrow(address, place or CPU, buffer, dtype, shape, None, readonly=False)
        whole = self._slot.borrow(unwrap(buffer))
        raw.check_buffer(whole, dtype, layout.nbytes, place, subject)
        return Region(whole.storage, dtype, shape, None, whole.offset, writable=whole.writable)

    def _has_interface(self, *, on_cuda: bool) -> bool:
        if not self._slot.has_lasting_memory() or self._slot.format:
            return False
        return self.place().is_cuda == on_cuda and not self.dtype().is_extended

    def _description(self) -> dict[str, Any]:
        """The constructor's arguments for a tensor like this one, as plain values."""
        slot = self._slot
        description: dict[str, Any] = {"name": slot.name, "dtype": slot.dtype and str(slot.dtype)}
        if slot.known_shape() is None:
            description |= {"labels": slot.labels}
        else:
            description |= {"shape": self.shape(), "labels": slot.known_labels()}
            description |= {"storage_format": slot.format_name or None}
            description |= {"storage_shape": self.storage_shape() if slot.format_name else None}
        return description

    def _header(self) -> following.Header:
        slot, shape = self._slot, self._slot.shape()
        stored = slot.format or StorageFormat(self.origin_format(), self.storage_format(), shape, shape)
        return following.Header(self.dtype(), stored, slot.known_labels(), slot.name)


def from_dlpack(source: Any) -> Tensor:
    """A Tensor over the memory of a DLPack producer or capsule. No copy; the source is kept alive."""
    tensor = Tensor()
    tensor.share_external_data(source)
    return tensor


def tensor_over(slot: Slot, kind: type[_Tensor]) -> _Tensor:
    """A Tensor, or one of a subclass, whose state is `slot`."""
    tensor = object.__new__(kind)
    tensor._slot = slot
    return tensor


def unwrap(data: Any) -> Any:
    """The Slot of a Tensor. Any other data is given back as it is."""
    return data._slot if isinstance(data, Tensor) else data


def _over(region: Region, name: str = "", lod: LoD = (), stream: Stream | None = None) -> Tensor:
    return tensor_over(StandaloneSlot.over(region, name, lod, stream), Tensor)


def _new(*arguments: Any, **options: Any) -> tuple[Tensor, StandaloneSlot]:
    tensor = Tensor(*arguments, **options)
    return tensor, cast(StandaloneSlot, tensor._slot)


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
    tensor = _over(region, header.name)
    tensor._slot.labels, tensor._slot.anchored, tensor._block = header.labels, True, block
    if not header.format.is_plain or header.format.name != header.format.origin:
        tensor._slot.set_format(header.format)
    return tensor


def _unpickle(version: int, state: dict[str, Any], data: Any) -> Tensor:
    """Pickles name this function, so it keeps its name and its place."""
    if version != pickling.VERSION:
        raise ArgumentError(
            f"The pickled tensor has version {version}, and this tensorbind reads {pickling.VERSION}. "
            "Upgrade tensorbind."
        )
    tensor, slot = _new(**{key: value for key, value in state.items() if key not in ("lod", "null")})
    tensor.set_lod(state["lod"])
    slot.placeholder = state["null"]
    if data is None:
        return tensor
    region, shared = pickling.restore(data, tensor.dtype(), tuple(tensor.storage_shape()), tensor.place())
    slot.hold(region, shared=shared)
    return tensor
