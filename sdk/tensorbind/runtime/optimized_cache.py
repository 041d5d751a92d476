"""Optimised models, kept so that the next load skips the optimisation."""

import json
import logging
import os
import platform
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorbind.cache import Store, cache_root, digest
from tensorbind.config import Config
from tensorbind.memory.cuda.context import driver
from tensorbind.place import Place
from tensorbind.runtime import model_version
from tensorbind.runtime.engine import LoadedModel
from tensorbind.runtime.environment import ort, version

_MODEL, _WEIGHTS, _MANIFEST = "model.onnx", "weights.bin", "manifest.json"
_logger = logging.getLogger("tensorbind")


class OptimizedCache:
    """One model's entry: a folder that appears whole, named for all that the optimised graph depends on."""

    def __init__(self, config: Config, place: Place) -> None:
        chosen = config.optimized_cache
        self._store = Store(chosen if isinstance(chosen, Path) else cache_root() / "optimized")
        self._config, self._sources = config, model_version.stamps(config)
        self._key = _key(config, place, model_version.checksum(self._sources))
        self._entry = self._store.folder / self._key

    def load(self, options: Any, load: Callable[[Path, Any], LoadedModel]) -> LoadedModel | None:
        """The cached model, or None if there is none that is whole and current."""
        with suppress(OSError):
            if self._store.record(f"{self._key}/{_MANIFEST}") == _stamps(self._entry):
                options.graph_optimization_level = ort().GraphOptimizationLevel.ORT_DISABLE_ALL
                try:
                    return load(self._entry / _MODEL, options)
                except Exception as error:  # It is as it was saved, so saving it again would not help.
                    _logger.warning(
                        "optimized_cache: %s does not load, and is not used. %s", self._entry, error
                    )
                    return None
        shutil.rmtree(self._entry, ignore_errors=True)
        return None

    def fill(self, options: Any, load: Callable[[Any], LoadedModel]) -> LoadedModel | None:
        """Load the original and keep its optimised form. None if that fails: the cache is never needed."""
        loaded = None
        if os.path.lexists(self._entry):
            return None
        # It also fails if another process got there first, and then the model is loaded all the same.
        with suppress(Exception), self._store.writing(self._key) as folder:
            folder.mkdir()
            options.optimized_model_filepath = str(folder / _MODEL)
            options.add_session_config_entry(
                "session.optimized_model_external_initializers_file_name", _WEIGHTS
            )
            loaded = load(options)
            if model_version.stamps(self._config) != self._sources:
                raise InterruptedError  # What was loaded is not what the entry is named for.
            (folder / _MANIFEST).write_text(json.dumps(_stamps(folder)))
        return loaded


def _stamps(folder: Path) -> dict[str, list[int]]:
    statuses = {name: (folder / name).stat() for name in (_MODEL, _WEIGHTS) if (folder / name).exists()}
    return {name: [status.st_size, status.st_mtime_ns, status.st_ino] for name, status in statuses.items()}


def _key(config: Config, place: Place, files: str) -> str:
    card = driver().device_name(place.device_id) if place.is_cuda else None
    gpu_settings = (config.cuda.nhwc, config.cuda.float16) if place.is_cuda else None
    facts = (version(), config.optimization, card, gpu_settings, _instruction_set())
    given = digest(config.model) if isinstance(config.model, bytes) else None
    return digest(repr((given, files, facts)).encode())[:32]


def _instruction_set() -> str:
    """The optimised graph holds weights laid out for this CPU's vector width."""
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith(("flags", "Features")):
                return line
    return f"{platform.machine()} {platform.node()}"
