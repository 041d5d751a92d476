"""Finds the files that hold a model's weights, and what is wrong with them."""

import os
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING

from tensorbind.errors import ModelError, ModelNotFoundError
from tensorbind.graph.outline import is_ort_format
from tensorbind.runtime.diagnose.formats import sniff
from tensorbind.runtime.diagnose.source import contents, title

if TYPE_CHECKING:
    import onnx

# How the key of a tensor's `location` entry is encoded. Without it, nothing need be parsed.
_LOCATION_KEY = b"\n\x08location"
_LFS_POINTER = b"version https://git-lfs"


def external_files(model: Path | bytes) -> list[str]:
    """The locations of the model's external data as the model writes them, each once.

    Subgraphs, functions, attributes and sparse tensors are searched too. The locations are not checked.
    """
    return list(dict.fromkeys(entries.get("location", "") for _, entries in _external_tensors(model)))


def external_data_problem(model: Path | bytes, folder: Path | None) -> ModelError | None:
    """The first reason why the model's external data cannot be read."""
    for name, entries in _external_tensors(model):
        location = entries.get("location", "")
        subject = f"{title(model)} keeps the tensor {name[:200]!r} in {location[:500]!r}"
        home = model.parent if isinstance(model, Path) and folder is None else folder
        if home is None:
            return ModelError(
                f"{subject}, and bytes have no folder to look in. "
                "Load the model by its path, or set Config(external_data_dir=...)."
            )
        problem = _path_problem(subject, model, home, location)
        if problem := problem or _size_problem(subject, home / location, entries):
            return problem
    return None


def data_folder_for_bytes(proto: "onnx.ModelProto", source: Path | bytes, folder: Path | None) -> Path | None:
    """The `external_data_dir` with which `proto`, read from `source`, loads as bytes. May edit `proto`."""
    from tensorbind.graph.walking import all_tensors

    locations = [e for tensor in all_tensors(proto) for e in tensor.external_data if e.key == "location"]
    if not locations or isinstance(source, bytes):
        return folder
    # A hub's cache links the model and its data into one folder of blobs. onnxruntime follows such links
    # only for a model that it is given by path.
    home, blobs = folder or source.parent, source.resolve().parent
    targets = {name: (home / name).resolve() for name in {entry.value for entry in locations}}
    if not all(target.is_relative_to(blobs) for target in targets.values()):
        return home
    for entry in locations:
        entry.value = targets[entry.value].relative_to(blobs).as_posix()
    return blobs


def _path_problem(subject: str, model: Path | bytes, home: Path, location: str) -> ModelError | None:
    again = "Save the model again with its data beside it."
    if not location or "\0" in location:
        return ModelError(f"{subject}, which is no file name. {again}")
    if PureWindowsPath(location).anchor:
        return ModelError(f"{subject}, an absolute path, which onnxruntime refuses. {again}")
    if os.path.normpath(location).split(os.sep)[0] == os.pardir:  # noqa: PTH206
        return ModelError(f"{subject}, outside the model's folder, which onnxruntime refuses. {again}")
    target = Path(os.path.realpath(home / location))
    # A hub's cache links the model and its data into one folder of blobs, and onnxruntime allows that.
    allowed = [Path(os.path.realpath(home))]
    allowed += [Path(os.path.realpath(model)).parent] if isinstance(model, Path) else []
    if not any(target.is_relative_to(folder) for folder in allowed):
        return ModelError(
            f"{subject}, a link to {str(target)!r} outside the model's folder, which onnxruntime refuses. "
            "Replace the link with a copy or a hard link."
        )
    return None


def _size_problem(subject: str, path: Path, entries: dict[str, str]) -> ModelError | None:
    try:
        size = path.stat().st_size
        if not path.is_file():
            return ModelError(f"{subject}, which is not a regular file. Put the external data there.")
        with path.open("rb") as file:
            head = file.read(len(_LFS_POINTER))
    except (FileNotFoundError, NotADirectoryError):
        return ModelNotFoundError(
            f"{subject}, but that external data is missing. Copy or download it to {str(path)!r}."
        )
    except OSError as error:
        return ModelError(f"{subject}, which cannot be read: {error.strerror}. Check its permissions.")
    if head == _LFS_POINTER:
        return ModelError(f"{subject}, which is a Git LFS pointer, not the data. Run `git lfs pull`.")
    extent = [entries.get("offset", "0"), entries.get("length", "0")]
    if not all(text.isdecimal() and len(text) <= 20 for text in extent):
        return ModelError(f"{subject}, at an offset or length that is no byte count. Export the model again.")
    if (needed := sum(map(int, extent))) > size:
        return ModelError(
            f"{subject}, but that external data is truncated: it has {size:,} bytes and needs at least "
            f"{needed:,}. Download or export it again, together with the model."
        )
    return None


def _external_tensors(model: Path | bytes) -> list[tuple[str, dict[str, str]]]:
    with contents(model) as data:
        if is_ort_format(data) or data.find(_LOCATION_KEY) < 0:
            return []
        from tensorbind.graph.reading import parse_model
        from tensorbind.graph.walking import all_tensors

        try:
            proto = parse_model(data[:])
        except ModelError:
            finding = sniff(data) or "is damaged: its graph cannot be parsed. Download or export it again."
            raise ModelError(f"{title(model)} {finding}") from None
    return [
        (_text(tensor.name), {_text(entry.key): _text(entry.value) for entry in tensor.external_data})
        for tensor in all_tensors(proto)
        if tensor.data_location == tensor.EXTERNAL
    ]


def _text(field: str | bytes) -> str:
    # protobuf hands over a string that is not UTF-8 as bytes.
    return os.fsdecode(field)
