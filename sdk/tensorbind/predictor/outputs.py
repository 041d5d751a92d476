"""Output handles."""

from threading import get_ident
from typing import Any

from tensorbind.dtypes import Array, DataType
from tensorbind.errors import NotReadyError, ShapeError, SharingError
from tensorbind.graph.specs import TensorSpec
from tensorbind.memory.cuda.stream import Stream
from tensorbind.place import Place
from tensorbind.predictor.guard import Guard
from tensorbind.predictor.handle import Handle, exclusive
from tensorbind.predictor.inputs import is_oversized
from tensorbind.tensor import Tensor
from tensorbind.tensor.copying import copy_of, read_array
from tensorbind.tensor.lod import LoD, LoDLike
from tensorbind.tensor.region import Region
from tensorbind.tensor.shapes import Shape


class OutputHandle(Handle):
    """A model's output: the result of the last run, if that succeeded. Views of a result never change."""

    _role = "Output"

    def __init__(self, spec: TensorSpec, guard: Guard, device: Place, stream: Stream | None) -> None:
        super().__init__(spec, guard, device, stream)
        self._target: Region | None = None
        self._is_state = False
        # The result as an array, on ordinary host memory. It does not count as a holder.
        self._host: Array | None = None

    def copy_to_cpu(self, out: Array | None = None) -> Any:
        """Copy the result into `out`, or into a new array that the caller owns. Blocks until it is there.

        An optional output with no value gives None.
        """
        guard = self._guard
        if out is None and guard.acquire(False):  # See Note [Fast paths].
            try:
                if self._host is not None and guard.owner_thread == get_ident() and guard.has_result:
                    self._used_at = guard.control.runs
                    return self._host.copy()
            finally:
                guard.release()
        with guard:
            if out is not None:
                return super().copy_to_cpu(out)
            self._begin_read()
            return self._copy()

    def data(self) -> Array | Tensor:
        """A read-only view of the result, with no copy: an array on the host, a Tensor on CUDA.

        It keeps its memory alive, and its values never change unless that memory is the caller's own.
        """
        with self._guard:
            region = self._region
            if region is None or region.place.kind != "cpu":
                return self._view_of(self._read())
            self._begin_read()
            return region.over(region.storage.as_bytes(writable=False), region.dtype.dtype)

    @exclusive
    def set_lod(self, lod: LoDLike) -> None:
        """Divide this result's rows into sequences. The next run replaces the LoD."""
        super().set_lod(lod)
        self._guard.steady = None

    @exclusive
    def share_external_data(self, data: Any) -> None:
        """Have each run write its result into this memory, which is kept alive. The present result goes."""
        region = self._borrow(data)
        self._check_target(region)
        self._target, self._shared = region, True
        self._deliver(None)
        self._guard.steady = None

    @exclusive
    def stop_sharing(self) -> None:
        """Stop writing results to the caller's memory. The present result, if any, is copied out of it."""
        if self._target is not None:
            self._leave_target(self._target.place)

    def _begin_read(self) -> None:
        self._guard.note_read(self)
        if not self._guard.has_result or (self._region is None and not self._spec.optional):
            raise NotReadyError(
                f"{self._subject} has no result: the predictor has not run since it was set up, or its last "
                "run failed. Call run() first."
            )

    def _copy(self) -> Any:
        """The result in memory that the caller owns."""
        if self._region is None:
            return None
        if self._region.place.kind == "cpu":
            self._host = self._region.host()
        return read_array(self._region, self._stream)

    def _snapshot(self) -> Tensor | None:
        """The result as a read-only Tensor that holds it."""
        if self._region is None:
            return None
        return self._over(self._region.read_only(), self._name, self._lod, self._stream)

    def _deliver(self, result: Any, lod: LoD = ()) -> None:
        if self._place is not self._device and self._target is None and result is not None:
            result = copy_of(result, self._place or self._device, self._stream)
            self._guard.steady = None
        self._region, self._lod, self._host = result, lod, None

    def _show(self, result: Region) -> None:
        self._region, self._host = result, result.host()

    def _read(self) -> Region:
        self._begin_read()
        if self._region is None:
            raise NotReadyError(f"{self._subject} is optional, and has no value. copy_to_cpu() gives None.")
        # A Region of its own, so that the Storage's count alone tells whether the result is held.
        return self._region.read_only()

    def _write(self) -> Region:
        raise SharingError(
            f"{self._subject} is read-only, because views of a result never change. Read it with data(), "
            "or take a writable copy with copy_to_cpu()."
        )

    def _prepare(self, shape: Shape, dtype: DataType) -> Region:
        raise SharingError(f"{self._subject} is written by run() alone. Copy the data into an input handle.")

    def _resize(self, shape: Shape) -> None:
        self._read()
        raise ShapeError(
            f"{self._subject} has {self.numel()} elements, so it cannot take shape {list(shape)}. "
            "Keep the count: an output's size is set by the run."
        )

    def _adopt(self, region: Region, *, shared: bool) -> None:
        """Give the present result another shape. Sharing does not come this way."""
        present = self._region
        self._check_bindable(region)
        if present is None or region.nbytes != present.nbytes:
            self._resize(region.shape)
        else:
            self._lod = self._lod if region.shape[:1] == present.shape[:1] else ()
            self._region, self._host = present.reshaped(region.shape), None
            self._guard.steady = None

    def _check_target(self, region: Region) -> None:
        if self._is_state:
            raise SharingError(f"{self._subject} is state, which swaps between buffers. Use get_state().")
        self._check_bindable(region)
        if not region.writable:
            raise SharingError(
                f"{self._subject} is written by each run, but the memory is read-only. Copy it."
            )
        self._check_overlap(region, written=True)

    def _move(self, place: Place) -> None:
        self._check_place(place)
        if self._target is not None or (self._region is not None and self._region.place != place):
            self._leave_target(place)
        self._place = self._device if place == self._device else place
        self._guard.steady = None

    def _leave_target(self, place: Place) -> None:
        self._region = self._region and copy_of(self._region, place, self._stream)
        self._target, self._shared, self._host = None, False, None
        self._guard.steady = None

    def _known_shape(self) -> Shape | None:
        region = self._region or self._target
        return region.shape if region else None

    def _written_region(self) -> Region | None:
        return self._target

    _bound_region = _written_region

    def _shrink(self) -> None:
        """Move a result out of a buffer that is far too large for it."""
        if self._region and self._target is None and not self._is_state and is_oversized(self._region):
            self._leave_target(self._region.place)

    def _release(self) -> None:
        super()._release()
        self._target = self._host = None
