"""A greedy search: each candidate races the best so far, and the winner races the original once more."""

import math
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from tensorbind.config import Config
from tensorbind.errors import ArgumentError, TensorbindError
from tensorbind.tools.evidence import Evidence
from tensorbind.tools.inputs import STEPS, Inputs, InputsLike, Sample, one_of_each_shape, samples_for
from tensorbind.tools.overwriting import check_not_read
from tensorbind.tools.sources import Source, config_of
from tensorbind.tools.timing import check_seconds, machine_is_busy
from tensorbind.tools.tune import saving
from tensorbind.tools.tune.candidates import Candidate, NotApplicableError, candidates
from tensorbind.tools.tune.contender import LEAST_GAIN, Contender, Race, error_between, overall, race

TOLERANCE = 1e-3
GOALS = ("latency", "throughput")
# A saturated Sigmoid gives almost zero, in steps of 6e-8, and a last-bit difference is a large share of that.
_LEAST_SCALE = 1e-3

Verdict = Literal["kept", "no gain", "within noise", "inexact", "needs tolerance", "skipped", "failed"]


@dataclass(frozen=True)
class Trial:
    """One candidate. `speedup` is over the best before it, and `error` is against the original's outputs."""

    name: str
    verdict: Verdict
    speedup: float | None = None
    error: float | None = None
    reason: str | None = None


@dataclass(frozen=True)
class Case:
    """One set of shapes. The rates are calls per second, and are equal if the default stands."""

    shapes: dict[str, list[int]]
    speedup: float
    default_rate: float
    tuned_rate: float


@dataclass(frozen=True)
class Tuning:
    """The figures are from the final race, which took no part in choosing the winner.

    `speedup` is the geometric mean over `cases`. The shapes and the rates are those of the first.
    """

    goal: str
    config: Config
    written: Path
    device: str
    shapes: dict[str, list[int]]
    generated: tuple[str, ...]
    tolerance: float
    trials: list[Trial]
    kept: list[str]
    speedup: float
    default_rate: float | None
    tuned_rate: float | None
    busy_machine: bool
    cases: list[Case]
    samples: int
    """On how many sets of inputs, or steps, the results were checked."""


def tune_model(
    source: Source,
    output: str | os.PathLike[str],
    inputs: InputsLike = None,
    *,
    goal: str = "latency",
    seconds: float = 20.0,
    tolerance: float | None = None,
    on_step: Callable[[str], None] = lambda step: None,
    overwrite: bool = True,
) -> Tuning:
    """Write the fastest Config for `inputs` to `output`, and a changed model beside it. Blocks.

    An output may move by `tolerance` times its largest magnitude. With None that is 0.001, and a lower
    precision is measured but never chosen. Timing takes about `seconds`; loading comes on top.
    Results are checked on every sample, and each shape among them is timed.

    Without `overwrite`, a numbered name is taken if `output` holds anything but tune's own unedited result
    for this model. A Config file must name a file, so a model in bytes is written beside it too.
    """
    if goal not in GOALS:
        raise ArgumentError(f"goal must be 'latency' or 'throughput', but it is {goal!r}.")
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise ArgumentError(f"tolerance must be a finite number from 0 up, but it is {tolerance}.")
    check_seconds(seconds)
    original, wanted = config_of(source), Path(output)
    output = wanted if overwrite else saving.free_destination(wanted, original)
    check_not_read(output, source, inputs)
    saving.check_destination(output)
    busy = machine_is_busy(seconds / 10)

    with ExitStack() as resources:
        folder = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="tensorbind-tune-")))
        search = _Search(original, inputs, tolerance, resources, pooled=goal == "throughput")
        place = search.default.members[0].place()
        planned = candidates(original, place, folder, pooled=search.pooled)
        share = seconds / (len(planned) + 2)
        trials = []
        for number, candidate in enumerate(planned, 1):
            on_step(f"Trying {candidate.name} ({number} of {len(planned)})")
            trials.append(search.attempt(candidate, share))

        final, races = None, []
        if search.best is not search.default:
            on_step("Racing the winner against the default")
            races = search.race(search.default, search.best, 2 * share)
            final = overall(races)
        if final is None or not final.decisive:
            final, winner = None, original
            rates = [search.default.rate(sample, share / 4 / len(search.timed)) for sample in search.timed]
            races = [Race(1.0, False, rate, rate) for rate in rates]
            doubt = "the gain did not show again in the final race"
            trials = [
                replace(t, verdict="within noise", reason=doubt) if t.verdict == "kept" else t for t in trials
            ]
        else:
            winner = search.best.config
        if search.pooled:
            # The pool that was measured, so that `serve` makes the same one.
            winner = winner.replace(pool_size=len((search.best if final else search.default).members))
        if not overwrite:  # The name may have been taken during the search.
            output = saving.free_destination(wanted, original)
        winner = saving.save(winner, output, original)

    return Tuning(
        goal=goal,
        config=winner,
        written=output,
        device=str(place),
        shapes=search.timed[0].shapes(),
        generated=search.samples[0].generated,
        tolerance=search.tolerance,
        trials=trials,
        kept=[trial.name for trial in trials if trial.verdict == "kept"],
        speedup=final.ratio if final else 1.0,
        default_rate=final.holder_rate if final else None,
        tuned_rate=final.challenger_rate if final else None,
        busy_machine=busy,
        cases=[
            Case(sample.shapes(), each.ratio, each.holder_rate, each.challenger_rate)
            for sample, each in zip(search.timed, races, strict=True)
        ],
        samples=len(search.samples),
    )


