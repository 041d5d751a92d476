"""Put the results of several padded runs together, packed and in the caller's order."""

import math
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from tensorbind.dtypes import Array
from tensorbind.errors import ConfigError, RunError
from tensorbind.memory import transfer
from tensorbind.memory.cuda.stream import Stream
from tensorbind.ragged.step.layout import PaddedTensor
from tensorbind.ragged.step.padding import Batch, on_host
from tensorbind.ragged.step.placement import RowPlacement
from tensorbind.ragged.step.planning import Group
from tensorbind.tensor.buffer_pool import BufferPool
from tensorbind.tensor.copying import write_array
from tensorbind.tensor.lod import LoD
from tensorbind.tensor.region import Region
from tensorbind.tensor.shapes import Shape


def element_shape(tensor: PaddedTensor, shape: Shape, group: Group) -> Shape:
    """The shape of one row of the result. Refuses a run's output that is not laid out as `tensor` says."""
    axes = [axis for axis in (tensor.batch_axis, tensor.length_axis) if axis is not None]
    if (
        len(shape) <= max(axes)
        or shape[axes[0]] != group.rows
        or (tensor.role == "packed" and shape[axes[1]] != group.widths[tensor.seq_axis])
    ):
        _refuse(tensor, shape, group)
    element = tuple(size for axis, size in enumerate(shape) if axis not in axes)
    if tensor.measured and list(element) != tensor.element_dims():
        _refuse(tensor, shape, group)
    return element


def _refuse(tensor: PaddedTensor, shape: Shape, group: Group) -> NoReturn:
    name = tensor.spec.name
    if tensor.role == "packed":
        problem = f"no row for each element of {tensor.source!r}"
        cure = f"per_sequence=[{name!r}] if it has a row for each sequence"
    else:
        problem = "no row of one size for each sequence"
        cure = f"outputs={{{name!r}: its packed input}} if it has a row for each element"
    raise ConfigError(
        f"Output {name!r} has shape {list(shape)} for {group.rows} sequences of length "
        f"{group.widths[tensor.seq_axis]}, so it has {problem}. In Ragged, set {cure}, output_lengths if "
        f"another output gives its lengths, or drop=[{name!r}]."
    )


class Collector:
    """One output of one call. A result on a GPU is put together there if it is batch-major."""

    def __init__(
        self, tensor: PaddedTensor, batch: Batch, buffers: BufferPool | None, stream: Stream | None
    ) -> None:
        self._tensor = tensor
        self._batch = batch
        self._buffers = buffers
        self._stream = stream
        self._element: Shape | None = None
        self._target: Any = None

    def add(self, results: Mapping[str, Any], group: Group, placements: list[RowPlacement]) -> None:
        """Copy in one run's share. On a GPU the copies are only queued."""
        tensor, value = self._tensor, results[self._tensor.spec.name]
        element = self._checked_element(value, group)
        packed = tensor.role == "packed"
        on_device = isinstance(value, Region) and value.place.is_cuda and tensor.is_batch_major
        if self._target is None:
            starts, lengths = self._batch.starts, self._batch.lengths
            rows = int(starts[-1, tensor.seq_axis] + lengths[-1, tensor.seq_axis]) if packed else len(lengths)
            self._target = self._allocate((rows, *element), on_device=on_device)
        if on_device:
            ones = np.ones_like(group.indices)
            placement = (
                placements[tensor.seq_axis] if packed else RowPlacement(group.indices, ones, 1, left=False)
            )
            _unpad_on_device(self._target, value, placement, self._stream)
            return
        target = self._target.host() if isinstance(self._target, Region) else self._target
        padded = tensor.batch_major(on_host(value, self._stream))
        if packed:
            placements[tensor.seq_axis].unpad(target, padded)
        else:
            target[group.indices] = padded[: len(group.indices)]

    def finish(self, lods: Mapping[str, LoD]) -> tuple[Any, LoD]:
        """The result, which the caller owns, and its LoD."""
        lod = lods[self._tensor.source]
        return self._delivered(), lod if self._tensor.role == "packed" else lod[:-1]

    def _checked_element(self, value: Any, group: Group) -> Shape:
        element = element_shape(self._tensor, value.shape, group)
        if self._element not in (None, element):
            _refuse(self._tensor, value.shape, group)
        self._element = element
        return element

    def _allocate(self, shape: Shape, *, on_device: bool) -> Any:
        if self._buffers is None:
            return np.empty(shape, object)
        if self._buffers.place.is_cuda and not on_device:
            return np.empty(shape, self._buffers.dtype.dtype)
        return self._buffers.take(shape)

    def _delivered(self) -> Any:
        if self._buffers is None or isinstance(self._target, Region):
            return self._target
        region = self._buffers.take(self._target.shape)
        write_array(region, self._target, self._stream)
        return region


