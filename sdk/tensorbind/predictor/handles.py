"""Handles: the Tensors over a predictor's slots. Each stays the same object while its memory changes.

The few methods here are those of a predictor's inner loop. They take the commonest arguments straight to the
slot, and leave all others to Tensor. For the owner thread some do the work of `Guard.call` in line, since
each call is a fiftieth of a small model's run.
"""

from threading import get_ident
from typing import Any, Self

from numpy import ndarray

from tensorbind.dtypes import Array
from tensorbind.predictor.inputs import InputSlot
from tensorbind.predictor.outputs import OutputSlot
from tensorbind.tensor.region import Region
from tensorbind.tensor.shapes import ShapeLike
from tensorbind.tensor.tensor import Tensor, tensor_over


class InputHandle(Tensor):
    """A model's input. Its data stays from run to run until it is replaced.

    A `mutable_data()` view stays bound: write, run, repeat. Changing the handle's size, place or sharing
    makes the view read-only, and a write through a slice of it then fails the next run. On a CUDA predictor
    `mutable_data("cpu")` gives pinned memory that each run uploads, and `mutable_data("cuda")` gives a Tensor
    over device memory.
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
        if type(data) is not ndarray or data.dtype is not slot.plain_dtype:
            return Tensor.copy_from_cpu(self, data)
        guard, me = slot.guard, get_ident()
        if guard.owner_thread != me or guard.inside:
            return guard.call(slot.copy_array, data)
        try:
            guard.inside = me
            if data.shape != slot.host_shape:
                return slot.copy_array(data)
            slot.host[...] = data
            slot.user = me
            slot.used_at = guard.control.runs
            slot.given_in_call = False
            return None
        finally:
            guard.inside = 0

    def share_external_data(self, data: Any) -> None:
        """Alias contiguous memory of the model's type, and keep it alive. Each run reads it as it is then."""
        slot = self._input
        if type(data) is ndarray and data.dtype is slot.plain_dtype and data.flags.c_contiguous:
            slot.guard.call(slot.share_array, data)
        else:
            Tensor.share_external_data(self, data)

    def reshape(self, shape: ShapeLike) -> None:
        """Set the shape. The same number of elements keeps the data; another needs new data before a run.

        One -1 is inferred from the data. With no data yet, it waits for `copy_from_cpu`.
        """
        slot = self._input
        if type(shape) not in (tuple, list) or not slot.guard.call(slot.reshape_plainly, shape):
            Tensor.reshape(self, shape)

    def unset(self) -> None:
        """Forget the data and the LoD. An optional input or overridable initializer is then left out."""
        self._input.attempt(self._input.reset)


class OutputHandle(Tensor):
    """A model's output: the result of the last run, if that succeeded. Views of a result never change.

    After `share_external_data` each run writes its result into that memory, and the present result goes.
    `stop_sharing` copies the present result out of it. A LoD or shape that is set lasts until the next run.
    """

    _output: OutputSlot
    # Its name, if `data` may make an array straight over the buffer, whose `base` then shows all of it.
    _viewable: Any

    @classmethod
    def _over(cls, slot: OutputSlot, *, leased: bool = False) -> Self:
        handle = tensor_over(slot, cls)
        handle._output, handle._viewable = slot, None if leased or slot.is_state else slot.name
        return handle

    def copy_to_cpu(self, out: Array | None = None) -> Any:
        """Copy the result into `out`, or into a new array that the caller owns. Blocks until it is there.

        An optional output with no value gives None.
        """
        slot = self._output
        guard, me = slot.guard, get_ident()
        try:
            if out is not None or guard.owner_thread != me or guard.inside:
                return guard.call(slot.copy_out, out)
            try:
                guard.inside = me
                outputs = slot.workspace.outputs
                result = None if outputs is None else outputs.get(slot.name)
                if type(result) is not Region or result.array is None:
                    return slot.copy_out(None)
                slot.used_at = guard.control.runs
                return result.array.copy()
            finally:
                guard.inside = 0
        except MemoryError as error:
            raise slot.out_of_memory(error) from None

    def data(self) -> Array | Tensor:
        """A read-only view of the result, with no copy: an array on the host, a Tensor on CUDA.

        It keeps its memory alive, and its values never change unless that memory is the caller's own.
        An array of state is a copy.
        """
        slot = self._output
        guard, me, outputs = slot.guard, get_ident(), slot.workspace.outputs
        result = None if outputs is None else outputs.get(self._viewable)
        # From here the pin keeps any run from writing to the buffer, so this needs no turn inside the guard.
        pin = result.storage.pin if type(result) is Region else None
        if type(pin) is not ndarray or guard.owner_thread != me or guard.inside:
            return Tensor.data(self)
        slot.used_at = guard.control.runs
        return ndarray(result.shape, slot.numpy_dtype, pin, result.offset)  # type: ignore[union-attr]
