"""The few things that tensorbind asks of onnxruntime."""

import contextlib
import io
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeAlias

from tensorbind.dtypes import DataType
from tensorbind.errors import DeviceError, ModelError
from tensorbind.graph.outline import is_ort_format
from tensorbind.graph.specs import spec_of
from tensorbind.memory.cuda.context import driver
from tensorbind.place import CPU, Place
from tensorbind.runtime.diagnose.source import skeleton
from tensorbind.runtime.environment import available_providers, core, ort
from tensorbind.runtime.installation import reinstall
from tensorbind.runtime.integer_products import IntegerProducts
from tensorbind.runtime.weights import FOLDER_ENTRY

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
TENSORRT_PROVIDER = "TensorrtExecutionProvider"
_WARNING, _ERROR = 2, 3
_UINT8 = 2
_QUANTISED = b"Integer", b"QLinear", b"QGemm", b"uantize"
Providers: TypeAlias = list[tuple[str, dict[str, str]]]


class LoadedModel:
    """An InferenceSession, seen through its compiled object."""

    def __init__(self, session: Any) -> None:
        self.session = session
        self.run_bound: Callable[[Any, Any], None] = session._sess.run_with_iobinding
        self.host = ort_device(CPU)
        self.new_binding: Callable[[], Any] = partial(core().SessionIOBinding, session._sess)
        self.run_plain: Callable[[list[str], dict[str, Any], Any], list[Any]] = session._sess.run
        self.integer_products: IntegerProducts | None = None

    def prime_arena(self, place: Place) -> None:
        """An arena never gives its first region back, so have it make that region for a single byte."""
        with contextlib.suppress(Exception):  # Only recent releases can, and it only saves memory.
            self.session._sess.create_ortvalue_from_shape_and_onnx_type([1], _UINT8, ort_device(place))

    def providers(self) -> list[str]:
        return list(self.session.get_providers())

    def host_inputs(self) -> set[str]:
        """The inputs that kernels read in host memory."""
        return _on_host(self.session.get_inputs(), self.session._sess.input_meminfos)

    def host_outputs(self) -> set[str]:
        outputs = self.session.get_outputs()
        return _on_host(outputs, self.session._sess.output_meminfos[: len(outputs)])

    def nodes_on(self, provider: str) -> list[tuple[str, str]]:
        """The name and operator of each node that was given to `provider`, before nodes were fused."""
        parts = self.session.get_provider_graph_assignment_info()
        return [(n.name, n.op_type) for part in parts if part.ep_name == provider for n in part.get_nodes()]

    def cpu_nodes(self) -> list[str]:
        return [f"{name} ({operator})".strip() for name, operator in self.nodes_on(CPU_PROVIDER)]


def _on_host(arguments: list[Any], locations: list[Any]) -> set[str]:
    pairs = zip(arguments, locations, strict=True)
    return {argument.name for argument, where in pairs if where is None or where.name != "Cuda"}


def open_model(model: Path | bytes, options: Any, providers: Providers, disabled: Any) -> LoadedModel:
    """`run_plain` gives float32 for the outputs whose types `session.run` cannot return.

    `disabled` names those of onnxruntime's optimisers that are left out, or is None.
    """
    loaded = _open(model, options, providers, disabled)
    if casts := _casts_needed(loaded.session):
        del loaded
        loaded = _open_with_casts(model, options, providers, disabled, casts)
    data = skeleton(model)  # Now, since the file may change.
    if not is_ort_format(data) and any(word in data for word in _QUANTISED):
        loaded.integer_products = IntegerProducts(data)
    return loaded


def _casts_needed(session: Any) -> dict[str, DataType]:
    inputs, outputs = (
        [spec_of(value, is_scalar=False) for value in values]
        for values in (session.get_inputs(), session.get_outputs())
    )
    if all(spec.is_bindable for spec in inputs + outputs) and not any(spec.optional for spec in outputs):
        return {}
    plain = {spec.name: spec.dtype for spec in outputs if spec.is_bindable and not spec.optional}
    return {n: t for n, t in plain.items() if t and t.is_extended and t is not DataType.FLOAT8_E4M3FN}


def _open_with_casts(
    model: Path | bytes, options: Any, providers: Providers, disabled: Any, casts: dict[str, DataType]
) -> LoadedModel:
    from tensorbind.graph.float_outputs import with_float_outputs  # It imports onnx, which is slow.

    data = model if isinstance(model, bytes) else model.read_bytes()
    if is_ort_format(data):
        name, dtype = next(iter(casts.items()))
        raise ModelError(
            f"Output {name!r} is {dtype}, which onnxruntime cannot return beside strings, sequences or maps "
            "from an .ort file. Load the ONNX model instead."
        )
    if isinstance(model, Path):
        options.add_session_config_entry(FOLDER_ENTRY, str(model.parent))
    options.optimized_model_filepath = ""  # The first load has saved the model as it is.
    names = {name: f"{name}/tensorbind/float32" for name in casts}
    loaded = _open(with_float_outputs(data, names), options, providers, disabled)
    declared, run = loaded.session.get_outputs()[: -len(names)], loaded.run_plain
    loaded.session.get_outputs = declared.copy
    loaded.run_plain = lambda wanted, *rest: run([names.get(name, name) for name in wanted], *rest)
    return loaded


def new_session(source: str | bytes, options: Any, providers: Any, **more: Any) -> Any:
    """onnxruntime's own session, with no fallback. `passes=False` keeps an installed stand-in out."""
    return ort().InferenceSession(source, options, providers, enable_fallback=0, passes=False, **more)


def _open(model: Path | bytes, options: Any, providers: Providers, disabled: Any) -> LoadedModel:
    source = model if isinstance(model, bytes) else str(model)
    # Naming a device prints a needless warning through the process's logger, which ignores the session's
    # level. That logger's own level cannot be read, so it goes back to its default.
    hushed = options.log_severity_level > _WARNING and any("device_id" in given for _, given in providers)
    try:
        if hushed:
            ort().set_default_logger_severity(_ERROR)
        return LoadedModel(new_session(source, options, providers, disabled_optimizers=disabled))
    finally:
        if hushed:
            ort().set_default_logger_severity(_WARNING)


def prepare_cuda(device: int) -> None:
    """Load the CUDA libraries, or raise DeviceError."""
    if CUDA_PROVIDER not in available_providers():
        raise DeviceError(
            "This onnxruntime has no CUDA provider. The onnxruntime and onnxruntime-gpu packages "
            f"overwrite each other: run `{reinstall()}`, or use device='cpu'."
        )
    driver().check_device(device)
    preload_cuda_libraries()


def cuda_problem(device: int = 0) -> str | None:
    """Why models cannot run on that GPU, or None if nothing is known against it."""
    try:
        prepare_cuda(device)
    except DeviceError as error:
        return str(error)
    return None


@cache
def preload_cuda_libraries() -> str:
    """Find pip's CUDA and cuDNN. Gives what went wrong, which onnxruntime only prints."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        ort().preload_dlls()
    return printed.getvalue().strip()


def ort_device(place: Place) -> Any:
    return _ort_device(place.is_cuda, place.device_id)  # Hashing a Place costs as much as a bind.


@cache
def _ort_device(is_cuda: bool, number: int) -> Any:
    device = core().OrtDevice
    return device(device.cuda() if is_cuda else device.cpu(), device.default_memory(), number)
