"""The Paddle drop-in beside paddlepaddle 3.3.1 with oneDNN, and beside OpenVINO in float32.

The models are PP-OCRv4's detector at [1, 3, 640, 640] and its recogniser at [6, 3, 48, 320], on random
pixels. Paddle and tensorbind run the same program, tensorbind under `python -m tensorbind.paddle`, and
OpenVINO reads the same files. Each side is a process of its own with the same thread count, timed in turns
from input array to output array. The results must agree within 1e-4. Start-up is the time from starting
Python to the first result, with the conversion in the cache. The cost of `try_shrink_memory` is measured over
streaks of 20 runs, as clients call it.
"""

import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from scripts.benchmarks.measure import Report, in_turns, scaled
from tensorbind.runtime.cores import usable_cores
from tests.paddle import peers

PROGRAM = peers.ROOT / "tests" / "paddle" / "programs" / "timed.py"
SHAPES = {"det": (1, 3, 640, 640), "rec": (6, 3, 48, 320)}
TITLES = {"det": "PP-OCRv4 detection", "rec": "PP-OCRv4 recognition"}
SIDES = ("tensorbind", "Paddle", "OpenVINO")
# Paddle's OpenMP threads spin for 200 ms after a run, and would slow whoever is timed next.
SPIN = 0.22


@dataclass(frozen=True)
class Job:
    model: str
    threads: int
    folder: Path

    def start(self, side: str, *output: Path) -> subprocess.Popen[str]:
        """A process that has its first result."""
        command: list[str | Path] = {
            "tensorbind": [peers.clients(), "-m", "tensorbind.paddle", PROGRAM, "paddle"],
            "Paddle": [peers.paddle(), PROGRAM, "paddle"],
            "OpenVINO": [peers.openvino(), PROGRAM, "openvino"],
        }[side]
        program = peers.ocr_models() / f"ch_PP-OCRv4_{self.model}_infer" / "inference.pdmodel"
        command += [program, str(self.threads), self.folder / f"{self.model}.npz", *output]
        return started(command, self.folder)


def started(command: Sequence[str | Path], folder: Path) -> subprocess.Popen[str]:
    log, pipe = folder / "errors.log", subprocess.PIPE
    with log.open("w") as errors:
        process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=errors, env=peers.environment(), text=True
        )
    assert process.stdout is not None
    if "ready\n" not in process.stdout:
        raise RuntimeError(f"{command[0]} did not start: {log.read_text()[-2000:]}")
    return process


def run(report: Report) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for model, shape in SHAPES.items():
            np.savez(folder / model, x=np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32))
        for threads in sorted({usable_cores(), 1}, reverse=True):
            for model in SHAPES:
                _steady(report, Job(model, threads, folder))
        for model in SHAPES:
            _start_up(report, Job(model, usable_cores(), folder))


def _steady(report: Report, job: Job) -> None:
    work = f"{TITLES[job.model]}, {job.threads} thread{'s' * (job.threads > 1)}"
    with _all_sides(job) as processes:
        contenders = {side: partial(ask, process, "run") for side, process in processes.items()}
        seconds = in_turns(contenders, rounds=11, calls=2, pause=SPIN if job.threads > 1 else 0)
        for peer, target in (("Paddle", 1.6), ("OpenVINO", 1.0)):
            speed, readings = seconds[peer] / seconds["tensorbind"], scaled(seconds, "ms")
            report.add(work, f"speed over {peer}'s", speed, at_least=target, unit="ms", readings=readings)
        if job.threads == 1 and job.model == "det":
            ours = processes["tensorbind"]
            seconds = in_turns(
                {way: partial(ask, ours, way) for way in ("shrink", "run")}, rounds=3, calls=20
            )
            measure = "time with try_shrink_memory after every run, over without"
            ratio = seconds["shrink"] / seconds["run"]
            report.add(work, measure, ratio, unit="ms", readings=scaled(seconds, "ms"))


@contextmanager
def _all_sides(job: Job) -> Iterator[dict[str, subprocess.Popen[str]]]:
    outputs = {side: job.folder / f"{side}.npy" for side in SIDES}
    with ExitStack() as stack:
        processes = {side: stack.enter_context(job.start(side, path)) for side, path in outputs.items()}
        for path in outputs.values():
            np.testing.assert_allclose(np.load(path), np.load(outputs["Paddle"]), rtol=0, atol=1e-4)
        yield processes


def ask(process: subprocess.Popen[str], line: str) -> str:
    assert process.stdin is not None and process.stdout is not None  # noqa: PT018
    print(line, file=process.stdin, flush=True)
    for answer in process.stdout:
        if answer.startswith("done"):
            return answer.removeprefix("done")
    raise RuntimeError(f"{process.args!r} ended in the middle of the benchmark.")


def _start_up(report: Report, job: Job) -> None:
    with ExitStack() as stack:

        def start(side: str) -> None:
            # Its exit is not timed.
            stack.enter_context(job.start(side)).kill()

        seconds = in_turns({side: partial(start, side) for side in SIDES}, rounds=5, pause=0.1)
    ratio = seconds["tensorbind"] / seconds["Paddle"]
    work = f"{TITLES[job.model]}, process start to first result"
    report.add(work, "time over Paddle's", ratio, at_most=0.333, unit="ms", readings=scaled(seconds, "ms"))
