"""Renyi divergence curves, and their conversion to (epsilon, delta). A curve has one value per order."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

type Float64Array = NDArray[np.float64]

ORDERS: Float64Array = 1 + np.geomspace(1e-3, 1e3, 241)

# Far more than double precision loses in any sum here, and negligible in any reported epsilon.
ROUNDING_MARGIN = 1e-6


def convert_rdp_to_epsilon(rdp: Float64Array, delta: float) -> float:
    """Return the epsilon at `delta` of a mechanism whose divergence is at most `rdp`, in both directions."""
    return float(np.min(rdp + _get_conversion_offset(delta)))


def compute_replacement_epsilon(rdp: Float64Array, delta: float) -> float:
    """Return the epsilon at `delta` between two inputs that are each within `rdp` of a third, in both directions.

    It applies the weak triangle inequality (Mironov, 2017, Proposition 11) to every pair of orders.
    """
    first, second = ORDERS[:, None], ORDERS[None, :]
    order_excess = (first - 1) * (second - 1) / (first + second - 1)
    orders = 1 + order_excess
    divergence = orders * (1 - 1 / first) / order_excess * rdp[:, None] + rdp[None, :]
    return float(np.min(divergence + _compute_conversion_offset(orders, delta))) * (1 + ROUNDING_MARGIN)


def compute_rdp_budget(epsilon: float, delta: float) -> Float64Array:
    """Return the largest divergence that meets (epsilon, delta), at each order. Meeting any one order is enough."""
    return np.maximum(epsilon - _get_conversion_offset(delta), 0) * (1 - ROUNDING_MARGIN)


def compute_power_excess(exponent: Float64Array, x: Float64Array) -> Float64Array:
    """Return `(1 + x)^exponent - 1 - exponent * x`, rounded up, which keeps divergences near zero accurate."""
    with np.errstate(over="ignore"):
        power = np.expm1(exponent * np.log1p(x))
    linear = exponent * x
    cancellation = 2e-15 * np.abs(linear)
    excess: Float64Array = (power - linear + cancellation) * (1 + ROUNDING_MARGIN)
    return excess


@lru_cache(maxsize=16)
def _get_conversion_offset(delta: float) -> Float64Array:
    return _compute_conversion_offset(ORDERS, delta)


def _compute_conversion_offset(orders: Float64Array, delta: float) -> Float64Array:
    # The conversion that dp_accounting uses. It is clamped at 0, so that every report increases epsilon.
    offset: Float64Array = np.maximum(np.log1p(-1 / orders) - np.log(delta * orders) / (orders - 1), 0)
    return offset
