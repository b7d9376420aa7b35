"""The RDP of Clip-Laplace values, computed from the same tables that they are sampled from."""

import math
from functools import lru_cache

import numpy as np

from shufflefl_mq.errors import UserError
from shufflefl_mq.privacy.accounting import likelihood_contrast
from shufflefl_mq.privacy.accounting.likelihood_contrast import CONTRAST_GRID, TAIL_MASS, compute_binomial_pmf
from shufflefl_mq.privacy.accounting.renyi import ORDERS, Float64Array, compute_power_excess, compute_rdp_budget
from shufflefl_mq.privacy.mechanisms.laplace.table import MAX_VALUE, build_probability_table

_GROUP_COUNT = 256


def build_clone_pair(
    local_epsilon: float, clone_probability: float, row_count: int
) -> tuple[Float64Array, Float64Array]:
    """Return Q and P/Q - 1, for two distributions that are at least as far apart as the analyzer's views.

    They mirror each other, so one direction of any divergence covers both.
    """
    first, probabilities = compute_binomial_pmf(row_count - 1, min(clone_probability, 1 - 1e-9))
    # Rounding the number of clones down to the start of its group only removes noise.
    starts = np.arange(0, len(probabilities), math.ceil(len(probabilities) / _GROUP_COUNT))
    weights = np.full(len(CONTRAST_GRID), TAIL_MASS)
    for start, probability in zip(starts, np.add.reduceat(probabilities, starts), strict=True):
        _, pmf = compute_binomial_pmf(first + int(start), 0.5)
        weights += probability * likelihood_contrast.compute_contrast_weights(pmf, truncation_count=1)
    contrast = math.tanh(local_epsilon / 2) * np.concatenate([-CONTRAST_GRID, CONTRAST_GRID])
    return np.tile(weights, 2) / 2 * (1 - contrast), 2 * contrast / (1 - contrast)


def compute_renyi_divergence(reference: Float64Array, ratio_minus_one: Float64Array) -> Float64Array:
    """Return the Renyi curve of P from Q, given Q and P/Q - 1 on the last axis, which becomes the order."""
    with np.errstate(over="ignore"):
        terms = reference[..., None, :] * compute_power_excess(ORDERS[:, None], ratio_minus_one[..., None, :])
        curve: Float64Array = np.log1p(terms.sum(-1)) / (ORDERS - 1)
    return curve


def compute_local_rdp(per_value_epsilon: float, max_input: int) -> Float64Array:
    """Return one value's RDP curve with no shuffle, for inputs of magnitude at most `max_input`."""
    curve: Float64Array = _compute_local_rdp_table(per_value_epsilon)[max_input]
    return curve


@lru_cache(maxsize=512)
def compute_shuffled_rdp(
    per_value_epsilon: float, max_input: int, *, level_epsilons: tuple[float, ...], honest_row_count: int
) -> Float64Array:
    """Return one value's RDP curve when it is shuffled with others at any of `level_epsilons` and any input."""
    table = build_probability_table(per_value_epsilon)
    null_pmf, input_pmf = table[MAX_VALUE], table[MAX_VALUE : MAX_VALUE + max_input + 1]
    # Dummy rows, and clients below level A, use rows of level A's table, so they are included.
    min_pmf = np.min([build_probability_table(epsilon).min(axis=0) for epsilon in level_epsilons], axis=0)
    clone_probability = float(np.min(2 * min_pmf / (input_pmf + null_pmf)))
    zero_out_epsilon = float(np.abs(np.log(input_pmf / null_pmf)).max())
    clone_rdp = compute_renyi_divergence(*build_clone_pair(zero_out_epsilon, clone_probability, honest_row_count))
    return np.minimum(clone_rdp, compute_local_rdp(per_value_epsilon, max_input))


def compute_squared_sensitivity(dimensions: int, kept_count: int, fill_value: int) -> int:
    """Return the largest squared L2 distance between any two rows, in quantisation levels."""

    def compute_distance(overlap: int) -> int:
        return overlap * (2 * MAX_VALUE) ** 2 + 2 * (kept_count - overlap) * (MAX_VALUE + abs(fill_value)) ** 2

    return max(compute_distance(kept_count), compute_distance(max(0, 2 * kept_count - dimensions)))


def calibrate_noise_stddev(squared_distance: int, epsilon: float, delta: float, *, report_count: int) -> float:
    """Return the discrete Gaussian noise at which `report_count` sums of that sensitivity meet (epsilon, delta)."""
    # Its Renyi curve is at most the continuous Gaussian's: order * distance^2 / (2 sigma^2).
    rdp_per_order = np.max(compute_rdp_budget(epsilon, delta) / ORDERS)
    if rdp_per_order == 0:
        raise UserError(f"release_epsilon: no noise is enough for {epsilon:g}; raise it or delta")
    return math.sqrt(report_count * squared_distance / (2 * rdp_per_order))


@lru_cache(maxsize=16)
def _compute_local_rdp_table(per_value_epsilon: float) -> Float64Array:
    table = build_probability_table(per_value_epsilon)
    null_pmf = table[MAX_VALUE]
    curves = []
    for input_pmf in table[MAX_VALUE:]:
        pair = np.stack([null_pmf, input_pmf])
        # Where the Renyi sum overflows, the largest log-ratio still bounds it.
        divergence = compute_renyi_divergence(pair, (pair[::-1] - pair) / pair).max(axis=0)
        curves.append(np.minimum(divergence, np.abs(np.log(input_pmf / null_pmf)).max()))
    rdp_table: Float64Array = np.maximum.accumulate(curves)
    return rdp_table
