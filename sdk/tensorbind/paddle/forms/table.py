"""The cases that table.txt lists. The tests run these very cases, and a load trusts only what they hold."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

from tensorbind.paddle.forms.signatures import Argument, Signature, entries, literal, signatures

Case: TypeAlias = dict[str, Any]
ANY_NUMBER = "any number"


@dataclass(frozen=True)
class Tensor:
    """A tensor of some type. `recipe` tells the tests how to fill it."""

    element: str
    recipe: tuple[str, ...] = ()


@cache
def _rows() -> dict[str, list[list[str]]]:
    rows: dict[str, list[list[str]]] = {}
    for keys, text in entries("table.txt"):
        for key in keys:
            rows.setdefault(key, []).append(text.split())
    return rows


def cases(key: str, suffix: str) -> Iterator[Case]:
    """Each has a value for every argument: a constant, a Tensor, a tuple of Tensors, or None."""
    signature = signatures()[key]
    for words in _rows().get(key, ()) if suffix in signature.kinds else ():
        if words[0].startswith(".") and words[0] != suffix:
            continue
        types = next(word for word in words if not word.startswith(".")).split("|")
        choices = {name: text.split("|") for name, _, text in (w.partition("=") for w in words) if text}
        for element in types:
            options = {
                name: _options(signature, name, texts, element, suffix)
                for name, texts in choices.items()
                if name in signature.arguments  # A row may serve operators that differ in this.
            }
            if not all(options.values()):
                continue
            chosen: Any = itertools.product(*options.values())
            if element != types[0]:
                turns = range(max(map(len, options.values()), default=1))
                chosen = ([each[turn % len(each)] for each in options.values()] for turn in turns)
            for values in chosen:
                defaults = {name: argument.default for name, argument in signature.arguments.items()}
                yield defaults | dict(zip(options, values, strict=True))


def _options(signature: Signature, name: str, texts: list[str], element: str, suffix: str) -> list[Any]:
    values = (_value(text, element) for text in texts)
    return [value for value in values if _can_hold(signature.arguments[name], value, suffix)]


def _value(text: str, element: str) -> Any:
    if not text.startswith("<"):
        return element if text == "T" else literal(text)
    tensors = []
    for each in text[1:-1].split(">+<"):
        contents, _, rest = each.partition(":")
        stated, _, recipe = rest.partition(":")
        tensors.append(Tensor(stated or element, (contents, *filter(None, recipe.split(":")))))
    return tuple(tensors) if len(tensors) > 1 else tensors[0]


def _can_hold(argument: Argument, value: Any, suffix: str) -> bool:
    if not argument.exists_in(suffix):
        return bool(value == argument.default)
    is_tensor = isinstance(value, Tensor | tuple)
    return not is_tensor or argument.is_input or suffix == ".json" or bool(argument.slots)


def traits(value: Any) -> set[Any]:
    """What of a value has to be in the table. Reals are cut to the digits that a .pdmodel keeps."""
    if isinstance(value, tuple):
        return {trait for each in value for trait in traits(each)}
    if isinstance(value, Tensor):
        return {Tensor(value.element)}
    if isinstance(value, list):
        return {tuple(trait for each in value for trait in traits(each))}
    return {float(f"{value:.6g}") if isinstance(value, float) else value}


def is_numeric(trait: Any) -> bool:
    return all(map(is_numeric, trait)) if isinstance(trait, tuple) else type(trait) in (int, float)


@cache
def verified(key: str, suffix: str) -> Mapping[str, frozenset[Any]]:
    """For each argument, the traits that were compared. Two numbers or more stand for any."""
    found: dict[str, set[Any]] = {}
    for case in cases(key, suffix):
        for name, value in case.items():
            found.setdefault(name, set()).update(traits(value))
    for seen in found.values():
        if len(numbers := set(filter(is_numeric, seen))) > 1:
            seen -= numbers
            seen.add(ANY_NUMBER)
    return {name: frozenset(seen) for name, seen in found.items()}


def unverified_traits(key: str, suffix: str, name: str, value: Any) -> list[Any]:
    known = verified(key, suffix).get(name, frozenset())
    return [t for t in traits(value) if t not in known and not (ANY_NUMBER in known and is_numeric(t))]


def describe(trait: Any) -> str:
    if isinstance(trait, Tensor):
        return f"a tensor of {trait.element}"
    return "absent" if trait is None else repr(list(trait) if isinstance(trait, tuple) else trait)[:80]