class _Search:
    """The original, the best so far, and the results that a candidate must reproduce."""

    def __init__(
        self,
        config: Config,
        inputs: InputsLike,
        tolerance: float | None,
        resources: ExitStack,
        *,
        pooled: bool,
    ) -> None:
        self.pooled = pooled
        self.tolerance = TOLERANCE if tolerance is None else tolerance
        self._allows_loss = tolerance is not None
        self._resources = resources
        self.default = self.best = resources.enter_context(Contender(config, pooled=pooled))
        self.samples = _samples(self.default, inputs)
        self.timed = one_of_each_shape(self.default.members[0], self.samples)
        self._expected = list(self.default.results(self.samples))
        if error_between(self._expected[:1], self._expected[-1:], _LEAST_SCALE) > self.tolerance:
            raise ArgumentError(
                "The model gives different outputs for the same input, so no candidate can be checked. "
                "Export it without dropout or sampling, or raise --tolerance."
            )
        telling = min(self.tolerance, TOLERANCE)
        evidence = Evidence(telling, telling * _LEAST_SCALE)
        for outputs in self._expected:
            evidence.add(outputs)
        if gap := evidence.gap(self.default.members[0], self.samples[0], self.default.run, self._add):
            raise ArgumentError(f"No candidate can be checked, because {gap}")

    def _add(self, sample: Sample) -> None:
        self.samples.append(sample)
        self._expected.insert(-1, self.default.run(sample))

    def race(self, holder: Contender, challenger: Contender, seconds: float) -> list[Race]:
        return [race(holder, challenger, sample, seconds / len(self.timed)) for sample in self.timed]

    def attempt(self, candidate: Candidate, seconds: float) -> Trial:
        """Check and race `candidate`. If it wins, it becomes the best."""
        try:
            config = candidate.apply(self.best.config)
            with ExitStack() as unless_kept:
                challenger = unless_kept.enter_context(Contender(config, pooled=self.pooled))
                if _in_effect(challenger) == _in_effect(self.best):
                    raise NotApplicableError("it changes nothing")
                floor = 0.0 if candidate.lossy else _LEAST_SCALE
                error = error_between(self._expected, challenger.results(self.samples), floor)
                if error > self.tolerance and not (candidate.lossy and math.isfinite(error)):
                    return Trial(candidate.name, "inexact", error=error)
                races = self.race(self.best, challenger, seconds)
                result = overall(races)
                verdict = self._judge(candidate, result, error)
                if verdict == "within noise" and any(each.decisive for each in races):
                    return Trial(candidate.name, "no gain", result.ratio, error, "it slows another shape")
                if verdict == "kept":
                    if self.best is not self.default:
                        self.best.close()
                    self.best = challenger
                    self._resources.enter_context(unless_kept.pop_all())
                return Trial(candidate.name, verdict, result.ratio, error)
        except NotApplicableError as reason:
            return Trial(candidate.name, "skipped", reason=str(reason))
        except TensorbindError as failure:
            return Trial(candidate.name, "failed", reason=str(failure))

    def _judge(self, candidate: Candidate, result: Race, error: float) -> Verdict:
        if not result.decisive:
            return "within noise" if result.ratio >= LEAST_GAIN else "no gain"
        if candidate.lossy and not self._allows_loss:
            return "needs tolerance"
        return "kept" if error <= self.tolerance else "inexact"


def _samples(default: Contender, inputs: InputsLike) -> list[Sample]:
    predictor = default.members[0]
    samples = list(
        samples_for(predictor, inputs, generate=True, steps=STEPS if predictor.state_pairs() else 1)
    )
    first = samples[0]
    if samples[1:] or not first.generated:
        return samples
    given = {name: value for name, value in first.values.items() if name not in first.generated}
    again = Inputs(given, shapes=first.shapes(), lods=first.lods, seed=1)
    return [first, *samples_for(predictor, again, generate=True)]


def _in_effect(contender: Contender) -> Config:
    """The Config with its defaults spelled out, and without what cannot act."""
    config, member = contender.config, contender.members[0]
    return config.replace(
        passes=tuple(member.applied_passes().applied),
        threads=contender.threads,
        pool_size=len(contender.members),
        spinning=config.spinning if contender.threads > 1 else None,
        cuda_graphs=config.cuda_graphs if member.graph_status().enabled else False,
    )
