"""How the two formats spell each operator. signatures.txt has the data, and explains its notation."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

JSON, PDMODEL = ".json", ".pdmodel"
_WORDS = {"True": True, "False": False, "None": None, "inf": float("inf"), "-inf": float("-inf")}

_ARGUMENT = re.compile(r"(~?)(\w+)(?::([\w-]+))?(\+?)(?:(@)([\w,]*))?(?:=(.*))?")


@dataclass(frozen=True)
class Argument:
    name: str
    former: str | None
    """Its name in a .pdmodel, if it is there."""
    in_json: bool
    is_input: bool
    is_list: bool
    slots: tuple[str, ...] | None
    """For an attribute that a tensor can replace: its slots in a .pdmodel, the strongest first."""
    default: Any
    is_inert: bool
    """Whether it has no bearing on the results."""

    def exists_in(self, suffix: str) -> bool:
        return self.in_json if suffix == JSON else self.former is not None


@dataclass(frozen=True)
class Signature:
    key: str
    kinds: dict[str, str]
    """The operator's name in each format that has it."""
    arguments: dict[str, Argument]
    outputs: list[str]
    """Their names in a .pdmodel, in the order of a .json program."""
    shares_lod: bool


def entries(file: str) -> Iterator[tuple[list[str], str]]:
    """The names before the colon and the text after it, for each entry. An indented line continues one."""
    text = re.sub(r"(?m)^#.*", "", files(__package__).joinpath(file).read_text("utf-8"))
    for entry in filter(str.strip, re.split(r"\n(?=\S)", text)):
        names, _, rest = entry.partition(":")
        yield names.split(), rest


def literal(text: str) -> Any:
    """A Python literal, an infinity, or else a string without its quotes."""
    # Not ast.literal_eval: on early releases of Python 3.11 it can fail when two threads call it at once.
    if text in _WORDS:
        return _WORDS[text]
    try:
        return json.loads(text.replace("'", '"'))
    except ValueError:
        return text


@cache
def signatures() -> dict[str, Signature]:
    found = {}
    for names, text in entries("signatures.txt"):
        given, _, outputs = text.partition(">")
        parts = enumerate(given.split(";"))
        arguments = [_argument(word, part) for part, words in parts for word in words.split()]
        for name in names:
            new, slash, old = name.partition("/")
            kinds = {suffix: kind for suffix, kind in ((JSON, new), (PDMODEL, old if slash else new)) if kind}
            by_name = {argument.name: argument for argument in arguments}
            found[new or name] = Signature(
                new or name, kinds, by_name, outputs.replace("^", "").split(), "^" in outputs
            )
    return found


def _argument(word: str, part: int) -> Argument:
    match = _ARGUMENT.fullmatch(word)
    assert match, word
    inert, name, former, plus, at, slots, default = match.groups()
    return Argument(
        name,
        None if former == "-" else former or name,
        in_json=part < 2,
        is_input=part == 0,
        is_list=bool(plus),
        slots=tuple(filter(None, slots.split(","))) if at else None,
        default=None if default is None else literal(default),
        is_inert=bool(inert),
    )


@cache
def _by_kind(suffix: str) -> dict[str, Signature]:
    return {each.kinds[suffix]: each for each in signatures().values() if suffix in each.kinds}


def signature_of(kind: str, suffix: str) -> Signature | None:
    """An operator that works in place has the signature of the one that does not."""
    return _by_kind(suffix).get(kind) or _by_kind(suffix).get(kind.removesuffix("_"))
