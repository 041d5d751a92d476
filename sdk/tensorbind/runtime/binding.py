"""IOBinding by raw address, and the outputs that onnxruntime allocates itself.

A binding holds no memory. It may be run only while the caller holds Regions at the very addresses and
shapes that it was made from, which is why bindings are looked up by those and by nothing else.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from tensorbind.memory.cuda.stream import Stream
from tensorbind.memory.storage import Storage
from tensorbind.place import Place
from tensorbind.runtime.engine import LoadedModel, ort_device
from tensorbind.runtime.packing import packed_bytes
from tensorbind.tensor.buffer_pool import BufferPool
from tensorbind.tensor.copying import copy_region, region_of_array
from tensorbind.tensor.region import Region

# A smaller result is copied out, because holding it would keep onnxruntime's whole arena alive.
SMALLEST_ADOPTED = 256 << 10
# onnxruntime refuses address 0, which other libraries give to empty tensors.
_NEVER_READ = 64


def bind(
    model: LoadedModel,
    inputs: Mapping[str, Region],
    outputs: Mapping[str, Region],
    loose: Mapping[str, Place],
) -> Any:
    """A binding of contiguous regions. The `loose` outputs come first, and onnxruntime allocates them."""
    binding = model.new_binding()
    for name, place in loose.items():
        binding.bind_output(name, ort_device(place))
    for attach, regions in (binding.bind_input, inputs), (binding.bind_output, outputs):
        for name, region in regions.items():
            address = region.address or _NEVER_READ
            attach(name, ort_device(region.place), region.dtype._value_, region.shape, address)
    return binding


def collect(value: Any, buffers: BufferPool, others: Iterable[Region], stream: Stream | None) -> Region:
    """An OrtValue as memory of ours: adopted if it is large, on the host and no alias, or else copied.

    A copy on a GPU is queued on `stream` behind the run. onnxruntime reuses the memory in the same order.
    """
    shape = tuple(value.shape())
    address = value.data_ptr() if 0 not in shape else 0
    nbytes = math.prod(shape) * buffers.dtype.itemsize
    theirs = Region(Storage(address, nbytes, buffers.place, value), buffers.dtype, shape)
    adoptable = nbytes >= SMALLEST_ADOPTED and not buffers.place.is_cuda and not buffers.dtype.is_extended
    if adoptable and not any(theirs.overlaps(other) for other in others):
        return buffers.keep(region_of_array(value.numpy()))
    ours = buffers.take(shape)
    if buffers.dtype.bits < 8:
        copy_region(packed_bytes(ours), packed_bytes(theirs), stream)
    else:
        copy_region(ours, theirs, stream)
    return ours
