"""Integer noise with probability exactly proportional to exp(-y^2 / (2 sigma^2)).

Each draw rests on two decisions about -log(U), each for a uniform real U of its own. The first bits of U decide
nearly all of them in double precision, with a margin. The rest read more bits, in exact arithmetic, so no
rounding reaches the probabilities.
"""

import math
import operator
from collections.abc import Callable
from decimal import Context
from fractions import Fraction
from functools import partial

import numpy as np
from numpy.typing import NDArray

from shufflefl_mq.privacy.accounting.renyi import Float64Array
from shufflefl_mq.privacy.random.generator import SecureRandom

_DRAW_BATCH_SIZE = 12_000
_MAGNITUDE_BITS, _ACCEPTANCE_BITS, _WORD_BITS = 53, 32, 64
# A logarithm or an exponential, with the few operations around it, loses about 2^-50.
_ROUNDING_ERROR = 2.0**-45


def sample_discrete_gaussian(sigma: float, size: int, rng: SecureRandom) -> Float64Array:
    """Sample `size` integers by rejection from a discrete Laplace distribution of scale about `sigma`."""
    scale = math.floor(sigma) + 1
    noise = np.empty(size)
    filled = 0
    while filled < size:
        draw_count = min(size - filled, _DRAW_BATCH_SIZE)
        magnitudes = _sample_magnitudes(scale, draw_count, rng)
        signs = rng.draw_words(np.int8, draw_count)
        is_second_zero = (signs < 0) & (magnitudes == 0)
        is_accepted = _sample_acceptance(magnitudes, sigma, scale, rng) & ~is_second_zero
        accepted = np.copysign(magnitudes, signs).compress(is_accepted)
        noise[filled : filled + accepted.size] = accepted
        filled += accepted.size
    return noise


def _sample_magnitudes(scale: int, size: int, rng: SecureRandom) -> Float64Array:
    """Sample integers m >= 0 with probability proportional to exp(-m / scale)."""
    prefixes = (rng.draw_words(np.uint64, size) >> np.uint64(_WORD_BITS - _MAGNITUDE_BITS)).view(np.int64)
    lower = -scale * np.log((prefixes + 1) * 2.0**-_MAGNITUDE_BITS)
    rounding = _ROUNDING_ERROR * (scale + lower)
    with np.errstate(divide="ignore"):
        # The unread bits add at most log(1 + 1 / prefix), and any amount when the prefix is 0.
        upper = lower + rounding + float(scale) / prefixes
    magnitudes: Float64Array = np.floor(lower - rounding)
    for index in np.flatnonzero(upper >= magnitudes + 1):
        prefix = int(prefixes[index])
        magnitudes[index] = _decide_exactly(lambda value: math.floor(scale * value), prefix, _MAGNITUDE_BITS, rng)
    return magnitudes


def _sample_acceptance(magnitudes: Float64Array, sigma: float, scale: int, rng: SecureRandom) -> NDArray[np.bool_]:
    """True with probability exp(-penalty), the ratio of the two densities up to a constant factor."""
    probabilities = np.exp((magnitudes - sigma**2 / scale) ** 2 * (-0.5 / sigma**2))
    prefixes = rng.draw_words(np.uint32, len(magnitudes))
    gaps = probabilities - prefixes * 2.0**-_ACCEPTANCE_BITS
    accepts: NDArray[np.bool_] = gaps > 0
    variance = Fraction(sigma) ** 2
    for index in np.flatnonzero(np.abs(gaps) <= 2.0**-_ACCEPTANCE_BITS + _ROUNDING_ERROR):
        penalty = (int(magnitudes[index]) - variance / scale) ** 2 / (2 * variance)
        accepts[index] = _decide_exactly(partial(operator.le, penalty), int(prefixes[index]), _ACCEPTANCE_BITS, rng)
    return accepts


def _decide_exactly(decide: Callable[[Fraction], int], prefix: int, bit_count: int, rng: SecureRandom) -> int:
    """Evaluate a monotone function of -log(U), extending U's `bit_count`-bit `prefix` until the result is certain."""
    while True:
        prefix, bit_count = prefix << _WORD_BITS | int(rng.draw_words(np.uint64, 1)[0]), bit_count + _WORD_BITS
        if prefix:
            # That many digits hold the quotient exactly, and `ln` is correctly rounded.
            context = Context(prec=bit_count)
            logarithm = context.ln(context.divide(prefix, 1 << bit_count))
            lower = -Fraction(context.next_plus(logarithm)) - Fraction(1, prefix)
            if (decision := decide(lower)) == decide(-Fraction(context.next_minus(logarithm))):
                return decision
