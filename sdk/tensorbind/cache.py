"""The one store on disk, for what tensorbind can rebuild, and atomic writes."""

import hashlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

_PARTIAL = ".partial-"


def cache_root() -> Path:
    """`$TENSORBIND_CACHE`, or else `tensorbind` in the user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("TENSORBIND_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tensorbind"


def digest(source: Path | bytes) -> str:
    """The SHA-256 of some bytes or of a file."""
    if isinstance(source, bytes):
        return hashlib.sha256(source).hexdigest()
    with source.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a scratch path that is renamed to `target` if the block succeeds.

    Readers and other writers of `target` see a whole file or none.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=_PARTIAL) as folder:
        scratch = Path(folder) / target.name
        yield scratch
        scratch.replace(target)


class Store:
    """A folder of files and folders that each appear whole. Any number of processes may use it at once.

    Opening it clears what a killed writer left. Each writer holds a shared lock on the folder, which the
    system releases however the writer ends, so whoever gets the exclusive lock knows that none is at work.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with suppress(OSError):
            if leftovers := list(folder.glob(f"{_PARTIAL}*")):
                with self._locked(exclusive=True):
                    for leftover in leftovers:
                        shutil.rmtree(leftover, ignore_errors=True)

    def record(self, name: str) -> Any:
        """The contents of a JSON file, or None if it is absent or damaged."""
        try:
            return json.loads((self.folder / name).read_bytes())
        except (OSError, ValueError, RecursionError):
            return None

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Like `replacing`. A folder cannot replace another, so that raises OSError."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            with suppress(OSError):  # Where folders cannot be locked, nobody clears them either.
                stack.enter_context(self._locked(exclusive=False))
            yield stack.enter_context(replacing(self.folder / name))

    def write(self, name: str, data: bytes) -> None:
        with self.writing(name) as scratch:
            scratch.write_bytes(data)

    @contextmanager
    def _locked(self, *, exclusive: bool) -> Iterator[None]:
        descriptor = os.open(self.folder, os.O_RDONLY)  # Windows refuses this.
        try:
            if sys.platform != "win32":
                import fcntl

                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
            yield
        finally:
            os.close(descriptor)
