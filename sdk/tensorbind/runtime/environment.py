"""The installed onnxruntime."""

import os
from types import ModuleType

from tensorbind.errors import MissingDependencyError
from tensorbind.runtime.installation import cure

# It must be set before onnxruntime starts: its own switch can come too late.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_import_failure: Exception | None = None
try:
    import onnxruntime
    from onnxruntime.capi import _pybind_state
except Exception as error:  # A half-removed install fails in many ways, and `doctor` must still start.
    _import_failure = error


def ort() -> ModuleType:
    """The onnxruntime package."""
    if _import_failure is not None:
        raise MissingDependencyError(f"onnxruntime cannot be imported ({_import_failure}). {cure()}")
    module: ModuleType = onnxruntime
    return module


def core() -> ModuleType:
    """onnxruntime's compiled classes. Its Python wrappers cost as much as a small model's run."""
    ort()
    module: ModuleType = _pybind_state
    return module


def version() -> str:
    return str(ort().__version__)


def release() -> tuple[int, ...]:
    """The major and minor version."""
    return tuple(map(int, version().split(".")[:2]))


def available_providers() -> list[str]:
    """The providers in this build. Being listed does not mean that their libraries load."""
    return list(ort().get_available_providers())
