"""Locating a table's header row, and the described columns in it.

The header is located without the table's description, which the operator writes. Otherwise a data row could pass as
the header, and whether a client joins would reveal whether that row exists.
"""

from collections import defaultdict
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from statistics import median_low
from typing import Any, NamedTuple

from shufflefl_mq.errors import UserError
from shufflefl_mq.protocol.table_schema import cell_to_text, normalise_column_name
from shufflefl_mq.tabular.cells import is_corrupt, is_number, quote_cell

_MAX_COLUMNS_SHOWN = 10


class UnusableTableError(UserError):
    """An error that no single row can cause, such as a missing column or an unreadable file."""


class TableHeader(NamedTuple):
    """A header's row number, from 1, and its cells. An empty table has neither."""

    row_number: int = 0
    names: Sequence[str] = ()

    def find_missing_columns(self, columns: Sequence[str]) -> list[str]:
        """Return the `columns` that are not in the header, ignoring case and spacing."""
        keys = set(map(normalise_column_name, self.names))
        return [column for column in columns if normalise_column_name(column) not in keys]


def find_header(rows: Sequence[Sequence[Any]], person_column: str | None) -> TableHeader:
    """Return the first of `rows` that contains `person_column`, or else the first that is too wide for a title."""
    headers = [TableHeader(number, list(map(cell_to_text, cells))) for number, cells in enumerate(rows, 1)]
    nonempty = {row.row_number: [index for index, name in enumerate(row.names) if name.strip()] for row in headers}
    headers = [row for row in headers if nonempty[row.row_number]]
    if not (multi_column := [row for row in headers if len(nonempty[row.row_number]) > 1]):
        return headers[0] if headers else TableHeader()
    for header in multi_column:
        if person_column and not header.find_missing_columns([person_column]):
            return header
    width = median_low(nonempty[row.row_number][-1] + 1 for row in multi_column[(len(multi_column) - 1) // 2 :])
    candidates = [row for row in multi_column if 2 * len(nonempty[row.row_number]) > width] or multi_column
    spanning = next((row for row in candidates if nonempty[row.row_number][-1] + 1 >= width), candidates[0])
    return candidates[0] if any(map(is_number, spanning.names)) else spanning


def find_column_indices(header: TableHeader, columns: Sequence[str], path: Path | str) -> list[int]:
    """Return the index of each of `columns` in `header`. Raise `UnusableTableError` for a missing or repeated one."""
    if not any(header.names):
        raise UnusableTableError(f"{path} is empty; its first row must name the columns")
    location = f"{path}, row {header.row_number}"
    if missing := header.find_missing_columns(columns):
        raise UnusableTableError(f"{location}: {_describe_missing_columns(header, missing, columns)}")
    indices_by_key, indices = defaultdict(list), []
    for index, name in enumerate(header.names):
        indices_by_key[normalise_column_name(name)].append(index)
    for column in columns:
        matches = indices_by_key[normalise_column_name(column)]
        exact = [index for index in matches if header.names[index] == column]
        if len(exact or matches) > 1:
            raise UnusableTableError(f"{location}: several columns are named {column!r}; keep one")
        indices += exact or matches
    return indices


def _describe_missing_columns(header: TableHeader, missing: Sequence[str], columns: Sequence[str]) -> str:
    if any(map(is_corrupt, header.names)) and not "".join(missing).isascii():
        column = next(column for column in missing if not column.isascii())
        return f"the header is not UTF-8 text, so it has no column {column!r}; save the table again as CSV in UTF-8"
    other_names, descriptions = list(set(header.names).difference(columns)), []
    for column in missing[:_MAX_COLUMNS_SHOWN]:
        matches = get_close_matches(column, other_names, 1)
        descriptions.append(f"{column!r}" + (f" (is it {quote_cell(matches[0])}?)" if matches else ""))
    if len(missing) > _MAX_COLUMNS_SHOWN:
        descriptions.append(f"and {len(missing) - _MAX_COLUMNS_SHOWN:,} more")
    return (
        f"there is no column {', '.join(descriptions)}. Add or rename it, or remove any rows above the header; "
        f"this row has {', '.join(map(quote_cell, header.names[:30]))}"
    )
