"""Checks of the NVIDIA driver, the CUDA libraries and each GPU."""

import ctypes
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tensorbind.memory.cuda.context import driver as cuda_driver
from tensorbind.place import Place
from tensorbind.runtime import engine, environment
from tensorbind.runtime.engine import CUDA_PROVIDER, preload_cuda_libraries
from tensorbind.runtime.installation import reinstall
from tensorbind.tools.doctor import packages
from tensorbind.tools.doctor.finding import Finding, Status

_INSTALL_EXTRA = 'pip install "tensorbind[cuda]"'
_LEAST_DRIVERS = {12: 525, 13: 580}
_DEFAULT_CUDA = 13
_NO_DEVICE = 100
_KERNEL_MODULE_MISMATCH = 803


@dataclass(frozen=True)
class _Driver:
    """What the driver's library says. `status` is the result of cuInit."""

    status: int
    major: int
    minor: int
    devices: int


def findings(place: Place, providers: Sequence[str]) -> list[Finding]:
    """The checks in the order in which a run would meet them, then a real run on each GPU."""
    driver = _ask_driver()
    wanted = _cuda_major() if providers else _DEFAULT_CUDA
    found = [_driver(driver, wanted), _bindings()]
    if CUDA_PROVIDER in providers:
        found.append(_libraries(wanted))
    elif providers:
        found.append(Finding("CUDA provider", "fault", "This onnxruntime has none.", reinstall()))

    problem = engine.cuda_problem(place.device_id) if providers else "onnxruntime is broken."
    if problem is None:
        devices = [place.device_id] if place.is_cuda else range(cuda_driver().device_count())
        for device in devices:
            run = packages.trial_run(f"cuda:{device}")
            cure = run.cure and next((finding.cure for finding in found if finding.cure), _INSTALL_EXTRA)
            found.append(replace(run, detail=f"{cuda_driver().device_name(device)}: {run.detail}", cure=cure))
    elif all(finding.status == "ok" for finding in found) and providers:
        found.append(Finding("GPU", "fault", problem, "Choose a device that nvidia-smi lists."))

    severity: Status = "fault" if place.is_cuda else "warning" if driver else "absent"
    return [replace(one, status=severity) if one.status == "fault" else one for one in found]


def _ask_driver() -> _Driver | None:
    # Through ctypes, because cuda.bindings may be the very thing that is missing.
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version, count = ctypes.c_int(), ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    status = library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(count))
    return _Driver(status, version.value // 1000, version.value % 1000 // 10, count.value)


def _driver(driver: _Driver | None, wanted: int) -> Finding:
    check = "NVIDIA driver"
    release = f"driver {_LEAST_DRIVERS[wanted]} or later" if wanted in _LEAST_DRIVERS else "the newest driver"
    if driver is None:
        cure = f"To use a GPU, install NVIDIA's {release}. Start a container with --gpus all."
        return Finding(check, "fault", "None is installed.", cure)
    offers = f"It offers CUDA {driver.major}.{driver.minor}"
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
    if driver.status == _KERNEL_MODULE_MISMATCH:
        return Finding(check, "fault", "Its library and its kernel module differ in version.", "Reboot.")
    if driver.status == _NO_DEVICE and hidden is not None:
        detail = f"{offers}, but CUDA_VISIBLE_DEVICES={hidden!r} hides every GPU."
        return Finding(check, "fault", detail, "unset CUDA_VISIBLE_DEVICES")
    if driver.status:
        detail = f"{offers}, but finds no GPU (CUDA error {driver.status})."
        return Finding(
            check, "fault", detail, "See whether nvidia-smi lists a card, and reinstall the driver if not."
        )
    if driver.major < wanted:
        return Finding(
            check, "fault", f"{offers}, but onnxruntime needs CUDA {wanted}.", f"Install {release}."
        )
    return Finding(check, "ok", f"{offers} on {driver.devices} GPU{'s' * (driver.devices != 1)}.")


def _bindings() -> Finding:
    if version := packages.installed("cuda-bindings"):
        return Finding("cuda-bindings", "ok", version)
    return Finding("cuda-bindings", "fault", "It is not installed.", _INSTALL_EXTRA)


def _cuda_major() -> int:
    return int((getattr(environment.ort(), "cuda_version", None) or str(_DEFAULT_CUDA)).partition(".")[0])


def _libraries(major: int) -> Finding:
    preload_cuda_libraries()
    wanted = {"cudart": major, "cublasLt": major, "cublas": major, "cufft": major - 1, "cudnn": 9}
    if sys.platform == "win32":
        names = [f"{name}64_{version}.dll" for name, version in wanted.items()]
    else:
        names = [f"lib{name}.so.{version}" for name, version in (wanted | {"curand": 10}).items()]
    missing = [name for name in names if not _loads(name)]
    if not missing:
        return Finding("CUDA libraries", "ok", ", ".join(names))
    return Finding("CUDA libraries", "fault", f"{', '.join(missing)} cannot be loaded.", _INSTALL_EXTRA)


def _loads(name: str) -> bool:
    try:
        ctypes.CDLL(name)
    except OSError:
        return False
    return True
