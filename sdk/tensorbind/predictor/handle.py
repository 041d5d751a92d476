"""What input and output handles share: a Tensor whose methods run under its predictor's guard."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

from tensorbind.dtypes import DataType
from tensorbind.errors import DataTypeError, DeviceError, SharingError
from tensorbind.graph.specs import TensorSpec
from tensorbind.memory.cuda.context import driver
from tensorbind.memory.cuda.stream import Stream
from tensorbind.place import Place
from tensorbind.predictor.guard import Guard
from tensorbind.tensor import Tensor
from tensorbind.tensor.region import Region
from tensorbind.tensor.shapes import Shape

_Method = TypeVar("_Method", bound=Callable[..., Any])

_DESCRIPTIONS = {
    "dtype",
    "is_shared",
    "layout",
    "lod",
    "name",
    "nbytes",
    "place",
    "rank",
    "storage_shape",
    "type",
}
_GUARDED_PROTOCOLS = {"__array__", "__copy__", "__dlpack__", "__getitem__", "__reduce_ex__", "__setitem__"}


def exclusive(method: _Method) -> _Method:
    """Run a handle's method under the guard, and let the handle see what escapes."""

    @functools.wraps(method)
    def guarded(self: "Handle", /, *arguments: Any, **options: Any) -> Any:
        with self._guard:
            result = method(self, *arguments, **options)
            if result is not None:
                self._note_escape(result)
            return result

    return cast(_Method, guarded)


class Handle(Tensor):
    """A Tensor that a predictor owns. It stays the same object while its memory changes."""

    _role = "Handle"

    def __init__(self, spec: TensorSpec, guard: Guard, device: Place, stream: Stream | None) -> None:
        super().__init__(None, spec.dtype, device, name=spec.name)
        self._spec = spec
        self._element = spec.dtype or DataType.FLOAT32
        self._guard = guard
        self._device = device
        self._stream = stream
        # The thread that last filled or read it, and the count of runs then. See Note [Turns].
        self._user = 0
        self._used_at = -1
        # Whether its data came with `run` or `predict`, and so is for that call alone.
        self._given_in_call = False
        guard.handles[id(self)] = self

    def shape(self) -> list[int]:
        """The shape of the data. With none, the declared shape, with -1 for each size that may vary."""
        return list(self._expected_shape())

    def numel(self) -> int:
        shape = self._known_shape()
        return 0 if shape is None or -1 in shape else math.prod(shape)

    @property
    def _subject(self) -> str:
        return f"{self._role} {self._name!r}"

    def _expected_shape(self) -> Shape:
        shape = self._known_shape()
        if shape is not None:
            return shape
        return tuple(dim if isinstance(dim, int) else -1 for dim in self._spec.shape or ())

    def _note_escape(self, result: Any) -> None:
        """Called with whatever a public method returns."""

    def _release(self) -> None:
        """Let go of all memory."""
        self._region, self._pending, self._shared, self._lod = None, None, False, ()

    def _check_place(self, place: Place) -> None:
        if place.kind == "pinned":
            driver()  # With no GPU, fail now and not in a later run.
        if place.is_cuda and place != self._device:
            raise DeviceError(
                f"{self._subject} belongs to a predictor on {self._device}, and cannot use memory on "
                f"{place}. Copy the data instead, or create the predictor with device='{place}'."
            )

    def _check_bindable(self, region: Region) -> None:
        """Refuse memory that the model could not use as it is."""
        self._check_place(region.place)
        if region.dtype is not self._dtype:
            raise DataTypeError(
                f"{self._subject} is {self._dtype}, but the memory is {region.dtype}, and sharing never "
                "converts. Convert it first, or copy it with copy_from_cpu()."
            )
        if not region.is_contiguous:
            raise SharingError(
                f"{self._subject} needs contiguous memory, but this has strides {list(region.strides)}. "
                "Make it contiguous first, or copy it with copy_from_cpu()."
            )
        if region.place.is_cuda and region.address % region.dtype.itemsize:
            raise SharingError(
                f"{self._subject} needs device memory aligned to {region.dtype.itemsize} bytes, but this "
                f"starts at {region.address:#x}. Align it, or copy it with copy_from_cpu()."
            )

    def _written_region(self) -> Region | None:
        """The caller's memory that runs write to, if any."""
        return None

    def _bound_region(self) -> Region | None:
        """The memory that the next run reads or writes, if it is already chosen."""
        return self._region

    def _check_overlap(self, region: Region, *, written: bool) -> None:
        for other in list(self._guard.handles.values()):
            theirs = other._bound_region() if written else other._written_region()
            if other is not self and theirs is not None and region.overlaps(theirs):
                raise SharingError(
                    f"{self._subject}: the memory overlaps that of {other._role.lower()} {other._name!r}, "
                    "and the model would overwrite values that it still needs. Give each its own buffer."
                )


def _guard_inherited_methods() -> None:
    for name in dir(Tensor):
        method = inspect.getattr_static(Tensor, name)
        public = name in _GUARDED_PROTOCOLS or not name.startswith("_")
        if public and inspect.isfunction(method) and name not in _DESCRIPTIONS and name not in vars(Handle):
            setattr(Handle, name, exclusive(method))


_guard_inherited_methods()
