"""Finds a model's mask, and whether the padding that it marks may be dropped. It imports `onnx` on demand."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from tensorbind.config import Config
from tensorbind.dtypes import Array
from tensorbind.errors import TensorbindError
from tensorbind.graph.comparison import scaled_error
from tensorbind.graph.inputs import guess_shapes, random_values
from tensorbind.graph.outline import may_be_random
from tensorbind.graph.specs import TensorSpec
from tensorbind.place import Place
from tensorbind.runtime.diagnose.source import skeleton
from tensorbind.runtime.model_cache import remembered
from tensorbind.runtime.model_version import Stamps

if TYPE_CHECKING:
    import onnx

# Raise it when the proof or the trial changes, so that cached plans are made again.
_VERSION = 2
# The trial's rows have this many positions beyond the least, and are padded to the last.
_LENGTHS, _WIDTH = (1, 2, 7), 12
_LEAST_LENGTHS = 0, 32, 512
# A mask that adds a large number holds only while the values stay well below it.
_SIZES_OF_FLOATS = 8.0, 64.0, 6e4
# The graph has shown that a leak would be a gross one. A GPU's products and half precision have three digits.
_TOLERANCE, _LOOSE_TOLERANCE = 1e-3, 1e-2
_HAS_LENGTH = "output {!r} has a length axis, which needs unpad=True"


class Masked(Protocol):
    """A loaded model, and the version of its files."""

    config: Config
    version: Stamps
    place: Place
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]

    @property
    def graph(self) -> "onnx.ModelProto | None": ...

    def run_arrays(self, feeds: dict[str, Array]) -> Mapping[str, Any]: ...


@dataclass(frozen=True)
class MaskPlan:
    mask: str
    padded: dict[str, int]
    """The inputs that have the mask's length, each with that axis."""
    rows: list[str]
    """The inputs that have the batch first. Every run gets the others whole."""
    joins: bool
    """False if the batch is fixed at one row."""
    outputs: dict[str, int | None] = field(default_factory=dict)
    """Those that stay the same, each with its length axis, if it has one."""
    obstacles: dict[str, str] = field(default_factory=dict)
    """For each other output, why not."""
    largest: float = 0.0
    """The size of floats in the inputs up to which the mask was seen to hold."""
    tried: list[str] = field(default_factory=list)
    """The inputs with which it was seen to. It may not hold for other weights, or an optional input."""
    nodes: int = 0
    weights: int = 0

    def obstacle(self, name: str, *, zeroes: bool) -> str | None:
        """Why this output keeps its padding. `zeroes` allows those whose padded positions would become 0."""
        if name in self.outputs and (zeroes or self.outputs[name] is None):
            return None
        return self.obstacles.get(name, _HAS_LENGTH.format(name))

    def cut(self, feeds: Mapping[str, Any], rows: Array, width: int) -> dict[str, Any]:
        """The inputs of a run of these rows at this width, copied."""
        part = dict(feeds)
        for name in self.rows:
            array = feeds[name][up_to(self.padded.get(name), width)]
            part[name] = np.ascontiguousarray(array[rows])
        return part


def up_to(axis: int | None, end: int) -> Any:
    """The index of the first positions along an axis, or of all if there is none."""
    return ... if axis is None else (*[slice(None)] * axis, slice(end))


def is_mask(spec: TensorSpec) -> bool:
    """Whether an input may be a mask whose length is free."""
    match spec.shape:
        case [str() | None | 1, str() | None] if "mask" in spec.name.lower():
            return spec.is_bindable and not spec.optional
    return False


def plan_mask(loaded: Masked, *, zeroes: bool, needs: Callable[[Iterator[bool]], bool]) -> MaskPlan:
    """For a model with a mask. Unless the plan is cached, this reads the graph and runs the model.

    It does neither if the declared shapes show that too few outputs, as `needs` counts, are of any use.
    """
    first = (guesses := list(_guesses(loaded.inputs)))[0]
    lengths = {(s.shape or [])[first.padded[s.name]] for s in loaded.inputs if s.name in first.padded} - {
        None
    }
    # An embedder is known by its declared shapes, at no cost.
    plain = {spec.name: lengths.isdisjoint(spec.shape or ()) for spec in loaded.outputs}
    if not zeroes and not needs(iter(plain.values())):
        named = next(name for name in plain if not plain[name])
        return replace(first, obstacles=dict.fromkeys(plain, _HAS_LENGTH.format(named)))
    config = loaded.config
    facts = "mask", _VERSION, guesses, loaded.place.kind, config.inputs, config.outputs, config.cuda.float16
    return MaskPlan(**remembered(config, loaded.version, facts, lambda: asdict(_examined(loaded, guesses))))


