"""After a failed run, find the sequence at fault. The model's own message knows only the padded batch."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tensorbind.dtypes import Array
from tensorbind.errors import RunCancelledError, RunError, ShapeError, TensorbindError, about_sequence
from tensorbind.ragged.step.layout import PaddedLayout
from tensorbind.ragged.step.padding import Batch
from tensorbind.ragged.step.planning import Group, Planner

Attempt = Callable[[Batch, Group], object]


class FailureBisector:
    def __init__(self, layout: PaddedLayout, planner: Planner) -> None:
        self._layout = layout
        self._planner = planner
        # The limits that earlier searches found. They spare the search, and never refuse a run.
        self._limits: dict[int, int] = {}

    def explain(
        self, error: RunError, batch: Batch, group: Group, attempt: Attempt
    ) -> TensorbindError | None:
        """The error to raise, or None if rounding the widths was at fault and will now stop short."""

        def failure(batch: Batch, indices: Array, widths: tuple[int, ...]) -> RunError | None:
            try:
                attempt(batch, self._planner.group(indices, widths))
            except RunCancelledError:
                raise
            except RunError as failed:
                return failed
            return None

        def alone(batch: Batch, index: int) -> RunError | None:
            return failure(batch, np.array([index]), self._layout.least_widths(batch.lengths[index]))

        # The longest sets the width, so if the width is at fault then it alone is.
        longest = int(group.indices[batch.lengths[group.indices].sum(axis=1).argmax()])
        least = self._layout.least_widths(batch.lengths[longest])
        index, cause = longest, error if group.rows == 1 and least == group.widths else alone(batch, longest)
        if cause is None:
            if least != group.widths and failure(batch, np.array([longest]), group.widths):
                return None if self._stop_rounding(batch, group) else error
            suspects = np.sort(group.indices)
            while len(suspects) > 1:
                lower, upper = np.array_split(suspects, 2)
                suspects = lower if failure(batch, lower, group.widths) else upper
            index = int(suspects[0])
            if (cause := alone(batch, index)) is None:
                return RunError(
                    f"The model fails on a padded batch of {group.rows} by {group.widths[0]}, but not on the "
                    "suspect sequence alone. Check pad_value, or lower max_tokens in Ragged if memory ran "
                    f"out. {error}"
                )

        for number, seq_axis in enumerate(self._layout.length_axes):
            limit = None if seq_axis.fixed else self._limit(batch, index, number, alone)
            if limit is not None:
                first = int(np.flatnonzero(batch.lengths[:, number] > limit)[0])
                length = int(batch.lengths[first, number])
                return about_sequence(
                    ShapeError,
                    first,
                    f" of input {seq_axis.inputs[0]!r} is too long: it has {length} elements, "
                    f"and the model fails on more than {limit}. Truncate or split long sequences, and set "
                    f"max_length={limit} in Ragged to refuse them at once. {cause}",
                )
        sizes = " and ".join(map(str, batch.lengths[index]))
        return about_sequence(
            RunError, index, f", of {sizes} elements, makes the model fail even alone. {cause}"
        )

    def _stop_rounding(self, batch: Batch, group: Group) -> bool:
        ceilings, lowered = self._planner.ceilings, False
        for number, longest in enumerate(batch.lengths[group.indices].max(axis=0).tolist()):
            if (
                0 < longest < group.widths[number] <= ceilings[number]
                and not self._layout.length_axes[number].fixed
            ):
                ceilings[number], lowered = longest, True
        return lowered

    def _limit(
        self, batch: Batch, index: int, seq_axis: int, alone: Callable[[Batch, int], RunError | None]
    ) -> int | None:
        """The most elements that the model takes, if this sequence has more."""
        length = int(batch.lengths[index, seq_axis])
        if seq_axis in self._limits:
            return self._limits[seq_axis] if length > self._limits[seq_axis] else None
        if length < 2:
            return None
        # Repeats of the first element keep a bad value further on from passing for a limit.
        arrays, start = dict(batch.arrays), batch.starts[index, seq_axis]
        for name in self._layout.length_axes[seq_axis].inputs:
            arrays[name] = np.broadcast_to(arrays[name][start], (start + 2 * length, *arrays[name].shape[1:]))
        trial = replace(batch, arrays=arrays, lengths=batch.lengths.copy())

        def works(size: int) -> bool:
            trial.lengths[index, seq_axis] = size
            return alone(trial, index) is None

        # Upwards, since a run far beyond the limit may be costly. Some models also have a least length.
        good = bad = 0
        for size in (*(2**power for power in range((length - 1).bit_length())), length):
            if works(size):
                good = size
            elif good:
                bad = size
                break
        # A model that merely needs an even length, say, takes the next power of two.
        if not bad or (bad != 2 * good and works(2 * good)):
            return None
        size = good + 1  # Most limits are powers of two.
        while bad - good > 1:
            good, bad = (size, bad) if works(size) else (good, size)
            size = (good + bad) // 2
        self._limits[seq_axis] = good
        return good
