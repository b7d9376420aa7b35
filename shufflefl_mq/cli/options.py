"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from shufflefl_mq.errors import UserError
from shufflefl_mq.protocol.roles import Role
lazy from shufflefl_mq.storage.store import STATE_FILE


def _create_option(name: str, metavar: str | None, description: str) -> Any:
    """Create an option that SHUFFLEFL_NAME also sets, which is how `up` passes it to a supervised program."""
    return Option(f"--{name}", metavar=metavar, envvar=f"SHUFFLEFL_{name.upper().replace('-', '_')}", help=description)


Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Config = Annotated[Path | None, Option(metavar="FILE", help="A run file. Flags override it.")]
Levels = Annotated[str | None, Option(metavar="E[,E,E]", help="One to three levels, each for the whole run.")]
TaskName = Annotated[
    str | None, _create_option("task", "NAME", "digits, fashion-mnist, fashion-mnist-pixels, or module:attribute.")
]
TaskData = Annotated[Path | None, Option(metavar="DIR", help="The directory of Fashion-MNIST's IDX files.")]
ClientCount = Annotated[int | None, Option(metavar="N", help="The number of clients.")]
Cohort = Annotated[int | None, Option(metavar="N", help="Reports in a round. Default: all clients.")]
Rounds = Annotated[int | None, Option(metavar="N", help="The number of rounds.")]
Device = Annotated[str, _create_option("device", "NAME", "The torch device, such as cuda.")]
StateDirectory = Annotated[Path, Option("--state", metavar="DIR", help="The party's state directory.")]
OutputDirectory = Annotated[Path | None, Option("--dir", metavar="DIR", help="Keep the run in this new directory.")]
RunDirectory = Annotated[
    Path | None,
    Option("--dir", metavar="DIR", help="The run's directory. Default: this one, or else ./shufflefl-demo."),
]
Holdout = Annotated[Path | None, _create_option("holdout", "PATH", "Public samples to score each model on.")]
ClientData = Annotated[
    Path | None,
    _create_option("data", "PATH", "The client's samples, a site's table, or a directory with one entry for each key."),
]
TargetEpsilon = Annotated[
    str | None, _create_option("epsilon", "E", "The largest whole-run epsilon that the data's owner accepts.")
]
TrustShuffler = Annotated[
    bool,
    _create_option(
        "trust-shuffler", None, "Take part in a run with one shuffler, against which only local_epsilon holds."
    ),
]
TrustClients = Annotated[
    bool,
    _create_option(
        "trust-clients",
        None,
        'Join a run whose colluding is weaker than "all", so that the budget relies on other clients.',
    ),
]
ClientDelta = Annotated[
    float | None,
    _create_option(
        "delta", "D", "The largest delta that the data's owner accepts. Default: the last one given, or 1e-5."
    ),
]
Person = Annotated[str | None, _create_option("person", "COLUMN", "The column of people's ids in a site's table.")]
SkipBadData = Annotated[bool, Option("--skip-bad-data", hidden=True, help="Has no effect.")]
TotalEpsilon = Annotated[
    str | None,
    _create_option(
        "total-epsilon",
        "E",
        "The largest epsilon that a person may spend over all runs. Default: the first run's --epsilon.",
    ),
]

DEMO_DIRECTORY = Path("shufflefl-demo")


def parse_epsilons(text: str | None) -> list[float] | None:
    """Parse a comma-separated list of epsilons."""
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise UserError(f"epsilon: must be numbers with commas between them, such as 2,4,8, not {text!r}") from None


def drop_unset_options(values: dict[str, Any]) -> dict[str, Any]:
    """Return `values` without None and False. A zero is kept, so that it is validated."""
    return {name: value for name, value in values.items() if value is not None and value is not False}


def resolve_run_directory(directory: Path | None) -> Path:
    """Return `directory`, or else the current one, or the demo's if only that holds a run."""
    if directory is not None:
        return directory
    has_run = any(Path(name, STATE_FILE).exists() for name in (".", *Role))
    return DEMO_DIRECTORY if DEMO_DIRECTORY.is_dir() and not has_run and not Path("broker").is_dir() else Path()
