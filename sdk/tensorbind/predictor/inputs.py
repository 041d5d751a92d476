"""The slot of an input. Its data stays from run to run until it is replaced."""

import math
import operator
import weakref
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from tensorbind.bounded import BoundedDict
from tensorbind.dtypes import Array, DataType
from tensorbind.errors import DataTypeError, LoDError, NotReadyError
from tensorbind.graph.specs import TensorSpec
from tensorbind.memory import transfer
from tensorbind.memory.storage import Storage, address_of, is_held
from tensorbind.place import CPU, PINNED, Place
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
_MOST_SHAPES = 256


class InputSlot(PredictorSlot):
    """Its own Region is not a holder, so that `is_viewed` can tell whether anybody else has the memory.

    On a GPU a small copy from the host stays in pinned memory, for the run to upload with its launch.
    Whatever needs the data on the device before then uploads it.
    """

    __slots__ = (
        "_checked",
        "_host",
        "_lod_set_at",
        "_overwrites",
        "_pending",
        "_pool",
        "_region",
        "_shared",
        "_staging",
        "_viewed",
        "_views",
        "given_in_call",
        "lod_came_with_data",
        "plain_dtype",
    )

    _pool: BufferPool
    _staging: BufferPool | None

    def __init__(self, spec: TensorSpec, workspace: Workspace, home: Place, role: str = "Input") -> None:
        super().__init__(spec, role, workspace, home)
        self._region: Region | None = None
        self._pending: Shape | None = None
        self._shared = False
        # Its own memory as an array, if that is ordinary host memory.
        self._host: Array | None = None
        self._new_pools(home)
        # The type of the arrays that need no conversion. Bools are always normalised.
        is_plain = spec.is_bindable and spec.dtype is not DataType.BOOL
        self.plain_dtype = self.element().dtype if is_plain else None
        self._checked = BoundedDict[Shape, None](_MOST_SHAPES)
        self._overwrites = 0
        # The views that were handed out, and the address and size of what they show.
        self._views: list[weakref.ref[Any]] = []
        self._viewed = 0, 0
        self._lod_set_at = -1
        # What came with `run` or `predict` is for that call alone.
        self.given_in_call = self.lod_came_with_data = False

    @property
    def region(self) -> Region | None:
        return self._region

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
        region = self._region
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
        if shape not in self._checked:
            if len(shape) > MAX_RANK or math.prod(shape) * self.element().itemsize > MAX_BYTES:
                parse_shape(shape, self.element().itemsize, self.subject)  # It names the limit.
            self.spec.check_shape(shape, self.subject)
            self._checked.put(shape, None)

    def is_viewed(self) -> bool:
        """Whether somebody holds memory that the next copy would overwrite."""
        return self._region is not None and not self._shared and is_held((self._region.storage,))

    # Arrays of `plain_dtype`, which most calls bring.

    def copy_array(self, array: Array) -> None:
        """`store(accept(array))`, which on an error leaves no half-written data."""
        host = self._host
        if host is not None and host.shape == array.shape:
            self.guard.note_fill(self)
            host[...], self.given_in_call = array, False
            return
        region = self._reserve(array.shape, from_host=True)
        try:
            write_array(region, array, self.stream)
            self._fill(region)
        except BaseException:
            self.replace(None)
            raise

    def share_array(self, array: Array) -> None:
        """`share(borrow(array))`, for a contiguous array."""
        shape = array.shape
        self.check_shape(shape)
        storage = Storage(address_of(array), array.nbytes, CPU, array, readonly=not array.flags.writeable)
        self._point_at(Region(storage, self._pool.dtype, shape), shared=True)

    def reshape(self, shape: ShapeLike) -> None:
        if self.region is not None:
            super().reshape(shape)
            return
        is_list = isinstance(shape, Iterable) and getattr(shape, "ndim", 1) == 1
        sizes = list(islice(shape, MAX_RANK + 1)) if is_list else shape
        parse_shape(sizes, self.element().itemsize, self.subject, count=0)  # Any count will do for a -1.
        self.resize(tuple(map(operator.index, sizes)))

    def reshape_as_before(self, shape: Any) -> bool:
        """`reshape`, if that needs no check: to its present shape, or another that it has had before."""
        sizes, region = tuple(shape), self._region
        try:
            is_known = sizes in self._checked and type(sum(sizes)) is int
        except TypeError:
            return False
        if not is_known or self.plain_dtype is None or (region is not None and sizes == region.shape):
            return is_known and region is not None and sizes == region.shape
        if -1 in sizes or self.labels or (region is not None and math.prod(sizes) == math.prod(region.shape)):
            return False
        self.replace(None, sizes)
        return True

    # See Note [Slots].

    def attempt(self, action: Callable[[], _Result]) -> _Result:
        return super().attempt(lambda: self._note_view(action()))

    def checkpoint(self) -> Any:
        return self._region, self._pending, self._overwrites

    def roll_back(self, checkpoint: Any) -> None:
        """Old data may be overwritten already, so after a change the input has none, and a run refuses."""
        region, pending, overwrites = checkpoint
        if self._overwrites != overwrites or (self._region and self._region.shape) != (
            region and region.shape
        ):
            self.replace(None, pending)

    def read(self) -> Region:
        if self._awaits_upload():
            self._copy_to_pool(self._pool)
        if self._region is None:
            raise self.not_filled()
        return self._region.pinned()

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
        if type(value) is np.ndarray and value.dtype is self.plain_dtype:
            self.copy_array(value)
            self._overwrites += 1
        else:
            super().store(value)

    def prepare(self, shape: Shape, dtype: DataType) -> Region:
        if dtype is not self.dtype:
            raise DataTypeError(f"{self.subject} takes {self.dtype}, not {dtype}. Convert the data first.")
        region = self._reserve(shape, from_host=False)
        self._overwrites += 1
        self._fill(region)
        return region

    def adopt(self, region: Region, *, shared: bool) -> None:
        self.check_bindable(region)
        self.check_shape(region.shape)
        self._point_at(region if shared else region.unpinned(), shared=shared or not region.writable)

    def resize(self, shape: Shape) -> None:
        self.check_shape(shape)
        self.replace(None, shape)

    def move(self, place: Place) -> None:
        self.check_place(place)
        pool = self._pool if place == self.home else BufferPool(self.element(), place, self.workspace.counts)
        if self.region is not None and (place != self.region.place or self._awaits_upload()):
            self._copy_to_pool(pool)
        self.home, self._pool, self._staging = place, pool, self._staging if place.is_cuda else None

    def replace(self, region: Region | None, pending: Shape | None = None, *, shared: bool = False) -> None:
        """The one place where the data changes, and its key with it. See Note [Interrupts]."""
        if self._views and (region is None or (region.address, region.nbytes) != self._viewed):
            self._end_views()
        if region is None:
            host = key = None
            start = end = 0
        else:
            host = region.host() if not shared and region.place.kind == "cpu" else None
            key, start, end = region.key, region.address, region.address + region.nbytes
        space, index = self.workspace, self.index
        space.starts[index], space.ends[index] = start, end
        self._region, self._host, space.keys[index] = region, host, key
        self._pending, self._shared = pending, shared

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

    def _reserve(self, shape: Shape, *, from_host: bool) -> Region:
        """Own memory to overwrite. Data of the same size stays where it is, so that views stay bound."""
        self.check_shape(shape)
        region, nbytes = self._region, math.prod(shape) * self._pool.dtype.itemsize
        fits = region is not None and not self._shared and nbytes == region.nbytes
        if region is not None and fits and (from_host or not self._awaits_upload()):
            return region if shape == region.shape else region.reshaped(shape).unpinned()
        if self._staging and from_host and nbytes <= transfer.SMALL_UPLOAD:
            return self._staging.reserve(shape)
        return self._pool.reserve(shape)

    def _fill(self, region: Region, *, shared: bool = False) -> None:
        self.guard.note_fill(self)
        self.given_in_call = False
        self.replace(region, shared=shared)

    def _point_at(self, region: Region, *, shared: bool) -> None:
        if self.workspace.targets:
            self.workspace.check_overlap(self.index, region, written=False)
        self._overwrites += shared
        old = self.region
        if old is not None and old.address == region.address and old.nbytes == region.nbytes:
            self.replace(region, shared=shared)
        else:
            self._fill(region, shared=shared)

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
        region, view = self._region, unwrap(result)
        if region is None:
            return result
        if isinstance(view, StandaloneSlot):
            is_view = view.region is not None and view.region.storage is region.storage
        else:
            is_view = isinstance(view, np.ndarray) and view.flags.writeable
            is_view = is_view and 0 <= address_of(view) - region.storage.address < region.storage.capacity
        if is_view:
            self._viewed = region.address, region.nbytes
            self._views = [*(each for each in self._views if each() is not None), weakref.ref(view)]
        return result

    def _end_views(self) -> None:
        """A write through an old view would no longer reach the model, so make it fail."""
        for view in (reference() for reference in self._views):
            if isinstance(view, np.ndarray):
                view.flags.writeable = False
            elif view and view.region and self._region and view.region.storage is self._region.storage:
                view.region = view.region.read_only()
        self._views = []
