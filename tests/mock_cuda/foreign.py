"""Other libraries' tensors on the mock, each with the habits of the real one. Only a card runs those."""

import threading
from contextlib import contextmanager

import numpy as np

from tensorbind.place import Place
from tensorbind.tensor import Tensor

_LEGACY_STREAM = 1
_current = threading.local()


@contextmanager
def using_stream(stream):
    """Like `with torch.cuda.stream(stream)`: it holds for this thread alone."""
    _current.stream = stream
    try:
        yield
    finally:
        del _current.stream


class ForeignMemory:
    """Device memory that its library reuses once this object goes, whatever other streams do with it."""

    def __init__(self, mock, shape, dtype="float32", device=0):
        self.mock, self.shape, self.dtype = mock, shape, np.dtype(dtype)
        self.place = Place("cuda", device)
        self.default_stream = mock.create_stream(device)
        self.address = mock.allocate(max(1, int(np.prod(shape)) * self.dtype.itemsize), device)

    @property
    def stream(self):
        return getattr(_current, "stream", self.default_stream)

    def write(self, values):
        """Queue a kernel that writes `values`."""
        self.mock.queue_write(self.stream, self.address, np.full(self.shape, values, self.dtype))

    def read(self):
        """The values, after this library's own work."""
        seen = self.mock.queue_read(self.stream, self.address, self.shape, self.dtype)
        self.mock.checked(self.mock.rt.cudaStreamSynchronize(self.stream))
        return seen

    def __del__(self):
        self.write(99)
        self.mock.advance(self.stream)


class DLPackArray(ForeignMemory):
    """Like a tensor of PyTorch's."""

    def __dlpack_device__(self):
        return 2, self.place.device_id

    def __dlpack__(self, *, stream=None, **options):
        if self.mock.current_device() != self.place.device_id:
            raise BufferError("Like PyTorch, this exports only from the current device.")
        self._order(stream)
        described = Tensor.from_address(self.address, self.shape, self.dtype, self.place, owner=self)
        return described.__dlpack__(stream=-1, **options)

    def _order(self, stream):
        if stream != -1:
            self._make_wait(stream or _LEGACY_STREAM)

    def _make_wait(self, stream):
        rt, checked = self.mock.rt, self.mock.checked
        event = checked(rt.cudaEventCreate())
        checked(rt.cudaEventRecord(event, self.stream))
        checked(rt.cudaStreamWaitEvent(stream, event, 0))


class JaxLikeArray(DLPackArray):
    """It takes every number for a stream's handle, -1 too."""

    def _order(self, stream):
        self._make_wait(_LEGACY_STREAM if stream is None else stream % 2**64)


class TensorFlowLikeArray(DLPackArray):
    """It takes no stream, and blocks instead."""

    def _order(self, stream):
        if stream is not None:
            raise RuntimeError("This tensor cannot be exported to a stream.")
        self.mock.checked(self.mock.rt.cudaStreamSynchronize(self.stream))


class InterfaceArray(ForeignMemory):
    """Like an array of CuPy's, seen through the CUDA array interface."""

    @property
    def __cuda_array_interface__(self):
        layout = {"shape": tuple(self.shape), "typestr": self.dtype.str, "strides": None}
        return {"version": 3, "data": (self.address, False), "stream": self.stream, **layout}
