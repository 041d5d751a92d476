"""IOBinding by raw address, and the outputs that onnxruntime allocates itself."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from tensorbind.memory.cuda.stream import Stream
from tensorbind.memory.spans import Spans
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
    in_place: Mapping[str, str],
) -> Any:
    """A binding of contiguous regions. It holds none of them. The `ort_allocated` outputs come first.

    `in_place` gives the input whose memory an output shares.
    """
    if in_place:
        outputs = {**outputs, **{name: inputs[source] for name, source in in_place.items()}}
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


def collect(
    values: Any, pools: Mapping[str, BufferPool], bound: Iterable[Region], stream: Stream | None
) -> dict[str, Region]:
    """OrtValues as memory of ours, one for each pool. `bound` is the rest of the run's memory.

    Each is adopted if it is large, on the host and no alias, or else copied. A copy on a GPU is queued on
    `stream` behind the run. onnxruntime reuses the memory in the same order.
    """
    results, taken = {}, None
    for index, (name, pool) in enumerate(pools.items()):
        value = values[index]
        shape = tuple(value.shape())
        start = value.data_ptr() if 0 not in shape else 0
        nbytes = math.prod(shape) * pool.dtype.itemsize
        if nbytes >= SMALLEST_ADOPTED and not pool.place.is_cuda and not pool.dtype.is_extended:
            taken = taken or _spans_of(bound)
            if not any(taken.overlapping(start, start + nbytes)):
                taken.put(index, start, start + nbytes)
                results[name] = pool.keep(region_of_array(value.numpy()).storage, shape)
                continue
        theirs = Region(Storage(start, nbytes, pool.place, value), pool.dtype, shape)
        results[name] = _copied(theirs, pool, stream)
    return results


def _spans_of(regions: Iterable[Region]) -> Spans:
    spans = Spans()
    for index, region in enumerate(regions):
        spans.put(~index, region.address, region.address + region.nbytes)
    return spans


def _copied(theirs: Region, pool: BufferPool, stream: Stream | None) -> Region:
    ours = pool.reserve(theirs.shape)
    if pool.dtype.bits < 8:
        copy_region(packed_bytes(ours), packed_bytes(theirs), stream)
    else:
        copy_region(ours, theirs, stream)
    return ours
