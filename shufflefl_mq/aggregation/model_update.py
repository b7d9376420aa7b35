"""Model updates, each followed by auxiliary statistics inside the same unit ball.

Each statistic has its own indices, so a batch may mix reports on different models. A zero update has no statistics.
"""

import cmath
import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shufflefl_mq.aggregation.sketch import CountSketch
from shufflefl_mq.privacy.policy import AUX_STATISTIC_COUNT, Policy
from shufflefl_mq.protocol.layout import Layout
from shufflefl_mq.protocol.messages.factors import apply_preconditioner
from shufflefl_mq.protocol.messages.models import MAX_SCALE, MIN_SCALE, ModelScales

Float32Array = NDArray[np.float32]
Float64Array = NDArray[np.float64]

BIN_COUNT = 40  # At the powers of 4 from MIN_SCALE to MAX_SCALE.
PHASE_COUNT = 12
_CLIPPED, _UNCLIPPED, _SCORE, _COSINE, _SINE = range(5)
_NORM_BINS, _LOSS_BINS = slice(5, 5 + BIN_COUNT), slice(5 + BIN_COUNT, AUX_STATISTIC_COUNT)

# The squares of the weights that one report uses sum to less than 1.
UPDATE_WEIGHT, CLIP_WEIGHT, SCORE_WEIGHT, PHASE_WEIGHT = 0.968, 0.18, 0.12, 0.12
CALIBRATION_UPDATE_WEIGHT, HISTOGRAM_WEIGHT = 0.5, 0.6


class TrainingResult(NamedTuple):
    """The output of local training, without noise, in the order of the requested clients."""

    updates: Float32Array  # Unclipped. NaN after a failure, which is reported as a zero update.
    states: list[bytes]  # Unchanged after a failure.
    losses: Float32Array  # On the first batch, before any step. NaN after a failure, or if every target is ignored.
    failures: dict[int, str]  # Causes by index. They quote no data, and never leave the client.
    last_column: Float32Array | None = None  # Set if `updates` are already projected: each one's last value before.

    def get_last_values(self) -> Float32Array:
        """Return each update's last value before any projection, as one column."""
        return self.updates[:, -1:] if self.last_column is None else self.last_column


class RawStatistics(NamedTuple):
    """A round's auxiliary statistics, as means over its cohort. Missing reports and zero updates count as zero."""

    clipped_fraction: float
    unclipped_fraction: float
    loss_reduction: float
    phase: complex
    histograms: Float64Array  # Of update norms, and of losses.


class MeanUpdate(NamedTuple):
    """A decoded round. With `statistics`, `update` is preconditioned, and in units of the clip norm."""

    update: Float32Array
    noise_stddev: float  # Of each encoded value, before division by its weight.
    statistics: RawStatistics | None
    update_stddev: float  # The error of each value of `update`: the noise, and a sketch's collisions.
    inflation: float = 1.0  # Collisions multiply the inner product of nearby rounds' updates by up to this factor.


@dataclass(frozen=True)
class ModelUpdateEncoder:
    """Encodes updates of model `version`. If `policy.gauges` is 0, the randomiser clips and scales them instead."""

    policy: Policy
    scales: ModelScales
    version: int
    layout: Layout = ()  # Only `scales.factors` needs it.

    @cached_property
    def sketch(self) -> CountSketch | None:
        """This version's sketch, if the policy has one."""
        return CountSketch(self.policy, self.version) if self.policy.sketch_length else None

    def project(self, updates: Float32Array) -> Float32Array:
        """Apply the public linear map that precedes clipping. `training/projection.py` applies it on a GPU."""
        updates = apply_preconditioner(self.layout, self.scales.factors, updates, 0.5)
        return self.sketch.apply(updates) if self.sketch else updates

    def encode(self, result: TrainingResult) -> Float32Array:
        """Return each client's vector, from its update alone. The randomiser clips again, and privacy rests on that."""
        if not self.policy.gauges:
            return result.updates
        updates = self.project(result.updates) if result.last_column is None else result.updates
        return clip_and_append_statistics(updates, result.losses, self.scales, self.version)


