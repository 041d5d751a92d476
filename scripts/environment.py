"""Bring the project's virtual environment up to a profile, and print its folder.

This runs before anything is installed, so it imports the standard library alone. It only ever adds
packages, and does nothing while the requirements in pyproject.toml stay as they were.
"""

import argparse
import fcntl
import hashlib
import importlib.util
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TORCH = "torch==2.13.0"
FEATURES = ("paddle", "serve", "arrow", "media")


@dataclass(frozen=True)
class Profile:
    """The extras and dependency groups that a script needs."""

    extras: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    folder: str = ".venv"


PROFILES = {
    "demo": Profile(),
    "test": Profile(FEATURES, ("test",)),
    "lint": Profile(FEATURES, ("lint", "docs")),
    "fuzz": Profile(FEATURES, ("test", "fuzz")),
    # Apart from the others, because its torch is the CUDA build.
    "gpu": Profile((*FEATURES, "cuda"), ("test", "gpu"), ".venv-gpu"),
}


def prepare(name: str) -> Path:
    """The folder of an environment that satisfies the profile `name`."""
    profile = PROFILES[name]
    folder = ROOT / profile.folder
    python, stamp = folder / "bin" / "python", folder / f"installed-{name}"
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        wanted = _fingerprint(profile)
        if not _succeeds(python, "-c", "import importlib.util as u; assert u.find_spec('pip')"):
            _create(folder)
        if not stamp.exists() or stamp.read_text() != wanted:
            _say(f"Installing what '{name}' needs into {profile.folder}. The first time takes minutes.")
            _install(python, profile)
            stamp.write_text(wanted)
    return folder


def _fingerprint(profile: Profile) -> str:
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    # The root counts, since an editable install points at it.
    recipe = (str(ROOT), profile, TORCH, settings["project"], settings["dependency-groups"])
    return hashlib.sha256(repr(recipe).encode()).hexdigest()


def _create(folder: Path) -> None:
    for stamp in folder.glob("installed-*"):
        stamp.unlink()
    # The links of an environment whose interpreter is gone would stop venv.
    for link in folder.glob("bin/python*"):
        if not link.exists():
            link.unlink()
    # Debian keeps what venv needs in a package of its own.
    if not importlib.util.find_spec("ensurepip"):
        subprocess.run([ROOT / "scripts" / "system-packages", "python3-venv"], check=True)
    _run(sys.executable, "-m", "venv", folder)


def _install(python: Path, profile: Profile) -> None:
    pip = (python, "-m", "pip", "install", "--disable-pip-version-check")
    if profile.groups:
        _run(*pip, "pip>=25.1", "uv")  # The first pip to read dependency groups.
    if "test" in profile.groups and not _succeeds(python, "-m", "pip", "show", "torch"):
        _say("Installing torch, which some tests compare with.")
        if "cuda" in profile.extras or not _install_cpu_torch(python):
            _say("Taking torch's standard build, which on Linux brings about 3 GB of CUDA libraries.")
            _run(*pip, TORCH)
    project = f".[{','.join(profile.extras)}]" if profile.extras else "."
    _run(*pip, "--editable", project, *(f"--group={group}" for group in profile.groups))


def _install_cpu_torch(python: Path) -> bool:
    """Try the sources that pip is configured with, then PyTorch's own, which uv knows."""
    return _succeeds(python, "-m", "pip", "install", f"{TORCH}+cpu") or _succeeds(
        python, "-m", "uv", "pip", "install", "--python", python, "--torch-backend=cpu", TORCH
    )


def _succeeds(*command: str | Path) -> bool:
    try:
        return subprocess.run(command, cwd=ROOT, capture_output=True).returncode == 0
    except OSError:
        return False


def _run(*command: str | Path) -> None:
    """Run a step, showing its output only if it fails."""
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout}\nThe set-up failed at: {' '.join(map(str, command))}")


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/python", description=__doc__)
    parser.add_argument("profile", choices=PROFILES)
    print(prepare(parser.parse_args().profile))
