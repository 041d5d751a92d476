import json
import os
import subprocess
import sys
import types

import pytest

from tensorbind.tools.doctor import gpu, packages


def finding(found, check):
    return next(one for one in found["findings"] if one["check"] == check)


def pretend_driver(monkeypatch, *, version=13000, status=0):
    """Stand in for the driver's library, which has three calls that matter here."""

    def answer(value):
        return lambda reference: setattr(reference._obj, "value", value) or 0

    library = types.SimpleNamespace(
        cuDriverGetVersion=answer(version), cuInit=lambda flags: status, cuDeviceGetCount=answer(1)
    )
    real = gpu.ctypes.CDLL
    monkeypatch.setattr(gpu.ctypes, "CDLL", lambda name: library if name == "libcuda.so.1" else real(name))


def test_a_sound_installation_has_no_fault(cli):
    found = cli("doctor", "--json").json
    assert found["healthy"]
    assert "CPUExecutionProvider" in found["providers"]
    assert found["versions"]["python"] == ".".join(map(str, sys.version_info[:3]))
    assert finding(found, "run on cpu")["status"] == "ok"
    assert cli("doctor").out.endswith("No faults.\n")


def test_a_gpu_that_is_asked_for_and_missing_is_a_fault_with_a_cure(cli):
    found = cli("doctor", "--device", "cuda:999", "--json", status=1).json
    faults = [one for one in found["findings"] if one["status"] == "fault"]
    assert faults
    assert all(one["cure"] for one in faults)


def test_a_gpu_is_proved_by_a_run(cli, cuda_device):
    assert finding(cli("doctor", "--json").json, f"run on {cuda_device}")["status"] == "ok"


@pytest.mark.parametrize(
    ("driver", "detail", "cure"),
    [
        ({"version": 12040}, "CUDA 12.4, but onnxruntime needs CUDA 13", "driver 580"),
        ({"status": 100}, "CUDA_VISIBLE_DEVICES=''", "unset"),
        ({"status": 803}, "kernel module", "Reboot"),
        ({"status": 999}, "CUDA error 999", "nvidia-smi"),
    ],
)
def test_a_driver_that_cannot_serve_is_a_warning(cli, monkeypatch, driver, detail, cure):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(gpu.engine, "cuda_problem", lambda device: "no usable GPU")
    monkeypatch.setattr(gpu, "preload_cuda_libraries", str)
    pretend_driver(monkeypatch, **driver)
    found = finding(cli("doctor", "--json").json, "NVIDIA driver")
    assert found["status"] == "warning"
    assert detail in found["detail"]
    assert cure in found["cure"]


def test_two_builds_of_onnxruntime_are_a_clash(cli, tmp_path, monkeypatch):
    for name in ("onnxruntime", "onnxruntime_gpu"):
        (tmp_path / f"{name}-1.0.dist-info").mkdir()
        (tmp_path / f"{name}-1.0.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    text = cli("doctor", status=1).out
    assert "onnxruntime 1.0 and onnxruntime-gpu 1.0 are installed together" in text
    assert "pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime" in text


@pytest.mark.parametrize("content", ["raise ImportError('libonnxruntime.so is gone')", ""])
def test_the_diagnosis_comes_even_if_onnxruntime_cannot_be_imported(tmp_path, content):
    (tmp_path / "onnxruntime.py").write_text(content)
    result = subprocess.run(
        [sys.executable, "-m", "tensorbind", "doctor", "--json"],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert (result.returncode, result.stderr) == (1, "")
    found = finding(json.loads(result.stdout), "onnxruntime")
    assert (found["status"], found["cure"]) == ("fault", packages.reinstall())
    assert ("libonnxruntime.so is gone" if content else "onnxruntime.capi") in found["detail"]
