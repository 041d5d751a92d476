"""Bytes that stay in the pieces that the socket gave, so that their one copy is into the model's input."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

import numpy as np

from tensorbind.dtypes import Array

# A shorter piece would take more memory to track than it holds, so it is appended to its neighbours.
_WORTH_KEEPING = 512


class Pieces:
    """A run of bytes, as views that keep their memory alive."""

    __slots__ = ("_ends", "_parts", "_size", "_start")

    def __init__(self) -> None:
        # Slices share both lists, so that cutting many tensors from many pieces stays cheap.
        self._parts: list[bytes | memoryview | bytearray] = []
        self._ends: list[int] = []
        self._start = self._size = 0

    def append(self, piece: bytes | memoryview) -> None:
        """Add to the end, before any slice is taken. Only a very short piece is copied."""
        self._size += len(piece)
        is_short = len(piece) < _WORTH_KEEPING
        if is_short and self._parts and isinstance(last := self._parts[-1], bytearray):
            last += piece
            self._ends[-1] = self._size
        else:
            self._parts.append(bytearray(piece) if is_short else piece)
            self._ends.append(self._size)

    def __len__(self) -> int:
        return self._size

    def __bytes__(self) -> bytes:
        return b"".join(self._views())

    def __getitem__(self, span: slice) -> "Pieces":
        """A part, with no copy."""
        start, stop, _ = span.indices(self._size)
        cut = Pieces()
        cut._parts, cut._ends = self._parts, self._ends
        cut._start, cut._size = self._start + start, max(stop - start, 0)
        return cut

    def _views(self) -> Iterator[memoryview]:
        position, stop = self._start, self._start + self._size
        index = bisect_right(self._ends, position)
        while position < stop:
            part, end = self._parts[index], self._ends[index]
            begin = end - len(part)
            yield memoryview(part)[position - begin : stop - begin]
            position, index = end, index + 1

    def copy_to(self, target: Array) -> None:
        """Overwrite all of `target`, a contiguous array of as many bytes."""
        if target.nbytes != self._size or not target.flags.c_contiguous:
            raise ValueError(f"{self._size:,} bytes do not fill an array of shape {target.shape}.")
        flat, end = target.reshape(-1).view(np.uint8).data, 0
        for part in self._views():
            start, end = end, end + len(part)
            flat[start:end] = part


Body: TypeAlias = bytes | memoryview | Pieces


@dataclass(slots=True)
class Scattered:
    """An array of numbers whose bytes are still in pieces."""

    pieces: Pieces
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return len(self.pieces)

    def reshape(self, shape: tuple[int, ...]) -> Self:
        return replace(self, shape=shape)

    def copy_to(self, target: Array) -> None:
        self.pieces.copy_to(target)

    def __array__(self, dtype: object = None, copy: bool | None = None) -> Array:
        """A copy in one piece, which the caller owns."""
        whole = np.empty(self.shape, self.dtype)
        self.pieces.copy_to(whole)
        return whole
