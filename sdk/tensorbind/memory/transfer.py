"""Copies and fills of plain byte ranges, in any place."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache

from tensorbind.dtypes import Array
from tensorbind.memory.cuda.stream import Stream, utility_stream
from tensorbind.memory.storage import Storage
from tensorbind.place import PINNED

CHUNK_BYTES = 2 << 20
# Up to this size an upload costs less than the events that would let it overlap other work.
SMALL_UPLOAD = 64 << 10


def stream_for(storage: Storage, preferred: Stream | None) -> Stream:
    """`preferred` if it is on the GPU that holds `storage`, or else that GPU's utility stream."""
    device = storage.place.device_id
    return preferred if preferred and preferred.device == device else utility_stream(device)


def copy_bytes(
    target: Storage,
    target_offset: int,
    source: Storage,
    source_offset: int,
    nbytes: int,
    stream: Stream | None,
) -> None:
    """Copy between ranges, which on a GPU must not overlap.

    On return the source may be changed by any ordered work, and ordinary host memory holds the result.
    A copy into pinned or device memory is only queued.
    """
    if not nbytes:
        return
    if not target.place.is_cuda and not source.place.is_cuda:
        source.wait()
        target.wait()
        _range(target, target_offset, nbytes)[:] = _range(source, source_offset, nbytes)
        return
    stream = stream_for(target if target.place.is_cuda else source, stream)
    awaited = stream.claim(target, source)
    try:
        if source.place.kind == "cpu":
            _in_chunks(_upload, _range(source, source_offset, nbytes), target.address + target_offset, stream)
        elif target.place.kind == "cpu":
            _in_chunks(
                _download, _range(target, target_offset, nbytes), source.address + source_offset, stream
            )
        else:
            to, start = target.address + target_offset, source.address + source_offset
            stream.driver.copy(stream.device, stream.handle, to, start, nbytes)
    finally:
        stream.mark(awaited, *(storage for storage in (target, source) if storage.place.kind != "cpu"))


def fill_zero(target: Storage, offset: int, nbytes: int, stream: Stream | None) -> None:
    """Zero a range. On a GPU the work is only queued."""
    if not target.place.is_cuda:
        target.wait()
        _range(target, offset, nbytes)[:] = 0
    elif nbytes:
        stream = stream_for(target, stream)
        awaited = stream.claim(target)
        stream.driver.fill_zero(stream.device, stream.handle, target.address + offset, nbytes)
        stream.mark(awaited, target)


def _range(storage: Storage, offset: int, nbytes: int) -> Array:
    return storage.private_bytes()[offset : offset + nbytes]


def _upload(host: Array, address: int, stream: Stream) -> None:
    staging = Storage.allocate(host.size, PINNED)
    staging.wait()
    _range(staging, 0, host.size)[:] = host
    stream.driver.copy(stream.device, stream.handle, address, staging.address, host.size)
    stream.mark([], staging)


def _download(host: Array, address: int, stream: Stream) -> None:
    staging = Storage.allocate(host.size, PINNED)
    awaited = stream.claim(staging)
    stream.driver.copy(stream.device, stream.handle, staging.address, address, host.size)
    stream.mark(awaited, staging).wait()
    host[:] = _range(staging, 0, host.size)


def _in_chunks(move: Callable[[Array, int, Stream], None], host: Array, address: int, stream: Stream) -> None:
    """One core copies more slowly than the bus, so several stage chunks while others are in transit."""
    starts = range(0, host.size, CHUNK_BYTES)
    if len(starts) == 1 or stream.key is None:  # Another thread cannot reach a per-thread stream.
        for start in starts:
            move(host[start : start + CHUNK_BYTES], address + start, stream)
        return
    moves = [_stagers().submit(move, host[i : i + CHUNK_BYTES], address + i, stream) for i in starts]
    wait(moves)
    for finished in moves:
        finished.result()


@cache
def _stagers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(2, min(6, os.cpu_count() or 1)), "tensorbind-staging")
