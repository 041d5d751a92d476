"""The samples that a request stands for: one, the files of a folder, or the steps of a stream."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tensorbind.graph.inputs import is_mask
from tensorbind.graph.state_plan import StatePlan
from tensorbind.predictor import Predictor
from tensorbind.predictor.predictor import session_of
from tensorbind.tools.inputs.generating import complete
from tensorbind.tools.inputs.request import Inputs, InputsLike, Request
from tensorbind.tools.inputs.sample import Sample

STEPS = 16
"""The fewest steps over which a model with state is checked."""
MOST_SHAPES = 8

_TOKENS = re.compile(r"ids$|token|position|mask", re.IGNORECASE)


def samples_for(
    predictor: Predictor, inputs: InputsLike, *, generate: bool, steps: int = 1, steer: bool = False
) -> Iterator[Sample]:
    """Read and check `inputs`, each sample when it is needed. The predictor's own state is left alone.

    With `generate`, missing inputs are made up, which takes trial runs; `steer` allows that even for one that
    steers an If. A stream of fewer than `steps` is repeated until it has as many.
    """
    with predictor.clone() as trial:
        for stream in _streams(inputs):
            requests = (Request(trial, each) for each in stream)
            given = ((request, sample) for request in requests for sample in request.samples())
            plan = session_of(trial).state_plan
            continued = partial(_next_token, plan, itertools.count()) if plan else _Tokens(trial).continued
            for index, (request, sample, is_repeat) in enumerate(_at_least(given, steps)):
                with sample.naming_errors():
                    whole = complete(trial, request, sample, index, generate=generate, steer=steer)
                follows = index > 0 and sample.follows
                origin = whole.origin or (f"step {index + 1}" if index or steps > 1 else "")
                whole = replace(whole, follows=follows, origin=f"step {index + 1}" if is_repeat else origin)
                yield continued(whole, whole.values if is_repeat else whole.generated)


def sample_for(predictor: Predictor, inputs: InputsLike, *, generate: bool) -> Sample:
    """The first of `samples_for`."""
    return next(samples_for(predictor, inputs, generate=generate))


def one_of_each_shape(predictor: Predictor, samples: Iterable[Sample]) -> list[Sample]:
    """The samples to time. Of more than `MOST_SHAPES` from files, it picks evenly from small to large."""
    found: dict[str, Sample] = {}
    for sample in samples:
        if not (sample.follows and predictor.state_pairs()):
            found.setdefault(repr((sample.shapes(), sample.lods)), replace(sample, follows=False))
    distinct = list(found.values())
    if len(distinct) <= MOST_SHAPES or not any(sample.origin for sample in distinct):
        return distinct
    distinct.sort(key=lambda sample: sum(map(math.prod, sample.shapes().values())))
    return [distinct[round(at)] for at in np.linspace(0, len(distinct) - 1, MOST_SHAPES)]


def _streams(inputs: InputsLike) -> Iterator[list[Inputs]]:
    """Each Inputs starts from a fresh state. Dicts that follow each other are the steps of one stream."""
    items = [inputs] if isinstance(inputs, Inputs | Mapping) else list(inputs or [{}])
    for are_steps, group in itertools.groupby(items, lambda item: not isinstance(item, Inputs)):
        requests = [item if isinstance(item, Inputs) else Inputs(item) for item in group]
        yield from [requests] if are_steps else ([each] for each in requests)


def _at_least(given: Iterable[tuple[Request, Sample]], steps: int) -> Iterator[tuple[Request, Sample, bool]]:
    first: list[tuple[Request, Sample]] = []
    for request, sample in given:
        first += [(request, sample)] * (len(first) < steps)
        yield request, sample, False
    for request, sample in itertools.islice(itertools.cycle(first), steps - len(first)):
        yield request, replace(sample.without(request.state), follows=True), True


def _next_token(plan: StatePlan, steps: Iterator[int], sample: Sample, made: Iterable[str]) -> Sample:
    """Under state="auto", a later step that we make is one token, and none of what the predictor keeps."""
    if not sample.follows:
        return sample
    made, step = set(made), next(steps)
    kept = made & {*plan.made, *plan.first_only, *(piece.input for piece in plan.pieces)}
    values = {name: value for name, value in sample.values.items() if name not in kept}
    axes = {name: axis for name, axis in plan.token_axes.items() if name in values}
    if axes.keys() <= made:
        values |= {name: values[name].take([step], axis, mode="wrap") for name, axis in axes.items()}
    return replace(sample, values=values)


class _Tokens:
    """The same for pairs in a Config: beside a cache that grows, a token with its position and whole mask."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor, self._past = predictor, 0
        self._grows: bool | None = None
        self._names = [
            spec.name
            for spec in predictor.input_specs()
            if _TOKENS.search(spec.name) and "encoder" not in spec.name
            if spec.shape and len(spec.shape) == 2 and predictor.state_pairs()
        ]

    def continued(self, sample: Sample, made: Iterable[str]) -> Sample:
        arrays = {name: sample.values[name] for name in self._names if name in sample.values}
        if arrays and self._grows is None:
            self._grows = sample.grows_state(self._predictor)
        if not arrays or not self._grows:
            return sample
        past = self._past if sample.follows else 0
        length = min(array.shape[1] for array in arrays.values())
        ids = [name for name in arrays if not is_mask(name) and "position" not in name.lower()]
        made, changed = set(made) & arrays.keys(), dict[str, Any]()
        if sample.follows and ids and made == arrays.keys() and self._is_free(ids):
            changed, length = {name: arrays[name][:, [past % max(length, 1)]] for name in ids}, 1
        for name in made.difference(ids):
            rows, dtype = len(arrays[name]), arrays[name].dtype
            if not is_mask(name):
                changed[name] = np.tile(np.arange(past, past + length, dtype=dtype), (rows, 1))
            elif sample.follows and self._is_free([name]):
                changed[name] = np.ones((rows, past + length), dtype)
        self._past = past + length
        if not sample.follows:
            changed = {name: value for name, value in changed.items() if name in sample.generated}
        return replace(sample, values=sample.values | changed)

    def _is_free(self, names: list[str]) -> bool:
        specs = (spec for spec in self._predictor.input_specs() if spec.name in names)
        return not any(isinstance((spec.shape or [0, 0])[1], int) for spec in specs)
