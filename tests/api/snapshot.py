"""Record the public API in public_api.txt: names, signatures, flags and routes, one promise a line.

A compatible change only adds lines. So a function's line lists its required parameters, and each optional
one has a line of its own.
"""

import argparse
import dataclasses
import enum
import importlib
import inspect
import sys
from pathlib import Path

import pydantic
import typer

FILE = Path(__file__).with_name("public_api.txt")
COMMAND = "scripts/python test -m tests.api.snapshot"
MODULES = [
    "tensorbind",
    *(
        f"tensorbind.{name}"
        for name in ("arrow", "generation", "ort", "paddle", "ragged", "serving", "tools")
    ),
    "tensorbind.paddle.errors",
    "tensorbind.tools.rewrite",
]
# Callers receive these, so their constructors promise nothing.
MADE_BY_TENSORBIND = {
    *(f"tensorbind.{name}" for name in ("InputHandle", "OutputHandle", "SavedState", "paddle.Tensor")),
    "tensorbind.Stream",
    "tensorbind.generation.Conversation",
    "tensorbind.serving.Server",
}
PROTOCOLS = {
    f"__{name}__"
    for name in [
        *("enter", "exit", "aenter", "aexit", "call", "len", "iter", "getitem", "setitem"),
        *("array", "dlpack", "dlpack_device", "cuda_array_interface"),
    ]
}


def recorded():
    return set(FILE.read_text(encoding="utf-8").splitlines())


def current():
    public = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in map(importlib.import_module, MODULES)
        for name in module.__all__
    }
    lines = {*_flags(), *_routes()}
    for path, thing in public.items():
        lines.update(describe(path, thing, public))
    return lines


def describe(path, thing, public):
    """What an alias or a subclass shares with another public name is recorded once, under that name."""
    if not inspect.isclass(thing):
        yield from _member(path, thing)
    elif (home := _home(thing, public)) != path:
        yield f"{path} is {home}"
    else:
        lines = set(_class(path, thing))
        for base in thing.__mro__[1:]:
            if home := _home(base, public):
                lines = lines - set(_class(path, base)) | {f"{path} is a {home}"}
            elif base.__module__ in ("builtins", "queue") and base not in (object, BaseException, Exception):
                lines.add(f"{path} is a {base.__name__}")
        yield from (path, *lines)


def _home(cls, public):
    paths = [path for path, thing in public.items() if thing is cls]
    return min(paths, key=lambda path: (not path.endswith(f".{cls.__name__}"), path.count(".")), default=None)


def _class(path, cls):
    own = [base for base in cls.__mro__ if base.__module__.partition(".")[0] == "tensorbind"]
    if issubclass(cls, enum.Enum):
        yield from (f"{path}.{name}" for name in cls.__members__)
    elif any("__init__" in vars(base) for base in own) and path not in MADE_BY_TENSORBIND:
        yield from _signature(path, cls.__init__)
    names = {name for base in own for name in vars(base)}
    if issubclass(cls, pydantic.BaseModel):
        names -= set(dir(pydantic.BaseModel))
        for name, field in cls.model_fields.items():
            default = field.get_default(call_default_factory=True)
            yield f"{path}.{name}: setting, {'required' if field.is_required() else _shown(default)}"
    elif dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    for name in names:
        if name in PROTOCOLS or not name.startswith("_"):
            yield from _member(f"{path}.{name}", getattr(cls, name, None))


def _member(path, thing):
    return _signature(path, thing) if inspect.isfunction(thing) or inspect.ismethod(thing) else [path]


def _signature(path, function):
    required = []
    parameters = [item for item in inspect.signature(function).parameters.values() if item.name != "self"]
    for position, item in enumerate(parameters, 1):
        keyword = item.kind is item.KEYWORD_ONLY
        if item.kind in (item.VAR_POSITIONAL, item.VAR_KEYWORD):
            yield f"{path}: takes {'*' if item.kind is item.VAR_POSITIONAL else '**'}"
        elif item.default is item.empty:
            required.append(item.name + "=" * keyword)
        else:
            place = "by name" if keyword else f"in position {position}"
            yield f"{path}: takes {item.name}={_shown(item.default)} {place}"
    yield f"{'async ' * inspect.iscoroutinefunction(function)}{path}({', '.join(required)})"


def _shown(default):
    """A default as text that is the same on every machine."""
    if isinstance(default, enum.Enum):
        return default.name
    plain = default is None or isinstance(default, bool | int | float | str | tuple | list | dict)
    return repr(default) if plain else "..."


def _flags():
    from tensorbind.cli.app import app

    group = typer.main.get_command(app)
    for name, command in {"": group, **group.commands}.items():
        prefix = f"$ tensorbind {name}".strip()
        arguments = [item for item in command.params if item.param_type_name == "argument"]
        yield " ".join([prefix, *(item.name.upper() for item in arguments if item.required)])
        for item in command.params:
            if item not in arguments:
                value = (
                    "" if item.is_flag else " VALUE" + "..." * item.multiple + " (required)" * item.required
                )
                yield from (f"{prefix} {flag}{value}" for flag in [*item.opts, *item.secondary_opts])
            elif not item.required:
                yield f"{prefix} [{item.name.upper()}]"


def _routes():
    from tensorbind.serving.frontends.routes import ROUTES
    from tensorbind.serving.protocol.schema import METHODS

    yield from (f"HTTP {method} {path}" for method, path, _ in ROUTES)
    yield from (f"gRPC {method}" for method in METHODS)


def main():
    parser = argparse.ArgumentParser(prog=COMMAND, description=__doc__)
    parser.add_argument("--allow-removals", action="store_true", help="record a change that breaks callers")
    allowed = parser.parse_args().allow_removals
    before, now = recorded(), current()
    if before - now and not allowed:
        sys.exit("\n".join(["These promises would be broken, so nothing is written:", *sorted(before - now)]))
    FILE.write_text("".join(f"{line}\n" for line in sorted(now)), encoding="utf-8")
    print(f"{len(now - before)} lines added and {len(before - now)} removed in {FILE}.")


if __name__ == "__main__":
    main()
