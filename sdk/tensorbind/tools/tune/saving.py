"""Writes the winning Config, and the model that it needs."""

import itertools
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tensorbind.cache import digest, replacing
from tensorbind.config import Config
from tensorbind.config.formats import BY_SUFFIX
from tensorbind.errors import ArgumentError, ConfigError, ModelError
from tensorbind.runtime.weights import self_contained

_SIGNATURE = b"# tensorbind tune may replace this file for as long as it is not edited: "


def check_destination(path: Path) -> None:
    """Refuse, before the search, a path that the result could not be written to."""
    if path.suffix.lower() not in BY_SUFFIX or path.is_dir():
        raise ArgumentError(
            f"Cannot write a Config to {path}. Name a file that ends in {', '.join(BY_SUFFIX)}."
        )
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ArgumentError(f"Cannot write {path}: {folder} is no writable folder. Choose another --output.")
    if path.exists() and path.stat().st_size:
        try:
            Config.from_file(path)
        except ConfigError:
            raise ArgumentError(
                f"{path} exists and does not load as a Config, so it is not replaced. "
                "Remove it, or choose another --output."
            ) from None


def free_destination(path: Path, original: Config) -> Path:
    """The first of `path` and its numbered variants that is free, or holds tune's result for this model."""

    def is_ours(file: Path) -> bool:
        text = file.read_bytes()
        body = text.rpartition(_SIGNATURE)[0]
        return text == body + _signature(body, original)

    return _first_free(path, is_ours)


def save(config: Config, path: Path, original: Config) -> Config:
    """Write `config`, and beside it a model that is new or has no file. Return what was written.

    The model's name holds its checksum, so it replaces neither the original nor one that a server has open.
    """
    if config.model != original.model or isinstance(config.model, bytes):
        config = _with_saved_model(config, path, original)
    config.to_file(path)
    if path.suffix.lower() == ".toml":
        with path.open("r+b") as file:
            file.write(_signature(file.read(), original))
    return config


def _with_saved_model(config: Config, path: Path, original: Config) -> Config:
    with suppress(ModelError):  # One that is too large goes on reading its weights where they are.
        whole = self_contained(config.model, config.external_data_dir)
        config = config.replace(model=whole, external_data_dir=None)
    data = config.model if isinstance(config.model, bytes) else config.model.read_bytes()
    checksum = digest(data)
    model = _first_free(
        path.with_name(f"{path.stem}-{checksum[:8]}.onnx"), lambda old: digest(old) == checksum
    )
    if not model.exists():
        with replacing(model) as scratch:
            scratch.write_bytes(data)
            # It holds the original's weights, so nobody else gains the right to read them.
            allowed = original.model.stat().st_mode | 0o600 if isinstance(original.model, Path) else 0o600
            scratch.chmod(stat.S_IMODE(scratch.stat().st_mode & allowed))
    return config.replace(model=model)


def _first_free(path: Path, is_ours: Callable[[Path], bool]) -> Path:
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(
        file
        for file in itertools.chain([path], numbered)
        if not os.path.lexists(file) or (file.is_file() and os.access(file, os.R_OK) and is_ours(file))
    )


def _signature(body: bytes, original: Config) -> bytes:
    model = (
        original.model if isinstance(original.model, bytes) else os.fsencode(os.path.normpath(original.model))
    )
    return _SIGNATURE + digest(body + model)[:16].encode() + b"\n"
