"""onnxruntime's packages all unpack into one folder, so a second one overwrites the first."""

import csv
import logging
import platform
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from importlib.metadata import Distribution

BUILDS = (
    "onnxruntime",
    "onnxruntime-gpu",
    "onnxruntime-directml",
    "onnxruntime-openvino",
    "onnxruntime-qnn",
    "onnxruntime-rocm",
    "onnxruntime-migraphx",
    "onnxruntime-training",
)
_WITH_GPU_WHEELS = "linux x86_64", "linux aarch64", "win32 AMD64"
_logger = logging.getLogger("tensorbind")


@cache
def warn_of_clash() -> None:
    """At the first load, log what is wrong with the installation, if anything."""
    spec = find_spec("onnxruntime")
    folder = Path(spec.origin).parents[1] if spec and spec.origin else None
    # Reading the records takes longer than loading a small model, so first count them.
    if folder and len(list(folder.glob("onnxruntime*.dist-info"))) > 1 and (problem := clash()):
        _logger.warning("%s %s", problem, cure())


def builds() -> dict[str, "Distribution"]:
    """Those that are on record."""
    from importlib.metadata import distributions

    return {name: found for name in BUILDS if (found := next(iter(distributions(name=name)), None))}


def clash() -> str | None:
    """What several builds have done to each other. None if the one that can do more is whole."""
    if len(found := builds()) < 2:
        return None
    whole = [name for name, build in found.items() if _is_whole(build)]
    if set(whole) - {"onnxruntime"}:
        return None
    listed = " and ".join(f"{name} {build.version}" for name, build in found.items())
    result = (
        "Only the CPU's build is left, so no GPU can be used" if whole else "They have damaged each other"
    )
    return f"{listed} are installed together, and write the same files. {result}."


def cure() -> str:
    """The commands that leave one whole build, as sentences."""
    cpu, gpu = reinstall("onnxruntime"), reinstall("onnxruntime-gpu")
    return f"For the CPU, run `{cpu}`. For CUDA, run `{gpu}`." if _has_gpu_wheels() else f"Run `{cpu}`."


def reinstall(wanted: str | None = None) -> str:
    """A command, for the installer that was used. Removing a build deletes others' files, so all go first."""
    found = builds()
    present = " ".join(dict.fromkeys([*BUILDS[:2], *found]))
    wanted = wanted or f"onnxruntime{'-gpu' * _has_gpu_wheels()}"
    if any((build.read_text("INSTALLER") or "").strip() == "uv" for build in found.values()):
        return f"uv pip uninstall {present} && uv pip install {wanted}"
    return f"pip uninstall -y {present} && pip install {wanted}"


def _has_gpu_wheels() -> bool:
    return f"{sys.platform} {platform.machine()}" in _WITH_GPU_WHEELS


def _is_whole(build: "Distribution") -> bool:
    """Whether the files that a session uses have their recorded sizes. Hashing them would take seconds."""
    records = csv.reader((build.read_text("RECORD") or "").splitlines())
    used = [
        row for row in records if row[0].startswith(("onnxruntime/capi/", "onnxruntime/__init__")) and row[2]
    ]
    paths = [(Path(str(build.locate_file(name))), int(size)) for name, _, size in used]
    return bool(paths) and all(path.is_file() and path.stat().st_size == size for path, size in paths)
