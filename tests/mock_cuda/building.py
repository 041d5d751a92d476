"""Builds the mock libraries, and makes the environment in which a program runs on them."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
BUILD = ROOT / "build" / "mock-cuda"
_HEADER_PACKAGES = "nvidia-cuda-runtime==13.0.96", "nvidia-cuda-crt==13.0.88"


class UnavailableError(Exception):
    """The mock cannot be built on this machine."""


def build() -> Path:
    """The folder of the libraries, brought up to date."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise UnavailableError("The mock CUDA libraries need Linux on x86-64.")
    _run("install g++", ROOT / "scripts" / "system-packages", "g++")
    if not shutil.which("g++"):
        raise UnavailableError("The mock CUDA libraries need g++ 12 or later on PATH.")
    libraries, stamp = BUILD / "lib", BUILD / "built"
    BUILD.mkdir(parents=True, exist_ok=True)
    with FileLock(BUILD / "lock"):
        newest = max(path.stat().st_mtime for path in [HERE / "compile", *HERE.glob("src/*")])
        if not stamp.exists() or stamp.stat().st_mtime < newest:
            print("Building the mock CUDA libraries.", file=sys.stderr, flush=True)
            _run("compile the mock CUDA libraries", HERE / "compile", _headers(), libraries)
            stamp.touch()
    return libraries


def environment(libraries: Path, **settings: str) -> dict[str, str]:
    """This process's environment, changed so that a program and its children run on the mock."""
    first = {"LD_LIBRARY_PATH": str(libraries), "PYTHONPATH": str(HERE / "startup")}
    paths = {
        name: os.pathsep.join(filter(None, [path, os.environ.get(name)])) for name, path in first.items()
    }
    return os.environ | paths | {"MOCK_CUDA_LIB": str(libraries), "ORT_DISABLE_TELEMETRY": "1"} | settings


def _headers() -> Path:
    if given := os.environ.get("CUDA_INCLUDE"):
        return Path(given).resolve()
    folder = BUILD / "headers"
    include = folder / "nvidia" / "cu13" / "include"
    if not (include / "crt").exists() or not (include / "cuda.h").exists():
        pip = sys.executable, "-m", "pip", "install", "--no-deps", "--upgrade", "--target", folder
        _run("fetch CUDA's headers (or set CUDA_INCLUDE to a folder that has them)", *pip, *_HEADER_PACKAGES)
    return include


def _run(purpose: str, *command: str | Path) -> None:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise UnavailableError(f"{done.stdout[-3000:]}\nCould not {purpose}.")
