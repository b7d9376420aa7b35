"""Commands that need no deployment: `simulate`, `compare`, `plan`, `audit` and `loadtest`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from shufflefl_mq.cli import options
from shufflefl_mq.errors import UserError
lazy from shufflefl_mq.cli import printing
lazy from shufflefl_mq.cli.rendering.experiments import render_audit, render_load_test, render_simulation
lazy from shufflefl_mq.cli.rendering.terms import render_plan
lazy from shufflefl_mq.config.run_file import UserSettings
lazy from shufflefl_mq.deployment import planning
lazy from shufflefl_mq.simulation.comparison.compare import compare
lazy from shufflefl_mq.simulation.comparison.plot import check_plot_format
lazy from shufflefl_mq.simulation.simulate import simulate
lazy from shufflefl_mq.verification.audit import attacks
lazy from shufflefl_mq.verification.loadtest import driver
lazy from shufflefl_mq.verification.loadtest.scenario import Scenario

app = typer.Typer()


@app.command("simulate", epilog="Example: shufflefl simulate --clients 300 --rounds 40 --epsilon 2,4,8")
def run_simulation(
    task: options.TaskName = None,
    clients: options.ClientCount = None,
    cohort: options.Cohort = None,
    rounds: options.Rounds = None,
    epsilon: options.Levels = None,
    config: options.Config = None,
    broker: Annotated[
        str | None, Option(metavar="URL|private", help="Use RabbitMQ, not the in-process transport.")
    ] = None,
    data: options.TaskData = None,
    device: options.Device = "cpu",
    seed: Annotated[int | None, Option(metavar="N", help="Fixes how the data is partitioned, never the noise.")] = None,
    directory: options.OutputDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Run the whole pipeline in one process."""
    flags = {"clients": clients, "cohort": cohort, "rounds": rounds, "data": data and str(data)}
    user_settings = UserSettings(config, flags | {"privacy": {"epsilon": options.parse_epsilons(epsilon)}})
    user_settings.resolve_settings()  # Validate before the slow import of torch.

    printing.warn_single_operator()
    with printing.show_progress("rounds") as progress:
        result = simulate(
            task, config=user_settings, broker=broker, device=device, seed=seed, folder=directory, progress=progress
        )
    printing.print_result(result.as_dict(), render_simulation, as_json)


@app.command("compare", epilog="Example: shufflefl compare --epsilon 1,4,8 --seeds 3 --plot cost.png")
def run_comparison(
    task: options.TaskName = None,
    epsilon: Annotated[
        str | None, Option(metavar="E[,E...]", help="Whole-run budgets. Each gets runs of its own.")
    ] = None,
    seeds: Annotated[int, Option(metavar="N", help="The number of seeds for each method.")] = 3,
    methods: Annotated[
        str, Option(metavar="M[,M...]", help="The methods to run.")
    ] = "shuffle,trusted,local,none,alone",
    clients: options.ClientCount = None,
    cohort: options.Cohort = None,
    rounds: options.Rounds = None,
    config: options.Config = None,
    data: options.TaskData = None,
    device: options.Device = "cpu",
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw the scores against epsilon.")] = None,
    csv: Annotated[Path | None, Option(metavar="FILE", help="Write a row for each run.")] = None,
    as_json: options.Json = False,
) -> None:
    """Measure what privacy costs on a task, beside the usual baselines."""
    flags = {"clients": clients, "cohort": cohort, "rounds": rounds, "data": data and str(data)}
    user_settings, budgets = UserSettings(config, flags), options.parse_epsilons(epsilon)
    # Validate before the slow import of torch, and before any run.
    user_settings.resolve_settings()
    for path in filter(None, (plot, csv)):
        if path.is_dir() or not path.parent.is_dir():
            raise UserError(f"cannot write {path}: name a file in a directory that exists")
    if plot:
        check_plot_format(plot)

    method_names = [name.strip() for name in methods.split(",")]
    with printing.show_progress("runs") as progress:
        result = compare(
            task,
            epsilon=budgets,
            seeds=seeds,
            methods=method_names,
            config=user_settings,
            device=device,
            progress=progress,
        )
    printing.print_message(str(result), as_json, **result.as_dict())
    if csv:
        result.write_csv(csv)
    if plot:
        result.write_plot(plot)


