"""Copies between regions and arrays, in any place."""

import numpy as np

from tensorbind.dtypes import Array, DataType
from tensorbind.memory import strided, transfer
from tensorbind.memory.cuda.stream import Stream
from tensorbind.memory.storage import address_of
from tensorbind.place import CPU, Place
from tensorbind.tensor.region import Region

_WORTH_REGROUPING = 16 << 10
_SHORT_ROW = 256


def region_of_array(array: Array) -> Region:
    """A native-order array's own memory. No copy; the array is kept alive."""
    flags, dtype, address = array.flags, DataType.of(array.dtype), address_of(array)
    strides = None if flags.c_contiguous else array.strides
    return Region.borrow(address, CPU, array, dtype, array.shape, strides, readonly=not flags.writeable)


def copy_region(target: Region, source: Region, stream: Stream | None) -> None:
    """Copy between regions of one shape and type, which may overlap.

    Blocks as `transfer.copy_bytes` does, and also where an array or another library can reach either side.
    """
    if not target.place.is_cuda and not source.place.is_cuda:
        _copy_on_host(target, source)
        return
    queue_copy(target, source, stream)
    target.storage.sync_if_external()
    source.storage.sync_if_external()


def queue_copy(target: Region, source: Region, stream: Stream | None) -> None:
    """Like `copy_region`, for a caller that orders or awaits the work before anybody else can look."""
    if not target.place.is_cuda and not source.place.is_cuda:
        _copy_on_host(target, source)
    elif target.place == source.place:
        if target.overlaps(source):
            source = _packed(source, source.place, stream)
        strided.move(_elements(target), _elements(source), target.shape, target.dtype.itemsize, stream)
    elif not source.is_contiguous:  # Only packed bytes cross the bus.
        queue_copy(target, _packed(source, source.place, stream), stream)
    elif not target.is_contiguous:
        queue_copy(target, _packed(source, target.place, stream), stream)
    else:
        transfer.copy_bytes(
            target.storage, target.offset, source.storage, source.offset, source.nbytes, stream
        )


def zero_region(target: Region, stream: Stream | None) -> None:
    """Zero the elements, and not the gaps between them. Blocks as `copy_region` does."""
    if target.place.is_cuda:
        strided.move(_elements(target), None, target.shape, target.dtype.itemsize, stream)
        target.storage.sync_if_external()
    elif target.is_contiguous:
        transfer.fill_zero(target.storage, target.offset, target.nbytes, stream)
    else:
        target.host()[...] = np.zeros((), target.dtype.dtype)


def _copy_on_host(target: Region, source: Region) -> None:
    to, values = target.host(), source.host()
    # NumPy pays for each pass of its inner loop, so a short packed row is better copied as one element.
    if (target.is_strided or source.is_strided) and target.nbytes > _WORTH_REGROUPING:
        row = to.shape[-1] * to.itemsize
        if row <= _SHORT_ROW and to.strides[-1] == values.strides[-1] == to.itemsize:
            to, values = to.view(f"V{row}"), values.view(f"V{row}")
    _assign(to, values)


def _assign(to: Array, values: Array) -> None:
    # NumPy sets overlapping values aside, except along one axis, where it only picks a direction. That is
    # not enough when the two sides take steps of different sizes.
    if to.ndim == 1 and to.strides != values.strides and np.may_share_memory(to, values):
        values = values.copy()
    to[...] = values


def _elements(region: Region) -> strided.Elements:
    return strided.Elements(region.storage, region.address, region.strides)


def _packed(source: Region, place: Place, stream: Stream | None) -> Region:
    packed = Region.allocate(source.dtype, source.shape, place)
    queue_copy(packed, source, stream)
    return packed


def copy_of(source: Region, place: Place, stream: Stream | None) -> Region:
    """A packed copy in new memory at `place`."""
    target = Region.allocate(source.dtype, source.shape, place)
    copy_region(target, source, stream)
    return target


def canonical_bools(array: Array, out: Array | None = None) -> Array:
    """A copy whose bytes are 0 or 1. Viewed bytes can exceed 1, and onnxruntime takes them as they are."""
    return np.asarray(np.not_equal(array.view(np.uint8), 0, out=out))


def write_array(target: Region, array: Array, stream: Stream | None) -> None:
    """Copy in an array of the region's shape and type. On return the array may be changed."""
    if target.place.is_cuda:
        copy_region(target, region_of_array(array), stream)
    else:
        _assign(target.host(), array)


def read_array(source: Region, stream: Stream | None, out: Array | None = None) -> Array:
    """Copy out into `out`, or into a new array that the caller owns. Blocks until the values are there."""
    if source.place.is_cuda:
        out = np.empty(source.shape, source.dtype.dtype) if out is None else out
        copy_region(region_of_array(out), source, stream)
    elif out is None:
        return source.host().copy()
    else:
        _assign(out, source.host())
    return out
