"""Reading and writing a Config as TOML, JSON or YAML."""

import os
import stat
from pathlib import Path
from typing import Any, TypeVar

from tensorbind.cache import replacing
from tensorbind.config import formats
from tensorbind.config.base import FORMAT_VERSION, Settings, brief, check_version, config_errors
from tensorbind.config.formats import MAX_DEPTH, MAX_VALUES
from tensorbind.errors import ConfigError
from tensorbind.text import decode

S = TypeVar("S", bound=Settings)

MAX_BYTES = 64 * 1024


class ConfigNotFoundError(ConfigError, FileNotFoundError):
    """The settings file does not exist."""


def load(kind: type[S], path: str | os.PathLike[str]) -> S:
    """The settings in a file."""
    file = _absolute(path)
    source = f"The settings file {str(file)!r}"
    parse = _format_of(file).parse
    text = _read(file, source)
    try:
        values = parse(text)
        _check_extent(values)
    except formats.FormatError as error:
        raise ConfigError(f"{source} is not valid {_format_of(file).name}: {error}") from None
    except RecursionError:
        raise ConfigError(
            f"{source} nests deeper than {MAX_DEPTH} levels, and no setting does. Check it."
        ) from None
    except formats.TooManyValuesError:
        raise ConfigError(f"{source} holds more than {MAX_VALUES:,} values. Is it the right file?") from None
    if not isinstance(values, dict) or not values:
        found = f"holds {brief(values)}" if values else "holds no settings"
        raise ConfigError(f"{source} {found}. It needs settings by name, `model` at least.")
    version = values.pop("version", FORMAT_VERSION)
    is_numeral = isinstance(version, str) and version.isdecimal() and len(version) < 10
    check_version(int(version) if is_numeral else version, source)
    with config_errors(f"settings in {str(file)!r}"):
        return super(Settings, kind).model_validate(values, context={"folder": file.parent})


def save(config: Settings, path: str | os.PathLike[str]) -> None:
    """Write the file whole, or leave what was there."""
    file = _absolute(path)
    write = _format_of(file).write
    try:
        data = write({"version": FORMAT_VERSION} | _stored(config, file.parent)).encode()
    except UnicodeEncodeError as error:
        text = error.object[max(0, error.start - 30) : error.end + 30]
        raise ConfigError(f"The settings hold {text!r}, which is not Unicode text. Rename it.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"The settings take {len(data):,} bytes, and a file may have {MAX_BYTES:,}.")
    try:
        with replacing(file) as scratch:
            scratch.write_bytes(data)
    except OSError as error:
        raise ConfigError(f"{str(file)!r} cannot be written: {error.strerror}. Check the path.") from None


def _absolute(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise ConfigError(f"Expected the path of a settings file, but got {brief(path)}.")
    return Path(os.path.expanduser(os.fsdecode(path))).absolute()  # noqa: PTH111


def _format_of(file: Path) -> formats.Format:
    if (found := formats.BY_SUFFIX.get(file.suffix.lower())) is None:
        cure = " For a model, call Config(path)." if file.suffix.lower() in (".onnx", ".ort") else ""
        raise ConfigError(
            f"A settings file's name ends in .toml, .json, .yaml or .yml, and {str(file)!r} does not.{cure}"
        )
    return found


def _read(file: Path, source: str) -> str:
    try:
        if not stat.S_ISREG(file.stat().st_mode):
            raise ConfigError(f"{source} is not a regular file. Check the path.")
        with file.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise ConfigNotFoundError(f"{source} does not exist. Check the path.") from None
    except OSError as error:
        raise ConfigError(f"{source} cannot be read: {error.strerror}. Check the path.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{source} is over the limit of {MAX_BYTES // 1024} KiB. Is it the right file?")
    return decode(data, source, ConfigError)


def _check_extent(values: object) -> None:
    level, count = [values], 0
    for _ in range(MAX_DEPTH + 1):
        groups = [each for each in level if isinstance(each, dict | list | tuple | set)]
        count += sum(map(len, groups))
        if count > MAX_VALUES:
            raise formats.TooManyValuesError
        level = [item for group in groups for item in (group.values() if isinstance(group, dict) else group)]
    if groups:
        raise RecursionError


def _stored(value: object, folder: Path) -> Any:
    if isinstance(value, Settings):
        return {name: _stored(item, folder) for name, item in value._changed().items()}
    if isinstance(value, dict):
        return {key: _stored(item, folder) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_stored(item, folder) for item in value]
    if isinstance(value, Path):
        return _stored_path(value, folder)
    # pydantic's ByteSize is a subclass that the writers do not know.
    return int(value) if isinstance(value, int) and not isinstance(value, bool) else value


def _stored_path(path: Path, folder: Path) -> str:
    if not path.is_relative_to(folder):
        return str(path)
    relative = path.relative_to(folder)
    # Bare, "~" would be read as the home folder, and "on" as a switch.
    is_plain = relative.suffix and not relative.as_posix().startswith("~")
    return relative.as_posix() if is_plain else f"./{relative.as_posix()}"
