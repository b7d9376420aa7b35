import itertools
import math

import mpmath
import numpy as np
import pytest
from dp_accounting.pld.privacy_loss_distribution import from_two_probability_mass_functions
from dp_accounting.rdp.rdp_privacy_accountant import compute_epsilon
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logsumexp
from scipy.stats import binom

from shufflefl_mq.privacy.accounting.renyi import (
    ORDERS,
    compute_power_excess,
    compute_rdp_budget,
    convert_rdp_to_epsilon,
)
from shufflefl_mq.privacy.mechanisms.bits.bounds import HonestRows, compute_rdp_per_squared_signal
from tests.privacy.builders import make_mechanism

MAX_BIAS = 1 / 8

# From an independent prototype: cohort, reports, then the signal at epsilon 1, 4 and 8.
PROTOTYPE_SIGNALS = [
    (20, 10, 0.1206, 0.5245, 0.9893),
    (100, 40, 0.1639, 0.6250, 1.1531),
    (300, 40, 0.3011, 1.1051, 2.0239),
    (1000, 1, 3.6013, 12.9205, 23.5598),
    (1000, 40, 0.5694, 2.0429, 3.7251),
    (10000, 40, 1.8526, 6.5279, 11.8620),
    (100000, 200, 2.6439, 9.2626, 16.8138),
]


def compute_count_pmf(biases, start=(1.0,)):
    distribution = np.array(start)
    for bias in biases:
        distribution = np.convolve(distribution, [0.5 - bias, 0.5 + bias])
    return distribution


def compute_exact_rdp(pmf, bias):
    """The larger direction, straight from the definition."""
    p, q = np.log(compute_count_pmf([bias], pmf)), np.log(compute_count_pmf([0], pmf))
    orders = ORDERS[:, None]
    both = [logsumexp(orders * a + (1 - orders) * b, axis=1) for a, b in ((p, q), (q, p))]
    return np.maximum(*both) / (ORDERS - 1)


@pytest.mark.parametrize("row", PROTOTYPE_SIGNALS)
def test_signals_match_the_prototype(row):
    cohort, reports, *signals = row
    mechanism = make_mechanism(dimensions=10**6, cohort=cohort, reports=reports, epsilon=(1, 4, 8))
    assert [budget.signal_norm for budget in mechanism.get_level_budgets()] == pytest.approx(signals, rel=0.005)


