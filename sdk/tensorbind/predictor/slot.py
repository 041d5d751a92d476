"""What the slots of a predictor's inputs and outputs have in common. See Note [Slots]."""

import abc
from collections.abc import Callable
from typing import TypeVar

from tensorbind.dtypes import DataType
from tensorbind.errors import DataTypeError, DeviceError, SharingError
from tensorbind.graph.specs import TensorSpec
from tensorbind.memory.cuda.context import driver
from tensorbind.place import Place
from tensorbind.predictor.workspace import Workspace
from tensorbind.tensor.region import Region
from tensorbind.tensor.shapes import Shape
from tensorbind.tensor.slot import Slot

_Result = TypeVar("_Result")


class PredictorSlot(Slot):
    __slots__ = ("guard", "index", "spec", "subject", "used_at", "user", "workspace")
    subject: str

    def __init__(self, spec: TensorSpec, role: str, workspace: Workspace, home: Place) -> None:
        super().__init__(spec.name, spec.dtype, home, workspace.stream)
        self.spec = spec
        self.subject = f"{role} {spec.name!r}"
        self.workspace = workspace
        self.guard = workspace.guard
        self.index = workspace.add_slot(role, spec.name)
        # See Note [Turns].
        self.user, self.used_at = 0, -1

    @abc.abstractmethod
    def reset(self) -> None:
        """Forget all that a user gave it."""

    def attempt(self, action: Callable[[], _Result]) -> _Result:
        result: _Result = self.guard.call(super().attempt, action)
        return result

    def shape(self) -> Shape:
        shape = self.known_shape()
        if shape is not None:
            return shape
        return tuple(dim if isinstance(dim, int) else -1 for dim in self.spec.shape or ())

    def check_place(self, place: Place) -> None:
        if place.kind == "pinned":
            driver()  # With no GPU, fail now and not in a later run.
        if place.is_cuda and place != self.workspace.device:
            raise DeviceError(
                f"{self.subject} belongs to a predictor on {self.workspace.device}, and cannot use memory on "
                f"{place}. Copy the data instead, or create the predictor with device='{place}'."
            )

    def check_bindable(self, region: Region) -> None:
        """Refuse memory that the model could not use as it is."""
        self.check_place(region.place)
        dtype: DataType = region.dtype
        if dtype is not self.dtype:
            raise DataTypeError(
                f"{self.subject} is {self.dtype}, but the memory is {dtype}, and sharing never "
                "converts. Convert it first, or copy it with copy_from_cpu()."
            )
        if not region.is_contiguous:
            raise SharingError(
                f"{self.subject} needs contiguous memory, but this has strides {list(region.strides)}. "
                "Make it contiguous first, or copy it with copy_from_cpu()."
            )
        if region.place.is_cuda and region.address % dtype.itemsize:
            raise SharingError(
                f"{self.subject} needs device memory aligned to {dtype.itemsize} bytes, but this "
                f"starts at {region.address:#x}. Align it, or copy it with copy_from_cpu()."
            )


def is_oversized(region: Region) -> bool:
    return region.storage.capacity > 2 * region.nbytes + (64 << 10)
