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
from tensorbind.tensor.tensor import unwrap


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
            self.check_given(data)
        elif type(data) is not np.ndarray and borrowing.is_on_device(data):
            region = borrowing.borrow(data, self.stream, self.subject)
            check_type(self.spec, self._given, region.dtype, region.shape)
        elif isinstance(data, list | tuple | int):
            to_array(data, None, self.subject)  # It refuses what is no array.
            self.check_given(data)
        else:
            self.check_given(data := to_array(data, None, self.subject))
        return super().accept(data)

    def check_given(self, data: Any) -> None:
        check_given(self.spec, self._given, data)

    def borrow(self, data: Any) -> Region:
        if isinstance(data, Slot):
            self.check_given(data)
        return super().borrow(data)

    def check_bindable(self, region: Region) -> None:
        check_type(self.spec, self._given, region.dtype, region.shape)
        super().check_bindable(region)

    def check_shape(self, shape: Shape) -> None:
        try:
            super().check_shape(shape)
        except ShapeError as error:
            raise ShapeError(f"{error} It is declared as {_declared(self.spec, self._given)}.") from None
        if any(shape[axis] == 0 for axis in self._resized_axes):
            raise ShapeError(
                f"{self.subject} is resized, but a frame of shape {list(shape)} has no pixels. Skip it."
            )


def check_given(spec: TensorSpec, given: InputFormat, data: Any) -> None:
    """Refuse what a conversion would hide: another type, in any item of a list, or other labels."""
    if isinstance(data := unwrap(data), Slot):
        check_type(spec, given, data.element(), data.shape())
        labels, layout = data.known_labels().upper(), "" if spec.ragged else given.layouts()[0]
        if labels and layout and labels != layout:
            raise ShapeError(
                f"Input {spec.name!r} is declared as {_declared(spec, given)}, but the Tensor is {labels}, "
                f"shape {list(data.shape())}. Give it in that layout, or change `layout` in the Config's "
                "inputs."
            )
    elif isinstance(data, list | tuple | range) and len(data) and not np.isscalar(data[0]):
        for item in data:
            if type(item) is not np.ndarray or item.size:  # np.array([]) is float64.
                check_given(spec, given, item)
    elif not _holds_python_integers(data):  # Those have no width of their own.
        array = to_array(data, None, f"Input {spec.name!r}")
        check_type(spec, given, DataType.of(array.dtype), array.shape)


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


def _holds_python_integers(data: Any) -> bool:
    return {*map(type, data if isinstance(data, list | tuple | range) else [data])} <= {int}
