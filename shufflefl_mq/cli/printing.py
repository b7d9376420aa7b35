"""Results go to standard output, as tables or as one JSON object. Everything else goes to standard error."""

import dataclasses
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress import MofNCompleteColumn, Progress


def _create_console(**settings: Any) -> Console:
    # Paths and names are the user's text, never markup.
    return Console(markup=False, highlight=False, emoji=False, **settings)


def print_result(result: Any, render: Callable[[Mapping[str, Any]], RenderableType], as_json: bool) -> None:
    """Print a mapping or dataclass as JSON, or as the table that `render` builds."""
    values = result if isinstance(result, Mapping) else dataclasses.asdict(result)
    if as_json:
        print(json.dumps(values))
    else:
        _create_console().print(render(values))


def print_message(message: str, as_json: bool, **fields: object) -> None:
    """Print `message`, or `fields` as JSON."""
    print(json.dumps(fields, default=str) if as_json else message)


def print_warning(message: str) -> None:
    """Print `message` to standard error."""
    print(message, file=sys.stderr)


def warn_single_operator() -> None:
    """Warn that the threat model's separation of operators does not apply."""
    print_warning("One operator holds several workers' keys here, so only local_epsilon holds against that operator.")


@contextmanager
def show_progress(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a callback of (completed, total) that draws a progress bar on a terminal."""
    console = _create_console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(label, total=None)
        yield lambda completed, total: bar.update(task, completed=completed, total=total)


def create_live_view(*, enabled: bool) -> Live:
    """Create a transient view, which draws only on a terminal."""
    return Live(console=_create_console(force_terminal=None if enabled else False), transient=True, auto_refresh=False)
