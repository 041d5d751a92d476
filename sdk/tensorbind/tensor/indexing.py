"""Views of a Region. All take a time that depends on the rank alone, and copy nothing."""

import operator
import reprlib
from typing import Any

import numpy as np

from tensorbind.dtypes import Array
from tensorbind.errors import IndexingError, ShapeError
from tensorbind.tensor.region import Region
from tensorbind.tensor.shapes import MAX_RANK, Position, Shape, parse_position

Key = tuple[Any, ...]


def is_advanced(key: Key) -> bool:
    """Whether NumPy would answer with a copy: the key holds a list, an array or a bool."""
    return any(isinstance(part, list | tuple | range | bool | np.bool_) or _is_array(part) for part in key)


def _is_array(part: object) -> bool:
    return hasattr(part, "__array__") and not isinstance(part, np.generic)


def select(region: Region, key: Key, labels: str, subject: str) -> tuple[Region, str]:
    """NumPy's basic indexing. Gives the view, and the labels of the axes that remain."""
    shape: list[int] = []
    strides: list[int] = []
    kept, skip, axis, old_strides = "", 0, 0, region.strides
    for part in _expanded(key, region.shape, subject):
        if part is None:
            shape.append(1)
            strides.append(0)
            continue
        size, stride = region.shape[axis], old_strides[axis]
        if isinstance(part, slice):
            try:
                picked = range(size)[part]
            except (TypeError, ValueError) as error:
                raise IndexingError(f"{subject}: the slice of axis {axis} is not valid: {error}.") from None
            shape.append(len(picked))
            strides.append(stride * picked.step if len(picked) > 1 else stride)
            skip += picked.start * stride
            kept += labels[axis : axis + 1]
        else:
            skip += _position(part, axis, size, subject) * stride
        axis += 1
    if len(shape) > MAX_RANK:
        raise ShapeError(f"{subject}: the view would have more than {MAX_RANK} axes, the limit. Add fewer.")
    return region.strided(tuple(shape), tuple(strides), skip), kept if len(kept) == len(shape) else ""


def _expanded(key: Key, shape: Shape, subject: str) -> Key:
    """`key` with one part for each axis, and None for each new one."""
    ellipses = [at for at, part in enumerate(key) if part is Ellipsis]
    missing = len(shape) - sum(part is not None and part is not Ellipsis for part in key)
    if missing < 0 or len(ellipses) > 1:
        raise IndexingError(
            f"{subject} has shape {list(shape)}, so an index has at most {len(shape)} parts and one `...`."
        )
    at = ellipses[0] if ellipses else len(key)
    return (*key[:at], *[slice(None)] * missing, *key[at + 1 :])


def _position(part: Any, axis: int, size: int, subject: str) -> int:
    try:
        index = operator.index(part)
    except TypeError:
        raise IndexingError(
            f"{subject}: {reprlib.repr(part)} is not an index. Use integers, slices, None or `...`."
        ) from None
    if not -size <= index < size:
        shown = index if index.bit_length() <= 64 else "this large"
        raise IndexingError(f"{subject}: axis {axis} has size {size}, so it has no index {shown}.")
    return index % size


def inclusive_key(shape: Shape, start: Position, end: Position, step: Position | None, subject: str) -> Key:
    """The slices from `start` up to and including `end`. An end beyond its axis stops at the axis's last."""
    starts, ends = parse_position(start, "`start`", subject), parse_position(end, "`end`", subject)
    steps = parse_position(() if step is None else step, "`step`", subject) or (1,) * len(starts)
    if not len(starts) == len(ends) == len(steps) <= len(shape):
        raise IndexingError(
            f"{subject}: start, end and step must be equally long, with at most {len(shape)} entries, but "
            f"they have {len(starts)}, {len(ends)} and {len(steps)}."
        )
    for axis, (first, last, stride) in enumerate(zip(starts, ends, steps, strict=True)):
        if not 0 <= first < max(1, shape[axis]) or last < 0 or stride < 1:
            raise IndexingError(
                f"{subject}: axis {axis} has size {shape[axis]}, and cannot be sliced from {first} to {last} "
                f"in steps of {stride}. Start inside it, and use indexing to count or step backwards."
            )
    return tuple(map(slice, starts, (last + 1 for last in ends), steps))


def regrouped(region: Region, shape: Shape, subject: str) -> Region:
    """The same elements in the same order under `shape`, where no new axis has to step over a gap."""
    if region.is_contiguous:
        return region.reshaped(shape)
    strides: list[int] = []
    for length, stride in _even_runs(region):
        # Axes of size 1 join the earlier run.
        while len(strides) < len(shape) and (length > 1 or shape[len(strides)] == 1):
            length, left_over = divmod(length, shape[len(strides)])
            if left_over:
                raise ShapeError(
                    f"{subject} has shape {list(region.shape)} and strides {list(region.strides)}, so an "
                    f"axis of {list(shape)} would cross padding or a gap. Copy it first, or keep the rows."
                )
            strides.append(length * stride)
    return region.strided(shape, tuple(strides))


def _even_runs(region: Region) -> list[tuple[int, int]]:
    """The length and stride of each group of neighbouring axes whose elements are evenly spaced."""
    runs: list[tuple[int, int]] = []
    for size, stride in zip(region.shape, region.strides, strict=True):
        if size > 1 and runs and runs[-1][1] == size * stride:
            runs[-1] = runs[-1][0] * size, stride
        elif size > 1:
            runs.append((size, stride))
    return runs


def broadcast(region: Region, shape: Shape, subject: str) -> Region:
    """`region` repeated to `shape` by NumPy's rules, to be read from."""
    axes = list(zip(region.shape, region.strides, strict=True))
    while len(axes) > len(shape) and axes[0][0] == 1:
        del axes[0]
    axes[:0] = [(1, 0)] * (len(shape) - len(axes))
    if len(axes) > len(shape) or any(size not in (1, n) for (size, _), n in zip(axes, shape, strict=True)):
        raise ShapeError(
            f"{subject}: a value of shape {list(region.shape)} does not broadcast to the indexed shape "
            f"{list(shape)}. Match them."
        )
    return region.strided(shape, tuple(0 if size == 1 else stride for size, stride in axes))


def with_numpy(region: Region, key: Key, values: Array | None, subject: str) -> Any:
    """A copy of what an index with lists or masks picks, or with `values` write those there."""
    if region.place.is_cuda:
        raise IndexingError(
            f"{subject} is on {region.place}, where indices are integers and slices. For lists and "
            "masks, use copy_to_cpu() or torch.from_dlpack()."
        )
    try:
        if values is None:
            return region.view()[key]
        region.view()[key] = values
    except (IndexError, ValueError, TypeError) as error:
        raise IndexingError(f"{subject} has shape {list(region.shape)}: {error}") from None
    return None
