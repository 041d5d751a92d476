"""TOML, JSON and YAML, between text and built-in values. Each library is imported when it is needed."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

from tensorbind.config.base import brief

MAX_DEPTH = 16
MAX_VALUES = 20_000

# Characters that are hard to see, or look right, and often cause a syntax error.
_HINTS = {
    "\\": "Write paths with / rather than \\.",
    "\u00a0": "The file has no-break spaces: retype them as ordinary ones.",
    "\u201c": "The file has curly quotes: retype them as straight ones.",
    "```": "Remove the ``` lines.",
}
_LONG_DOTTED_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){64}""")
# Every pattern consumes what it has scanned, even with no closing mark, which keeps the time linear.
_JSON_STRING = r""""(?:[^"\\\n]|\\.)*+"?"""
_JSON_COMMENT_OR_QUOTE = re.compile(
    rf"""{_JSON_STRING}|'(?P<quoted>(?:[^'\\\n]|\\.)*+)(?P<closed>')?"""
    r"|(?P<comment>(?://|#)[^\n]*+|/\*.*?\*/)|/\*.*",
    re.DOTALL,
)
_JSON_NAME_OR_COMMA = re.compile(
    rf"{_JSON_STRING}|(?P<name>[\w$]++)(?=\s*+:)|[\w$]++|(?P<comma>,)(?=\s*+[\]}}])", re.DOTALL
)


class FormatError(Exception):
    """The text breaks its format's rules."""


class TooManyValuesError(Exception):
    """The text stands for more than MAX_VALUES values."""


@dataclass(frozen=True)
class Format:
    name: str
    parse: Callable[[str], Any]
    write: Callable[[dict[str, Any]], str]


def _refusal(reason: object, text: str) -> FormatError:
    hints = [hint for mark, hint in _HINTS.items() if mark in text]
    return FormatError(" ".join([str(reason)[:300].rstrip(".") + ".", *hints]))


def _without_repeats(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    values = {}
    for key, value in pairs:
        if key in values:
            raise FormatError(f"{brief(key)} is given twice. Keep one.")
        values[key] = value
    return values


def _parse_toml(text: str) -> Any:
    import tomllib

    # tomllib's time and memory grow with the square of a dotted key's length.
    if _LONG_DOTTED_KEY.search(text):
        raise RecursionError
    try:
        return tomllib.loads(text)
    except ValueError as error:
        raise _refusal(error, text) from None


def _write_toml(values: dict[str, Any]) -> str:
    import tomli_w

    return tomli_w.dumps(values)


def _parse_json(text: str) -> Any:
    # The json5 package takes seconds for a file at the size limit, so the text is made strict instead.
    strict = _JSON_NAME_OR_COMMA.sub(_strict_name, _JSON_COMMENT_OR_QUOTE.sub(_strict_text, text))
    try:
        return json.loads(strict, object_pairs_hook=_without_repeats) if strict.strip() else None
    except json.JSONDecodeError as error:
        raise _refusal(f"line {error.lineno}: {error.msg.removesuffix(' at')}", text) from None
    except ValueError as error:
        raise _refusal(error, text) from None


def _strict_text(found: re.Match[str]) -> str:
    """A comment as blanks on as many lines, or a single-quoted string in double quotes."""
    if found["comment"]:
        return " " + "\n" * found[0].count("\n")
    if found["closed"]:
        swapped = {'"': '\\"', "\\'": "'"}
        return '"' + re.sub(r'\\.|"', lambda mark: swapped.get(mark[0], mark[0]), found["quoted"]) + '"'
    return found[0]


def _strict_name(found: re.Match[str]) -> str:
    """A bare name in quotes, or a trailing comma as a blank."""
    return f'"{found[0]}"' if found["name"] else " " if found["comma"] else found[0]


def _write_json(values: dict[str, Any]) -> str:
    return json.dumps(values, indent=2, ensure_ascii=False) + "\n"


@cache
def _yaml_loader() -> Any:
    import yaml

    # libyaml, which PyYAML's wheels include, is many times faster.
    base: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

    class Loader(base):  # type: ignore[misc]
        """Leaves numbers as text for their settings to convert.

        YAML 1.1 would read the tensor name 123 as a number, `on` as true, 010 as 8 and 1:30 as 90.
        """

        yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            _without_repeats((key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
            return super().construct_mapping(node, deep)

    for tag, pattern in {
        "null": "~|null|Null|NULL|",
        "bool": "true|True|TRUE|false|False|FALSE",
        "float": r"[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)",
        "merge": "<<",
    }.items():
        Loader.add_implicit_resolver(f"tag:yaml.org,2002:{tag}", re.compile(rf"(?:{pattern})\Z"), None)
    return Loader


def _check_yaml_extent(text: str) -> None:
    """Stop early, before anything is built: libyaml recurses on the C stack, and merges multiply entries."""
    import yaml

    nodes = 0
    sizes: dict[str | None, int] = {}
    unclosed: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _yaml_loader()):
        if isinstance(event, yaml.ScalarEvent):
            # Long text counts as several values, since each alias of it is checked anew.
            sizes[event.anchor] = 1 + len(event.value) // 32
            nodes += sizes[event.anchor]
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in unclosed):
                raise RecursionError
            nodes += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, nodes))
            nodes += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unclosed.pop()
            sizes[anchor] = nodes - before
        if len(unclosed) > MAX_DEPTH:
            raise RecursionError
        # A value in a mapping is two nodes, with its name.
        if nodes > 2 * MAX_VALUES + 1:
            raise TooManyValuesError


def _parse_yaml(text: str) -> Any:
    import yaml

    try:
        _check_yaml_extent(text)
        return yaml.load(text, _yaml_loader())
    except yaml.MarkedYAMLError as error:
        # libyaml looks ahead, and may meet its own limit first.
        if "nesting depth" in (error.problem or ""):
            raise RecursionError from None
        where = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise _refusal(where + ", ".join(filter(None, [error.context, error.problem])), text) from None
    # A value that does not fit its explicit tag, such as `!!int x`, raises any of the others.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:
        raise _refusal(" ".join(str(error).split()), text) from None


def _write_yaml(values: dict[str, Any]) -> str:
    import yaml

    return yaml.safe_dump(values, sort_keys=False)


_YAML = Format("YAML", _parse_yaml, _write_yaml)
BY_SUFFIX = {
    ".toml": Format("TOML", _parse_toml, _write_toml),
    ".json": Format("JSON", _parse_json, _write_json),
    ".yaml": _YAML,
    ".yml": _YAML,
}
