"""Strided copies and fills within one GPU. Each is a single queued call, whatever the number of rows."""

import math
from typing import NamedTuple

from tensorbind.memory.cuda.kernel import Walk
from tensorbind.memory.cuda.stream import Stream
from tensorbind.memory.storage import Storage
from tensorbind.memory.transfer import stream_for

_WIDEST_WORD = 16
# The copy engine moves a row at a time, so narrow rows are left to the kernel.
_NARROWEST_ROW = 128
_WIDEST_PITCH = (1 << 31) - 1


class Elements(NamedTuple):
    """Where the elements of one side lie: the first at `address`, the others by byte `strides`."""

    storage: Storage
    address: int
    strides: tuple[int, ...]


class _Axis(NamedTuple):
    size: int
    target: int
    source: int


def move(
    target: Elements, source: Elements | None, shape: tuple[int, ...], itemsize: int, stream: Stream | None
) -> None:
    """Queue a copy between elements that do not overlap, or with no source a fill with zeros."""
    if 0 in shape:
        return
    to, start, axes, width = _simplify(target, source or target, shape, itemsize)
    stream = stream_for(target.storage, stream)
    storages = (target.storage, source.storage) if source else (target.storage,)
    stream.submit(lambda: _queue(stream, to, start if source else None, axes, width), *storages)


def _simplify(
    target: Elements, source: Elements, shape: tuple[int, ...], itemsize: int
) -> tuple[int, int, list[_Axis], int]:
    """Both first addresses, the fewest axes that visit the same elements, and the bytes in a packed run."""
    to, start, axes = target.address, source.address, []
    for size, forth, source_stride in zip(shape, target.strides, source.strides, strict=True):
        if size > 1 and forth < 0:
            to, start = to + (size - 1) * forth, start + (size - 1) * source_stride
            axes.append(_Axis(size, -forth, -source_stride))
        elif size > 1:
            axes.append(_Axis(size, forth, source_stride))
    merged = [_Axis(itemsize, 1, 1)]
    for axis in sorted(axes, key=lambda axis: axis.target):
        inner = merged[-1]
        if (axis.target, axis.source) == (inner.size * inner.target, inner.size * inner.source):
            merged[-1] = inner._replace(size=inner.size * axis.size)
        else:
            merged.append(axis)
    return to, start, merged[:0:-1], merged[0].size


def _queue(stream: Stream, target: int, source: int | None, axes: list[_Axis], width: int) -> None:
    driver, device, handle = stream.driver, stream.device, stream.handle
    strides = [stride for axis in axes for stride in (axis.target, axis.source)]
    if not axes and source is None:
        driver.fill_zero(device, handle, target, width)
    elif not axes and source is not None:
        driver.copy(device, handle, target, source, width)
    elif len(axes) == 1 and all(_NARROWEST_ROW <= width <= pitch <= _WIDEST_PITCH for pitch in strides):
        driver.copy_rows(device, handle, target, source, axes[0].size, width, (strides[0], strides[1]))
    else:
        word = math.gcd(_WIDEST_WORD, target, source or 0, width, *strides)
        if width > word:
            axes = [*axes, _Axis(width // word, word, word)]
        driver.copy_strided(device, handle, target, source, Walk(word, *zip(*axes, strict=True)))
