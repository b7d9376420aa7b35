"""Dummy rows as unbiased bits: the accountant's bound, the partial permutation, and the runs that predate both."""

import hashlib
import itertools
import json
import math
from collections import Counter

import mpmath
import numpy as np
import pytest
from dp_accounting.pld.privacy_loss_distribution import from_two_probability_mass_functions
from scipy.stats import binom, chisquare

from shufflefl_mq.errors import UserError
from shufflefl_mq.privacy.accounting.renyi import ORDERS, compute_replacement_epsilon, convert_rdp_to_epsilon
from shufflefl_mq.privacy.calibration import create_policy
from shufflefl_mq.privacy.mechanisms.bits.bounds import HonestRows, compute_rdp_per_squared_signal
from shufflefl_mq.privacy.mechanisms.registry import get_accountant
from shufflefl_mq.privacy.plan import create_plan
from shufflefl_mq.privacy.policy import AUX_STATISTIC_COUNT, MAX_BIASES, Policy, PrivacySettings
from shufflefl_mq.privacy.random.keystream import Keystream
from shufflefl_mq.privacy.secret_sharing.permutation import permute_columns
from shufflefl_mq.privacy.secret_sharing.share import generate_share_chunks
from tests.privacy.builders import make_mechanism
from tests.support.harness import make_small_run

FALSE_ALARM = 1e-6
ORDER_INDICES = [0, 80, 120, 127, 135, 148, 160, 185, 200, 240]


def make_default_policy(dimensions=650, cohort=300, **privacy):
    settings = PrivacySettings(**privacy)
    return create_policy(settings, dimensions=dimensions, cohort=cohort, reports=40, aux_count=AUX_STATISTIC_COUNT)


def add_bit(masses, bias):
    """The distribution of a count after one more independent bit."""
    one = mpmath.mpf(1) / 2 + bias
    return [(1 - one) * current + one * previous for current, previous in zip([*masses, 0], [0, *masses], strict=True)]


def compute_exact_divergences(unbiased_count, other_biases, bias):
    """The larger direction at each of ORDER_INDICES, from the definition, with 50 digits and no truncation."""
    with mpmath.workdps(50):
        pmf = [mpmath.ldexp(math.comb(unbiased_count, ones), -unbiased_count) for ones in range(unbiased_count + 1)]
        for other_bias in other_biases:
            pmf = add_bit(pmf, other_bias)
        null = add_bit(pmf, 0)
        ratios = [mass / null_mass for mass, null_mass in zip(add_bit(pmf, bias), null, strict=True)]

        def compute_log_moment(exponent):
            return mpmath.log(mpmath.fdot(null, [ratio**exponent for ratio in ratios]))

        orders = map(mpmath.mpf, ORDERS[ORDER_INDICES])
        return np.array([float(max(map(compute_log_moment, (order, 1 - order))) / (order - 1)) for order in orders])


@pytest.mark.parametrize("max_bias", MAX_BIASES)
@pytest.mark.parametrize(("unbiased_count", "biased_count"), [(0, 0), (0, 3), (1, 0), (6, 0), (3, 4), (40, 2)])
def test_the_bound_is_never_below_the_exact_divergence(unbiased_count, biased_count, max_bias):
    """A dishonest shuffler's flips change signs of biases, and an invalidated or empty slot has a bias of 0."""
    bound = compute_rdp_per_squared_signal(HonestRows(biased_count, unbiased_count, max_bias))
    assert np.isfinite(bound).all()
    for other_biases in itertools.combinations_with_replacement((-max_bias, 0, max_bias), biased_count):
        for bias in (max_bias, -max_bias, 2**-12):
            exact = compute_exact_divergences(unbiased_count, other_biases, bias)
            assert np.all(exact <= bound[ORDER_INDICES] * bias**2)


@pytest.mark.slow
@pytest.mark.parametrize("max_bias", [MAX_BIASES[0], MAX_BIASES[-1]])
def test_the_bound_for_the_default_cover_is_within_a_thousandth_of_the_exact_divergence(max_bias):
    exact = compute_exact_divergences(2092, (), max_bias)
    ratios = compute_rdp_per_squared_signal(HonestRows(0, 2092, max_bias))[ORDER_INDICES] * max_bias**2 / exact
    assert ratios.min() >= 1
    assert ratios[ORDERS[ORDER_INDICES] < 3].max() < 1.001


