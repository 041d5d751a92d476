import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", sorted({path.stem for path in EXAMPLES.glob("*.py")} - {"__init__", "command"})
)
def test_an_example_starts_from_any_folder_and_names_a_missing_model(tmp_path, name):
    command = [sys.executable, EXAMPLES / f"{name}.py", "--model", "absent.onnx"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert "absent.onnx" in result.stderr
