"""A model is all of its files. Every cache, worker and poll asks here which they are, and what they hold."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import TypeAlias, TypeVar

from tensorbind.cache import digest
from tensorbind.config import Config
from tensorbind.errors import ModelError
from tensorbind.runtime.diagnose.external_data import data_folder, external_files
from tensorbind.runtime.diagnose.source import title

T = TypeVar("T")
Stamp: TypeAlias = tuple[int, ...] | None
Stamps: TypeAlias = tuple[tuple[Path, Stamp], ...]

_TRIES = 3


def stamp(path: Path) -> Stamp:
    """Changes when the file is written or replaced, even with its size and date kept. None if absent."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def files(config: Config) -> list[Path]:
    """The model's file, its external weights and its libraries of operators. Some may not exist."""
    model = config.model
    own = [model] if isinstance(model, Path) else []
    try:
        if isinstance(model, Path):
            names = _locations(model, stamp(model))
        else:
            names = external_files(model) if config.external_data_dir else []
    except (ModelError, OSError):  # Its load will say what is wrong.
        names = []
    folder = data_folder(model, config.external_data_dir, names)
    return [*own, *(folder / name for name in names if folder), *config.custom_ops]


def stamps(config: Config) -> Stamps:
    """The version of the model's files on this machine. It is quick, and reads no weights."""
    return tuple((path, stamp(path)) for path in files(config))


def checksum(found: Stamps) -> str:
    """The same version by content, so that it holds on any machine. It reads every file."""
    return digest(repr([digest(path) if mark and path.is_file() else None for path, mark in found]).encode())


def from_one_version(
    config: Config, load: Callable[[Stamps], T], discard: Callable[[T], object] = lambda _: None
) -> T:
    """What `load` gives at a try during which none of the model's files changed."""
    for _ in range(_TRIES):
        before = stamps(config)
        result = load(before)
        if stamps(config) == before:
            return result
        discard(result)
        del result
    raise ModelError(f"{title(config.model)} keeps changing as it is read. Load it once its files are whole.")


@lru_cache(maxsize=1024)
def _locations(model: Path, _: Stamp) -> list[str]:
    return external_files(model)
