"""Region: elements of one type, laid out in a Storage."""

import math

import numpy as np

from tensorbind.dtypes import Array, DataType
from tensorbind.errors import DataTypeError
from tensorbind.memory.storage import Storage
from tensorbind.place import Place
from tensorbind.tensor.shapes import Shape, byte_span, packed_strides


def require_fixed_size(dtype: DataType) -> None:
    """Refuse strings, whose elements are pointers to Python objects and must never be read from bytes."""
    if dtype is DataType.STRING:
        raise DataTypeError(
            "Strings have no memory layout. Pass them to a model with copy_from_cpu(), and read them with "
            "copy_to_cpu()."
        )


class Region:
    """An immutable description of memory. It holds the Storage, and trusts its maker to stay inside it."""

    __slots__ = (
        "_strides",
        "address",
        "array",
        "dtype",
        "is_strided",
        "key",
        "nbytes",
        "offset",
        "pin",
        "place",
        "shape",
        "storage",
        "writable",
    )

    def __init__(
        self,
        storage: Storage,
        dtype: DataType,
        shape: Shape,
        strides: Shape | None = None,
        offset: int = 0,
        writable: bool = True,
    ) -> None:
        self.storage = storage
        self.pin = storage.pin  # See Note [Holding].
        self.place = place = storage.place
        self.dtype = dtype
        self.shape = shape
        self.offset = offset
        self.address = address = storage.address + offset
        # All that a binding depends on. It owns no memory.
        self.key = address, shape, place.kind
        self.nbytes = math.prod(shape) * dtype.itemsize
        self.writable = writable and not storage.readonly
        self._strides = strides
        # Whether strides were given. `is_contiguous` takes longer, and tells whether they leave gaps.
        self.is_strided = strides is not None
        # What `host` gave, kept here only if it never has to wait.
        self.array: Array | None = None

    @classmethod
    def allocate(cls, dtype: DataType, shape: Shape, place: Place) -> "Region":
        """New, packed, uninitialised memory."""
        require_fixed_size(dtype)
        return cls(Storage.allocate(math.prod(shape) * dtype.itemsize, place), dtype, shape)

    @classmethod
    def borrow(
        cls,
        address: int,
        place: Place,
        owner: object,
        dtype: DataType,
        shape: Shape,
        strides: Shape | None,
        *,
        readonly: bool,
    ) -> "Region":
        """Somebody else's elements, the first of them at `address`. No copy; `owner` is kept alive."""
        require_fixed_size(dtype)
        if strides is None:
            low, high = 0, math.prod(shape) * dtype.itemsize
        else:
            low, high = byte_span(shape, strides, dtype.itemsize)
        storage = Storage.borrow(address + low, high - low, place, owner, readonly=readonly)
        return cls(storage, dtype, shape, strides, -low)

    @property
    def strides(self) -> Shape:
        """In bytes."""
        return packed_strides(self.shape, self.dtype.itemsize) if self._strides is None else self._strides

    @property
    def is_contiguous(self) -> bool:
        if self._strides is None or not self.nbytes:
            return True
        packed = packed_strides(self.shape, self.dtype.itemsize)
        return all(n == 1 or a == b for n, a, b in zip(self.shape, self._strides, packed, strict=True))

    def reshaped(self, shape: Shape) -> "Region":
        """The same bytes, which must be contiguous, under another shape."""
        return Region(self.storage, self.dtype, shape, None, self.offset, writable=self.writable)

    def strided(self, shape: Shape, strides: Shape, skip: int = 0) -> "Region":
        """Some of the same elements, the first of them `skip` bytes from this region's first."""
        offset = self.offset if 0 in shape else self.offset + skip
        return Region(self.storage, self.dtype, shape, strides, offset, writable=self.writable)

    def pinned(self) -> "Region":
        """The same elements, as a Region that holds them."""
        return Region(
            self.storage, self.dtype, self.shape, self._strides, self.offset, writable=self.writable
        )

    def unpinned(self) -> "Region":
        """The same elements, as a Region that is not a holder. See Note [Holding]."""
        region = self.pinned()
        region.pin = None
        return region

    def read_only(self) -> "Region":
        return Region(self.storage, self.dtype, self.shape, self._strides, self.offset, writable=False)

    def overlaps(self, other: "Region") -> bool:
        """Whether the two byte ranges meet. Interleaved elements count as meeting."""
        low, high = byte_span(self.shape, self.strides, self.dtype.itemsize)
        other_low, other_high = byte_span(other.shape, other.strides, other.dtype.itemsize)
        start = max(self.address + low, other.address + other_low)
        return start < min(self.address + high, other.address + other_high)

    def view(self) -> Array:
        """Host memory as an array that holds the Storage. Blocks for queued work on it.

        No copy, unless it is state. See Note [Exports].
        """
        self.storage.wait()
        if self.storage.is_state and not self.writable:
            copy = self.host().copy()
            copy.setflags(write=False)
            return copy
        return self.window(self.dtype.dtype, writable=self.writable)

    def window(self, dtype: np.dtype[np.generic], *, writable: bool, holder: object = None) -> Array:
        """This layout over its own bytes alone, which it holds with `holder`. No copy, no wait."""
        memory, offset = self.own_bytes(writable=writable, holder=holder)
        return np.ndarray(self.shape, dtype, memory, offset, self._strides if self.nbytes else None)

    def own_bytes(self, *, writable: bool, holder: object = None) -> tuple[Array, int]:
        """The bytes that the elements span, and where the first element lies in them. No copy, no wait."""
        low, high = 0, self.nbytes
        if self._strides is not None and high:
            low, high = byte_span(self.shape, self._strides, self.dtype.itemsize)
        return self.storage.as_bytes(self.offset + low, high - low, writable=writable, holder=holder), -low

    def host(self) -> Array:
        """Like `view`, but kept for the next call and not counted as a holder. It must never escape."""
        array = self.array
        if array is None:
            storage = self.storage
            if storage.fences:
                storage.wait()
            layout = (self.offset, self._strides) if self.nbytes else (0, None)
            array = np.ndarray(self.shape, self.dtype.dtype, storage.private_bytes(), *layout)
            if not self.writable:
                array.setflags(write=False)
            if self.place.kind == "cpu":
                self.array = array
        return array
