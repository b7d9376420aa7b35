"""Splitting CSV text into rows, so that a malformed line loses only its own row."""

import csv
import sys
from _csv import Reader
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, islice
from typing import Any, NamedTuple

from shufflefl_mq.tabular.header import TableHeader, find_header

type _CellsPredicate = Callable[[Sequence[str]], bool]
type TableRow = list[Any] | str
"""A row's cells, or why it cannot be read."""

MAX_HEADER_ROW = 50
_SEPARATORS = ",;\t|"
_CHUNK_LINES = 128
_QUOTE_HINT = "close each quoted cell, and double any quote inside one"

# The limit is global to the process. By default a cell of over 131,072 characters is an error.
csv.field_size_limit(sys.maxsize)


class CsvLayout(NamedTuple):
    """A CSV file's separator and header, and the number of lines up to the end of the header."""

    separator: str
    header: TableHeader
    header_line_count: int


def detect_csv_layout(lines: Iterable[str], person_column: str | None) -> CsvLayout:
    """Choose the separator whose header has `person_column`, or else that gives most rows the header's width."""
    first_lines, ranked = list(islice(lines, 4 * MAX_HEADER_ROW)), []
    for separator in _SEPARATORS:
        reader = _create_reader(first_lines, separator, strict=False)
        rows, line_counts = [], [0]
        for cells in islice(reader, MAX_HEADER_ROW):
            rows.append(cells)
            line_counts.append(reader.line_num)
        header = find_header(rows, person_column)
        width, layout = len(header.names), CsvLayout(separator, header, line_counts[header.row_number])
        has_ids = width > 1 and person_column and not header.find_missing_columns([person_column])
        rank = sys.maxsize if has_ids else sum(len(cells) == width > 1 for cells in rows)
        ranked.append(((rank, -header.row_number, width), layout))
    return max(ranked, key=lambda pair: pair[0])[1]


def split_rows(lines: Iterable[str], layout: CsvLayout, has_value: _CellsPredicate) -> Iterator[TableRow]:
    """Yield the rows below the header. `has_value` tests whether cells hold a readable value in a described column."""
    remaining_lines = islice(lines, layout.header_line_count, None)
    parser, first_line_number = _RowParser(layout, has_value), layout.header_line_count + 1
    while chunk := list(islice(remaining_lines, _CHUNK_LINES)):
        try:
            rows = list(_create_reader(chunk, layout.separator))
        except csv.Error:
            rows = []
        if len(rows) == len(chunk):
            yield from rows
        else:
            index = 0
            while index < len(chunk):
                cells, line_count = parser.parse_row(chunk, index, remaining_lines)
                error = f"line {first_line_number + index} has an unmatched quote; {_QUOTE_HINT}"
                yield error if cells is None else cells
                index += line_count
        first_line_number += len(chunk)


class _RowParser:
    """Parses rows that may span lines. A quoted cell may not absorb a line that is a complete row by itself."""

    def __init__(self, layout: CsvLayout, has_value: _CellsPredicate) -> None:
        self._separator, self._column_count, self._has_value = layout.separator, len(layout.header.names), has_value

    def parse_row(self, chunk: list[str], start: int, remaining_lines: Iterator[str]) -> tuple[list[str] | None, int]:
        """Return the cells of the row at `chunk[start]`, or None, and its line count. Lookahead extends `chunk`."""
        reader = _create_reader(self._iterate_lines(chunk, start, remaining_lines), self._separator)
        try:
            cells = next(reader)
        except csv.Error:
            return None, 1
        first_line, *other_lines = chunk[start : start + reader.line_num]
        if other_lines and (
            len(cells) != self._column_count
            or sum(map(self._is_row, other_lines)) + self._is_row(first_line, allow_extra_cells=True) > 1
        ):
            return None, 1
        return cells, reader.line_num

    def _iterate_lines(self, chunk: list[str], start: int, remaining_lines: Iterator[str]) -> Iterator[str]:
        yield chunk[start]
        closed_cell_count = 0
        for index in count(start + 1):
            if index == len(chunk):
                chunk.extend(islice(remaining_lines, 1))
            if index == len(chunk) or closed_cell_count > self._column_count:
                return
            if '"' in chunk[index].replace('""', ""):
                closed_cell_count += 1
            elif self._is_row(chunk[index]):
                return
            yield chunk[index]

    def _is_row(self, line: str, *, allow_extra_cells: bool = False) -> bool:
        """Test `line` alone, both with its quotes and without them."""
        unquoted = line.replace('"', "").rstrip("\r\n").split(self._separator)
        if len(unquoted) < self._column_count:
            return False
        return any(
            self._has_value(cells[: self._column_count]) or self._has_value(cells[-self._column_count :])
            for cells in (unquoted, next(_create_reader([line], self._separator, strict=False)))
            if len(cells) == self._column_count or (allow_extra_cells and len(cells) > self._column_count)
        )


def _create_reader(lines: Iterable[str], separator: str, *, strict: bool = True) -> Reader:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
