"""What another library gets of memory that must not change.

Note [Exports]. PyTorch and CuPy ignore every read-only flag, so whatever they are given may be written.
DLPack and the CUDA array interface therefore ask `may_alias`, and give a copy where it says no. PyTorch can
also take an array without our knowing, so an array of state is always a copy.
"""

from typing import Any

import numpy as np

from tensorbind.dtypes import Array
from tensorbind.tensor.region import Region


def may_alias(region: Region) -> bool:
    """Whether a write to this memory would change only the tensor that is being exported."""
    storage = region.storage
    if region.writable:
        return True
    if storage.readonly or storage.is_state:
        return False
    return storage.pin is None or storage.holders() == 1


class ReadOnlyArray(np.ndarray[Any, Any]):
    """A view of memory that its lender forbids to write. It crosses DLPack as a copy."""

    def __dlpack__(self, /, **options: Any) -> Any:
        if self.flags.writeable:
            return super().__dlpack__(**options)
        if options.get("copy") is False:
            raise BufferError("The array is read-only, which DLPack's consumers ignore. Allow a copy.")
        return np.array(self).__dlpack__(**options)

    def __array_wrap__(self, array: Array, context: Any = None, scalar: bool = False, /) -> Any:
        """What is computed from it is an ordinary array."""
        return array[()] if scalar else array
