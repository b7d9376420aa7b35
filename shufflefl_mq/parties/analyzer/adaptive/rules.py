"""Pure functions that tune the clip norm and the learning rate from a round's statistics."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shufflefl_mq.aggregation.model_update import BIN_COUNT, Float64Array
from shufflefl_mq.protocol.layout import Layout, Weights, count_parameters, unflatten_weights
from shufflefl_mq.protocol.messages.models import MAX_SCALE, MIN_SCALE

_PEAK_KERNEL, _PEAK_Z_SCORE = np.array([0.5, 1, 0.5]), 4
_MIN_TARGET_FRACTION, _MAX_TARGET_FRACTION = 0.01, 0.8
_CLIP_GAIN = 0.7
MAX_CLIP_GROWTH = 4  # Over the first tuned clip norm. One dishonest row can count as dozens of clipped updates.
_INITIAL_STEP_FRACTION, _MIN_GRADIENT_NORM, _DISTANCE_PER_ROOT_LOSS = 0.1, 0.6, 2.5
_LARGE_INPUT_NORM, _UNIT_INPUT_RATE = 8, 0.3
_MIN_COSINE, _MIN_PROJECTION_RATIO = 0.5, 0.85
_GROWTH_Z_SCORE, _REVERSAL_Z_SCORE = 3, 2
_MIN_STABLE_ROUNDS = 3
GROWTH_ROUND_FRACTION = 0.6  # The learning rate doubles only in this first fraction of the rounds.
_MAX_ADAPTER_GAIN = 8


def estimate_mode(histogram: Float64Array, noise_stddev: float) -> float | None:
    """Return the magnitude at the peak of `histogram`, or None if it is not significant against `noise_stddev`."""
    smoothed = np.convolve(histogram, _PEAK_KERNEL, "same")
    peak = int(smoothed.argmax())
    if smoothed[peak] <= _PEAK_Z_SCORE * noise_stddev * np.linalg.norm(_PEAK_KERNEL):
        return None
    indices = np.arange(max(peak - 1, 0), min(peak + 2, BIN_COUNT))
    return _clamp_scale(float(MIN_SCALE * 4 ** np.average(indices, weights=histogram[indices].clip(min=0))))


def compute_target_fraction(noise_over_signal: float, noise_stddev: float) -> float:
    """Return the fraction of updates to clip: fewer at low noise, since noise averages out and bias does not.

    A fraction equal to the noise would balance one round's bias and noise (Amin et al., 2019). A median would clip
    every rare event.
    """
    # A fraction below its statistic's noise would let the clip norm drift far above every update's norm.
    min_fraction = max(_MIN_TARGET_FRACTION, 0.8 * noise_stddev)
    return min(max(_MAX_TARGET_FRACTION * math.pow(noise_over_signal / 0.4, 1.5), min_fraction), _MAX_TARGET_FRACTION)


def compute_initial_clip_norm(update_norm: float, target_fraction: float) -> float:
    """Return from twice `update_norm`, at a low `target_fraction`, down to half of it."""
    return _clamp_scale(math.pow(2, 1 - 2.5 * target_fraction) * update_norm)


def update_clip_norm(
    clip_norm: float,
    clipped_fraction: float,
    unclipped_fraction: float,
    *,
    target_fraction: float,
    noise_stddev: float,
    staleness: float,
) -> float:
    """Scale `clip_norm` by at most 2x toward `target_fraction` (Andrew et al., 2021)."""
    excess = (1 - target_fraction) * clipped_fraction - target_fraction * unclipped_fraction
    # Noise alone must not move the clip norm far: each doubling beyond the updates' norm doubles the noise.
    log2_factor = _CLIP_GAIN / (1 + staleness / 2) * excess / (target_fraction + noise_stddev + noise_stddev**2)
    return _clamp_scale(clip_norm * math.pow(2, min(max(log2_factor, -1), 1)))


def compute_initial_learning_rate(loss: float, gradient_norm: float, layout: Layout, *, preconditions: bool) -> float:
    """Return a tenth of Polyak's step, the distance at which the linearised loss is zero."""
    # With more parameters, clients' gradients are less aligned, so their mean has a smaller norm.
    dispersion = math.pow(count_parameters(layout) / 10, 0.2)
    mean_gradient_norm = 0.41 * gradient_norm / dispersion
    # On an initial plateau, the gradient norm does not predict the distance.
    distance = min(loss / _MIN_GRADIENT_NORM, _DISTANCE_PER_ROOT_LOSS * math.sqrt(loss) if preconditions else math.inf)
    step = _INITIAL_STEP_FRACTION * min(loss / mean_gradient_norm, max(distance, dispersion))
    # Outputs grow as the weights' scale to the power of the depth.
    depth = max(sum(len(spec.shape) > 1 for spec in layout), 1)
    return min(step, math.pow(step, 1 / depth))


