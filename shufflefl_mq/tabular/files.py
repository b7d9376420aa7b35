"""Reading selected columns of a CSV, Parquet or Excel file in blocks of rows."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

lazy import pyarrow.parquet
lazy import python_calamine as calamine

from shufflefl_mq.logs import get_logger
from shufflefl_mq.protocol.table_schema import cell_to_text, normalise_column_name
from shufflefl_mq.tabular.cells import CORRUPT_CELL
from shufflefl_mq.tabular.csv_rows import MAX_HEADER_ROW, TableRow, detect_csv_layout, split_rows
from shufflefl_mq.tabular.header import TableHeader, UnusableTableError, find_column_indices, find_header

log = get_logger(__name__)

_BLOCK_ROWS = 512
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
# Beyond this a 32-bit float cannot hold every integer.
_FLOAT32_EXACT_LIMIT = 2**24

type _CellPredicate = Callable[[str, str], bool]
type _MergedRanges = dict[int, list[tuple[int, int]]]
"""Maps a row index to the column index and last row index of each merged range that starts in that row."""


class RowBlock(NamedTuple):
    """Consecutive rows of the file `path`, numbered as in a spreadsheet."""

    path: Path
    row_numbers: Sequence[int]
    columns: Sequence[Sequence[Any]]
    """Text, or the values that a typed format holds."""
    malformed_rows: Sequence[tuple[int, str]] = ()
    """Rows that do not divide into the header's columns, and why."""
    last_label: str = ""
    """The first non-empty cell of the last row, in any column."""
    allow_decimal_comma: bool = True
    """Whether text may have the comma as its decimal mark. False only for a comma-separated file."""
    empty_rows: Sequence[int] = ()
    """Rows that have the header's width and only empty cells. They are not in `row_numbers`."""


def read_blocks(
    path: Path, columns: Sequence[str], person_column: str | None, is_value: _CellPredicate
) -> Iterator[RowBlock]:
    """Read `columns` in the format that the suffix of `path` names, or raise `UnusableTableError`.

    A directory is a Parquet dataset. `is_value(column, text)` tests for a valid, non-missing value.
    """
    try:
        if path.is_dir():
            yield from _read_parquet_dataset(path, columns)
        elif not path.is_file():
            raise UnusableTableError(f"there is no table at {path}")
        elif path.suffix.lower() in (".parquet", ".pq"):
            yield from _read_parquet(path, columns, {})
        elif path.suffix.lower() in _WORKBOOK_SUFFIXES:
            yield from _read_workbook(path, columns, person_column)
        else:
            yield from _read_csv(path, columns, person_column, is_value)
    except OSError as error:
        raise UnusableTableError(f"cannot read {path}: {error.strerror or error}") from None
    except ImportError:
        hint = 'pip install ".[tables]", or save it as CSV'
        raise UnusableTableError(f'reading {path} needs the "tables" extra: {hint}') from None


def _read_csv(
    path: Path, columns: Sequence[str], person_column: str | None, is_value: _CellPredicate
) -> Iterator[RowBlock]:
    # Bytes that are not UTF-8 matter only in the cells that are read, and are errors there.
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        if "\0" in file.readline(16):
            raise UnusableTableError(f"{path} is not UTF-8 text; save it again as CSV in UTF-8, .xlsx or .parquet")
        file.seek(0)
        layout = detect_csv_layout(file, person_column)
        indices = find_column_indices(layout.header, columns, path)
        file.seek(0)

        def has_value(cells: Sequence[str]) -> bool:
            return any(is_value(column, cells[index]) for column, index in zip(columns, indices, strict=True))

        for block in _group_rows(split_rows(file, layout, has_value), layout.header, indices, path):
            yield block._replace(allow_decimal_comma=layout.separator != ",")


def _read_workbook(path: Path, columns: Sequence[str], person_column: str | None) -> Iterator[RowBlock]:
    try:
        with calamine.CalamineWorkbook.from_path(path) as workbook:
            name, header = _select_sheet(workbook, path, columns, person_column)
            sheet, merged_ranges = _load_sheet(workbook, name, path)
    except calamine.CalamineError as error:
        raise UnusableTableError(f"cannot read {path} as a workbook: {error}; save it again") from None
    indices = find_column_indices(header, columns, f"{path}, sheet {name!r}")
    rows = islice(_fill_merged_cells(_iterate_sheet(sheet), merged_ranges), header.row_number, None)
    yield from _group_rows(rows, header, indices, path)