@pytest.mark.parametrize("cohort", [5, 300])
def test_a_default_run_composed_by_dp_accounting_is_within_its_claims(cohort):
    policy = make_default_policy(cohort=cohort)
    level = create_plan(policy).levels[1]
    bit_count = math.ceil((level.signal / policy.max_bias) ** 2)
    bias, pmf = (
        level.signal / math.sqrt(bit_count),
        binom.pmf(np.arange(policy.cover + 1), policy.cover, 0.5),
    )

    def compute_epsilon(*biases):
        counts = (np.convolve(pmf[pmf > 1e-200], [0.5 - bias_value, 0.5 + bias_value]) for bias_value in biases)
        losses = from_two_probability_mass_functions(
            *(dict(enumerate(np.log(masses))) for masses in counts), value_discretization_interval=5e-5
        )
        return losses.self_compose(40 * bit_count).get_epsilon_for_delta(1e-5)

    assert 0.85 * level.epsilon < compute_epsilon(bias, 0) <= level.epsilon == 4
    assert 0.85 * level.replacement_epsilon < compute_epsilon(bias, -bias) <= level.replacement_epsilon


@pytest.mark.parametrize("mu", [0.1, 1, 6])
def test_the_replacement_epsilon_of_a_gaussian_is_that_of_twice_the_sensitivity(mu):
    expected = convert_rdp_to_epsilon(ORDERS * (2 * mu) ** 2 / 2, 1e-5)
    assert compute_replacement_epsilon(ORDERS * mu**2 / 2, 1e-5) == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("dimensions", [20, 650, 10**6])
def test_the_default_holds_against_all_clients_at_under_1_15_times_a_trusted_servers_noise(dimensions):
    policy = make_default_policy(dimensions)
    assert (policy.colluding, policy.honest_row_count) == ("all", policy.cover + 1)
    assert create_plan(policy).levels[1].noise_ratio < 1.15
    assert policy.row_bytes <= 1.05 * make_default_policy(dimensions, colluding=0).row_bytes


@pytest.mark.slow
def test_the_default_cover_stops_at_the_row_limit():
    assert make_default_policy(10**6, 500_000, epsilon=4).row_count == 1_000_000
    with pytest.raises(UserError, match="cohort: must be at most 900,000"):
        make_default_policy(cohort=10**6)
    assert make_default_policy(cohort=10**6, colluding=0).cover == 0


@pytest.mark.parametrize(("options", "cover"), [({}, 99), ({"top_share": 0.2}, 0), ({"cover": 5}, 5)])
def test_the_cover_of_laplace_replaces_the_colluding_rows_unless_top_k_prevents_amplification(options, cover):
    settings = PrivacySettings(mechanism="laplace", **options)
    assert create_policy(settings, dimensions=50, cohort=100, reports=4).cover == cover


@pytest.mark.parametrize(("sample", "honest_counts"), [(3, (0, 0)), (8, (3, 0)), (25, (5, 15))])
def test_a_sample_is_accounted_with_as_few_unbiased_rows_as_it_can_hold(sample, honest_counts):
    mechanism = make_mechanism(cohort=10, colluding=4, cover=30, sample=sample, epsilon=8, release_epsilon=2)
    honest_rows, sigma = HonestRows(*honest_counts, mechanism.policy.max_bias), mechanism.get_central_noise_stddev(0)
    sufficient, insufficient = (
        convert_rdp_to_epsilon(
            10
            * mechanism.get_level_budgets()[0].signal_norm ** 2
            * compute_rdp_per_squared_signal(honest_rows, factor * sigma),
            1e-5,
        )
        for factor in (1, 0.98)
    )
    assert sufficient <= 2 < insufficient


def test_by_exact_enumeration_skipping_the_covers_steps_leaves_a_column_exchangeable():
    """Three dummy bits and two slots, with every swap index of the two steps that remain."""
    for slot_bits in itertools.product((0, 1), repeat=2):
        frequencies = Counter()
        for *column, first_index, second_index in itertools.product(*[(0, 1)] * 3, range(4), range(5)):
            column += slot_bits
            for row, index in ((3, first_index), (4, second_index)):
                column[row], column[index] = column[index], column[row]
            frequencies[tuple(column)] += 1
        for column, frequency in frequencies.items():
            ones = sum(column)
            assert frequency * math.comb(5, ones) == 20 * math.comb(3, ones - sum(slot_bits))


