"""The predictor's own handles, answering as Paddle's do."""

from typing import Any, NoReturn

import numpy as np

from tensorbind.errors import DataTypeError, ShapeError
from tensorbind.paddle import values
from tensorbind.paddle.config.refused import refusal
from tensorbind.paddle.enums import DataType
from tensorbind.paddle.errors import ReadOnlyError
from tensorbind.predictor import InputHandle, OutputHandle
from tensorbind.tensor import tensor as native
from tensorbind.tensor.shapes import ShapeLike, parse_shape


class Tensor(native.Tensor):
    """An input or output. It is a `tensorbind.Tensor`, so `data()` and `mutable_data()` work too."""

    def type(self) -> DataType:  # type: ignore[override]
        """The element type in Paddle's enumeration. `dtype()` gives tensorbind's."""
        try:
            return DataType[self.dtype().name]
        except KeyError:
            raise DataTypeError(
                f"{native.unwrap(self).subject} is {self.dtype()}, which Paddle has no name for. Use dtype()."
            ) from None

    def shape(self) -> list[int]:
        """The shape of the data, and `[0]` before there is any."""
        shape = native.unwrap(self).known_shape()
        return [0] if shape is None else list(shape)

    share_external_data_by_ptr_name = refusal(
        "share_external_data_by_ptr_name", "memory is shared through share_external_data()"
    )


class InputTensor(Tensor, InputHandle):
    def reshape(self, shape: ShapeLike) -> None:
        """Set the shape. One that suits neither the model nor the present data waits for `copy_from_cpu`."""
        try:
            super().reshape(shape)
        except ShapeError:
            # Paddle only records the shape, and the array that follows overrides it.
            if isinstance(shape, np.ndarray):
                shape = shape.tolist()
            if not isinstance(shape, list | tuple):
                raise
            sizes = parse_shape([1 if size == -1 else size for size in shape], 1, native.unwrap(self).subject)
            pending = tuple(-1 if asked == -1 else size for asked, size in zip(shape, sizes, strict=True))
            slot = native.unwrap(self)
            slot.attempt(lambda: slot.replace(None, pending))

    def share_external_data(self, data: Any) -> None:
        """Alias a `paddle.Tensor` or an array, and keep it alive. Never copies."""
        super().share_external_data(data)
        if values.is_paddle_tensor(data):
            self.set_lod([])


class OutputTensor(Tensor, OutputHandle):
    def copy_from_cpu(self, data: Any) -> NoReturn:
        raise ReadOnlyError(
            f"{native.unwrap(self).subject} is written by run() alone. Copy the data into an input handle."
        )
