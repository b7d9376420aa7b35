"""From an operator's settings to a complete policy."""

import math
import secrets
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shufflefl_mq.errors import UserError
from shufflefl_mq.privacy.accounting.renyi import Float64Array
from shufflefl_mq.privacy.mechanisms.batch import count_data_bytes
from shufflefl_mq.privacy.mechanisms.bits.bounds import HonestRows, calibrate_signal_norm
from shufflefl_mq.privacy.mechanisms.registry import get_accountant
from shufflefl_mq.privacy.policy import (
    DEFAULT_CLIP_NORM,
    MAX_BATCH_BYTES,
    MAX_BIASES,
    MAX_ROWS,
    Policy,
    PrivacySettings,
    RunSize,
    get_max_padded_length,
)

_ERROR_SOURCE = "privacy"
_MIN_BLOCK_LENGTH = 1024
_MAX_PADDING_RATIO = 1.045
# By default a batch has this many rows for each colluding one, so colluding rows raise the noise by under 7%.
_ROWS_PER_COLLUDING_ROW = 8
_MAX_COHORT_WITH_DUMMIES = 9 * MAX_ROWS // 10
# A larger `max_bias` shortens the reports. It is taken only if no level's noise grows by more than this factor.
_MAX_NOISE_GROWTH = 1.02
# The sketch's length times a round's noise variance per value. Half of it cost a next-word model 2% of perplexity.
_SKETCH_LENGTH_FACTOR = 4
_MIN_DEFAULT_COMPRESSION = 2


class _BitsCandidate(NamedTuple):
    """One choice of `max_bias`, with the dummy count and each level's uncapped signal that follow from it."""

    max_bias: float
    dummy_count: int
    signal_norms: Float64Array


def create_policy(
    settings: PrivacySettings, *, dimensions: int, cohort: int, reports: int, aux_count: int = 0
) -> Policy:
    """Create the policy of one run, with a fresh public rotation. Raise `UserError` if `settings` cannot be met."""
    size = RunSize.parse({"dimensions": dimensions, "cohort": cohort, "reports": reports}, _ERROR_SOURCE)
    values = settings.model_dump(exclude={"top_share", "sketch_length"}) | size.model_dump()
    values |= {"trusted_shuffler": settings.has_one_shuffler}
    values |= {"gauges": aux_count} if aux_count else {"clip": settings.clip or DEFAULT_CLIP_NORM}
    if settings.top_share is not None:
        values["top_b"] = max(1, round(settings.top_share * size.dimensions))
    if settings.mechanism == "bits":
        # The decoder of a sketch needs the auxiliary statistics, for the reports' mean version.
        sketch_length = _choose_sketch_length(settings, size) if aux_count else None
        value_count = (sketch_length or size.dimensions) + aux_count
        max_bias, dummy_count, signals = _choose_bits_candidate(settings, size, value_count)
        values |= {"max_bias": max_bias, "cover": dummy_count, "sketch_length": sketch_length}
        values |= _choose_rotation(value_count, _count_spread_bits(signals[-1], max_bias))
    elif settings.cover is None:
        # Dummy rows cannot raise a `laplace` signal. They replace colluding rows, unless top-k prevents amplification.
        has_top_k = (values["top_b"] or size.dimensions) < size.dimensions
        colluding_count = settings.count_colluding_rows(size.cohort)
        values["cover"] = 0 if has_top_k else _limit_dummy_count(colluding_count, size.cohort)
    policy = Policy.parse(values, _ERROR_SOURCE)

    # Raise now any calibration error that would otherwise stop a worker during the run.
    accountant = get_accountant(policy)
    for budget in accountant.get_level_budgets():
        accountant.get_central_noise_stddev(budget.level)
    if policy.trusted_shuffler and count_data_bytes(policy) > MAX_BATCH_BYTES:
        raise UserError(f'{_ERROR_SOURCE}: a batch would exceed 2 GiB; remove sample, or use mechanism = "bits"')
    return policy


def _choose_sketch_length(settings: PrivacySettings, size: RunSize) -> int | None:
    """Return the length at which a sketch's error is small against the loosest level's noise, or None for no sketch."""
    if (length := settings.sketch_length) is not None:
        return None if length == "off" or length >= size.dimensions else length
    if size.dimensions < _MIN_DEFAULT_COMPRESSION * _MIN_BLOCK_LENGTH:
        return None
    max_bias, dummy_count, signals = _choose_bits_candidate(settings, size, size.dimensions)
    inverse_variance = (2 * size.cohort * signals[-1]) ** 2 / (size.cohort + dummy_count)
    # A row needs this many bits in any case, so a shorter sketch would only be repeated.
    min_length = max(_count_spread_bits(signals[-1], max_bias), _MIN_BLOCK_LENGTH)
    length = max(math.ceil(_SKETCH_LENGTH_FACTOR * inverse_variance), min_length)
    return length if _MIN_DEFAULT_COMPRESSION * length <= size.dimensions else None


