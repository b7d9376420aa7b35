"""Tables for the results of `status` and `client --check`."""

import time

from rich.console import Group

from shufflefl_mq.cli.rendering.common import JsonObject, create_view, format_counts
from shufflefl_mq.figures import format_epsilon, format_score

_EPSILON_COLUMNS = {"epsilon": "epsilon", "local_epsilon": "local_epsilon", "epsilon\nspent": "epsilon_spent"}
_STATISTIC_TEMPLATES = {
    "training progress": "{loss_removed:.0%} ± {loss_removed_noise:.0%} of the first loss removed (not a score)",
    "updates clipped": "{clipped_share:.0%} ± {clipped_share_noise:.0%}, at a clip of {clip:.3g}",
    "learning rate": "{learning_rate:.3g}",
}


def render_status(result: JsonObject) -> Group:
    """Render the result of `status`."""
    started, cohort = result["run"] is not None, result["cohort"]
    unknown = "unreachable" if result["broker_fault"] else "depth unknown"
    queues = (f"{name} {unknown if depth is None else depth}" for name, depth in result["queues"].items())
    # A party's own health state is more precise, unless supervisord reports a failure.
    health = result["processes"] | result["workers"]
    health |= {name: state for name, state in result["processes"].items() if state not in ("running", "finished")}
    holdout = result["holdout"] or {"score": result["global_accuracy"]}
    fields = {
        "run": result["run"] or "not started",
        "invited to": result["invited_to"],
        "round": f"{result['round']} of {result['rounds']}{', finished' * result['finished']}" if started else None,
        "policy": "delta {delta:g}, {colluding} colluding".format(**result) if started else None,
        "budgets hold against": result["holds_against"],
        "ended early": result["ended_early"],
        "attention": "\n".join(result["attention"]) or None,
        "next turn": result["next_turn"] and _format_due_time(result["next_turn"]),
        "turnout": None if result["turnout"] is None else f"{result['turnout']} of {cohort} in the last round",
        "waiting": None if result["waiting"] is None else f"{result['waiting']} of {cohort} for the next",
        "applied": f"{result['applied']:,} reports" if result["applied"] else None,
        **{f"evaluated {name}": _format_metric(name, metric) for name, metric in result["evaluation"].items()},
        "not evaluated": result["evaluation_skipped"],
        **{f"holdout {name}": format_score(value, name) for name, value in holdout.items() if value is not None},
        **{name: line.format(**result["gauges"]) for name, line in _STATISTIC_TEMPLATES.items() if result["gauges"]},
        "advice": result["advice"],
        "dropped": format_counts(result["dropped"]),
        "voided": format_counts(result["voided"]),
        "refused": format_counts(result["refused"]),
        "resent": format_counts(result["duplicates"]),
        "failed turns": format_counts(result["failed_turns"]),
        "queues": ", ".join(queues) or None,
    }
    parties = [{"party": name, "health": state.partition(":")[0]} for name, state in health.items()]
    budgets = [
        {"level": entry["level"] or "none", "clients": entry["clients"]}
        | {header: format_epsilon(entry[key]) for header, key in _EPSILON_COLUMNS.items()}
        | {"reports\nspent": entry["reports_spent"], "reports\nleft": entry["reports_left"]}
        for entry in result["budgets"]
    ]
    return create_view(fields, parties, budgets, *map(_format_total_budget, result["totals"]))


def _format_metric(name: str, metric: JsonObject) -> str:
    scores = {key: format_score(value, name) for key, value in metric.items() if value is not None}
    template = "{value} (95% interval {low} to {high})" + "; a constant scores {constant}" * ("constant" in scores)
    return template.format(**scores)


def _format_due_time(timestamp: float) -> str:
    return "due now" if timestamp <= time.time() else time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(timestamp))


def _format_total_budget(total: JsonObject) -> JsonObject:
    runs = f"{total['runs']} run{'s' * (total['runs'] > 1)}"
    terms = "of {limit:g} at delta {delta:g}, for each of {clients:,}".format(**total)
    return {
        f"total of {runs}": f"epsilon {format_epsilon(total['epsilon'])} {terms}",
        "total holds against": total["holds_against"] if total["runs"] > 1 else None,
    }


def render_data_summary(result: JsonObject) -> Group:
    """Render the result of `client --check`."""
    keys = ["people", "rows", *filter(result.get, ("newcomers", "departed", "spare_keys", "rows_without_target"))]
    counts = {key.replace("_", " "): f"{result[key]:,}" for key in keys}
    cell_counts = {key: format_counts(result[key]) for key in ("missing", "clamped")}
    return create_view({"data": "no errors"} | counts | cell_counts)
