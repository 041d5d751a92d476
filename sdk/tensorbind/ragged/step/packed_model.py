"""Run a model that takes packed data and its offsets. The data is neither copied nor divided."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tensorbind.config.ragged import Ragged
from tensorbind.dtypes import Array
from tensorbind.errors import ConfigError, ShapeError
from tensorbind.graph.specs import Dim, TensorSpec
from tensorbind.place import CPU, PINNED, Place
from tensorbind.ragged.step import checks
from tensorbind.ragged.step.padded_model import RunModel
from tensorbind.tensor.buffer_pool import BufferPool
from tensorbind.tensor.lod import LoD


class PackedModel:
    def __init__(
        self, ragged: Ragged, inputs: checks.Specs, outputs: checks.Specs, place: Place, counts: Counter[str]
    ) -> None:
        self._ragged = ragged
        self._inputs = inputs
        self._made = list(ragged.made())
        for name in ragged.inputs:
            if inputs[name].shape == []:
                raise ConfigError(
                    f"ragged.inputs names {name!r}, which is a scalar. Name an input with rows."
                )
        for setting, name, _ in self._made:
            _check_made(setting, inputs[name])
        self._limits = {name: checks.length_limit(ragged, [name], inputs) for name in ragged.inputs}
        self._fills = {name: self._fit_fill(inputs[name], value) for name, value in ragged.fill.items()}
        described = [source for setting, _, source in self._made if setting == "offsets"]
        self._twins = [
            (twin, name)
            for name in ragged.inputs
            if name not in described and (twin := self._named_source(inputs[name], described))
        ]
        kept = [spec for name, spec in outputs.items() if name not in ragged.drop]
        self._sources = {spec.name: self._source_of(spec) for spec in kept}

        made = [name for _, name, _ in self._made] + list(ragged.fill)
        staging = PINNED if place.is_cuda else CPU
        self._buffers = {
            name: BufferPool(checks.element_type(inputs[name]), staging, counts) for name in made
        }
        self.buffers = list(self._buffers.values())
        self.input_specs = [
            replace(spec, ragged=True, optional=False) if name in ragged.inputs else spec
            for name, spec in inputs.items()
            if name not in made
        ]
        self.output_specs = [replace(spec, ragged=bool(self._sources[spec.name])) for spec in kept]

    def run(
        self, feeds: Mapping[str, Any], lods: Mapping[str, LoD], run_model: RunModel
    ) -> dict[str, tuple[Any, LoD]]:
        offsets = {name: np.array(lods[name][-1], np.int64) for name in self._ragged.inputs}
        count = checks.check_counts(offsets)
        for pair in self._twins:
            checks.check_same_lengths(pair, offsets)
        for name, limit in self._limits.items():
            checks.check_lengths(name, np.diff(offsets[name]), limit)

        given = dict(feeds)
        for setting, name, source in self._made:
            values = self._values(setting, name, offsets[source])
            declared = self._inputs[name].shape
            rank = values.ndim if declared is None else len(declared)
            given[name] = self._buffers[name].take((values.size, *[1] * (rank - 1)) if rank else ())
            self._inputs[name].check_shape(given[name].shape, f"Input {name!r}, which Ragged makes,")
            given[name].host()[...] = values.reshape(given[name].shape)
        for name, (alike, value) in self._fills.items():
            dims = self._inputs[name].shape
            rows = count if alike is None else int(offsets[alike][-1])
            shape = tuple(dim if isinstance(dim, int) else rows for dim in ([None] if dims is None else dims))
            given[name] = self._buffers[name].take(shape)
            given[name].host()[...] = value

        results = run_model(given)
        return {name: (results[name], self._lod_of(name, results[name], lods)) for name in self._sources}

    def _values(self, setting: str, name: str, offsets: Array) -> Array:
        lengths = np.diff(offsets)
        if setting == "lengths":
            return lengths
        if setting == "longest":
            return np.array(lengths.max())
        if setting == "positions":
            return np.asarray(
                np.arange(offsets[-1]) - (offsets[:-1] - self._ragged.first_position).repeat(lengths)
            )
        if offsets[-1] > (most := checks.largest_count(self._inputs[name], setting)):
            raise ShapeError(
                f"The sequences have {offsets[-1]} elements in all, but the offsets in {name!r} reach at "
                f"most {most}. Run fewer sequences at a time."
            )
        return offsets

    def _lod_of(self, name: str, value: Any, lods: Mapping[str, LoD]) -> LoD:
        source, shape = self._sources[name], getattr(value, "shape", ())
        lod = lods[source or self._ragged.inputs[0]]
        if source is None:
            return lod[:-1] if shape[:1] == (len(lod[-1]) - 1,) else ()
        if shape[:1] != (lod[-1][-1],):
            raise ConfigError(
                f"Output {name!r} has shape {list(shape)} for {lod[-1][-1]} elements of {source!r}, so it "
                f"has no row for each element. Add per_sequence=[{name!r}] or drop=[{name!r}] to Ragged."
            )
        return lod

    def _named_source(self, spec: TensorSpec, candidates: list[str]) -> str | None:
        """The packed input whose first axis bears the same name."""
        rows = _rows(spec)
        alike = [name for name in candidates if isinstance(rows, str) and _rows(self._inputs[name]) == rows]
        return alike[0] if alike else None

    def _source_of(self, spec: TensorSpec) -> str | None:
        """The packed input that this has a row for each element of."""
        ragged = self._ragged
        if spec.name in ragged.outputs:
            return ragged.outputs[spec.name]
        if spec.name in ragged.per_sequence or spec.kind != "tensor" or spec.shape == []:
            return None
        named = self._named_source(spec, list(ragged.inputs))
        first = ragged.inputs[0]
        # Where the model names no axis, the row count of each result checks the guess.
        return named or (first if _rows(spec) is None and _rows(self._inputs[first]) is None else None)

    def _fit_fill(self, spec: TensorSpec, value: float) -> tuple[str | None, Array]:
        if any(not isinstance(dim, int) for dim in (spec.shape or [])[1:]):
            raise ConfigError(
                f"ragged.fill cannot size {spec.name!r} {spec.shape_text}: only its first axis may be free. "
                "Remove it from fill and set it as an ordinary input."
            )
        return self._source_of(spec), checks.constant(value, spec, "fill")


def _rows(spec: TensorSpec) -> Dim:
    return spec.shape[0] if spec.shape else None


def _check_made(setting: str, spec: TensorSpec) -> None:
    single = setting == "longest"
    if spec.shape is None:
        return
    if any(dim != 1 for dim in spec.shape[1:]) or (
        _rows(spec) not in (None, 1) if single else not spec.shape
    ):
        raise ConfigError(
            f"ragged.{setting} makes {'one number' if single else 'a list of numbers'}, but {spec.name!r} "
            f"has shape {spec.shape_text}. Name the input that takes the {setting}."
        )
