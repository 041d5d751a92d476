"""Reads a file of arrays. A format with a signature is known by it, and any other by its suffix."""

import json
import os
import sys
import tempfile
import zipfile
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from tensorbind.dtypes import Array
from tensorbind.errors import ArgumentError
from tensorbind.tools.files.media import PICTURE_SUFFIXES, SOUND_SUFFIXES, media_type
from tensorbind.tools.files.stored import Stored
from tensorbind.tools.files.tables import MAX_TEXT_BYTES, Table

Loaded: TypeAlias = dict[str | None, Any]
"""Values by name. A format that stores no name gives one value under None."""

MAX_PIPED_BYTES = 8 << 30
MAX_UNPACKED_BYTES = 64 << 30

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
_RAW = (".bin", ".raw")
_SUFFIXES = (".npy", ".npz", ".json", ".pb", *TABLE_SUFFIXES, *_RAW)
_HEAD = 32
_NPY = b"\x93NUMPY"
_ZIP = (b"PK\x03\x04", b"PK\x05\x06")
_SAVE = "Save the array with numpy.save."
_PICKLE = f"is a pickle, which can run code and is never read. {_SAVE}"
_FOREIGN = {
    **{bytes([0x80, protocol]): _PICKLE for protocol in range(2, 6)},
    b"\x1f\x8b": "is compressed with gzip. Unpack it first.",
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run: git lfs pull",
}


def is_array_file(path: Path) -> bool:
    """Whether the suffix is that of a file of arrays. A .json file may also be a Config."""
    return path.suffix.lower() in _SUFFIXES


def is_input_file(path: Path) -> bool:
    return path.suffix.lower() in (*_SUFFIXES, *PICTURE_SUFFIXES, *SOUND_SUFFIXES)


def read_arrays(path: str | os.PathLike[str]) -> Loaded:
    """The content of a file of arrays, a table, a picture or a sound. "-" is standard input.

    The caller owns the result. JSON gives Python values, a raw file gives bytes, and the last three give a
    `Stored`, because only the model knows their element type.
    """
    path = Path(path)
    suffix, subject = path.suffix.lower(), "Standard input" if str(path) == "-" else str(path)
    try:
        with ExitStack() as unless_stored:
            file = unless_stored.enter_context(_seekable(path, subject))
            loaded = _read(file, suffix, subject)
            if isinstance(loaded.get(None), Stored):
                unless_stored.pop_all()
            return loaded
    except OSError as error:
        raise ArgumentError(f"Cannot read {path}: {error.strerror or error}.") from None


