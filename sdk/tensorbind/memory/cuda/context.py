"""Starts CUDA on first use, so that a program on the CPU needs none of its packages."""

import threading
from typing import TYPE_CHECKING

from tensorbind.errors import DeviceError

if TYPE_CHECKING:
    from tensorbind.memory.cuda.driver import Driver

_driver: "Driver | None" = None
_starting = threading.Lock()


def driver() -> "Driver":
    """The process's one Driver. Raises DeviceError where there is no usable GPU."""
    global _driver
    if _driver is None:
        with _starting:
            _driver = _driver or _start()
    if _driver.process.forked:
        raise DeviceError(
            "CUDA was started before this process was forked, and does not survive a fork. "
            "Start workers with multiprocessing's 'spawn' method."
        )
    return _driver


def _start() -> "Driver":
    try:
        from tensorbind.memory.cuda.driver import Driver
    except ImportError as error:
        raise DeviceError(
            f"CUDA memory needs the cuda-bindings package ({error}). "
            "Install tensorbind with its `cuda` extra, or use device='cpu'."
        ) from None
    return Driver()
