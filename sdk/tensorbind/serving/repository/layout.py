"""Where models and their versions lie on disk."""

import os
import re
from pathlib import Path

from tensorbind.config.config import CONFIG_SUFFIXES
from tensorbind.errors import ConfigError, ModelNotFoundError

PBTXT = "config.pbtxt"
MODEL_FILE, PYTHON_FILE = "model.onnx", "model.py"
_MODEL_SUFFIXES = (".onnx", ".ort")
_VERSION = re.compile(r"0|[1-9][0-9]{0,17}")


def discover(root: Path, name: str | None = None) -> dict[str, Path]:
    """The file or folder of each model under `root`. `name` renames a model that is alone."""
    if not root.exists():
        raise ModelNotFoundError(
            f"{root} does not exist. Give a model, a Config file or a repository folder."
        )
    if root.is_file():
        return {name or root.stem: root}
    if is_model_folder(root):
        return {name or root.name: root}
    found: dict[str, Path] = {}
    for path in sorted(root.iterdir()):
        if path.name.startswith(".") or not path.name.isprintable():
            continue
        if path.is_file() and path.suffix.lower() in _MODEL_SUFFIXES:
            found.setdefault(path.stem, path)
        elif path.is_dir() and (is_model_folder(path) or os.path.isfile(path / MODEL_FILE)):  # noqa: PTH113
            found[path.name] = path
    return {name: next(iter(found.values()))} if name and len(found) == 1 else found


def is_model_folder(folder: Path) -> bool:
    try:
        configured = (folder / PBTXT).is_file() or any(path.is_file() for path in _config_candidates(folder))
        return configured or has_version_of(folder, MODEL_FILE) or has_version_of(folder, PYTHON_FILE)
    except PermissionError:  # A volume's lost+found.
        return False


def has_version_of(folder: Path, file_name: str) -> bool:
    return any((path / file_name).exists() for path in version_folders(folder).values())


def passed_over(root: Path) -> list[Path]:
    """What looks like a model in a repository, but is not laid out as one."""
    if not root.is_dir() or is_model_folder(root):
        return []
    found = set(discover(root).values())
    return [
        path
        for path in sorted(root.iterdir())
        if path not in found
        and not path.name.startswith(".")
        and (path.is_dir() or path.suffix.lower() in (*CONFIG_SUFFIXES, *_MODEL_SUFFIXES, ".pbtxt"))
    ]


def version_folders(folder: Path) -> dict[int, Path]:
    return {
        int(path.name): path for path in folder.iterdir() if _VERSION.fullmatch(path.name) and path.is_dir()
    }


def config_file(folder: Path) -> Path | None:
    """The Config file in a model's folder."""
    found = [path for path in _config_candidates(folder) if path.is_file()]
    if len(found) > 1:
        raise ConfigError(f"{folder.name} has both {found[0].name} and {found[1].name}. Keep one.")
    return found[0] if found else None


def _config_candidates(folder: Path) -> list[Path]:
    return [folder / f"tensorbind{suffix}" for suffix in CONFIG_SUFFIXES]


def files_under(source: Path) -> list[Path]:
    """The file itself, or the files in a model's folder that are not hidden."""
    if not source.is_dir():
        return [source]
    found = (path for folder in (source, *version_folders(source).values()) for path in folder.rglob("*"))
    return [path for path in found if path.is_file() and not path.name.startswith(".")]
