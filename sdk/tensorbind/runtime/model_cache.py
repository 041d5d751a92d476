"""The store of models that tensorbind has rewritten, or onnxruntime optimised. It never fails a load."""

import json
import os
import shutil
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ByteSize, TypeAdapter

from tensorbind.cache import Store, cache_root, digest
from tensorbind.config import Config
from tensorbind.runtime import model_version

LIMIT = 8 << 30
MODEL, _RECORD = "model.onnx", "record.json"
# An entry with no model still takes room.
_LEAST_ENTRY_BYTES = 8 << 10
# Two writes within one tick of a file system's clock can leave a file with one stamp.
_SETTLED_NS = 2 * 10**9


class ModelCache:
    """Each entry is a folder that appears whole: a record, and perhaps files that the record vouches for."""

    def __init__(self, config: Config) -> None:
        chosen = config.optimized_cache
        self._store = Store(chosen if isinstance(chosen, Path) else cache_root() / "optimized")
        self._config, self._stamps = config, model_version.stamps(config)

    def key(self, *facts: object) -> str:
        """A name for the contents of the model's files, and `facts`. It reads the files if they are new."""
        model, shortcut = self._config.model, digest(repr(self._stamps).encode())[:32]
        checksum = (self.record(shortcut) or {}).get("checksum")
        if checksum is None:
            settled = time.time_ns() - _SETTLED_NS
            checksum = model_version.checksum(self._stamps)
            if self._stamps and all(stamp and max(stamp[2:]) < settled for _, stamp in self._stamps):
                self.add(shortcut, lambda _: {"checksum": checksum})
        return digest(repr((digest(model) if isinstance(model, bytes) else None, checksum, facts)).encode())[
            :32
        ]

    def path(self, key: str) -> Path:
        return self._store.folder / key / MODEL

    def record(self, key: str) -> dict[str, Any] | None:
        """The entry's record, or None if it is absent. A damaged entry is removed."""
        folder = self._store.folder / key
        with suppress(OSError, LookupError, TypeError, AttributeError):
            saved = self._store.record(f"{key}/{_RECORD}")
            files = saved["files"].items()
            # A file that was copied here has another stamp, and may still be whole.
            if saved["seal"] == _seal(key, saved) and all(
                list(model_version.stamp(folder / name) or ()) == stamp or digest(folder / name) == checksum
                for name, (stamp, checksum) in files
            ):
                with suppress(OSError):
                    os.utime(folder)  # It is now the most recently used.
                return dict(saved["record"])
        if os.path.lexists(folder):
            self.remove(key)
        return None

    def add(self, key: str, write: Callable[[Path], dict[str, Any]]) -> bool:
        """Keep what `write` puts in a folder, and the record that it gives. False if that fails."""
        try:
            with self._store.writing(key) as folder:
                folder.mkdir()
                saved: dict[str, Any] = {"record": write(folder), "files": {}}
                for file in folder.iterdir():
                    file.chmod(0o600)
                    saved["files"][file.name] = model_version.stamp(file), digest(file)
                is_same = model_version.stamps(self._config) == self._stamps
                if not is_same or _size(folder.iterdir()) > _limit():
                    raise InterruptedError
                (folder / _RECORD).write_text(json.dumps(saved | {"seal": _seal(key, saved)}))
        except OSError:  # It may also be that another process got there first.
            return False
        with suppress(OSError):
            self._evict(key)
        return True

    def remove(self, key: str) -> None:
        shutil.rmtree(self._store.folder / key, ignore_errors=True)

    def _evict(self, newest: str) -> None:
        """Paddle's conversions may share the folder. They are files, and stay."""
        entries = []
        for entry in self._store.folder.glob("[0-9a-f]" * 32):
            with suppress(OSError):
                if (entry / _RECORD).exists() or (entry / "manifest.json").exists():
                    entries.append(
                        (entry.name == newest, entry.stat().st_mtime_ns, _size(entry.iterdir()), entry.name)
                    )
        room = _limit()
        for is_newest, _, size, key in sorted(entries, reverse=True):
            room -= max(size, _LEAST_ENTRY_BYTES)
            if room < 0 and not is_newest:
                self.remove(key)


def remembered(
    config: Config, version: model_version.Stamps, facts: object, find: Callable[[], dict[str, Any]]
) -> dict[str, Any]:
    """What `find` gives for this version of a model and these facts, kept as JSON for later loads."""
    if not may_be_cached(config):
        return find()
    cache = ModelCache(config)
    key = cache.key(facts)
    if model_version.stamps(config) != version:
        return find()
    if (record := cache.record(key)) is None:
        record = found = find()
        cache.add(key, lambda _: found)
    return record


def may_be_cached(config: Config) -> bool:
    """A model in bytes may have been decrypted."""
    return isinstance(config.model, Path) or bool(config.optimized_cache)


def _seal(key: str, saved: dict[str, Any]) -> str:
    return digest(json.dumps([key, saved["record"], saved["files"]]).encode())


def _size(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def _limit() -> int:
    with suppress(KeyError, ValueError):
        return int(TypeAdapter(ByteSize).validate_python(os.environ["TENSORBIND_CACHE_LIMIT"]))
    return LIMIT
