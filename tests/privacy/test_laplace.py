import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from shufflefl_mq.privacy.mechanisms.batch import VALUE_COUNT
from shufflefl_mq.privacy.mechanisms.laplace.table import (
    MAX_VALUE,
    TableSampler,
    build_probability_table,
    build_weight_table,
)
from shufflefl_mq.privacy.mechanisms.laplace.top_k import sparsify_top_k
from shufflefl_mq.privacy.random.generator import SecureRandom
from tests.privacy.builders import make_mechanism, randomise_rows

FALSE_ALARM = 1e-6


@pytest.mark.parametrize("epsilon", [0.001, 1.0, 16.0])
def test_a_table_is_a_symmetric_distribution_with_its_per_value_epsilon(epsilon):
    table = build_weight_table(epsilon)
    assert set(table.sum(axis=1)) == {2**32}
    assert np.array_equal(table, table[::-1, ::-1])
    assert np.log(table.max(axis=0) / table.min(axis=0)).max() == pytest.approx(epsilon, rel=0.02)


@pytest.mark.parametrize(("level", "step"), [(0, 0), (1, -MAX_VALUE), (1, 40)])
def test_the_sampler_gives_each_output_exactly_its_weight_in_words(level, step):
    epsilons = (0.1, 16.0)
    sampler, buckets = TableSampler(epsilons), np.arange(256, dtype=np.uint32)

    def select_outputs(upper_bits):
        return sampler.select_outputs(np.array(level), np.array(step), upper_bits.astype(np.uint32) << 8 | buckets)

    # Within a bucket the output changes at most once, so bisection finds how many words give each.
    low, high = np.zeros(256, int), np.full(256, 2**24 - 1)
    first, last = select_outputs(low), select_outputs(high)
    for _ in range(24):
        middle = (low + high) // 2
        is_first = select_outputs(middle) == first
        low, high = np.where(is_first, middle, low), np.where(is_first, high, middle)
    words = np.bincount(first, high, VALUE_COUNT) + np.bincount(last, 2**24 - high, VALUE_COUNT)
    assert np.array_equal(words, build_weight_table(epsilons[level])[MAX_VALUE + step])


def compute_fit_p_value(rows, distribution):
    return chisquare(np.bincount(rows.ravel(), minlength=VALUE_COUNT), distribution * rows.size).pvalue


@pytest.mark.parametrize(("value", "step"), [(0, 0), (np.nan, 0), (np.inf, 0), (0.5, MAX_VALUE), (-3e38, -MAX_VALUE)])
def test_rows_follow_the_table_of_their_level(value, step, rng):
    mechanism = make_mechanism(mechanism="laplace", dimensions=70_000, clip=0.5)
    update = np.full(70_000, value if np.isfinite(value) else 1e6)
    update[-1] = value
    rows = randomise_rows(mechanism, update, [2] * 8, rng)
    assert compute_fit_p_value(rows, build_probability_table(1.0)[MAX_VALUE + step]) > FALSE_ALARM
    assert compute_fit_p_value(rows, build_probability_table(0.5)[MAX_VALUE + step]) < FALSE_ALARM


def test_a_weaker_budget_shrinks_the_input(rng):
    mechanism = make_mechanism(mechanism="laplace", dimensions=50_000, per_value_epsilon=4)
    budget = mechanism.select_budget(mechanism.get_level_budgets()[0].epsilon / 5)
    rows = mechanism.randomise(np.full((4, 50_000), 9, np.float32), [budget] * 4, rng)
    assert 0 < budget.max_input < MAX_VALUE
    assert compute_fit_p_value(rows, build_probability_table(4.0)[MAX_VALUE + budget.max_input]) > FALSE_ALARM
    assert compute_fit_p_value(rows, build_probability_table(4.0)[MAX_VALUE + MAX_VALUE]) < FALSE_ALARM


def test_dummy_rows_are_level_a_with_no_signal(rng):
    mechanism = make_mechanism(mechanism="laplace", dimensions=5000, per_value_epsilon=(1, 3))
    dummy_values = np.frombuffer(mechanism.shuffle([], [], rng).data, np.uint8)
    assert compute_fit_p_value(dummy_values, build_probability_table(1.0)[MAX_VALUE]) > FALSE_ALARM
    assert compute_fit_p_value(dummy_values, build_probability_table(3.0)[MAX_VALUE]) < FALSE_ALARM


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.integers(-MAX_VALUE, MAX_VALUE).filter(lambda step: step != 5), min_size=1), st.data())
def test_top_k_keeps_exactly_the_b_largest(steps, data):
    kept, steps = data.draw(st.integers(1, len(steps))), np.array(steps)
    row = (steps + MAX_VALUE).astype(np.uint8)
    sparsify_top_k(row, kept, 5, SecureRandom(bytes(32)))
    is_kept = row != MAX_VALUE + 5
    assert np.array_equal(row[is_kept], steps[is_kept] + MAX_VALUE)
    assert sorted(abs(steps[is_kept])) == sorted(abs(steps))[-kept:]


def test_top_k_breaks_ties_at_random(rng):
    rows = np.tile(np.array([MAX_VALUE - 9, MAX_VALUE + 9] * 3, np.uint8), (2000, 1))
    for row in rows:
        sparsify_top_k(row, 2, 0, rng)
    assert chisquare((rows != MAX_VALUE).sum(axis=0)).pvalue > FALSE_ALARM


@pytest.mark.parametrize("dimensions", [200, 140_000])
def test_top_k_selects_among_the_noisy_values(dimensions, rng):
    mechanism = make_mechanism(mechanism="laplace", dimensions=dimensions, cohort=3, top_share=0.2)
    update = np.arange(dimensions) < dimensions // 5
    is_kept = randomise_rows(mechanism, update, [0, 1, 2], rng) != MAX_VALUE
    assert is_kept.sum(axis=1).tolist() == [dimensions // 5] * 3
    assert is_kept[:, ~update].sum() > is_kept[:, update].sum()
    dummy_values = np.frombuffer(mechanism.shuffle([], [], rng).data, np.uint8)
    assert np.count_nonzero(dummy_values != MAX_VALUE) == 3 * (dimensions // 5)
