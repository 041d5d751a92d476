"""The few primitives that tensorbind needs from CUDA, over NVIDIA's `cuda.bindings`."""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from cuda.bindings import driver as cu
from cuda.bindings import runtime as rt

from tensorbind.errors import DeviceError, DeviceOutOfMemoryError
from tensorbind.locks import SafeLock
from tensorbind.memory.cuda import kernel
from tensorbind.place import Place
from tensorbind.process import this_process

_NO_DRIVER = (
    "No usable GPU was found: {reason}. Check that `nvidia-smi` lists a card with driver 580 or later and "
    "that CUDA_VISIBLE_DEVICES does not hide it, or use device='cpu'."
)
_ANY_DIRECTION = rt.cudaMemcpyKind.cudaMemcpyDefault
# The handles up to this one name a default stream of whichever GPU is current.
_LAST_DEFAULT_STREAM = 2


class _ThisThread(threading.local):
    has_context = False


class Driver:
    """Streams, events, graphs and addresses are integers. Failures are DeviceError."""

    def __init__(self) -> None:
        try:
            self._count: int = _checked("cudaGetDeviceCount", *rt.cudaGetDeviceCount())
        except RuntimeError as error:
            raise DeviceError(_NO_DRIVER.format(reason=str(error).rstrip("."))) from None
        self.process = this_process()
        # A wait for the whole device spoils any graph capture on it. So captures hold this lock, and so
        # does whatever makes such a wait: freeing memory, and loading or unloading a model.
        self.device_wide = SafeLock()
        self._thread = _ThisThread()

    def device_count(self) -> int:
        return self._count

    def check_device(self, device: int) -> None:
        if device >= (count := self._count):
            cure = f"Use a device from cuda:0 to cuda:{count - 1}" if count else "Use device='cpu'"
            raise DeviceError(
                f"cuda:{device} does not exist: this process sees {count} GPU(s). "
                f"{cure}, or check CUDA_VISIBLE_DEVICES."
            )

    def device_name(self, device: int) -> str:
        return str(self._on(device, rt.cudaGetDeviceProperties, device).name.decode().rstrip("\0"))

    def compute_capability(self, device: int) -> str:
        properties = self._on(device, rt.cudaGetDeviceProperties, device)
        return f"{properties.major}.{properties.minor}"

    @contextmanager
    def current(self, device: int) -> Iterator[None]:
        """Make `device` this thread's current GPU. The one before comes back only if it was in use."""
        previous = self._enter(device)
        try:
            yield
        finally:
            if previous is not None:
                rt.cudaSetDevice(previous)

    def device_of(self, address: int) -> int | None:
        """The GPU that `address` lies on, or None for host memory."""
        found = self._on(self._any_in_use(), rt.cudaPointerGetAttributes, address)
        on_device = rt.cudaMemoryType.cudaMemoryTypeDevice, rt.cudaMemoryType.cudaMemoryTypeManaged
        return int(found.device) if found.type in on_device else None

    def used_bytes(self, device: int) -> int:
        """Device memory in use, by any process."""
        free, total = self._on(device, rt.cudaMemGetInfo)
        return int(total - free)

    def allocate(self, place: Place, nbytes: int) -> int:
        """Uninitialised pinned or device memory."""
        if place.is_cuda:
            return int(self._on(place.device_id, rt.cudaMalloc, nbytes))
        return int(self._on(self._any_in_use(), rt.cudaHostAlloc, nbytes, rt.cudaHostAllocPortable))

    def free(self, place: Place, address: int) -> None:
        with self.device_wide:
            if place.is_cuda:
                self._on(place.device_id, rt.cudaFree, address)
            else:
                self._on(self._any_in_use(), rt.cudaFreeHost, address)

    def create_stream(self, device: int) -> int:
        """A stream that the default stream does not order."""
        return int(self._on(device, rt.cudaStreamCreateWithFlags, rt.cudaStreamNonBlocking))

    def create_event(self, device: int) -> int:
        return int(self._on(device, rt.cudaEventCreateWithFlags, rt.cudaEventDisableTiming))

    def record(self, device: int, stream: int, event: int) -> None:
        self._by_handle(device, stream, rt.cudaEventRecord, event, stream)

    def enqueue_wait(self, device: int, stream: int, event: int) -> None:
        """Make later work on `stream` wait for `event`. Does not block."""
        self._by_handle(device, stream, rt.cudaStreamWaitEvent, stream, event, 0)

    def is_done(self, device: int, event: int) -> bool:
        return bool(self._by_handle(device, event, _query_event, event))

    def wait(self, device: int, event: int) -> None:
        """Block until the work before `event` is done."""
        self._by_handle(device, event, rt.cudaEventSynchronize, event)

    def synchronize(self, device: int) -> None:
        """Block until all work on the device is done, other libraries' too."""
        with self.device_wide:
            self._on(device, rt.cudaDeviceSynchronize)

    def copy(self, device: int, stream: int, target: int, source: int, nbytes: int) -> None:
        """Queue a copy among pinned and device memory. The ranges must not overlap."""
        self._by_handle(device, stream, rt.cudaMemcpyAsync, target, source, nbytes, _ANY_DIRECTION, stream)

    def fill_zero(self, device: int, stream: int, target: int, nbytes: int) -> None:
        self._on(device, rt.cudaMemsetAsync, target, 0, nbytes, stream)

    def copy_rows(
        self,
        device: int,
        stream: int,
        target: int,
        source: int | None,
        rows: int,
        width: int,
        pitches: tuple[int, int],
    ) -> None:
        """Queue a copy of rows of `width` bytes, or zero them. `pitches` are the target's and source's."""
        if source is None:
            self._on(device, rt.cudaMemset2DAsync, target, pitches[0], 0, width, rows, stream)
        else:
            ends = target, pitches[0], source, pitches[1]
            self._on(device, rt.cudaMemcpy2DAsync, *ends, width, rows, _ANY_DIRECTION, stream)

    def copy_strided(
        self, device: int, stream: int, target: int, source: int | None, walk: kernel.Walk
    ) -> None:
        """Queue one kernel that copies within a GPU, or with no source zeroes. Words must be aligned."""
        argument = kernel.argument(target, source, walk)
        self._on(device, _launch_walk, device, stream, kernel.block_count(walk), argument)

    def capture(self, device: int, stream: int, queue_work: Callable[[], object]) -> int:
        """An executable graph of the work that `queue_work` puts on `stream`. None of that work runs."""
        # The relaxed mode lets onnxruntime's arena grow, and other threads go on with their own streams.
        mode = rt.cudaStreamCaptureMode.cudaStreamCaptureModeRelaxed
        with self.device_wide, self.current(device):
            try:
                _checked("cudaStreamBeginCapture", *rt.cudaStreamBeginCapture(stream, mode))
                queue_work()
                graph = _checked("cudaStreamEndCapture", *rt.cudaStreamEndCapture(stream))
            except BaseException:
                _abandon_capture(stream)
                raise
            try:
                return int(_checked("cudaGraphInstantiate", *rt.cudaGraphInstantiate(graph, 0)))
            finally:
                rt.cudaGraphDestroy(graph)

    def launch_graph(self, device: int, stream: int, graph: int) -> None:
        self._on(device, rt.cudaGraphLaunch, graph, stream)

    def destroy_graph(self, device: int, graph: int) -> None:
        self._on(device, rt.cudaGraphExecDestroy, graph)

    def open_ipc(self, device: int, handle: bytes) -> tuple[int, int]:
        """Map another process's allocation, and give its address and size."""
        native = rt.cudaIpcMemHandle_t()
        ctypes.memmove(native.getPtr(), handle, len(handle))
        address, size = self._on(device, _map_ipc, native)
        return address, size

    def close_ipc(self, device: int, address: int) -> None:
        with self.device_wide:
            self._on(device, rt.cudaIpcCloseMemHandle, address)

    def _on(self, device: int, function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
        """Call `function` with `device` current, as under `current`."""
        previous = self._enter(device)
        try:
            return _checked(function.__name__, *function(*arguments))
        finally:
            if previous is not None:
                rt.cudaSetDevice(previous)

    def _by_handle(
        self, device: int, handle: int, function: Callable[..., tuple[Any, ...]], *arguments: Any
    ) -> Any:
        """Like `_on`, for a copy or a call on an event, which CUDA accepts whichever GPU is current."""
        # A thread's first call creates a context on its current GPU, which may be one that we do not use.
        if handle <= _LAST_DEFAULT_STREAM or not self._thread.has_context:
            return self._on(device, function, *arguments)
        return _checked(function.__name__, *function(*arguments))

    def _enter(self, device: int) -> int | None:
        """Make `device` current, and give the device to go back to, if any."""
        previous: int = _checked("cudaGetDevice", *rt.cudaGetDevice()) if self._count > 1 else device
        if previous != device:
            _checked("cudaSetDevice", *rt.cudaSetDevice(device))
        self._thread.has_context = True
        # Going back to a GPU that is not in use would create a context there, of hundreds of megabytes.
        return previous if previous != device and _has_context(previous) else None

    def _any_in_use(self) -> int:
        """A GPU for a call that needs a context but no particular one."""
        current: int = _checked("cudaGetDevice", *rt.cudaGetDevice())
        return next(filter(_has_context, (current, *range(self._count))), current)


def _checked(name: str, status: int, *values: Any) -> Any:
    """The values that a runtime call gave, or its status as an exception."""
    if not status:
        return values[0] if len(values) == 1 else values
    rt.cudaGetLastError()  # Or the next call would report this failure again.
    text = rt.cudaGetErrorString(status)[1].decode()
    if status == rt.cudaError_t.cudaErrorMemoryAllocation:
        raise DeviceOutOfMemoryError(f"{name}: {text}. Free some of the GPU's memory, or use another GPU.")
    raise DeviceError(f"{name} failed with CUDA error {int(status)}: {text}.")


def _checked_driver_call(name: str, status: int, *values: Any) -> Any:
    """Like `_checked`, for the driver API, whose statuses have other texts."""
    if status:
        text = (cu.cuGetErrorString(status)[1] or b"unknown error").decode()
        raise DeviceError(f"{name} failed with CUDA driver error {int(status)}: {text}.")
    return values[0] if values else None


def _has_context(device: int) -> bool:
    failed, _, active = cu.cuDevicePrimaryCtxGetState(device)
    return not failed and bool(active)


def _query_event(event: int) -> tuple[int, bool]:
    (status,) = rt.cudaEventQuery(event)
    return (0, False) if status == rt.cudaError_t.cudaErrorNotReady else (status, True)


def _abandon_capture(stream: int) -> None:
    # Ending a spoilt capture reports an error, yet frees the stream.
    failed, graph = rt.cudaStreamEndCapture(stream)
    if not failed:
        rt.cudaGraphDestroy(graph)
    rt.cudaGetLastError()


def _map_ipc(handle: Any) -> tuple[int, int, int]:
    status, address = rt.cudaIpcOpenMemHandle(handle, rt.cudaIpcMemLazyEnablePeerAccess)
    if status:
        return status, 0, 0
    failed, base, size = cu.cuMemGetAddressRange(address)
    if failed:
        rt.cudaIpcCloseMemHandle(address)
        return rt.cudaError_t.cudaErrorInvalidValue, 0, 0
    return status, int(address), int(base) + size - int(address)


@cache
def _walk_kernel() -> int:
    """A library belongs to no context, so one load serves every GPU."""
    loaded = cu.cuLibraryLoadData(kernel.PTX.encode() + b"\0", None, None, 0, None, None, 0)
    library = _checked_driver_call("cuLibraryLoadData", *loaded)
    return int(_checked_driver_call("cuLibraryGetKernel", *cu.cuLibraryGetKernel(library, kernel.NAME)))


def _launch_walk(device: int, stream: int, blocks: int, argument: bytes) -> tuple[int]:
    # On a thread that has made no other call, this is what gives the driver API a current context.
    _checked("cudaSetDevice", *rt.cudaSetDevice(device))
    value = ctypes.create_string_buffer(argument)
    arguments = (ctypes.c_void_p * 1)(ctypes.addressof(value))
    grid = blocks, 1, 1, kernel.THREADS_PER_BLOCK, 1, 1
    launched = cu.cuLaunchKernel(_walk_kernel(), *grid, 0, stream, ctypes.addressof(arguments), 0)
    _checked_driver_call("cuLaunchKernel", *launched)
    return (0,)
