"""Top-k sparsification of a row's noisy values (`top_b`), and its effect on the row's mean."""

import numpy as np
from numpy.typing import NDArray

from shufflefl_mq.privacy.accounting.renyi import Float64Array
from shufflefl_mq.privacy.mechanisms.batch import VALUE_COUNT
from shufflefl_mq.privacy.mechanisms.laplace.table import MAX_VALUE
from shufflefl_mq.privacy.policy import Policy
from shufflefl_mq.privacy.random.generator import SecureRandom
from shufflefl_mq.privacy.slices import CACHE_VALUES, iter_slices

_MAGNITUDES = np.abs(np.arange(VALUE_COUNT) - MAX_VALUE)


def get_fill_value(policy: Policy) -> int:
    """Return `fill` in quantisation levels."""
    return round((policy.fill or 0) * MAX_VALUE)


def sparsify_rows(rows: NDArray[np.uint8], policy: Policy, rng: SecureRandom) -> NDArray[np.uint8]:
    """Apply the policy's top-b to each row, in place."""
    if policy.kept_fraction < 1:
        for row in rows:
            sparsify_top_k(row, policy.kept_count, get_fill_value(policy), rng)
    return rows


def sparsify_top_k(row: NDArray[np.uint8], kept_count: int, fill_value: int, rng: SecureRandom) -> None:
    """Set all but the `kept_count` largest magnitudes to `fill_value`, in place. Ties are broken at random."""
    spans = list(iter_slices(len(row), CACHE_VALUES))
    histogram = sum((np.bincount(row[span], minlength=VALUE_COUNT) for span in spans), np.zeros(VALUE_COUNT, np.intp))
    threshold, surplus, _ = _find_threshold(histogram.astype(np.float64), kept_count)
    ties = []
    for span in spans:
        values = row[span]
        magnitudes = np.abs((values - np.uint8(MAX_VALUE)).view(np.int8))
        ties.append(span.start + np.flatnonzero(magnitudes == threshold))
        values += (magnitudes < threshold) * (np.uint8(MAX_VALUE + fill_value) - values)
    tied = np.concatenate(ties)
    row[tied[rng.draw_permutation(len(tied))[: round(surplus)]]] = MAX_VALUE + fill_value


def compute_keep_probabilities(distribution: Float64Array, kept_fraction: float) -> Float64Array:
    """Return each output's probability of being in the top `kept_fraction` of a long row from `distribution`."""
    threshold, surplus, tied = _find_threshold(distribution, kept_fraction)
    return np.where(threshold == _MAGNITUDES, 1 - surplus / tied, threshold < _MAGNITUDES)


def _find_threshold(histogram: Float64Array, kept_mass: float) -> tuple[int, float, float]:
    """Return the smallest magnitude that is kept, its dropped mass and its total mass."""
    by_magnitude = np.bincount(_MAGNITUDES, histogram)
    tail_mass = np.cumsum(by_magnitude[::-1])[::-1]
    threshold = int(np.count_nonzero(tail_mass[1:] >= kept_mass))
    return threshold, tail_mass[threshold] - kept_mass, by_magnitude[threshold]
