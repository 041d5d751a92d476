"""Runs paddle2onnx in a subprocess, because it aborts on what it cannot convert."""

import ctypes
import os
import shlex
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from tensorbind.cache import cache_root
from tensorbind.errors import MissingDependencyError
from tensorbind.paddle.conversion.failure import explain
from tensorbind.paddle.conversion.files import Source
from tensorbind.paddle.conversion.program import Program
from tensorbind.paddle.errors import ConversionError

_WRONG_VERSION = 3  # As in worker.py.
_MOST_SECONDS = 900
_CLOSE_ON_EXEC = 1
_NEWEST_PYTHON = (3, 12)


@dataclass(frozen=True)
class Converter:
    """One major version of paddle2onnx. The two share a package name, so an environment holds only one."""

    major: str
    requirements: tuple[str, ...]

    @property
    def variable(self) -> str:
        return f"TENSORBIND_PADDLE2ONNX{self.major}_PYTHON"

    @property
    def environment(self) -> Path:
        return cache_root().absolute() / f"paddle2onnx-{self.major}"

    @property
    def own_python(self) -> Path:
        return self.environment / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

    def commands(self) -> list[list[str]]:
        """The interpreters to try, in order. Another environment must not see this one's PYTHONPATH."""
        if chosen := os.environ.get(self.variable):
            return [[str(Path(chosen).absolute()) if os.sep in chosen else chosen, "-E"]]
        return [[str(self.own_python), "-E"]] * self.own_python.exists() + [[sys.executable]]

    def missing(self, origin: str) -> MissingDependencyError:
        has_wheels = sys.version_info[:2] <= _NEWEST_PYTHON
        steps = [["-m", "pip", "install", *self.requirements]]
        if self.major == "1" and has_wheels and not os.environ.get(self.variable):
            steps[0].insert(0, sys.executable)
            cure = "It is in tensorbind's `paddle` extra. Run:"
        else:
            steps[0].insert(0, str(self.own_python))
            steps.insert(
                0, [sys.executable if has_wheels else "python3.12", "-m", "venv", str(self.environment)]
            )
            cure = "It needs an environment of its own, on Python 3.12 or older. Run:"
        join = subprocess.list2cmdline if os.name == "nt" else shlex.join
        listed = "".join(f"\n  {join(step)}" for step in steps)
        chosen = os.environ.get(self.variable)
        other = f"Then unset {self.variable}, as {chosen} does not have it." if chosen else ""
        return MissingDependencyError(
            f"Converting {origin} needs paddle2onnx {self.major}.x. {cure}{listed}\n"
            + (other or f"Or set {self.variable} to a Python that has it.")
        )


CONVERTERS = {
    ".pdmodel": Converter("1", ("paddle2onnx==1.3.1",)),
    ".json": Converter("2", ("paddle2onnx==2.1.0", "paddlepaddle==3.1.1", "packaging", "setuptools")),
}


def to_onnx(program: Program, source: Source) -> tuple[bytes, bytes]:
    """The program as ONNX, with its declared sizes and without them. The second is empty if that fails."""
    programs = {f"sized{program.suffix}": program.sized, f"unsized{program.suffix}": program.unsized}
    given = {**programs, "weights.pdiparams": source.parameters or b""}
    results = [*(f"{file}.onnx" for file in programs), "operators.txt"]
    with tempfile.TemporaryDirectory(prefix="tensorbind-convert-") as name, ExitStack() as opened:
        folder = Path(name)
        descriptors = [] if source.may_reach_disk else _link_to_memory(folder, [*given, *results], opened)
        for file, data in given.items():
            (folder / file).write_bytes(data)
        arguments = ["weights.pdiparams" if program.parameters else "", *programs]
        log = _run(CONVERTERS[program.suffix], arguments, folder, descriptors, source.origin)
        paths = [folder / file for file in results]
        sized, unsized, known = (path.read_bytes() if path.exists() else b"" for path in paths)
    if not sized:
        raise explain(program, source.origin, log, known.decode().split())
    return sized, unsized


def _link_to_memory(folder: Path, names: list[str], opened: ExitStack) -> list[int]:
    """Make each name a link to a file that exists only in memory. The converter must inherit the result."""
    # Many builds of Python lack os.memfd_create.
    create = getattr(ctypes.CDLL(None), "memfd_create", None) if sys.platform == "linux" else None
    descriptors = []
    for name in names:
        if create is None or (descriptor := create(name.encode(), _CLOSE_ON_EXEC)) < 0:
            raise ConversionError(
                "The converter reads files, and this system cannot keep them in memory. Give "
                "set_model_buffer() an ONNX model, or call set_optim_cache_dir() to allow writing to disk."
            )
        opened.callback(os.close, descriptor)
        (folder / name).symlink_to(f"/proc/self/fd/{descriptor}")
        descriptors.append(descriptor)
    return descriptors


def _run(
    converter: Converter, arguments: list[str], folder: Path, descriptors: list[int], origin: str
) -> str:
    worker = str(Path(__file__).with_name("worker.py"))
    for command in converter.commands():
        try:
            done = subprocess.run(
                [*command, worker, converter.major, *arguments],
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
            continue
        except subprocess.TimeoutExpired:
            raise ConversionError(
                f"paddle2onnx did not finish {origin} in {_MOST_SECONDS} s. "
                f"Run it yourself and give the .onnx file."
            ) from None
        if done.returncode != _WRONG_VERSION:
            return f"{done.stdout}\nexit status {done.returncode}"
    raise converter.missing(origin)
