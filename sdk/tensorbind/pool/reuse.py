"""Passing a predictor from one user to the next."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tensorbind.predictor import Predictor


@dataclass(frozen=True, slots=True)
class Prediction:
    """Work that is one `predict`. That replaces every input, so one may follow another with no clearing."""

    inputs: Mapping[str, Any]
    timeout: float | None

    def __call__(self, predictor: Predictor) -> dict[str, Any]:
        return predictor.predict(self.inputs, timeout=self.timeout)


def reset_for_reuse(predictor: Predictor) -> None:
    """Leave nothing of one user's for the next to see."""
    with predictor._guard:
        predictor._executor.reset_for_reuse()
