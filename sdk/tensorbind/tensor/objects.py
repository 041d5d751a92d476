"""Strings, sequences and maps: values with no block of memory to view or share."""

import abc
from typing import Any, NoReturn

import numpy as np

from tensorbind.dtypes import Array, DataType
from tensorbind.errors import SharingError
from tensorbind.tensor.lod import LoD
from tensorbind.tensor.shapes import Shape
from tensorbind.tensor.slot import Slot
from tensorbind.tensor.standalone import StandaloneSlot


def copy_of_objects(value: Any) -> Any:
    """A copy that shares nothing that can change."""
    if type(value) is list:
        if value and type(value[0]) is dict:  # The items of a sequence are all of one kind.
            return list(map(dict.copy, value))
        return [copy_of_objects(item) for item in value]
    return value.copy() if type(value) is np.ndarray or type(value) is dict else value


class HoldsObjects(Slot):
    """Put it before another kind of slot. It can be copied in and out, and refuses all else."""

    __slots__ = ()

    @abc.abstractmethod
    def objects(self) -> Any:
        """The value, with no copy, or None."""

    def known_shape(self) -> Shape | None:
        value = self.objects()
        if isinstance(value, np.ndarray):
            return tuple(value.shape)
        return (len(value),) if isinstance(value, list | dict) else self.pending

    def copy_out(self, out: Array | None) -> Any:
        return copy_of_objects(self.objects()) if out is None else self.read()

    def as_array(self, dtype: Any, copy: bool | None) -> Array:
        if copy is False or self.dtype is not DataType.STRING:
            self.read()
        return np.asarray(self.copy_out(None), dtype)

    def read(self, *_: Any, **__: Any) -> NoReturn:
        raise SharingError(
            f"{self.subject} holds Python objects, which cannot be viewed or shared. "
            "Use copy_from_cpu() and copy_to_cpu()."
        )

    write = prepare = adopt = borrow = move = read


class ObjectSlot(HoldsObjects, StandaloneSlot):
    __slots__ = ("_value",)

    def __init__(self, name: str, dtype: DataType | None, value: Any, lod: LoD) -> None:
        super().__init__(name, dtype, None, None)
        self._value, self.lod = value, lod

    def objects(self) -> Any:
        return self._value

    def has_lasting_memory(self) -> bool:
        return False
