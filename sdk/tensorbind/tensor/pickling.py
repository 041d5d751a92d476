"""A tensor's bytes in a pickle. With protocol 5 they can travel out of band, with no copy."""

import pickle
from typing import Any

from tensorbind.dtypes import DataType
from tensorbind.errors import ArgumentError
from tensorbind.memory.cuda.stream import Stream
from tensorbind.place import CPU, Place
from tensorbind.tensor.copying import copy_of, region_of_array
from tensorbind.tensor.raw import bytes_of, extent
from tensorbind.tensor.region import Region
from tensorbind.tensor.shapes import Shape

VERSION = 1


def payload(region: Region, stream: Stream | None, protocol: int) -> Any:
    """The packed bytes. Only contiguous host memory under protocol 5 goes without a copy. Blocks."""
    if region.place.is_cuda or not region.is_contiguous:
        region = copy_of(region, CPU, stream)
    flat = Region(
        region.storage, DataType.UINT8, (region.nbytes,), None, region.offset, writable=region.writable
    )
    return pickle.PickleBuffer(flat.view().data) if protocol >= 5 else flat.host().tobytes()


def restore(data: Any, dtype: DataType, shape: Shape, place: Place) -> tuple[Region, bool]:
    """The region that `data` holds, and whether it is an out-of-band buffer that somebody else may hold."""
    flat = region_of_array(bytes_of(data, "The pickled tensor"))
    if flat.nbytes != extent(dtype, shape, None, 0, "The pickled tensor"):
        raise ArgumentError(
            f"The pickled tensor is {dtype} {list(shape)}, but its buffer has {flat.nbytes:,} bytes. "
            "Pass pickle.loads() the buffers that pickle.dumps() gave, in order."
        )
    region = Region(flat.storage, dtype, shape)
    if place.is_cuda or isinstance(data, bytes) or region.address % dtype.dtype.alignment:
        return copy_of(region, place, None), False
    return region, not isinstance(data, bytearray)
