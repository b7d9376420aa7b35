"""Markdown tables."""

from collections.abc import Sequence


def print_heading(titles: Sequence[str]) -> None:
    print_row(titles)
    print("|---" * len(titles) + "|")


def print_row(cells: Sequence[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
