"""Copies and fills of plain byte ranges, in any place."""

import os
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from threading import Thread

from tensorbind.dtypes import Array
from tensorbind.futures import SafeFuture
from tensorbind.memory.cuda.stream import Fence, Stream, utility_stream
from tensorbind.memory.storage import Storage
from tensorbind.place import PINNED
from tensorbind.process import start_daemon

CHUNK_BYTES = 2 << 20
# Up to this size an upload costs less than the events that would let it overlap other work.
SMALL_UPLOAD = 64 << 10
_STAGERS = max(2, min(6, os.cpu_count() or 1))

_stagers: list[Thread] = []
_chunks: SimpleQueue[tuple[SafeFuture[None], Callable[[], None]]] = SimpleQueue()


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
    to, start = target.address + target_offset, source.address + source_offset
    if source.place.kind == "cpu":
        stream.submit(partial(_in_chunks, _upload, _range(source, source_offset, nbytes), to, stream), target)
    elif target.place.kind == "cpu":
        stream.submit(
            partial(_in_chunks, _download, _range(target, target_offset, nbytes), start, stream), source
        )
    else:
        _copy(to, start, nbytes, stream, target, source)


def fill_zero(target: Storage, offset: int, nbytes: int, stream: Stream | None) -> None:
    """Zero a range. On a GPU the work is only queued."""
    if not target.place.is_cuda:
        target.wait()
        _range(target, offset, nbytes)[:] = 0
    elif nbytes:
        stream = stream_for(target, stream)
        start = target.address + offset
        stream.submit(partial(stream.driver.fill_zero, stream.device, stream.handle, start, nbytes), target)


def _range(storage: Storage, offset: int, nbytes: int) -> Array:
    return storage.private_bytes()[offset : offset + nbytes]


def _copy(target: int, source: int, nbytes: int, stream: Stream, *storages: Storage) -> Fence:
    return stream.submit(
        partial(stream.driver.copy, stream.device, stream.handle, target, source, nbytes), *storages
    )


def _upload(host: Array, address: int, stream: Stream) -> None:
    staging = Storage.allocate(host.size, PINNED)
    staging.wait()
    _range(staging, 0, host.size)[:] = host
    _copy(address, staging.address, host.size, stream, staging)


def _download(host: Array, address: int, stream: Stream) -> None:
    staging = Storage.allocate(host.size, PINNED)
    _copy(staging.address, address, host.size, stream, staging).wait()
    host[:] = _range(staging, 0, host.size)


def _in_chunks(move: Callable[[Array, int, Stream], None], host: Array, address: int, stream: Stream) -> None:
    """One core copies more slowly than the bus, so several stage chunks while others are in transit."""
    starts = range(0, host.size, CHUNK_BYTES)
    if len(starts) == 1 or stream.key is None:  # Another thread cannot reach a per-thread stream.
        for start in starts:
            move(host[start : start + CHUNK_BYTES], address + start, stream)
        return
    while len(_stagers) < _STAGERS:
        _stagers.append(start_daemon("tensorbind-staging", _stage))
    moves = {start: SafeFuture[None]() for start in starts}
    try:
        for start, moved in moves.items():
            _chunks.put((moved, partial(move, host[start : start + CHUNK_BYTES], address + start, stream)))
        for moved in moves.values():
            moved.result()
    except BaseException:  # No chunk may still be on its way when the caller fences the transfer.
        for moved in moves.values():
            _ = moved.cancel() or moved.exception()
        raise


def _stage() -> None:
    while True:
        moved, move = _chunks.get()
        if moved.set_running_or_notify_cancel():
            try:
                moved.set_result(move())
            except BaseException as error:
                moved.set_exception(error)
        del moved, move
