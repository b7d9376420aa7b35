"""The information that a noisy count gives about one of its bits. Both accountants depend on it.

If the rest of the count has distribution f, then the count y arises with probability
q(y) = (f(y-1) + f(y)) / 2 when the bit is fair, and q(y) (1 + 2 t u(y)) when the bit has bias t.
u(y) = (f(y-1) - f(y)) / (f(y-1) + f(y)) is the likelihood contrast.
"""

import math

import numpy as np

from shufflefl_mq.privacy.accounting.renyi import Float64Array

CONTRAST_GRID: Float64Array = np.concatenate([[0.0], np.geomspace(1e-8, 1, 1200)])

TAIL_MASS = 1e-70
"""The maximum mass that truncating a distribution's tails removes. It is charged at |u| = 1, a complete leak."""
_TAIL_EXPONENT = math.log(2 / TAIL_MASS)


def compute_binomial_pmf(trials: int, probability: float) -> tuple[int, Float64Array]:
    """Return the first outcome after truncation, and the probabilities from there on, normalised to sum to 1."""
    tail_width = math.sqrt(trials * _TAIL_EXPONENT / 2)  # Hoeffding's inequality
    first = max(0, math.floor(trials * probability - tail_width))
    last = min(trials, math.ceil(trials * probability + tail_width))
    outcomes = np.arange(first, last)
    steps = np.log((trials - outcomes) / (outcomes + 1) * (probability / (1 - probability)))
    return first, _compute_softmax(np.concatenate([[0.0], np.cumsum(steps)]))


def compute_gaussian_pmf(sigma: float) -> Float64Array:
    """Return the probabilities of a truncated discrete Gaussian, normalised to sum to 1."""
    tail_width = math.ceil(sigma * math.sqrt(2 * _TAIL_EXPONENT))  # It is subgaussian with parameter sigma.
    return _compute_softmax(-0.5 * (np.arange(-tail_width, tail_width + 1) / sigma) ** 2)


def compute_contrast_weights(noise_pmf: Float64Array, *, truncation_count: int) -> Float64Array:
    """Return the distribution of |u| on `CONTRAST_GRID`. `noise_pmf` is f, from `truncation_count` truncated pmfs.

    Each value is split between its neighbours on the grid, keeping its mean. That can only raise the
    expectation of a convex function, and every loss that we compute is one.
    """
    previous, current = np.append(0.0, noise_pmf), np.append(noise_pmf, 0.0)
    possible = previous + current > 0
    total = (previous + current)[possible]
    contrast = np.abs(previous - current)[possible] / total
    size = len(CONTRAST_GRID)
    upper = np.searchsorted(CONTRAST_GRID, contrast).clip(1, size - 1)
    ratio = (contrast - CONTRAST_GRID[upper - 1]) / (CONTRAST_GRID[upper] - CONTRAST_GRID[upper - 1])
    weights: Float64Array = np.bincount(upper, total * ratio, size) + np.bincount(upper - 1, total * (1 - ratio), size)
    weights /= 2
    weights[-1] += truncation_count * TAIL_MASS
    return weights


def _compute_softmax(logarithms: Float64Array) -> Float64Array:
    weights: Float64Array = np.exp(logarithms - logarithms.max())
    weights /= weights.sum()
    return weights
