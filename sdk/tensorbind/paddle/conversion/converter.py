"""Runs paddle2onnx in a subprocess, because it aborts on what it cannot convert."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tensorbind.cache import cache_root
from tensorbind.errors import MissingDependencyError
from tensorbind.paddle.conversion.workers import command_line, interpreter, run_worker
from tensorbind.paddle.program.source import Source

_NEWEST_PYTHON = (3, 12)


@dataclass(frozen=True)
class Converter:
    """One major version of paddle2onnx. The two share a package name, so an environment holds only one."""

    major: str
    requirements: tuple[str, ...]

    @property
    def variable(self) -> str:
        return f"TENSORBIND_PADDLE2ONNX{self.major}_PYTHON"

    @property
    def environment(self) -> Path:
        return cache_root().absolute() / f"paddle2onnx-{self.major}"

    @property
    def own_python(self) -> Path:
        return self.environment / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

    def commands(self) -> list[list[str]]:
        """The interpreters to try, in order."""
        if chosen := os.environ.get(self.variable):
            return [interpreter(chosen)]
        return [interpreter(self.own_python)] * self.own_python.exists() + [[sys.executable]]

    def missing(self, subject: str) -> MissingDependencyError:
        has_wheels = sys.version_info[:2] <= _NEWEST_PYTHON
        steps = [["-m", "pip", "install", *self.requirements]]
        if self.major == "1" and has_wheels and not os.environ.get(self.variable):
            steps[0].insert(0, sys.executable)
            cure = "It is in tensorbind's `paddle` extra. Run:"
        else:
            steps[0].insert(0, str(self.own_python))
            steps.insert(
                0, [sys.executable if has_wheels else "python3.12", "-m", "venv", str(self.environment)]
            )
            cure = "It needs an environment of its own, on Python 3.12 or older. Run:"
        listed = "".join(f"\n  {command_line(step)}" for step in steps)
        chosen = os.environ.get(self.variable)
        other = f"Then unset {self.variable}, as {chosen} does not have it." if chosen else ""
        return MissingDependencyError(
            f"Converting {subject} needs paddle2onnx {self.major}.x. {cure}{listed}\n"
            + (other or f"Or set {self.variable} to a Python that has it.")
        )


CONVERTERS = {
    ".pdmodel": Converter("1", ("paddle2onnx==1.3.1",)),
    ".json": Converter("2", ("paddle2onnx==2.1.0", "paddlepaddle==3.1.1", "packaging", "setuptools")),
}


def to_onnx(models: Sequence[Source], suffix: str, subject: str) -> tuple[list[bytes], str]:
    """Each model as ONNX, and the converter's log. The first that fails is empty, as are those after it."""
    given: dict[str, bytes] = {}
    for number, model in enumerate(models):
        given |= {f"{number}{suffix}": model.program, f"{number}.pdiparams": model.parameters or b""}
    results, converter = [f"{number}.onnx" for number in range(len(models))], CONVERTERS[suffix]
    arguments = [converter.major, suffix, str(len(models))]
    answer = run_worker(
        converter.commands(), "to_onnx.py", arguments, given, results, on_disk=models[0].may_reach_disk
    )
    if answer is None:
        raise converter.missing(subject)
    return answer
