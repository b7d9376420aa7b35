"""Why a run did not learn, and what to change, from the analyzer's statistics alone."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

from shufflefl_mq.aggregation.evaluation import Evaluation
from shufflefl_mq.parties.analyzer.adaptive.round_statistics import RoundStatistics, average_recent_rounds
from shufflefl_mq.parties.analyzer.adaptive.rules import GROWTH_ROUND_FRACTION
from shufflefl_mq.privacy.plan import create_plan
from shufflefl_mq.protocol.run import Run

_MIN_ROUND_FRACTION = 0.4
_HIGH_NOISE_RATIO = 1.0
_MAX_CLIPPED_FRACTION, _MIN_CLIPPED_FRACTION = 0.5, 0.02
_MIN_LOSS_REDUCTION = 0.05
_MAX_LOSS_NOISE = 0.3
_MIN_GAIN = 0.01

_UNKNOWN_CAUSE_HINT = (
    "The analyzer sees no cause. Have clients run `shufflefl status` for training failures, "
    "and check that their inputs are scaled to about 1."
)


def diagnose_training(run: Run, statistics: Sequence[RoundStatistics]) -> str | None:
    """Return advice if, after 40% of the rounds, `statistics` show no progress or are too noisy to show any."""
    if len(statistics) < _MIN_ROUND_FRACTION * run.rounds or not (recent := average_recent_rounds(statistics)):
        return None
    score, noise = recent.loss_removed, recent.loss_removed_noise
    if score + 2 * noise < _MIN_LOSS_REDUCTION:
        finding = f"The run is not learning: it has removed {score:.0%} ± {noise:.0%} of the first model's loss."
    elif noise > _MAX_LOSS_NOISE and score < 2 * noise:
        finding = "The statistics have too much noise to show whether the run is learning."
    else:
        return None
    return " ".join([finding, *(list(iter_likely_causes(run, statistics)) or [_UNKNOWN_CAUSE_HINT])])


def diagnose_evaluation(run: Run, evaluation: Evaluation, statistics: Sequence[RoundStatistics]) -> str | None:
    """Return advice unless the first metric is clearly better than a constant's. Without one, use `statistics`."""
    name, metric = next(iter(evaluation.metrics.items()), ("", {}))
    value, low, high, constant = (metric.get(key) for key in ("value", "low", "high", "constant"))
    if value is None or low is None or high is None or constant is None:
        return diagnose_training(run, statistics)
    if high < (1 - _MIN_GAIN) * constant if name in ("loss", "perplexity") else low > constant + _MIN_GAIN:
        return None
    finding = (
        f"The model may be no better than a constant guess: its {name} is {value:.3g} (95% interval {low:.3g} to "
        f"{high:.3g}), and a constant's is {constant:.3g}."
    )
    hint = "The inputs may say little about the targets, or the run may need more clients."
    return " ".join([finding, hint, *iter_likely_causes(run, statistics)])


def iter_likely_causes(run: Run, statistics: Sequence[RoundStatistics]) -> Iterator[str]:
    """Yield each likely cause of poor training, with a hint."""
    policy, settings, plan = run.policy, run.optimiser, create_plan(run.policy)
    if plan.advice:
        yield plan.advice
    elif plan.noise_over_signal > _HIGH_NOISE_RATIO:
        yield (
            f"There is too much noise: in a round it is {plan.noise_over_signal:.1f} times the clip norm. "
            "Use more clients in a round, a larger epsilon or a smaller model."
        )
    if (recent := average_recent_rounds(statistics)) is None:
        return
    margin = 2 * recent.clipped_share_noise
    if policy.clip and not _MIN_CLIPPED_FRACTION - margin < recent.clipped_share < _MAX_CLIPPED_FRACTION + margin:
        effect = "suppresses rare events" if recent.clipped_share > _MAX_CLIPPED_FRACTION else "wastes signal"
        yield (
            f"The fixed clip of {policy.clip:g} clips {recent.clipped_share:.0%} of the updates, "
            f"which {effect}. Remove `privacy.clip`, so that it tunes itself."
        )
    if settings.learning_rate:
        yield (
            f"The fixed learning rate of {settings.learning_rate:g} may not suit this task. "
            "Remove `optimiser.learning_rate`, so that it tunes itself."
        )
    elif trend := _detect_rate_trend([entry.learning_rate for entry in statistics]):
        yield (
            f"The learning rate never converged: it was still {trend} late in the run. "
            "Scale inputs and targets to about 1, or use more rounds."
        )


def _detect_rate_trend(rates: Sequence[float]) -> str | None:
    changes = [math.log2(current / previous) for previous, current in pairwise(rates)]
    quarter, growth_end = max(len(changes) // 4, 1), int(GROWTH_ROUND_FRACTION * len(changes))
    if sum(changes[-quarter:]) <= -2:
        return "halving"
    return "doubling" if sum(changes[max(growth_end - quarter, 0) :]) >= 2 else None
