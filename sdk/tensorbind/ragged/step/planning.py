"""Divide sequences into runs, at the least cost.

A run costs `run_cost` plus its padded elements. The plan depends on the lengths and the settings alone,
never on timings, so the same call always gives the same bits.
"""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tensorbind.config.ragged import MAX_COUNT, Ragged
from tensorbind.dtypes import Array
from tensorbind.place import Place
from tensorbind.ragged.step.layout import PaddedLayout

# MiniLM's fixed cost equals about 12 tokens for each thread, and its cost per token is flat from 256 up.
_CPU_RUN_COST_PER_THREAD = 12
_CPU_TOKENS_PER_THREAD = 512
_GPU_RUN_COST = 1024
_GPU_TOKENS = 16384
_POWERS_OF_TWO = tuple(2**power for power in range(4, 31))
# On a GPU each width has this many batch sizes, each a quarter of the one before.
_BATCH_SIZES = 4
# A run mixes at most this many distinct lengths, which keeps planning linear.
_WINDOW = 128


@dataclass(frozen=True)
class Group:
    """The sequences of one run, and its shape."""

    indices: Array
    rows: int
    """The batch size. Rows beyond the sequences repeat them, and their results are ignored."""
    widths: tuple[int, ...]
    """The padded length of each length axis."""


def run_cost(ragged: Ragged, place: Place, threads: int) -> int:
    """What a run costs beside its elements, in elements."""
    if ragged.run_cost is not None:
        return ragged.run_cost
    return _GPU_RUN_COST if place.is_cuda else _CPU_RUN_COST_PER_THREAD * threads


class Planner:
    def __init__(self, ragged: Ragged, layout: PaddedLayout, place: Place, threads: int) -> None:
        self._tracks = layout.length_axes
        self._fixed_batch = layout.fixed_batch
        self._max_batch = (
            min(ragged.max_batch or MAX_COUNT, layout.fixed_batch or MAX_COUNT) if layout.joins else 1
        )
        # Rounded shapes repeat only if every axis is rounded.
        self._rounds = (
            place.is_cuda and layout.joins and all(axis.widens or axis.fixed for axis in layout.length_axes)
        )
        self._buckets = np.array(sorted(ragged.buckets) or (_POWERS_OF_TWO if self._rounds else ()), np.int64)
        self._run_cost = run_cost(ragged, place, threads)
        self._max_tokens = ragged.max_tokens or (
            _GPU_TOKENS if place.is_cuda else _CPU_TOKENS_PER_THREAD * threads
        )
        self.ceilings = [seq_axis.limit or MAX_COUNT for seq_axis in layout.length_axes]
        """For each length axis, the width that rounding must not pass."""

    def plan(self, lengths: Array, indices: Array) -> Iterator[Group]:
        """Runs for the sequences `indices`, longest first. `lengths` has a column for each length axis."""
        lengths = lengths[indices]
        widths = self._widths(lengths)
        if len(indices) <= 1:
            yield from (self.group(indices, tuple(row)) for row in widths.tolist())
            return
        # Sequences run together only if they agree on every length that is not padded, and on being empty:
        # a model sees nothing but padding in an empty one, so its width must not depend on the others.
        kinds = np.where(
            [seq_axis.widens or bool(seq_axis.fixed) for seq_axis in self._tracks], lengths > 0, lengths
        )
        order = np.lexsort((*-widths.T, -widths.sum(axis=1), *-kinds.T))
        indices, widths, kinds = indices[order], widths[order], kinds[order]
        for start, stop in pairwise(_edges(kinds)):
            for first, last in pairwise(self._cuts(widths[start:stop])):
                members = slice(start + first, start + last)
                yield from self._runs(indices[members], tuple(widths[members].max(axis=0).tolist()))

    def group(self, indices: Array, widths: tuple[int, ...]) -> Group:
        """One run for these sequences, in the smallest batch size that is allowed."""
        sizes = self._batch_sizes(widths)
        return Group(
            indices, sizes[bisect.bisect_left(sizes, len(indices))] if sizes else len(indices), widths
        )

    def _widths(self, lengths: Array) -> Array:
        widths = lengths.copy()
        for seq_axis, column, ceiling in zip(self._tracks, widths.T, self.ceilings, strict=True):
            if seq_axis.fixed is not None:
                column[:] = seq_axis.fixed
            elif seq_axis.pads:
                np.maximum(column, 1, out=column)
                if self._buckets.size and seq_axis.widens:
                    rounded = self._buckets.take(self._buckets.searchsorted(column), mode="clip")
                    np.maximum(column, np.minimum(rounded, ceiling), out=column)
        return widths

    def _cuts(self, widths: Array) -> list[int]:
        """The cheapest places to cut sequences that are sorted from long to short, by dynamic programming."""
        edges = _edges(widths)
        if len(edges) == 2:
            return edges
        distinct, before = widths[edges[:-1]], np.array(edges)
        best, came_from = np.zeros(len(edges)), [0] * len(edges)
        for end in range(1, len(edges)):
            low = max(0, end - _WINDOW)
            width = np.maximum.accumulate(distinct[low:end][::-1])[::-1].sum(axis=1)
            count = before[end] - before[low:end]
            capacity = np.minimum(np.maximum(self._max_tokens // np.maximum(width, 1), 1), self._max_batch)
            runs = -(-count // capacity)
            rows = runs * self._fixed_batch if self._fixed_batch else count
            costs = best[low:end] + runs * self._run_cost + rows * width
            choice = int(costs.argmin())
            best[end], came_from[end] = costs[choice], low + choice
        cuts = [len(edges) - 1]
        while cuts[-1]:
            cuts.append(came_from[cuts[-1]])
        return [edges[cut] for cut in reversed(cuts)]

    def _runs(self, indices: Array, widths: tuple[int, ...]) -> Iterator[Group]:
        capacity, sizes = self._capacity(widths), self._batch_sizes(widths)
        start = 0
        while left := len(indices) - start:
            if not sizes:
                count = -(-left // -(-left // capacity))  # Even runs, with no small one at the end.
            else:
                count = min(left, capacity, self._best_size(left, sizes, sum(widths))[1])
            yield self.group(indices[start : start + count], widths)
            start += count

    def _best_size(self, count: int, sizes: list[int], width: int) -> tuple[int, int]:
        """The least cost of `count` sequences in batches of these ascending sizes, and the first batch's."""
        *smaller, size = sizes
        full, left = divmod(count, size)
        each = self._run_cost + size * width
        if not left:
            return full * each, size
        cost, first = min([(each, size), *([self._best_size(left, smaller, width)] if smaller else [])])
        return full * each + cost, size if full else first

    def _capacity(self, widths: tuple[int, ...]) -> int:
        return min(max(self._max_tokens // max(sum(widths), 1), 1), self._max_batch)

    def _batch_sizes(self, widths: tuple[int, ...]) -> list[int]:
        """The batch sizes that are allowed at these widths, ascending. Empty if any is."""
        if self._fixed_batch:
            return [self._fixed_batch]
        if not self._rounds:
            return []
        return sorted({max(self._capacity(widths) >> 2 * step, 1) for step in range(_BATCH_SIZES)})


def _edges(rows: Array) -> list[int]:
    """Where each stretch of equal rows starts, and where the last ends."""
    return [0, *(np.flatnonzero((rows[1:] != rows[:-1]).any(axis=1)) + 1).tolist(), len(rows)]
