"""Reading a pandas, polars or Arrow data frame in blocks of rows, and building one."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import narwhals

from shufflefl_mq.errors import UserError
from shufflefl_mq.tabular.files import RowBlock
from shufflefl_mq.tabular.header import TableHeader, find_column_indices

FRAME_PATH = Path("the data frame")
"""Stands for the file's path in error messages."""
_BLOCK_ROWS = 4096


def read_frame_blocks(data: Any, columns: Sequence[str]) -> Iterator[RowBlock]:
    """Read `columns` of the data frame `data`. Rows are numbered from 1."""
    try:
        frame = narwhals.from_native(data, eager_only=True)
    except (TypeError, ValueError) as error:
        raise UserError(f"data must be a path, or a pandas, polars or Arrow data frame in memory: {error}") from None
    indices = find_column_indices(TableHeader(1, list(map(str, frame.columns))), columns, FRAME_PATH)
    series = [frame.get_column(frame.columns[index]) for index in indices]
    for start in range(0, len(frame), _BLOCK_ROWS):
        cells = [column[start : start + _BLOCK_ROWS].to_list() for column in series]
        yield RowBlock(FRAME_PATH, range(start + 1, start + 1 + len(cells[0])), cells)


def build_frame(columns: Mapping[str, Any], source: Any) -> Any:
    """Return `columns` as a data frame of the library of `source`, with its index if it has one."""
    source_frame = narwhals.from_native(source, eager_only=True)
    frame = narwhals.from_dict(columns, backend=source_frame.implementation).to_native()
    index = narwhals.maybe_get_index(source_frame)
    return frame if index is None else frame.set_axis(index)