def _select_sheet(
    workbook: Any, path: Path, columns: Sequence[str], person_column: str | None
) -> tuple[str, TableHeader]:
    """Return the name and header of the only sheet that has most of `columns`, or else of the closest."""
    headers, oversized = {}, []
    for name in workbook.sheet_names:
        try:
            headers[name] = _find_sheet_header(*_load_sheet(workbook, name, path), person_column)
        except calamine.CalamineError as error:
            # The library allocates the whole rectangle around a sheet's cells.
            if "Cell limit" not in str(error):
                raise
            oversized.append(name)
    selected = min(headers, key=lambda name: len(headers[name].find_missing_columns(columns)), default="")
    header = headers.pop(selected, TableHeader())
    if header.find_missing_columns(columns):
        if oversized:
            hint = "delete those outside the table"
            raise UnusableTableError(f"{path}, sheet {oversized[0]!r}: its cells span too large a range; {hint}")
        return selected, header
    for name, other in headers.items():
        missing, keys = other.find_missing_columns(columns), list(map(normalise_column_name, other.names))
        # A name with an addition, such as a unit, still counts.
        absent_count = sum(not any(key.startswith(normalise_column_name(column)) for key in keys) for column in missing)
        if 2 * absent_count < len(columns):
            difference = f", though {name!r} has no column {missing[0]!r}" if missing else ""
            raise UnusableTableError(
                f"{path}: the sheets {selected!r} and {name!r} both seem to hold the table's rows{difference}; "
                "keep all the rows on one, and move the other to another file"
            )
    if oversized:
        log.warning("sheets whose cells span too large a range were not read", sheets=oversized)
    return selected, header


def _load_sheet(workbook: Any, name: str, path: Path) -> tuple[Any, _MergedRanges]:
    has_merges = path.suffix.lower() != ".ods"
    sheet, merged_ranges = workbook.get_sheet_by_name(name, load_merged_cells=has_merges), defaultdict(list)
    for (first_row, column), (last_row, _) in sheet.merged_cell_ranges if has_merges and sheet.height else ():
        if 0 <= (index := column - sheet.start[1]) < sheet.width:
            merged_ranges[first_row].append((index, last_row))
    return sheet, merged_ranges


def _find_sheet_header(sheet: Any, merged_ranges: _MergedRanges, person_column: str | None) -> TableHeader:
    """Find the header. If its cells are merged vertically, their last row names the columns."""
    all_rows = _fill_merged_cells(_iterate_sheet(sheet), merged_ranges)
    rows = [[] if isinstance(row, str) else row for row in islice(all_rows, MAX_HEADER_ROW)]
    header = find_header(rows, person_column)
    ranges = merged_ranges.get(header.row_number - 1, ())
    last_rows = [last for index, last in ranges if header.names[index] and last >= header.row_number]
    if not last_rows or (last_row := min(last_rows)) >= len(rows):
        return header
    return TableHeader(last_row + 1, list(map(cell_to_text, rows[last_row])))


def _iterate_sheet(sheet: Any) -> Iterator[TableRow]:
    rows = sheet.iter_rows(preserve_errors=True) if sheet.height else ()
    while True:
        try:
            for row in rows:
                if calamine.CellError in map(type, row):
                    row = [cell.value if isinstance(cell, calamine.CellError) else cell for cell in row]
                yield row
            return
        except OverflowError as error:
            yield f"{error}; a date or a duration is out of range; correct its cell"


def _fill_merged_cells(rows: Iterable[TableRow], merged_ranges: _MergedRanges) -> Iterator[TableRow]:
    """Copy the value of each merged range to all of its rows, in its first column."""
    active: dict[int, tuple[Any, int]] = {}
    for row_index, row in enumerate(rows):
        for column, last_row in merged_ranges.get(row_index, ()):
            active[column] = CORRUPT_CELL if isinstance(row, str) else row[column], last_row
        for column, (value, last_row) in list(active.items()):
            if last_row < row_index:
                del active[column]
            elif isinstance(row, list):
                row[column] = value
        yield row


