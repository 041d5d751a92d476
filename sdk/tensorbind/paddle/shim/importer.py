"""The import hook behind `install`."""

import importlib.util
import sys
from collections.abc import Mapping, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tensorbind.paddle.shim import stand_in


class _Finder(MetaPathFinder, Loader):
    """Serves modules from a table of their members."""

    def __init__(self, modules: Mapping[str, Mapping[str, Any]]) -> None:
        self.modules = modules

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in self.modules:
            return ModuleSpec(name, self, origin="tensorbind", is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        vars(module).update(self.modules[name])
        if "paddle" in self.modules:
            vars(module)["__getattr__"] = stand_in.explain_absence(name)
        # As in Paddle, importing a package is enough to reach its modules.
        for child in self.modules:
            if child.rpartition(".")[0] == name:
                importlib.import_module(child)


def install() -> None:
    """Make `paddle.inference` tensorbind's, for the rest of this process. Calling it again does nothing.

    Where Paddle is installed, only that module is replaced. Where it is not, `paddle` becomes a stand-in.
    Call it before the code that imports names from `paddle.inference`.
    """
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    ours = sys.modules["tensorbind.paddle"]  # The package that this module is in, and that imports it.
    inference = {name: getattr(ours, name) for name in ours.__all__ if name not in ("convert", "install")}
    modules = {"paddle.inference": inference | {"__all__": list(inference)}}
    if not _is_paddle_installed():
        modules |= stand_in.modules(inference)
        sys.modules.pop("paddle", None)
    sys.meta_path.insert(0, _Finder(modules))
    if sys.modules.pop("paddle.inference", None):
        importlib.import_module("paddle.inference")


def _is_paddle_installed() -> bool:
    """A folder that is merely called `paddle`, such as one of models, does not count."""
    if loaded := sys.modules.get("paddle"):
        return getattr(loaded, "__file__", None) is not None
    spec = importlib.util.find_spec("paddle")
    return spec is not None and spec.origin is not None
