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
PLATFORM, BACKEND = "onnxruntime_onnx", "onnxruntime"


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
    """As `parse_pbtxt`, for protobuf's JSON form."""
    _check_size(data)
    try:
        config = json_format.Parse(data, message_class("ModelConfig")())
    except (json_format.ParseError, ValueError) as error:
        raise ConfigError(f"The config parameter is not a model configuration: {_shortened(error)}") from None
    if config.model_operations.op_library_filename:
        raise ConfigError("A load request may not name operator libraries. Put them in config.pbtxt.")
    return _checked(config)


def _check_size(data: bytes) -> None:
    if len(data) > MAX_CONFIG_BYTES:
        raise ConfigError(f"The model configuration is over {MAX_CONFIG_BYTES:,} bytes. Shorten it.")


def _shortened(error: Exception) -> str:
    message = " ".join(str(error).encode(errors="backslashreplace").decode().split())
    return message if len(message) <= 300 else f"{message[:100]} ... {message[-200:]}"


def _checked(config: Any) -> Any:
    if config.platform not in ("", PLATFORM, "onnx_onnxv1") or config.backend not in ("", BACKEND):
        raise ConfigError(
            f"The configuration asks for {brief(config.platform or config.backend)}, "
            "but only ONNX models are "
            f'served. Export the model to ONNX and set backend: "{BACKEND}".'
        )
    sequences = config.sequence_batching
    unsupported = {
        "ensemble_scheduling": config.HasField("ensemble_scheduling"),
        "model_transaction_policy.decoupled": config.model_transaction_policy.decoupled,
        "model_repository_agents": config.model_repository_agents.agents,
        "batch_input": config.batch_input,
        "batch_output": config.batch_output,
        "control_input": sequences.control_input,
        "iterative_sequence": sequences.iterative_sequence,
        "initial_state.data_file": any(
            initial.data_file for state in sequences.state for initial in state.initial_state
        ),
    }
    for setting, used in unsupported.items():
        if used:
            raise ConfigError(f"The configuration uses {setting}, which is not supported. Remove it.")
    if config.max_batch_size < 0 or any(group.count < 0 for group in config.instance_group):
        raise ConfigError("max_batch_size and an instance_group's count must not be negative.")
    return config


def settings_without_effect(config: Any) -> Iterator[str]:
    """What a configuration sets that changes no result and is not acted on."""
    batching = config.dynamic_batching
    candidates = {
        "max_queue_delay_microseconds": batching.max_queue_delay_microseconds,
        "preferred_batch_size": batching.preferred_batch_size,
        "priority_queue_policy": batching.priority_queue_policy,
        "response_cache": config.response_cache.enable,
        "rate_limiter": any(group.HasField("rate_limiter") for group in config.instance_group),
        "cpu_execution_accelerator": config.optimization.execution_accelerators.cpu_execution_accelerator,
        "cc_model_filenames": config.cc_model_filenames,
        "metric_tags": config.metric_tags,
    }
    yield from (name for name, used in candidates.items() if used)
    yield from (f"parameters.{name}" for name in sorted(config.parameters) if name != "intra_op_thread_count")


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
