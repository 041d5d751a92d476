"""The copying path: strings, sequences, maps and sparse tensors, which onnxruntime cannot bind."""

import math
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorbind.dtypes import Array, DataType
from tensorbind.errors import DataTypeError, ShapeError
from tensorbind.graph.specs import TensorSpec
from tensorbind.place import Place
from tensorbind.predictor.inputs import InputSlot
from tensorbind.predictor.outputs import OutputSlot
from tensorbind.predictor.workspace import Workspace
from tensorbind.tensor.convert import to_array
from tensorbind.tensor.lod import LoD
from tensorbind.tensor.objects import HoldsObjects, ObjectSlot, copy_of_objects
from tensorbind.tensor.region import Region
from tensorbind.tensor.shapes import Shape, ShapeLike, parse_shape
from tensorbind.tensor.slot import Slot

_ONLY_STR = frozenset([str])


class ObjectInputSlot(HoldsObjects, InputSlot):
    __slots__ = ("_value",)

    def __init__(self, spec: TensorSpec, workspace: Workspace, home: Place) -> None:
        super().__init__(spec, workspace, home)
        self._value: Any = None
        self.plain_dtype = np.dtype(object)

    def objects(self) -> Any:
        return self._value

    def copy_array(self, array: Array) -> None:
        if self.spec.kind == "tensor" and _is_plain_text(array):
            self.check_shape(array.shape)
            self.store(array.copy())
        else:
            self.store(self.accept(array))

    def share_array(self, array: Array) -> None:
        self.read()

    def copy_out(self, out: Array | None) -> Any:
        if self._value is None:
            raise self.not_filled()
        return super().copy_out(out)

    def reshape(self, shape: ShapeLike) -> None:
        """Set the shape of strings. The same number of elements keeps them."""
        if not isinstance(self._value, np.ndarray):
            super().reshape(shape)
            return
        sizes = parse_shape(shape, 1, self.subject, count=self._value.size)
        self.check_shape(sizes)
        if math.prod(sizes) == self._value.size:
            self._value = self._value.reshape(sizes)
        else:
            self.resize(sizes)

    def accept(self, data: Any) -> Any:
        data = data.copy_out(None) if isinstance(data, Slot) else data
        if self.spec.kind != "tensor":
            return _convert(data, self.spec, self.subject)
        strings = _strings(data, self.subject)
        self.check_shape(strings.shape)
        return strings

    def store(self, value: Any) -> None:
        self.guard.note_fill(self)
        # No run with objects is in the table, so any key but that of an unset input will do.
        self._value, self._pending, self.workspace.keys[self.index] = value, None, "objects"
        self.given_in_call = False

    def replace(self, region: Region | None, pending: Shape | None = None, shared: bool = False) -> None:
        self._value, self._pending, self.workspace.keys[self.index] = None, pending, None

    def feed(self) -> Any:
        return super().feed() if self._value is None else self._value


class ObjectOutputSlot(HoldsObjects, OutputSlot):
    __slots__ = ()

    @property
    def region(self) -> None:
        return None

    def objects(self) -> Any:
        return self.workspace.outputs and self.workspace.outputs.get(self.name)

    def copy_out(self, out: Array | None) -> Any:
        return copy_of_objects(self.result()) if out is None else self.read()

    copy_of = staticmethod(copy_of_objects)

    def snapshot_of(self, value: Any, lod: LoD) -> Slot:
        return ObjectSlot(self.name, self.dtype, value, lod)


def _convert(data: Any, spec: TensorSpec, subject: str) -> Any:
    """A private copy of `data`, in the one form that onnxruntime reads rightly."""
    if spec.kind == "sparse":
        return data
    if spec.kind == "map":
        return _map(data, subject)
    if not isinstance(data, list | tuple):
        raise DataTypeError(f"{subject} takes a sequence, but the data is {reprlib.repr(data)}. Pass a list.")
    if spec.dtype is None:
        return [_map(item, subject) for item in data]
    if spec.dtype is DataType.STRING:
        return [_strings(item, subject) for item in data]
    return [np.array(to_array(item, spec.dtype, subject), order="C") for item in data]


def _map(data: Any, subject: str) -> dict[Any, Any]:
    if not isinstance(data, Mapping):
        raise DataTypeError(f"{subject} takes a map, but the data is {reprlib.repr(data)}. Pass a dict.")
    return dict(data)


def _is_plain_text(array: Array) -> bool:
    """Whether an array of objects has nothing to convert or refuse."""
    items = array.ravel().tolist()
    return _ONLY_STR.issuperset(map(type, items)) and "".join(items).isascii()


def _strings(data: Any, subject: str) -> Array:
    """onnxruntime runs fixed-width strings together, and takes any other object's printed form."""
    if hasattr(data, "mask") and np.ma.is_masked(data):
        raise DataTypeError(f"{subject}: a model cannot see an array's mask. Pass data.filled(text).")
    strings = np.array(data, dtype=object, order="C")
    flat = strings.ravel()
    if _is_plain_text(strings):
        return strings
    for index, item in enumerate(flat):
        if isinstance(item, list | tuple | np.ndarray):
            raise ShapeError(f"{subject}: the strings are not rectangular. Pad the lists to one length.")
        try:
            flat[index] = str(item, "utf-8") if isinstance(item, bytes) else str.encode(item).decode()
        except (TypeError, UnicodeError):
            raise DataTypeError(
                f"{subject} takes strings, but element {index} is {reprlib.repr(item)}. "
                "Pass str, or bytes in UTF-8."
            ) from None
    return strings
