"""Turns a model's files and the server's settings into what to load."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorbind.config import Config, State
from tensorbind.config.base import brief
from tensorbind.config.config import CONFIG_SUFFIXES
from tensorbind.config.providers import Provider
from tensorbind.errors import ConfigError, ModelNotFoundError, TensorbindError
from tensorbind.memory.cuda.context import driver
from tensorbind.runtime import engine, model_version
from tensorbind.serving.repository import layout, model_config
from tensorbind.serving.repository.model_config import BACKEND, PYTHON
from tensorbind.serving.settings import ServerSettings

_KIND_GPU, _KIND_CPU, _KIND_MODEL = 1, 2, 3
_PROVIDERS = {"cuda": engine.CUDA_PROVIDER, "tensorrt": engine.TENSORRT_PROVIDER}
_TENSORRT_NAMES = {
    "max_workspace_size_bytes": "trt_max_workspace_size",
    "int8_calibration_table_name": "trt_int8_calibration_table_name",
    "int8_use_native_calibration_table": "trt_int8_use_native_calibration_table",
}
_GRAPH_LEVELS = {-1: "basic", 1: "extended", 2: "none"}
_MAX_INSTANCES = 256

Fingerprint = frozenset[tuple[Path, model_version.Stamp]]


@dataclass(frozen=True)
class Plan:
    """One version of a model."""

    name: str
    version: str
    folder: Path
    config: Config
    """Of a Python model's, only `model` counts, and of an ensemble's nothing."""
    declared: Any
    """The ModelConfig message, which is empty where there is no config.pbtxt."""
    devices: tuple[str, ...]
    """The device of each instance."""
    backend: str

    @property
    def step_names(self) -> set[str]:
        """The models that an ensemble runs."""
        return {step.model_name for step in self.declared.ensemble_scheduling.step}


def make_plans(name: str, source: Path, settings: ServerSettings, override: Any = None) -> list[Plan]:
    """The versions to serve from a file or folder, oldest first. `override` stands in for config.pbtxt."""
    is_folder = source.is_dir()
    folder = source if is_folder else source.parent
    declared = override if override is not None else _declared(source)
    if declared.name not in ("", name, source.name):
        raise ConfigError(f"The configuration names the model {brief(declared.name)}, not {name!r}. Fix one.")
    if is_folder:
        config_file = layout.config_file(source)
    else:
        config_file = source if source.suffix.lower() in CONFIG_SUFFIXES else None
    backend = model_config.declared_backend(declared) or _backend_of_files(source, declared)
    model_config.check_for(declared, backend)
    if backend == PYTHON:
        _check_may_run_code(source, settings, is_uploaded=override is not None)
    if config_file and backend == BACKEND:
        base = Config.from_file(config_file)
    elif is_folder:
        file_name = declared.default_model_filename or (
            layout.PYTHON_FILE if backend == PYTHON else layout.MODEL_FILE
        )
        base = Config(model_config.inside(folder, file_name, "default_model_filename"))
    else:
        base = Config(source)
    if "device" not in base.model_fields_set:
        base = base.replace(device=settings.device)
    devices = _devices(declared, base.device) or (base.device,) * (base.pool_size or settings.instances)
    if backend == BACKEND:
        base = base.replace(device=devices[0], **_run_settings(declared, base, folder, "cpu" not in devices))
    files = _version_files(base.model, folder, declared) if is_folder else {1: base.model}
    return [
        Plan(name, str(version), folder, base.replace(model=file), declared, devices, backend)
        for version, file in files.items()
    ]


def fingerprint(name: str, source: Path, settings: ServerSettings) -> Fingerprint:
    """A value that changes when a file of the model is added, removed, replaced or written."""
    marks = {(path, model_version.stamp(path)) for path in layout.files_under(source)}
    with suppress(TensorbindError, OSError):  # The load will say what is wrong.
        for plan in make_plans(name, source, settings):
            marks.update(model_version.stamps(plan.config) if plan.backend == BACKEND else ())
    return frozenset(marks)


def is_python(source: Path) -> bool:
    """Whether a repository's own files make this a Python model."""
    declared = _declared(source)
    return (model_config.declared_backend(declared) or _backend_of_files(source, declared)) == PYTHON


def _backend_of_files(source: Path, declared: Any) -> str:
    if not source.is_dir() or layout.config_file(source):
        return BACKEND
    if declared.default_model_filename:
        return PYTHON if declared.default_model_filename.endswith(".py") else BACKEND
    has_onnx = layout.has_version_of(source, layout.MODEL_FILE) or (source / layout.MODEL_FILE).exists()
    return PYTHON if not has_onnx and layout.has_version_of(source, layout.PYTHON_FILE) else BACKEND


def _check_may_run_code(source: Path, settings: ServerSettings, *, is_uploaded: bool) -> None:
    if is_uploaded or not source.is_dir():
        raise ConfigError(
            "A load request may not bring or configure a Python model. Put it in the repository."
        )
    if not settings.allow_python_models:
        # With no configuration, nothing says that the file was meant to be served.
        failure = ConfigError if (source / layout.PBTXT).is_file() else model_config.UnsupportedModelError
        raise failure(
            "It is a Python model, which is code. If you trust everybody who can write to the repository, "
            "start the server with --allow-python-models."
        )


def _declared(source: Path) -> Any:
    if not (source / layout.PBTXT).is_file():
        return model_config.parse_pbtxt(b"")
    with (source / layout.PBTXT).open("rb") as file:
        return model_config.parse_pbtxt(file.read(model_config.MAX_CONFIG_BYTES + 1))


