"""Turns a model's files and the server's settings into what to load."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorbind.config import Config, State
from tensorbind.config.base import brief
from tensorbind.config.config import CONFIG_SUFFIXES
from tensorbind.errors import ConfigError, ModelNotFoundError, TensorbindError
from tensorbind.runtime import model_version
from tensorbind.serving.repository import layout, model_config
from tensorbind.serving.settings import ServerSettings

_KIND_GPU, _KIND_CPU = 1, 2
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
    declared: Any
    """The ModelConfig message, which is empty where there is no config.pbtxt."""
    devices: tuple[str, ...]
    """The device of each instance."""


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
    if config_file:
        base = Config.from_file(config_file)
    elif is_folder:
        file_name = declared.default_model_filename or layout.MODEL_FILE
        base = Config(model_config.inside(folder, file_name, "default_model_filename"))
    else:
        base = Config(source)
    if "device" not in base.model_fields_set:
        base = base.replace(device=settings.device)
    devices = _devices(declared, base.device) or (base.device,) * (base.pool_size or settings.instances)
    base = base.replace(device=devices[0], **_run_settings(declared, base, folder))
    files = _version_files(base.model, folder, declared) if is_folder else {1: base.model}
    return [
        Plan(name, str(version), folder, base.replace(model=file), declared, devices)
        for version, file in files.items()
    ]


def fingerprint(name: str, source: Path, settings: ServerSettings) -> Fingerprint:
    """A value that changes when a file of the model is added, removed, replaced or written."""
    marks = {(path, model_version.stamp(path)) for path in layout.files_under(source)}
    with suppress(TensorbindError, OSError):  # The load will say what is wrong.
        for plan in make_plans(name, source, settings):
            marks.update(model_version.stamps(plan.config))
    return frozenset(marks)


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
        chosen = sorted(set(policy.specific.versions))
    else:
        chosen = sorted(folders)[0 if policy.HasField("all") else -(policy.latest.num_versions or 1) :]
    if not chosen or not folders.keys() >= set(chosen):
        raise ModelNotFoundError(
            f"version_policy asks for versions {brief(chosen)}, "
            f"but {folder.name} has {brief(sorted(folders))}."
        )
    files = {version: folders[version] / model.relative_to(folder) for version in chosen}
    # A model with external weights may be a folder of that name.
    return {version: file / layout.MODEL_FILE if file.is_dir() else file for version, file in files.items()}


def _devices(declared: Any, default: str) -> tuple[str, ...]:
    devices: list[str] = []
    for group in declared.instance_group:
        if group.kind == _KIND_CPU:
            places = ["cpu"]
        elif group.gpus:
            places = [f"cuda:{index}" for index in group.gpus]
        else:
            places = ["cuda:0" if group.kind == _KIND_GPU and not default.startswith("cuda") else default]
        if len(devices) + len(places) * (group.count or 1) > _MAX_INSTANCES:
            raise ConfigError(
                f"instance_group asks for more than {_MAX_INSTANCES} instances. Lower its count."
            )
        devices += places * (group.count or 1)
    return tuple(devices)


def _run_settings(declared: Any, base: Config, folder: Path) -> dict[str, Any]:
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
    if any(item.name == "tensorrt" for item in optimization.execution_accelerators.gpu_execution_accelerator):
        changes["cuda"] = base.cuda.replace(tensorrt=True)
    if libraries := declared.model_operations.op_library_filename:
        changes["custom_ops"] = [folder / library for library in libraries]
    if states := declared.sequence_batching.state:
        batch = (1,) if declared.max_batch_size else ()
        changes["state"] = {state.output_name: _state(state, batch) for state in states}
    return changes


def _state(declared: Any, batch: tuple[int, ...]) -> State:
    dims = tuple(declared.initial_state[0].dims if declared.initial_state else declared.dims)
    return State(input=declared.input_name, shape=batch + dims if dims and min(dims) >= 0 else None)
