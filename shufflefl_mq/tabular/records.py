"""Parsing a table's rows into input values, targets and owners."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shufflefl_mq.errors import UserError
from shufflefl_mq.logs import get_logger
from shufflefl_mq.protocol.table_schema import MAX_BOUND, Table
from shufflefl_mq.tabular.cells import CategoryParser, InvalidCellError, NumberParser, cells_to_text, quote_cell
from shufflefl_mq.tabular.files import RowBlock, read_blocks
from shufflefl_mq.tabular.ids import describe_id_conflict, get_legacy_id, is_summary_label, normalise_id, parse_raw_id
from shufflefl_mq.tabular.notation import DecimalMarkValidator

log = get_logger(__name__)

MISSING_VALUE = -2.0
"""Represents a missing cell in `TableRecords.values`, unless the table has an `encoding`."""
_MAX_ERRORS_SHOWN = 10
_NO_OWNER = -1
_MAX_SUMMARY_ROWS = 5


@dataclass
class ValidationReport:
    """The errors and warnings from reading data. They are private, and never leave the site."""

    errors: list[str] = field(default_factory=list)
    """The first errors, each with its row, its column and a hint."""
    error_count: int = 0
    clamped_counts: Counter[str] = field(default_factory=Counter)
    missing_counts: Counter[str] = field(default_factory=Counter)
    invalid_counts: Counter[str] = field(default_factory=Counter)
    rows_without_target: int = 0

    def add_error(self, message: str) -> None:
        """Count an error, and keep `message` if it is among the first."""
        self.error_count += 1
        if len(self.errors) < _MAX_ERRORS_SHOWN:
            self.errors.append(message)

    def raise_if_invalid(self) -> None:
        """Raise `UserError` with the kept messages, if there are any."""
        if self.errors:
            more = self.error_count - len(self.errors)
            raise UserError("\n".join(self.errors + [f"and {more:,} more"] * (more > 0)))

    def log_warnings(self) -> None:
        """Log the counts of clamped cells, empty cells and rows without a target."""
        if self.clamped_counts:
            log.warning("numbers outside their range were clamped", cells=dict(self.clamped_counts))
        if self.missing_counts:
            log.info("some cells are empty, which the model is told", cells=dict(self.missing_counts))
        if self.rows_without_target:
            log.warning("rows with no target were left out", rows=self.rows_without_target)


@dataclass(frozen=True)
class TableRecords:
    """The rows that have a readable id and target."""

    table: Table
    values: NDArray[np.float32]
    """For each row and input column, a number, a category's index or NaN.

    Without `table.encoding`, numbers are scaled to [-1, 1], and `MISSING_VALUE` replaces NaN.
    """
    targets: NDArray[Any]
    owner_indices: NDArray[np.int64]
    """For each row, its index in `people`."""
    people: list[tuple[str, str]]
    """Each person's site and id. Without a site column the site is "", and without a person column so is the id."""
    validation_report: ValidationReport
    legacy_ids: dict[str, str] = field(default_factory=dict)
    """Maps an id to the form under which release 0.2.0 stored it in a ledger, where the two differ."""

    def group_rows_by_person(self) -> list[NDArray[np.int64]]:
        """Return the row indices of each of `people`."""
        ends = np.cumsum(np.bincount(self.owner_indices))
        return np.split(np.argsort(self.owner_indices, kind="stable"), ends[:-1]) if self.people else []


def read_records(
    table: Table,
    path: Path,
    *,
    person_column: str | None = None,
    site_column: str | None = None,
    has_target: bool = True,
    report: ValidationReport | None = None,
) -> TableRecords:
    """Read the table at `path`. Invalid cells count as missing and go to `report`; only `UnusableTableError` is fatal.

    The target is clamped to its range only in a table without an `encoding`.
    """
    table.validate_person_column(person_column)
    parser = RecordParser(table, path, person_column, site_column, has_target=has_target, report=report)
    report, initial_error_count = parser.report, parser.report.error_count
    blocks = chain(
        [RowBlock(path, [], [[]] * len(parser.columns))],  # An empty table has no block of its own.
        read_blocks(path, parser.columns, person_column, parser.is_value),
    )
    parsed = (parser.parse_block(block, clamps_target=not table.encoding) for block in blocks)
    values, targets, owners = map(np.concatenate, zip(*parsed, strict=True))
    for message in parser.find_inconsistencies():
        report.add_error(message)
    row_mask = ~np.isin(owners, list(parser.invalid_owner_indices))
    if not row_mask.any() and report.error_count == initial_error_count:
        report.add_error(f"{path} has no rows" + f" with a value for {table.target!r}" * has_target)
    owner_indices, owners = np.unique(owners[row_mask], return_inverse=True)
    all_people, targets = list(parser.index_by_person), targets[row_mask]
    people = [all_people[owner] for owner in owner_indices.tolist()]
    targets = targets.astype(np.int64 if table.classes else np.float32)
    return TableRecords(table, values[row_mask], targets, owners, people, report, parser.legacy_ids)