any_bias = st.one_of(st.sampled_from([-MAX_BIAS, MAX_BIAS]), st.floats(-MAX_BIAS, MAX_BIAS))


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.integers(0, 200).flatmap(lambda others: st.lists(any_bias, min_size=others, max_size=others)),
    any_bias.filter(lambda bias: abs(bias) > 1e-3),
    st.sampled_from([0.0, 0.7, 3.0]),
)
@pytest.mark.slow
def test_the_bound_is_never_below_the_exact_divergence(others, bias, sigma):
    noise = np.exp(-0.5 * (np.arange(-25 * sigma // 1, 25 * sigma + 1) / sigma) ** 2) if sigma else np.ones(1)
    exact = compute_exact_rdp(compute_count_pmf(others, noise / noise.sum()), bias)
    assert np.all(exact <= compute_rdp_per_squared_signal(HonestRows(len(others)), sigma) * bias**2 + 1e-11)


@pytest.mark.parametrize("rows", [1, 2, 9, 130, 331])
@pytest.mark.slow
def test_the_bound_covers_every_extreme_row_set_and_is_close_to_the_worst(rows):
    pmfs = (compute_count_pmf([MAX_BIAS] * up + [-MAX_BIAS] * (rows - 1 - up)) for up in range(rows))
    worst = np.max([compute_exact_rdp(pmf, MAX_BIAS) for pmf in pmfs], axis=0)
    ratio = compute_rdp_per_squared_signal(HonestRows(rows - 1)) * MAX_BIAS**2 / worst
    assert ratio.min() >= 1
    # Taking the worse sign of the bias for each count is loosest for a count of one bit.
    assert ratio[ORDERS < 2].max() < (1.3 if rows < 100 else 1.06)


@pytest.mark.parametrize(("cohort", "epsilon"), [(1, 2), (4, 1), (12, 4), (40, 0.5)])
def test_a_whole_run_composed_by_dp_accounting_is_within_the_claim(cohort, epsilon):
    signal = make_mechanism(cohort=cohort, reports=3, epsilon=epsilon).get_level_budgets()[0].signal_norm
    bit_count = math.ceil((signal / MAX_BIAS) ** 2)
    for up in (0, cohort // 2, cohort - 1):
        pmf = compute_count_pmf([MAX_BIAS] * up + [-MAX_BIAS] * (cohort - 1 - up))
        pair = [dict(enumerate(np.log(compute_count_pmf([t], pmf)))) for t in (signal / math.sqrt(bit_count), 0)]
        losses = from_two_probability_mass_functions(*pair, symmetric=False).self_compose(3 * bit_count)
        assert 0.2 * epsilon < losses.get_epsilon_for_delta(1e-5) <= epsilon


@pytest.mark.slow
def test_replacing_the_data_costs_more_than_twice_the_budget():
    """The guarantee is for zero-out."""
    budget = make_mechanism(dimensions=10**6, cohort=100, reports=40, epsilon=8).get_level_budgets()[0]
    bit_count = math.ceil((budget.signal_norm / MAX_BIAS) ** 2)
    bias = budget.signal_norm / math.sqrt(bit_count)

    def compute_replacement_epsilon(others):
        pmf = compute_count_pmf([MAX_BIAS] * others)
        pair = [dict(enumerate(np.log(compute_count_pmf([t], pmf)))) for t in (bias, -bias)]
        losses = from_two_probability_mass_functions(*pair, symmetric=False, value_discretization_interval=2e-4)
        return losses.self_compose(40 * bit_count).get_epsilon_for_delta(1e-5)

    assert (budget.local_epsilon, compute_replacement_epsilon(99), compute_replacement_epsilon(0)) == pytest.approx(
        (208, 17, 557), abs=0.6
    )


def test_truncating_the_tails_of_a_large_row_set_never_lowers_the_bound():
    pmf = binom.pmf(np.arange(1500, 3500), 6000, 0.5 - MAX_BIAS)
    assert np.all(
        compute_exact_rdp(pmf[pmf > 1e-290], MAX_BIAS) <= compute_rdp_per_squared_signal(HonestRows(6000)) * MAX_BIAS**2
    )


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.floats(0.2, 500),
    st.sampled_from([1e-9, 1e-5, 1e-2]),
    st.integers(1, 3000),
    st.integers(1, 100_000),
    st.sampled_from([3, 10**6]),
)
@pytest.mark.slow
def test_calibration_never_overspends(epsilon, delta, cohort, reports, dimensions):
    mechanism = make_mechanism(epsilon=epsilon, delta=delta, cohort=cohort, reports=reports, dimensions=dimensions)
    (budget,) = mechanism.get_level_budgets()
    assert mechanism.get_epsilon_spent(budget, reports) <= budget.epsilon <= min(epsilon, budget.local_epsilon)
    assert mechanism.get_epsilon_spent(budget, reports) == pytest.approx(budget.epsilon, rel=1e-4)
    assert budget.signal_norm <= mechanism.policy.max_bias * math.sqrt(mechanism.policy.row_length) / 2


@pytest.mark.parametrize("mu", [0.05, 1, 5])
def test_conversion_agrees_with_dp_accounting(mu):
    curve = ORDERS * mu**2 / 2
    epsilon = convert_rdp_to_epsilon(curve, 1e-5)
    assert epsilon == pytest.approx(compute_epsilon(ORDERS, curve, 1e-5)[0], rel=1e-9)
    assert np.max(compute_rdp_budget(epsilon, 1e-5) / curve) == pytest.approx(1, abs=1e-5)


def test_power_excess_is_rounded_up():
    with mpmath.workdps(60):
        for a, x in itertools.product([1.001, 2, 900, -0.001, -900], [1e-12, -3e-9, 1e-4, 0.25, -0.25]):
            exact = mpmath.power(1 + mpmath.mpf(x), a) - 1 - mpmath.mpf(a) * x
            assert exact <= compute_power_excess(np.array(a), np.array(x)) <= exact * 1.00001 + 1e-14 * abs(a * x)


def test_colluding_rows_give_no_amplification():
    honest = make_mechanism(dimensions=10**5, cohort=60)
    assert make_mechanism(dimensions=10**5, cohort=100, colluding=40).get_level_budgets() == honest.get_level_budgets()
    unshuffled = make_mechanism(dimensions=10**5, cohort=100, colluding=99).get_level_budgets()[0]
    assert unshuffled.local_epsilon == pytest.approx(unshuffled.epsilon)


def test_capped_levels_show_what_they_spend_and_can_still_be_chosen():
    mechanism = make_mechanism(dimensions=10, cohort=50_000, reports=1)
    levels = mechanism.get_level_budgets()
    assert levels[0].epsilon < levels[1].epsilon < levels[2].epsilon < 2
    assert [mechanism.select_budget(nominal) for nominal in (2, 4, 8)] == list(levels)
    assert [mechanism.select_budget(budget.epsilon) for budget in levels] == list(levels)


@pytest.mark.parametrize(("sample", "colluding"), [(30, 0), (12, 4), (3, 10)])
def test_central_noise_is_just_enough_at_one_order_for_every_level(sample, colluding):
    mechanism = make_mechanism(cohort=30, sample=sample, colluding=colluding, release_epsilon=1.5)
    rows = max(1, sample - colluding)

    def compute_rdp(budget, noise_factor=1.0):
        return (
            10
            * budget.signal_norm**2
            * compute_rdp_per_squared_signal(
                HonestRows(rows - 1), noise_factor * mechanism.get_central_noise_stddev(budget.level)
            )
        )

    # A client may meet any of the levels' noise, in any mix of rounds.
    assert (
        convert_rdp_to_epsilon(np.max([compute_rdp(budget) for budget in mechanism.get_level_budgets()], axis=0), 1e-5)
        <= 1.5
    )
    assert all(convert_rdp_to_epsilon(compute_rdp(budget, 0.9), 1e-5) > 1.5 for budget in mechanism.get_level_budgets())
