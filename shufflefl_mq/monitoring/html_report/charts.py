"""Charts as SVG."""

import base64
import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

type Points = Sequence[tuple[float, float]]

_COLOURS = ("#1f6fb2", "#d9822b", "#2e8b57")


def render_chart(
    lines: Mapping[str, Points],
    *,
    label: str,
    top: float | None = None,
    bottom: float | None = 0,
    noise: Sequence[float] = (),
    is_log: bool = False,
) -> str:
    """Plot `lines` by round, and return an SVG `data:` URL. `noise` is the error interval of the first line."""
    figure, axes = _create_figure()
    for (name, points), colour in zip(lines.items(), _COLOURS, strict=False):
        axes.plot(*zip(*points, strict=True), label=name, color=colour, marker="." if len(points) < 10 else None)
    if noise:
        rounds, values = np.transpose(next(iter(lines.values())))
        axes.fill_between(rounds, values - noise, values + noise, color=_COLOURS[0], alpha=0.2, linewidth=0)
    axes.set(xlabel="round", ylabel=label, yscale="log" if is_log else "linear")
    axes.set_ylim(bottom, top)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if len(lines) > 1:
        axes.legend(frameon=False)
    return _encode_figure(figure)


def render_calibration_chart(bins: Sequence[Mapping[str, float]]) -> str:
    """Plot each bin's observed frequency, with its interval, against its predicted probability."""
    figure, axes = _create_figure()
    predicted, observed, low, high, fraction = (
        np.array([entry[key] for entry in bins]) for key in ("predicted", "observed", "low", "high", "fraction")
    )
    axes.plot(diagonal := [predicted.min(), predicted.max()], diagonal, color="grey", linestyle="--", linewidth=1)
    axes.vlines(predicted, low, high, color=_COLOURS[0], alpha=0.5)
    axes.scatter(predicted, observed, s=6 + 200 * fraction.clip(0, 1), color=_COLOURS[0])
    axes.set(xlabel="predicted probability", ylabel="observed frequency")
    return _encode_figure(figure)


# The labels are a user's text: never TeX, and drawn by the browser, whose fonts cover more scripts.
@rc_context({"text.parse_math": False, "svg.fonttype": "none"})
def render_effect_chart(
    values: Sequence[Any], lines: Mapping[str, NDArray[Any]], limits: tuple[float, float], label: str
) -> str:
    """Plot `lines` against a column's `values`: numbers as curves, and category values as points."""
    figure, axes = _create_figure()
    figure.set_size_inches(3.8 + (len(lines) > 1), 2.2)
    if isinstance(values[0], str):
        artists = axes.plot(np.transpose(list(lines.values())), "o")
        is_crowded = sum(map(len, values)) > 25
        style: Any = {"rotation": 30, "ha": "right"} if is_crowded else {}
        axes.set_xticks(range(len(values)), map(_shorten_label, values), **style)
        axes.set_xlim(-0.5, len(values) - 0.5)
    else:
        artists = axes.plot(values, np.transpose(list(lines.values())))
    # Every column's chart has the same scale.
    margin = 0.05 * (limits[1] - limits[0]) or 0.05
    axes.set_ylim(limits[0] - margin, limits[1] + margin)
    axes.set_ylabel(_shorten_label(label, 30))
    if len(lines) > 1:
        figure.legend(artists, list(map(_shorten_label, lines)), frameon=False, loc="outside right upper")
    return _encode_figure(figure)


def _shorten_label(text: str, max_length: int = 20) -> str:
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"


def _create_figure() -> tuple[Figure, Axes]:
    figure = Figure(figsize=(5, 2.7), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)
    return figure, axes


def _encode_figure(figure: Figure) -> str:
    svg = io.BytesIO()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # A glyph is missing from the layout's font.
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