class OwnLengthsCollector(Collector):
    """An output whose lengths another output gives. Its rows have no place until the last run is over."""

    def __init__(
        self,
        tensor: PaddedTensor,
        batch: Batch,
        buffers: BufferPool | None,
        stream: Stream | None,
        outer: LoD,
        *,
        left: bool,
    ) -> None:
        super().__init__(tensor, batch, buffers, stream)
        self._outer = outer
        self._left = left
        self._lengths = np.zeros(len(batch.lengths), np.int64)
        self._runs: list[tuple[Array, Array]] = []

    def add(self, results: Mapping[str, Any], group: Group, placements: list[RowPlacement]) -> None:
        tensor, count = self._tensor, len(group.indices)
        self._checked_element(results[tensor.spec.name], group)
        padded = tensor.batch_major(on_host(results[tensor.spec.name], self._stream))[:count].copy()
        lengths = on_host(results[tensor.source], self._stream).reshape(-1)
        if len(lengths) != group.rows or lengths.min() < 0 or lengths.max() > padded.shape[1]:
            raise RunError(
                f"Output {tensor.source!r} should hold {group.rows} lengths from 0 to {padded.shape[1]}, "
                f"those of {tensor.spec.name!r}, but it holds {np.array2string(lengths, threshold=8)}. "
                "Check ragged.output_lengths."
            )
        self._lengths[group.indices] = lengths[:count]
        self._runs.append((group.indices, padded))

    def finish(self, lods: Mapping[str, LoD]) -> tuple[Any, LoD]:
        offsets = np.concatenate([[0], self._lengths.cumsum()])
        self._target = self._allocate((int(offsets[-1]), *(self._element or ())), on_device=False)
        target = self._target.host() if isinstance(self._target, Region) else self._target
        for indices, padded in self._runs:
            placement = RowPlacement(
                offsets[indices], self._lengths[indices], padded.shape[1], left=self._left
            )
            placement.unpad(target, padded)
        return self._delivered(), (*self._outer, tuple(offsets.tolist()))


def _unpad_on_device(target: Region, padded: Region, placement: RowPlacement, stream: Stream | None) -> None:
    row_bytes = math.prod(target.shape[1:]) * target.dtype.itemsize
    # Neighbours on both sides go in one copy, which covers a whole run of equal lengths in order.
    moves: list[list[int]] = []
    for row, (start, length, margin) in enumerate(placement.spans):
        origin = row * placement.width + margin
        if moves and moves[-1][0] + moves[-1][2] == start and moves[-1][1] + moves[-1][2] == origin:
            moves[-1][2] += length
        elif length and row_bytes:
            moves.append([start, origin, length])
    on = transfer.stream_for(target.storage, stream)

    def queue_copies() -> None:
        for start, origin, length in moves:
            addresses = target.address + start * row_bytes, padded.address + origin * row_bytes
            on.driver.copy(on.device, on.handle, *addresses, length * row_bytes)

    on.submit(queue_copies, target.storage, padded.storage)
