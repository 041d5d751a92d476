"""The work behind the commands: each returns plain data that the command line prints.

The names are imported on first use, so that one command does not pay for the others' imports.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tensorbind.tools.bench import bench_model
    from tensorbind.tools.compare import compare_outputs
    from tensorbind.tools.demo import run_demo
    from tensorbind.tools.doctor import diagnose
    from tensorbind.tools.inputs import Inputs
    from tensorbind.tools.inspection import inspect_model
    from tensorbind.tools.optimize import optimize_model
    from tensorbind.tools.run import run_model
    from tensorbind.tools.tune import tune_model

__all__ = [
    "Inputs",
    "bench_model",
    "compare_outputs",
    "diagnose",
    "inspect_model",
    "optimize_model",
    "run_demo",
    "run_model",
    "tune_model",
]

_MODULES = {
    "Inputs": "inputs",
    "bench_model": "bench",
    "compare_outputs": "compare",
    "diagnose": "doctor",
    "inspect_model": "inspection",
    "optimize_model": "optimize",
    "run_demo": "demo",
    "run_model": "run",
    "tune_model": "tune",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
