"""A statistic in a table regression's training reports, which removes the bias that clipping gives the intercept."""

import math

import numpy as np

from shufflefl_mq.aggregation.model_update import HISTOGRAM_WEIGHT, Float32Array, Float64Array, RawStatistics
from shufflefl_mq.protocol.messages.models import ModelScales
from shufflefl_mq.protocol.run import Run

_SKIPPED_ROUND_FRACTION = 0.25  # Earlier models have not converged.


def estimate_noise_stddev(report_count: int, cohort_size: int, epsilon: float) -> float:
    """Approximate the noise of one value of a round's mean, for choices that precede the calibration."""
    return 5.5 * math.sqrt(report_count) / (cohort_size * epsilon)


def get_residual_limit(run: Run) -> float:
    """Return the residual, in target standard deviations, that takes a whole report's norm; 0 if unused."""
    table, policy = run.table, run.policy
    if not (table and table.encoding and table.encoding.curve_count > 1 and policy.gauges) or table.classes:
        return 0.0
    noise_stddev = estimate_noise_stddev(policy.reports, policy.cohort, float(np.mean(policy.nominal_levels)))
    precision = math.sqrt(run.rounds) / noise_stddev
    return max(min(0.6 * math.sqrt(precision), 0.04 * precision), 3.0)


def add_mean_residual(run: Run, scales: ModelScales, vectors: Float32Array, updates: Float32Array) -> None:
    """Write each client's mean residual to the last histogram bin of `vectors`, which is unused after calibration.

    The norm stays at most 1. Only outliers give up much of their update, which clipping had already shortened.
    """
    if scales.loss_scale and (limit := get_residual_limit(run)):
        # The last parameter is the bias, whose gradient is -2 times the mean residual.
        residuals = updates[:, -1].astype(np.float64) / (-2 * run.training.effective_learning_rate)
        values = (np.nan_to_num(residuals, posinf=0, neginf=0) / limit).clip(-1, 1)
        vectors *= np.sqrt(1 - values**2)[:, None]
        vectors[:, -1] = values


def compute_residual_sums(run: Run, raw: RawStatistics, participation_rate: float, round_number: int) -> Float64Array:
    """Return one round's terms of the numerator and denominator of `Encoding.target_shift`."""
    weight = participation_rate * (round_number > _SKIPPED_ROUND_FRACTION * run.rounds)
    residual = get_residual_limit(run) * HISTOGRAM_WEIGHT * raw.histograms[-1, -1]
    return np.array([weight * residual, weight * participation_rate])
