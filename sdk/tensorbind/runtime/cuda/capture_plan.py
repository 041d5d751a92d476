"""Decides, before a model is loaded, whether its runs may be captured as CUDA graphs."""

from dataclasses import dataclass

import onnx
import onnx.inliner

from tensorbind.config import Config
from tensorbind.errors import DeviceOutOfMemoryError, GraphCaptureError, TensorbindError
from tensorbind.graph.analysis.capture import unsafe_flow, unsafe_operators
from tensorbind.graph.analysis.placement import Placement, without_cuda_kernel
from tensorbind.graph.passes.device_sizes import keep_sizes_on_device
from tensorbind.graph.reading import parse_model, read_model
from tensorbind.graph.walking import in_order, operator_name, relocate
from tensorbind.place import Place
from tensorbind.runtime import loading, model_file, options
from tensorbind.runtime.diagnose.external_data import locations_for_bytes
from tensorbind.runtime.engine import CPU_PROVIDER, CUDA_PROVIDER
from tensorbind.runtime.environment import release, version

_FIRST_SAFE_RELEASE = 1, 32


@dataclass(frozen=True)
class CapturePlan:
    config: Config
    """What to load. Its model may be a rewritten one."""
    obstacle: str | None = None
    unread_inputs: frozenset[str] = frozenset()


def plan_capture(config: Config, gpu: Place | None) -> CapturePlan:
    """With no `gpu` to try the model on, the nodes that would be left to the CPU are estimated."""
    if config.cuda.tensorrt or {one.name for one in config.providers} - {CUDA_PROVIDER, CPU_PROVIDER}:
        return CapturePlan(config, "Graphs need the CUDA provider alone, and another provider is set.")
    if release() < _FIRST_SAFE_RELEASE:
        return CapturePlan(config, f"onnxruntime {version()} replays on freed memory. Graphs need 1.32.")
    model = read_model(config.model)
    if model is None:
        return CapturePlan(config, "Its operators cannot be checked, because it is not an .onnx model.")
    if obstacle := _unbindable(model) or unsafe_operators(model):
        return CapturePlan(config, obstacle)

    planned = config
    if config.cuda.float16:  # First, because its casts move values between the host and the device.
        converted = model_file.in_float16(config)
        planned = config.replace(model=converted, cuda=config.cuda.replace(float16=False))
        model = parse_model(converted)
    try:
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
        in_order(model.graph)
        placement = Placement(model)
        obstacle = unsafe_operators(model) or unsafe_flow(model, placement)
        if not obstacle and keep_sizes_on_device(model, placement):
            folder, locations = locations_for_bytes(planned.model, config.external_data_dir)
            relocate(model, locations)
            planned = planned.replace(model=model.SerializeToString(), external_data_dir=folder)
    except Exception as error:  # An invalid model fails in many ways. Its load will say what is wrong.
        return CapturePlan(config, f"Its graph cannot be checked ({str(error)[:200]}).")
    if obstacle := obstacle or (_estimate_copies(model) if gpu is None else _find_copies(planned, gpu)):
        return CapturePlan(config, obstacle)
    return CapturePlan(planned, None, frozenset(placement.unread_inputs))


def _unbindable(model: onnx.ModelProto) -> str | None:
    for value in (*model.graph.input, *model.graph.output):
        kind = value.type.WhichOneof("value")
        if kind not in (None, "tensor_type") or value.type.tensor_type.elem_type == onnx.TensorProto.STRING:
            return f"Only tensors of numbers can be captured, and {value.name!r} is not one."
    return None


def _estimate_copies(model: onnx.ModelProto) -> str | None:
    left = sorted({operator_name(node) for node in without_cuda_kernel(model)})
    return f"Some nodes compute on the CPU ({', '.join(left)})." if left else None


def _find_copies(config: Config, gpu: Place) -> str | None:
    """Ask onnxruntime whether it would copy between the host and the device in the middle of a run.

    It tells only by refusing to load a model in its own graph mode. It decides that before it uploads the
    weights, so this load is given no room for them.
    """
    settings = config.cuda.replace(memory_limit=1)
    trial = config.replace(cuda=settings, optimized_cache=False, profile=None, log_level="fatal")
    try:
        loading.load(trial, gpu, options.providers(trial, gpu, None, graphs=True))
    except GraphCaptureError:
        return "Some nodes compute on the CPU, so a run copies values to or from it. See cpu_nodes()."
    except DeviceOutOfMemoryError:
        return None
    except TensorbindError as error:
        return f"Its trial load failed: {error}"
    return None
