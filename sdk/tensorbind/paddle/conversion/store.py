"""Converted models, kept by content.

An entry is a record named after the Paddle files' contents, and an ONNX file named after its own. The record
is written last and each is renamed into place, so processes that convert at once need no lock. A conversion
cannot always be made again, so none is ever evicted.
"""

import json
import os
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

from tensorbind.cache import Store, cache_root, digest, replacing
from tensorbind.errors import ArgumentError
from tensorbind.paddle.conversion import files

# Raise this when a change to conversion or to the rewrites should reach models that are already cached.
_VERSION = 2


@dataclass(frozen=True)
class Conversion:
    """A Paddle model as ONNX."""

    model: Path | bytes
    """The ONNX file, or its bytes if it is not kept in the cache."""
    cached: bool
    """Whether it was in the cache already."""
    inputs: list[str]
    outputs: list[str]
    fixed_sizes: dict[str, list[int]]
    """The inputs whose sizes could not all be relaxed, with -1 for a free axis."""
    rewrites: dict[str, int]
    """How many places each graph rewrite changed."""


def convert(
    model: str | os.PathLike[str],
    parameters: str | os.PathLike[str] = "",
    *,
    output: str | os.PathLike[str] | None = None,
    optimize: bool = True,
) -> Conversion:
    """Convert a Paddle model into the cache, and copy it to `output` if that is given. Blocks.

    `model` and `parameters` take the forms that Config's two arguments do.
    """
    paths = files.locate(model, parameters)
    if paths[0].suffix.lower() == ".onnx":
        raise ArgumentError(f"{paths[0]} is ONNX already. Give a .pdmodel or .json file, or use it as it is.")
    target = None if output is None else Path(output)
    if target is not None and (target.is_dir() or _is_part_of_model(target, *paths)):
        raise ArgumentError(f"The output {target} is a folder or one of the model's files. Name a new file.")
    conversion, problem = _from_cache(files.read(*paths), optimize, None)
    if target is None:
        if problem:
            raise ArgumentError(f"{problem}. Set TENSORBIND_CACHE to a writable folder, or give an output.")
        return conversion
    data = conversion.model
    try:
        with replacing(target) as scratch:
            scratch.write_bytes(data if isinstance(data, bytes) else data.read_bytes())
    except OSError as error:
        raise ArgumentError(f"Cannot write {target}: {error.strerror}. Choose another output.") from None
    return replace(conversion, model=target)


def _is_part_of_model(target: Path, program: Path, parameters: Path) -> bool:
    if not target.exists():
        return False
    parts = [program, parameters]
    if files.is_folder(parameters):
        parts = [program, *files.parameter_files(program.read_bytes(), program, parameters)]
    return any(part.exists() and target.samefile(part) for part in parts)


def converted(source: files.Source, *, optimize: bool, folder: Path | None) -> Conversion:
    """The cached conversion of `source`, made now if it is absent or damaged. Blocks."""
    conversion, problem = _from_cache(source, optimize, folder)
    if problem:
        cure = "Choose a writable folder." if folder else "Set TENSORBIND_CACHE to a writable folder."
        message = f"{problem}, so {source.origin} will be converted at every start. {cure}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return conversion


def _from_cache(source: files.Source, optimize: bool, folder: Path | None) -> tuple[Conversion, str | None]:
    """The conversion, and why it could not be kept."""
    folder = folder or cache_root() / "paddle"
    parts = [_VERSION, optimize, digest(source.program), digest(source.parameters or b"")]
    store, record = Store(folder), f"{digest(repr(parts).encode())}.json"
    if found := _look_up(store, record):
        return found, None

    from tensorbind.paddle.conversion.build import build  # Imports onnx, which a warm start can do without.

    data, facts = build(source, optimize=optimize)
    if not source.may_reach_disk:
        return Conversion(data, False, **facts), None
    kept = folder / f"{digest(data)}.onnx"
    try:
        if not kept.is_file() or digest(kept) != kept.stem:  # Another process may be loading it.
            store.write(kept.name, data)
        store.write(
            record, json.dumps({"version": _VERSION, "sha256": {"any": kept.stem}, "facts": facts}).encode()
        )
    except OSError as error:
        return Conversion(data, False, **facts), f"Cannot write to the cache {folder} ({error.strerror})"
    return Conversion(kept, False, **facts), None


def _look_up(store: Store, record: str) -> Conversion | None:
    entry = store.record(record)
    try:
        expected = entry["sha256"]["any"]
        path = store.folder / f"{expected}.onnx"
        return Conversion(path, True, **entry["facts"]) if digest(path) == expected else None
    except (OSError, ValueError, KeyError, TypeError):
        return None
