"""Timing in turns, and the report that suites write their figures to."""

import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tests import mock_cuda

# On the mock CUDA libraries the GPU suites are only rehearsed, since a time from there means nothing.
REHEARSAL = mock_cuda.ACTIVE
# One second, in each unit of time.
SECOND = {"s": 1.0, "ms": 1e3, "µs": 1e6, "ns": 1e9}


def in_turns(
    contenders: Mapping[str, Callable[[], object]], *, rounds: int = 21, calls: int = 1, pause: float = 0.0
) -> dict[str, float]:
    """Median seconds per call of each contender, after one untimed round.

    Each round times `calls` calls of every contender, and the order rotates, so drift in the machine's
    speed falls on all alike. It is also reversed, so that none always follows the same one. `pause` lets
    one contender's spinning threads go idle before the next starts.
    """
    names = list(contenders)
    rounds, calls = (1, 1) if REHEARSAL else (rounds, calls)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds + 1):
        laps, first = divmod(turn, len(names))
        for name in (names[first:] + names[:first])[:: (-1) ** laps]:
            work = contenders[name]
            time.sleep(pause)
            start = time.perf_counter()
            for _ in range(calls):
                work()
            samples[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def in_short_turns(
    contenders: Mapping[str, Callable[[Any], object]],
    items: Sequence[Any],
    *,
    turn: int,
    passes: int,
    pause: float,
) -> dict[str, float]:
    """Like `in_turns`, for a stream that takes seconds: long enough for the machine's speed to drift.

    Each contender gets every item in order, `turn` items at a time. Gives the mean of the items' medians.
    """
    names = list(contenders)
    samples: dict[str, list[list[float]]] = {name: [[] for _ in items] for name in names}
    for number in range(passes + 1):
        for count, start in enumerate(range(0, len(items), turn), number):
            first = count % len(names)
            for name in names[first:] + names[:first]:
                time.sleep(pause)
                for index in range(start, min(start + turn, len(items))):
                    began = time.perf_counter()
                    contenders[name](items[index])
                    samples[name][index].append(time.perf_counter() - began)
    return {
        name: statistics.fmean(statistics.median(t[1:]) for t in times) for name, times in samples.items()
    }


def resident_mib() -> float:
    """This process's resident memory."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20


@dataclass
class Figure:
    """One measured value, with its target if it has one."""

    work: str
    measure: str
    value: float
    at_most: float | None
    at_least: float | None
    unit: str
    readings: dict[str, float]

    @property
    def met(self) -> bool:
        return (self.at_most is None or self.value <= self.at_most) and (
            self.at_least is None or self.value >= self.at_least
        )

    @property
    def target(self) -> str:
        if self.at_most is not None:
            return f"at most {self.at_most:g}"
        return "" if self.at_least is None else f"at least {self.at_least:g}"

    @property
    def details(self) -> str:
        listed = ", ".join(f"{name} {rounded(value)}" for name, value in self.readings.items())
        return f"{listed} ({self.unit})" if listed and self.unit else listed


@dataclass
class Report:
    figures: list[Figure] = field(default_factory=list)
    on_add: Callable[[], object] = lambda: None

    def add(
        self,
        work: str,
        measure: str,
        value: float,
        *,
        at_most: float | None = None,
        at_least: float | None = None,
        unit: str = "",
        readings: Mapping[str, float] | None = None,
    ) -> None:
        """Record `value`. `measure` says what it is, and `readings` are the raw figures, in `unit`."""
        figure = Figure(work, measure, value, at_most, at_least, unit, dict(readings or {}))
        self.figures.append(figure)
        if REHEARSAL:
            print(f"{work}: {measure}: rehearsed", flush=True)
            return
        self.on_add()
        verdict = f" [{figure.target}: {'met' if figure.met else 'MISSED'}]" if figure.target else ""
        print(f"{work}: {measure} = {rounded(value)}{verdict}  {figure.details}", flush=True)


def scaled(seconds: Mapping[str, float], unit: str) -> dict[str, float]:
    """Times in seconds, converted to "s", "ms", "µs" or "ns"."""
    return {name: value * SECOND[unit] for name, value in seconds.items()}


def rounded(value: float) -> str:
    """Three significant digits, or a whole number."""
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"
