"""Tables of text, as spreadsheets, pandas and numpy.savetxt write them."""

import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from tensorbind.dtypes import Array, DataType
from tensorbind.errors import ArgumentError, DataTypeError
from tensorbind.text import decode
from tensorbind.tools.files.numbers import read_numbers
from tensorbind.tools.files.stored import Stored

MAX_TEXT_BYTES = 256 << 20

# A spreadsheet runs a cell that starts so, unless an apostrophe comes first.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


class Table(Stored):
    """Text, which is read as numbers or as strings."""

    def numbers(self, dtype: DataType | None, subject: str) -> Array:
        """A new array of the rows. With no `dtype` it is int64 if that holds them, and otherwise float64."""
        try:
            with self._text(None) as text:
                return read_numbers(text, self.subject, dtype or DataType.INT64, subject)
        except DataTypeError:
            if dtype is not None:
                raise
        return self.numbers(DataType.FLOAT64, subject)

    def strings(self, *, has_columns: bool) -> list[str] | list[list[str]]:
        """A string for each line, or with `has_columns` for each cell. Quotes are CSV's, except in .txt."""
        with self._text(None) as text:
            lines = [line.removesuffix("\n") for line in text]
        if any("\0" in line for line in lines):
            decode(self.rewound().read(), self.subject)  # It names the line.
        if self.suffix == ".txt" or not (has_columns or any(line.startswith('"') for line in lines)):
            return lines
        marks = "\t" if self.suffix == ".tsv" else ",;\t"
        unquoted = re.sub(r'"[^"]*("|$)', "", lines[0]) if lines else ""
        rows = self._cells(next((mark for mark in marks if mark in unquoted), marks[0]))
        width = len(rows[0][1]) if has_columns and rows else 1
        for line, cells in rows:
            if len(cells) != width:
                raise self._not_csv(line, f"{len(cells)} strings where {width} should be")
        return [cells for _, cells in rows] if width > 1 else [cells[0] for _, cells in rows]

    def _cells(self, delimiter: str) -> list[tuple[int, list[str]]]:
        old_limit = csv.field_size_limit(MAX_TEXT_BYTES)
        try:
            with self._text("") as text:
                reader = csv.reader(text, delimiter=delimiter, strict=True)
                rows = [(reader.line_num, row) for row in reader]
        except csv.Error as error:
            raise self._not_csv(reader.line_num, str(error)) from None
        finally:
            csv.field_size_limit(old_limit)
        while rows and not rows[-1][1]:
            rows.pop()
        return [(line, list(map(_unescaped, row or [""]))) for line, row in rows]

    def _not_csv(self, line: int, problem: str) -> ArgumentError:
        return ArgumentError(
            f"{self.subject}, line {line}: {problem}. Put a string that has quotes or separators in quotes, "
            "and double those inside it. In a .txt file, each line is taken as it is."
        )

    @contextmanager
    def _text(self, newline: str | None) -> Iterator[TextIO]:
        encoding = json.detect_encoding(self.rewound().read(4))
        text = io.TextIOWrapper(self.rewound(), encoding, newline=newline)
        try:
            yield text
        except UnicodeDecodeError:
            decode(self.rewound().read(), self.subject)  # It names the line.
            raise
        finally:
            text.detach()


def escaped(cell: str) -> str:
    """`cell` in a form that a spreadsheet shows as text, and that `Table.strings` reads back."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def _unescaped(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell
