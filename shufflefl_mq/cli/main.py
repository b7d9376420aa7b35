"""The `shufflefl` command."""

import logging
import os
import signal
import sqlite3
import sys
from collections.abc import Sequence

import typer

from shufflefl_mq.cli.commands import experiments, federation, models, operations, parties, setup
from shufflefl_mq.errors import UserError
from shufflefl_mq.memory import tune_memory
from shufflefl_mq.protocol.roles import Role
from shufflefl_mq.storage.disk import is_corruption
lazy from shufflefl_mq.logs import log_to_stderr

app = typer.Typer(
    help="Personalised federated learning with shuffle-model differential privacy, over RabbitMQ.",
    epilog="Example: shufflefl simulate",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command_group in experiments, federation, setup, parties, operations, models:
    app.add_typer(command_group.app)


@app.callback()
def _start_logging(context: typer.Context) -> None:
    is_service = context.invoked_subcommand in (*Role, "registrar")
    log_to_stderr(logging.INFO if is_service else logging.WARNING)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command. Exit 2 on an error that the user can fix, and 1 on one that may be transient."""
    # Unwind as for Ctrl-C, so that child processes are stopped and temporary directories removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # torch's idle threads would spin, which slows training when another process is busy.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    try:
        with tune_memory():
            app(arguments, prog_name="shufflefl")
    except UserError as error:
        _exit_with_error(error, 2)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in ("torch", "sklearn", "cloudpickle", "joblib"):
            raise
        _exit_with_error(
            "this command builds the model, and this is an install without torch. "
            "Have a party that trains or scores run it, or install the rest with `pip install .`",
            2,
        )
    except (PermissionError, FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError) as error:
        _exit_with_error(f"{error.filename}: {error.strerror}", 2)
    except (OSError, MemoryError, sqlite3.OperationalError) as error:
        # For example a full disk at start-up. supervisord restarts a worker that exits 1.
        _exit_with_error(error, 1)
    except sqlite3.DatabaseError as error:
        if not is_corruption(error):
            raise
        _exit_with_error(f"a state.db is damaged: {error}. `shufflefl status` names the file", 2)


def _exit_with_error(message: object, exit_code: int) -> None:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(exit_code)
