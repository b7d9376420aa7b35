"""Formatting of epsilons and scores."""

import math
from decimal import ROUND_CEILING, Context


def format_epsilon(value: float) -> str:
    """Format `value` to three significant digits, rounded up so that the printed guarantee is never too strong."""
    return f"{Context(prec=3, rounding=ROUND_CEILING).create_decimal(repr(value)).normalize():,f}"


def format_score(value: float | None, metric: str = "accuracy") -> str:
    """Format an accuracy as a percentage, any other `metric` to three decimals, and a missing value as "-"."""
    if value is None or math.isnan(value):
        return "-"
    return f"{value:.1%}" if metric == "accuracy" else f"{value:.3f}"
