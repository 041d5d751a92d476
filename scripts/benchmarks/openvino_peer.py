"""OpenVINO as a peer, in a process and an environment of its own."""

import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from scripts.benchmarks.workloads import Workload
from tests.paddle import peers

PROGRAMS = Path(__file__).parent / "programs"


def agree(found: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    limit = tolerance * np.abs(expected).max()
    return found.shape == expected.shape and bool(np.abs(found - expected).max() <= limit)


@contextmanager
def openvino_side(
    workload: Workload, threads: int, expected: np.ndarray, folder: Path, program: str = "openvino_side.py"
) -> Iterator[Callable[[int], None] | None]:
    """A function that has OpenVINO make a number of runs, or None if it does not give `expected`."""
    inputs, output, log, pipe = folder / "in.npz", folder / "out.npy", folder / "errors.log", subprocess.PIPE
    np.savez(inputs, **workload.feed)
    command = [peers.openvino(), PROGRAMS / program, workload.model, str(threads), inputs, output]
    with (
        log.open("w") as errors,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, text=True) as process,
    ):

        def ask(calls: int) -> None:
            print(calls, file=process.stdin, flush=True)
            if "done\n" not in process.stdout:
                raise RuntimeError(
                    f"OpenVINO ended in the middle of the benchmark: {log.read_text()[-2000:]}"
                )

        if "ready\n" not in process.stdout:
            print(f"{workload.title}: OpenVINO cannot run it: {log.read_text()[-300:]}", flush=True)
            yield None
        elif not agree(np.load(output), expected, workload.tolerance):
            print(f"{workload.title}: OpenVINO's result differs from session.run's.", flush=True)
            yield None
        else:
            yield ask
