"""Refuses the empty inputs for which onnxruntime would leave an earlier run's values in a result."""

from collections.abc import Container, Mapping
from typing import Any

from tensorbind.bounded import BoundedDict
from tensorbind.errors import ShapeError
from tensorbind.tensor.region import Region
from tensorbind.tensor.shapes import Shape

_MOST_SIGNATURES = 64
# For these, an output that was zeroed before the run is the right one.
_PLAIN_SUMS = ("ConvInteger", "MatMulInteger")


class IntegerProducts:
    """For a quantised model. It is looked into only when an empty input comes. Any thread may call it."""

    def __init__(self, skeleton: bytes) -> None:
        self._skeleton: bytes | None = skeleton
        self._unwritten = BoundedDict[tuple[tuple[str, Shape], ...], list[tuple[str, str]]](_MOST_SIGNATURES)

    def check(self, feeds: Mapping[str, Any], zeroed: Container[str]) -> None:
        shapes = {name: value.shape for name, value in feeds.items() if type(value) is Region}
        empty = [name for name, shape in shapes.items() if 0 in shape]
        for operator, output in self._find(shapes) if empty else ():
            if operator not in _PLAIN_SUMS or output not in zeroed:
                raise ShapeError(
                    f"Input {empty[0]!r} is empty, so the quantised {operator} that gives {output!r} may "
                    "have an inner size of 0, for which onnxruntime computes nothing. Give the input at "
                    "least one element."
                )

    def _find(self, shapes: Mapping[str, Shape]) -> list[tuple[str, str]]:
        from tensorbind.graph.analysis import empty_products  # It imports onnx, which is slow.

        skeleton, signature = self._skeleton, tuple(shapes.items())
        if (found := self._unwritten.get(signature)) is not None:
            return found
        if skeleton is None or not empty_products.has_free_products(skeleton):
            self._skeleton = None
            return []
        self._unwritten.put(signature, found := empty_products.unwritten_products(skeleton, shapes))
        return found
