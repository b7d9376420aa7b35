"""`report`. A run's page comes from the analyzer's state alone, so it can identify no client."""

from importlib.util import find_spec
from itertools import pairwise, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
lazy import jinja2

from shufflefl_mq import figures
from shufflefl_mq.errors import UserError
from shufflefl_mq.monitoring.html_report.site_page import describe_site
from shufflefl_mq.parties.analyzer.adaptive.round_statistics import RoundStatistics
from shufflefl_mq.parties.analyzer.store import AnalyzerStore, RoundRecord
from shufflefl_mq.parties.runtime.party_files import find_state_directories
from shufflefl_mq.privacy.mechanisms.registry import get_accountant
from shufflefl_mq.protocol.layout import Weights
from shufflefl_mq.protocol.roles import Role
from shufflefl_mq.protocol.run import Run
from shufflefl_mq.protocol.table_metadata import apply_metadata
from shufflefl_mq.protocol.table_schema import Table
from shufflefl_mq.storage.store import read_role
lazy from shufflefl_mq.inference.effects import ColumnEffect, compute_column_effects
lazy from shufflefl_mq.inference.export import load_global_weights
lazy from shufflefl_mq.monitoring.html_report.charts import render_calibration_chart, render_chart, render_effect_chart
lazy from shufflefl_mq.monitoring.status import get_status
lazy from shufflefl_mq.privacy.plan import create_plan

if not (find_spec("jinja2") and find_spec("matplotlib")):
    raise UserError("a report needs the `report` extra: pip install jinja2 matplotlib")

_EPSILON_POINTS = 100
_MAX_EFFECT_CHARTS = 18
_MAX_CLASS_LINES = 10


def write_report(directory: Path, output_path: Path) -> None:
    """Write the page of the one analyzer under `directory` or, if there is none, of the one site."""
    roles = {path: read_role(path) for path in find_state_directories(directory)}
    analyzers, sites = ([path for path in roles if roles[path] is role] for role in (Role.ANALYZER, Role.CLIENT))
    if len(analyzers) > 1:
        raise UserError(f"a report reads one analyzer's directory, but {directory} has {len(analyzers)}")
    if not analyzers and len(sites) != 1:
        raise UserError(f"{directory} has no analyzer and {len(sites)} client directories; name one with --dir")
    name, values = ("page", _describe_run(analyzers[0])) if analyzers else ("site_page", describe_site(sites[0]))
    loader = jinja2.PackageLoader(__package__, ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"epsilon": figures.format_epsilon, "score": figures.format_score, "commas": "{:,}".format}
    output_path.write_text(environment.get_template(f"{name}.html").render(values), encoding="utf-8")


def _describe_run(directory: Path) -> dict[str, Any]:
    with AnalyzerStore(directory, lock=False) as store:
        run, snapshot = store.get_run(), store.get_snapshot()
        if len(history := snapshot.history) < 2:
            raise UserError(f"run {run.name} has not finished a round yet")
        table = apply_metadata(run.table, store.metadata)
        effects = _render_effects(run, table, load_global_weights(store)) if table and find_spec("torch") else []
    status = get_status(directory, query_broker=False)
    scores = [(entry.number, entry.score) for entry in history if entry.score is not None]
    metric = snapshot.simulation["metric"] if snapshot.simulation else next(iter(snapshot.holdout), "score")
    statistics = {entry.number: entry.statistics for entry in history if entry.statistics}
    charts = _render_statistic_charts(statistics) if statistics else {}
    return {
        "run": run,
        "plan": create_plan(run.policy),
        "status": status,
        "simulation": snapshot.simulation,
        "metric": metric,
        "score_chart": render_chart({"global": scores}, label=metric, bottom=None) if scores else None,
        "calibration_chart": render_calibration_chart(status.calibration) if status.calibration else None,
        "table": table,
        "effects": effects,
        "percent": "{:.0%}".format,
        "number": _format_number,
        "charts": charts | _render_round_charts(run, history, len(snapshot.extra_rounds)),
    }


def _format_number(value: float, mean: float = 0) -> str:
    value *= abs(value) >= 1e-3 * min(abs(mean), 1)  # A histogram places a column's zeros slightly off zero.
    return f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value:z.3g}"


def _render_effects(run: Run, table: Table, weights: Weights) -> list[tuple[ColumnEffect, str | None]]:
    """Return each column's effect, with a chart for the largest ones."""
    if not (effects := compute_column_effects(table, run.layout, weights)):
        return []
    predictions, names = np.concatenate([effect.predictions for effect in effects]), table.classes or [table.target]
    indices = [1] if len(names) == 2 else sorted(np.argsort(-predictions.mean(0))[:_MAX_CLASS_LINES])
    limits = float(predictions[:, indices].min()), float(predictions[:, indices].max())
    label = f"P({table.target} = {names[1]})" if len(names) == 2 else "probability" if table.classes else table.target
    charts = [
        render_effect_chart(effect.values, {names[i]: effect.predictions[:, i] for i in indices}, limits, label)
        for effect in effects[:_MAX_EFFECT_CHARTS]
    ]
    return list(zip_longest(effects, charts))


def _render_statistic_charts(statistics: dict[int, RoundStatistics]) -> dict[str, str]:
    def get_points(name: str) -> list[tuple[int, float]]:
        return [(number, getattr(entry, name)) for number, entry in statistics.items()]

    def render_with_noise(name: str) -> str:
        noise = [value for _, value in get_points(f"{name}_noise")]
        return render_chart({name: get_points(name)}, label="share, ± one deviation", bottom=None, noise=noise)

    settings = {"clip": get_points("clip"), "learning rate": get_points("learning_rate")}
    return {
        "First model's loss removed, on the clients' data": render_with_noise("loss_removed"),
        "Updates clipped": render_with_noise("clipped_share"),
        "Clip and learning rate": render_chart(settings, label="size", bottom=None, is_log=True),
    }


def _render_round_charts(run: Run, history: list[RoundRecord], extra_count: int) -> dict[str, str]:
    policy, accountant, last_round = run.policy, get_accountant(run.policy), history[-1].number
    numbers = sorted({*range(0, last_round, max(1, last_round // _EPSILON_POINTS)), last_round})
    # The analyzer cannot know who reported, so this assumes a client that participated in every round.
    counts = {number: number + run.statistics_rounds for number in numbers} | {last_round: last_round + extra_count}
    spent = {
        f"level {name}": [(n, accountant.get_epsilon_spent(budget, min(counts[n], policy.reports))) for n in numbers]
        for name, budget in zip(policy.level_names, accountant.get_level_budgets(), strict=True)
    }
    report_counts = [(entry.number, sum(entry.level_counts)) for entry in history[1:]]
    seconds = [(entry.number, entry.ended_at - previous.ended_at) for previous, entry in pairwise(history)]
    return {
        "Epsilon spent by level, at most": render_chart(spent, label="epsilon"),
        "Turnout": render_chart({"turnout": report_counts}, label="real reports", top=1.05 * policy.cohort),
        "Round time": render_chart({"time": seconds}, label="seconds"),
    }
