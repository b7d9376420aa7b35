"""Commands that operate a run: `up`, `down`, `status`, `finish` and `report`."""

import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from shufflefl_mq.cli import options
from shufflefl_mq.cli.commands import federation
from shufflefl_mq.errors import UserError
from shufflefl_mq.protocol.roles import WORKERS, Role
lazy from shufflefl_mq.cli import printing
lazy from shufflefl_mq.cli.rendering.status import render_status
lazy from shufflefl_mq.deployment import workers
lazy from shufflefl_mq.deployment.broker import installation
lazy from shufflefl_mq.deployment.demo import prepare_demo
lazy from shufflefl_mq.deployment.supervisor import lifecycle, rpc
lazy from shufflefl_mq.monitoring import status
lazy from shufflefl_mq.monitoring.html_report import page
lazy from shufflefl_mq.storage.store import STATE_FILE

app = typer.Typer()

_POLL_SECONDS = 1.0
_METRICS_ORDER = (Role.SHUFFLER, Role.ANALYZER, Role.COSHUFFLER)


@app.command("up", epilog="Example: shufflefl up --only broker --only shuffler")
def start_programs(
    context: typer.Context,
    directory: Annotated[
        Path | None, Option("--dir", metavar="DIR", help="The run's directory. Default: this one.")
    ] = None,
    only: Annotated[
        list[str] | None,
        Option(metavar="ROLE", help="broker, shuffler, coshuffler, analyzer, client or registrar. Repeat for more."),
    ] = None,
    next_run: Annotated[
        bool, Option("--next-run", help="First move to the federation's next run: make it from run.toml, or accept it.")
    ] = False,
    demo: Annotated[bool, Option("--demo", help="Set up and start the digits run in ./shufflefl-demo.")] = False,
    task: options.TaskName = None,
    holdout: options.Holdout = None,
    data: options.ClientData = None,
    epsilon: options.TargetEpsilon = None,
    person: options.Person = None,
    total_epsilon: options.TotalEpsilon = None,
    delta: options.ClientDelta = None,
    skip_bad_data: options.SkipBadData = False,
    trust_shuffler: options.TrustShuffler = False,
    trust_clients: options.TrustClients = False,
    metrics: Annotated[
        int | None,
        Option(metavar="PORT", help="Metrics on loopback: the shuffler's; +1 analyzer; +2 coshuffler."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Start a run's workers under supervisord."""
    if unknown := set(only or ()) - set(lifecycle.PROGRAMS):
        raise UserError(f"--only takes {', '.join(lifecycle.PROGRAMS)}, not {', '.join(sorted(unknown))}")
    directory = directory or (options.DEMO_DIRECTORY if demo else Path())
    # Each option that has an environment variable is one of a supervised program's.
    flags = {option.name: context.params[option.name] for option in context.command.params if option.envvar}
    flags |= {name: path.resolve() for name, path in flags.items() if isinstance(path, Path)}
    if task and ".py:" in task:
        flags["task"] = Path(task).absolute()
    if metrics is not None:
        flags |= {f"{role}_metrics": metrics and metrics + offset for offset, role in enumerate(_METRICS_ORDER)}
    settings = {name: str(value) for name, value in options.drop_unset_options(flags).items()}
    if demo:
        settings = prepare_demo(directory) | settings
    if next_run:
        federation.enter_next_run(directory, has_terms="data" in settings and "epsilon" in settings, as_json=as_json)
    programs = only or lifecycle.find_programs(directory, has_data="data" in settings)
    if sum((directory / role / STATE_FILE).exists() for role in WORKERS) > 1:
        printing.warn_single_operator()
    if "broker" in programs and (warning := installation.get_open_files_warning()):
        printing.print_warning(warning)
    lifecycle.start_programs(directory, programs, settings)
    message = f"Started {', '.join(programs)}. Logs are in {directory / rpc.LOG_DIRECTORY}. Next: status, then down."
    printing.print_message(message, as_json, started=programs, dir=directory)


@app.command("down", epilog="Example: shufflefl down")
def stop_programs(directory: options.RunDirectory = None, as_json: options.Json = False) -> None:
    """Stop what `up` started. The run can resume later."""
    directory = options.resolve_run_directory(directory)
    was_running = lifecycle.stop_programs(directory)
    printing.print_message(
        "Stopped." if was_running else f"Nothing is running in {directory.resolve()}.", as_json, stopped=was_running
    )


@app.command("status", epilog="Example: shufflefl status --watch")
def show_status(
    directory: options.RunDirectory = None,
    watch: Annotated[
        bool, Option("--watch", help="Follow the run until it ends; with --json, print only then.")
    ] = False,
    check: Annotated[bool, Option("--check", help="Exit 1 if the run needs an operator's attention.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show a run's progress, health and budgets."""
    directory = options.resolve_run_directory(directory)
    run_status = status.get_status(directory, check_integrity=True)
    with printing.create_live_view(enabled=watch and not as_json) as view:
        while watch and not (run_status.is_idle and (run_status.finished or not rpc.find_processes(directory))):
            view.update(render_status(asdict(run_status)), refresh=True)
            time.sleep(_POLL_SECONDS)
            run_status = status.get_status(directory)
    printing.print_result(run_status, render_status, as_json)
    if check and run_status.attention:
        raise typer.Exit(1)


@app.command("finish", epilog="Example: shufflefl finish --state analyzer")
def finish_run(state: options.StateDirectory = Path("analyzer"), as_json: options.Json = False) -> None:
    """End a run early, after evaluating the model as it is. Run it twice to skip the evaluation."""
    workers.request_finish(state)
    printing.print_message(
        "The analyzer will end the training and publish its model as final, now or when it next runs.",
        as_json,
        finish_asked=True,
    )


@app.command("report", epilog="Example: shufflefl simulate --dir trial && shufflefl report --dir trial")
def write_report(
    directory: options.RunDirectory = None,
    out: Annotated[Path, Option(metavar="FILE", help="The page to write.")] = Path("report.html"),
    as_json: options.Json = False,
) -> None:
    """Write one HTML page: an analyzer's about its run, or a site's about its privacy."""
    page.write_report(options.resolve_run_directory(directory), out)
    printing.print_message(f"Wrote {out}.", as_json, out=out)
