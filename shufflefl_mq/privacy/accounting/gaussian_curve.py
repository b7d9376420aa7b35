"""The exact (epsilon, delta) of a Gaussian mechanism whose two means are mu standard deviations apart.

It is a reference for the plan, the audit and `compare`'s baselines. No guarantee depends on it.
"""

import math
from bisect import bisect
from collections.abc import Callable

from scipy.special import log_ndtr

_EXPONENTS = range(-35 << 44, 35 << 44)  # In units of 2**-44.


def compute_gaussian_mu(epsilon: float, delta: float) -> float:
    """Return the mu at which a Gaussian mechanism exactly meets (epsilon, delta)."""
    return _find_root(lambda mu: _compute_delta(mu, epsilon) - delta)


def compute_gaussian_epsilon(mu: float, delta: float) -> float:
    """Return the epsilon at `delta` of the Gaussian mechanism with `mu`."""
    if mu <= 0 or _compute_delta(mu, 0) <= delta:
        return 0.0
    return _find_root(lambda epsilon: delta - _compute_delta(mu, epsilon))


def _compute_delta(mu: float, epsilon: float) -> float:
    first = log_ndtr(mu / 2 - epsilon / mu)
    second = epsilon + log_ndtr(-mu / 2 - epsilon / mu)
    return math.exp(first) - math.exp(min(first, second))


def _find_root(increasing_function: Callable[[float], float]) -> float:
    """Bisect on a logarithmic scale, within 1e-15 to 1e15. `scipy.optimize` would slow every start-up."""
    index = bisect(_EXPONENTS, 0.0, key=lambda exponent: increasing_function(math.exp(exponent / 2**44)))
    return math.exp((_EXPONENTS.start + index) / 2**44)
