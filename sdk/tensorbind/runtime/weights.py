"""How a model's external weights reach onnxruntime, which left to itself maps the user's files."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tensorbind.errors import ModelError
from tensorbind.graph.outline import ExternalTensor, with_tensors_inside
from tensorbind.runtime.diagnose.external_data import (
    data_folder,
    external_data_problem,
    external_tensors,
    tensor_problem,
)
from tensorbind.runtime.diagnose.source import title

FOLDER_ENTRY = "session.model_external_initializers_file_folder_path"
# Weights given in memory are embedded in the model, under protobuf's limit.
_LARGEST_EMBEDDED = (2 << 30) - (1 << 20)


@contextmanager
def prepared(
    model: Path | bytes, chosen: Path | None, options: Any, *, private: bool
) -> Iterator[Path | bytes]:
    """Set `options`, and give what to open inside the block. `chosen` is the Config's `external_data_dir`.

    If `private`, the weights are copied, and the session that is opened owns the copy. Blocks.
    """
    tensors = external_tensors(model)
    names = list(dict.fromkeys(tensor.location for tensor in tensors))
    folder = data_folder(model, chosen, names)
    if not tensors or folder is None:
        yield model
        return
    if not private:
        yield _reading_from(folder, model, options)
        return
    # A tensor that cannot be read is left for onnxruntime to refuse, since the graph may not use it.
    sound = [tensor for tensor in tensors if tensor_problem(model, folder, tensor) is None]
    if len(sound) < len(tensors) or _size(model, tensors) >= _LARGEST_EMBEDDED:
        with _copies(model, folder, {tensor.location for tensor in sound}) as copies:
            yield _reading_from(copies, model, options)
    elif all(tensor.in_main_graph for tensor in tensors) and _can_hand_over(folder, names):
        contents = [np.fromfile(folder / name, np.uint8) for name in names]
        options.add_external_initializers_from_files_in_memory(names, contents, [c.size for c in contents])
        yield _reading_from(folder, model, options)
    else:  # It costs one more copy, but onnxruntime takes no other tensors from files in memory.
        yield _embedded(model, folder)


def self_contained(model: Path | bytes, chosen: Path | None) -> bytes:
    """The model's bytes with a copy of its external weights inside. Blocks."""
    tensors = external_tensors(model)
    if problem := external_data_problem(model, chosen):
        raise problem
    if _size(model, tensors) >= _LARGEST_EMBEDDED:
        raise ModelError(
            f"{title(model)} has 2 GiB or more with its weights, which is over protobuf's limit."
        )
    return _embedded(model, data_folder(model, chosen, [tensor.location for tensor in tensors]) or Path())


def _embedded(model: Path | bytes, folder: Path) -> bytes:
    def read(tensor: ExternalTensor) -> bytes:
        offset, length = tensor.extent
        with (folder / tensor.location).open("rb") as file:
            file.seek(offset)
            return file.read(length)

    return b"".join(with_tensors_inside(_bytes(model), read))


def _can_hand_over(folder: Path, names: list[str]) -> bool:
    """Files are handed over whole, and onnxruntime 1.24 does not find one under a name such as ./w.bin."""
    is_plain = all(name == Path(name).name for name in names)
    return is_plain and sum((folder / name).stat().st_size for name in names) < _LARGEST_EMBEDDED


@contextmanager
def _copies(model: Path | bytes, folder: Path, names: set[str]) -> Iterator[Path]:
    """A mapping outlives its file's name, so nobody can change these copies once they are deleted."""
    try:
        with tempfile.TemporaryDirectory(prefix="tensorbind-", ignore_cleanup_errors=True) as copies:
            for name in names:
                Path(copies, name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(folder / name, Path(copies, name))
            yield Path(copies)
    except OSError as error:
        raise ModelError(
            f"{title(model)} needs a private copy of its weights in the temporary folder, which failed: "
            f"{error.strerror}. Set TMPDIR to a folder with room, or map them with private_weights=False."
        ) from None


def _reading_from(folder: Path, model: Path | bytes, options: Any) -> Path | bytes:
    if isinstance(model, Path) and folder == model.parent:
        return model  # Only by path does onnxruntime follow the links of a hub's cache.
    options.add_session_config_entry(FOLDER_ENTRY, str(folder))
    return _bytes(model)  # onnxruntime 1.24 ignores the entry for a path.


def _size(model: Path | bytes, tensors: list[ExternalTensor]) -> int:
    own = len(model) if isinstance(model, bytes) else model.stat().st_size
    return own + sum(tensor.extent[1] for tensor in tensors)


def _bytes(model: Path | bytes) -> bytes:
    return model if isinstance(model, bytes) else model.read_bytes()
