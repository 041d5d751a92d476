"""The slot of an input that `Config.inputs` describes. The graph converts its data, so nothing else may."""

from typing import Any

import numpy as np

from tensorbind.config import InputFormat
from tensorbind.dtypes import DataType
from tensorbind.errors import DataTypeError, ShapeError
from tensorbind.graph.specs import TensorSpec
from tensorbind.place import Place
from tensorbind.predictor.inputs import InputSlot
from tensorbind.predictor.workspace import Workspace
from tensorbind.tensor import borrowing
from tensorbind.tensor.convert import to_array
from tensorbind.tensor.region import Region
from tensorbind.tensor.shapes import Shape
from tensorbind.tensor.slot import Slot


class FormattedInputSlot(InputSlot):
    __slots__ = ("_given", "_layout", "_resized_axes")

    def __init__(self, spec: TensorSpec, workspace: Workspace, home: Place, given: InputFormat) -> None:
        super().__init__(spec, workspace, home)
        self.labels = self._layout = "" if spec.ragged else given.layouts()[0]
        self._given = given
        resizes = given.resize or given.letterbox
        self._resized_axes = [at for at, axis in enumerate(self._layout) if resizes and axis in "HW"]

    def accept(self, data: Any) -> Any:
        if isinstance(data, Slot):
            self._check_tensor(data)
        elif type(data) is not np.ndarray and borrowing.is_on_device(data):
            region = borrowing.borrow(data, self.stream, self.subject)
            self._check_type(region.dtype, region.shape)
        else:
            array = to_array(data, None, self.subject)
            # Python's integers have no width of their own.
            if not (isinstance(data, list | tuple | int) and _holds_python_integers(data, array)):
                self._check_type(DataType.of(array.dtype), array.shape)
                data = array
        return super().accept(data)

    def borrow(self, data: Any) -> Region:
        if isinstance(data, Slot):
            self._check_tensor(data)
        return super().borrow(data)

    def check_bindable(self, region: Region) -> None:
        self._check_type(region.dtype, region.shape)
        super().check_bindable(region)

    def check_shape(self, shape: Shape) -> None:
        try:
            super().check_shape(shape)
        except ShapeError as error:
            raise ShapeError(f"{error} It is declared as {self._declared()}.") from None
        if any(shape[axis] == 0 for axis in self._resized_axes):
            raise ShapeError(
                f"{self.subject} is resized, but a frame of shape {list(shape)} has no pixels. Skip it."
            )

    def _check_tensor(self, tensor: Slot) -> None:
        self._check_type(tensor.element(), tensor.shape())
        labels = tensor.known_labels().upper()
        if labels and self._layout and labels != self._layout:
            raise ShapeError(
                f"{self.subject} is declared as {self._declared()}, but the Tensor is {labels}, shape "
                f"{list(tensor.shape())}. Give it in that layout, or change `layout` in the Config's inputs."
            )

    def _check_type(self, dtype: DataType, shape: Shape) -> None:
        check_type(self.spec, self._given, dtype, shape)

    def _declared(self) -> str:
        return _declared(self.spec, self._given)


def check_type(spec: TensorSpec, given: InputFormat, dtype: DataType, shape: Shape) -> None:
    """Integers of another width have another full scale, so even a harmless conversion is refused."""
    if spec.dtype and dtype is not spec.dtype and not dtype.kind == spec.dtype.kind == "float":
        raise DataTypeError(
            f"Input {spec.name!r} is declared as {_declared(spec, given)}, but the data is {dtype} of shape "
            f"{list(shape)}. The model converts and scales it, so give the raw data, or change `dtype` "
            "in the Config's inputs."
        )


def _declared(spec: TensorSpec, given: InputFormat) -> str:
    return " ".join(filter(None, (str(spec.dtype), given.layouts()[0], spec.shape_text)))


def _holds_python_integers(data: Any, array: Any) -> bool:
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return not array.size or (type(data) is int and array.dtype.kind in "iu")
