"""From a Config to a loaded model, on the providers that were asked for and no others."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from tensorbind.config import Config
from tensorbind.errors import DeviceError, GraphCaptureError, ModelError, TensorbindError
from tensorbind.memory.cuda.context import driver
from tensorbind.place import CPU, Place
from tensorbind.runtime import model_file
from tensorbind.runtime.diagnose import check_model_source, explain_load_failure, external_files
from tensorbind.runtime.engine import (
    CPU_PROVIDER,
    TENSORRT_PROVIDER,
    LoadedModel,
    Providers,
    open_model,
    preload_cuda_libraries,
)
from tensorbind.runtime.failures import TENSORRT_CURE, device_failure, is_out_of_memory, out_of_memory, tidy
from tensorbind.runtime.optimized_cache import OptimizedCache
from tensorbind.runtime.options import DATA_FOLDER_ENTRY, session_options

# Weights given in memory are embedded in the model, under protobuf's limit.
_LARGEST_EMBEDDED = (2 << 30) - (1 << 20)


def load(config: Config, place: Place, providers: Providers) -> LoadedModel:
    if not place.is_cuda:
        return _load(config, place, providers)
    # A load waits for the whole device, and changes the thread's current one.
    with driver().device_wide, driver().current(place.device_id):
        return _load(config, place, providers)


def _load(config: Config, place: Place, providers: Providers) -> LoadedModel:
    check_model_source(config.model)
    if isinstance(config.model, bytes) and config.external_data_dir is None and external_files(config.model):
        # onnxruntime would take the weights from whatever lies in the working directory.
        raise explain_load_failure(config.model, "", None)
    try:
        loaded = _Loader(config, place, providers).load()
    except TensorbindError:
        raise
    except Exception as error:  # onnxruntime's classes derive straight from Exception.
        raise explain(config, place, str(error)) from None
    for name, _ in providers:
        if name not in loaded.providers():
            raise _not_started(name, "onnxruntime dropped it")
    for arena in {CPU, place}:
        loaded.prime_arena(arena)
    return loaded


def data_folder(config: Config) -> Path | None:
    return config.model.parent if isinstance(config.model, Path) else config.external_data_dir


class _Loader:
    def __init__(self, config: Config, place: Place, providers: Providers) -> None:
        self._config = config
        self._place = place
        self._providers = providers
        self._folder = data_folder(config)

    def load(self) -> LoadedModel:
        config = self._config
        # Other providers compile parts of the graph, and such a graph cannot be saved.
        if config.optimized_cache and not config.providers and not config.cuda.tensorrt:
            cache = OptimizedCache(config, self._place, self._folder)
            loaded = cache.load(self._options(), self._open) or cache.fill(self._options(), self._original)
            if loaded is not None:
                return loaded
        return self._original(self._options())

    def _options(self) -> Any:
        return session_options(self._config, self._place)

    def _open(self, model: Path | bytes, options: Any) -> LoadedModel:
        return open_model(model, options, self._providers)

    def _original(self, options: Any) -> LoadedModel:
        config = self._config
        if self._place.is_cuda and config.cuda.float16 and self._providers[0][0] != TENSORRT_PROVIDER:
            return self._open(model_file.in_float16(config.model, self._folder), options)
        if config.private_weights and self._folder is not None and (names := external_files(config.model)):
            return self._open_privately({name: _inside(self._folder, name) for name in names}, options)
        return self._open(config.model, options)

    def _open_privately(self, weights: dict[str, Path], options: Any) -> LoadedModel:
        model = self._config.model
        if all(path.stat().st_size < _LARGEST_EMBEDDED for path in weights.values()):
            contents = [np.fromfile(path, np.uint8) for path in weights.values()]
            sizes = [content.size for content in contents]
            options.add_external_initializers_from_files_in_memory(list(weights), contents, sizes)
            return self._open(model, options)
        # A mapping outlives its file's name, so nobody can change these copies once they are deleted.
        with tempfile.TemporaryDirectory(prefix="tensorbind-", ignore_cleanup_errors=True) as folder:
            for name, path in weights.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, Path(folder, name))
            options.add_session_config_entry(DATA_FOLDER_ENTRY, folder)
            return self._open(model if isinstance(model, bytes) else model.read_bytes(), options)


def _inside(folder: Path, location: str) -> Path:
    if Path(location).is_absolute() or ".." in Path(location).parts:
        raise ModelError(
            f"The model's external data {location!r} lies outside its folder. Save it beside the model."
        )
    return folder / location


def explain(config: Config, place: Place, message: str) -> TensorbindError:
    """What to raise for a load that onnxruntime refused with `message`."""
    if "graph capture feature" in message or "CUDA Graph feature" in message:
        return GraphCaptureError(tidy(message))
    if is_out_of_memory(message):
        return out_of_memory(place, message)(
            f"Out of memory while loading the model on {place}: {tidy(message)} "
            "Free some memory, or raise cuda.memory_limit if it is set."
        )
    if place.is_cuda and (failure := device_failure(message, place)):
        return failure
    if "Failed to load library" in message:
        return _not_started("The provider", tidy(message))
    if "provider option" in message.lower():
        return ModelError(f"A provider refused its options: {tidy(message)} Correct them in the Config.")
    return explain_load_failure(config.model, message, config.external_data_dir)


def _not_started(provider: str, reason: str) -> DeviceError:
    printed = preload_cuda_libraries() if preload_cuda_libraries.cache_info().currsize else ""
    cure = "A library is probably missing: install tensorbind's `cuda` extra, or run `tensorbind doctor`."
    return DeviceError(
        f"{provider} could not start ({reason}), and the model was not left to run on {CPU_PROVIDER}. "
        f"{TENSORRT_CURE if provider == TENSORRT_PROVIDER else cure} {printed}".strip()
    )
