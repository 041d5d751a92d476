"""Runs a script in another Python, on files that need not reach the disk."""

import ctypes
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from tensorbind.paddle.errors import ConversionError

_SCRIPTS = Path(__file__).with_name("scripts")
_LACKS_PACKAGE = 3  # As in the scripts.
_MOST_SECONDS = 900
_CLOSE_ON_EXEC = 1


def interpreter(python: str | os.PathLike[str]) -> list[str]:
    """It must not see PYTHONPATH, which belongs to this environment and may replace `paddle.inference`."""
    return [str(Path(python).absolute()) if os.sep in os.fspath(python) else os.fspath(python), "-E"]


def command_line(words: Sequence[str]) -> str:
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def run_worker(
    interpreters: Sequence[Sequence[str]],
    script: str,
    arguments: Sequence[str],
    given: Mapping[str, bytes],
    results: Sequence[str],
    *,
    on_disk: bool,
) -> tuple[list[bytes], str] | None:
    """The files that it wrote, and its last words. None if no interpreter has its imports. Blocks."""
    with tempfile.TemporaryDirectory(prefix="tensorbind-convert-") as name, ExitStack() as opened:
        folder = Path(name)
        descriptors = [] if on_disk else _link_to_memory(folder, [*given, *results], opened)
        for file, data in given.items():
            (folder / file).write_bytes(data)
        for command in interpreters:
            done = _run([*command, str(_SCRIPTS / script), *arguments], folder, descriptors)
            if done is not None and done.returncode != _LACKS_PACKAGE:
                paths = [folder / file for file in results]
                return [path.read_bytes() if path.exists() else b"" for path in paths], _last_words(done)
    return None


def _link_to_memory(folder: Path, names: list[str], opened: ExitStack) -> list[int]:
    """Make each name a link to a file that exists only in memory. The converter must inherit the result."""
    # Many builds of Python lack os.memfd_create.
    create = getattr(ctypes.CDLL(None), "memfd_create", None) if sys.platform == "linux" else None
    descriptors = []
    for name in names:
        if create is None or (descriptor := create(name.encode(), _CLOSE_ON_EXEC)) < 0:
            raise ConversionError(
                "Paddle and its converter read files, and this system cannot keep them in memory. Give "
                "set_model_buffer() an ONNX model, or call set_optim_cache_dir() to allow writing to disk."
            )
        opened.callback(os.close, descriptor)
        (folder / name).symlink_to(f"/proc/self/fd/{descriptor}")
        descriptors.append(descriptor)
    return descriptors


def _run(command: list[str], folder: Path, descriptors: list[int]) -> subprocess.CompletedProcess[str] | None:
    try:
        return subprocess.run(
            command,
            cwd=folder,
            pass_fds=descriptors,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            timeout=_MOST_SECONDS,
        )
    except OSError:
        return None
    except subprocess.TimeoutExpired:
        raise ConversionError(
            f"{command[0]} did not finish with the model in {_MOST_SECONDS} s. Run the model on Paddle."
        ) from None


def _last_words(done: subprocess.CompletedProcess[str]) -> str:
    # Paddle adds a report of an abort, which says nothing about its cause.
    log = re.sub(r"(?s)-+\nC\+\+ Traceback.*", "", done.stdout)
    lines = [line.strip() for line in log.splitlines() if line.strip() and "warn" not in line.lower()]
    return "".join(f"\n  {line[:300]}" for line in [*lines[-5:], f"exit status {done.returncode}"])