def _guesses(inputs: Sequence[TensorSpec]) -> Iterator[MaskPlan]:
    """Each run checks the shapes that a plan rests on, so a wrong guess only loses speed."""
    shapes = {spec.name: spec.shape for spec in inputs if spec.shape and not spec.optional}
    for mask in (spec.name for spec in inputs if is_mask(spec)):
        batch, length = shapes[mask]
        joins = batch != 1
        rows = [n for n, dims in shapes.items() if (type(dims[0]) is not int if joins else dims[0] == 1)]
        free = {name: 1 for name in rows if [type(dim) is int for dim in shapes[name][1:2]] == [False]}
        named = {
            name: shapes[name].index(length, 1) for name in rows if length and length in shapes[name][1:]
        }
        # Not every exporter gives one axis the same name in each input.
        for padded in [named] * (len(named) > 1 and named != free) + [free]:
            yield MaskPlan(mask, padded, rows, joins)


def _examined(loaded: Masked, guesses: list[MaskPlan]) -> MaskPlan:
    from tensorbind.graph.analysis.masks import size_of_work, unchanged_outputs
    from tensorbind.graph.analysis.rows import UNREADABLE

    def refused(reason: str) -> MaskPlan:
        return replace(guesses[0], obstacles={spec.name: reason for spec in loaded.outputs})

    if (model := loaded.graph) is None:
        return refused(UNREADABLE)
    for spec in (*loaded.inputs, *loaded.outputs):
        if not spec.is_bindable or spec.dtype is None or spec.dtype.is_extended:
            return refused(f"{spec.name!r} is not a tensor of NumPy's own numbers")
    plans, picked = [], [n for n, how in (loaded.config.outputs or {}).items() if how in ("first", "last")]
    for plan in guesses:
        outputs, obstacles = unchanged_outputs(
            model, plan.mask, plan.padded, plan.rows, picked, joins=plan.joins
        )
        plans.append(replace(plan, outputs=outputs, obstacles=obstacles))
        if not obstacles:
            break
    if not (plan := max(plans, key=lambda each: len(each.outputs))).outputs:
        return plan
    if plan.obstacles and may_be_random(skeleton(loaded.config.model)):  # Every run computes every output.
        return refused("more runs would use up its random numbers")
    if not (largest := _Trial(plan, loaded).largest_masked()):
        return refused("its mask was not seen to keep the padding out in a trial")
    nodes, weights = size_of_work(model)
    tried = [spec.name for spec in loaded.inputs if not spec.optional]
    return replace(plan, largest=largest, tried=tried, nodes=nodes, weights=weights)


class _Trial:
    """The graph shows that a mask outweighs the padding only if the values are moderate. This checks that."""

    def __init__(self, plan: MaskPlan, loaded: Masked) -> None:
        self._plan, self._loaded = plan, loaded
        self._specs = [spec for spec in loaded.inputs if not spec.optional]
        self._random = np.random.default_rng(0)

    def largest_masked(self) -> float:
        """The largest size of floats for which rows give the same with and without padding, or else 0."""
        has_floats = any(
            s.dtype and s.dtype.kind == "float" and s.name != self._plan.mask for s in self._specs
        )
        for least in _LEAST_LENGTHS:
            for vocabulary in 100, 2:
                largest = 0.0
                try:
                    for size in _SIZES_OF_FLOATS if has_floats else _SIZES_OF_FLOATS[-1:]:
                        if not all(self._agrees(least, each, vocabulary, size) for each in _LENGTHS):
                            break
                        largest = size
                except TensorbindError:  # The model refuses such inputs.
                    continue
                return largest
        return 0.0

    def _agrees(self, least: int, more: int, vocabulary: int, size: float) -> bool:
        plan, length, feeds = self._plan, least + more, {}
        shapes = guess_shapes(self._specs, {}, 4)
        for spec in self._specs:
            shape = list(shapes[spec.name])
            if spec.name in plan.padded:
                shape[plan.padded[spec.name]] = least + _WIDTH
            values = random_values(spec, shape, self._random, limit=vocabulary, low=-1)
            feeds[spec.name] = np.asarray(values * size) if values.dtype.kind == "f" else values
        feeds[plan.mask][...] = np.arange(least + _WIDTH) < length
        padded = self._loaded.run_arrays(feeds)
        alone = self._loaded.run_arrays(plan.cut(feeds, np.arange(1), length))
        for name, axis in plan.outputs.items():
            is_coarse = self._loaded.place.is_cuda or alone[name].itemsize < 4
            error = scaled_error(np.asarray(padded[name][up_to(axis, length)]), alone[name])
            if error > (_LOOSE_TOLERANCE if is_coarse else _TOLERANCE):
                return False
        return True
