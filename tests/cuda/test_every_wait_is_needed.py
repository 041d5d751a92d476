"""Removing any one wait for the device must fail the test that waits.toml names for it, on the mock."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.cuda.waits import PACKAGE, find_waits

TESTS = Path(__file__).parents[1]
TABLE = tomllib.loads(Path(__file__).with_name("waits.toml").read_text())
CAUGHT_BY = TABLE["caught_by"]
WAITS = find_waits()


def test_every_wait_in_the_source_is_in_the_table():
    assert sorted(WAITS) == sorted([*CAUGHT_BY, *TABLE["not_for_the_device"]])


def run_tests(root, names):
    command = [
        sys.executable,
        "-B",  # Two mutants of one size, written within a second, would share their bytecode.
        "-m",
        "pytest",
        "-xq",
        "-p",
        "no:cacheprovider",
        *(f"{TESTS}/{n}" for n in names),
    ]
    environment = os.environ | {"PYTHONPATH": f"{root}{os.pathsep}{os.environ['PYTHONPATH']}"}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    """A copy of the package, on which the named tests pass while it is unchanged."""
    root = tmp_path_factory.mktemp("mutant")
    shutil.copytree(PACKAGE, root / "tensorbind")
    unchanged = run_tests(root, set(CAUGHT_BY.values()))
    assert unchanged.returncode == pytest.ExitCode.OK, unchanged.stdout
    return root


@pytest.mark.slow
@pytest.mark.mock
@pytest.mark.once("lazy")
@pytest.mark.parametrize("name", CAUGHT_BY)
def test_its_test_fails_without_this_wait(copy, name):
    wait = WAITS[name]
    path = copy / "tensorbind" / wait.file
    source = path.read_text()
    path.write_text(wait.removed())
    try:
        mutant = run_tests(copy, [CAUGHT_BY[name]])
    finally:
        path.write_text(source)
    assert mutant.returncode == pytest.ExitCode.TESTS_FAILED, mutant.stdout[-2000:]
