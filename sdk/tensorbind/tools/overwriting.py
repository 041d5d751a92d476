"""Keeps a command from writing over what it reads."""

import os.path
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tensorbind.config import Config
from tensorbind.errors import ArgumentError, TensorbindError
from tensorbind.runtime import model_version
from tensorbind.tools.inputs import Inputs, InputsLike
from tensorbind.tools.inputs.request import files_in
from tensorbind.tools.sources import Source, config_of


def check_not_read(output: Path | None, source: Source, inputs: InputsLike = None) -> None:
    """Refuse an `output` that is, under any name, a file of the model, its Config or the inputs."""
    if output is None:
        return
    read: list[str | os.PathLike[str]] = [] if isinstance(source, Config) else [source]
    with suppress(TensorbindError):  # The load will say what is wrong.
        read += model_version.files(config_of(source))
    requests = inputs if isinstance(inputs, Sequence) else [inputs]
    for text in (text for each in requests if isinstance(each, Inputs) for text in each.files):
        # Names and paths may both hold "=", so the path may start after any of them.
        read += [text, *(text[at + 1 :] for at, mark in enumerate(text) if mark == "=")]
    for folder in list(filter(os.path.isdir, map(os.path.expanduser, read))):
        with suppress(TensorbindError):
            read += files_in(Path(folder))
    for path in read:
        if _same_file(output, path):
            raise ArgumentError(
                f"Writing {output} would replace {path}, which this command reads. Choose another --output."
            )


def _same_file(output: Path, path: str | os.PathLike[str]) -> bool:
    with suppress(OSError, ValueError):
        return output.samefile(os.path.expanduser(path))  # noqa: PTH111
    return False
