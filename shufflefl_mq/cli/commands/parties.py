"""Commands that run one party in the foreground."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from shufflefl_mq.cli import options
from shufflefl_mq.errors import UserError
from shufflefl_mq.protocol.roles import Role
lazy from shufflefl_mq.cli import printing
lazy from shufflefl_mq.cli.rendering.status import render_data_summary
lazy from shufflefl_mq.deployment import workers
lazy from shufflefl_mq.monitoring.prometheus import serve_metrics
lazy from shufflefl_mq.sites.client import Client

app = typer.Typer()


def _create_metrics_option(role: Role) -> Any:
    description = "Serve Prometheus metrics, on loopback unless a host is given."
    return Option(metavar="[HOST:]PORT", envvar=f"SHUFFLEFL_{role.upper()}_METRICS", help=description)


def _add_shuffler_command(role: Role, title: str, example_port: int) -> None:
    epilog = f"Example: shufflefl {role} --state {role} --metrics {example_port}"

    @app.command(role.value, help=f"Run the {title} until the run ends.", epilog=epilog)
    def run_shuffler(
        state: options.StateDirectory = Path(role), metrics: Annotated[str | None, _create_metrics_option(role)] = None
    ) -> None:
        if metrics is not None:
            serve_metrics(state, metrics)
        workers.run_shuffler(state, role)


_add_shuffler_command(Role.SHUFFLER, "shuffler", 9101)
_add_shuffler_command(Role.COSHUFFLER, "co-shuffler", 9103)


@app.command("analyzer", epilog="Example: shufflefl analyzer --task digits --holdout public.npz")
def run_analyzer(
    state: options.StateDirectory = Path("analyzer"),
    task: options.TaskName = None,
    holdout: options.Holdout = None,
    metrics: Annotated[str | None, _create_metrics_option(Role.ANALYZER)] = None,
) -> None:
    """Run the analyzer until the run ends."""
    if metrics is not None:
        serve_metrics(state, metrics)
    workers.run_analyzer(state, task, holdout)


@app.command("client", epilog="Example: shufflefl client --data site.csv --person patient_id --epsilon 4")
def run_client(
    data: options.ClientData = None,
    epsilon: options.TargetEpsilon = None,
    task: options.TaskName = None,
    state: options.StateDirectory = Path("client"),
    device: options.Device = "cpu",
    trust_shuffler: options.TrustShuffler = False,
    trust_clients: options.TrustClients = False,
    person: options.Person = None,
    total_epsilon: options.TotalEpsilon = None,
    delta: options.ClientDelta = None,
    skip_bad_data: options.SkipBadData = False,
    check: Annotated[bool, Option("--check", help="Only check the data. Spends nothing.")] = False,
    once: Annotated[bool, Option("--once", help="Send a due or missed report, and exit.")] = False,
    as_json: options.Json = False,
) -> None:
    """Take part in a run with your own data."""
    target_epsilons, total = options.parse_epsilons(epsilon), options.parse_epsilons(total_epsilon)
    if data is None or (target_epsilons is None and not check):
        raise UserError(
            "a client needs --data, and --epsilon: the largest epsilon that its owner accepts for the whole run"
        )

    client = Client(
        task,
        data,
        epsilon=target_epsilons,
        state=state,
        device=device,
        trust_shuffler=trust_shuffler,
        trust_clients=trust_clients,
        person=person,
        total_epsilon=total,
        delta=delta,
    )
    if check:
        printing.print_result(client.check(), render_data_summary, as_json)
    else:
        client.run(once=once)
