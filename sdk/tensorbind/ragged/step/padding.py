"""Make the inputs of one run of a padded model."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from tensorbind.config.ragged import Ragged
from tensorbind.dtypes import Array
from tensorbind.errors import ShapeError
from tensorbind.memory.cuda.stream import Stream
from tensorbind.place import CPU, PINNED, Place
from tensorbind.ragged.step import checks
from tensorbind.ragged.step.layout import PaddedLayout, PaddedTensor
from tensorbind.ragged.step.placement import RowPlacement
from tensorbind.ragged.step.planning import Group
from tensorbind.tensor.buffer_pool import BufferPool
from tensorbind.tensor.copying import read_array
from tensorbind.tensor.lod import LoD
from tensorbind.tensor.region import Region


@dataclass(frozen=True)
class Batch:
    """The checked inputs of one call."""

    arrays: dict[str, Array]
    """The packed inputs and those with a row for each sequence, on the host."""
    shared: dict[str, Any]
    starts: Array
    """For each sequence and length axis, the first packed row."""
    lengths: Array


def on_host(value: Any, stream: Stream | None) -> Array:
    """A Region or strings as an array, which must not escape. Copies only from a device, and then blocks."""
    if not isinstance(value, Region):
        return np.asarray(value, object)
    return read_array(value, stream) if value.place.is_cuda else value.host()


def read_batch(
    layout: PaddedLayout, feeds: Mapping[str, Any], lods: Mapping[str, LoD], stream: Stream | None
) -> Batch:
    offsets = {
        name: np.array(lods[name][-1], np.int64)
        for seq_axis in layout.length_axes
        for name in seq_axis.inputs
    }
    count = checks.check_counts(offsets)
    bounds = np.empty((count + 1, len(layout.length_axes)), np.int64)
    for column, seq_axis in zip(bounds.T, layout.length_axes, strict=True):
        checks.check_same_lengths(seq_axis.inputs, offsets)
        column[:] = offsets[seq_axis.inputs[0]]
    lengths = bounds[1:] - bounds[:-1]
    for column, seq_axis in zip(lengths.T, layout.length_axes, strict=True):
        checks.check_lengths(seq_axis.inputs[0], column, seq_axis.limit)

    arrays = {name: on_host(value, stream) for name, value in feeds.items() if name in layout.inputs}
    for name, array in arrays.items():
        if layout.inputs[name].role == "per_sequence" and array.shape[:1] != (count,):
            raise ShapeError(
                f"Input {name!r} takes a row for each of the {count} sequences, but its shape is "
                f"{list(array.shape)}. Give {count} rows, or add shared=[{name!r}] to Ragged if every run "
                "should get all of it."
            )
    return Batch(arrays, {name: feeds[name] for name in layout.shared if name in feeds}, bounds[:-1], lengths)


class Padder:
    def __init__(self, ragged: Ragged, layout: PaddedLayout, place: Place, counts: Counter[str]) -> None:
        self._tensors = layout.inputs
        self._left = ragged.padding == "left"
        self._first_position = ragged.first_position
        staging = PINNED if place.is_cuda else CPU
        self.buffers = {
            name: BufferPool(checks.element_type(tensor.spec), staging, counts)
            for name, tensor in layout.inputs.items()
            if tensor.spec.is_bindable
        }

    def placements(self, batch: Batch, indices: Array, widths: tuple[int, ...]) -> list[RowPlacement]:
        """One for each length axis."""
        starts, lengths = batch.starts[indices].T, batch.lengths[indices].T
        return [RowPlacement(*parts, left=self._left) for parts in zip(starts, lengths, widths, strict=True)]

    def feeds(self, batch: Batch, group: Group, placements: list[RowPlacement]) -> dict[str, Any]:
        """The model's inputs, copied into buffers that are reused once they are dropped."""
        indices = group.indices
        if group.rows > len(indices):
            # Copies of real sequences are valid for any model, which rows of padding alone are not.
            indices = np.resize(indices, group.rows)
            placements = self.placements(batch, indices, group.widths)
        feeds = dict(batch.shared)
        for name, tensor in self._tensors.items():
            placement = placements[tensor.seq_axis]
            if tensor.role == "packed":
                packed = batch.arrays[name]
                feeds[name], padded = self._take(tensor, group, packed.shape[1:])
                placement.pad(padded, packed, tensor.value)
            elif tensor.role != "per_sequence":
                feeds[name], made = self._take(
                    tensor, group, cast(tuple[int, ...], tuple(tensor.element_dims()))
                )
                made[...] = (
                    tensor.value
                    if tensor.role == "fill"
                    else self._made(tensor, placement).reshape(made.shape)
                )
            elif name in batch.arrays:
                feeds[name], rows = self._take(tensor, group, batch.arrays[name].shape[1:])
                rows[...] = batch.arrays[name][indices]
        return feeds

    def _made(self, tensor: PaddedTensor, placement: RowPlacement) -> Array:
        if tensor.role == "lengths":
            return placement.lengths
        if tensor.role == "mask":
            return np.asarray(np.where(placement.real, tensor.value[0], tensor.value[1]))
        return np.asarray(placement.steps * placement.real + self._first_position)

    def _take(self, tensor: PaddedTensor, group: Group, element: tuple[int, ...]) -> tuple[Any, Array]:
        """What the model gets, and a batch-major view to fill it through."""
        shape = tensor.model_shape(group.rows, group.widths[tensor.seq_axis], element)
        if not tensor.spec.is_bindable:
            strings = np.empty(shape, object)
            return strings, tensor.batch_major(strings)
        region = self.buffers[tensor.spec.name].take(shape)
        return region, tensor.batch_major(region.host())
