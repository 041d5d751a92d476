import tomllib

import pytest
from packaging.requirements import Requirement

from tests.docs.pages import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
WITH_GPU_WHEELS = [("linux", "x86_64"), ("linux", "aarch64"), ("win32", "AMD64")]
WITHOUT = [("darwin", "arm64"), ("darwin", "x86_64"), ("win32", "ARM64"), ("linux", "ppc64le")]


@pytest.mark.parametrize("extra", [None, *PROJECT["optional-dependencies"]])
@pytest.mark.parametrize(("system", "machine"), WITH_GPU_WHEELS + WITHOUT)
def test_exactly_one_onnxruntime_is_installed(system, machine, extra):
    """The two packages write the same files."""
    wanted = map(Requirement, PROJECT["dependencies"] + PROJECT["optional-dependencies"].get(extra, []))
    there = {"sys_platform": system, "platform_machine": machine}
    names = {item.name for item in wanted if not item.marker or item.marker.evaluate(there)}
    expected = "onnxruntime-gpu" if (system, machine) in WITH_GPU_WHEELS else "onnxruntime"
    assert {name for name in names if name.startswith("onnxruntime")} == {expected}
