"""Finds and reads the files that a Paddle Config names."""

import os
import stat
from pathlib import Path

from tensorbind.paddle.errors import ConversionError, MissingModelError
from tensorbind.paddle.program.source import Source

MOST_BYTES = 2**31 - 2**24  # Protobuf stops at 2 GiB, and the graph needs room too.

SUFFIXES = (".json", ".pdmodel", ".onnx")
_USUAL_STEMS = ("inference", "model")


def locate(model: str | os.PathLike[str], second: str | os.PathLike[str] = "") -> tuple[Path, Path]:
    """The program and parameter files for a file, two files, a folder, or a folder and a prefix."""
    if not os.fspath(model):
        raise MissingModelError("No model is set. Use Config(program_file, parameters_file) or set_model().")
    path, second = Path(model), os.fspath(second)
    if is_folder(path):
        program = _with_prefix(path / second) if second else _in_folder(path)
        return program, _parameters_beside(program)
    if not os.path.exists(path):  # noqa: PTH110  # Path.exists raises on a name that is too long.
        # Paddle 3 exports .json where programs still say .pdmodel, and the reverse happens too.
        path = _with_prefix(path.with_suffix("") if path.suffix in SUFFIXES[:2] else path, asked=path)
    return path, Path(second) if second else _parameters_beside(path)


def is_folder(path: str | Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112  # Path.is_dir raises on a name that is too long.


def in_folder_with_prefix(folder: str, prefix: str) -> tuple[Path, Path]:
    """As `locate`, but a model that is not there yet gets the names that Paddle 3 would give it."""
    try:
        return locate(folder, prefix)
    except MissingModelError:
        return Path(folder, f"{prefix}.json"), Path(folder, f"{prefix}.pdiparams")


def is_onnx(data: bytes) -> bool:
    """An ONNX file starts with its IR version, a number. A Paddle program starts with a block or a brace."""
    return data.startswith(b"\x08")


def in_memory(program: bytes, parameters: bytes, *, may_reach_disk: bool = False) -> Source:
    source = Source(program, parameters, "the program buffer", "the parameter buffer", may_reach_disk)
    _check_size(len(parameters), source.parameters_origin)
    return source


def read(program: Path, parameters: Path) -> Source:
    """Copy both files into memory. A folder in place of `parameters` holds one file for each."""
    text = _read(program)
    if is_folder(parameters):
        paths = parameter_files(text, program, parameters)
        _check_size(sum(map(_size, paths)), str(parameters))
        weights: bytes | None = b"".join(map(_read, paths))
    else:
        weights = _read(parameters) if os.path.exists(parameters) else None  # noqa: PTH110
    named = (program,) if weights is None else (program, parameters)
    return Source(
        text, weights, str(program), str(parameters), paths=tuple(str(path.absolute()) for path in named)
    )


def parameter_files(text: bytes, program: Path, folder: Path) -> list[Path]:
    """The files of a program that keeps each parameter in its own."""
    from tensorbind.paddle.program.parsing import parse

    return [folder / name for name in sorted(parse(text, str(program)).parameters)]


def _check_size(size: int, origin: str) -> None:
    if size > MOST_BYTES:
        raise ConversionError(
            f"At most {MOST_BYTES:,} bytes can be converted, and {origin} has {size:,}. "
            "Convert it with paddle2onnx and external data, and give the .onnx file."
        )


def _size(path: Path) -> int:
    try:
        status = path.stat()
    except (OSError, ValueError):
        raise MissingModelError(
            f"{path} does not exist, or cannot be reached. Check the model's files."
        ) from None
    if not stat.S_ISREG(status.st_mode):
        raise ConversionError(f"{path} is not an ordinary file. Give a file, or use set_model_buffer().")
    return status.st_size


def _read(path: Path) -> bytes:
    _check_size(_size(path), str(path))
    try:
        return path.read_bytes()
    except OSError as error:
        raise ConversionError(f"Cannot read {path}: {error.strerror}.") from None


def _with_prefix(prefix: Path, asked: Path | None = None) -> Path:
    names = [f"{prefix}{suffix}" for suffix in SUFFIXES]
    found = [Path(name) for name in names if os.path.isfile(name)]  # noqa: PTH113
    if len(found) > 1 and found[0].suffix == ".json" and not _may_be_a_program(found[0]):
        return found[1]
    if found:
        return found[0]
    raise MissingModelError(
        f"There is no model at {asked or prefix}: {prefix.name}.json, {prefix.name}.pdmodel and "
        f"{prefix.name}.onnx are all absent from {prefix.parent.absolute()}. Check the path."
    )


def _may_be_a_program(path: Path) -> bool:
    """Tells a program from labels or settings of the same name. Paddle writes these keys first."""
    try:
        with path.open("rb") as file:
            start = file.read(4096)
    except OSError:
        return True  # Reading it will say what is wrong.
    return b'"base_code"' in start or (b'"program"' in start and b'"regions"' in start)


def _in_folder(folder: Path) -> Path:
    if (folder / "__model__").is_file():
        return folder / "__model__"
    # Other JSON files, such as a tokenizer's, have no parameters beside them.
    stems = {path.stem for pattern in ("*.pdmodel", "*.pdiparams") for path in folder.glob(pattern)}
    stems = stems or {path.stem for path in folder.glob("*.onnx")}
    chosen = [stem for stem in _USUAL_STEMS if stem in stems][:1] or sorted(stems)
    if not chosen:
        raise MissingModelError(
            f"{folder} holds no model. "
            "Expected a .pdmodel or .json file with its .pdiparams, or an .onnx file."
        )
    if len(chosen) > 1:
        raise ConversionError(
            f"{folder} holds several models: {', '.join(chosen)}. "
            f"Choose one, as in Config(folder, {chosen[0]!r})."
        )
    return _with_prefix(folder / chosen[0])


def _parameters_beside(program: Path) -> Path:
    if program.name != "__model__":
        return program.with_suffix(".pdiparams")
    combined = program.with_name("__params__")
    return combined if combined.is_file() else program.parent
