"""Converted models, kept by content.

An entry is a record named after the Paddle files' contents, and an ONNX file named after its own. The record
is written last and each is renamed into place, so processes that convert at once need no lock. A conversion
cannot always be made again, so none is ever evicted.
"""

import json
import os
import warnings
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorbind.cache import Store, cache_root, digest, replacing
from tensorbind.errors import ArgumentError, MissingDependencyError
from tensorbind.paddle.conversion import files
from tensorbind.paddle.errors import ConversionError, MismatchError
from tensorbind.paddle.program.source import Source

if TYPE_CHECKING:
    from tensorbind.paddle.conversion.build import Build
    from tensorbind.paddle.conversion.checking import Inputs

# Raise this when a change to conversion should reach models that are already cached.
_VERSION = 5
_MOST_LISTED = 10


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
    """How many places each pass changed in the file that was written to `output`."""
    unverified: list[str] = field(default_factory=list)
    """The forms of operators that are not in the table of verified ones."""
    checked: bool = False
    """Whether this very model has been compared with Paddle."""


@dataclass(frozen=True)
class _Request:
    check: bool = False
    python: str | os.PathLike[str] | None = None
    inputs: "Inputs | None" = None


def convert(
    model: str | os.PathLike[str],
    parameters: str | os.PathLike[str] = "",
    *,
    output: str | os.PathLike[str] | None = None,
    optimize: bool = True,
    check: bool = False,
    python: str | os.PathLike[str] | None = None,
    inputs: "Inputs | None" = None,
) -> Conversion:
    """Convert a Paddle model into the cache, and copy it to `output` if that is given. Blocks.

    `model` and `parameters` take the forms that Config's two arguments do. `optimize` applies the portable
    passes to the copy. `check` compares the model with the Paddle in `python`, on `inputs` or on generated
    ones, and raises MismatchError if they differ. Giving either of those two asks for the check as well.
    """
    paths = files.locate(model, parameters)
    if paths[0].suffix.lower() == ".onnx":
        raise ArgumentError(f"{paths[0]} is ONNX already. Give a .pdmodel or .json file, or use it as it is.")
    target = None if output is None else Path(output)
    if target is not None and (target.is_dir() or _is_part_of_model(target, *paths)):
        raise ArgumentError(f"The output {target} is a folder or one of the model's files. Name a new file.")
    request = _Request(check or python is not None or inputs is not None, python, inputs)
    conversion, problem = _from_cache(files.read(*paths), None, request)
    if target is None:
        if problem:
            raise ArgumentError(f"{problem}. Set TENSORBIND_CACHE to a writable folder, or give an output.")
        return conversion
    data, rewrites = _rewritten(conversion.model) if optimize else (conversion.model, {})
    try:
        with replacing(target) as scratch:
            scratch.write_bytes(data if isinstance(data, bytes) else data.read_bytes())
    except OSError as error:
        raise ArgumentError(f"Cannot write {target}: {error.strerror}. Choose another output.") from None
    return replace(conversion, model=target, rewrites=rewrites)


def _rewritten(model: Path | bytes) -> tuple[bytes, dict[str, int]]:
    from tensorbind.graph.reading import parse_model
    from tensorbind.graph.rewriting import portable_passes
    from tensorbind.runtime.rewriting import rewrite_in_memory

    result = rewrite_in_memory(parse_model(model), portable_passes())
    return result.model.SerializeToString(), result.applied


def _is_part_of_model(target: Path, program: Path, parameters: Path) -> bool:
    if not target.exists():
        return False
    parts = [program, parameters]
    if files.is_folder(parameters):
        parts = [program, *files.parameter_files(program.read_bytes(), program, parameters)]
    return any(part.exists() and target.samefile(part) for part in parts)


def converted(source: Source, *, folder: Path | None) -> Conversion:
    """The cached conversion of `source`, made now if it is absent or damaged. Blocks."""
    conversion, problem = _from_cache(source, folder)
    if problem:
        cure = "Choose a writable folder." if folder else "Set TENSORBIND_CACHE to a writable folder."
        message = f"{problem}, so {source.origin} will be converted at every start. {cure}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return conversion