class RecordParser:
    """Parses one block of rows at a time, and keeps none."""

    def __init__(
        self,
        table: Table,
        path: Path,
        person_column: str | None = None,
        site_column: str | None = None,
        *,
        has_target: bool,
        report: ValidationReport | None = None,
    ) -> None:
        self._table, self._path, self._person_column, self._site_column = table, path, person_column, site_column
        self._target_column, self._input_columns = table.target if has_target else None, table.input_columns
        columns = [*self._input_columns, self._target_column, person_column, site_column]
        self.columns = list(dict.fromkeys(column for column in columns if column))
        self.report = report or ValidationReport()
        category_parsers = {column: CategoryParser(values) for column, values in table.categories.items()}
        self._parsers = category_parsers | {column: NumberParser(table.get_bounds(column)) for column in table.numbers}
        self._decimal_validators = {column: DecimalMarkValidator() for column in table.numbers}
        self.index_by_person: dict[tuple[str, str], int] = {}
        self.legacy_ids: dict[str, str] = {}
        self.invalid_owner_indices = {_NO_OWNER}
        self._first_raw_ids: list[tuple[str, int]] = []
        self._owner_cache: dict[str | tuple[str, str], int] = {}
        self._last_row = "", 0

    def is_value(self, column: str, cell: str) -> bool:
        """Test whether `cell` is a valid, non-missing value of `column`."""
        try:
            return column in self._parsers and not math.isnan(self._parsers[column].parse_cell(cell, True))
        except InvalidCellError:
            return False

    def parse_block(
        self, block: RowBlock, *, clamps_target: bool = False
    ) -> tuple[NDArray[np.float32], NDArray[np.float64], NDArray[np.int64]]:
        """Return the values, targets and owners of the rows that have a target. Ignore any column after `columns`."""
        for row, reason in block.malformed_rows:
            self.report.add_error(f"{block.path}, row {row}: {reason}")
        cells, targets = dict(zip(self.columns, block.columns, strict=False)), np.zeros(len(block.row_numbers))
        if self._target_column:
            targets, error_count = self._parse_column(block, self._target_column, cells[self._target_column])
            self.report.rows_without_target += int(np.isnan(targets).sum()) - error_count
        row_mask = ~np.isnan(targets)
        owners = self._find_owners(block, cells, row_mask)
        if self._target_column:
            targets = self._clamp_column(self._target_column, targets[row_mask], to_range=clamps_target)
        values = np.empty((len(self._input_columns), len(owners)), np.float32)
        for index, column in enumerate(self._input_columns):
            column_values = self._clamp_column(column, self._parse_column(block, column, cells[column])[0][row_mask])
            if column in self._table.numbers and not self._table.encoding:
                low, high = self._table.get_bounds(column)
                column_values = (column_values - low) * (2 / (high - low)) - 1
            values[index] = column_values
        values[np.isnan(values)] = np.nan if self._table.encoding else MISSING_VALUE
        if block.row_numbers:
            self._last_row = block.last_label if row_mask[-1] else "", block.row_numbers[-1]
        return np.ascontiguousarray(values.T), targets, owners

    def find_inconsistencies(self) -> Iterator[str]:
        """After the last block, yield the errors that show only across rows. They change no value and drop no row."""
        for column, validator in self._decimal_validators.items():
            if conflict := validator.find_conflict():
                yield f"{self._path}, row {conflict[0]}, column {column!r}: {conflict[1]}"
        if summary := self._find_summary_row():
            reason = "seems to label a summary of other rows; remove the row, or move it up if it is data"
            yield f"{self._path}, row {summary[1]}: {quote_cell(summary[0])} {reason}"

    def _find_summary_row(self) -> tuple[str, int] | None:
        """Return the label and number of a final row that is probably not data, though its id is valid."""
        if not self._person_column:
            return self._last_row if self._target_column and is_summary_label(self._last_row[0]) else None
        # All ids have a digit, except those of the last few people.
        has_digit = [raw_id.isdigit() or any(map(str.isdigit, raw_id)) for raw_id, _ in self._first_raw_ids]
        count = has_digit.count(False)
        if 0 < count <= _MAX_SUMMARY_ROWS and len(has_digit) > 2 * count and not any(has_digit[-count:]):
            return self._first_raw_ids[-count]
        return None

    def _parse_column(self, block: RowBlock, column: str, cells: Sequence[Any]) -> tuple[NDArray[np.float64], int]:
        """Return numbers or category indices, with NaN where a cell is missing or bad; and the count of bad cells."""
        if column in self._decimal_validators:
            self._decimal_validators[column].add_cells(cells, block.row_numbers)
        parser, error_count = self._parsers[column], 0
        values = parser.parse_cells(cells, block.allow_decimal_comma)
        for index in np.flatnonzero(np.isinf(values)).tolist():
            try:
                values[index] = parser.parse_cell(cells[index], block.allow_decimal_comma)
            except InvalidCellError as error:
                self._add_cell_error(block.path, block.row_numbers[index], column, error)
                values[index] = np.nan
                error_count += 1
                self.report.invalid_counts[column] += 1
        return values, error_count

    def _clamp_column(self, column: str, values: NDArray[np.float64], *, to_range: bool = True) -> NDArray[np.float64]:
        if missing_count := np.count_nonzero(np.isnan(values)):
            self.report.missing_counts[column] += int(missing_count)
        if column not in self._table.numbers:
            return values
        clamped = values.clip(*self._table.get_bounds(column) if to_range else (-MAX_BOUND, MAX_BOUND))
        if clamped_count := np.count_nonzero(clamped != values) - missing_count:
            self.report.clamped_counts[column] += int(clamped_count)
        return clamped

    def _find_owners(
        self, block: RowBlock, cells: dict[str, Sequence[Any]], row_mask: NDArray[np.bool_]
    ) -> NDArray[np.int64]:
        """Return the index of the person of each row in `row_mask`."""
        ids = cells_to_text(cells[self._person_column]) if self._person_column else [""] * len(row_mask)
        keys = list(zip(cells_to_text(cells[self._site_column]), ids, strict=True)) if self._site_column else ids
        owners = np.fromiter(map(self._owner_cache.get, keys, repeat(_NO_OWNER)), np.int64, len(keys))
        for index in np.flatnonzero((owners == _NO_OWNER) & row_mask).tolist():
            owners[index] = self._resolve_owner(keys[index], block.path, block.row_numbers[index])
        return owners[row_mask]

    def _resolve_owner(self, key: str | tuple[str, str], path: Path, row_number: int) -> int:
        if (owner := self._owner_cache.get(key)) is not None:
            return owner
        site, cell = ("", key) if isinstance(key, str) else key
        if self._site_column and not site.strip():
            self._add_cell_error(path, row_number, self._site_column, "there is no site; add it, or remove the row")
            return _NO_OWNER
        try:
            raw_id = parse_raw_id(cell) if self._person_column else ""
        except InvalidCellError as error:
            self._add_cell_error(path, row_number, self._person_column, error)
            return _NO_OWNER
        person = normalise_id(raw_id)
        if raw_id != cell and (legacy_id := get_legacy_id(cell)):
            self.legacy_ids.setdefault(person, legacy_id)
        owner = self.index_by_person.setdefault((site.strip(), person), len(self.index_by_person))
        if owner == len(self._first_raw_ids):
            self._first_raw_ids.append((raw_id, row_number))
        first_raw_id, first_row = self._first_raw_ids[owner]
        # If the ids are two people's, one client would carry both and weaken each one's guarantee.
        if raw_id != first_raw_id:
            conflict = describe_id_conflict(raw_id, first_raw_id)
            self._add_cell_error(path, row_number, self._person_column, f"{conflict} (row {first_row})")
            self.invalid_owner_indices.add(owner)
        self._owner_cache[key] = owner
        return owner

    def _add_cell_error(self, path: Path, row_number: int, column: str | None, reason: object) -> None:
        self.report.add_error(f"{path}, row {row_number}, column {column!r}: {reason}")
