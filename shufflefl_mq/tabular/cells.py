"""Parsing a cell as a number or a category.

Each cell is parsed independently. Inferring a column's format would let one person's row affect another's reports.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shufflefl_mq.protocol.table_schema import cell_to_text, fold_text

CORRUPT_CELL = "\N{REPLACEMENT CHARACTER}"
"""Replaces an unreadable cell. Every parser rejects it."""
MISSING_VALUE_TOKENS = {"", "na", "n/a", "#n/a", "nan", "-nan", "+nan", "<na>", "null", "\\n", "none", ".", "-"}
_NAN_ALIASES = {form: "nan" for text in MISSING_VALUE_TOKENS for form in (text, text.upper(), text.title())}
_TEXT_MARKER_PATTERN = re.compile(r"\s*(?:=\"([^\"]*)\"\s*|'([^']+))")
_BOOLEAN_ALIASES = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_CELL_CACHE_SIZE = 1 << 16

INTEGER_PATTERN = re.compile(r"\+?(\d+)(?:[.,](?:0{1,2}|0{4,}))?|(\d{1,3}(?:,\d{3}){2,}|\d{1,3}(?:\.\d{3}){2,})", re.A)
_AMBIGUOUS_NUMBER_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_UNGROUPED_NUMBER_PATTERN = re.compile(r"[+-]?\d*+[.,]?\d*+(e[+-]?\d+)?")
_DECIMAL_POINT_PATTERN = re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(,\d{2,3})*,\d{3}|\d{1,3}([ ']\d{3})+)(\.\d*)?(e[+-]?\d+)?")
_DECIMAL_COMMA_PATTERN = re.compile(r"[+-]?(\d*|[1-9]\d{0,2}([. ']\d{3})+)(,\d*)?(e[+-]?\d+)?")


class InvalidCellError(ValueError):
    """A cell cannot be parsed. The message gives the cause and a hint."""


def cells_to_text(cells: Sequence[Any]) -> Sequence[str]:
    """Apply `cell_to_text` to each cell, with a fast path for all-text or all-integer columns."""
    types = set(map(type, cells))
    return cells if types <= {str} else list(map(str if types <= {int, bool} else cell_to_text, cells))


def strip_text_marker(cell: str) -> str:
    """Remove the `="..."` or leading apostrophe with which an export stops a spreadsheet from converting text."""
    match = _TEXT_MARKER_PATTERN.fullmatch(cell)
    return (match[1] or match[2] or "") if match else cell


class NumberParser:
    """Parses a column whose public range is `bounds`. A missing value is NaN."""

    def __init__(self, bounds: tuple[float, float]) -> None:
        self._max_magnitude = max(map(abs, bounds))

    def parse_cell(self, cell: object, allow_decimal_comma: bool) -> float:
        """Parse one cell. With `allow_decimal_comma`, 1.234 is ambiguous, since it may mean 1234."""
        if isinstance(cell, float | Decimal) and math.isfinite(cell):
            return float(cell)
        return _parse_number(cell_to_text(cell), self._max_magnitude, allow_decimal_comma)

    def parse_cells(self, cells: Sequence[Any], allow_decimal_comma: bool) -> NDArray[np.float64]:
        """Parse `cells` in bulk. Infinity marks a cell that needs `parse_cell`."""
        try:
            text = "".join(cells)
        except TypeError:
            is_numeric = set(map(type, cells)) <= {float, int, type(None)}
            return np.array(cells, np.float64) if is_numeric else np.full(len(cells), np.inf)
        has_comma = "," in text
        plain_cells = [cell.replace(",", ".") for cell in cells] if has_comma else cells
        values = np.full(len(cells), np.inf)
        if "_" in text:
            return values
        for attempt in plain_cells, (_NAN_ALIASES.get(cell, cell) for cell in plain_cells):
            with suppress(ValueError):
                values = np.fromiter(map(float, attempt), np.float64, len(cells))
                break
        # A cell such as 1,250 is ambiguous.
        if has_comma or (allow_decimal_comma and "." in text):
            (indices,) = np.nonzero((abs(values) >= 1) & (abs(values) < 1000))
            values[indices[values[indices].round(3) == values[indices]]] = np.inf
        return values


@lru_cache(_CELL_CACHE_SIZE)
def _parse_number(cell: str, max_magnitude: float, allow_decimal_comma: bool) -> float:
    text = fold_text(strip_text_marker(cell))
    text = text.replace("\N{MINUS SIGN}", "-").replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    if text in MISSING_VALUE_TOKENS:
        return math.nan
    if _AMBIGUOUS_NUMBER_PATTERN.fullmatch(text) and ("," in text or allow_decimal_comma):
        as_decimal, as_integer = float(text.replace(",", ".")), float(re.sub("[.,]", "", text))
        # In a comma-separated file the comma is an unlikely decimal mark, whatever the range.
        if abs(as_integer) <= 10 * max_magnitude or not allow_decimal_comma:
            raise InvalidCellError(
                f"{quote_cell(cell)} could be {as_decimal:g} or {as_integer:g}; store it as a number in Excel or "
                "Parquet, or use CSV with commas between cells, decimal points and no thousands separators"
            )
        return as_decimal
    value = math.nan
    with suppress(ValueError):
        if _UNGROUPED_NUMBER_PATTERN.fullmatch(text):
            value = float(text.replace(",", "."))
        elif _DECIMAL_POINT_PATTERN.fullmatch(text):
            value = float(re.sub("[, ']", "", text))
        elif _DECIMAL_COMMA_PATTERN.fullmatch(text):
            value = float(re.sub("[. ']", "", text).replace(",", "."))
    if not math.isfinite(value):
        raise InvalidCellError(f"{quote_cell(cell)} is not a number; write a plain one, or leave the cell empty")
    return value


def is_number(cell: str) -> bool:
    """Test whether `cell` is a number with either decimal mark."""
    patterns = _DECIMAL_POINT_PATTERN, _DECIMAL_COMMA_PATTERN
    return any(map(str.isdigit, cell)) and any(pattern.fullmatch(cell.strip()) for pattern in patterns)


class CategoryParser:
    """Parses a cell as its index in `values`, or as NaN if it is missing."""

    def __init__(self, values: Sequence[str]) -> None:
        self._values = values
        self._index_by_value = {value: index for index, value in enumerate(values)}
        keys = [_normalise_category(value) for value in values]
        counts = Counter(keys)
        self._index_by_normalised_value = {key: index if counts[key] == 1 else None for index, key in enumerate(keys)}
        self._cell_cache: dict[str, float] = {}

    def parse_cells(self, cells: Sequence[object], allow_decimal_comma: bool) -> NDArray[np.float64]:
        """Look up `cells` in the cache. Infinity marks a cell that needs `parse_cell`."""
        return np.fromiter(map(self._cell_cache.get, cells_to_text(cells), repeat(math.inf)), np.float64, len(cells))

    def parse_cell(self, value: object, allow_decimal_comma: bool) -> float:
        """Parse and cache one cell."""
        cell = cell_to_text(value)
        if cell not in self._cell_cache:
            self._cell_cache[cell] = self._find_index(cell)
        return self._cell_cache[cell]

    def _find_index(self, cell: str) -> float:
        validate_encoding(cell)
        index = self._index_by_value.get(cell.strip(), self._index_by_normalised_value.get(_normalise_category(cell)))
        if index is not None:
            return index
        if fold_text(strip_text_marker(cell)) in MISSING_VALUE_TOKENS:
            return math.nan
        examples = ", ".join(map(quote_cell, self._values[:8])) + (", ..." if len(self._values) > 8 else "")
        raise InvalidCellError(f"{quote_cell(cell)} is not one of {examples}; use one of them, or leave the cell empty")


def quote_cell(cell: str) -> str:
    """Truncate and escape `cell` for an error message."""
    return repr(cell if len(cell) <= 40 else f"{cell[:40]}...")


def _normalise_category(cell: str) -> str:
    text = fold_text(strip_text_marker(cell)).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    integer = INTEGER_PATTERN.fullmatch(text.removeprefix("-"))
    if integer and integer[1]:
        return "-" * text.startswith("-") + (integer[1].lstrip("0") or "0")
    return _BOOLEAN_ALIASES.get(text, text)


def is_corrupt(cell: str) -> bool:
    """Test whether `cell` holds bytes that were not UTF-8, or the replacement character."""
    return not cell.isascii() and bool(re.search("[\ud800-\udfff\ufffd]", cell))


def validate_encoding(cell: str) -> None:
    """Raise `InvalidCellError` if `cell` is corrupt."""
    if is_corrupt(cell):
        raise InvalidCellError(f"{quote_cell(cell)} is damaged, or not UTF-8 text; fix it, or save the table as UTF-8")
