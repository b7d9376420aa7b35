"""Tables for the results of `simulate`, `evaluate`, `audit` and `loadtest`."""

from collections import defaultdict
from collections.abc import Mapping

from rich.console import Group
from rich.filesize import decimal as file_size

from shufflefl_mq.cli.rendering.common import (
    JsonObject,
    create_view,
    format_counts,
    format_guarantee,
    format_privacy_cells,
)
from shufflefl_mq.figures import format_epsilon, format_score

_LEVEL_MODELS = {"global": "global", "personal": "personal", "alone": "local_only"}
_SITE_MODELS = {"global": "global", "site": "site", "site alone": "local_only"}
_CRAFTED_MODEL_TEMPLATE = "at a site of {person_count:,}, one person changed {changed_report_count:,} other reports"


def render_simulation(result: JsonObject) -> Group:
    """Render the result of `simulate`."""
    metric, levels = result["metric"], result["levels"]
    global_score = format_score(result["global_accuracy"], metric)
    if (paired_score := format_score(result["paired_global_metrics"][metric], metric)) not in (global_score, "-"):
        global_score += f" on the test set, {paired_score} on the same rows as the next two"
    level_scores = [_format_group_scores("level", level, _LEVEL_MODELS, metric) for level in levels if len(levels) > 1]
    site_scores = [_format_group_scores("site", site, _SITE_MODELS, metric) for site in result["sites"]]
    fields = {
        f"global {metric}": global_score,
        f"personal {metric}": format_score(result["personal_accuracy"], metric),
        "each client alone": format_score(result["local_only_accuracy"], metric),
        **{name: _format_model_scores(result, name) for name in result["metrics"] if name != metric},
        "scored on": result["scored_on"],
        "±": "a 95% confidence interval: each row has other clients" if level_scores or site_scores else None,
        "guarantee": format_guarantee("reports", result),
        "holds against": result["holds_against"],
        "updates clipped": f"{result['clipped_share']:.0%}",
        "signal to noise": f"{result['signal_to_noise']:.2g} in a round",
        "reports": f"{result['reports']:,} in {result['seconds']:.1f} s",
        "failed turns": format_counts(result["failed_turns"]),
        "advice": result["advice"],
    }
    budgets = [format_privacy_cells(level) | {"clients": level["clients"]} for level in levels]
    return create_view(budgets, level_scores, site_scores, fields)


def _format_model_scores(result: JsonObject, metric: str) -> str:
    global_key = "metrics" if result["paired_global_metrics"][metric] is None else "paired_global_metrics"
    models = {"global": global_key, "personal": "personal_metrics", "alone": "local_only_metrics"}
    return ", ".join(f"{label} {format_score(result[key][metric], metric)}" for label, key in models.items())


def _format_group_scores(heading: str, group: JsonObject, models: Mapping[str, str], metric: str) -> JsonObject:
    cells = {heading: group["name"], "clients": group["clients"]}
    for label, key in models.items():
        score, margin = group[f"{key}_accuracy"], group[f"{key}_margin"]
        interval = "" if score is None else f" ± {'?' if margin is None else format_score(margin, metric)}"
        cells[f"{label}\n{metric}"] = format_score(score, metric) + interval
    return cells


def render_scores(result: JsonObject) -> Group:
    """Render the result of `evaluate`: each metric beside the best constant predictor's."""
    columns = {"model": "value", "constant predictor": "constant"}
    scores = [
        {"metric": name} | {header: format_score(score[key], name) for header, key in columns.items()}
        for name, score in result["evaluation"].items()
    ]
    return Group(f"Scored {result['rows']:,} rows.", create_view(scores))


def render_audit(result: JsonObject) -> Group:
    """Render the result of `audit`."""
    columns = {
        "seat": "{seat}",
        "game": "{name}",
        "guesses": "{guesses:,}",
        "true\npositives": "{true_positive_rate:.3f}",
        "false\npositives": "{false_positive_rate:.3f}",
        "epsilon": "{epsilon:.2f}",
    }
    games = [{header: cell.format(**game) for header, cell in columns.items()} for game in result["games"]]
    fields = {
        "claimed epsilon": format_epsilon(result["claimed_epsilon"]),
        "measured epsilon": f"{result['measured_epsilon']:.2f} (an estimate, not a bound)",
        "crafted model": _CRAFTED_MODEL_TEMPLATE.format(**result["crafted_model"]),
        "verdict": "within the claim" if result["passed"] else "ABOVE THE CLAIM",
    }
    return create_view(games, fields)


def render_load_test(result: JsonObject) -> Group:
    """Render the result of `loadtest`."""
    cpu_seconds, kills = defaultdict(float, result["cpu_seconds"]), defaultdict(int, result["kills"])
    roles = [
        {"role": role, "peak MiB": f"{peak:,.0f}", "CPU seconds": f"{cpu_seconds[role]:.1f}", "kills": kills[role]}
        for role, peak in result["peak_rss_mib"].items()
    ]
    fields = {
        "throughput": "{reports_per_second:,.0f} reports/s; {rounds:,} rounds in {seconds:.1f} s".format(**result),
        "round seconds": ", ".join(f"{name} {value:.3f}" for name, value in result["round_seconds"].items()),
        "bytes": f"{file_size(result['bytes_up'])} up, {file_size(result['bytes_down'])} down",
        "reports": "{sent:,} sent, {applied:,} applied, {dropped:,} dropped".format(**result),
        "dropped": format_counts(result["dropped_by_reason"]),
        "faults": format_counts(result["faults"]),
        "wiped": f"{result['wiped']:,} reports were lost with the broker's data" if result["faults"] else None,
        "reconciliation": "{lost} lost, {double_counted} counted twice, {overspent} overspent".format(**result),
        "conflicting reports": result["conflicts"],
    }
    return create_view(roles, fields)