def _read_parquet_dataset(directory: Path, columns: Sequence[str]) -> Iterator[RowBlock]:
    """Read every data file below `directory`. A subdirectory `name=value` gives its files a constant column."""
    if (directory / "_delta_log").exists():
        raise UnusableTableError(f"{directory} is a Delta table, whose files include old rows; export it as Parquet")
    parts_by_path = {path: path.relative_to(directory).parts for path in directory.rglob("*") if path.is_file()}
    paths = [path for path, parts in parts_by_path.items() if not any(part[0] in "._" for part in parts)]
    if not paths:
        raise UnusableTableError(f"there is no table at {directory}: the directory has no Parquet files")
    for path in sorted(paths):
        pairs = (part.split("=", 1) for part in parts_by_path[path][:-1] if "=" in part)
        constants = {unquote(name): unquote(value).replace("__HIVE_DEFAULT_PARTITION__", "") for name, value in pairs}
        yield from _read_parquet(path, columns, constants)


def _read_parquet(path: Path, columns: Sequence[str], constants: dict[str, str]) -> Iterator[RowBlock]:
    def read_values(column: Any) -> list[Any]:
        # Bisect, so that an unrepresentable cell, such as a date in the year 10,000, affects only its row.
        try:
            return list(column.to_pylist())
        except ValueError, OverflowError, pyarrow.ArrowException:
            half = len(column) // 2
            return read_values(column[:half]) + read_values(column[half:]) if half else [CORRUPT_CELL]

    def read_cells(column: Any) -> list[Any]:
        cells = read_values(column)
        if pyarrow.types.is_nested(column.type):
            return list(map(cell_to_text, cells))
        if column.type == pyarrow.float32():
            # An id that has lost digits must not be parsed as an integer.
            return [f"{cell:.8e}" if abs(cell or 0) >= _FLOAT32_EXACT_LIMIT else cell for cell in cells]
        return cells

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            stored_names = file.schema_arrow.names
            constants = {name: value for name, value in constants.items() if name not in stored_names}
            header = TableHeader(1, [*stored_names, *constants])
            names, row_number = [header.names[index] for index in find_column_indices(header, columns, path)], 1
            for batch in file.iter_batches(_BLOCK_ROWS, columns=list({*names} - {*constants}), use_threads=False):
                size = len(batch)
                cells = [[constants[name]] * size if name in constants else read_cells(batch[name]) for name in names]
                yield RowBlock(path, range(row_number, row_number + size), cells)
                row_number += size
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise UnusableTableError(f"cannot read {path} as Parquet: {error}; save it again") from None


def _group_rows(
    rows: Iterable[TableRow], header: TableHeader, indices: Sequence[int], path: Path
) -> Iterator[RowBlock]:
    """Group `rows`, which start below `header`, into blocks of the columns at `indices`. Skip empty rows."""
    width, numbered_rows = len(header.names), enumerate(rows, header.row_number + 1)
    while chunk := list(islice(numbered_rows, _BLOCK_ROWS)):
        row_numbers, complete_rows, malformed_rows, empty_rows = [], [], [], []
        for number, cells in chunk:
            if isinstance(cells, str):
                malformed_rows.append((number, cells))
            elif len(cells) == width and (str(cells[0]).strip() or _get_label(cells)):
                row_numbers.append(number)
                complete_rows.append(cells)
            elif len(cells) == width:
                empty_rows.append(number)
            elif _get_label(cells):
                hint = "give it one for each column, and quote any cell that holds the separator"
                malformed_rows.append((number, f"it has {len(cells)} of the header's {width} cells; {hint}"))
        all_cells = list(chain.from_iterable(complete_rows))
        columns = [all_cells[index::width] for index in indices]
        last_label = _get_label(complete_rows[-1]) if row_numbers else ""
        yield RowBlock(path, row_numbers, columns, malformed_rows, last_label, empty_rows=empty_rows)


def _get_label(cells: Sequence[Any]) -> str:
    return next(filter(None, map(str.strip, map(str, cells))), "")
