"""The RDP of biased bits that are observed only through a count. docs/mechanisms.md has the proof."""

import math
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np

from shufflefl_mq.errors import UserError
from shufflefl_mq.privacy.accounting import likelihood_contrast, renyi
from shufflefl_mq.privacy.accounting.likelihood_contrast import CONTRAST_GRID, compute_binomial_pmf
from shufflefl_mq.privacy.accounting.renyi import ORDERS, ROUNDING_MARGIN, Float64Array, compute_rdp_budget
from shufflefl_mq.privacy.policy import MAX_BIASES

_SPLIT_BLOCK_COUNT = 64
_MAX_NOISE_STDDEV = 1e5
# Replaces an overflow in phi. Even at the weight of a truncated tail it exceeds the pure-DP bound, which then applies.
_MAX_PHI = 1e300


@dataclass(frozen=True)
class HonestRows:
    """The rows of a count that the adversary does not know, apart from the client's own."""

    biased_count: int = 0
    """Rows whose bits may have any bias up to `max_bias`."""
    unbiased_count: int = 0
    max_bias: float = MAX_BIASES[0]
    """It also bounds the client's own bits."""

    @property
    def min_bit_variance(self) -> float:
        """Return the variance of a bit at `max_bias`."""
        return 1 / 4 - self.max_bias**2


@lru_cache(maxsize=64)
def compute_rdp_per_squared_signal(honest_rows: HonestRows, sigma: float = 0.0) -> Float64Array:
    """Return one report's RDP per unit of squared signal (kappa), in a count that includes `honest_rows`.

    `sigma` is the scale of any discrete Gaussian noise that is added to the counts.
    """
    max_bias, bounds = honest_rows.max_bias, []
    if honest_rows.biased_count or not honest_rows.unbiased_count:
        splits = _list_worst_case_splits(honest_rows, sigma)
        weights = [_compute_count_contrast(honest_rows, *split, sigma) for split in splits]
        bounds.append(np.einsum("bu,dau->bda", np.array(weights), _compute_phi(max_bias)).max(axis=(0, 1)))
    if honest_rows.unbiased_count:
        # Without the biased rows, which only add noise, the rest of the count is symmetric.
        weights = [_compute_count_contrast(honest_rows, 0, 0, sigma)]
        bounds.append((_compute_phi(max_bias, is_symmetric=True) @ weights[0]).max(axis=0))
    rdp: Float64Array = np.min(bounds, axis=0) / (ORDERS - 1)
    if max_bias > MAX_BIASES[0]:
        # One bit is epsilon-DP at -log(1 - 2 |t|), so its divergence is at most order * epsilon^2 / 2.
        pure_dp_bound = ORDERS / 2 * (math.log1p(-2 * max_bias) / max_bias) ** 2 * (1 + ROUNDING_MARGIN)
        rdp = np.minimum(rdp, pure_dp_bound)
    return rdp


def calibrate_signal_norm(epsilon: float, delta: float, *, honest_rows: HonestRows, report_count: int) -> float:
    """Return the largest signal at which `report_count` reports meet (epsilon, delta), or 0 if there is none."""
    run_rdp = report_count * compute_rdp_per_squared_signal(honest_rows)
    return math.sqrt(np.max(compute_rdp_budget(epsilon, delta) / run_rdp))


def calibrate_noise_stddev(
    signal_norm: float, epsilon: float, delta: float, *, honest_rows: HonestRows, report_count: int
) -> float:
    """Return the noise on the counts at which `report_count` reports of `signal_norm` meet (epsilon, delta)."""
    # Rounds get different noise according to their loosest level. Their divergences add up only at a common
    # order, so the order must not depend on the signal: take the best one for a Gaussian.
    allowed = compute_rdp_budget(epsilon, delta)
    order = int(np.argmax(allowed / ORDERS))
    target = allowed[order] / (report_count * signal_norm**2)

    def meets_target(sigma: float) -> bool:
        return bool(compute_rdp_per_squared_signal(honest_rows, sigma)[order] <= target)

    # A Gaussian of variance v has kappa = order / (2 v), which gives a close first guess.
    row_variance = (honest_rows.biased_count + 1) * honest_rows.min_bit_variance + honest_rows.unbiased_count / 4
    guess = math.sqrt(max(ORDERS[order] / (2 * target) - row_variance, 0.25))
    low, high, step = guess / 2, guess, 1.02
    while high <= _MAX_NOISE_STDDEV and not meets_target(high):
        low, high, step = high, high * step, step**2
    if high > _MAX_NOISE_STDDEV:
        raise UserError(f"release_epsilon: {epsilon:g} is too far below the loosest level; raise it")
    while high > 1.005 * low:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if meets_target(middle) else (middle, high)
    return high


def _compute_count_contrast(honest_rows: HonestRows, up_count: int, down_count: int, sigma: float) -> Float64Array:
    """Return the contrast weights of a count of the unbiased rows, the noise, and bits at +/- `max_bias`."""
    # Convolve directly: an FFT would lose the tails, which decide the high orders.
    pmf = np.convolve(
        compute_binomial_pmf(up_count, 0.5 + honest_rows.max_bias)[1],
        compute_binomial_pmf(down_count, 0.5 - honest_rows.max_bias)[1],
    )
    if honest_rows.unbiased_count:
        pmf = np.convolve(pmf, compute_binomial_pmf(honest_rows.unbiased_count, 0.5)[1])
    if sigma:
        pmf = np.convolve(pmf, likelihood_contrast.compute_gaussian_pmf(sigma))
    return likelihood_contrast.compute_contrast_weights(pmf, truncation_count=4 if honest_rows.unbiased_count else 3)


def _list_worst_case_splits(honest_rows: HonestRows, sigma: float) -> list[tuple[int, int]]:
    """List pairs (bits at +max_bias, bits at -max_bias) such that every worst case contains one.

    Leaving bits out only removes noise, so one pair covers a block of splits. The blocks are as wide as
    they can be while giving up 1/64 of the variance. Splits past the middle mirror those before it.
    """
    biased_count = honest_rows.biased_count
    equivalent_rows = biased_count + honest_rows.unbiased_count + sigma**2 / honest_rows.min_bit_variance
    width = 1 + min(biased_count, int(equivalent_rows / _SPLIT_BLOCK_COUNT))
    return [(up, max(0, biased_count - (up + width - 1))) for up in range(0, biased_count // 2 + 1, width)]


@cache
def _compute_phi(max_bias: float, *, is_symmetric: bool = False) -> Float64Array:
    """Return phi_a(u), indexed by the direction of the divergence, the order and the contrast u.

    With `is_symmetric` it is psi_a(u), which holds only if the contrast is as often -u as u.
    """
    x, phi = 2 * max_bias * CONTRAST_GRID, np.empty((2, len(ORDERS), len(CONTRAST_GRID)))
    # One order at a time, since temporaries for all of them would take 20 MiB.
    for index, exponents in enumerate(np.stack([ORDERS, 1 - ORDERS], axis=1)[:, :, None]):
        with np.errstate(over="ignore"):
            plus, minus = renyi.compute_power_excess(exponents, x), renyi.compute_power_excess(exponents, -x)
            if is_symmetric:
                quadratic_term = exponents * (exponents - 1) / 2 * x**2 * (1 + ROUNDING_MARGIN)
                excess = np.maximum((plus + minus) / 2, quadratic_term)
            else:
                excess = np.maximum(plus, minus)
            phi[:, index] = np.minimum(excess / max_bias**2, _MAX_PHI)
    return phi
