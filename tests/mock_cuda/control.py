"""Looks inside the mock and steers it. It can be imported only by a process that runs on the mock."""

import ctypes
import math
import os
from collections import Counter
from contextlib import contextmanager

import numpy as np
from cuda.bindings import runtime as rt

PINNED = -1
CAPACITY = int(os.environ.get("MOCK_CUDA_MEBIBYTES", 8192)) << 20

_core = ctypes.CDLL("libmockcuda.so")
for _function in _core.mock_take_counts, _core.mock_take_trace, _core.mock_take_reports:
    _function.restype = ctypes.c_char_p
_core.mock_pending.restype = _core.mock_used_bytes.restype = _core.mock_backing.restype = ctypes.c_size_t
_counts = Counter()


def calls():
    """How often each function has been called since `reset_counts`."""
    for line in _core.mock_take_counts().decode().splitlines():
        name, count = line.split("\t")
        _counts[name] += int(count)
    return _counts.copy()


def copied():
    """The bytes queued since `reset_counts` as "h2d", "d2h", "d2d" and "h2h". A graph's count once."""
    totals = Counter()
    for name, count in calls().items():
        if name.startswith("bytes "):
            ends = name.removeprefix("bytes ").split(">")
            totals["2".join("d" if end == "device" else "h" for end in ends)] += count
    return totals


def reset_counts():
    calls()
    _counts.clear()


def take_reports():
    """The races, faults, hazards, spoilt captures and missing kernels since last time. Clears a fault."""
    return _core.mock_take_reports().decode().splitlines()


@contextmanager
def trace():
    """Gives a list that holds a line for each call once the block ends."""
    lines = []
    _core.mock_take_trace(True)
    try:
        yield lines
    finally:
        lines += _core.mock_take_trace(False).decode().splitlines()


def pending():
    """How many queued operations have not run."""
    return _core.mock_pending()


def advance(stream=0):
    """Run what one stream has queued, or all streams. Unlike a wait, it orders nothing."""
    _core.mock_advance(ctypes.c_size_t(stream))


def array(address, shape, dtype=np.uint8):
    """Pinned or device memory as it is now, with no wait and no copy."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    backing = _core.mock_backing(ctypes.c_size_t(address), ctypes.c_size_t(nbytes))
    assert backing, f"{nbytes} bytes at {address:#x} are not in a live allocation"
    return np.ndarray(shape, dtype, (ctypes.c_char * nbytes).from_address(backing))


def used_bytes(device=0):
    return _core.mock_used_bytes(device)


def has_context(device):
    return bool(_core.mock_has_context(device))


def set_capacity(nbytes):
    """The memory of each device, and the most pinned memory."""
    _core.mock_set_capacity(ctypes.c_size_t(nbytes))


def set_capture_pause(milliseconds):
    """Hold each capture open for this long, so that other threads can interfere."""
    _core.mock_set_capture_pause(milliseconds)


def set_schedule(schedule, seed=0):
    _core.mock_set_schedule(schedule.encode(), seed)


@contextmanager
def failing(function, status):
    """Make every call of `function` fail with that CUDA status."""
    _core.mock_set_failure(function.encode(), int(status))
    try:
        yield
    finally:
        _core.mock_set_failure(function.encode(), 0)


def checked(result):
    """The value that a call of the runtime gave."""
    status, *values = result
    assert not status, status
    return values[0] if values else None


def current_device():
    return checked(rt.cudaGetDevice())


@contextmanager
def on_device(device):
    previous = current_device()
    checked(rt.cudaSetDevice(device))
    try:
        yield
    finally:
        checked(rt.cudaSetDevice(previous))


def create_stream(device=0):
    """A stream such as another library would own."""
    with on_device(device):
        return int(checked(rt.cudaStreamCreateWithFlags(rt.cudaStreamNonBlocking)))


def destroy_stream(stream):
    checked(rt.cudaStreamDestroy(stream))


def allocate(nbytes, device=0):
    with on_device(device):
        return int(checked(rt.cudaMalloc(nbytes)))


def free(address):
    checked(rt.cudaFree(address))


def export_ipc(address):
    """A handle for `open_ipc`, as another process would send for its allocation."""
    handle = checked(rt.cudaIpcGetMemHandle(address))
    return ctypes.string_at(handle.getPtr(), 64)


def queue_write(stream, address, values):
    """Queue a write of the array `values`, as another library's kernel."""
    source = allocate(values.nbytes)
    array(source, values.shape, values.dtype)[...] = values
    _queue_copy(stream, address, source, values.nbytes)


def queue_read(stream, address, shape, dtype=np.float32):
    """Queue a read, as another library's kernel. The array has what it saw once it has run."""
    target = allocate(math.prod(shape) * np.dtype(dtype).itemsize)
    seen = array(target, shape, dtype)
    _queue_copy(stream, target, address, seen.nbytes)
    return seen


def _queue_copy(stream, target, source, nbytes):
    checked(rt.cudaMemcpyAsync(target, source, nbytes, rt.cudaMemcpyKind.cudaMemcpyDefault, stream))
