"""Handles: the Tensors over a predictor's slots. Each stays the same object while its memory changes.

The few methods here are those of a predictor's inner loop. They take the commonest arguments straight to the
slot, and leave all others to Tensor.
"""

from typing import Any, Self

from numpy import ndarray

from tensorbind.dtypes import Array
from tensorbind.predictor.inputs import InputSlot
from tensorbind.predictor.outputs import OutputSlot
from tensorbind.tensor.shapes import ShapeLike
from tensorbind.tensor.tensor import Tensor, tensor_over


class InputHandle(Tensor):
    """A model's input. Its data stays from run to run until it is replaced.

    A `mutable_data()` view stays bound: write, run, repeat. Changing the handle's size, place or sharing
    makes the view read-only. On a CUDA predictor `mutable_data("cpu")` gives pinned memory that each run
    uploads, and `mutable_data("cuda")` gives a Tensor over device memory.
    """

    _input: InputSlot

    @classmethod
    def _over(cls, slot: InputSlot) -> Self:
        handle = tensor_over(slot, cls)
        handle._input = slot
        return handle

    def copy_from_cpu(self, data: Any) -> None:
        """Copy in any array-like and take its shape, converting the type where no value is harmed.

        It ends any sharing. `data` may be changed as soon as this returns, though on CUDA the upload may
        still be to come. Device tensors are accepted too, and stay on the device.
        """
        slot = self._input
        if type(data) is ndarray and data.dtype is slot.plain_dtype:
            slot.guard.call(slot.copy_array, data)
        else:
            super().copy_from_cpu(data)

    def share_external_data(self, data: Any) -> None:
        """Alias contiguous memory of the model's type, and keep it alive. Each run reads it as it is then."""
        slot = self._input
        if type(data) is ndarray and data.dtype is slot.plain_dtype and data.flags.c_contiguous:
            slot.guard.call(slot.share_array, data)
        else:
            super().share_external_data(data)

    def reshape(self, shape: ShapeLike) -> None:
        """Set the shape. The same number of elements keeps the data; another needs new data before a run.

        One -1 is inferred from the data. With no data yet, it waits for `copy_from_cpu`.
        """
        slot = self._input
        if type(shape) not in (tuple, list) or not slot.guard.call(slot.reshape_as_before, shape):
            super().reshape(shape)

    def unset(self) -> None:
        """Forget the data and the LoD. An optional input or overridable initializer is then left out."""
        self._input.attempt(self._input.reset)


class OutputHandle(Tensor):
    """A model's output: the result of the last run, if that succeeded. Views of a result never change.

    After `share_external_data` each run writes its result into that memory, and the present result goes.
    `stop_sharing` copies the present result out of it. A LoD or shape that is set lasts until the next run.
    """

    _output: OutputSlot

    @classmethod
    def _over(cls, slot: OutputSlot) -> Self:
        handle = tensor_over(slot, cls)
        handle._output = slot
        return handle

    def copy_to_cpu(self, out: Array | None = None) -> Any:
        """Copy the result into `out`, or into a new array that the caller owns. Blocks until it is there.

        An optional output with no value gives None.
        """
        slot = self._output
        try:
            return slot.guard.call(slot.copy_out, out)
        except MemoryError as error:
            raise slot.out_of_memory(error) from None

    def data(self) -> Array | Tensor:
        """A read-only view of the result, with no copy: an array on the host, a Tensor on CUDA.

        It keeps its memory alive, and its values never change unless that memory is the caller's own.
        """
        slot = self._output
        view = slot.guard.call(slot.host_view, None)
        return super().data() if view is None else view
