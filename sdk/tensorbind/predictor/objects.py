"""The copying path: strings, sequences, maps and sparse tensors, which onnxruntime cannot bind."""

import copy
import math
import reprlib
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from tensorbind.dtypes import Array, DataType
from tensorbind.errors import DataTypeError, ShapeError, SharingError
from tensorbind.graph.specs import TensorSpec
from tensorbind.predictor.handle import exclusive
from tensorbind.predictor.inputs import InputHandle
from tensorbind.predictor.outputs import OutputHandle
from tensorbind.tensor import Tensor
from tensorbind.tensor.convert import to_array
from tensorbind.tensor.lod import LoD, check_rows
from tensorbind.tensor.shapes import Shape, ShapeLike, parse_shape


class ObjectTensor(Tensor):
    """A value with no block of memory to view or share. `copy_to_cpu` gives a copy of it."""

    _value: Any = None

    def copy_to_cpu(self, out: Array | None = None) -> Any:
        """A deep copy that the caller owns: an array of `str`, a list or a dict."""
        if out is not None:
            self._refuse()
        return _copy_of(self._value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False or self._dtype is not DataType.STRING:
            self._refuse()
        return np.asarray(self.copy_to_cpu(), dtype)

    def _known_shape(self) -> Shape | None:
        if isinstance(self._value, np.ndarray):
            return tuple(self._value.shape)
        return (len(self._value),) if isinstance(self._value, list | dict) else self._pending

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise SharingError(
            f"{self._subject} holds Python objects, which cannot be viewed or shared. "
            "Use copy_from_cpu() and copy_to_cpu()."
        )

    _read = _write = _prepare = _adopt = _borrow = _move = _refuse


class ObjectInput(ObjectTensor, InputHandle):
    def copy_to_cpu(self, out: Array | None = None) -> Any:
        with self._guard:
            if self._value is None:
                raise self._not_filled()
            return super().copy_to_cpu(out)

    @exclusive
    def reshape(self, shape: ShapeLike) -> None:
        """Set the shape of strings. The same number of elements keeps them."""
        if not isinstance(self._value, np.ndarray):
            super().reshape(shape)
            return
        sizes = parse_shape(shape, 1, self._subject, count=self._value.size)
        self._check_shape(sizes)
        if math.prod(sizes) == self._value.size:
            self._value = self._value.reshape(sizes)
        else:
            self._resize(sizes)

    def _accept(self, data: Any) -> Any:
        return _convert(data.copy_to_cpu() if isinstance(data, Tensor) else data, self._spec, self._subject)

    def _store(self, value: Any) -> None:
        self._replace(None)
        self._value = value
        self._guard.note_fill(self)

    def _replace(self, region: Any, *, shared: bool = False) -> None:
        super()._replace(None)
        self._value = None

    def _feed(self) -> Any:
        if self._value is None:
            return super()._feed()
        check_rows(self._lod, self._expected_shape(), self._subject)
        return self._value


class ObjectOutput(ObjectTensor, OutputHandle):
    def copy_to_cpu(self, out: Array | None = None) -> Any:
        with self._guard:
            self._guard.note_read(self)
            if not self._guard.has_result:
                self._begin_read()
            return super().copy_to_cpu(out)

    def _copy(self) -> Any:
        return _copy_of(self._value)

    def _snapshot(self) -> Tensor | None:
        if self._value is None:
            return None
        tensor = ObjectTensor(None, self._dtype, name=self._name)
        tensor._value, tensor._lod = self._value, self._lod
        return tensor

    def _deliver(self, result: Any, lod: LoD = ()) -> None:
        self._value, self._lod = result, lod

    def _release(self) -> None:
        super()._release()
        self._value = None


def _copy_of(value: Any) -> Any:
    if isinstance(value, list):
        return [_copy_of(item) for item in value]
    return copy.copy(value) if isinstance(value, np.ndarray | dict) else value


def _convert(data: Any, spec: TensorSpec, subject: str) -> Any:
    """A private copy of `data`, in the one form that onnxruntime reads rightly."""
    if spec.kind == "tensor":
        strings = _strings(data, subject)
        spec.check_shape(strings.shape, subject)
        return strings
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


def _strings(data: Any, subject: str) -> Array:
    """onnxruntime runs fixed-width strings together, and takes any other object's printed form."""
    if hasattr(data, "mask") and np.ma.is_masked(data):
        raise DataTypeError(f"{subject}: a model cannot see an array's mask. Pass data.filled(text).")
    strings = np.array(data, dtype=object, order="C")
    flat = strings.reshape(-1)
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
