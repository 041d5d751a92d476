"""From a Config to a loaded model, on the providers that were asked for and no others."""

from pathlib import Path
from typing import Any

from tensorbind.config import Config
from tensorbind.config.session_options import DISABLED_OPTIMIZERS
from tensorbind.errors import DeviceError, GraphCaptureError, ModelError, TensorbindError
from tensorbind.memory.cuda.context import driver
from tensorbind.place import CPU, Place
from tensorbind.runtime import model_file, weights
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
from tensorbind.runtime.options import session_options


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


class _Loader:
    def __init__(self, config: Config, place: Place, providers: Providers) -> None:
        self._config = config
        self._place = place
        self._providers = providers

    def load(self) -> LoadedModel:
        config = self._config
        # Other providers compile parts of the graph, and such a graph cannot be saved.
        if config.optimized_cache and not config.providers and not config.cuda.tensorrt:
            cache = OptimizedCache(config, self._place)
            loaded = cache.load(self._options(), self._open) or cache.fill(self._options(), self._original)
            if loaded is not None:
                return loaded
        return self._original(self._options())

    def _options(self) -> Any:
        return session_options(self._config, self._place)

    def _open(self, model: Path | bytes, options: Any, folder: Path | None = None) -> LoadedModel:
        with weights.prepared(model, folder, options, private=self._config.private_weights) as source:
            disabled = self._config.session_options.get(DISABLED_OPTIMIZERS)
            loaded = open_model(source, options, self._providers, disabled)
        loaded.session._model_bytes = None  # Kept for a change of providers, it would double the weights.
        return loaded

    def _original(self, options: Any) -> LoadedModel:
        config = self._config
        if self._place.is_cuda and config.cuda.float16 and self._providers[0][0] != TENSORRT_PROVIDER:
            return self._open(model_file.in_float16(config), options)
        return self._open(config.model, options, config.external_data_dir)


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
