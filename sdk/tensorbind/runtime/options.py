"""A Config in onnxruntime's terms."""

import os
from contextlib import suppress
from typing import Any

from tensorbind.config import Config
from tensorbind.config.session_options import DISABLED_OPTIMIZERS, ENUMS, is_entry
from tensorbind.errors import ConfigError, DeviceError, suggestion
from tensorbind.memory.cuda.stream import Stream
from tensorbind.place import Place
from tensorbind.runtime.cores import usable_cores
from tensorbind.runtime.engine import CPU_PROVIDER, CUDA_PROVIDER, TENSORRT_PROVIDER, Providers
from tensorbind.runtime.environment import available_providers, ort

_LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
_GPU_PROVIDERS = {CUDA_PROVIDER, TENSORRT_PROVIDER}
_SEVERITIES = ["verbose", "info", "warning", "error", "fatal"]


def thread_count(config: Config) -> int:
    return config.threads or usable_cores()


def session_options(config: Config, place: Place) -> Any:
    options = ort().SessionOptions()
    options.intra_op_num_threads = thread_count(config)
    is_parallel = config.session_options.get("execution_mode") == "ORT_PARALLEL"
    options.inter_op_num_threads = thread_count(config) if is_parallel else 1
    for name, value in config.session_options.items():
        if is_entry(name):
            options.add_session_config_entry(name, value)
        elif name != DISABLED_OPTIMIZERS:
            setattr(
                options, name, getattr(getattr(ort(), ENUMS[name]), str(value)) if name in ENUMS else value
            )
    options.graph_optimization_level = getattr(ort().GraphOptimizationLevel, _LEVELS[config.optimization])
    options.log_severity_level = _SEVERITIES.index(config.log_level)
    if config.spinning is None:
        options.add_session_config_entry("session.force_spinning_stop", "1")
    elif not config.spinning:
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if place.is_cuda:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if config.profile is not None:
        _enable_profiling(options, config)
    for library in config.custom_ops:
        try:
            options.register_custom_ops_library(str(library))
        except Exception as error:
            raise ConfigError(
                f"custom_ops: {str(library)!r} cannot be loaded: {error}. Give the path of a shared "
                "library that exports RegisterCustomOps."
            ) from None
    return options


def _enable_profiling(options: Any, config: Config) -> None:
    assert config.profile is not None
    try:
        config.profile.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"profile: its folder cannot be made ({error}). Choose another path.") from None
    options.enable_profiling = True
    # onnxruntime adds only the time, so sessions that start together would write to one file.
    options.profile_file_prefix = f"{config.profile}_{os.urandom(4).hex()}"


def run_options(config: Config, entries: dict[str, str] | None = None) -> Any:
    options = ort().RunOptions()
    options.log_severity_level = _SEVERITIES.index(config.log_level)
    for key, value in ({"gpu_graph_id": "-1"} | (entries or {})).items():
        options.add_run_config_entry(key, value)
    return options


def providers(config: Config, place: Place, stream: Stream | None, *, graphs: bool = False) -> Providers:
    """The providers in order of preference, each with its options. `graphs` is onnxruntime's own mode."""
    chosen = {provider.name: dict(provider.options) for provider in config.providers}
    if place.is_cuda:
        # The first GPU is the default, and naming it prints a warning.
        ours = {"device_id": str(place.device_id)} if place.device_id else {}
        if stream is not None:
            ours |= {"user_compute_stream": str(stream.handle)}
        for name in _GPU_PROVIDERS & chosen.keys():
            chosen[name].pop("device_id", None)
        if config.cuda.tensorrt or TENSORRT_PROVIDER in chosen:
            given = chosen.pop(TENSORRT_PROVIDER, {})
            chosen = {TENSORRT_PROVIDER: _tensorrt_options(config) | given | ours} | chosen
        ours = ours | {"enable_cuda_graph": str(int(graphs))}
        chosen[CUDA_PROVIDER] = _cuda_options(config) | chosen.get(CUDA_PROVIDER, {}) | ours
        if graphs:  # A trial load, whose tiny limit the caller's options must not lift.
            chosen[CUDA_PROVIDER] |= _cuda_options(config)
        chosen.pop(CPU_PROVIDER, None)
    elif config.device == "auto":
        chosen = {name: given for name, given in chosen.items() if name not in _GPU_PROVIDERS}
    elif named := sorted(_GPU_PROVIDERS & chosen.keys()):
        raise ConfigError(f"providers names {named[0]}, but device is 'cpu'. Set device='cuda' as well.")
    for name in chosen.keys() - {*available_providers(), CUDA_PROVIDER}:
        failure = DeviceError if name == TENSORRT_PROVIDER else ConfigError
        raise failure(f"This onnxruntime has no provider {name!r}. {suggestion(name, available_providers())}")
    chosen.setdefault(CPU_PROVIDER, {})
    return list(chosen.items())


def _cuda_options(config: Config) -> dict[str, str]:
    settings = config.cuda
    options = {
        "use_tf32": str(int(settings.tf32)),
        "cudnn_conv_algo_search": settings.conv_search.upper(),
        "prefer_nhwc": str(int(settings.nhwc)),
    }
    if settings.memory_limit is not None:
        # Growing by powers of two would reach the limit with half of it unused.
        options |= {
            "gpu_mem_limit": str(int(settings.memory_limit)),
            "arena_extend_strategy": "kSameAsRequested",
        }
    return options


def _tensorrt_options(config: Config) -> dict[str, str]:
    options = {"trt_fp16_enable": str(config.cuda.float16)}
    if config.cuda.engine_cache is not None:
        with suppress(OSError):  # The provider will say what is wrong.
            config.cuda.engine_cache.mkdir(0o700, parents=True, exist_ok=True)
        options |= {"trt_engine_cache_enable": "True", "trt_engine_cache_path": str(config.cuda.engine_cache)}
    return options
