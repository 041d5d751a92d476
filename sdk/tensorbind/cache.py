"""The one store on disk, for what tensorbind can rebuild, and atomic writes."""

import hashlib
import json
import os
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

_PARTIAL = ".partial-"
# A Store may be given a folder that also holds the user's files. These are the names of its own.
_ENTRY = re.compile(r"[0-9a-f]{32}|[0-9a-f]{64}\.(onnx|json)|\.partial-.*")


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
    """Yield a scratch path whose contents become those of the user's file `target` if the block succeeds.

    An existing file keeps its mode, owner and links. Readers see the old file or the new, whole, except
    where only writing into it keeps those: a file with hard links, or one that belongs to someone else.
    """
    real = Path(os.path.realpath(target))
    real.parent.mkdir(parents=True, exist_ok=True)
    is_special = target.exists() and not target.is_file()
    with _scratch(None if is_special else real.parent, target.name) as scratch:
        yield scratch
        if not target.exists() or (not is_special and _can_stand_in(scratch, real)):
            scratch.replace(real)
        else:
            with scratch.open("rb") as new, target.open("wb") as old:
                shutil.copyfileobj(new, old)


@contextmanager
def _scratch(folder: Path | None, name: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=folder, prefix=_PARTIAL) as private:
        yield Path(private, name)


def _can_stand_in(scratch: Path, old: Path) -> bool:
    """Give `scratch` the owner and permissions of `old`, and say whether a rename then loses nothing."""
    status = old.stat()
    if status.st_nlink > 1:
        return False
    try:
        if sys.platform != "win32":
            os.chown(scratch, status.st_uid, status.st_gid)
        shutil.copystat(old, scratch)
        os.utime(scratch)
    except OSError:
        return False
    return True


def _make_private(path: Path, *, inside: bool = True) -> None:
    """Take all rights from the group and from others. Links, and what others own, are left alone."""
    with suppress(OSError):
        status = path.lstat()
        if sys.platform == "win32" or stat.S_ISLNK(status.st_mode) or status.st_uid != os.geteuid():
            return
        if status.st_mode & 0o077:
            path.chmod(status.st_mode & 0o700)
        for inner in path.iterdir() if inside and stat.S_ISDIR(status.st_mode) else ():
            _make_private(inner)


class Store:
    """A folder of files and folders that each appear whole. Any number of processes may use it at once.

    Opening it clears what a killed writer left. Each writer holds a shared lock on the folder, which the
    system releases however the writer ends, so whoever gets the exclusive lock knows that none is at work.

    Entries hold weights, so only their owner may read them. Opening the store sees to that for old ones too.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with suppress(OSError):
            names = os.listdir(folder)  # noqa: PTH208
            own = list(filter(_ENTRY.fullmatch, names))
            if folder.stat().st_mode & 0o077:  # Else no one can reach them, and the walk would slow loads.
                for name in own:
                    _make_private(folder / name)
            if len(own) == len(names) and not folder.stat().st_mode & stat.S_ISVTX:
                _make_private(folder, inside=False)
            if folder.parent == cache_root() and not os.environ.get("TENSORBIND_CACHE"):
                _make_private(folder.parent, inside=False)
            if leftovers := [folder / name for name in own if name.startswith(_PARTIAL)]:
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
        """Yield a scratch path that is renamed to the entry if the block succeeds.

        A folder cannot replace another, so that raises OSError.
        """
        if self.folder.parent == cache_root():
            self.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        with ExitStack() as stack:
            with suppress(OSError):  # Where folders cannot be locked, nobody clears them either.
                stack.enter_context(self._locked(exclusive=False))
            scratch = stack.enter_context(_scratch(self.folder, name))
            yield scratch
            _make_private(scratch)
            scratch.replace(self.folder / name)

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