def _choose_bits_candidate(settings: PrivacySettings, size: RunSize, value_count: int) -> _BitsCandidate:
    """Raise `max_bias` for as long as that saves padding and costs little noise."""

    def compute_noise(candidate: _BitsCandidate) -> Float64Array:
        signals = np.minimum(candidate.signal_norms, _compute_signal_cap(value_count, candidate.max_bias))
        return math.sqrt(size.cohort + candidate.dummy_count) / signals

    best = first = _build_bits_candidate(settings, size, value_count, MAX_BIASES[0])
    for max_bias in MAX_BIASES[1:]:
        spread_bit_count = _count_spread_bits(best.signal_norms[-1], best.max_bias)
        if spread_bit_count <= max(value_count, _MIN_BLOCK_LENGTH):
            break
        candidate = _build_bits_candidate(settings, size, value_count, max_bias)
        if not candidate.signal_norms.all() or any(compute_noise(candidate) > _MAX_NOISE_GROWTH * compute_noise(first)):
            break
        best = candidate
    return best


def _build_bits_candidate(
    settings: PrivacySettings, size: RunSize, value_count: int, max_bias: float
) -> _BitsCandidate:
    colluding_count = settings.count_colluding_rows(size.cohort)

    def calibrate_signals(dummy_count: int) -> Float64Array:
        honest_rows = HonestRows(size.cohort - 1 - colluding_count, dummy_count, max_bias)
        calibrate = partial(calibrate_signal_norm, honest_rows=honest_rows, report_count=size.reports)
        return np.array([calibrate(epsilon, settings.delta) for epsilon in settings.epsilon or ()])

    if (dummy_count := settings.cover) is None:
        # A round's noise grows as the square root of its row count, and a signal as that of the honest row count.
        # Once the signals are at their cap, more dummy rows only add noise.
        max_dummies = _limit_dummy_count(max(0, _ROWS_PER_COLLUDING_ROW * colluding_count - size.cohort), size.cohort)
        row_counts = size.cohort + np.arange(max_dummies + 1)
        growth = np.sqrt((row_counts - colluding_count) / (row_counts[-1] - colluding_count))
        cap = _compute_signal_cap(value_count, max_bias)
        signals = sum(np.minimum(growth * signal, cap) for signal in calibrate_signals(max_dummies))
        dummy_count = int(np.argmax(signals / np.sqrt(row_counts)))
    return _BitsCandidate(max_bias, dummy_count, calibrate_signals(dummy_count))


def _limit_dummy_count(dummy_count: int, cohort_size: int) -> int:
    """Reduce a default `cover` to what fits in a batch. Raise `UserError` if the cohort leaves almost no capacity."""
    if cohort_size + dummy_count > MAX_ROWS and cohort_size > _MAX_COHORT_WITH_DUMMIES:
        raise UserError(
            f"cohort: must be at most {_MAX_COHORT_WITH_DUMMIES:,}, so that cover rows fit in a batch of "
            f"{MAX_ROWS:,}; got {cohort_size:,}. Lower it, or set cover under [privacy]"
        )
    return min(dummy_count, MAX_ROWS - cohort_size)


def _compute_signal_cap(value_count: int, max_bias: float) -> float:
    return max_bias * math.sqrt(get_max_padded_length(value_count)) / 2


def _count_spread_bits(signal_norm: float, max_bias: float) -> int:
    """Count the bits over which a full-norm update has a typical bias of half of `max_bias`."""
    return math.ceil((2 * signal_norm / max_bias) ** 2)


def _choose_rotation(dimensions: int, spread_bit_count: int) -> dict[str, Any]:
    length = max(dimensions, min(spread_bit_count, get_max_padded_length(dimensions)))
    repeats = max(1, length // max(dimensions, _MIN_BLOCK_LENGTH))
    # Even an update that lies wholly in one block then has a typical bias of a quarter of the clamp.
    blocks = max(1, length // max(4 * spread_bit_count, _MIN_BLOCK_LENGTH))
    # Padding that raises no signal's cap only costs time, so a shorter length with factors of 5 is then better.
    block_length = _find_fft_length(length / repeats / blocks, min_prime=5 if spread_bit_count <= length else 2)
    return {
        "padded_dimensions": repeats * math.ceil(dimensions / block_length) * block_length,
        "block_length": block_length,
        "rotation_seed": secrets.token_hex(16),
    }


def _find_fft_length(min_length: float, min_prime: int) -> int:
    """Find a multiple of 8 just above `min_length`, with few prime factors above `min_prime` and little padding."""
    first = math.ceil(min_length / 8)
    last = max(first, math.floor(min_length * _MAX_PADDING_RATIO / 8))
    products = [1]
    for prime in (2, 3, 5, 7, 11):
        for product in products:
            if product * prime <= last:
                products.append(product * prime)
        if prime >= min_prime and (candidates := [product for product in products if product >= first]):
            return 8 * min(candidates)
    return 8 * first
