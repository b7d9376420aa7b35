import cmath
import hashlib
import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.stats import binomtest, chi2

from shufflefl_mq.privacy.mechanisms.bits.biases import BIAS_SCALE, compute_bit_biases, sample_bernoulli_bits
from shufflefl_mq.privacy.mechanisms.bits.rotation import Rotation
from shufflefl_mq.privacy.policy import MAX_BIASES
from shufflefl_mq.privacy.random.generator import SecureRandom
from tests.privacy.builders import SEED, Mechanism, make_mechanism, randomise_rows

FALSE_ALARM = 1e-6
MAX_BIAS = MAX_BIASES[0]


def compute_row_biases(mechanism, updates, budgets):
    """Return the bias of every bit in each row."""
    return np.tile(mechanism.compute_biases(updates, budgets), mechanism.policy.repeat_count)


def assert_within_bounds(biases, signal, max_bias=MAX_BIAS):
    exact = biases.astype(object)
    assert max(abs(exact)) <= max_bias * BIAS_SCALE
    assert exact @ exact <= (signal * BIAS_SCALE) ** 2


@settings(derandomize=True, max_examples=200, deadline=None)
@given(arrays(np.float32, (3, 40), elements=st.floats(width=32)), st.sampled_from([1e-9, 0.3, 1e9]))
@pytest.mark.slow
def test_no_update_exceeds_its_signal_or_the_clamp(updates, clip):
    mechanism = make_mechanism(dimensions=40, clip=clip)
    for biases, budget in zip(
        compute_row_biases(mechanism, updates, mechanism.get_level_budgets()),
        mechanism.get_level_budgets(),
        strict=True,
    ):
        assert_within_bounds(biases, budget.signal_norm)


@pytest.mark.parametrize("max_bias", MAX_BIASES)
def test_the_randomiser_clamps_at_the_policys_max_bias_and_samples_that_bias(max_bias, rng):
    mechanism = Mechanism(make_mechanism(cohort=3000).policy.model_copy(update={"max_bias": max_bias}))
    spike = np.eye(1, mechanism.policy.rotated_length, dtype=np.float32)
    update = Rotation.from_policy(mechanism.policy).apply_inverse(np.tile(spike, mechanism.policy.repeat_count))[:, :64]
    budget = replace(mechanism.get_level_budgets()[-1], signal_norm=1e3)
    biases = compute_row_biases(mechanism, update, [budget])[0]
    assert np.abs(biases).max() == max_bias * BIAS_SCALE
    bits = np.unpackbits(mechanism.randomise(np.tile(update, (50, 1)), [budget] * 50, rng), axis=1)
    clamped_bits = bits[:, biases == max_bias * BIAS_SCALE]
    assert binomtest(int(clamped_bits.sum()), clamped_bits.size, 0.5 + max_bias).pvalue > FALSE_ALARM


@pytest.mark.parametrize("dimensions", [9, 735, 1301, 7935, 70_001])
def test_a_rows_biases_do_not_depend_on_the_other_rows_of_the_call(dimensions):
    mechanism = make_mechanism(dimensions=dimensions)
    updates = np.random.default_rng(0).normal(size=(11, dimensions)).astype(np.float32)
    budgets = [mechanism.get_level_budgets()[-1]] * len(updates)
    expected = np.vstack([mechanism.compute_biases(update[None], budgets[:1]) for update in updates])
    for row_slice in (slice(0, 11), slice(1, 9), slice(3, 6)):
        assert np.array_equal(mechanism.compute_biases(updates[row_slice], budgets[row_slice]), expected[row_slice])


class NonOrthogonalMap:
    def apply(self, updates):
        return updates * np.float32(7)


@pytest.mark.parametrize("length", [1, 1023, 70_001])
def test_the_bounds_hold_whatever_the_rotation_does(length):
    updates = np.stack([np.full(length, 1.1), np.random.default_rng(0).normal(size=length) ** 5])
    for biases in compute_bit_biases(
        updates.astype(np.float32), np.array([0.1, 0.1]), 1.0, NonOrthogonalMap(), MAX_BIAS
    ):
        assert_within_bounds(biases, 0.1)


@pytest.mark.parametrize("size", [1e-3, 1, 1e6, 3e38])
def test_long_updates_keep_their_direction_at_the_clip_norm(size):
    mechanism = make_mechanism(dimensions=5000, clip=1e-3)
    direction = np.random.default_rng(0).uniform(-1, 1, 5000)
    budget = mechanism.get_level_budgets()[0]
    (biases,) = compute_row_biases(mechanism, (size * direction[None]).astype(np.float32), [budget])
    decoded = mechanism.rotation.apply_inverse((biases / BIAS_SCALE / budget.signal_norm).astype(np.float32))[:5000]
    assert decoded == pytest.approx(direction / np.linalg.norm(direction), abs=1e-5)


@pytest.mark.parametrize("dimensions", [10, 650, 7850])
def test_a_repeated_row_keeps_the_bounds_and_decodes_to_its_update(dimensions):
    mechanism = make_mechanism(dimensions=dimensions, cohort=10_000, clip=1)
    assert mechanism.policy.row_length >= 4 * mechanism.policy.rotated_length
    update = np.random.default_rng(0).normal(size=dimensions).astype(np.float32)
    for budget in mechanism.get_level_budgets():
        (biases,) = compute_row_biases(mechanism, update[None], [budget])
        assert_within_bounds(biases, budget.signal_norm, mechanism.policy.max_bias)
        decoded = mechanism.rotation.apply_inverse((biases / BIAS_SCALE / budget.signal_norm).astype(np.float32))[
            :dimensions
        ]
        assert decoded @ update / np.linalg.norm(update) > 0.94  # These signals are capped, so the clamp takes 5%.