def _from_cache(
    source: Source, folder: Path | None, request: _Request | None = None
) -> tuple[Conversion, str | None]:
    """The conversion, and why it could not be kept."""
    usual = cache_root() / "paddle"
    parts = [_VERSION, digest(source.program), digest(source.parameters or b"")]
    store, record = Store(folder or usual), f"{digest(repr(parts).encode())}.json"
    if not (request and request.check) and (found := _look_up(store, record)):
        return found, None

    # It imports onnx, which a warm start can do without.
    from tensorbind.paddle.conversion.build import Build

    build = Build(source)
    if build.unverified and folder and (found := _look_up(Store(usual), record)):
        return found, None  # That is where `tensorbind convert --check` puts it.
    model, fixed_sizes = build.model()
    must_check = bool(build.unverified or (request and request.check))
    try:
        if must_check:
            _check(build, request or _Request())
    except MismatchError as error:
        if source.may_reach_disk:
            with suppress(OSError):
                _note_mismatch(store, record, error if build.unverified else None)
        raise
    data = model.SerializeToString()
    facts: dict[str, Any] = {
        "inputs": list(build.program.inputs),
        "outputs": list(build.program.outputs),
        "fixed_sizes": fixed_sizes,
        "rewrites": {},
        "unverified": build.unverified,
        "checked": must_check,
    }
    if not source.may_reach_disk:
        return Conversion(data, False, **facts), None
    kept = store.folder / f"{digest(data)}.onnx"
    try:
        if not kept.is_file() or digest(kept) != kept.stem:  # Another process may be loading it.
            store.write(kept.name, data)
        store.write(record, json.dumps({"version": _VERSION, "sha256": kept.stem, "facts": facts}).encode())
    except OSError as error:
        return Conversion(
            data, False, **facts
        ), f"Cannot write to the cache {store.folder} ({error.strerror})"
    return Conversion(kept, False, **facts), None


def _check(build: "Build", request: _Request) -> None:
    from tensorbind.paddle.conversion import checking, reference
    from tensorbind.paddle.conversion.workers import command_line

    source, forms = build.source, build.unverified
    if python := request.python or reference.find_python():
        checking.check(build, python, request.inputs)
        return
    cure = f"where PYTHON is an interpreter that has Paddle. Or set {reference.VARIABLE} to one."
    if not forms:
        raise MissingDependencyError(f"The check needs Paddle. Give --python PYTHON, {cure}")
    listed = "".join(f"\n  {form}" for form in forms[:_MOST_LISTED])
    more = f"\n  and {len(forms) - _MOST_LISTED} more" * (len(forms) > _MOST_LISTED)
    command = command_line(
        ["tensorbind", "convert", *(source.paths or ["MODEL"]), "--check", "--python", "PYTHON"]
    )
    raise ConversionError(
        f"{source.origin} has operators in forms that have not been compared with Paddle:{listed}{more}\n"
        f"It loads once it has been checked. Run:\n  {command}\n{cure}"
    )


def _note_mismatch(store: Store, record: str, refusal: MismatchError | None) -> None:
    """An earlier check no longer counts. Nor may other inputs, which miss the fault, let the model load."""
    if refusal is None:
        (store.folder / record).unlink()
    else:
        store.write(record, json.dumps({"version": _VERSION, "refusal": str(refusal)}).encode())


def _look_up(store: Store, record: str) -> Conversion | None:
    entry = store.record(record)
    if isinstance(entry, dict) and "refusal" in entry:
        raise MismatchError(
            f"{entry['refusal']} An earlier check found this. `tensorbind convert --check` repeats it."
        )
    try:
        path = store.folder / f"{entry['sha256']}.onnx"
        return Conversion(path, True, **entry["facts"]) if digest(path) == entry["sha256"] else None
    except (OSError, ValueError, KeyError, TypeError):
        return None
