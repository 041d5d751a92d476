"""IOBinding by raw address, and the outputs that onnxruntime allocates itself."""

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
    ort_allocated: Mapping[str, Place],
) -> Any:
    """A binding of contiguous regions. It holds none of them. The `ort_allocated` outputs come first."""
    binding = model.new_binding()
    for name, place in ort_allocated.items():
        binding.bind_output(name, ort_device(place))
    for name, region in inputs.items():
        device = ort_device(region.place) if region.place.is_cuda else model.host
        binding.bind_input(name, device, region.dtype._value_, region.shape, region.address or _NEVER_READ)
    for name, region in outputs.items():
        device = ort_device(region.place) if region.place.is_cuda else model.host
        binding.bind_output(name, device, region.dtype._value_, region.shape, region.address or _NEVER_READ)
    return binding


def collect(value: Any, pool: BufferPool, others: Iterable[Region], stream: Stream | None) -> Region:
    """An OrtValue as memory of ours: adopted if it is large, on the host and no alias, or else copied.

    A copy on a GPU is queued on `stream` behind the run. onnxruntime reuses the memory in the same order.
    """
    shape = tuple(value.shape())
    address = value.data_ptr() if 0 not in shape else 0
    nbytes = math.prod(shape) * pool.dtype.itemsize
    theirs = Region(Storage(address, nbytes, pool.place, value), pool.dtype, shape)
    adoptable = nbytes >= SMALLEST_ADOPTED and not pool.place.is_cuda and not pool.dtype.is_extended
    if adoptable and not any(theirs.overlaps(other) for other in others):
        return pool.keep(region_of_array(value.numpy()).storage, shape)
    ours = pool.reserve(shape)
    if pool.dtype.bits < 8:
        copy_region(packed_bytes(ours), packed_bytes(theirs), stream)
    else:
        copy_region(ours, theirs, stream)
    return ours
