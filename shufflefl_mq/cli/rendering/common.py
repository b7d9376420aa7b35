"""Building blocks of the tables."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Group
from rich.table import Table

from shufflefl_mq.figures import format_epsilon

type JsonObject = Mapping[str, Any]

_PRIVACY_COLUMNS = {"epsilon": "epsilon", "epsilon\n(readers)": "reader_epsilon", "local_epsilon": "local_epsilon"}


def format_guarantee(reports: str, result: JsonObject) -> str:
    """State what each epsilon covers."""
    return (
        f"each epsilon covers all {reports} of a client, against a run in which they carry no signal, "
        f"at delta {result['delta']:g}"
    )


def format_privacy_cells(level: JsonObject) -> dict[str, str]:
    """Format a level's name and epsilons, by header."""
    return {"level": level["name"]} | {header: format_epsilon(level[key]) for header, key in _PRIVACY_COLUMNS.items()}


def format_counts(counters: Mapping[str, int]) -> str | None:
    """Format counters as one line, or None if there are none."""
    return ", ".join(f"{reason} {count:,}" for reason, count in counters.items()) or None


def create_view(*sections: JsonObject | Sequence[JsonObject]) -> Group:
    """Stack `sections`. A mapping lists its values that are not None, and a sequence is a table of cells by header."""
    sections = tuple(filter(None, sections))
    return Group(*(_list_fields(item) if isinstance(item, Mapping) else _create_table(item) for item in sections))


def _create_table(rows: Sequence[JsonObject]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, header in enumerate(rows[0]):
        table.add_column(header, justify="right" if index and len(rows[0]) > 2 else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(str, row.values()))
    return table


def _list_fields(fields: JsonObject) -> Table:
    table = Table(box=None, show_header=False)
    for name, value in fields.items():
        if value is not None:
            table.add_row(name, str(value))
    return table
