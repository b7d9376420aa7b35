"""Detecting mixed decimal marks in a column. This compares rows, so it never changes how a cell is parsed."""

import re
from collections.abc import Sequence
from typing import Any

from shufflefl_mq.tabular.cells import quote_cell


def _compile_patterns(mark: str, other_mark: str) -> dict[str, re.Pattern[str]]:
    """Each pattern matches one cell, with the line break before it."""
    mark, other_mark = re.escape(mark), re.escape(other_mark)
    patterns = {
        "decimal": rf"[^\n{mark}]*+{mark}(?:\d\d?|\d{{4,}})|(?:0|\d{{4,}}|[\d ']+{other_mark}\d{{3}}){mark}\d{{3}}",
        "ambiguous": rf"[1-9]\d{{0,2}}+{mark}\d{{3}}",
        "trailing zero": rf"[1-9]\d{{0,2}}+{mark}\d\d0",
        "integer": rf"\d++|\d{{1,3}}(?:{mark}\d{{3}}){{2,}}",
    }
    return {kind: re.compile(rf"\n *+[+-]?+({pattern}) *+(?=\n)") for kind, pattern in patterns.items()}


_PATTERNS = {".": _compile_patterns(".", ","), ",": _compile_patterns(",", ".")}


class DecimalMarkValidator:
    """Keeps the first example of each kind of number in one column, for each decimal mark."""

    def __init__(self) -> None:
        self._examples: dict[str, dict[str, tuple[str, int]]] = {".": {}, ",": {}}

    def add_cells(self, cells: Sequence[Any], row_numbers: Sequence[int]) -> None:
        """Search for examples among `cells`. A typed number has no mark, so it counts as an integer."""
        try:
            text = "\n".join(cells)
        except TypeError:
            if "integer" in self._examples["."] and str not in set(map(type, cells)):
                return
            cells = [cell if isinstance(cell, str) else "" if cell is None else "0" for cell in cells]
            text = "\n".join(cells)
        if text.count("\n") >= len(cells):
            text = "\n".join(cell.replace("\n", " ") for cell in cells)
        text = f"\n{text}\n"
        has_decimal = any("decimal" in examples for examples in self._examples.values())
        for mark, examples in self._examples.items():
            for kind, pattern in _PATTERNS[mark].items():
                is_settled = kind in examples or (has_decimal and kind in ("trailing zero", "integer"))
                if not is_settled and (kind == "integer" or mark in text) and (match := pattern.search(text)):
                    examples[kind] = match[1], row_numbers[text.count("\n", 0, match.start())]

    def find_conflict(self) -> tuple[int, str] | None:
        """Return the row number of a cell whose mark may separate thousands, and the error message."""
        for examples, other_examples in (self._examples.values(), reversed(self._examples.values())):
            cell, evidence = examples.get("ambiguous"), other_examples.get("decimal")
            if not evidence and "decimal" not in examples:
                # A program that writes 950 without decimals would not write 15 as 15.000.
                cell, evidence = examples.get("trailing zero"), examples.get("integer")
            if cell and evidence:
                return cell[1], (
                    f"{quote_cell(cell[0])} may have a thousands separator, since row {evidence[1]} writes numbers in "
                    "another way; use one decimal mark in the column, and no thousands separators"
                )
        return None
