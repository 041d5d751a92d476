"""Checks of Python, the installed packages and onnxruntime itself."""

import platform
import sys
from importlib import metadata

from tensorbind.errors import MissingDependencyError
from tensorbind.runtime import environment
from tensorbind.runtime.cores import usable_cores
from tensorbind.tools.doctor.finding import Finding

# Each of these unpacks into the one folder `onnxruntime`.
_BUILDS = (
    "onnxruntime",
    "onnxruntime-gpu",
    "onnxruntime-directml",
    "onnxruntime-openvino",
    "onnxruntime-qnn",
    "onnxruntime-rocm",
    "onnxruntime-migraphx",
    "onnxruntime-training",
)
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
    if len(builds) > 1:
        detail = f"{listed} are installed together, and overwrite each other's files."
        return Finding("packages", "fault", detail, reinstall())
    if not builds:
        return Finding("packages", "warning", "No onnxruntime package is on record.", reinstall())
    return Finding("packages", "ok", listed)


def runtime() -> tuple[list[str], Finding]:
    """The providers, of which there are none if onnxruntime is broken, and the finding."""
    try:
        version, providers = environment.version(), environment.available_providers()
    except MissingDependencyError as error:
        return [], Finding("onnxruntime", "fault", str(error).partition(" Run ")[0], reinstall())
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


def reinstall() -> str:
    """Removing one build deletes files of the others, so all must go first."""
    present = " ".join(dict.fromkeys([*_BUILDS[:2], *_builds()]))
    has_gpu_wheels = f"{sys.platform} {platform.machine()}" in (
        "linux x86_64",
        "linux aarch64",
        "win32 AMD64",
    )
    return f"pip uninstall -y {present} && pip install onnxruntime{'-gpu' * has_gpu_wheels}"


def _builds() -> dict[str, str]:
    return {name: version for name in _BUILDS if (version := installed(name))}
