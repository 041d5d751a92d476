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
from tensorbind.tools.inputs import Inputs, InputsLike, Sample, sample_for
from tensorbind.tools.overwriting import check_not_read
from tensorbind.tools.sources import Source, config_of
from tensorbind.tools.timing import check_seconds, machine_is_busy
from tensorbind.tools.tune import saving
from tensorbind.tools.tune.candidates import Candidate, NotApplicableError, candidates
from tensorbind.tools.tune.contender import LEAST_GAIN, Contender, Race, error_between, race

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
class Tuning:
    """The rates are calls per second in the final race, which took no part in choosing the winner."""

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

        final = None
        if search.best is not search.default:
            on_step("Racing the winner against the default")
            final = race(search.default, search.best, search.samples[0], 2 * share)
        if final is None or not final.decisive:
            final, winner = None, original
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
        shapes=search.samples[0].shapes(),
        generated=search.samples[0].generated,
        tolerance=search.tolerance,
        trials=trials,
        kept=[trial.name for trial in trials if trial.verdict == "kept"],
        speedup=final.ratio if final else 1.0,
        default_rate=final.holder_rate if final else None,
        tuned_rate=final.challenger_rate if final else None,
        busy_machine=busy,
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
        self._expected = self.default.results(self.samples)
        if error_between(self._expected[:1], self._expected[-1:], _LEAST_SCALE) > self.tolerance:
            raise ArgumentError(
                "The model gives different outputs for the same input, so no candidate can be checked. "
                "Export it without dropout or sampling, or raise --tolerance."
            )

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
                result = race(self.best, challenger, self.samples[0], seconds)
                verdict = self._judge(candidate, result, error)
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
    first = sample_for(default.members[0], inputs, generate=True)
    if not first.generated:
        return [first]
    given = {name: value for name, value in first.values.items() if name not in first.generated}
    again = Inputs(given, shapes=first.shapes(), lods=first.lods, seed=1)
    return [first, sample_for(default.members[0], again, generate=True)]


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
