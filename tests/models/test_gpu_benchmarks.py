"""Time on a card is short, so its benchmarks must be known to run to their end."""

import subprocess
import sys

import pytest

from tests.docs.pages import ROOT


@pytest.mark.slow
@pytest.mark.mock
@pytest.mark.once("random")
@pytest.mark.timeout(900)
def test_the_gpu_suites_run_to_their_end_on_the_mock_and_give_no_figure(tmp_path):
    command = [sys.executable, "-m", "scripts.benchmarks", "--gpu", "--output", tmp_path / "gpu.json"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    assert "[mock CUDA]" not in done.stderr
    lines = [line for line in done.stdout.splitlines() if not line.startswith("==")]
    assert len(lines) == 19
    assert all(line.endswith(": rehearsed") for line in lines)
    assert not (tmp_path / "gpu.json").exists()
