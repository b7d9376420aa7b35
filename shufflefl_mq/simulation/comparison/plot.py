"""Plotting a comparison's scores against epsilon."""

from collections.abc import Mapping
from pathlib import Path

from shufflefl_mq.errors import UserError

try:
    from matplotlib.backend_bases import FigureCanvasBase
    from matplotlib.figure import Figure
except ImportError:
    raise UserError("a plot needs the `report` extra: pip install matplotlib") from None

type _Summaries = Mapping[tuple[str, float | None], tuple[float, float | None]]

_LINE_STYLES = {
    "shuffle": ("Shuffled (ours)", "#0072b2", "o-"),
    "trusted": ("Trusted server", "#009e73", "^--"),
    "local": ("Local Gaussian", "#d55e00", "v--"),
    "none": ("No noise", "0.35", ":"),
    "alone": ("Each client alone", "0.35", "-."),
}


def check_plot_format(path: Path) -> None:
    """Raise `UserError` unless matplotlib can write the format that the suffix of `path` names."""
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise UserError(f"{path}: a plot's name must end with its format, such as .png, .svg or .pdf")


def write_plot(path: Path, panels: Mapping[str, _Summaries], epsilons: list[float], metric: str, delta: float) -> None:
    """Plot two `panels`, each of which maps a method and epsilon to a mean score and its standard deviation."""
    check_plot_format(path)
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    for axes, (title, summaries) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        for method, (label, colour, style) in _LINE_STYLES.items():
            points = {key[1]: summary for key, summary in summaries.items() if key[0] == method}
            if None in points:
                axes.axhline(points[None][0], color=colour, linestyle=style, linewidth=1, label=label)
            elif points:
                means, stddevs = zip(*((mean, stddev or 0) for mean, stddev in points.values()), strict=True)
                axes.errorbar(list(points), means, stddevs, fmt=style, color=colour, label=label, markersize=4)
        axes.set(title=title.capitalize(), xlabel=f"Whole-run epsilon (delta {delta:g})", xscale="log")
        axes.set_xticks(epsilons, [f"{epsilon:g}" for epsilon in epsilons])
        axes.minorticks_off()
        axes.grid(alpha=0.25)
    figure.axes[0].set_ylabel(metric, parse_math=False)
    figure.axes[1].legend(frameon=False)
    figure.savefig(path, dpi=110)
