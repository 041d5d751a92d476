"""Where a group's sequences lie in packed and in padded data, and the copies between the two."""

from functools import cached_property

import numpy as np

from tensorbind.dtypes import Array

# One slice copy costs about as much as indexing this many bytes, and indexing has a fixed cost besides.
_BYTES_PER_SLICE = 512
_FEW_SEQUENCES = 16


class RowPlacement:
    """Sequence i is `lengths[i]` packed rows from `starts[i]`, and lies in row i of a padded batch."""

    def __init__(self, starts: Array, lengths: Array, width: int, *, left: bool) -> None:
        self.starts = starts
        self.lengths = lengths
        self.width = width
        self.margins = width - lengths if left else np.zeros_like(lengths)

    @cached_property
    def steps(self) -> Array:
        """For each padded element, its position in its sequence. Out of range for padding."""
        return np.asarray(np.arange(self.width) - self.margins[:, None])

    @cached_property
    def real(self) -> Array:
        """For each padded element, whether it belongs to a sequence."""
        return (self.steps >= 0) & (self.steps < self.lengths[:, None])

    @cached_property
    def spans(self) -> list[tuple[int, int, int]]:
        """The start, the length and the padding in front of each sequence."""
        return list(zip(self.starts.tolist(), self.lengths.tolist(), self.margins.tolist(), strict=True))

    @cached_property
    def _packed_rows(self) -> Array:
        return np.asarray((self.starts[:, None] + self.steps)[self.real])

    def pad(self, padded: Array, packed: Array, value: Array) -> None:
        """Overwrite all of `padded` with the sequences and `value`."""
        padded[...] = value
        if self._by_slices(padded):
            for row, (start, length, margin) in enumerate(self.spans):
                padded[row, margin : margin + length] = packed[start : start + length]
        else:
            padded[self.real] = packed[self._packed_rows]

    def unpad(self, packed: Array, padded: Array) -> None:
        """Copy the sequences to their rows of `packed`."""
        if self._by_slices(padded):
            for row, (start, length, margin) in enumerate(self.spans):
                packed[start : start + length] = padded[row, margin : margin + length]
        else:
            packed[self._packed_rows] = padded[: len(self.starts)][self.real]

    def _by_slices(self, padded: Array) -> bool:
        return len(padded) <= _FEW_SEQUENCES or padded.nbytes >= len(padded) * _BYTES_PER_SLICE
