"""Two shares of a round combine to a shuffled batch, and neither says anything by itself."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from shufflefl_mq.privacy.accounting.renyi import ORDERS
from shufflefl_mq.privacy.calibration import create_policy
from shufflefl_mq.privacy.mechanisms.bits.bounds import HonestRows, compute_rdp_per_squared_signal
from shufflefl_mq.privacy.mechanisms.bits.columns import add_column_counts
from shufflefl_mq.privacy.mechanisms.registry import get_accountant
from shufflefl_mq.privacy.plan import create_plan
from shufflefl_mq.privacy.policy import PrivacySettings
from shufflefl_mq.privacy.random.keystream import Keystream
from shufflefl_mq.privacy.secret_sharing import column_chunks
from shufflefl_mq.privacy.secret_sharing.column_chunks import combine_shares
from shufflefl_mq.privacy.secret_sharing.permutation import permute_columns
from shufflefl_mq.privacy.secret_sharing.share import generate_share_chunks
from tests.privacy.builders import make_mechanism, randomise_rows
from tests.privacy.test_shuffle import FALSE_ALARM, compute_uniformity_p_value
from tests.support.harness import make_small_run

SEED = bytes(range(32))
MAX_BIAS = 1 / 8


def permute_copy(rows, key=SEED):
    rows = rows.copy()
    permute_columns(rows, Keystream(key))
    return rows


def make_share(policy, rows, dummy_key, slots=None):
    slots = range(len(rows)) if slots is None else slots
    return list(generate_share_chunks(policy, SEED, dummy_key, slots, lambda _, columns: rows[list(slots), columns]))


def compute_counts(policy, rows, masks, slots=None):
    pairs = zip(make_share(policy, rows ^ masks, b"1" * 32), make_share(policy, masks, b"2" * 32, slots), strict=True)
    return np.concatenate([combine_shares(policy, *pair) for pair in pairs])


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.sampled_from([1, 2, 20, 64, 65, 384, 1000, 16_385, 100_000]), st.binary(min_size=32, max_size=32))
@pytest.mark.slow
def test_the_permutation_commutes_with_xor_and_keeps_every_count(height, key):
    first, second = np.random.default_rng(list(key)).integers(256, size=(2, height, 2 + 20_000 // height), dtype="u1")
    assert np.array_equal(permute_copy(first, key) ^ permute_copy(second, key), permute_copy(first ^ second, key))
    assert np.array_equal(*(np.unpackbits(rows, axis=1).sum(0) for rows in (first, permute_copy(first, key))))


def test_each_columns_permutation_is_uniform_and_independent_of_its_neighbours():
    # Two planes of bits encode each row's index, and the same key moves both alike.
    planes = [np.tile(np.uint8([[255 * (row >> bit & 1)] for row in range(4)]), 10_000) for bit in (0, 1)]
    low, high = (np.unpackbits(permute_copy(plane), axis=1) for plane in planes)
    indices = low + 2 * high
    # One word draws for the same bit of neighbouring bytes.
    by_bit = indices.reshape(4, -1, 8).transpose(0, 2, 1).reshape(4, -1)
    assert (
        min(compute_uniformity_p_value(columns, math.factorial(4)) for columns in (indices, by_bit)) > FALSE_ALARM / 6
    )


@pytest.mark.parametrize("height", [64, 300, 2100, 17_000])
def test_a_single_bit_lands_anywhere_in_a_tall_column(height):
    rows = np.zeros((height, 100), np.uint8)
    rows[0] = 255
    indices = np.unpackbits(permute_copy(rows), axis=1).argmax(axis=0)
    assert chisquare(np.bincount(indices * 4 // height)).pvalue > FALSE_ALARM


def test_a_share_is_the_same_on_any_number_of_threads(monkeypatch):
    for name, value in (("COLUMN_CHUNK_BYTES", 60), ("_BLOCK_BYTES", 1), ("_MIN_BLOCK_WIDTH", 50)):
        monkeypatch.setattr(column_chunks, name, value)
    policy = make_small_run(1000, clients=6, cohort=6, privacy={"cover": 2}).policy
    rows, shares = np.random.default_rng(0).integers(256, size=(6, policy.row_bytes), dtype=np.uint8), []
    for threads in (1, 3):
        monkeypatch.setattr("shufflefl_mq.privacy.secret_sharing.share.THREAD_COUNT", threads)
        shares.append(make_share(policy, rows, SEED, range(4)))
    assert shares[0] == shares[1]
    assert len(shares[0]) == column_chunks.count_column_chunks(policy) > 10


@pytest.mark.parametrize(("chunk_bytes", "block_width"), [(10**6, 1024), (60, 7), (1, 1)])
def test_the_shares_combine_to_the_rows_counts_for_any_chunk_size(chunk_bytes, block_width, monkeypatch):
    for name, value in (("COLUMN_CHUNK_BYTES", chunk_bytes), ("_BLOCK_BYTES", 1), ("_MIN_BLOCK_WIDTH", block_width)):
        monkeypatch.setattr(column_chunks, name, value)
    policy = make_mechanism(dimensions=500, trusted_shuffler=False).policy
    rows, masks = np.random.default_rng(0).integers(256, size=(2, policy.row_count, policy.row_bytes), dtype="u1")
    assert np.array_equal(compute_counts(policy, rows, masks), np.unpackbits(rows, axis=1).sum(0))


def test_an_empty_or_invalidated_slot_is_unbiased_bits_and_one_share_alone_is_uniform():
    policy = make_mechanism(dimensions=80_000, cohort=3, cover=2, trusted_shuffler=False).policy
    zeros = np.zeros((3, policy.row_bytes), np.uint8)
    histogram = np.bincount(compute_counts(policy, zeros, zeros, slots=[0, 2]))
    assert chisquare(histogram, np.array([1, 3, 3, 1]) / 8 * histogram.sum()).pvalue > FALSE_ALARM
    share = np.frombuffer(b"".join(make_share(policy, zeros, bytes(32))), np.uint8)
    assert chisquare(np.bincount(share, minlength=256)).pvalue > FALSE_ALARM


def test_a_missing_row_is_never_forwarded():
    policy = make_mechanism(trusted_shuffler=False).policy
    with pytest.raises(ValueError, match="3 slots"):
        next(generate_share_chunks(policy, SEED, SEED, range(3), lambda *_: np.zeros((2, policy.row_bytes), np.uint8)))


def test_no_pattern_that_a_shuffler_adds_costs_more_than_the_bound():
    """By exact enumeration: three rows, every pattern, and the other rows at each extreme bias."""
    orders = ORDERS[:200, None]
    for pattern, signs in itertools.product(itertools.product((0, 1), repeat=3), [(1, 1), (1, -1), (0, 1)]):

        def compute_count_pmf(bias, pattern=pattern, signs=signs):
            probabilities = np.zeros(4)
            for bits in itertools.product((0, 1), repeat=3):
                biases = (bias, *(MAX_BIAS * sign for sign in signs))
                ones = sum(bit ^ flip for bit, flip in zip(bits, pattern, strict=True))
                probabilities[ones] += math.prod(0.5 + (t if bit else -t) for bit, t in zip(bits, biases, strict=True))
            return probabilities

        for p, q in itertools.permutations((compute_count_pmf(MAX_BIAS), compute_count_pmf(0))):
            divergence = np.log((p * (p / q) ** (orders - 1)).sum(1)) / (orders[:, 0] - 1)
            assert (divergence <= compute_rdp_per_squared_signal(HonestRows(2))[:200] * MAX_BIAS**2).all()


def test_a_lowered_level_does_not_switch_the_central_noise_off(rng):
    mechanism = make_mechanism(dimensions=4000, release_epsilon=5, trusted_shuffler=False)
    counts = np.full(mechanism.policy.row_length, 10, np.uint8).tobytes()
    result = mechanism.aggregate_counts(counts, (20, 0, 0), rng)
    in_sums = result.update * 20 * mechanism.get_level_budgets()[0].signal_norm
    assert np.var(in_sums) == pytest.approx(
        mechanism.get_central_noise_stddev(2) ** 2, rel=0.14
    )  # Six standard errors.


def test_dummy_rows_leave_the_estimate_unbiased(rng):
    mechanism = make_mechanism(
        dimensions=1500, cohort=400, colluding="all", cover=1200, sample=1000, trusted_shuffler=False
    )
    update = np.resize([1, -1], 1500) * 0.9 / math.sqrt(1500)
    rows = randomise_rows(mechanism, update, [2] * 400, rng)
    counts = compute_counts(mechanism.policy, rows, np.zeros_like(rows))
    estimate = mechanism.aggregate_counts(counts.tobytes(), (0, 0, 400), rng).update
    assert estimate @ update / (update @ update) == pytest.approx(1, abs=0.1)  # Over five standard errors.


def make_policy(dimensions=10**6, cohort=1000, **privacy):
    return create_policy(PrivacySettings(**privacy), dimensions=dimensions, cohort=cohort, reports=40)


@pytest.mark.parametrize(("colluding", "cover"), [(0, 0), (100, 0), (500, 3000), ("all", 6992), (10**6, 6992)])
def test_the_default_cover_keeps_the_noise_of_collusion_within_seven_percent(colluding, cover):
    policy = make_policy(colluding=colluding)
    assert (policy.cover, policy.honest_row_count) == (
        cover,
        1000 + cover - min(999, 999 if colluding == "all" else colluding),
    )
    assert create_plan(policy).noise_over_signal <= 1.07 * create_plan(make_policy(colluding=0)).noise_over_signal


def test_the_default_cover_stops_where_the_signal_is_capped():
    options = {"dimensions": 100, "cohort": 5000, "colluding": "all", "epsilon": 8}
    policy = make_policy(**options)
    noise = [
        create_plan(make_policy(**options, cover=round(policy.cover * factor))).noise_over_signal
        for factor in (0.8, 1.25)
    ]
    assert 0 < policy.cover < 30_000
    assert create_plan(policy).noise_over_signal < min(noise)


@pytest.mark.parametrize(
    "privacy", [{}, {"trusted_shuffler": True}, {"mechanism": "laplace"}, {"batch_form": "counts"}]
)
def test_a_shuffler_is_shown_the_budget_only_when_there_are_two(privacy):
    policy = make_policy(dimensions=1000, cohort=100, **privacy)
    for level, budget in zip(create_plan(policy).levels, get_accountant(policy).get_level_budgets(), strict=True):
        assert level.shuffler_epsilon == (budget.local_epsilon if privacy else budget.epsilon)
        assert budget.epsilon < budget.local_epsilon


@pytest.mark.parametrize(("height", "width"), [(0, 2), (33, 2), (254, 5000), (8191, 64), (65_534, 2), (300_007, 2)])
def test_columns_are_counted_exactly_up_to_the_limit_of_the_dtype(height, width):
    rows = np.random.default_rng(0).integers(256, size=(height, width), dtype=np.uint8)
    rows[:, 0] = 255
    counts = np.ones(8 * width, np.min_scalar_type(height + 1))
    add_column_counts(counts, rows)
    assert np.array_equal(counts, 1 + np.unpackbits(rows, axis=1).sum(0))
