"""Finds the files that hold a model's weights, and what is wrong with them."""

import os
from pathlib import Path, PureWindowsPath

from tensorbind.errors import ModelError, ModelNotFoundError
from tensorbind.graph import outline
from tensorbind.runtime.diagnose.source import contents, skeleton, title

_LFS_POINTER = b"version https://git-lfs"


def external_files(model: Path | bytes) -> list[str]:
    """The locations of the model's external data as the model writes them, each once.

    Subgraphs, functions, attributes and sparse tensors are searched too. The locations are not checked.
    """
    return list(dict.fromkeys(tensor.location for tensor in external_tensors(model)))


def external_tensors(model: Path | bytes) -> list[outline.ExternalTensor]:
    if not outline.may_have_external_data(skeleton(model)):
        return []
    with contents(model) as data:
        return outline.external_tensors(data)


def data_folder(model: Path | bytes, chosen: Path | None, locations: list[str]) -> Path | None:
    """Where the locations start from. `chosen` serves bytes, and a file whose data is not beside it."""
    if isinstance(model, bytes):
        return chosen
    is_beside = chosen is None or all(os.path.lexists(model.parent / name) for name in locations)
    return model.parent if is_beside else chosen


def external_data_problem(model: Path | bytes, chosen: Path | None) -> ModelError | None:
    """The first reason why the model's external data cannot be read."""
    tensors = external_tensors(model)
    folder = data_folder(model, chosen, [tensor.location for tensor in tensors])
    return next(filter(None, (tensor_problem(model, folder, tensor) for tensor in tensors)), None)


def tensor_problem(
    model: Path | bytes, folder: Path | None, tensor: outline.ExternalTensor
) -> ModelError | None:
    subject = f"{title(model)} keeps the tensor {tensor.name[:200]!r} in {tensor.location[:500]!r}"
    if folder is None:
        return ModelError(
            f"{subject}, and bytes have no folder to look in. "
            "Load the model by its path, or set Config(external_data_dir=...)."
        )
    problem = _path_problem(subject, model, folder, tensor.location)
    return problem or _size_problem(subject, folder / tensor.location, tensor)


def locations_for_bytes(source: Path | bytes, chosen: Path | None) -> tuple[Path | None, dict[str, str]]:
    """The folder with which a copy of the model finds its external data, and each location from there."""
    names = external_files(source)
    home, same = data_folder(source, chosen, names), dict(zip(names, names, strict=True))
    if not names or isinstance(source, bytes) or home is None:
        return chosen, same
    # A hub's cache links the model and its data into one folder of blobs. onnxruntime follows such links
    # only for a model that it is given by path.
    blobs, targets = source.resolve().parent, {name: (home / name).resolve() for name in names}
    if not all(target.is_relative_to(blobs) for target in targets.values()):
        return home, same
    return blobs, {name: target.relative_to(blobs).as_posix() for name, target in targets.items()}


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


def _size_problem(subject: str, path: Path, tensor: outline.ExternalTensor) -> ModelError | None:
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
    extent = [tensor.entries.get("offset", "0"), tensor.entries.get("length", "0")]
    if not all(text.isdecimal() and len(text) <= 20 for text in extent):
        return ModelError(f"{subject}, at an offset or length that is no byte count. Export the model again.")
    if (needed := sum(tensor.extent)) > size:
        return ModelError(
            f"{subject}, but that external data is truncated: it has {size:,} bytes and needs at least "
            f"{needed:,}. Download or export it again, together with the model."
        )
    return None
