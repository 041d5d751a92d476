"""Virtual environments for peers whose requirements clash with ours."""

import hashlib
import os
import subprocess
import sys

from filelock import FileLock

from scripts.environment import TORCH
from tensorbind.cache import cache_root


def uv(*arguments):
    """Run uv with the system's certificates, which a company proxy may need."""
    subprocess.run(
        [sys.executable, "-m", "uv", "--system-certs", "--quiet", *map(os.fspath, arguments)], check=True
    )


def peer_python(name, requirements, *, without_dependencies=(), python=sys.executable):
    """The interpreter of a cached environment that holds `requirements`, built on first use."""
    recipe = repr((sorted(requirements), sorted(without_dependencies), os.path.realpath(python)))
    folder = cache_root() / "peers" / f"{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}"
    interpreter, complete = folder / "bin" / "python", folder / "complete"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not complete.exists():
            uv("venv", "--clear", "--python", python, folder)
            if TORCH in requirements:
                _install_cpu_torch(interpreter)
            if requirements:
                uv("pip", "install", "--python", interpreter, *requirements)
            if without_dependencies:
                uv("pip", "install", "--python", interpreter, "--no-deps", *without_dependencies)
            complete.touch()
    return interpreter


def _install_cpu_torch(interpreter):
    """Try the sources that pip is configured with, which uv does not read, then PyTorch's own."""
    pip = [sys.executable, "-m", "pip", "--python", interpreter, "install", "--no-compile", f"{TORCH}+cpu"]
    if subprocess.run(pip, capture_output=True).returncode:
        uv("pip", "install", "--python", interpreter, "--torch-backend=cpu", TORCH)
