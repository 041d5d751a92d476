"""The slot of an input. Its data stays from run to run until it is replaced."""

import math
import operator
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from tensorbind.bounded import BoundedDict
from tensorbind.dtypes import Array, DataType
from tensorbind.errors import DataTypeError, LoDError, NotReadyError
from tensorbind.graph.specs import TensorSpec
from tensorbind.memory import transfer
from tensorbind.memory.storage import address_of, is_held
from tensorbind.place import CPU, PINNED, Place
from tensorbind.predictor.abandoned import AbandonedInput
from tensorbind.predictor.slot import PredictorSlot, is_oversized
from tensorbind.predictor.workspace import Workspace
from tensorbind.tensor.buffer_pool import BufferPool
from tensorbind.tensor.copying import copy_region, write_array
from tensorbind.tensor.lod import LoD, check_rows
from tensorbind.tensor.region import Region
from tensorbind.tensor.shapes import MAX_BYTES, MAX_RANK, Shape, ShapeLike, parse_shape
from tensorbind.tensor.standalone import StandaloneSlot
from tensorbind.tensor.tensor import unwrap

_Result = TypeVar("_Result")
_MOST_SHAPES = 64


class InputSlot(PredictorSlot):
    """Its own Region is not a holder, so that `is_viewed` can tell whether anybody else has the memory.

    On a GPU a small copy from the host stays in pinned memory, for the run to upload with its launch.
    Whatever needs the data on the device before then uploads it.
    """

    __slots__ = (
        "_accepted",
        "_array",
        "_fixed_axes",
        "_itemsize",
        "_lod_set_at",
        "_most_views",
        "_overwrites",
        "_pending",
        "_pool",
        "_rank",
        "_region",
        "_shared",
        "_staging",
        "_viewed",
        "_views",
        "given_in_call",
        "host",
        "host_shape",
        "lod_came_with_data",
        "plain_dtype",
    )

    _pool: BufferPool
    _staging: BufferPool | None

    def __init__(self, spec: TensorSpec, workspace: Workspace, home: Place, role: str = "Input") -> None:
        super().__init__(spec, role, workspace, home)
        self._region: Region | None = None
        # In place of a Region: a shared array with its address and shape. Most are only ever bound.
        self._array: tuple[Array, int, Shape] | None = None
        self._pending: Shape | None = None
        self._shared = False
        # Its own memory as an array, if that is ordinary host memory.
        self.host: Any = None
        self.host_shape: Shape | None = None
        self._new_pools(home)
        # The type of the arrays that need no conversion. Bools are always normalised.
        is_plain = spec.is_bindable and spec.dtype is not DataType.BOOL
        self.plain_dtype = self.element().dtype if is_plain else None
        self._itemsize = self.element().itemsize
        self._accepted = BoundedDict[Shape, None](_MOST_SHAPES)
        self._rank = None if spec.shape is None else len(spec.shape)
        self._fixed_axes = [(axis, dim) for axis, dim in enumerate(spec.shape or ()) if type(dim) is int]
        self._overwrites = 0
        # The views that were handed out, and the memory that they or their slices may show. It is no holder.
        self._views: list[weakref.ref[Any]] = []
        self._viewed: Region | None = None
        self._most_views = 0
        self._lod_set_at = -1
        # What came with `run` or `predict` is for that call alone.
        self.given_in_call = self.lod_came_with_data = False

    @property
    def region(self) -> Region | None:
        if (shared := self._array) is None:
            return self._region
        array, address, shape = shared
        return Region.borrow(
            address, CPU, array, self.element(), shape, None, readonly=not array.flags.writeable
        )

    @property
    def pending(self) -> Shape | None:
        return self._pending

    @property
    def shared(self) -> bool:
        return self._shared

    @property
    def lod(self) -> LoD:
        return self.workspace.input_lods.get(self.name, ())

    def place(self) -> Place:
        return self._pool.place if self._awaits_upload() else super().place()

    def set_lod(self, lod: LoD) -> None:
        self._lod_set_at, self.lod_came_with_data = self.guard.control.runs, False
        if lod:
            self.workspace.input_lods[self.name] = lod
        else:
            self.workspace.input_lods.pop(self.name, None)

    def reset(self) -> None:
        self.replace(None)
        self.set_lod(())

    def feed(self) -> Any:
        """What a run reads, or None if this input is left out."""
        region = self._region or self.region
        if region is None:
            if self.spec.optional and self._pending is None:
                return None
            raise self.not_filled()
        if self.spec.ragged and (not self.lod or self._lod_set_at < self.used_at):
            raise LoDError(
                f"{self.subject} is ragged, and has new data with no LoD set for it. "
                "Call set_lod() with its offsets, or fill it with copy_from_sequences()."
            )
        return region

    def check_lod(self) -> None:
        if (shape := self.known_shape()) is not None and self.pending is None:
            check_rows(self.lod, shape, self.subject)

    def not_filled(self) -> NotReadyError:
        state = "is not set" if self.pending is None else f"has shape {list(self.pending)} but no data"
        return NotReadyError(
            f"{self.subject} {state}. It takes {self.dtype} of shape {self.spec.shape_text}: fill it with "
            "copy_from_cpu(), mutable_data() or share_external_data()."
        )

    def check_shape(self, shape: Shape) -> None:
        itemsize = self._itemsize
        if len(shape) > MAX_RANK or math.prod(shape) * itemsize > MAX_BYTES:
            parse_shape(shape, itemsize, self.subject)  # It names the limit.
        if len(shape) != self._rank:
            self.spec.check_shape(shape, self.subject)
            return
        for axis, size in self._fixed_axes:
            if shape[axis] != size:
                self.spec.check_shape(shape, self.subject)

    def is_viewed(self) -> bool:
        """Whether somebody holds memory that the next copy would overwrite."""
        return self._region is not None and not self._shared and is_held((self._region.storage,))

    # Arrays of `plain_dtype`, which most calls bring.

    def copy_array(self, array: Array) -> None:
        """`store(accept(array))`, which on an error leaves no half-written data."""
        shape = array.shape
        if shape == self.host_shape:
            self.guard.note_fill(self)
            self.host[...] = array
            self.given_in_call = False
            return
        if shape not in self._accepted:
            self.check_shape(shape)
            self._accepted.put(shape, None)
        self.guard.note_fill(self)
        region = self._reserve(shape, array.nbytes, True)
        try:
            if not region.place.is_cuda:
                (region.host() if region.array is None else region.array)[...] = array
            else:
                write_array(region, array, self.stream)
            self.given_in_call = False
            self.replace(region)
        except BaseException:
            self.replace(None)
            raise

    def share_array(self, array: Array) -> None:
        """`share(borrow(array))`, for a contiguous array."""
        shape, start, space, index = array.shape, address_of(array), self.workspace, self.index
        if self._array is None or space.targets or self._viewed:
            self.attempt(partial(self.share, self.borrow(array)))
            if self._viewed:  # They show this very memory, and stay bound to its Region.
                return
        elif shape != self._array[2]:
            self.check_shape(shape)
        if self._array is not None and start != self._array[1]:
            self.guard.note_fill(self)
            self.given_in_call = False
        extent = start, start + array.nbytes
        # As in `replace`.
        self._region, self._array = None, (array, start, shape)
        space.keys[index], space.moved[index] = (start, shape, "cpu"), extent

    def reshape(self, shape: ShapeLike) -> None:
        if self.region is not None:
            super().reshape(shape)
            return
        is_list = isinstance(shape, Iterable) and getattr(shape, "ndim", 1) == 1
        sizes = list(islice(shape, MAX_RANK + 1)) if is_list else shape
        parse_shape(sizes, self.element().itemsize, self.subject, count=0)  # Any count will do for a -1.
        self.resize(tuple(map(operator.index, sizes)))

    def reshape_plainly(self, shape: Any) -> bool:
        """`reshape`, if `shape` is integers above 0 and either the present shape or of another size."""
        sizes = tuple(shape)
        try:
            if type(sum(sizes)) is not int:
                return False
        except TypeError:
            return False
        if sizes == self.host_shape:
            return True
        if (
            self.host is None
            or self.labels
            or min(sizes, default=0) < 1
            or math.prod(sizes) == self.host.size
        ):
            return False
        self.resize(sizes)
        return True

    # See Note [Slots].

    def attempt(self, action: Callable[[], _Result]) -> _Result:
        return super().attempt(lambda: self._note_view(action()))

    def checkpoint(self) -> Any:
        return self.known_shape(), self._pending, self._overwrites

    def roll_back(self, checkpoint: Any) -> None:
        """Old data may be overwritten already, so after a change the input has none, and a run refuses."""
        shape, pending, overwrites = checkpoint
        if self._overwrites != overwrites or self.known_shape() != shape:
            self.replace(None, pending)

    def read(self) -> Region:
        if self._awaits_upload():
            self._copy_to_pool(self._pool)
        if (region := self.region) is None:
            raise self.not_filled()
        if not self._shared:
            self._viewed = self._viewed or region
        return region.pinned()

    def write(self) -> Region:
        if self.region is None:
            region = self.prepare(self._size_to_write(), self.element())
            transfer.fill_zero(region.storage, 0, region.nbytes, self.stream)
        region = super().write()
        self.guard.note_fill(self)
        self.given_in_call = False
        return region

    def locate(self) -> Region:
        """An input allocates only when it is to be written."""
        return self.write() if self.region is None and self.pending is not None else self.read()

    def write_at(self, place: Place | None) -> Region:
        self._size_to_write()  # Refuse before anything has moved.
        if place == CPU and self.workspace.device.is_cuda and not self.shared:
            place = PINNED
        return super().write_at(place)

    def accept(self, data: Any) -> Any:
        try:
            is_plain = type(data) is np.ndarray and data.dtype is self.plain_dtype
            value = data if is_plain else super().accept(data)
        except MemoryError as error:
            raise self.out_of_memory(error) from None
        self.check_shape(value.shape)
        return value

    def store(self, value: Any) -> None:
        if type(value) is not np.ndarray or value.dtype is not self.plain_dtype:
            super().store(value)
            return
        self._overwrites += 1
        self.copy_array(value)

    def prepare(self, shape: Shape, dtype: DataType) -> Region:
        if dtype is not self.dtype:
            raise DataTypeError(f"{self.subject} takes {self.dtype}, not {dtype}. Convert the data first.")
        self.check_shape(shape)
        region = self._reserve(shape, math.prod(shape) * dtype.itemsize, from_host=False)
        self.guard.note_fill(self)
        self._overwrites, self.given_in_call = self._overwrites + 1, False
        self.replace(region)
        return region

    def adopt(self, region: Region, *, shared: bool) -> None:
        self.check_bindable(region)
        self.check_shape(region.shape)
        self._point_at(region if shared else region.unpinned(), shared or not region.writable)

    def resize(self, shape: Shape) -> None:
        self.check_shape(shape)
        self.replace(None, shape)

    def move(self, place: Place) -> None:
        self.check_place(place)
        pool = self._pool if place == self.home else BufferPool(self.element(), place, self.workspace.counts)
        if self.region is not None and (place != self.region.place or self._awaits_upload()):
            self._copy_to_pool(pool)
        self.home, self._pool, self._staging = place, pool, self._staging if place.is_cuda else None

    def replace(self, region: Region | None, pending: Shape | None = None, shared: bool = False) -> None:
        """Change the data, and its key with it. See Note [Interrupts]."""
        if self._viewed:
            self._end_views(self._viewed, region)
        space, index = self.workspace, self.index
        host = shape = key = None
        start = end = 0
        if region is not None:
            key, start, end = region.key, region.address, region.address + region.nbytes
            if not shared and region.place.kind == "cpu":
                host, shape = region.host() if region.array is None else region.array, region.shape
        self._region, self._array = region, None
        self._pending, self._shared = pending, shared
        self.host, self.host_shape = host, shape
        space.keys[index], space.moved[index] = key, (start, end)

    def shrink(self) -> int:
        """Drop idle buffers, and move data that nobody views out of a buffer that is far too large."""
        freed = 0
        if self._region and not self._shared and is_oversized(self._region) and not self.is_viewed():
            freed = self._drop_idle_buffers()
            self._copy_to_pool(self._pool)
        return freed + self._drop_idle_buffers()

    def close(self) -> None:
        self.reset()
        self._new_pools(self._pool.place)

    def _new_pools(self, home: Place) -> None:
        self._pool = BufferPool(self.element(), home, self.workspace.counts)
        self._staging = BufferPool(self.element(), PINNED, self.workspace.counts) if home.is_cuda else None

    def _drop_idle_buffers(self) -> int:
        _in_use = self.region and self.region.pinned()
        return self._pool.shrink() + (self._staging.shrink() if self._staging else 0)

    def _awaits_upload(self) -> bool:
        region = self._region
        return bool(self._staging and region and not self._shared and not region.place.is_cuda)

    def _reserve(self, shape: Shape, nbytes: int, from_host: bool) -> Region:
        """Own memory to overwrite. Data of the same size stays where it is, so that views stay bound."""
        region = self._region
        if (
            region
            and nbytes == region.nbytes
            and not self._shared
            and (from_host or not self._awaits_upload())
        ):
            return region if shape == region.shape else region.reshaped(shape).unpinned()
        if self._staging and from_host and nbytes <= transfer.SMALL_UPLOAD:
            return self._staging.reserve(shape)
        return self._pool.reserve(shape)

    def _point_at(self, region: Region, shared: bool) -> None:
        if self.workspace.targets:
            self.workspace.check_overlap(self.index, region, written=False)
        old = self.region
        if old is None or old.address != region.address or old.nbytes != region.nbytes:
            self.guard.note_fill(self)
            self.given_in_call = False
        self._overwrites += shared
        self.replace(region, None, shared)

    def _copy_to_pool(self, pool: BufferPool) -> None:
        assert self.region is not None
        source = self.region.pinned()
        target = pool.reserve(source.shape)
        copy_region(target, source, self.stream)
        self.replace(target)

    def _size_to_write(self) -> Shape:
        shape = self.shape()
        if self.spec.is_bindable and (
            -1 in shape or (self.known_shape() is None and self.spec.shape is None)
        ):
            raise NotReadyError(
                f"{self.subject} takes shape {self.spec.shape_text}, so its size is not known yet. "
                "Call reshape() with every size first."
            )
        return shape

    def _note_view(self, result: _Result) -> _Result:
        region, view = self.region, unwrap(result)
        if region is None:
            return result
        if isinstance(view, StandaloneSlot):
            address = view.region.address if view.region and view.region.writable else -1
        else:
            address = address_of(view) if isinstance(view, np.ndarray) and view.flags.writeable else -1
        if 0 <= address - region.address < region.nbytes or address == region.address:
            self._viewed = self._viewed or region.unpinned()
            if len(self._views) >= self._most_views:
                self._views = [each for each in self._views if each() is not None]
                self._most_views = 2 * len(self._views) + 1
            self._views.append(weakref.ref(view))
        return result

    def _end_views(self, old: Region, new: Region | None) -> None:
        """Unless the memory stays, a write through an old view would not reach the model, so make it fail."""
        if new is not None and (new.address, new.nbytes) == (old.address, old.nbytes):
            return
        for view in (reference() for reference in self._views):
            if isinstance(view, np.ndarray):
                view.flags.writeable = False
            elif view and view.region and 0 <= view.region.address - old.address <= old.nbytes:
                view.region = view.region.read_only()
        self._views = []
        if new is not None and new.storage is old.storage and not self._shared:
            self._viewed = new.unpinned()  # Another layout of the buffer, which copies will go on writing.
            return
        if not self._shared and is_held((old.storage,)):
            self.workspace.watch(AbandonedInput(old, self.subject, self.stream))
        self._viewed = None
