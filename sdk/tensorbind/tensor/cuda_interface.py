"""The CUDA array interface, both ways."""

from typing import Any

import numpy as np

from tensorbind.dtypes import DataType
from tensorbind.errors import SharingError
from tensorbind.memory.cuda.context import driver
from tensorbind.memory.cuda.stream import LEGACY_STREAM, Stream, utility_stream
from tensorbind.memory.transfer import stream_for
from tensorbind.place import Place
from tensorbind.tensor.region import Region


def describe(region: Region, own_stream: Stream | None) -> dict[str, Any]:
    """The interface of device memory. Blocks until the data is there, since PyTorch ignores `stream`."""
    stream = stream_for(region.storage, own_stream)
    stream.mark(stream.claim(region.storage), region.storage).wait()
    return {
        "version": 3,
        "shape": region.shape,
        "typestr": region.dtype.dtype.str,
        "strides": None if region.is_contiguous else region.strides,
        # PyTorch refuses memory that is called read-only. See Note [Exports].
        "data": (region.address if region.nbytes else 0, False),
        "stream": None,
    }


def borrow(source: Any, stream: Stream | None, subject: str) -> Region:
    """The memory that `source` describes. No copy. Our later work waits for the stream that it names."""
    interface = source.__cuda_array_interface__
    dtype = np.dtype(interface["typestr"])
    if interface.get("mask") is not None or not dtype.isnative:
        raise SharingError(f"{subject}: masked or byte-swapped device memory cannot be shared. Convert it.")
    address, readonly = interface["data"]
    device = driver().device_of(address) if address else stream.device if stream else 0
    if device is None:
        raise SharingError(
            f"{subject}: its CUDA array interface points at host memory. Share it as an array."
        )
    strides = interface.get("strides")
    region = Region.borrow(
        address,
        Place("cuda", device),
        source,
        DataType.of(dtype),
        tuple(interface["shape"]),
        None if strides is None else tuple(strides),
        readonly=readonly,
    )

    def order_after_producer(ours: Stream) -> None:
        theirs = source.__cuda_array_interface__.get("stream") or LEGACY_STREAM
        ours.follow(Stream.wrap(device, theirs))

    region.storage.external_users[0] = order_after_producer
    # CuPy names this thread's current stream, which a later look at the interface may no longer show.
    first = utility_stream(device)
    first.mark(first.claim(region.storage), region.storage)
    return region
