"""Optimised models, kept so that the next load skips the optimisation."""

import hashlib
import json
import platform
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorbind.cache import cache_root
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
        self._root = chosen if isinstance(chosen, Path) else cache_root() / "optimized"
        self._entry = self._root / _key(config, place)
        self._model = config.model
        self._data_folder = data_folder or Path()

    def load(self, options: Any, load: Callable[[Path, Any], LoadedModel]) -> LoadedModel | None:
        """The cached model, or None if there is none that is whole and current."""
        try:
            manifest = json.loads((self._entry / _MANIFEST).read_bytes())
            if manifest == self._describe(self._entry, list(manifest["sources"])):
                options.graph_optimization_level = ort().GraphOptimizationLevel.ORT_DISABLE_ALL
                return load(self._entry / _MODEL, options)
        except Exception:  # Whatever is wrong with it, the original model is the cure.
            pass
        shutil.rmtree(self._entry, ignore_errors=True)
        return None

    def fill(self, options: Any, load: Callable[[Any], LoadedModel]) -> LoadedModel | None:
        """Load the original and keep its optimised form. None if that fails: the cache is never needed."""
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._root, prefix=".partial-") as scratch:
                folder = Path(scratch) / "entry"
                folder.mkdir()
                options.optimized_model_filepath = str(folder / _MODEL)
                options.add_session_config_entry(
                    "session.optimized_model_external_initializers_file_name", _WEIGHTS
                )
                loaded = load(options)
                manifest = self._describe(folder, external_files(self._model))
                (folder / _MANIFEST).write_text(json.dumps(manifest))
                with suppress(OSError):  # Another process got there first.
                    folder.rename(self._entry)
                return loaded
        except Exception:
            return None

    def _describe(self, folder: Path, sources: list[str]) -> dict[str, Any]:
        own = [name for name in (_MODEL, _WEIGHTS) if (folder / name).exists()]
        return {
            "files": {name: _stamp(folder / name) for name in own},
            "sources": {name: _stamp(self._data_folder / name) for name in sources},
        }


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ino]


def _key(config: Config, place: Place) -> str:
    if isinstance(config.model, bytes):
        digest = hashlib.sha256(config.model)
    else:
        with config.model.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
    card = driver().device_name(place.device_id) if place.is_cuda else None
    gpu_settings = (config.cuda.nhwc, config.cuda.float16) if place.is_cuda else None
    facts = (version(), config.optimization, config.custom_ops, card, gpu_settings, _instruction_set())
    digest.update(repr(facts).encode())
    return digest.hexdigest()[:32]


def _instruction_set() -> str:
    """The optimised graph holds weights laid out for this CPU's vector width."""
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith(("flags", "Features")):
                return line
    return f"{platform.machine()} {platform.node()}"
