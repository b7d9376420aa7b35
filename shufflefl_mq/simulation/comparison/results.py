"""The result of a comparison."""

import csv
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, Literal, NamedTuple, TypedDict

from shufflefl_mq import figures
lazy from shufflefl_mq.simulation.comparison.plot import write_plot

_Number = float | None
Row = TypedDict("Row", {"method": str, "epsilon": _Number, "seed": int, "global": _Number, "personal": _Number})
"""One run of one method."""
ScoreKind = Literal["global", "personal"]
SCORE_KINDS: tuple[ScoreKind, ...] = ("global", "personal")


class ScoreSummary(NamedTuple):
    """A score's mean and standard deviation over seeds. With one seed, `stddev` is None."""

    mean: float
    stddev: float | None

    @classmethod
    def from_scores(cls, scores: list[float]) -> ScoreSummary:
        """Summarise one score per seed."""
        return cls(fmean(scores), stdev(scores) if len(scores) > 1 else None)

    def format_text(self, metric: str) -> str:
        """Format as `mean ± stddev` in the units of `metric`."""
        return " ± ".join(figures.format_score(figure, metric) for figure in self if figure is not None)


@dataclass(frozen=True)
class Comparison:
    """The scores of `compare`. Printing it gives a table.

    Attributes:
        metric: The name of the task's first metric, which all the scores are in.
        delta: The delta that goes with every epsilon.
        rows: One for each run, with `method`, `epsilon`, `seed`, `global` and `personal`: ready for
            `pandas.DataFrame`. A value is None if a method has no epsilon, or a run has no finite score.
    """

    metric: str
    delta: float
    rows: list[Row]

    def as_dict(self) -> dict[str, Any]:
        """Return all fields as JSON values."""
        return asdict(self)

    def summarise_scores(self, score_kind: ScoreKind) -> dict[tuple[str, float | None], ScoreSummary]:
        """Return the mean and standard deviation for each method and epsilon that every seed scored.

        Args:
            score_kind: "global" or "personal".
        """
        runs: dict[tuple[str, float | None], list[Any]] = defaultdict(list)
        for row in self.rows:
            runs[row["method"], row["epsilon"]].append(row[score_kind])
        return {key: ScoreSummary.from_scores(scores) for key, scores in runs.items() if None not in scores}

    def write_csv(self, path: Path | str) -> None:
        """Write `rows` as CSV.

        Args:
            path: The output file.
        """
        with Path(path).open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(Row.__annotations__))
            writer.writeheader()
            writer.writerows(self.rows)

    def write_plot(self, path: Path | str) -> None:
        """Plot the scores against epsilon. Requires matplotlib.

        Args:
            path: The output file. Its suffix selects the format, such as .png, .svg or .pdf.
        """
        epsilons = sorted({row["epsilon"] for row in self.rows if row["epsilon"]})
        panels: dict[str, Any] = {kind: self.summarise_scores(kind) for kind in SCORE_KINDS}
        write_plot(Path(path), panels, epsilons, self.metric, self.delta)

    def __str__(self) -> str:
        columns = [self.summarise_scores(score) for score in SCORE_KINDS]
        lines = [("method", "epsilon", *(f"{score} {self.metric}" for score in SCORE_KINDS))]
        for key in dict.fromkeys((row["method"], row["epsilon"]) for row in self.rows):
            cells = (column[key].format_text(self.metric) if key in column else "-" for column in columns)
            lines.append((key[0], "-" if key[1] is None else f"{key[1]:g}", *cells))
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("   ".join(map(str.ljust, line, widths, strict=False)).rstrip() for line in lines)
