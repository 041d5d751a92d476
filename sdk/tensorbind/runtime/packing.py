"""Types narrower than a byte: onnxruntime packs them, low bits first, and ml_dtypes gives each a byte."""

import numpy as np

from tensorbind.dtypes import Array, DataType
from tensorbind.memory.cuda.stream import Stream
from tensorbind.tensor.copying import read_array, write_array
from tensorbind.tensor.region import Region


def packed_bytes(region: Region) -> Region:
    """The bytes that onnxruntime uses of a contiguous region. No copy."""
    count = region.nbytes // region.dtype.itemsize
    return Region(region.storage, DataType.UINT8, (-(-count * region.dtype.bits // 8),), None, region.offset)


def pack(target: Region, source: Region, stream: Stream | None) -> None:
    """Write `source`, packed, to the start of `target`. It passes through the host, and blocks."""
    shifts, mask = _layout(source.dtype)
    values = read_array(source, stream).reshape(-1).view(np.uint8) & mask
    groups = np.pad(values, (0, -values.size % shifts.size)).reshape(-1, shifts.size)
    write_array(packed_bytes(target), np.bitwise_or.reduce(groups << shifts, axis=1), stream)


def unpack(region: Region, stream: Stream | None) -> None:
    """Spread the packed bytes at the start of `region` over all of it. It blocks."""
    shifts, mask = _layout(region.dtype)
    values = ((read_array(packed_bytes(region), stream)[:, None] >> shifts) & mask).reshape(-1)
    write_array(region, values[: region.nbytes].view(region.dtype.dtype).reshape(region.shape), stream)


def _layout(dtype: DataType) -> tuple[Array, int]:
    return np.arange(0, 8, dtype.bits, dtype=np.uint8), (1 << dtype.bits) - 1
