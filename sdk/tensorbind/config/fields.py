"""Field types that accept the ways people write a value."""

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationInfo, WrapValidator

from tensorbind.config.base import brief


def absolute_path(value: object, info: ValidationInfo) -> Path:
    """An absolute path, relative ones starting from the settings file or else the working folder.

    Links are kept: a hub's cache links a model to a blob that its external data does not lie beside.
    """
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"should be a path, but it is {brief(value)}.")
    text = os.fsdecode(value)
    if not text.strip() or "\0" in text:
        raise ValueError(f"{brief(text)} is not a path.")
    folder = (info.context or {}).get("folder", "")
    # Path.expanduser raises on a file name such as "~backup.onnx".
    return Path(folder, os.path.expanduser(text)).absolute()  # noqa: PTH111


def one_or_many(value: object) -> object:
    """Let a single item stand for a list of one."""
    if isinstance(value, set | frozenset):
        raise ValueError("should be a list, because the order matters, but it is a set.")
    return (value,) if isinstance(value, str | os.PathLike) else value


def folded(value: object) -> object:
    """Let a choice be written in any case."""
    return value.strip().lower() if isinstance(value, str) else value


def not_bool(value: Any) -> Any:
    """Refuse True and False, which would pass as 1 and 0."""
    if isinstance(value, bool):
        raise ValueError(f"should be a number, but it is {value}.")
    return value


# pydantic's own check is left out, because in JSON mode it refuses a Path.
AbsolutePath = Annotated[Path, WrapValidator(lambda value, _, info: absolute_path(value, info))]
Integer = Annotated[int, BeforeValidator(not_bool)]
Number = Annotated[float, BeforeValidator(not_bool)]
Name = Annotated[str, Field(min_length=1)]
