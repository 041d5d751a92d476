import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tensorbind.cache import cache_root
from tests.docs.pages import ROOT
from tests.support.environments import uv


class Environment:
    """A new virtual environment, whose commands run in a folder outside the checkout."""

    def __init__(self, folder, python):
        self.bin, self.work = folder / "venv" / "bin", folder / "work"
        self.work.mkdir()
        uv("venv", "--no-project", "--seed", "--python", python, self.bin.parent)

    def install(self, *arguments):
        uv("pip", "install", "--python", self.bin / "python", *arguments)

    def run(self, *command, cwd=None, **variables):
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        variables["PATH"] = f"{self.bin}{os.pathsep}{os.environ['PATH']}"
        done = subprocess.run(
            command, cwd=cwd or self.work, env=inherited | variables, capture_output=True, text=True
        )
        assert done.returncode == 0, f"{command} failed:\n{done.stdout[-8000:]}\n{done.stderr[-8000:]}"
        return done.stdout


@pytest.fixture(scope="package")
def dist(tmp_path_factory):
    """A folder with the source distribution, and the wheel built from that."""
    folder = tmp_path_factory.mktemp("dist")
    uv("build", "--out-dir", folder, ROOT)
    return folder


@pytest.fixture(scope="package")
def wheel(dist):
    return next(dist.glob("*.whl"))


@pytest.fixture
def source(dist, tmp_path):
    """The source distribution, unpacked. Its `sdk/` is on no path, so its tests exercise the wheel."""
    shutil.unpack_archive(next(dist.glob("*.tar.gz")), tmp_path / "source", filter="data")
    return next((tmp_path / "source").iterdir())


@pytest.fixture
def environment(tmp_path):
    """Makes an Environment on a version of Python. It is removed afterwards, for its size."""
    yield lambda version: Environment(tmp_path, _python(version))
    shutil.rmtree(tmp_path / "venv", ignore_errors=True)


def _python(version):
    """One of pyenv's interpreters, or conda-forge's, or else the version, for uv to find or download."""
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    found = max(pyenv.glob(f"versions/{version}.*/bin/python{version}"), default=None)
    if found or not shutil.which("micromamba"):
        return found or version
    prefix = cache_root() / "peers" / f"python-{version}"
    if not (prefix / "bin" / "python").exists():
        packages = f"python={version}", "python-gil" if version >= "3.13" else "pip"
        subprocess.run(
            ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", *packages], check=True
        )
    return prefix / "bin" / "python"
