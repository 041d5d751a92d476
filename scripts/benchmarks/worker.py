"""One suite in a process of its own, so that no suite inherits another's threads, arenas or imports."""

import datetime
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

from scripts.benchmarks import machine, results
from scripts.benchmarks.measure import REHEARSAL, Report


def run_apart(name: str, output: Path) -> bool:
    """Whether the suite ran to its end. Each figure is added to `output` as it comes."""
    return subprocess.run([sys.executable, "-m", __name__, name, output]).returncode == 0


def _run_here(name: str, output: Path) -> None:
    suite = importlib.import_module(f"scripts.benchmarks.suites.{name}")
    hardware = {} if REHEARSAL else machine.hardware(with_gpu=results.needs_gpu(name))

    def save() -> None:
        method, today = inspect.getdoc(suite) or "", datetime.date.today().isoformat()
        result = results.SuiteResult(method, today, hardware, machine.versions(), report.figures)
        results.save(results.load(output) | {name: result}, output)

    report = Report(on_add=save)
    suite.run(report)
    if not report.figures:
        sys.exit(f"The suite {name} reported nothing.")


if __name__ == "__main__":
    _run_here(sys.argv[1], Path(sys.argv[2]))
