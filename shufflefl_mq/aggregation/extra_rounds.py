"""The short vectors of statistics and evaluation rounds, inside a report of any length."""

import math
from dataclasses import dataclass

import numpy as np

from shufflefl_mq.aggregation.model_update import Float32Array
from shufflefl_mq.protocol.messages.models import RoundKind

MAX_VALUE_COUNT = 8192


@dataclass(frozen=True)
class ExtraRound:
    """What a round that does not train has released. `mean` is over the cohort, with missing reports as zeros."""

    kind: RoundKind
    report_count: int
    noise_stddev: float
    mean: list[float]
    loss_scale: float = 1.0  # The unit of an evaluation's losses.


def spread_vectors(vectors: Float32Array, length: int) -> Float32Array:
    """Pad and repeat each row to `length`, at the same norm. The randomiser would clamp a row in a single block."""
    period = min(length, MAX_VALUE_COUNT)
    copy_count, spread = length // period, np.zeros((len(vectors), length), np.float32)
    for start in range(0, copy_count * period, period):
        spread[:, start : start + vectors.shape[1]] = vectors / math.sqrt(copy_count)
    return spread


def gather_mean(mean: Float32Array) -> list[float]:
    """Invert `spread_vectors`. The noise of each value keeps its standard deviation."""
    period = min(len(mean), MAX_VALUE_COUNT)
    copies = mean[: len(mean) // period * period].reshape(-1, period)
    return list(map(float, copies.sum(0) / math.sqrt(len(copies))))
