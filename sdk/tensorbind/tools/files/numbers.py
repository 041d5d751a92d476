"""The numbers of a table. NumPy parses them, a block of lines at a time, straight into the input's type."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, TextIO

import numpy as np

from tensorbind.dtypes import Array, DataType
from tensorbind.errors import ArgumentError
from tensorbind.tensor.convert import to_array
from tensorbind.tools.files.heading import LINES_NEEDED, LONGEST_LINE, Heading, Line, cells_of, read_heading

_BLOCK = 1 << 14
# A spreadsheet's "#DIV/0!" is a damaged value and no comment.
_COMMENT = re.compile(r"\s*#+(\s|$)")
_STATED_DELIMITER = re.compile(r'"?sep=([\t;|,])')
_EMPTY = re.compile(r"[\s;|,]*+")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_WITH_THOUSANDS = re.compile(r"[+-]?\d{1,3}([.,'\s]\d{2,3})*[.,'\s]\d{3}([.,]\d+)?")
_TRUTH = re.compile(r"(?<![\w.+-])(?:(true)|false)(?![\w.])", re.IGNORECASE)
_BEYOND_FLOATS = re.compile(r"\d{16}")
_PLAINLY = "Write numbers with a decimal point and without grouping."


def read_numbers(text: TextIO, name: str, dtype: DataType, subject: str) -> Array:
    """A new array of two axes. `name` is the file's, and `subject` is what takes the values."""
    first: list[Line] = []
    lines, stated = [], None
    while len(first) < LINES_NEEDED and (line := text.readline()):
        if not first and (found := _STATED_DELIMITER.match(line)):
            stated, line = found[1], ""
        lines.append(line)
        if not _EMPTY.fullmatch(line) and not _COMMENT.match(line):
            first.append((len(lines), line))
    heading = read_heading(first, stated, name) if first else Heading(None)
    if len(first) == heading.lines:
        raise ArgumentError(f"{name} has no rows of numbers.")
    # Under a header, a row of separators alone is a row of missing values.
    start = first[heading.lines - 1][0] if heading.lines else 0
    rows, lines, first = _Rows(heading, name, dtype, subject), lines[start:], []
    while lines:
        rows.add(start + 1, lines)
        start, lines = start + len(lines), text.readlines(_BLOCK)
    return rows.array()


