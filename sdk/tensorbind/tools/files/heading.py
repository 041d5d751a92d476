"""What the first lines of a table say: its separator, and whether it has a title, a header and an index."""

import csv
import re
from dataclasses import dataclass
from typing import TypeAlias

from tensorbind.errors import ArgumentError

Line: TypeAlias = tuple[int, str]
"""A line's number and its text."""

LINES_NEEDED = 5
"""Two of a title, the header, and two rows."""
LONGEST_LINE = 1 << 16
"""Only this much of a line is split into Python strings at once."""

_NUMBER = re.compile(
    r"[-+\N{MINUS SIGN}]?((\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|nan|inf|infinity)|true|false", re.IGNORECASE
)
_DAMAGED_VALUE = re.compile(r"[-?]?|n/?a|<na>|none|null|missing|#(n/a|.*[!?])|[-+]?\.?\d.*", re.IGNORECASE)
_ONE_GROUPED_NUMBER = re.compile(r"[-+]?(\d+|[1-9]\d{0,2}([, ]\d{3})+)(\.\d+)?")


@dataclass(frozen=True)
class Heading:
    delimiter: str | None
    """None is any white space."""
    lines: int = 0
    """How many of the lines are a title or a header."""
    has_index: bool = False
    width: tuple[int, int] | None = None
    """The header's line, and the number of values that it promises."""


def cells_of(text: str, delimiter: str | None) -> list[str]:
    if delimiter is None:
        return [cell.strip('"') for cell in re.findall(r'"[^"]*"|\S+', text)]
    try:
        cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:  # No number is this long.
        cells = text.split(delimiter)
    return [cell.strip() for cell in cells]


def read_heading(lines: list[Line], delimiter: str | None, subject: str) -> Heading:
    """`lines` are the first that are neither comments nor empty. `delimiter` is one that the file states."""
    last = re.sub(r'"[^"]*"', '""', lines[-1][1][:LONGEST_LINE].strip(" \n"))
    delimiter = delimiter or next((mark for mark in "\t;|," if mark in last.strip()), None)
    delimiter = delimiter or ("\t" if "\t" in last else None)
    _refuse_split_thousands(lines, subject)
    rows = [_filled(cells_of(text[:LONGEST_LINE], delimiter)) for _, text in lines]
    for at in reversed(range(min(len(rows), 3))):
        names, below = rows[at], rows[at + 1 :]
        fits = not below or len(names) == len(below[0])
        if _is_header(names) and all(fits and _is_title(row, names) for row in rows[:at]):
            break
    else:
        if len(rows) > 1 and _counts(rows[0]) and all("." in cell for cell in rows[1]):
            raise ArgumentError(
                f"{subject}, line {lines[0][0]}: {', '.join(rows[0][:4])} may be data or the column numbers "
                "that pandas writes. Save with header=False, or write the row with decimal points."
            )
        return Heading(delimiter)

    has_index, (line, text) = not names[0], lines[at]
    if delimiter is None or not below or max(len(text), len(lines[at + 1][1])) > LONGEST_LINE:
        return Heading(delimiter, at + 1, has_index)
    width = len(below[0])
    if len(names) >= width:
        return Heading(delimiter, at + 1, has_index, (line, len(names) - has_index))
    is_whole = delimiter == "," and not any("." in cell for row in below for cell in row)
    has_room = len(cells_of(text, delimiter)) >= width
    if not has_room and ((is_whole and width <= 2 * len(names)) or 1 < len(names) == width - 1):
        raise ArgumentError(
            f"{subject}, line {line}: {len(names)} name(s) above {width} values, so the rows may have "
            "decimal commas or an index. Name every column, or start a title with '# '."
        )
    return Heading(delimiter, at + 1, has_index)


def _refuse_split_thousands(lines: list[Line], subject: str) -> None:
    """1,200 may well be two values, but nobody writes the second of two as 000 or 050."""
    rows = [(line, text.strip()) for line, text in lines if re.match(r"\s*[-+]?\d", text)]
    if all(len(text) < 40 and _ONE_GROUPED_NUMBER.fullmatch(text) for _, text in rows):
        for line, text in rows:
            if re.search("[, ]0", text):
                raise ArgumentError(
                    f"{subject}, line {line}: {text!r} may be several values, or one with separators of "
                    "thousands. Write numbers without grouping or leading zeros."
                )


def _filled(cells: list[str]) -> list[str]:
    while len(cells) > 1 and not cells[-1]:
        cells.pop()
    return cells or [""]


def _counts(cells: list[str]) -> bool:
    return cells == [str(column) for column in range(len(cells))]


def _is_header(cells: list[str]) -> bool:
    if not any(map(_NUMBER.fullmatch, cells)):
        return not all(map(_DAMAGED_VALUE.fullmatch, cells))
    return not cells[0] and _counts(cells[1:])


def _is_title(cells: list[str], header: list[str]) -> bool:
    """A second full line of words could be a damaged row."""
    if len(cells) == len(header):
        return len(cells) == 1 and (not cells[0] or _is_header(cells))
    return bool(cells[0]) and not all(map(_NUMBER.fullmatch, cells))
