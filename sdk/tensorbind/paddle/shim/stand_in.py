"""What inference programs use of `paddle` besides `paddle.inference`, for where Paddle is not installed."""

import importlib
import itertools
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NoReturn

import numpy as np

from tensorbind.config.base import brief
from tensorbind.errors import ArgumentError, MissingDependencyError
from tensorbind.paddle import values
from tensorbind.paddle.errors import AbsentNameError, UnsupportedError
from tensorbind.paddle.version import COMMIT, PADDLE_VERSION
from tensorbind.runtime import engine

_CURE = "Install paddlepaddle: tensorbind then replaces only paddle.inference."

_DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")

# Clients import these at start-up, and use them only to train.
_FOR_TRAINING = {
    "paddle.io": ("BatchSampler", "DataLoader", "Dataset", "DistributedBatchSampler", "Sampler"),
    "paddle.nn": ("Layer",),
    "paddle.nn.functional": (),
    "paddle.vision": (),
    "paddle.vision.transforms": ("ColorJitter", "Compose"),
}


class CPUPlace:
    def __repr__(self) -> str:
        return "Place(cpu)"


# What `set_device` chose. As in Paddle, a predictor's device is its Config's alone.
_chosen_device: str | None = None


def modules(inference: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The members of each module."""
    device = {
        "get_device": _get_device,
        "is_compiled_with_cuda": _has_cuda,
        "is_compiled_with_custom_device": _never,
        "is_compiled_with_rocm": _never,
        "is_compiled_with_xpu": _never,
        "set_device": _set_device,
    }
    core = {
        "AnalysisConfig": inference["Config"],
        "PaddleDType": inference["DataType"],
        "PaddlePlace": inference["PlaceType"],
        "create_paddle_predictor": inference["create_predictor"],
        "is_compiled_with_cuda": _has_cuda,
    }
    return {
        "paddle": {
            "__git_commit__": COMMIT,
            "__version__": PADDLE_VERSION,
            "CPUPlace": CPUPlace,
            "Tensor": values.Value,
            "disable_signal_handler": _nothing_to_do,
            "disable_static": _nothing_to_do,
            "enable_static": _nothing_to_do,
            "to_tensor": values.to_tensor,
            **{name: np.dtype(name) for name in _DTYPES},
            **device,
        },
        "paddle.amp": {
            "is_bfloat16_supported": _never,
            "is_float16_supported": lambda device=None: _has_cuda(),
        },
        "paddle.base": {},
        "paddle.base.core": core,
        "paddle.device": {"synchronize": _nothing_to_do, **device},
        "paddle.device.cuda": {"device_count": _device_count, "synchronize": _nothing_to_do},
        "paddle.distributed": {"get_rank": lambda: 0, "get_world_size": lambda: 1},
        "paddle.fluid": {},
        "paddle.fluid.core": core,
        "paddle.framework": {"use_pir_api": lambda: True},
        "paddle.utils": {"try_import": _try_import},
        "paddle.version": {"commit": COMMIT, "full_version": PADDLE_VERSION},
        **{
            module: {name: _unusable(module, name) for name in names}
            for module, names in _FOR_TRAINING.items()
        },
    }


def explain_absence(module: str) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`. It always raises, so `hasattr` answers truly."""

    def missing(name: str) -> NoReturn:
        raise AbsentNameError(f"{module}.{name} is not in tensorbind's stand-in for Paddle. {_CURE}")

    return missing


def _unusable(module: str, name: str) -> type:
    """A class that can be imported and subclassed, and that says what is wrong when it is called."""

    def refuse(cls: type, *arguments: Any, **options: Any) -> NoReturn:
        raise UnsupportedError(f"{module}.{name} needs Paddle itself. {_CURE}")

    return type(name, (), {"__new__": refuse, "__module__": module})


def _has_cuda() -> bool:
    return engine.cuda_problem(0) is None


def _get_device() -> str:
    return _chosen_device or ("gpu:0" if _has_cuda() else "cpu")


def _set_device(device: object) -> None:
    global _chosen_device
    name = "cpu" if isinstance(device, CPUPlace) else "gpu:0" if device == "gpu" else device
    if name != "cpu":
        known = ["cpu", *(f"gpu:{number}" for number in range(_device_count()))]
        if name not in known:
            raise ArgumentError(f"There is no device {brief(device)} here. Choose from {', '.join(known)}.")
    _chosen_device = str(name)


def _device_count() -> int:
    return next(number for number in itertools.count() if engine.cuda_problem(number))


def _never(device: object = None) -> bool:
    return False


def _nothing_to_do(device: object = None) -> None:
    """There are no graph modes or signal handlers, and reading a result waits for it."""


def _try_import(module_name: str, err_msg: str | None = None) -> ModuleType:
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise MissingDependencyError(
            err_msg or f"Cannot import {module_name}. Install it with pip."
        ) from error
