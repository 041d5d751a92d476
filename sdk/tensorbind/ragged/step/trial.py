"""Runs made-up sequences alone and padded, to see what the graph cannot show."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from tensorbind.config.ragged import Ragged
from tensorbind.dtypes import Array
from tensorbind.errors import RunError
from tensorbind.graph.comparison import scaled_error
from tensorbind.graph.inputs import guess_shapes, random_values
from tensorbind.graph.specs import TensorSpec
from tensorbind.place import CPU, Place
from tensorbind.ragged.step import checks
from tensorbind.ragged.step.layout import PaddedLayout
from tensorbind.ragged.step.padding import Batch, Padder
from tensorbind.ragged.step.planning import Group
from tensorbind.tensor.region import Region

RunArrays: TypeAlias = Callable[[dict[str, Array]], Mapping[str, Any]]
"""Runs the model apart from any predictor. Raises RunError."""

# Neighbouring lengths, since a model that subsamples may leak at every second one.
_LENGTHS = np.array([1, 2, 3, 4, 7, 12])
# Models of speech need hundreds of samples.
_LEAST_LENGTHS = 0, 32, 512
_FREE_SIZE = 4
# Other shapes sum in another order. A GPU's matrix products, and half precision, have three digits.
_TOLERANCE, _LOOSE_TOLERANCE = 2e-5, 1e-2
LARGEST_TRIED = 6e4
"""A sequence with a value beyond this, or a NaN, is padded only if the graph proves that to be harmless."""


class Trial:
    def __init__(
        self, ragged: Ragged, layout: PaddedLayout, inputs: checks.Specs, place: Place, run: RunArrays
    ) -> None:
        self._layout, self._inputs, self._place, self._run = layout, inputs, place, run
        self._padder = Padder(ragged, layout, CPU, Counter())
        self._left = ragged.padding == "left"
        self._random = np.random.default_rng(0)

    def padding_is_harmless(self, axes: frozenset[int], *, is_masked: bool) -> bool | None:
        """Whether padding along these length axes leaves every result as it is. Blocks.

        None if no made-up input runs. `is_masked` says that any leak would be a gross one.
        """
        for least in _LEAST_LENGTHS:
            for vocabulary in 100, 2:
                batch = self._batch(axes, least, vocabulary)
                # The longest is tried first, since it is the likeliest to run and to show a bad value.
                if self._alone(batch, len(batch.lengths) - 1) is not None:
                    return all(self._agrees(each, axes, is_masked) for each in self._variants(batch))
        return None

    def _batch(self, axes: frozenset[int], least: int, vocabulary: int) -> Batch:
        layout, count = self._layout, len(_LENGTHS)
        lengths = np.empty((count, len(layout.length_axes)), np.int64)
        for number, axis in enumerate(layout.length_axes):
            wanted = least + (_LENGTHS if number in axes else _LENGTHS[-1])
            lengths[:, number] = np.clip(wanted, 1, max((axis.limit or 2**31) - (number in axes), 1))
        starts = lengths.cumsum(axis=0) - lengths

        def values(spec: TensorSpec, shape: tuple[int, ...]) -> Array:
            return random_values(spec, shape, self._random, limit=vocabulary, low=-1)

        arrays = {}
        for name, tensor in layout.inputs.items():
            if tensor.role == "packed" or (tensor.role == "per_sequence" and not tensor.spec.optional):
                rows = int(lengths[:, tensor.seq_axis].sum()) if tensor.role == "packed" else count
                element = (dim if isinstance(dim, int) else _FREE_SIZE for dim in tensor.element_dims())
                arrays[name] = values(replace(tensor.spec, name="ids"), (rows, *element))
        shared = [self._inputs[name] for name in layout.shared if not self._inputs[name].optional]
        shapes = guess_shapes(shared, {}, _FREE_SIZE, rows=_FREE_SIZE)
        return Batch(arrays, {spec.name: values(spec, shapes[spec.name]) for spec in shared}, starts, lengths)

    def _variants(self, batch: Batch) -> Iterator[Batch]:
        """Whether a mask that multiplies or adds is enough depends on the signs and sizes of the values."""
        yield batch
        floats = {name: array for name, array in batch.arrays.items() if array.dtype.kind == "f"}
        for change in (
            (np.abs, lambda x: -np.abs(x), lambda x: x * 50, lambda x: x * LARGEST_TRIED) if floats else ()
        ):
            changed = {name: change(array).astype(array.dtype) for name, array in floats.items()}
            yield replace(batch, arrays=batch.arrays | changed)

    def _agrees(self, batch: Batch, axes: frozenset[int], is_masked: bool) -> bool:
        alone = {row: found for row in range(len(batch.lengths)) if (found := self._alone(batch, row))}
        widths = tuple(
            axis.fixed or int(longest) + (number in axes and longest != axis.limit)
            for number, (axis, longest) in enumerate(
                zip(self._layout.length_axes, batch.lengths.max(0), strict=True)
            )
        )
        rows, size = list(alone), self._layout.fixed_batch or len(_LENGTHS)
        for first in range(0, len(rows), size):
            together = self._results(batch, rows[first : first + size], widths)
            if together is None:
                return False
            for row, found in zip(rows[first:], together, strict=False):
                if not all(self._is_close(a, b, is_masked) for a, b in zip(alone[row], found, strict=True)):
                    return False
        return True

    def _is_close(self, expected: Array, found: Array, is_masked: bool) -> bool:
        is_coarse = is_masked or self._place.is_cuda or expected.itemsize < 4
        return scaled_error(expected, found) <= (_LOOSE_TOLERANCE if is_coarse else _TOLERANCE)

    def _alone(self, batch: Batch, row: int) -> list[Array] | None:
        pairs = zip(self._layout.length_axes, batch.lengths[row].tolist(), strict=True)
        results = self._results(batch, [row], tuple(axis.fixed or length for axis, length in pairs))
        return results[0] if results else None

    def _results(self, batch: Batch, rows: list[int], widths: tuple[int, ...]) -> list[list[Array]] | None:
        """For each of these sequences, each output without its padding. None if the run fails."""
        group = Group(np.array(rows), self._layout.fixed_batch or len(rows), widths)
        feeds = self._padder.feeds(batch, group, self._padder.placements(batch, group.indices, widths))
        try:
            results = self._run({n: v.host() if isinstance(v, Region) else v for n, v in feeds.items()})
            return [list(self._cut(results, place, batch.lengths[row])) for place, row in enumerate(rows)]
        except (RunError, IndexError, ValueError):  # The last two: an output is not laid out as declared.
            return None

    def _cut(self, results: Mapping[str, Any], place: int, lengths: Array) -> Iterator[Array]:
        for name, tensor in self._layout.outputs.items():
            row = tensor.batch_major(np.asarray(results[name]))[place, ...]
            if tensor.length_axis is not None:
                own = results[tensor.source].ravel()[place] if tensor.role == "own_lengths" else None
                length = int(lengths[tensor.seq_axis] if own is None else own)
                row = row[max(len(row) - length, 0) :] if self._left else row[:length]
            yield row