@pytest.mark.parametrize("slots", [[0, 1, 2], [0, 2], []], ids=["full", "one invalidated", "empty"])
def test_the_analyzers_column_is_a_uniform_arrangement_of_its_count(slots):
    policy = make_mechanism(dimensions=80_000, cohort=3, colluding="all", cover=3, trusted_shuffler=False).policy
    rows = np.repeat(np.uint8([[255], [0], [255]]), policy.row_bytes, axis=1)
    masks = np.random.default_rng(0).integers(256, size=rows.shape, dtype=np.uint8)

    def make_share(stored_rows, indices, dummy_key):
        (chunk,) = generate_share_chunks(policy, bytes(32), dummy_key, indices, lambda *_: stored_rows[indices])
        return np.frombuffer(chunk, np.uint8).reshape(policy.row_count, -1)

    batch = make_share(rows ^ masks, [0, 1, 2], b"1" * 32) ^ make_share(masks, slots, b"2" * 32)
    observed = np.bincount(2 ** np.arange(6) @ np.unpackbits(batch, axis=1), minlength=64)
    ones = np.bitwise_count(np.arange(64)).astype(int)
    real_ones = int(np.count_nonzero(rows[slots, 0]))
    masses = binom.pmf(ones - real_ones, 6 - len(slots), 0.5) / [math.comb(6, count) for count in ones]
    assert not observed[masses == 0].any()
    assert chisquare(observed[masses > 0], masses[masses > 0] * observed.sum()).pvalue > FALSE_ALARM


@pytest.mark.parametrize("height", [64, 300, 2392, 40_000])
def test_a_slots_bit_lands_anywhere_among_the_cover(height):
    cover, rows = 7 * height // 8, np.zeros((height, 60), np.uint8)
    rows[cover] = 255
    permute_columns(rows, Keystream(bytes(32)), cover)
    indices = np.unpackbits(rows, axis=1).argmax(axis=0)
    assert (
        chisquare(
            np.bincount(indices * 8 // height, minlength=8),
            np.bincount(np.arange(height) * 8 // height) * 480 / height,
        ).pvalue
        > FALSE_ALARM
    )


# Computed by the code of wire version 2: cohort, cover, a share's hash, the signals and the central noise.
STORED_RUNS = [
    (
        30,
        118,
        "aad4e8e02bddf9baf8c256dc5c0eb8a2",
        [0.35907977031373034, 0.6854181717886132, 1.2629353382360864],
        11.130429945281708,
    ),
    (
        300,
        1179,
        "82e9e62c68d12422b89c6079d4f656ea",
        [1.186501567444908, 2.2216637113968103, 4.051327550982771],
        35.15968694449876,
    ),
    (
        40,
        0,
        "ba9bea587be12e43e30973e08ffb1910",
        [0.1974068990860961, 0.3850614068117904, 0.717427958174975],
        6.448289344983095,
    ),
]


@pytest.mark.parametrize(("cohort", "cover", "share_hash", "signals", "release_sigma"), STORED_RUNS)
def test_a_policy_without_max_bias_keeps_its_share_and_its_signals(cohort, cover, share_hash, signals, release_sigma):
    policy = Policy(
        dimensions=650,
        gauges=85,
        cohort=cohort,
        reports=40,
        epsilon=(2, 4, 8),
        cover=cover,
        trusted_shuffler=False,
        padded_dimensions=4608,
        block_length=768,
        rotation_seed="0" * 32,
        release_epsilon=3,
        **({"colluding": "all"} if cover else {}),
    )
    rows = np.frombuffer(hashlib.shake_256(b"rows").digest(3 * 576), np.uint8).reshape(3, -1)
    share = b"".join(generate_share_chunks(policy, bytes(32), b"c" * 32, [0, 2, 5], lambda _, block: rows[:, block]))
    assert hashlib.sha256(share).hexdigest()[:32] == share_hash
    accountant = get_accountant(policy)
    assert [budget.signal_norm for budget in accountant.get_level_budgets()] == pytest.approx(signals, rel=1e-12)
    assert accountant.get_central_noise_stddev(2) == pytest.approx(release_sigma, rel=1e-12)


@pytest.mark.parametrize(
    ("wire_version", "max_bias", "message"), [(2, 0.125, "needs wire_version 3"), (3, 0.5, "must be one of")]
)
def test_a_run_with_an_invalid_max_bias_is_rejected(wire_version, max_bias, message):
    run = make_small_run()
    policy = json.loads(run.text)["policy"] | {"max_bias": max_bias}
    with pytest.raises(ValueError, match=f"max_bias: {message}"):
        run.model_copy(update={"wire_version": wire_version, "policy": policy})
