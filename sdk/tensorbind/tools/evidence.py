"""Whether outputs that agree show anything. Empty ones do not, nor do those that any input would give."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tensorbind.dtypes import Array, DataType
from tensorbind.errors import RunCancelledError, TensorbindError
from tensorbind.graph.comparison import difference
from tensorbind.graph.inputs import is_mask
from tensorbind.predictor import Predictor
from tensorbind.tools.inputs import Sample

Outputs = Mapping[str, Array]

_CLEARLY = 100
_REAL_INPUTS = "Give real inputs with --input, or a folder of them."


class Evidence:
    """Watches one side's outputs. The tolerances are those within which the check takes values for equal."""

    def __init__(self, rtol: float, atol: float) -> None:
        self._rtol, self._atol = rtol, atol
        self._first: Outputs | None = None
        self._names: dict[str, None] = {}
        self._filled, self._alive, self._varied = set[str](), set[str](), set[str]()

    def add(self, outputs: Outputs) -> None:
        """Note outputs that were compared."""
        self._first = outputs if self._first is None else self._first
        self._names |= dict.fromkeys(outputs)
        has_floats = any(array.dtype.kind in "fc" for array in outputs.values())
        for name, array in outputs.items():
            if array.size:
                self._filled.add(name)
                if name not in self._alive and self._is_alive(array, has_floats):
                    self._alive.add(name)
        self._note_changes(outputs)

    def gap_in_files(self) -> str | None:
        """Why a match between saved outputs shows nothing, if it does not."""
        empty = [name for name in self._names if name not in self._filled]
        gap = f"{_listed(empty)} empty on both sides." if empty else self._lifeless()
        return gap and f"{gap} Save outputs that hold values."

    def gap(
        self,
        predictor: Predictor,
        sample: Sample,
        run: Callable[[Sample], Outputs],
        check: Callable[[Sample], object],
    ) -> str | None:
        """Why a match shows nothing, if it does not. It may `run` variations of `sample` to find out.

        Outputs that a blank input gives too may only say "nothing found". Then it has the caller `check` a
        variation that gives others.
        """
        may_be_empty = {spec.name for spec in predictor.output_specs() if 0 in (spec.shape or ())}
        exempt = may_be_empty | predictor.state_pairs().keys() if self._filled else set()
        if empty := [name for name in self._names if name not in self._filled and name not in exempt]:
            rest = " Or pick the other outputs." * bool(self._filled)
            return f"{_listed(empty)} empty for every input. {_REAL_INPUTS}{rest}"
        if gap := self._lifeless():
            return f"{gap} {_REAL_INPUTS}"
        has_run = False
        for variation in () if self._alive & self._varied else _variations(sample):
            try:
                self._note_changes(run(variation))
            except RunCancelledError:
                raise
            except TensorbindError:  # Not every model takes every value.
                continue
            if self._alive & self._varied:
                if has_run:
                    check(variation)
                return None
            has_run = True
        return f"the outputs stay the same when the inputs change. {_REAL_INPUTS}" if has_run else None

    def _lifeless(self) -> str | None:
        limit = _CLEARLY * self._atol
        return None if self._alive else f"the outputs hold only NaN, zeros, or specks below {limit:g}."

    def _is_alive(self, array: Array, has_floats: bool) -> bool:
        if array.dtype.kind in "fc":
            # A map of scores with nothing in it has a few specks just above the tolerance.
            sizes = np.abs(array)
            return bool((sizes > _CLEARLY * self._atol).any() or (sizes > self._atol).mean() >= 0.5)
        # Class 0 is an answer. A count of 0 beside scores, or a map of zeros, is none.
        is_label = not has_floats and (array.ndim < 2 or array.size == len(array))
        return array.dtype.kind == "U" or is_label or bool(array.any())

    def _note_changes(self, outputs: Outputs) -> None:
        first = self._first or {}
        for name in () if self._alive & self._varied else {*first, *outputs} - self._varied:
            if not difference(name, first.get(name), outputs.get(name), self._rtol, self._atol).match:
                self._varied.add(name)


def _variations(sample: Sample) -> Iterator[Sample]:
    """Other values in the same shapes. Masks and single integers are settings, and change last."""
    arrays = {name: value for name, value in sample.values.items() if isinstance(value, np.ndarray)}
    data = [
        name
        for name, array in arrays.items()
        if not is_mask(name) and (array.size > 1 or DataType.of(array.dtype).kind == "float")
    ]
    random = np.random.default_rng(0)
    for names in filter(None, [data] if len(data) == len(arrays) else [data, list(arrays)]):
        for spread in (0, 1, 255):
            changed = {name: _varied(arrays[name], spread, random) for name in names}
            if not all(np.array_equal(value, arrays[name]) for name, value in changed.items()):
                yield replace(sample, values=sample.values | changed, follows=False, origin="varied inputs")


def _varied(array: Array, spread: int, random: np.random.Generator) -> Array:
    kind, values = DataType.of(array.dtype).kind, list[Any]()
    if kind == "string":
        values = [f"{text[::-1]} {spread}" if spread else "" for text in array.flat]
        return np.array(values, object).reshape(array.shape)
    if kind in ("float", "complex"):
        return np.asarray(random.uniform(-spread, spread, array.shape)).astype(array.dtype)
    # CUDA does not check indices, so integers stay within those that were given, or 0 and 1.
    largest = max(int(array.max(initial=0)), 1)
    drawn = random.integers(0, largest, array.shape, np.uint64, endpoint=True)
    return np.asarray(drawn if spread == 1 else np.full_like(drawn, largest * bool(spread))).astype(
        array.dtype
    )


def _listed(names: list[str]) -> str:
    return f"{', '.join(repr(name or 'output') for name in names[:10])} {'are' if names[1:] else 'is'}"