@pytest.mark.parametrize("support", [slice(0, 1), slice(-1, None), slice(500, 600), slice(None, None, 784)])
@pytest.mark.parametrize("cohort", [20, 1000])
def test_concentrated_updates_lose_little_to_the_clamp(support, cohort):
    mechanism = make_mechanism(dimensions=100_003, cohort=cohort)
    update = np.zeros((1, 100_003), np.float32)
    update[0, support] = 5
    budget = mechanism.get_level_budgets()[-1]
    assert np.linalg.norm(compute_row_biases(mechanism, update, [budget]) / BIAS_SCALE) > 0.999 * budget.signal_norm


def test_the_tiny_biases_of_a_large_model_survive_truncation():
    mechanism = make_mechanism(dimensions=4096)
    signal = 0.1 * math.sqrt(4096 / 25e6)  # The same bias per bit as 25 million values at a signal of 0.1.
    update = np.random.default_rng(0).normal(size=(1, 4096)).astype(np.float32)
    biases = compute_bit_biases(update, np.array([signal]), 1.0, mechanism.rotation, MAX_BIAS)
    assert np.linalg.norm(biases / BIAS_SCALE) > 0.999 * signal


@pytest.mark.parametrize("value", [0, np.nan, np.inf, -np.inf])
def test_an_update_that_is_zero_or_not_finite_leaves_every_bit_unbiased(value):
    mechanism = make_mechanism()
    updates = np.ones((4, 64), np.float32)
    budgets = [mechanism.get_level_budgets()[2]] * 4
    expected_biases = compute_row_biases(mechanism, updates, budgets)
    updates[1] = [value, 1e6] * 32 if value else 0
    biases = compute_row_biases(mechanism, updates, budgets)
    assert not biases[1].any()
    assert np.array_equal(biases[[0, 2, 3]], expected_biases[[0, 2, 3]])


def compute_bias_p_value(mechanism, sent, expected, rng):
    clients, budget = 40_000, mechanism.get_level_budgets()[-1]
    means = np.unpackbits(randomise_rows(mechanism, sent, [budget.level] * clients, rng), axis=1).mean(axis=0)
    errors = mechanism.rotation.apply_inverse((means - 0.5).astype(np.float32))
    errors[: len(expected)] -= expected * budget.signal_norm
    projection = errors[: len(expected)] @ expected / np.linalg.norm(expected)
    return min(chi2.sf(4 * clients * errors @ errors, len(errors)), chi2.sf(4 * clients * projection**2, 1))


@pytest.mark.slow
def test_the_randomiser_is_unbiased_below_the_clamp(rng):
    mechanism, update = make_mechanism(), np.linspace(-0.1, 0.1, 64)
    assert compute_bias_p_value(mechanism, update, update, rng) > FALSE_ALARM / 2
    assert compute_bias_p_value(mechanism, 0.94 * update, update, rng) < FALSE_ALARM / 2


class FixedWord(SecureRandom):
    def __init__(self, word):
        self.word = word

    def draw_words(self, dtype, *shape):
        return np.full(shape, self.word, dtype)


def test_a_bit_shows_one_for_exactly_half_of_the_words_plus_its_bias():
    biases = np.array([[0, 1, -1, 5, 0, 0, 0, 0]], np.int32)
    assert sample_bernoulli_bits(biases, FixedWord(0)).tolist() == [[0b01010000]]
    assert sample_bernoulli_bits(biases, FixedWord(-1)).tolist() == [[0b11011111]]


def test_the_copies_of_a_bias_are_sampled_independently(rng):
    copies = np.unpackbits(sample_bernoulli_bits(np.zeros((1, 80_000), np.int32), rng, repeat_count=3)).reshape(3, -1)
    counts = np.bincount([4, 2, 1] @ copies, minlength=8)
    assert chi2.sf(((counts - 10_000) ** 2 / 10_000).sum(), 7) > FALSE_ALARM


def test_the_rotation_is_the_one_in_the_specification():
    block, update = 24, np.random.default_rng(0).normal(size=61)
    stream = hashlib.shake_256(bytes.fromhex(SEED)).digest(block // 8)
    signs = [-1 if stream[j // 8] >> (7 - j % 8) & 1 else 1 for j in range(block)]
    padded, expected, half = [*update, *[0] * 11], [], block // 2
    for start in range(0, 72, block):
        v = [sign * value for sign, value in zip(signs, padded[start:], strict=False)]
        for k in range(half):
            terms = (complex(v[2 * j], v[2 * j + 1]) * cmath.exp(-2j * math.pi * j * k / half) for j in range(half))
            z = sum(terms) / math.sqrt(half)
            expected += [z.real, z.imag]
    rotation = Rotation.from_seed(SEED, block_length=block, length=72)
    rotated = rotation.apply(update[None].astype(np.float32))
    assert rotated[0] == pytest.approx(expected, abs=1e-5)
    assert rotation.apply_inverse(rotated)[0] == pytest.approx(padded, abs=1e-5)