def compute_target_rate(loss: float, gradient_norm: float) -> float:
    """Return the learning rate that suits inputs of unit scale if the gradient shows larger inputs, and otherwise 0.

    Large inputs make Polyak's step far too short for the other directions, whose slope the noise then hides. Doubling
    toward this rate makes the large inputs oscillate, so that the preconditioner finds them.
    """
    return _UNIT_INPUT_RATE if gradient_norm > _LARGE_INPUT_NORM * math.sqrt(loss) else 0.0


def has_adapter_below_head(layout: Layout, weights: Weights) -> bool:
    """Return whether `weights` hold a low-rank pair with B = 0, as LoRA's, before a nonzero head: a saddle point."""
    matrices = [tensor for tensor in unflatten_weights(layout, weights).values() if tensor.ndim > 1]
    has_adapter = any(len(a) == b.shape[1] < len(b) and a.any() and not b.any() for a, b in pairwise(matrices))
    return has_adapter and bool(matrices[-1].any())


def compute_adapter_gain(
    min_clip_norm: float, clip_growth: float, clip_norm: float, round_number: int
) -> tuple[float, float, float]:
    """Return the learning rate's multiplier, and the new `min_clip_norm` and `clip_growth`, its largest rise."""
    # The clip norm grows as the run leaves the saddle point.
    clip_growth = max(clip_growth, clip_norm / min_clip_norm)
    gain = 2 ** min(round_number / 2, math.log2(_MAX_ADAPTER_GAIN)) / clip_growth
    return max(gain, 1), min(min_clip_norm, clip_norm), clip_growth


class UpdateAlignment(NamedTuple):
    """A round's mean update relative to the velocity, in units of the clip norm."""

    projection: float  # The component along the velocity.
    norm: float
    noise_stddev: float  # Of each value, and so of `projection`.
    noise_norm: float
    clip_norm: float


@dataclass(frozen=True)
class LearningRateState:
    """The learning rate and its rule's history. Checkpoints store the fields in this order."""

    learning_rate: float = 0.0
    stable_round_count: int = 0
    reversal_count: int = 0
    last_projection: float = 0.0
    last_clip_norm: float = 1.0


def update_learning_rate(
    state: LearningRateState, alignment: UpdateAlignment, *, may_grow: bool, staleness: float
) -> LearningRateState:
    """Halve the learning rate on a significant reversal. Double it after several rounds of a sustained projection."""
    projection, norm, noise_stddev, noise_norm, clip_norm = alignment
    previous, state = state, replace(state, last_projection=projection, last_clip_norm=clip_norm, stable_round_count=0)
    if projection < -max(_MIN_COSINE * norm, _REVERSAL_Z_SCORE * noise_stddev):
        return replace(state, learning_rate=state.learning_rate / 2, reversal_count=state.reversal_count + 1)
    signal_norm = math.sqrt(max(norm**2 - noise_norm**2, 0))
    is_aligned = projection > max(_MIN_COSINE * signal_norm, _GROWTH_Z_SCORE * noise_stddev)
    # Doubling on the cosine alone overshoots a rare event just as it converges. Growth of the projection that comes
    # from a larger clip norm does not count.
    scaled_projection = projection * min(clip_norm / previous.last_clip_norm, 1)
    is_sustained = scaled_projection > _MIN_PROJECTION_RATIO * previous.last_projection
    stable_count = previous.stable_round_count + 1 if is_aligned and is_sustained else 0
    # Stale reports show a change late, and each reversal shows that the learning rate was large enough.
    if not may_grow or stable_count < _MIN_STABLE_ROUNDS + state.reversal_count + round(2 * staleness):
        return replace(state, stable_round_count=stable_count)
    stable_count = 0 if state.reversal_count else stable_count
    return replace(state, learning_rate=_clamp_scale(2 * state.learning_rate), stable_round_count=stable_count)


def _clamp_scale(scale: float) -> float:
    return min(max(scale, MIN_SCALE), MAX_SCALE)
