"""What the analyzer records of each round's auxiliary statistics."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean


@dataclass(frozen=True)
class RoundStatistics:
    """One round's noisy statistics and settings, under their stored names. A calibration round has none."""

    clip: float
    learning_rate: float
    clipped_share: float  # The fraction of the round's reports. Noise can move it outside [0, 1].
    clipped_share_noise: float  # One standard deviation.
    loss_removed: float  # About 0 for the first model, 1 for no loss, and -1 for twice the loss or more.
    loss_removed_noise: float  # One standard deviation.
    report_age: float  # The moving average of staleness, in model versions.


def average_recent_rounds(statistics: Sequence[RoundStatistics]) -> RoundStatistics | None:
    """Return the newest settings, with the statistics averaged over the last quarter of the rounds."""
    if not statistics:
        return None
    recent = statistics[-math.ceil(len(statistics) / 4) :]
    # Clamp after averaging, since clamping each round would bias the mean.
    return replace(
        recent[-1],
        clipped_share=min(max(fmean(entry.clipped_share for entry in recent), 0.0), 1.0),
        clipped_share_noise=math.hypot(*(entry.clipped_share_noise for entry in recent)) / len(recent),
        loss_removed=min(max(fmean(entry.loss_removed for entry in recent), -1.0), 1.0),
        loss_removed_noise=math.hypot(*(entry.loss_removed_noise for entry in recent)) / len(recent),
    )
