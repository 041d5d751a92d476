"""onnxruntime's error text as our errors. A bound run raises a bare RuntimeError for everything."""

import re
from collections.abc import Mapping
from typing import Any

from tensorbind.errors import DeviceError, DeviceOutOfMemoryError, OutOfMemoryError, RunError, TensorbindError
from tensorbind.memory.cuda.context import driver
from tensorbind.place import Place

_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Error in execution: |Exception during initialization: "
    r"|(?:/[\w.+-]+)+\.(?:cc|h|cu):\d+ (?:[^()]*\([^()]*\)(?: const)?(?: \[with [^\]]*\])? )?"
)
_OUT_OF_MEMORY = re.compile(
    r"Failed to allocate memory|out of memory|bad_alloc|Available memory of|_ALLOC(?:ATION)?_FAILED"
    r"|CUBLAS failure 3\b|CUDNN failure 400[34]\b"
)
_WRONG_CARD = re.compile(r"no kernel image|ARCH_MISMATCH|CUBLAS failure 8\b|CUDNN failure 3007\b")
_NO_CUDNN = re.compile(r"cuDNN is unavailable|libcudnn\S*: cannot open|SUBLIBRARY_")
_NO_TENSORRT = re.compile(r"nvinfer|nvonnxparser|install TensorRT libraries")
# cuBLAS's status 7 and cuDNN's 2000s mean that an argument was wrong, which points at the inputs.
_DEVICE_FAULT = re.compile(
    r"CUDA error|(?:CUDA|CUFFT|CURAND) failure|CUBLAS failure (?!7\b)|CUDNN(?:_FE)? failure (?!2\d{3}\b)"
)
CUDNN_CURE = "cuDNN 9 cannot be loaded. Install tensorbind's `cuda` extra, or run `tensorbind doctor`."
TENSORRT_CURE = "Install TensorRT 10 and put its libraries on the library path, or turn cuda.tensorrt off."
_LONGEST = 1000


def tidy(message: str) -> str:
    """The message on one line, without status codes and C++ signatures."""
    text = " ".join(_NOISE.sub("", message[: 4 * _LONGEST]).split())[:_LONGEST]
    return text if text.endswith(".") else f"{text}."


def is_out_of_memory(message: str) -> bool:
    return _OUT_OF_MEMORY.search(message) is not None


def out_of_memory(place: Place, message: str) -> type[OutOfMemoryError]:
    return DeviceOutOfMemoryError if place.is_cuda and "bad_alloc" not in message else OutOfMemoryError


def device_failure(message: str, place: Place) -> DeviceError | None:
    """The error for a failure of the GPU or its libraries. None if the model or inputs may be to blame."""
    said = f"onnxruntime says: {tidy(message)}"
    if _WRONG_CARD.search(message):
        card, capability = driver().device_name(place.device_id), driver().compute_capability(place.device_id)
        return DeviceError(
            f"This onnxruntime has no code for {place}: {card}, of compute capability {capability}. Use "
            f"another card, a build of onnxruntime for this one, or device='cpu'. {said}"
        )
    if _NO_CUDNN.search(message):
        return DeviceError(f"{CUDNN_CURE} {said}")
    if _NO_TENSORRT.search(message):
        return DeviceError(f"TensorRT cannot be loaded. {TENSORRT_CURE} {said}")
    if _DEVICE_FAULT.search(message):
        return DeviceError(
            f"{place} failed. Check in `nvidia-smi` that it has memory free, and run `tensorbind doctor`. "
            f"After a fault in a kernel, only a new process can use it again. {said}"
        )
    return None


def run_failure(error: Exception, place: Place, feeds: Mapping[str, Any]) -> TensorbindError:
    """What to raise for a run that failed on these inputs."""
    if isinstance(error, TensorbindError):
        return error
    # A sparse input is an OrtValue, whose `shape` is a method.
    shapes = {n: value.shape for n, value in feeds.items() if type(getattr(value, "shape", None)) is tuple}
    message = str(error)
    listed = ", ".join(f"{name!r} {list(shape)}" for name, shape in list(shapes.items())[:8])
    given = f" The inputs were {listed or 'none'}."
    if isinstance(error, MemoryError) or is_out_of_memory(message):
        return out_of_memory(place, message)(
            f"The run is out of {place} memory: {tidy(message)}{given} Use a smaller "
            "batch, call try_shrink_memory(), or raise cuda.memory_limit if it is set."
        )
    if place.is_cuda and (failure := device_failure(message, place)):
        return DeviceError(f"{failure}{given}")
    return RunError(
        f"The model failed: {tidy(message)}{given} "
        "Check that their sizes agree and that their values are in range."
    )
