"""Tables of text, as spreadsheets, pandas and numpy.savetxt write them."""

import csv
import re
from dataclasses import dataclass
from typing import Any, TypeAlias

from tensorbind.errors import ArgumentError
from tensorbind.text import decode

_Row: TypeAlias = tuple[int, list[str]]

_TRUTH = {"true": True, "false": False}
# A spreadsheet's "#DIV/0!" is a damaged value and no comment.
_COMMENT = re.compile(r"\s*(#+(\s|$)|sep=)")
_DAMAGED_VALUE = re.compile(r"[-?]?|n/?a|none|null|#(n/a|.*[!?])|[-+]?\.?\d.*", re.IGNORECASE)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
class Table:
    """A file's text, which is read as numbers or as strings once it is known which the model takes."""

    text: str
    subject: str

    def lines(self) -> list[str]:
        """One string for each line."""
        return self.text.removesuffix("\n").split("\n")

    def numbers(self) -> list[list[Any]]:
        """The rows, without a header, an index column with no name, comments and empty rows."""
        rows = self._rows()
        if rows and self._is_header(rows):
            (_, header), *rows = rows
            if not header[0]:
                rows = [(line, cells[1:]) for line, cells in rows]
        if not rows:
            raise ArgumentError(f"{self.subject} has no rows of numbers.")
        commas = [cell for _, cells in rows for cell in cells if "," in cell]
        if commas and all(map(_THOUSANDS.fullmatch, commas)):
            raise ArgumentError(
                f"{self.subject}: the comma in {commas[0]!r} may mark decimals or thousands. "
                "Write numbers with a decimal point and without grouping."
            )
        first, width = rows[0][0], len(rows[0][1])
        return [self._convert(row, first, width, bool(commas)) for row in rows]

    def _rows(self) -> list[_Row]:
        lines = [
            (number, line)
            for number, line in enumerate(self.lines(), 1)
            if line.strip(' \t,;"') and not _COMMENT.match(line)
        ]
        last = lines[-1][1].strip() if lines else ""
        delimiter = next((mark for mark in "\t;|," if mark in last), None)
        if delimiter is None:
            return [(number, [cell.strip('"') for cell in line.split()]) for number, line in lines]
        rows = []
        for number, line in lines:
            try:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            except csv.Error as error:
                raise ArgumentError(f"{self.subject}, line {number}: {error}.") from None
            rows.append((number, [cell.strip() for cell in cells]))
        while all(len(cells) > 1 and not cells[-1] for _, cells in rows):
            rows = [(number, cells[:-1]) for number, cells in rows]
        return rows

    def _is_header(self, rows: list[_Row]) -> bool:
        line, cells = rows[0]
        if all(_number(cell.replace(",", ".")) is None for cell in cells):
            return not all(map(_DAMAGED_VALUE.fullmatch, cells))
        positions = [str(column) for column in range(len(cells))]
        if cells == ["", *positions[:-1]]:
            return True
        if cells == positions and len(rows) > 1 and all("." in cell for cell in rows[1][1]):
            raise ArgumentError(
                f"{self.subject}, line {line}: {', '.join(cells[:4])} may be data or the column numbers that "
                "pandas writes. Save with header=False, or write the row with decimal points."
            )
        return False

    def _convert(self, row: _Row, first: int, width: int, decimal_comma: bool) -> list[Any]:
        line, cells = row
        if len(cells) != width:
            raise ArgumentError(
                f"{self.subject}, line {line}: {len(cells)} values, but line {first} has {width}. "
                "Give every row the same length, and keep at most one header line."
            )
        if decimal_comma and (dotted := next((cell for cell in cells if "." in cell), None)):
            raise ArgumentError(
                f"{self.subject}, line {line}: {dotted!r} has a point, but the file also has commas in "
                "numbers. Write numbers with a decimal point and without grouping."
            )
        values = [_number(cell.replace(",", ".")) for cell in cells]
        if None in values:
            column = values.index(None)
            raise ArgumentError(
                f"{self.subject}, line {line}, column {column + 1}: {cells[column][:40]!r} is not a number. "
                "Write nan for a missing value, and keep at most one header line."
            )
        return values


def read_table(data: bytes, subject: str) -> Table:
    return Table(decode(data, subject), subject)


def _number(cell: str) -> int | float | None:
    cell = cell.replace("\N{MINUS SIGN}", "-")
    try:
        # Whole numbers stay whole, because a float cannot hold every int64.
        return int(cell) if cell.lstrip("+-").isdigit() else float(cell)
    except ValueError:
        return _TRUTH.get(cell.lower())
