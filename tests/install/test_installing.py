import json
import os
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.docs.pages import ROOT
from tests.support import decoders

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

TEST_TOOLS = ["pytest>=8", "pytest-timeout>=2.3", "hypothesis>=6.100", "filelock>=3.13", "psutil>=6"]
CORE_TESTS = ["tests/predictor", "tests/state/test_state.py", "tests/config", "tests/pool"]


def run_core_tests(installed, source, *options, **variables):
    installed.run(
        "python", "-m", "pytest", "-q", "--tb=short", *options, *CORE_TESTS, cwd=source, **variables
    )


def assert_the_demo_runs(installed):
    assert installed.run("tensorbind", "demo")
    where = installed.run("python", "-c", "import tensorbind; print(tensorbind.__file__)")
    assert where.startswith(str(installed.bin.parent))


def test_the_wheel_holds_one_typed_package_and_its_licence(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    metadata = f"{'-'.join(wheel.name.split('-')[:2])}.dist-info"
    # Above all no `paddle`, which would overwrite the real one.
    assert {name.partition("/")[0] for name in names} == {"tensorbind", metadata}
    assert {"tensorbind/py.typed", f"{metadata}/licenses/LICENSE"} <= names
    sources = {path.relative_to(ROOT / "sdk").as_posix() for path in (ROOT / "sdk").rglob("*.py")}
    assert sources - names == set()


@pytest.mark.parametrize("version", ["3.11", "3.12", "3.13", "3.14"])
def test_a_new_user_can_follow_the_readme(environment, wheel, version):
    installed = environment(version)
    installed.install(wheel)
    assert installed.run("python", "--version").startswith(f"Python {version}.")
    assert_the_demo_runs(installed)
    installed.run("python", "-m", "tests.docs.pages", ROOT / "README.md", PYTHONPATH=str(ROOT))
    report = json.loads(installed.run("tensorbind", "inspect", "model.onnx", "--json"))
    assert [spec["name"] for spec in report["inputs"]] == ["x"]


@pytest.mark.parametrize("version", ["3.12", "3.13", "3.14"])
def test_the_core_tests_pass_on_each_newer_python(environment, wheel, source, version):
    installed = environment(version)
    installed.install(wheel, *TEST_TOOLS)
    # The operator cases test onnxruntime, which is the same on each.
    run_core_tests(installed, source, "--ignore=tests/predictor/test_operator_cases.py")


def test_the_core_tests_pass_on_the_oldest_declared_dependencies(environment, wheel, source, tmp_path):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    applicable = [item for item in map(Requirement, declared) if not item.marker or item.marker.evaluate()]
    oldest = {item.name: next(s.version for s in item.specifier if s.operator == ">=") for item in applicable}
    installed = environment("3.11")
    installed.install(wheel, *TEST_TOOLS, *(f"{name}=={version}" for name, version in oldest.items()))
    runtime = installed.run("python", "-c", "import onnxruntime; print(onnxruntime.__version__)").strip()
    assert runtime == oldest.get("onnxruntime-gpu", oldest.get("onnxruntime"))
    assert_the_demo_runs(installed)
    decoders.export_all(folder := Path(os.environ.get("TENSORBIND_TEST_DECODERS") or tmp_path))
    others = "tests/ort", "tests/state/test_auto.py", "tests/state/test_streams.py"
    run_core_tests(installed, source, *others, TENSORBIND_TEST_DECODERS=str(folder))


def test_pip_installs_from_a_git_url(environment, source):
    installed = environment(f"3.{sys.version_info.minor}")
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "The source"]):
        installed.run(*git, *step)
    installed.run("pip", "install", "--no-compile", f"git+{source.as_uri()}")
    assert_the_demo_runs(installed)
