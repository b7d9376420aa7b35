"""A run's terms, in full as `plan` and `init` show them, and in brief as `join` does."""

from rich.console import Group
from rich.filesize import decimal as file_size

from shufflefl_mq.cli.rendering.common import JsonObject, create_view, format_guarantee, format_privacy_cells
from shufflefl_mq.figures import format_epsilon

_POLICY_TEMPLATE = "{mechanism}: cohort {cohort:,}, {cover:,} cover, {colluding} colluding, {dimensions:,} values"


def render_plan(plan: JsonObject) -> Group:
    """Render the result of `describe_plan` or `describe_run`."""
    levels = [
        format_privacy_cells(level)
        | {"signal": f"{level['signal']:.4g}", "noise\nratio": f"{level['noise_ratio']:,.2f}"}
        | ({"per value": level["per_value_epsilon"]} if plan["mechanism"] == "laplace" else {})
        for level in plan["levels"]
    ]
    fields = {
        "policy": _POLICY_TEMPLATE.format(**plan),
        "guarantee": format_guarantee(f"{plan['reports']:,} reports", plan),
        "holds against": plan["holds_against"],
        "if data is replaced": _format_levels(plan, "replacement_epsilon", "epsilon "),
        **_format_total_budget(plan),
        "sketch": plan["sketch_length"] and f"{plan['sketch_length']:,} values for each update",
        "report": file_size(plan["report_bytes"]),
        "batch": f"{file_size(plan['batch_bytes'])}, as {plan['batch_form']}",
        "noise over signal": f"{plan['noise_over_signal']:,.2f} in a round",
        "one dishonest client": f"can outweigh {plan['one_dishonest_outweighs']:,.1f} honest ones",
        "advice": plan["advice"],
        "warning": "\n".join(plan["warnings"]) or None,
    }
    return create_view(levels, fields)


def render_terms(terms: JsonObject) -> Group:
    """Render the result of `describe_terms`."""
    fields = {
        "run": "{run}: {rounds:,} rounds of {round_seconds:g} s".format(**terms),
        "target": terms["target"] and repr(terms["target"]),
        "keys": terms.get("keys") and f"{terms['keys']:,}: one for each person, now or later. The count is public",
        "epsilon": f"{_format_levels(terms, 'epsilon')}, at delta {terms['delta']:g}, for each person",
        "holds against": terms["holds_against"],
    }
    return create_view(fields | _format_total_budget(terms))


def _format_levels(plan: JsonObject, key: str, prefix: str = "") -> str:
    return ", ".join(f"{prefix}{format_epsilon(level[key])} at {level['name']}" for level in plan["levels"])


def _format_total_budget(plan: JsonObject) -> dict[str, str | None]:
    if not (total := plan.get("total")):
        return {}
    terms = f"at delta {total['delta']:g}; the limit is {total['limit']:g}"
    return {
        f"total of {total['runs']} runs": f"{_format_levels(plan, 'total_epsilon')}, {terms}",
        "total holds against": total["holds_against"],
        "without --trust-shuffler": _format_levels(plan, "total_without_trust") if plan["trusted_shuffler"] else None,
    }
