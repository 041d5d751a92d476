"""Runs pytest once for each back end. The mock needs processes of its own, since it makes a GPU appear."""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from importlib.util import find_spec

import pytest

from tests.mock_cuda import building

PYTEST = [sys.executable, "-m", "pytest"]
SCHEDULES = "lazy", "random"
# A file's tests share their costly fixtures. More processes would need too much memory for the slow tests.
_SIDE_BY_SIDE = "--numprocesses=2", "--dist=loadfile", "--no-loadscope-reorder"
_ONE_RUN = {"--gpu", "--cpu", "--help", "-h", "--version"}


def main(arguments: list[str]) -> int:
    for_pytest = [argument for argument in arguments if argument not in ("--cpu", "--mock")]
    is_whole = all(argument.startswith("-") for argument in arguments) and "--gpu" not in arguments
    first = [*PYTEST, *(_SIDE_BY_SIDE if is_whole and find_spec("xdist") else ()), *for_pytest]
    if _ONE_RUN.intersection(arguments):
        return subprocess.run(first).returncode
    statuses = [] if "--mock" in arguments else [subprocess.run(first).returncode]
    if statuses in ([pytest.ExitCode.INTERRUPTED], [pytest.ExitCode.USAGE_ERROR]):
        return statuses[0]
    try:
        statuses += _on_the_mock(for_pytest)
    except building.UnavailableError as error:
        print(f"{error}\nLeft out: every test of CUDA.", file=sys.stderr)
        if os.environ.get("CI") or "--mock" in arguments:
            return 1
    # A path or -k may select tests of one back end only.
    ran = [status for status in statuses if status != pytest.ExitCode.NO_TESTS_COLLECTED]
    return next(filter(None, ran), 0) if ran else pytest.ExitCode.NO_TESTS_COLLECTED


def _on_the_mock(arguments: list[str]) -> list[int]:
    """Both schedules side by side. The first prints as it goes, and the second once it has ended."""
    libraries, seed = building.build(), os.environ.get("MOCK_CUDA_SEED", "1")
    with tempfile.TemporaryFile("w+", errors="replace") as log, ExitStack() as running:
        runs = []
        for schedule, output in zip(SCHEDULES, (None, log), strict=True):
            environment = building.environment(libraries, MOCK_CUDA_SCHEDULE=schedule, MOCK_CUDA_SEED=seed)
            command = [*PYTEST, "-o", f"cache_dir=.pytest_cache/{schedule}", *arguments]
            runs.append(subprocess.Popen(command, env=environment, stdout=output, stderr=output))
            running.enter_context(runs[-1])
        statuses = [run.wait() for run in runs]
        log.seek(0)
        print(log.read(), end="")
    return statuses


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as exports:  # Every back end's run uses the same files.
        os.environ.setdefault("TENSORBIND_TEST_DECODERS", exports)
        sys.exit(main(sys.argv[1:]))
