"""Ranges of addresses, indexed so that an overlap is found without a look at every range."""

from bisect import bisect_left, insort
from collections.abc import Iterator


class Spans:
    """One range for each key. A `put` that was interrupted is completed by repeating it."""

    __slots__ = ("_by_size", "_ranges")

    def __init__(self) -> None:
        self._ranges: dict[int, tuple[int, int, int]] = {}
        # Sorted, and apart by the bit length of their sizes, which bounds how early an overlap can start.
        self._by_size: dict[int, list[tuple[int, int, int]]] = {}

    def put(self, key: int, start: int, end: int) -> None:
        if (old := self._ranges.get(key)) is not None:
            ranges = self._of_size(old[1] - old[0])
            del ranges[bisect_left(ranges, old) : bisect_left(ranges, (*old[:2], key + 1))]
        self._ranges[key] = start, end, key
        if start < end:
            insort(self._of_size(end - start), (start, end, key))

    def overlapping(self, start: int, end: int) -> Iterator[tuple[int, int, int]]:
        """The start, end and key of each range that shares a byte with this one."""
        for bits, ranges in self._by_size.items():
            for index in range(bisect_left(ranges, (start - (1 << bits),)), bisect_left(ranges, (end,))):
                if start < min(end, ranges[index][1]):
                    yield ranges[index]

    def _of_size(self, size: int) -> list[tuple[int, int, int]]:
        return self._by_size.setdefault(size.bit_length(), [])
