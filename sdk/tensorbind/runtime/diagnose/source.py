"""The checks before a load, and access to a model's bytes."""

import difflib
import itertools
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from tensorbind.errors import ModelError, ModelNotFoundError
from tensorbind.graph.outline import Contents, is_ort_format, without_weights
from tensorbind.runtime.diagnose.formats import PADDLE_CURE, sniff

_ENTRIES_SEARCHED = 2000
_LARGEST_READ_WHOLE = 16 << 20
# A larger file cannot be written, loaded and written again within one tick of its time stamp.
_LARGEST_WALKED_AGAIN = 1 << 20
_BLOCK = 16 << 10


def check_model_source(model: Path | bytes) -> None:
    """Refuse a model that is missing, unreadable, empty or no file. Reads none of it."""
    if isinstance(model, bytes):
        if not model:
            raise ModelError("The model is empty: 0 bytes were given. Pass the contents of an ONNX file.")
        return
    try:
        status = model.stat()
        if stat.S_ISDIR(status.st_mode):
            raise ModelError(f"{title(model)} is a directory. {_directory_cure(model)}")
        # Opening a pipe would wait for its writer.
        if not stat.S_ISREG(status.st_mode):
            raise ModelError(f"{title(model)} is not a regular file. Read it and pass the bytes.")
        model.open("rb").close()
    except (FileNotFoundError, NotADirectoryError):
        raise ModelNotFoundError(f"{title(model)} does not exist. {_missing_cure(model)}") from None
    except OSError as error:
        raise ModelError(
            f"{title(model)} cannot be read: {error.strerror}. Check the path and its permissions."
        ) from None
    except UnicodeError:
        raise ModelError(
            f"{title(model)} has a name that this system's locale cannot spell. Set PYTHONUTF8=1."
        ) from None
    if status.st_size == 0:
        raise ModelError(f"{title(model)} is empty (0 bytes). Download or export it again.")


def title(model: Path | bytes) -> str:
    """The model as the subject of a sentence."""
    return f"The model in bytes ({len(model):,})" if isinstance(model, bytes) else f"The model {str(model)!r}"


@contextmanager
def contents(model: Path | bytes) -> Iterator[Contents]:
    """The bytes of a checked model. Of a large file, only what is looked at is read."""
    check_model_source(model)
    if isinstance(model, bytes):
        yield model
        return
    with model.open("rb") as file:
        view = _FileView(file)
        yield view if len(view) > _LARGEST_READ_WHOLE else file.read()


def skeleton(model: Path | bytes) -> bytes:
    """A model without its weights. An .ort file is given whole, and a file of another kind as empty."""
    check_model_source(model)
    if isinstance(model, Path) and (status := model.stat()).st_size > _LARGEST_WALKED_AGAIN:
        return _skeleton_of_large(
            model, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        ) or _skeleton(model)
    return _skeleton(model)


def _skeleton(model: Path | bytes) -> bytes:
    with contents(model) as data:
        return b"" if sniff(data) else data[:] if is_ort_format(data) else without_weights(data)


@lru_cache(maxsize=4)
def _skeleton_of_large(model: Path, *_stamp: int) -> bytes | None:
    """One load asks several times. Only what is small is kept."""
    found = _skeleton(model)
    return found if len(found) <= _LARGEST_READ_WHOLE else None


class _FileView:
    """Unlike a mapping, it does not kill the process if the file is truncated meanwhile."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size = file, os.fstat(file.fileno()).st_size
        self._block, self._start = b"", 0

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, part: slice, /) -> bytes:
        start, end, _ = part.indices(self._size)
        if not self._start <= start <= end <= self._start + len(self._block):
            self._file.seek(start)
            if end - start > _BLOCK:
                return self._file.read(end - start)
            self._block, self._start = self._file.read(_BLOCK), start
        return self._block[start - self._start : max(end - self._start, 0)]


def _names_in(folder: Path) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entry.name for entry in itertools.islice(entries, _ENTRIES_SEARCHED))
    except OSError:
        return []


def _directory_cure(folder: Path) -> str:
    names = _names_in(folder)
    # Hub repositories keep their exports in onnx/.
    names += [f"onnx/{name}" for name in _names_in(folder / "onnx")]
    if models := [name for name in names if name.lower().endswith((".onnx", ".ort"))]:
        return f"Give the path of a model in it: {', '.join(map(repr, models[:5]))}."
    if any(name.endswith((".pdmodel", ".pdiparams", "__model__")) for name in names):
        return f"It holds a Paddle model. {PADDLE_CURE}"
    return "Give the path of an .onnx file."


def _missing_cure(model: Path) -> str:
    if os.path.islink(model):  # noqa: PTH114 - Path.is_symlink raises where a parent is unreadable.
        return f"It is a link to {str(model.readlink())!r}, which is gone. Restore that file."
    if not model.parent.is_dir():
        return f"Neither does the folder {str(model.parent)!r}. Check the path."
    names = _names_in(model.parent)
    if f"{model.name}.pdiparams" in names:
        return f"It is the prefix of a Paddle model. {PADDLE_CURE}"
    close = difflib.get_close_matches(model.name, names, n=1)
    return f"Did you mean {close[0]!r}?" if close else "Check the path."
