"""Libraries require `onnxruntime`, which writes the same files as our `onnxruntime-gpu`."""

import logging
import re
import sys

import pytest

from tensorbind.runtime import installation
from tests.docs.pages import ROOT, blocks_of, write_model

FIRST_LOADS = """
import logging, sys
logging.basicConfig(stream=sys.stdout)
try:
    import tensorbind.ort
    tensorbind.create_predictor("model.onnx").predict({"x": [[1.0] * 4]})
    tensorbind.ort.InferenceSession("model.onnx").run(None, {"x": [[1.0] * 4]})
    print("CUDA" if "CUDAExecutionProvider" in tensorbind.ort.get_available_providers() else "CPU")
except ImportError as error:
    print(error)
"""


def recipe(package):
    """The manual's commands that leave only this package."""
    texts = (block.text for block in blocks_of(ROOT / "docs/install.md"))
    [text] = [text for text in texts if "pip uninstall" in text and text.split()[-1] == package]
    return text[text.index("pip uninstall") :]


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("pip", ["pip", "uv pip"])
def test_every_order_either_works_or_is_named_with_a_cure(environment, wheel, pip):
    installed = environment(f"3.{sys.version_info.minor}")
    installed.install(wheel, "uv")
    write_model(installed.work / "model.onnx")
    variables = {"VIRTUAL_ENV": str(installed.bin.parent), "UV_SYSTEM_CERTS": "1", "PIP_NO_COMPILE": "0"}

    def after(commands, *, is_quoted=False):
        if pip != "pip" and not is_quoted:
            commands = commands.replace("pip ", "uv pip ").replace(" -y", "")
        installed.run("sh", "-ec", commands, **variables)
        return installed.run("python", "-c", FIRST_LOADS)

    def cure(message, device):
        return after(re.search(f"For {device}, run `({pip} uninstall.*?)`", message)[1], is_quoted=True)

    assert after(recipe("onnxruntime-gpu")) == "CUDA\n"
    same = installed.run("python", "-c", "import onnxruntime; print(onnxruntime.__version__)").strip()
    for theirs in ("1.24.4", same):
        message = after(f"pip install onnxruntime=={theirs}")
        assert message.count(f"onnxruntime {theirs} and onnxruntime-gpu {same} are installed together") == 1
        assert "Only the CPU's build is left" in message
        assert message.endswith("\nCPU\n")
        assert after(f"{recipe('onnxruntime').rstrip()}=={theirs}") == "CPU\n"
        assert after(f"pip install {wheel}") == "CUDA\n"
        message = after("pip uninstall -y onnxruntime")
        assert message.startswith("onnxruntime cannot be imported")
        assert cure(message, "CUDA") == "CUDA\n"


@pytest.mark.parametrize(
    ("sizes", "problem"),
    [((1, 1), "Only the CPU's build is left"), ((1, 2), "damaged each other"), ((2, 2), None)],
)
def test_the_records_tell_whose_files_are_there(tmp_path, monkeypatch, caplog, sizes, problem):
    names = "onnxruntime/__init__.py", "onnxruntime/capi/core.so"
    (tmp_path / "onnxruntime" / "capi").mkdir(parents=True)
    for name, size in zip(names, sizes, strict=True):
        (tmp_path / name).write_text(" " * size)
    for size, package in enumerate(("onnxruntime", "onnxruntime_gpu"), 1):
        (record := tmp_path / f"{package}-{size}.0.dist-info").mkdir()
        (record / "METADATA").write_text(f"Name: {package}\nVersion: {size}.0\n")
        (record / "RECORD").write_text("".join(f"{name},,{size}\n" for name in names))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "onnxruntime")
    with caplog.at_level(logging.WARNING):
        installation.warn_of_clash.__wrapped__()
    assert len(caplog.messages) == bool(problem)
    assert not problem or re.search(f"{problem}.*pip uninstall -y onnxruntime onnxruntime-gpu", caplog.text)
