"""Finds the waits in the source, and removes one."""

import ast
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import tensorbind

PACKAGE = Path(tensorbind.__file__).parent
_NAMES = {
    *("claim", "enqueue_wait", "follow", "hold_back", "sync_if_external", "synchronize"),
    *("wait", "wait_for", "wait_for_all"),
}


@dataclass(frozen=True)
class Wait:
    file: Path
    number: int
    """Its place among the file's waits."""

    def removed(self):
        """The file's source with the call's parts still evaluated, but an empty list in place of the call."""
        tree = ast.parse((PACKAGE / self.file).read_text())
        _, call = list(_calls(tree, ""))[self.number]
        receiver = [call.func.value] if isinstance(call.func, ast.Attribute) else []
        call.args, call.func = [*receiver, *call.args], ast.parse("lambda *_, **__: []", mode="eval").body
        return ast.unparse(tree)


def find_waits():
    """Every call in the package that has a wait's name, by "module function call", numbered if repeated."""
    found, seen = {}, Counter()
    for path in sorted(PACKAGE.rglob("*.py")):
        file = path.relative_to(PACKAGE)
        for number, (function, call) in enumerate(_calls(ast.parse(path.read_text()), "")):
            name = f"{file.with_suffix('').as_posix()} {function} {_name_of(call)}"
            seen[name] += 1
            found[name + f" {seen[name]}" * (seen[name] > 1)] = Wait(file, number)
    return found


def _calls(node, scope):
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        scope = f"{scope}.{node.name}".lstrip(".")
    if isinstance(node, ast.Call) and _name_of(node) in _NAMES:
        yield scope, node
    for child in ast.iter_child_nodes(node):
        yield from _calls(child, scope)


def _name_of(call):
    return getattr(call.func, "attr", None) or getattr(call.func, "id", None)