@app.command("plan", epilog="Example: shufflefl plan --cohort 1000 --reports 40 --epsilon 2,4,8 --dimensions 7850")
def show_plan(
    cohort: options.Cohort = None,
    reports: Annotated[
        int | None, Option(metavar="N", help="The maximum number of reports that one client sends.")
    ] = None,
    epsilon: options.Levels = None,
    delta: Annotated[float | None, Option(metavar="D", help="Default: 1e-5.")] = None,
    dimensions: Annotated[int | None, Option(metavar="N", help="The model's size. Default: the task's.")] = None,
    colluding: Annotated[
        str | None,
        Option(metavar="N|all", help="The maximum number of clients that one adversary controls. Default: all."),
    ] = None,
    task: options.TaskName = None,
    config: options.Config = None,
    invitation: Annotated[Path | None, Option(metavar="FILE", help="Show the run that this invites to.")] = None,
    state: Annotated[
        Path | None,
        Option(metavar="DIR", help="The invited directory, for its total. Default: the invitation's, or ./client."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show what a policy guarantees and costs."""
    privacy = {
        "reports": reports,
        "epsilon": options.parse_epsilons(epsilon),
        "delta": delta,
        "colluding": int(colluding) if colluding and colluding.isdecimal() else colluding,
    }
    if invitation is None:
        user_settings = UserSettings(config, {"task": task, "cohort": cohort, "privacy": privacy})
        description = planning.describe_plan(user_settings, dimensions)
    elif any(value is not None for value in (*privacy.values(), cohort, dimensions, config)):
        raise UserError("an invitation fixes its policy, so --invitation takes no option but --state and --json")
    else:
        description = planning.describe_invitation(invitation, state)
    printing.print_result(description, render_plan, as_json)


@app.command("audit", epilog="Example: shufflefl audit --cohort 200 --epsilon 4")
def run_audit(
    epsilon: Annotated[float, Option(metavar="E", help="The whole-run epsilon to check.")] = 4.0,
    cohort: Annotated[int, Option(metavar="N", help="Reports in each round.")] = 200,
    trials: Annotated[
        int | None, Option(metavar="N", help="Rounds of each game. Default: enough for a tight estimate.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Estimate epsilon by attacking the real code.

    Exits 1 if the estimate exceeds the claim, or if one person at a site changes the report of another.
    """
    result = attacks.run_privacy_audit(epsilon=epsilon, cohort=cohort, trials=trials)
    printing.print_result(result, render_audit, as_json)
    raise typer.Exit(0 if result.passed else 1)


@app.command("loadtest", epilog="Example: shufflefl loadtest --clients 100 --dimensions 7850 --rounds 20 --kills 5")
def run_load_test(
    context: typer.Context,
    clients: Annotated[int, Option(metavar="N", help="Synthetic clients.")] = 100,
    connections: Annotated[int | None, Option(metavar="N", help="Default: one for each client, up to 100.")] = None,
    processes: Annotated[
        int | None, Option(metavar="N", help="Client processes. Default: one a core, up to 4.")
    ] = None,
    dimensions: Annotated[int, Option(metavar="N", help="The model's size.")] = 7850,
    rounds: Annotated[int, Option(metavar="N", help="With --kills, the run goes on until they are done.")] = 20,
    cohort: options.Cohort = None,
    mechanism: Annotated[str, Option(metavar="bits|laplace")] = "bits",
    no_sketch: Annotated[bool, Option("--no-sketch", help="Report whole updates.")] = False,
    round_seconds: Annotated[
        float, Option(metavar="S", help="Pace by the clock. At 0, clients report on every model.")
    ] = 0,
    training_seconds: Annotated[float, Option(metavar="S", help="The median of the clients' lognormal times.")] = 0,
    dropouts: Annotated[float, Option(metavar="FRACTION", help="The fraction of clients that leave.")] = 0,
    kills: Annotated[int, Option(metavar="N", help="kill -9 this many random processes, the broker too.")] = 0,
    faults: Annotated[
        int,
        Option(metavar="N", help="Mix kills, freezes, broken and slow links, broker wipes and a full disk."),
    ] = 0,
    broker: Annotated[str, Option(metavar="URL|private", help="Several URLs take commas between them.")] = "private",
    allow_plaintext: Annotated[bool, Option("--allow-plaintext", help="Allow amqp:// beyond loopback.")] = False,
    directory: options.OutputDirectory = None,
    as_json: options.Json = False,
) -> None:
    """Send synthetic clients through a real broker.

    Exits 1 if a report was lost, counted twice or overspent.
    """
    scenario = Scenario.parse({key: context.params[key] for key in Scenario.model_fields}, "loadtest")
    with printing.show_progress("load") as progress:
        result = driver.run_load_test(scenario, broker, directory, progress)
    printing.print_result(result, render_load_test, as_json)
    raise typer.Exit(0 if result.is_consistent else 1)
