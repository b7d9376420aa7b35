"""Clipping an update and converting it to bit biases. This enforces the two bounds that the `bits` proof needs."""

import numpy as np
from numpy.typing import NDArray

from shufflefl_mq.privacy.accounting.renyi import Float64Array
from shufflefl_mq.privacy.random.generator import SecureRandom
from shufflefl_mq.privacy.slices import CACHE_VALUES, iter_slices
lazy from shufflefl_mq.privacy.mechanisms.bits.rotation import Rotation

BIAS_SCALE = 2**32
"""A bit with integer bias T is 1 with probability exactly 1/2 + T / BIAS_SCALE."""

# In single precision and in any order, a sum of 1,024 squares is off by a factor of at most 1 + 2^-13, and
# so its root by 1 + 2^-14. The margin covers that, and the two roundings of the scaling after it.
_SUM_BLOCK_LENGTH = 1024
_NORM_MARGIN = 1 + 2.0**-13


def compute_bit_biases(
    updates: NDArray[np.float32], signal_norms: Float64Array, clip_norm: float, rotation: Rotation, max_bias: float
) -> NDArray[np.int32]:
    """Clip each update, and return its biases T: |T_j| <= max_bias and |T|_2 <= signal_norm, times `BIAS_SCALE`.

    The norm is measured after the rotation, so both bounds hold whatever the rotation does.
    """
    with np.errstate(all="ignore"):
        rotated = rotation.apply(updates)
        norms = _compute_norms(rotated)
        for row in np.flatnonzero(~np.isfinite(norms)):
            rotated[row] = rotation.apply(_scale_to_clip_norm(updates[row], clip_norm)[None])
            norms[row] = _compute_norms(rotated[row, None])[0]
    # L2 clipping: a norm above `clip_norm` is scaled down to it.
    scales = (signal_norms * BIAS_SCALE / (np.maximum(norms, clip_norm) * _NORM_MARGIN)).astype(np.float32)
    biases = rotated.view(np.int32)
    clamp = np.float32(max_bias * BIAS_SCALE)  # Exact for every value in MAX_BIASES.
    for columns in iter_slices(rotated.shape[1], CACHE_VALUES):
        scaled = rotated[:, columns] * scales[:, None]
        # The cast truncates toward zero, so rounding never adds signal.
        biases[:, columns] = scaled.clip(-clamp, clamp, out=scaled)
    return biases


def sample_bernoulli_bits(biases: NDArray[np.int32], rng: SecureRandom, repeat_count: int = 1) -> NDArray[np.uint8]:
    """Sample `repeat_count` independent bits per bias, and pack each row with its most significant bit first."""
    bits = np.empty((len(biases), repeat_count, biases.shape[1]), np.bool_)
    for columns in iter_slices(biases.shape[1], CACHE_VALUES):
        chunk = biases[:, columns]
        for copy in range(repeat_count):
            np.less(rng.draw_words(np.int32, *chunk.shape), chunk, out=bits[:, copy, columns])
    return np.packbits(bits.reshape(len(biases), -1), axis=1)


def _compute_norms(rows: NDArray[np.float32]) -> Float64Array:
    block_count = rows.shape[1] // _SUM_BLOCK_LENGTH
    head = rows[:, : block_count * _SUM_BLOCK_LENGTH].reshape(len(rows), block_count, _SUM_BLOCK_LENGTH)
    tail = rows[:, block_count * _SUM_BLOCK_LENGTH :]
    norms: Float64Array = np.sqrt(np.vecdot(head, head).sum(axis=1, dtype=np.float64) + np.vecdot(tail, tail))
    return norms


def _scale_to_clip_norm(update: NDArray[np.float32], clip_norm: float) -> NDArray[np.float32]:
    """Rescale an update whose norm overflowed, keeping its direction. A non-finite update becomes zero."""
    max_magnitude = np.abs(update).max()
    if not np.isfinite(max_magnitude):
        return np.zeros_like(update)
    scaled: NDArray[np.float32] = update / max_magnitude * np.float32(clip_norm)
    return scaled
