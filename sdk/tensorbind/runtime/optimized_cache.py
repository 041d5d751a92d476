"""Optimised models, kept so that the next load skips the optimisation."""

import logging
import platform
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorbind.config import Config
from tensorbind.memory.cuda.context import driver
from tensorbind.place import Place
from tensorbind.runtime.engine import LoadedModel
from tensorbind.runtime.environment import ort, version
from tensorbind.runtime.model_cache import MODEL, ModelCache

_WEIGHTS = "weights.bin"
_logger = logging.getLogger("tensorbind")


class OptimizedCache:
    """One model's entry, named for all that the optimised graph depends on."""

    def __init__(self, config: Config, place: Place) -> None:
        card = driver().device_name(place.device_id) if place.is_cuda else None
        gpu_settings = (config.cuda.nhwc, config.cuda.float16) if place.is_cuda else None
        self._cache = ModelCache(config)
        settings = config.optimization, sorted(config.session_options.items()), gpu_settings
        self._key = self._cache.key(version(), settings, card, _instruction_set())

    def load(self, options: Any, load: Callable[[Path, Any], LoadedModel]) -> LoadedModel | None:
        """The cached model, or None if there is none that is whole and current."""
        if self._cache.record(self._key) is None:
            return None
        options.graph_optimization_level = ort().GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            return load(self._cache.path(self._key), options)
        except Exception as error:  # It is as it was saved, so saving it again would not help.
            _logger.warning(
                "optimized_cache: %s does not load, and is not used. %s", self._cache.path(self._key), error
            )
            return None

    def fill(self, options: Any, load: Callable[[Any], LoadedModel]) -> LoadedModel | None:
        """Load the original and keep its optimised form. None if that fails: the cache is never needed."""
        loaded = []

        def write(folder: Path) -> dict[str, Any]:
            options.optimized_model_filepath = str(folder / MODEL)
            options.add_session_config_entry(
                "session.optimized_model_external_initializers_file_name", _WEIGHTS
            )
            loaded.append(load(options))
            return {}

        if not self._cache.path(self._key).exists():
            with suppress(Exception):
                self._cache.add(self._key, write)
        return loaded[0] if loaded else None


def _instruction_set() -> str:
    """The optimised graph holds weights laid out for this CPU's vector width."""
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith(("flags", "Features")):
                return line
    return f"{platform.machine()} {platform.node()}"