@dataclass(frozen=True)
class ModelUpdateDecoder:
    """Splits a mean of reports on `version`, or up to `max_staleness` older, into the update and its statistics."""

    policy: Policy
    version: int
    max_staleness: int = 0

    def decode(self, mean: Float32Array, noise_stddev: float) -> MeanUpdate:
        """Convert a cohort's noisy `mean`, in which a missing report counts as zero. May overwrite `mean`."""
        if not self.policy.gauges:
            return MeanUpdate(mean, noise_stddev, None, noise_stddev)
        update, values = mean[:-AUX_STATISTIC_COUNT], mean[-AUX_STATISTIC_COUNT:].astype(np.float64)
        update /= UPDATE_WEIGHT
        statistics = RawStatistics(
            clipped_fraction=float(values[_CLIPPED]) / CLIP_WEIGHT,
            unclipped_fraction=float(values[_UNCLIPPED]) / CLIP_WEIGHT,
            loss_reduction=float(values[_SCORE]) / SCORE_WEIGHT,
            phase=complex(values[_COSINE], values[_SINE]) / PHASE_WEIGHT,
            histograms=np.stack([values[_NORM_BINS], values[_LOSS_BINS]]) / HISTOGRAM_WEIGHT,
        )
        update_stddev = noise_stddev / UPDATE_WEIGHT
        if not self.policy.sketch_length:
            return MeanUpdate(update, noise_stddev, statistics, update_stddev)
        staleness = estimate_staleness(statistics.phase, self.version, noise_stddev / PHASE_WEIGHT)
        mean_version = self.version - min(staleness, self.max_staleness, self.version)
        estimate = CountSketch(self.policy, mean_version).apply_transpose(update)
        # The sketch preserves the signal's norm, so the rest of the estimate's norm is error.
        squared_signal = max(float(update @ update) - len(update) * update_stddev**2, 0)
        error_stddev = math.sqrt(max(float(estimate @ estimate) - squared_signal, 0) / len(estimate))
        return MeanUpdate(estimate, noise_stddev, statistics, error_stddev, len(estimate) / len(update))


def estimate_staleness(phase: complex, version: int, noise_stddev: float) -> float:
    """Return how many versions a round's reports are behind `version`, less one standard error."""
    if abs(phase) <= 2 * noise_stddev:
        return 0.0
    per_radian = PHASE_COUNT / (2 * math.pi)
    # The window starts below zero, so that noise on fresh reports does not wrap around to a high staleness.
    staleness = (version - cmath.phase(phase) * per_radian + 3) % PHASE_COUNT - 3
    return max(staleness - per_radian * noise_stddev / abs(phase), 0.0)


def clip_and_append_statistics(
    updates: Float32Array, losses: Float32Array, scales: ModelScales, version: int
) -> Float32Array:
    """Return each client's clipped update and statistics, of L2 norm at most 1. A non-finite update gives zeros."""
    client_count, dimensions = updates.shape
    vectors = np.empty((client_count, dimensions + AUX_STATISTIC_COUNT), np.float32)
    statistics, norms = np.zeros((client_count, AUX_STATISTIC_COUNT)), _compute_norms(updates)
    angle = 2 * math.pi * (version % PHASE_COUNT) / PHASE_COUNT
    statistics[:, [_COSINE, _SINE]] = PHASE_WEIGHT * math.cos(angle), PHASE_WEIGHT * math.sin(angle)
    if scales.loss_scale:
        is_clipped, has_loss = norms > scales.clip_norm, np.isfinite(losses)
        statistics[:, _CLIPPED], statistics[:, _UNCLIPPED] = CLIP_WEIGHT * is_clipped, CLIP_WEIGHT * ~is_clipped
        statistics[has_loss, _SCORE] = SCORE_WEIGHT * (1 - losses[has_loss] / np.float64(scales.loss_scale)).clip(-1, 1)
    else:
        statistics[:, _NORM_BINS] = HISTOGRAM_WEIGHT * _encode_histogram(norms)
        statistics[:, _LOSS_BINS] = HISTOGRAM_WEIGHT * _encode_histogram(np.abs(losses, dtype=np.float64))
    factors = (UPDATE_WEIGHT if scales.loss_scale else CALIBRATION_UPDATE_WEIGHT) / np.maximum(norms, scales.clip_norm)
    with np.errstate(invalid="ignore"):
        np.multiply(updates, factors.astype(np.float32)[:, None], out=vectors[:, :dimensions])
    vectors[:, dimensions:] = statistics
    vectors[~np.isfinite(norms)] = 0
    return vectors


def _compute_norms(updates: Float32Array) -> Float64Array:
    with np.errstate(all="ignore"):
        norms: Float64Array = np.sqrt(np.vecdot(updates, updates), dtype=np.float64)
        for row in np.flatnonzero(np.isinf(norms)):  # Single precision overflowed.
            norms[row] = np.linalg.norm(updates[row].astype(np.float64))
    return norms


def _encode_histogram(magnitudes: Float64Array) -> Float64Array:
    """Return a unit vector on the two bins around each magnitude, or zeros for 0, NaN and infinity."""
    bins, rows = np.zeros((len(magnitudes), BIN_COUNT)), np.flatnonzero(np.isfinite(magnitudes) & (magnitudes > 0))
    exponents = np.log2(magnitudes[rows].clip(MIN_SCALE, MAX_SCALE) / MIN_SCALE) / 2
    lower = np.minimum(exponents.astype(np.int64), BIN_COUNT - 2)
    bins[rows, lower], bins[rows, lower + 1] = np.sqrt(lower + 1 - exponents), np.sqrt(exponents - lower)
    return bins
