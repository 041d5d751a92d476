"""Triton's model configuration: config.pbtxt, and its JSON form in a load request."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from google.protobuf import json_format, text_format

from tensorbind.config.base import brief
from tensorbind.errors import ConfigError
from tensorbind.serving.protocol.descriptors import message_class
from tensorbind.text import decode

MAX_CONFIG_BYTES = 1 << 20
BACKEND, PYTHON, ENSEMBLE = "onnxruntime", "python", "ensemble"
_PLATFORMS = {BACKEND: "onnxruntime_onnx", PYTHON: "", ENSEMBLE: "ensemble"}
_BACKENDS = {"onnxruntime_onnx": BACKEND, "onnx_onnxv1": BACKEND} | {name: name for name in _PLATFORMS}


class UnsupportedModelError(ConfigError):
    """The folder is meant for another server, so the rest of a repository is served without it."""


def parse_pbtxt(data: bytes) -> Any:
    """The ModelConfig message in `data`, once it is known to ask for nothing that cannot be served."""
    _check_size(data)
    text = decode(data, "config.pbtxt", ConfigError)
    try:
        config = text_format.Parse(text, message_class("ModelConfig")())
    except (text_format.ParseError, ValueError, RecursionError) as error:
        raise ConfigError(f"config.pbtxt is not a model configuration: {_shortened(error)}") from None
    return _checked(config)


def parse_json(data: bytes) -> Any:
    """As `parse_pbtxt`, for the JSON form in a load request."""
    config = from_json(data, "The config parameter")
    if config.model_operations.op_library_filename:
        raise ConfigError("A load request may not name operator libraries. Put them in config.pbtxt.")
    # Some name libraries, or folders to write to.
    for item in config.optimization.execution_accelerators.gpu_execution_accelerator:
        for name in item.parameters.keys() - {"precision_mode", "max_workspace_size_bytes"}:
            raise ConfigError(
                f"A load request may not set the accelerator's {brief(name)}. Put it in config.pbtxt."
            )
    return config


def from_json(data: bytes, subject: str) -> Any:
    _check_size(data)
    try:
        config = json_format.Parse(data, message_class("ModelConfig")())
    except (json_format.ParseError, ValueError) as error:
        raise ConfigError(f"{subject} is not a model configuration: {_shortened(error)}") from None
    return _checked(config)


def _check_size(data: bytes) -> None:
    if len(data) > MAX_CONFIG_BYTES:
        raise ConfigError(f"The model configuration is over {MAX_CONFIG_BYTES:,} bytes. Shorten it.")


def _shortened(error: Exception) -> str:
    message = " ".join(str(error).encode(errors="backslashreplace").decode().split())
    return message if len(message) <= 300 else f"{message[:100]} ... {message[-200:]}"


def _checked(config: Any) -> Any:
    declared_backend(config)
    sequences = config.sequence_batching
    _refuse(
        "is not supported",
        model_repository_agents=config.model_repository_agents.agents,
        batch_input=config.batch_input,
        batch_output=config.batch_output,
        iterative_sequence=sequences.iterative_sequence,
        data_file=any(initial.data_file for state in sequences.state for initial in state.initial_state),
        model_namespace=any(step.model_namespace for step in config.ensemble_scheduling.step),
    )
    if config.max_batch_size < 0 or any(group.count < 0 for group in config.instance_group):
        raise ConfigError("max_batch_size and an instance_group's count must not be negative.")
    return config


def _refuse(reason: str, **settings: object) -> None:
    for setting, used in settings.items():
        if used:
            raise ConfigError(f"The configuration uses {setting}, which {reason}. Remove it.")


def declared_backend(config: Any) -> str | None:
    """What the configuration says runs the model, if it says."""
    for name in filter(None, (config.platform, config.backend)):
        if name not in _BACKENDS:
            raise UnsupportedModelError(
                f"The configuration asks for {brief(name)}, but only ONNX models, Python models and "
                f'ensembles are served. Export the model to ONNX and set backend: "{BACKEND}".'
            )
    named = {_BACKENDS[name] for name in (config.platform, config.backend) if name}
    named |= {ENSEMBLE} if config.HasField("ensemble_scheduling") else set()
    if len(named) > 1:
        raise ConfigError(
            f"platform, backend and ensemble_scheduling disagree: they ask for {' and '.join(sorted(named))}."
        )
    return named.pop() if named else None


def check_for(config: Any, backend: str) -> None:
    """Refuse what only another kind of model can do."""
    _refuse(
        f"is not supported for the {backend} back end",
        decoupled=backend == BACKEND and config.model_transaction_policy.decoupled,
        state=backend != BACKEND and config.sequence_batching.state,
        control_input=backend == ENSEMBLE and config.sequence_batching.control_input,
    )


def named(declared: Any, name: str, backend: str) -> Any:
    """A copy that says which model it is for, and what runs that."""
    config = type(declared)()
    config.CopyFrom(declared)
    config.name, config.platform, config.backend = name, _PLATFORMS[backend], backend * (backend != ENSEMBLE)
    return config


def settings_without_effect(config: Any, backend: str) -> Iterator[str]:
    """What a configuration sets that changes no result and is not acted on."""
    batching, accelerators = config.dynamic_batching, config.optimization.execution_accelerators
    candidates = {
        "max_queue_delay_microseconds": batching.max_queue_delay_microseconds,
        "preferred_batch_size": batching.preferred_batch_size,
        "priority_queue_policy": batching.priority_queue_policy,
        "response_cache": config.response_cache.enable,
        "rate_limiter": any(group.HasField("rate_limiter") for group in config.instance_group),
        "secondary_devices": any(group.secondary_devices for group in config.instance_group),
        "cpu_execution_accelerator": accelerators.cpu_execution_accelerator,
        "graph_spec": config.optimization.cuda.graph_spec,
        "cc_model_filenames": config.cc_model_filenames,
        "metric_tags": config.metric_tags,
        "model_metrics": config.model_metrics.metric_control,
        "max_inflight_requests": config.ensemble_scheduling.max_inflight_requests,
        "model_warmup": backend == ENSEMBLE and config.model_warmup,
    }
    yield from (name for name, used in candidates.items() if used)
    for item in accelerators.gpu_execution_accelerator:
        if item.name not in ("cuda", "tensorrt"):
            yield f"gpu_execution_accelerator.{item.name}"
    for name in sorted(config.parameters):
        # A Python model reads its own.
        if name == "EXECUTION_ENV_PATH" if backend == PYTHON else name != "intra_op_thread_count":
            yield f"parameters.{name}"


def inside(folder: Path, relative: str, setting: str) -> Path:
    """The file that a configuration or an upload names, which must not lead out of `folder`."""
    path = PurePosixPath(relative)
    if (
        not path.parts
        or path.is_absolute()
        or ".." in path.parts
        or any(mark in relative for mark in "\0\\:")
    ):
        raise ConfigError(f"{setting} is {brief(relative)}, but it must be a path inside the model's folder.")
    return folder.joinpath(*path.parts)