class _Rows:
    def __init__(self, heading: Heading, name: str, dtype: DataType, subject: str) -> None:
        self._heading, self._name, self._dtype, self._subject = heading, name, dtype, subject
        self._width, self._values = heading.width, bytearray()
        self._marks = _Marks(name, heading.delimiter)
        self._gap: int | None = None
        self._has_rows = self._is_column = False

    def add(self, start: int, lines: list[str]) -> None:
        ending = f" \t\n{self._heading.delimiter or ''}"
        if max(map(len, lines)) > LONGEST_LINE:
            for number, line in self._filled(start, lines):
                self._add_long(number, line.rstrip(ending))
            return
        numbers: Sequence[int] = range(start, start + len(lines))
        rows = [line.rstrip(ending) for line in lines]
        if self._gap or not self._has_rows or "" in rows or "#" in "".join(rows):
            filled = list(self._filled(start, lines))
            numbers, rows = [number for number, _ in filled], [line.rstrip(ending) for _, line in filled]
        if rows:
            block = self._parsed(rows, self._heading.has_index)
            if block is None or not self._has_width(numbers[0], block.shape[1]):
                self._find_fault(numbers, rows, self._heading.has_index)
            self._keep(block)

    def array(self) -> Array:
        self._marks.check()
        return np.frombuffer(self._values, self._dtype.dtype).reshape(-1, (self._width or (0, 1))[1])

    def _filled(self, start: int, lines: list[str]) -> Iterator[Line]:
        """Empty rows are skipped, except one that could stand for missing values."""
        for number, line in enumerate(lines, start):
            if _COMMENT.match(line):
                continue
            if _EMPTY.fullmatch(line):
                has_cells = (self._heading.delimiter or "\0") in line
                if self._is_column or (has_cells and (self._has_rows or self._heading.width)):
                    self._gap = self._gap or number
            elif self._gap:
                raise ArgumentError(
                    f"{self._name}, line {self._gap}: the empty row may be spacing or missing values. "
                    "Remove it, or write nan for each value."
                )
            else:
                if not self._has_rows:
                    self._has_rows = True
                    self._is_column = len(cells_of(line[:_BLOCK], self._heading.delimiter)) == 1
                yield number, line

    def _add_long(self, number: int, row: str) -> None:
        delimiter, start, count = self._heading.delimiter, 0, 0
        boundary = re.compile(re.escape(delimiter) if delimiter else r"(?<=\S)\s")
        while start < len(row):
            found = boundary.search(row, start + _BLOCK)
            end = found.start() if found else len(row)
            piece, has_index = row[start:end], self._heading.has_index and not start
            if (block := self._parsed([piece], has_index)) is None:
                self._find_bad_cell(number, piece, has_index, count)
            self._keep(block)
            start, count = end + 1, count + block.size
        self._check_width(number, count)

    def _parsed(self, rows: list[str], has_index: bool) -> Array | None:
        """None if a cell is no number, or the rows differ in length."""
        delimiter, count = self._heading.delimiter, len(rows)
        if has_index or any('"' in row for row in rows):
            split = (cells_of(row, delimiter)[has_index:] for row in rows)
            rows, delimiter = [";".join(cell.replace(";", "?") for cell in cells) for cells in split], ";"
        text = "\n".join(rows).replace("\N{MINUS SIGN}", "-")
        self._marks.note(text, delimiter)
        if delimiter not in (",", None):
            text = text.replace(",", ".")
        if "e" in text or "E" in text:
            text = _TRUTH.sub(lambda found: "1" if found[1] else "0", text)
        rows = text.split("\n")
        if not all(map(str.strip, rows)):  # NumPy would skip such a row.
            return None
        options: dict[str, Any] = {"delimiter": delimiter, "comments": None, "ndmin": 2}
        try:
            block = np.loadtxt(rows, **options)
            if self._dtype.kind == "int" and _BEYOND_FLOATS.search(text):
                block = np.loadtxt(rows, object, converters=_exactly, **options)
        except ValueError:
            return None
        return block if len(block) == count else None

    def _keep(self, block: Array) -> None:
        dtype, kept = self._dtype, None
        if dtype in (DataType.FLOAT32, DataType.FLOAT64):
            kept = to_array(block, dtype, self._subject)
        elif block.dtype != object and dtype.kind == "int" and not dtype.is_extended:
            with np.errstate(invalid="ignore"):
                cast = block.astype(dtype.dtype)
            kept = cast if (cast == block).all() else None
            if kept is None:  # 1.200 is refused as thousands, and not as a fraction.
                self._marks.check()
        if kept is None:  # As Python's numbers, which may take any type that does them no harm.
            kept = to_array(block.tolist(), dtype, self._subject)
        self._values += kept.tobytes()

    def _has_width(self, number: int, count: int) -> bool:
        self._width = self._width or (number, count)
        return count == self._width[1]

    def _check_width(self, number: int, count: int) -> None:
        if not self._has_width(number, count) and self._width:
            raise ArgumentError(
                f"{self._name}, line {number}: {count} values, but line {self._width[0]} has "
                f"{self._width[1]}. Give every row the same length, and write nan for a missing value."
            )

    def _find_fault(self, numbers: Sequence[int], rows: list[str], has_index: bool) -> NoReturn:
        for number, row in zip(numbers, rows, strict=True):
            if (block := self._parsed([row], has_index)) is None:
                self._find_bad_cell(number, row, has_index, 0)
            self._check_width(number, block.size)
        raise ArgumentError(f"{self._name}, from line {numbers[0]}: the rows are not all written alike.")

    def _find_bad_cell(self, number: int, row: str, has_index: bool, before: int) -> NoReturn:
        cells = cells_of(row, self._heading.delimiter)[has_index:] or [""]
        bad = (
            at
            for at, cell in enumerate(cells)
            if (one := self._parsed([cell], False)) is None or one.size > 1
        )
        column = next(bad, 0)
        cell = cells[column][:40]
        problem = (
            f"has separators of thousands. {_PLAINLY}"
            if _WITH_THOUSANDS.fullmatch(cell)
            else "is not a number. Write nan for a missing value, and keep at most one header line."
        )
        raise ArgumentError(f"{self._name}, line {number}, column {before + column + 1}: {cell!r} {problem}")


class _Marks:
    """Whether the points and commas inside numbers can only mark decimals."""

    def __init__(self, name: str, delimiter: str | None) -> None:
        self._name, self._delimiter = name, delimiter
        self._examples: dict[str, str] = {}
        self._settled: set[str] = set()
        # The columns that have a whole number, and those that have one such as 1.200.
        self._whole, self._round = set[int](), set[int]()

    def note(self, text: str, delimiter: str | None) -> None:
        for mark in {*".,"} - self._settled - {delimiter}:
            for row in text.split("\n") if mark in text else ():
                for column, cell in enumerate(map(str.strip, row.split(delimiter))):
                    if mark in cell:
                        self._examples.setdefault(mark, cell[:40])
                        if not _GROUPED.fullmatch(cell):
                            self._settled.add(mark)
                        elif cell.endswith("0"):
                            self._round.add(column)
                    elif cell.lstrip("+-").isdigit():
                        self._whole.add(column)

    def check(self) -> None:
        point, comma = self._examples.get("."), self._examples.get(",")
        if comma and "," not in self._settled:
            raise ArgumentError(
                f"{self._name}: the comma in {comma!r} may mark decimals or thousands. {_PLAINLY}"
            )
        if point and comma:
            raise ArgumentError(f"{self._name}: {point!r} has a point, but {comma!r} has a comma. {_PLAINLY}")
        # Semicolons go with decimal commas. And whatever writes 1.200 for a fraction writes 17.000 for 17.
        is_foreign = self._delimiter == ";" or (self._delimiter != "," and self._whole & self._round)
        if point and "." not in self._settled and is_foreign:
            raise ArgumentError(
                f"{self._name}: the point in {point!r} may mark decimals or thousands. Write numbers without "
                "grouping, or with commas between them."
            )


def _exactly(cell: str) -> int | float:
    return int(cell) if cell.strip().lstrip("+-").isdigit() else float(cell)