def parse_json(text: str | bytes, subject: str) -> Any:
    """JSON in any Unicode encoding. A name that occurs twice is refused, since one value would be lost."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, value in pairs:
            if name in found:
                raise ValueError(f"the name {name!r} occurs twice")
            found[name] = value
        return found

    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except RecursionError:
        raise ArgumentError(f"{subject} nests too deeply. An array has at most 64 axes.") from None
    except ValueError as error:
        raise ArgumentError(f"{subject} is not valid JSON: {error}.") from None


def _seekable(path: Path, subject: str) -> IO[bytes]:
    if str(path) == "-":
        return _drained(sys.stdin.buffer, "", subject)
    if path.is_file():
        return path.open("rb")
    with path.open("rb") as pipe:
        return _drained(pipe, path.suffix.lower(), subject)


def _drained(pipe: IO[bytes], suffix: str, subject: str) -> IO[bytes]:
    """A temporary file with all that a pipe gives. An endless one is refused at the limit for its format."""
    with ExitStack() as unless_whole:
        file, piece = unless_whole.enter_context(tempfile.TemporaryFile()), pipe.read(_HEAD)
        is_binary = piece.startswith((_NPY, *_ZIP)) or suffix in (".pb", *_RAW) or media_type(piece, suffix)
        while piece:
            file.write(piece)
            if not is_binary:
                _check_text_size(file.tell(), subject)
            elif file.tell() > MAX_PIPED_BYTES:
                raise ArgumentError(
                    f"{subject} is over the limit of {MAX_PIPED_BYTES >> 30} GiB for a pipe. Name a file."
                )
            piece = pipe.read(1 << 16)
        unless_whole.pop_all()
    file.seek(0)
    return file


def _check_text_size(size: int, subject: str) -> None:
    if size > MAX_TEXT_BYTES:
        raise ArgumentError(f"{subject} is over the limit of {MAX_TEXT_BYTES >> 20} MiB for text. {_SAVE}")


def _read(file: IO[bytes], suffix: str, subject: str) -> Loaded:
    head, size = file.read(_HEAD), file.seek(0, os.SEEK_END)
    file.seek(0)
    if head.startswith(_NPY):
        return {None: _npy(file, subject)}
    if head.startswith(_ZIP):
        return _npz(file, subject)
    if suffix in _RAW:
        return {None: file.read()}
    if not head:
        raise ArgumentError(f"{subject} is empty.")
    for magic, verdict in _FOREIGN.items():
        if head.startswith(magic):
            raise ArgumentError(f"{subject} {verdict}")
    if kind := media_type(head, suffix):
        return {None: kind(file, subject, suffix)}
    if suffix == ".pb":
        return {None: _tensor_proto(file.read(), subject)}
    if suffix in (".npy", ".npz"):
        raise ArgumentError(f"{subject} is not a NumPy file: it starts with {head[:16]!r}. {_SAVE}")
    if suffix not in ("", ".json", *TABLE_SUFFIXES):
        raise ArgumentError(
            f"{subject} is in no format that can be read. Use a picture, a sound or one of "
            f"{', '.join(_SUFFIXES)}."
        )
    _check_text_size(size, subject)
    if suffix == ".json" or (not suffix and head.lstrip().startswith((b"[", b"{"))):
        value = parse_json(file.read(size), subject)
        return dict(value) if isinstance(value, dict) else {None: value}
    return {None: Table(file, subject, suffix)}


def _npy(file: IO[bytes], subject: str) -> Array:
    try:
        array: Array = np.lib.format.read_array(file, allow_pickle=False)
    except Exception as error:  # A damaged header fails in many ways, MemoryError among them.
        if "allow_pickle" in str(error):
            raise ArgumentError(
                f"{subject} holds pickled Python objects, which can run code and are never read. Save "
                "numbers as a numeric array, text as array.astype(str), and a dict with numpy.savez."
            ) from None
        raise ArgumentError(f"{subject} is damaged or cut short: {error}") from None
    return array


def _npz(file: IO[bytes], subject: str) -> Loaded:
    found: Loaded = {}
    try:
        with zipfile.ZipFile(file) as archive:
            names = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
            if any(name.endswith(".pkl") for name in names):
                raise ArgumentError(
                    f"{subject} was written by torch.save. It holds a pickle, which can run code and is "
                    "never read. Use numpy.save(path, tensor.numpy())."
                )
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise ArgumentError(f"{subject} unpacks to over the limit of {MAX_UNPACKED_BYTES >> 30} GiB.")
            for name in names:
                if name.endswith(".npy"):
                    with archive.open(name) as member:
                        found[name.removesuffix(".npy")] = _npy(member, f"{name} in {subject}")
    except ArgumentError:
        raise
    except Exception as error:  # zipfile and each of its codecs have errors of their own.
        raise ArgumentError(f"{subject} is damaged or cut short: {error}") from None
    if not found:
        raise ArgumentError(f"{subject} is a zip file with no arrays in it. Save them with numpy.savez.")
    return found


def _tensor_proto(data: bytes, subject: str) -> Array:
    import onnx

    try:
        tensor = onnx.load_tensor_from_string(data)
        if onnx.external_data_helper.uses_external_data(tensor):
            raise ValueError("its data lies in another file")
        return onnx.numpy_helper.to_array(tensor)
    except Exception as error:  # A wrong type or size surfaces as any of several built-ins.
        raise ArgumentError(f"{subject} is not a whole ONNX TensorProto: {error}") from None
