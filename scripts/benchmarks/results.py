"""The JSON that `scripts/bench` writes. docs/benchmarks.json has the same form."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from scripts.benchmarks.measure import Figure

FORMAT = 1
_ORDER = (
    "passes",
    "stand_in",
    "predictor",
    "tensor",
    "ragged",
    "state",
    "generation",
    "pool",
    "batching",
    "paddle",
    "paddle_models",
    "serving",
    "ensemble",
    "sequences",
    "tune",
    "frames",
    "loading",
)


@dataclass
class SuiteResult:
    method: str
    date: str
    machine: dict[str, str]
    versions: dict[str, str]
    figures: list[Figure]


def needs_gpu(name: str) -> bool:
    return name.startswith("gpu")


def rank(name: str) -> tuple[bool, int, str]:
    """The sort key of a suite: the core first, the GPU last."""
    return needs_gpu(name), _ORDER.index(name) if name in _ORDER else len(_ORDER), name


def save(suites: Mapping[str, SuiteResult], path: Path) -> None:
    body = {name: dataclasses.asdict(suites[name]) for name in sorted(suites, key=rank)}
    # Suites may report NumPy scalars.
    text = json.dumps({"format": FORMAT, "suites": body}, indent=1, ensure_ascii=False, default=float)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text + "\n", encoding="utf-8")


def load(path: Path) -> dict[str, SuiteResult]:
    document = json.loads(path.read_text(encoding="utf-8"))
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f"{path} is not the output of scripts/bench in format {FORMAT}.")
    return {
        name: SuiteResult(**suite | {"figures": [Figure(**figure) for figure in suite["figures"]]})
        for name, suite in document["suites"].items()
    }
