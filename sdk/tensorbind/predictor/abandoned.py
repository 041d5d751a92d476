"""A buffer that an input has left while somebody could still write to it.

A view that we handed out is made read-only. A slice of it, or another library's tensor, is out of our reach.
So the buffer's bytes are noted, and each run compares them until its last holder has gone.
"""

from collections.abc import Iterable

import numpy as np

from tensorbind.dtypes import Array, DataType
from tensorbind.errors import SharingError
from tensorbind.memory.cuda.stream import Stream
from tensorbind.tensor.copying import read_array
from tensorbind.tensor.region import Region


class AbandonedInput:
    """It holds the buffer, and a copy of its bytes. Reading those blocks for queued work."""

    def __init__(self, region: Region, subject: str, stream: Stream | None) -> None:
        self.region = Region(region.storage, DataType.UINT8, (region.nbytes,), None, region.offset)
        self._subject, self._stream = subject, stream
        self._noted = read_array(self.region, stream)

    def is_held(self) -> bool:
        """Whether anybody else has the buffer."""
        return self.region.storage.holders() > 1

    def is_unchanged(self) -> bool:
        return np.array_equal(self._bytes(), self._noted)

    def check(self, in_use: Iterable[tuple[int, int, int]]) -> None:
        """Raise for a new write outside `in_use`, the ranges that have been shared with handles again."""
        if self.is_unchanged():
            return
        now, address = self._bytes().copy(), self.region.address
        lost = now != self._noted
        for start, end, _ in in_use:
            lost[max(start - address, 0) : end - address] = False
        self._noted = now
        if lost.any():
            raise SharingError(
                f"{self._subject} was written through a view from before its size, place or sharing changed, "
                "and the model no longer reads that memory. Take a new mutable_data(), and write again."
            )

    def _bytes(self) -> Array:
        return read_array(self.region, self._stream) if self.region.place.is_cuda else self.region.host()
