"""Other libraries' memory as a Region. Nothing here copies: it aliases or raises."""

from typing import Any

import numpy as np

from tensorbind.dtypes import Array
from tensorbind.errors import SharingError
from tensorbind.memory.cuda.stream import Stream
from tensorbind.tensor import cuda_interface, dlpack
from tensorbind.tensor.copying import region_of_array
from tensorbind.tensor.region import Region

_COPY_INSTEAD = "Use copy_from_cpu() to copy it instead."


def is_on_device(data: Any) -> bool:
    """Whether `data` is another library's tensor in GPU memory."""
    if hasattr(data, "__dlpack_device__"):
        return dlpack.is_on_device(data)
    return hasattr(data, "__cuda_array_interface__")


def borrow(source: Any, stream: Stream | None, subject: str) -> Region:
    """The memory of an array, a DLPack producer or capsule, a CUDA array or a buffer, which is kept alive."""
    if isinstance(source, np.ndarray):
        return _borrow_array(source, subject)
    if hasattr(source, "__dlpack__") or dlpack.is_capsule(source):
        return dlpack.borrow(source, subject)
    if hasattr(source, "__cuda_array_interface__"):
        return cuda_interface.borrow(source, stream, subject)
    try:
        array = np.asarray(
            source if hasattr(source, "__array_interface__") else memoryview(source), copy=False
        )
    except (TypeError, ValueError):
        raise SharingError(
            f"{subject}: a {type(source).__name__} has no memory to share. "
            f"Pass a NumPy array, a buffer or a DLPack tensor. {_COPY_INSTEAD}"
        ) from None
    return _borrow_array(array, subject)


def _borrow_array(array: Array, subject: str) -> Region:
    if array.dtype.kind in "OUSTMm" or array.dtype.names is not None or hasattr(array, "mask"):
        raise SharingError(f"{subject}: only plain arrays of numbers can be shared. {_COPY_INSTEAD}")
    if not array.dtype.isnative:
        raise SharingError(f"{subject}: the array has the other byte order ({array.dtype}). {_COPY_INSTEAD}")
    return region_of_array(array)
