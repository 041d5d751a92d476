"""The slot of an output. It has no result of its own, and shows that of the last run to be committed."""

from typing import Any, NoReturn

from tensorbind.dtypes import Array, DataType
from tensorbind.errors import NotReadyError, ShapeError, SharingError
from tensorbind.graph.specs import TensorSpec
from tensorbind.memory.cuda.stream import Stream
from tensorbind.place import Place
from tensorbind.predictor.slot import PredictorSlot, is_oversized
from tensorbind.predictor.workspace import Workspace
from tensorbind.runtime.table import Outputs
from tensorbind.tensor.copying import copy_of, read_array
from tensorbind.tensor.lod import LoD
from tensorbind.tensor.region import Region
from tensorbind.tensor.shapes import Shape
from tensorbind.tensor.slot import Slot
from tensorbind.tensor.standalone import StandaloneSlot


def copy_of_result(result: Region, place: Place, stream: Stream | None) -> Region:
    """A copy to stand for a result. Like one, it counts its holders and is not one of them."""
    copy = copy_of(result, place, stream)
    copy.storage.track_holders()
    return copy


class _Edited(Outputs):
    """A copy of a run's outputs that handles may change. The original belongs to the table of runs."""

    lods: dict[str, LoD]


class OutputSlot(PredictorSlot):
    __slots__ = ("is_state", "numpy_dtype", "target")

    def __init__(self, spec: TensorSpec, workspace: Workspace, *, is_state: bool) -> None:
        super().__init__(spec, "Output", workspace, workspace.device)
        self.is_state = is_state
        self.numpy_dtype = self.element().dtype
        # The caller's memory that runs write to, if any.
        self.target: Region | None = None

    @property
    def region(self) -> Region | None:
        outputs = self.workspace.outputs
        return None if outputs is None else outputs.get(self.name, self.target)

    @property
    def pending(self) -> Shape | None:
        return self.target.shape if self.target else None

    @property
    def shared(self) -> bool:
        return self.target is not None

    @property
    def lod(self) -> LoD:
        outputs = self.workspace.outputs
        return () if outputs is None else outputs.lods.get(self.name, ())

    def set_lod(self, lod: LoD) -> None:
        if (outputs := self._editable()) is not None:
            outputs.lods[self.name] = lod

    def result(self) -> Any:
        """The result, which is not a holder. None for an optional output with no value."""
        guard = self.guard
        if guard.owner_thread:
            self.used_at = guard.control.runs
        else:
            guard.note_read(self)
        outputs = self.workspace.outputs
        value = None if outputs is None else outputs.get(self.name, self.target)
        if value is None and (outputs is None or not self.spec.optional):
            raise NotReadyError(
                f"{self.subject} has no result: the predictor has not run since it was set up, or its last "
                "run failed. Call run() first."
            )
        return value

    def copy_of(self, value: Any) -> Any:
        """A result, in memory that the caller owns. Blocks until it is there."""
        if value is None:
            return None
        return read_array(value, self.stream) if value.array is None else value.array.copy()

    def snapshot_of(self, value: Any, lod: LoD) -> Slot:
        """A result, as the slot of a read-only Tensor that holds it."""
        return StandaloneSlot.over(value.read_only(), self.name, lod, self.stream)

    def copy_out(self, out: Array | None) -> Any:
        return self.copy_of(self.result()) if out is None else super().copy_out(out)

    def reset(self) -> None:
        self._write_to(None)
        self.workspace.output_places.pop(self.name, None)
        self.home = self.workspace.device

    def shrink(self) -> None:
        """Move a result out of a buffer that is far too large for it."""
        region = self.region
        if region and self.target is None and not self.is_state and is_oversized(region):
            self._show(copy_of_result(region, region.place, self.stream))

    # See Note [Slots].

    def checkpoint(self) -> None:
        """Each change leaves a whole result or none, so there is nothing to roll back."""

    def roll_back(self, checkpoint: None) -> None:
        pass

    def read(self) -> Region:
        region: Region | None = self.result()
        if region is None:
            raise NotReadyError(f"{self.subject} is optional, and has no value. copy_to_cpu() gives None.")
        return region.read_only()

    def write(self) -> NoReturn:
        raise SharingError(
            f"{self.subject} is read-only, because views of a result never change. Read it with data(), "
            "or take a writable copy with copy_to_cpu()."
        )

    def prepare(self, shape: Shape, dtype: DataType) -> NoReturn:
        raise SharingError(f"{self.subject} is written by run() alone. Copy the data into an input handle.")

    def resize(self, shape: Shape) -> NoReturn:
        self.read()
        raise ShapeError(
            f"{self.subject} has {self.numel()} elements, so it cannot take shape {list(shape)}. "
            "Keep the count: an output's size is set by the run."
        )

    def adopt(self, region: Region, *, shared: bool) -> None:
        """Give the present result another shape."""
        present = self.region
        self.check_bindable(region)
        if present is None or region.nbytes != present.nbytes:
            self.resize(region.shape)
        if region.shape[:1] != present.shape[:1]:
            self.set_lod(())
        self._show(present.reshaped(region.shape).unpinned())

    def share(self, region: Region) -> None:
        if self.is_state:
            raise SharingError(f"{self.subject} is state, which swaps between buffers. Use get_state().")
        self.check_bindable(region)
        if not region.writable:
            raise SharingError(
                f"{self.subject} is written by each run, but the memory is read-only. Copy it."
            )
        self.workspace.check_overlap(self.index, region, written=True)
        self._show(None)
        self.set_lod(())
        self._write_to(region)

    def stop_sharing(self) -> None:
        if self.target is not None:
            self._leave_target(self.target.place)

    def move(self, place: Place) -> None:
        self.check_place(place)
        if self.target is not None or (self.region is not None and self.region.place != place):
            self._leave_target(place)
        self.home = self.workspace.output_places[self.name] = place

    def _leave_target(self, place: Place) -> None:
        self._show(self.region and copy_of_result(self.region, place, self.stream))
        self._write_to(None)

    def _write_to(self, target: Region | None) -> None:
        space, index = self.workspace, self.index
        key, start, size = (target.key, target.address, target.nbytes) if target else (None, 0, 0)
        # No call comes between these. See Note [Interrupts].
        self.target, space.keys[index], space.moved[index] = target, key, (start, start + size)
        if target is not None:
            space.targets[self.name] = target
        elif self.name in space.targets:
            del space.targets[self.name]

    def _show(self, region: Region | None) -> None:
        if (outputs := self._editable()) is not None:
            outputs[self.name] = region

    def _editable(self) -> _Edited | None:
        outputs = self.workspace.outputs
        if outputs is not None and not isinstance(outputs, _Edited):
            edited = _Edited(outputs)
            edited.lods = dict(outputs.lods)
            outputs = self.workspace.outputs = edited
        return outputs
