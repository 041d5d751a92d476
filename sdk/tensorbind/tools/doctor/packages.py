"""Checks of Python, the installed packages and onnxruntime itself."""

import platform
import sys
from importlib import metadata

from tensorbind.errors import MissingDependencyError
from tensorbind.runtime import environment
from tensorbind.runtime.cores import usable_cores
from tensorbind.runtime.installation import BUILDS, clash, cure, reinstall
from tensorbind.tools.doctor.finding import Finding

_LEAST_ACCURACY = 0.95


def installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def versions() -> dict[str, str | None]:
    names = ["tensorbind", *_builds(), "onnx", "numpy", "pydantic", "ml_dtypes", "cuda-bindings"]
    return {"python": platform.python_version()} | {name: installed(name) for name in names}


def machine() -> Finding:
    system = f"{platform.system()} {platform.machine()}"
    return Finding("machine", "ok", f"{system}, {usable_cores()} usable cores, {sys.executable}")


def distributions() -> Finding:
    builds = _builds()
    listed = " and ".join(f"{name} {version}" for name, version in builds.items())
    if problem := clash():
        return Finding("packages", "fault", problem, reinstall())
    if len(builds) > 1:
        detail = f"{listed} are installed together. It works, until either is upgraded or removed."
        return Finding("packages", "warning", detail, reinstall())
    if not builds:
        return Finding("packages", "warning", "No onnxruntime package is on record.", reinstall())
    return Finding("packages", "ok", listed)


def runtime() -> tuple[list[str], Finding]:
    """The providers, of which there are none if onnxruntime is broken, and the finding."""
    try:
        version, providers = environment.version(), environment.available_providers()
    except MissingDependencyError as error:
        return [], Finding("onnxruntime", "fault", str(error).removesuffix(f" {cure()}"), reinstall())
    return providers, Finding("onnxruntime", "ok", f"{version} with {', '.join(providers)}")


def trial_run(device: str) -> Finding:
    """Run the embedded model, whose right answers are known."""
    from tensorbind.tools.demo import run_demo

    check = f"run on {device}"
    try:
        result = run_demo(device)
    except Exception as error:  # A damaged installation can fail in any way.
        return Finding(check, "fault", str(error), reinstall())
    detail = f"The embedded model read {result.correct} of {result.total} digits."
    if result.accuracy < _LEAST_ACCURACY:
        return Finding(check, "fault", f"{detail} A sound installation reads nearly all.", reinstall())
    return Finding(check, "ok", detail)


def _builds() -> dict[str, str]:
    return {name: version for name in BUILDS if (version := installed(name))}
