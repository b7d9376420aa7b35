"""Fits the preconditioner: it damps the input directions along which updates oscillate, as Shor's r-algorithm does."""

import numpy as np

from shufflefl_mq.protocol.layout import Layout, Weights
from shufflefl_mq.protocol.messages.factors import MAX_RANK, decode_factors, encode_factors, split_layers
from shufflefl_mq.protocol.messages.framing import MAX_FACTOR_BYTES

_POWER_ITERATION_COUNT = 4
_DAMPING = 4  # One oscillation divides the gain along its direction by this.
_MIN_ROW_NORM, _MAX_ROW_NORM = 0.5, 1e3  # A smaller row changes little, and a larger one exceeds single precision.


def update_factors(
    layout: Layout, encoded_factors: bytes, update: Weights, previous: Weights, noise_stddev: float
) -> tuple[bytes, float]:
    """Damp each layer along its dominant change from `previous` to `update`, if the two have opposite signs there.

    Both are preconditioned to the power 0.5. Also return the fraction of the squared change that was damped.
    """
    factors, damped_fraction = decode_factors(layout, encoded_factors), 0.0
    difference = update - previous
    layers = (split_layers(layout, vector) for vector in (difference, update))
    for index, (change_parts, update_parts) in enumerate(zip(*layers, strict=True)):
        change = np.hstack(change_parts)
        direction = change[np.einsum("ij,ij->i", change, change).argmax()]
        for _ in range(_POWER_ITERATION_COUNT if min(change.shape) > 1 else 0):
            direction = change @ (direction / (np.linalg.norm(direction) or 1)) @ change
        direction = direction / (np.linalg.norm(direction) or 1)
        amplitudes = np.dot(change, direction)
        # The expected largest singular value of a difference of two noise matrices, plus one standard deviation.
        if (amplitude := np.linalg.norm(amplitudes)) <= noise_stddev * 2**0.5 * (np.sqrt(change.shape).sum() + 1):
            continue
        projections = np.dot(np.hstack(update_parts), direction)
        if projections @ (projections - amplitudes) >= 0:
            continue
        factor, row = factors[index], amplitudes @ change / amplitude**2
        eigenvalues = np.vecdot(factor, factor)
        row += row @ factor.T * ((np.sqrt(1 + eigenvalues) - 1) / eigenvalues) @ factor  # Undo the preconditioner.
        _, norms, basis = np.linalg.svd(np.vstack([factor, (_DAMPING - 1) ** 0.5 * row]), full_matrices=False)
        rows = (norms.clip(max=_MAX_ROW_NORM)[:, None] * basis)[norms > _MIN_ROW_NORM]
        factors[index] = rows[:MAX_RANK]
        if len(encoded := encode_factors(factors)) > MAX_FACTOR_BYTES:
            factors[index] = factor
        else:
            encoded_factors, damped_fraction = encoded, damped_fraction + amplitude**2 / (difference @ difference)
    return encoded_factors, float(damped_fraction)