def _version_files(model: Path | bytes, folder: Path, declared: Any) -> dict[int, Path | bytes]:
    folders = layout.version_folders(folder)
    if not folders:
        return {1: model}
    if isinstance(model, bytes) or not model.is_relative_to(folder):
        raise ConfigError(f"{folder.name} has version folders, so its Config must name a file inside them.")
    policy = declared.version_policy
    if policy.HasField("specific"):
        chosen = sorted(folders.keys() & set(policy.specific.versions))
    else:
        chosen = sorted(folders)[0 if policy.HasField("all") else -(policy.latest.num_versions or 1) :]
    if not chosen:
        raise ModelNotFoundError(
            f"version_policy asks for versions {brief(sorted(policy.specific.versions))}, "
            f"but {folder.name} has {brief(sorted(folders))}."
        )
    files = {version: folders[version] / model.relative_to(folder) for version in chosen}
    # A model with external weights may be a folder of that name.
    return {version: file / layout.MODEL_FILE if file.is_dir() else file for version, file in files.items()}


def _devices(declared: Any, default: str) -> tuple[str, ...]:
    devices: list[str] = []
    for group in declared.instance_group:
        places = _places(group, default)
        if len(devices) + len(places) * (group.count or 1) > _MAX_INSTANCES:
            raise ConfigError(
                f"instance_group asks for more than {_MAX_INSTANCES} instances. Lower its count."
            )
        devices += places * (group.count or 1)
    return tuple(devices)


def _places(group: Any, default: str) -> list[str]:
    if group.kind in (_KIND_CPU, _KIND_MODEL):
        return ["cpu" if group.kind == _KIND_CPU else default]
    if not group.gpus and default.startswith("cuda:") and default != "cuda:0":
        return [default]
    present = usable_gpus()
    wanted = list(group.gpus) or present or [0]
    # Only KIND_AUTO settles for the CPU. For KIND_GPU, the load says what is wrong with the GPU.
    return (
        [f"cuda:{index}" for index in wanted]
        if group.kind == _KIND_GPU or set(wanted) <= set(present)
        else ["cpu"]
    )


def usable_gpus() -> list[int]:
    return [] if engine.cuda_problem() else list(range(driver().device_count()))


def _run_settings(declared: Any, base: Config, folder: Path, on_gpu: bool) -> dict[str, Any]:
    """The Config settings that a config.pbtxt implies."""
    changes: dict[str, Any] = {}
    optimization = declared.optimization
    if "intra_op_thread_count" in declared.parameters:
        threads = declared.parameters["intra_op_thread_count"].string_value
        changes["threads"] = None if threads == "0" else threads
    if optimization.graph.level in _GRAPH_LEVELS:
        changes["optimization"] = _GRAPH_LEVELS[optimization.graph.level]
    if optimization.cuda.graphs:
        changes["cuda_graphs"] = "auto"
    for item in optimization.execution_accelerators.gpu_execution_accelerator:
        if item.name == "tensorrt":
            changes["cuda"] = base.cuda.replace(tensorrt=True)
        if item.name in _PROVIDERS and item.parameters and on_gpu:
            name, earlier = _PROVIDERS[item.name], changes.get("providers", base.providers)
            options = next((each.options for each in earlier if each.name == name), {}) | _options(item)
            changes["providers"] = [
                *(each for each in earlier if each.name != name),
                Provider(name=name, options=options),
            ]
    if libraries := declared.model_operations.op_library_filename:
        changes["custom_ops"] = [folder / library for library in libraries]
    if states := declared.sequence_batching.state:
        batch = (1,) if declared.max_batch_size else ()
        changes["state"] = {state.output_name: _state(state, batch) for state in states}
    return changes


def _options(accelerator: Any) -> dict[str, str]:
    """Triton's parameters of an accelerator, as the options of onnxruntime's provider."""
    options: dict[str, str] = {}
    for name, value in sorted(accelerator.parameters.items()):
        if accelerator.name == "tensorrt" and name == "precision_mode":
            if value.upper() not in ("FP32", "FP16", "INT8"):
                raise ConfigError(f"precision_mode is {brief(value)}, but it must be FP32, FP16 or INT8.")
            options |= {f"trt_{mode}_enable": str(value.lower() == mode) for mode in ("fp16", "int8")}
        elif accelerator.name == "tensorrt":
            is_switch = name.endswith(("_enable", "_native_calibration_table"))
            switch = {"1": "True", "0": "False", "true": "True", "false": "False"}.get(value.lower(), value)
            options[_TENSORRT_NAMES.get(name, name)] = switch if is_switch else value
        else:
            options[name] = value
    return options


def _state(declared: Any, batch: tuple[int, ...], free_size: int | None = None) -> State:
    dims = tuple(declared.initial_state[0].dims if declared.initial_state else declared.dims)
    sizes: tuple[Any, ...] = tuple(size if size >= 0 else free_size for size in dims)
    return State(input=declared.input_name, shape=batch + sizes if dims and None not in sizes else None)


def with_free_state_at_one(plan: Plan) -> Config | None:
    """For a model that does not show what its state starts as: free sizes of 1, as in Triton."""
    states, batch = plan.declared.sequence_batching.state, (1,) if plan.declared.max_batch_size else ()
    config = plan.config.replace(state={state.output_name: _state(state, batch, 1) for state in states})
    return config if states and config != plan.config else None
