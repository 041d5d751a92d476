"""Optimised models, kept so that the next load skips the optimisation."""

import json
import platform
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorbind.cache import Store, cache_root, digest
from tensorbind.config import Config
from tensorbind.memory.cuda.context import driver
from tensorbind.place import Place
from tensorbind.runtime.diagnose import external_files
from tensorbind.runtime.engine import LoadedModel
from tensorbind.runtime.environment import ort, version

_MODEL, _WEIGHTS, _MANIFEST = "model.onnx", "weights.bin", "manifest.json"


class OptimizedCache:
    """One model's entry: a folder that appears whole, named for all that the optimised graph depends on."""

    def __init__(self, config: Config, place: Place, data_folder: Path | None) -> None:
        chosen = config.optimized_cache
        self._store = Store(chosen if isinstance(chosen, Path) else cache_root() / "optimized")
        self._key = _key(config, place)
        self._entry = self._store.folder / self._key
        self._model = config.model
        self._data_folder = data_folder or Path()

    def load(self, options: Any, load: Callable[[Path, Any], LoadedModel]) -> LoadedModel | None:
        """The cached model, or None if there is none that is whole and current."""
        try:
            manifest = self._store.record(f"{self._key}/{_MANIFEST}")
            if manifest == {"files": _stamps(self._entry), "sources": self._digests(manifest["sources"])}:
                options.graph_optimization_level = ort().GraphOptimizationLevel.ORT_DISABLE_ALL
                return load(self._entry / _MODEL, options)
        except Exception:  # Whatever is wrong with it, the original model is the cure.
            pass
        shutil.rmtree(self._entry, ignore_errors=True)
        return None

    def fill(self, options: Any, load: Callable[[Any], LoadedModel]) -> LoadedModel | None:
        """Load the original and keep its optimised form. None if that fails: the cache is never needed."""
        loaded = None
        # It also fails if another process got there first, and then the model is loaded all the same.
        with suppress(Exception), self._store.writing(self._key) as folder:
            folder.mkdir()
            options.optimized_model_filepath = str(folder / _MODEL)
            options.add_session_config_entry(
                "session.optimized_model_external_initializers_file_name", _WEIGHTS
            )
            sources = self._digests(external_files(self._model))
            loaded = load(options)
            (folder / _MANIFEST).write_text(json.dumps({"files": _stamps(folder), "sources": sources}))
        return loaded

    def _digests(self, sources: Iterable[str]) -> dict[str, str]:
        """By content, since weights can change and keep their size and time stamp."""
        return {name: digest(self._data_folder / name) for name in sources}


def _stamps(folder: Path) -> dict[str, list[int]]:
    statuses = {name: (folder / name).stat() for name in (_MODEL, _WEIGHTS) if (folder / name).exists()}
    return {name: [status.st_size, status.st_mtime_ns, status.st_ino] for name, status in statuses.items()}


def _key(config: Config, place: Place) -> str:
    card = driver().device_name(place.device_id) if place.is_cuda else None
    gpu_settings = (config.cuda.nhwc, config.cuda.float16) if place.is_cuda else None
    facts = (version(), config.optimization, config.custom_ops, card, gpu_settings, _instruction_set())
    return digest(repr((digest(config.model), facts)).encode())[:32]


def _instruction_set() -> str:
    """The optimised graph holds weights laid out for this CPU's vector width."""
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith(("flags", "Features")):
                return line
    return f"{platform.machine()} {platform.node()}"
