"""Runs a program as Python would, with one of the drop-ins installed in it and in its child processes."""

import importlib.util
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path

# `startup/sitecustomize.py` reads it.
_DROP_INS = "TENSORBIND_DROP_INS"


def launch(drop_in: str, install: Callable[[], None], usage: str, arguments: list[str]) -> int:
    """`drop_in` is the name of the package. The program's own exceptions and exit status pass through."""

    def prepare(argv: list[str]) -> None:
        sys.argv[:] = argv
        _prepend("PYTHONPATH", str(Path(__file__).with_name("startup")))
        _prepend(_DROP_INS, drop_in)
        install()

    match arguments:
        case ["-h" | "--help", *_]:
            print(usage)
        case ["-m", module, *rest]:
            if not _is_module(module):
                return _fail(f"There is no module named {module!r}. Check the name, or install it.")
            prepare([module, *rest])
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_] if not script.startswith("-"):
            if not os.access(script, os.R_OK):
                return _fail(f"Cannot open the script {script!r}. Check the path.")
            if not sys.flags.safe_path:
                sys.path[0] = str(Path(script).resolve().parent)
            prepare(arguments)
            runpy.run_path(str(Path(script).absolute()), run_name="__main__")
        case _:
            return _fail(usage)
    return 0


def _prepend(variable: str, entry: str) -> None:
    entries = os.environ[variable].split(os.pathsep) if os.environ.get(variable) else []
    os.environ[variable] = os.pathsep.join(dict.fromkeys([entry, *entries]))


def _is_module(name: str) -> bool:
    package = name.partition(".")[0]
    return bool(package) and importlib.util.find_spec(package) is not None


def _fail(message: str) -> int:
    print(message, file=sys.stderr)
    return 2
