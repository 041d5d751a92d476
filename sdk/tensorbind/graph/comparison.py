"""How far one array is from another."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorbind.dtypes import Array


@dataclass(frozen=True)
class Difference:
    """One output on both sides. The errors are over the places where both values are finite."""

    name: str
    match: bool
    problem: str | None = None
    """Why they do not match."""
    mismatched: int | None = None
    total: int | None = None
    max_abs_error: float | None = None
    max_rel_error: float | None = None
    """The largest error as a share of the reference's value in the same place, where that is not zero."""
    cosine: float | None = None


def difference(
    name: str, expected: Array | None, actual: Array | None, rtol: float, atol: float
) -> Difference:
    """Floats may be off by `atol + rtol * |expected|`, and NaN matches NaN. Anything else must be equal."""
    if expected is None or actual is None:
        return Difference(
            name, False, f"missing from the {'reference' if expected is None else 'other side'}"
        )
    if expected.shape != actual.shape:
        return Difference(name, False, f"shape {list(actual.shape)}, not {list(expected.shape)}")
    kinds = {expected.dtype.kind, actual.dtype.kind}
    if "U" in kinds and len(kinds) > 1:
        return Difference(name, False, "text on one side and numbers on the other")

    shape = expected.shape
    expected, actual = expected.reshape(-1), actual.reshape(-1)
    errors: tuple[float | None, ...] = ()
    with np.errstate(all="ignore"):
        if "U" not in kinds:
            before, after = (side.astype(complex if "c" in kinds else float) for side in (expected, actual))
            errors = _errors(before, after)
        close = (
            np.isclose(after, before, rtol, atol, equal_nan=True) if kinds & {*"fc"} else expected == actual
        )
    wrong = np.flatnonzero(~close)
    problem = None
    if wrong.size:
        # argmax takes NaN for the largest.
        worst = wrong[0] if "U" in kinds else wrong[np.argmax(_distance(before[wrong], after[wrong]))]
        place = [int(index) for index in np.unravel_index(worst, shape)]
        problem = f"at {place}: {_text(actual[worst])}, not {_text(expected[worst])}"
    return Difference(name, not wrong.size, problem, wrong.size, expected.size, *errors)


def merged(earlier: Difference, later: Difference) -> Difference:
    """One output over the inputs of both: the sums, the worst errors, and the first problem."""

    def both(field: str, pick: Callable[[list[Any]], Any]) -> Any:
        values = [value for each in (earlier, later) if (value := getattr(each, field)) is not None]
        return pick(values) if values else None

    return Difference(
        earlier.name,
        earlier.match and later.match,
        earlier.problem or later.problem,
        both("mismatched", sum),
        both("total", sum),
        both("max_abs_error", max),
        both("max_rel_error", max),
        both("cosine", min),
    )


def scaled_error(expected: Array, actual: Array, least_scale: float = 0.0) -> float:
    """The largest error over the largest magnitude in `expected`, or over `least_scale` if that is more.

    It is infinite if the shapes, the infinities and NaNs, or any value that is no float differ.
    """
    if (expected.shape, expected.dtype.kind) != (actual.shape, actual.dtype.kind):
        return math.inf
    if expected.dtype.kind not in "fc":
        return 0.0 if np.array_equal(expected, actual) else math.inf
    finite = np.isfinite(expected)
    if not np.array_equal(finite, np.isfinite(actual)) or not np.array_equal(
        expected[~finite], actual[~finite], equal_nan=True
    ):
        return math.inf
    wide = np.result_type(expected, np.float64)
    error = float(_distance(expected[finite].astype(wide), actual[finite]).max(initial=0))
    scale = float(np.abs(expected[finite]).max(initial=least_scale))
    return error / scale if scale else math.inf if error else 0.0


def _distance(before: Array, after: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(np.abs(after - before))


def _errors(before: Array, after: Array) -> tuple[float, float, float | None]:
    finite = np.isfinite(before) & np.isfinite(after)
    before, after = before[finite], after[finite]
    error = _distance(before, after)
    relative = error[before != 0] / np.abs(before[before != 0])
    norms = float(np.linalg.norm(before) * np.linalg.norm(after))
    cosine = float(np.vdot(before, after).real) / norms if 0 < norms < math.inf else None
    return float(error.max(initial=0)), float(relative.max(initial=0)), cosine


def _text(value: np.generic) -> str:
    return repr(str(value)[:60]) if isinstance(value, np.str_) else str(value)
