"""Whether a GPU can run a model: checks that would otherwise fail only in the first run."""

import ctypes
import sys
from contextlib import suppress
from functools import cache

import numpy as np

from tensorbind.config import Config
from tensorbind.errors import DeviceError
from tensorbind.memory.cuda.context import driver
from tensorbind.place import Place
from tensorbind.runtime import loading, options
from tensorbind.runtime.engine import CUDA_PROVIDER, LoadedModel
from tensorbind.runtime.failures import CUDNN_CURE

# y = Neg(x) on one float, as an ONNX file. Making it would take the onnx package, which is slow to import.
_ONE_KERNEL = bytes.fromhex(
    "08083a340a0d0a017812017922034e65673a001201675a0f0a0178120a0a0808011204"
    "0a020801620f0a0179120a0a08080112040a02080142040a00100d"
)
_ALWAYS_CUDNN = {
    *("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool", "Conv", "ConvTranspose", "FusedConv"),
    *("BatchNormalization", "InstanceNormalization", "LRN", "GRU", "LSTM", "RNN"),
}
# These take cuDNN for some axes and types only.
_SOMETIMES_CUDNN = "Reduce", "ArgM", "Einsum"


@cache
def check_card(place: Place) -> None:
    """Launch one kernel, which is the only way to learn whether this onnxruntime has code for the card."""
    config = Config(_ONE_KERNEL, device=str(place), threads=1)
    with driver().device_wide, driver().current(place.device_id):
        model = loading.load(config, place, options.providers(config, place, None))
        try:
            model.run_plain(["y"], {"x": np.zeros(1, np.float32)}, options.run_options(config))
        except Exception as error:
            raise loading.explain(config, place, str(error)) from None
        finally:
            del model


def check_cudnn(model: LoadedModel, *, can_fall_back: bool) -> None:
    """onnxruntime opens cuDNN only for the first kernel that needs it, too late to fall back to the CPU."""
    operators = {operator for _, operator in model.nodes_on(CUDA_PROVIDER)}
    needing = operators & _ALWAYS_CUDNN
    needing |= {name for name in operators if can_fall_back and name.startswith(_SOMETIMES_CUDNN)}
    if not needing:
        return
    for name in ["cudnn64_9.dll"] if sys.platform == "win32" else ["libcudnn.so.9", "libcudnn.so"]:
        with suppress(OSError):
            ctypes.CDLL(name, winmode=0)
            return
    raise DeviceError(f"The model needs cuDNN for {', '.join(sorted(needing))}. {CUDNN_CURE}")
