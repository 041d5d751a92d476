"""Finds an interpreter that has Paddle, and runs models on it."""

import io
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.metadata import distributions
from typing import Any, TypeAlias

import numpy as np

from tensorbind.dtypes import Array
from tensorbind.errors import MissingDependencyError
from tensorbind.paddle.conversion.converter import CONVERTERS
from tensorbind.paddle.conversion.workers import interpreter, run_worker
from tensorbind.paddle.program.source import Source

VARIABLE = "TENSORBIND_PADDLE_PYTHON"

Python: TypeAlias = str | os.PathLike[str]


@dataclass(frozen=True)
class Data:
    array: Array
    lod: list[list[int]] = field(default_factory=list)


Named: TypeAlias = dict[str, Data]


def find_python() -> Python | None:
    """The one that the user names, or this one, or that of the converter for .json programs."""
    if chosen := os.environ.get(VARIABLE):
        return chosen
    if any(any(distributions(name=name)) for name in ("paddlepaddle", "paddlepaddle-gpu")):
        return sys.executable
    converter = CONVERTERS[".json"]
    return os.environ.get(converter.variable) or (
        converter.own_python if converter.own_python.exists() else None
    )


def run_on_paddle(
    python: Python, suffix: str, jobs: Sequence[tuple[Source, Sequence[Named]]]
) -> list[list[Named | str]]:
    """For each model and each of its samples, the outputs, or what Paddle said instead. Blocks."""
    given = {}
    for number, (source, samples) in enumerate(jobs):
        given[f"{number}{suffix}"], given[f"{number}.pdiparams"] = source.program, source.parameters or b""
        given[f"{number}.in"] = _packed(samples)
    results, arguments = [f"{number}.out" for number in range(len(jobs))], [suffix, str(len(jobs))]
    on_disk = jobs[0][0].may_reach_disk
    answer = run_worker([interpreter(python)], "on_paddle.py", arguments, given, results, on_disk=on_disk)
    if answer is None:
        raise MissingDependencyError(
            f"{os.fspath(python)} is not a Python that has Paddle. Install paddlepaddle there, "
            f"or name another with --python or {VARIABLE}."
        )
    files, log = answer
    return [
        _unpacked(file) if file else [f"it ended abruptly:{log}"] * len(samples)
        for file, (_, samples) in zip(files, jobs, strict=True)
    ]


def _packed(samples: Sequence[Named]) -> bytes:
    arrays: dict[str, Any] = {
        f"{run} {at}": data.array for run, each in enumerate(samples) for at, data in enumerate(each.values())
    }
    index = [
        [[name, f"{run} {at}", data.lod] for at, (name, data) in enumerate(sample.items())]
        for run, sample in enumerate(samples)
    ]
    file = io.BytesIO()
    np.savez(file, index=json.dumps(index), **arrays)
    return file.getvalue()


def _unpacked(file: bytes) -> list[Named | str]:
    with np.load(io.BytesIO(file)) as arrays:
        return [
            run if isinstance(run, str) else {name: Data(arrays[key], lod) for name, key, lod in run}
            for run in json.loads(str(arrays["index"]))
        ]
