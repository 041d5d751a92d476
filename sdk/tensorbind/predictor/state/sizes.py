"""The sizes that the state takes from the other inputs."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

from tensorbind.predictor.inputs import InputSlot

Find: TypeAlias = Callable[[str | None], tuple[int, str] | None]


class InputSizes:
    def __init__(self, slots: Iterable[InputSlot]) -> None:
        self._axes: dict[str | None, list[tuple[InputSlot, int]]] = {}
        for slot in slots:
            declared = slot.spec.shape or ()
            if not declared or type(declared[0]) is not int:
                self._axes.setdefault(None, []).append((slot, 0))
            for axis, dim in enumerate(declared):
                if isinstance(dim, str):
                    self._axes.setdefault(dim, []).append((slot, axis))

    def find(self, dim: str | None) -> tuple[int, str] | None:
        """The present size of a named axis, or for None of the batch, and the input that has it."""
        for slot, axis in self._axes.get(dim, ()):
            if shape := slot.known_shape():
                return abs(shape[axis]), slot.name
        return None
