"""A loaded Config that can be checked and raced."""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from tensorbind.config import Config
from tensorbind.dtypes import Array
from tensorbind.graph.comparison import scaled_error
from tensorbind.pool import PredictorPool
from tensorbind.predictor import create_predictor
from tensorbind.tools.clients import predicting
from tensorbind.tools.files import flatten
from tensorbind.tools.inputs import Sample
from tensorbind.tools.timing import in_turns, take_turn

_ROUNDS = 9
LEAST_GAIN = 1.02
_LEAST_SPEED = 0.95
# The wins needed after 9, 18 and 27 rounds. An equal contender reaches each mark about once in fifty races.
_LEAST_WINS = (8, 14, 19)

Results = Iterable[dict[str, Array]]


class Contender:
    """One predictor, or with `pooled` the pool that the Config makes."""

    def __init__(self, config: Config, *, pooled: bool) -> None:
        self.config = config
        quiet = config.replace(profile=None, optimized_cache=False)
        self._owner = PredictorPool(quiet) if pooled else create_predictor(quiet)
        self.threads = self._owner.threads()
        if isinstance(self._owner, PredictorPool):
            self.members = [self._owner.retrieve(index) for index in range(len(self._owner))]
        else:
            self.members = [self._owner]

    def results(self, samples: Sequence[Sample]) -> Iterator[dict[str, Array]]:
        """Outputs for each sample and then the first again, which a CUDA graph computes by replay."""
        return map(self.run, (*samples, samples[0]))

    def run(self, sample: Sample) -> dict[str, Array]:
        return flatten(sample.run(self.members[0]))

    def rate(self, sample: Sample, seconds: float) -> float:
        """Calls per second, with a client for each member. Blocks."""
        clients = [predicting(member, sample) for member in self.members]
        take_turn(clients, seconds / 4)
        return take_turn(clients, seconds).rate

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._owner.close()


@dataclass(frozen=True)
class Race:
    """`ratio` is the challenger's speed over the holder's. `decisive` is whether it won beyond noise."""

    ratio: float
    decisive: bool
    holder_rate: float
    challenger_rate: float


def race(holder: Contender, challenger: Contender, sample: Sample, seconds: float) -> Race:
    """Time both in turns, with a client for each member. A doubtful lead gets up to twice more. Blocks."""
    sides = [[predicting(member, sample) for member in side.members] for side in (holder, challenger)]
    for clients in sides:
        take_turn(clients, seconds / _ROUNDS / 4)
    rates: list[tuple[float, float]] = []
    for least_wins in _LEAST_WINS:
        rates += [(old.rate, new.rate) for old, new in in_turns(sides, seconds, _ROUNDS)]
        ratio = statistics.median(new / old for old, new in rates)
        decisive = ratio >= LEAST_GAIN and sum(new > old for old, new in rates) >= least_wins
        if decisive or ratio < LEAST_GAIN:
            break
    return Race(ratio, decisive, *(statistics.median(side) for side in zip(*rates, strict=True)))


def overall(races: Sequence[Race]) -> Race:
    """Over several shapes, the geometric mean. To win, a challenger must win one, and lose little on any."""
    ratio = statistics.geometric_mean(each.ratio for each in races)
    decisive = any(each.decisive for each in races) and min(each.ratio for each in races) >= _LEAST_SPEED
    return (
        replace(races[0], ratio=ratio, decisive=decisive and ratio >= LEAST_GAIN) if races[1:] else races[0]
    )


def error_between(expected: Results, actual: Results, least_scale: float = 0.0) -> float:
    """The largest scaled error of any output."""
    errors = [0.0]
    for before, after in zip(expected, actual, strict=True):
        if list(before) != list(after):
            return math.inf
        errors += [scaled_error(array, after[name], least_scale) for name, array in before.items()]
    return max(errors)
