"""Carries the drop-ins into the Python processes that a launched program starts.

The launcher puts this folder on PYTHONPATH. Nothing is imported until the child imports what is replaced.
"""

from __future__ import annotations  # The child may be an older Python.

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType


def _install(drop_in: str, hook: object) -> None:
    # A new list, because the import system may be walking the old one.
    sys.meta_path = [finder for finder in sys.meta_path if finder is not hook]
    if importlib.util.find_spec("tensorbind") is not None:
        importlib.import_module(f"tensorbind.{drop_in}").install()


class _BeforePaddle:
    def find_spec(self, name: str, *place: object) -> importlib.machinery.ModuleSpec | None:
        if name != "paddle":
            return None
        _install("paddle", self)
        return importlib.util.find_spec(name)


class _AfterOnnxruntime:
    """tensorbind itself imports onnxruntime, so this waits for the end of whichever import starts first."""

    _is_importing = False

    def find_spec(self, name: str, *place: object) -> importlib.machinery.ModuleSpec | None:
        if name not in ("onnxruntime", "tensorbind") or self._is_importing:
            return None
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, None) for finder in finders)), None)
        if spec is None or not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            return spec
        execute = spec.loader.exec_module

        def execute_and_install(module: ModuleType) -> None:
            self._is_importing = True
            execute(module)
            _install("ort", self)

        spec.loader.exec_module = execute_and_install  # type: ignore[method-assign]
        return spec


def _run_the_module_that_this_one_hides() -> None:
    sys.path[:] = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    _wanted = os.environ.get("TENSORBIND_DROP_INS", "").split(os.pathsep)
    if "paddle" in _wanted:
        sys.meta_path.insert(0, _BeforePaddle())
    if "ort" in _wanted:
        sys.meta_path.insert(0, _AfterOnnxruntime())
    _run_the_module_that_this_one_hides()
