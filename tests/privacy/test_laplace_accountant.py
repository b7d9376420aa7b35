import itertools
import math

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import logsumexp

from shufflefl_mq.privacy.accounting.renyi import ORDERS, convert_rdp_to_epsilon
from shufflefl_mq.privacy.mechanisms.laplace.bounds import (
    build_clone_pair,
    compute_local_rdp,
    compute_shuffled_rdp,
    compute_squared_sensitivity,
)
from shufflefl_mq.privacy.mechanisms.laplace.table import MAX_VALUE, build_probability_table
from tests.privacy.builders import make_mechanism

# At delta 1e-6: local epsilon, rows, the range that apple/ml-shuffling-amplification gives for the clone
# bound, and the exact epsilon of shuffled binary randomised response.
PUBLISHED = [
    (0.5, 100, 0.24081, 0.24667, 0.20284),
    (0.5, 1000, 0.07053, 0.07380, 0.05685),
    (0.5, 10000, 0.02041, 0.02154, 0.01618),
    (1, 100, 0.64349, 0.66187, 0.48365),
    (1, 1000, 0.18244, 0.19025, 0.12661),
    (1, 10000, 0.05301, 0.05557, 0.03566),
    (2, 100, 1.99890, 1.99939, 1.60637),
    (2, 1000, 0.54541, 0.56274, 0.32332),
    (2, 10000, 0.15505, 0.16185, 0.08702),
    (4, 100, 4.00000, 4.00000, 3.99999),
    (4, 1000, 3.98999, 3.99463, 1.69101),
    (4, 10000, 0.60107, 0.62549, 0.31464),
]


@pytest.mark.parametrize(("local", "rows", "low", "high", "exact"), PUBLISHED)
def test_the_clone_bound_of_a_general_randomiser_matches_the_public_calculator(local, rows, low, high, exact):
    q, ratio_minus_one = build_clone_pair(local, math.exp(-local), rows)
    epsilon = brentq(lambda e: q @ np.maximum(ratio_minus_one - math.expm1(e), 0) - 1e-6, 0, local + 1)
    assert 0.99 * low <= epsilon <= 1.01 * high
    assert epsilon >= exact


def compute_exact_rdp(p, q):
    orders = ORDERS[:, None]
    both = [logsumexp(orders * np.log(a) + (1 - orders) * np.log(b), axis=1) for a, b in ((p, q), (q, p))]
    return np.maximum(*both) / (ORDERS - 1)


def compute_shuffled_pair_pmf(first, second):
    """The distribution of two rows' values, once their order is forgotten."""
    joint = np.outer(first, second)
    return (joint + joint.T - np.diag(joint.diagonal()))[np.triu_indices(len(joint))]


LEVEL_EPSILONS = (0.2, 1.0, 4.0)


@pytest.mark.parametrize("client_epsilon", LEVEL_EPSILONS)
@pytest.mark.slow
def test_with_mixed_levels_the_bound_is_never_below_exact_enumeration_of_two_rows(client_epsilon):
    table, bound = (
        build_probability_table(client_epsilon),
        compute_shuffled_rdp(client_epsilon, MAX_VALUE, level_epsilons=LEVEL_EPSILONS, honest_row_count=2),
    )
    for other, step in [(0.2, 0), (4.0, -MAX_VALUE), (4.0, MAX_VALUE)]:
        row = build_probability_table(other)[MAX_VALUE + step]
        exact = compute_exact_rdp(
            compute_shuffled_pair_pmf(table[-1], row), compute_shuffled_pair_pmf(table[MAX_VALUE], row)
        )
        assert np.all(exact <= bound)


def compute_histogram_pmf(rows):
    """The exact distribution of how many values fall in each of three bins."""
    pmf = np.ones((1, 1))
    for low, middle, high in rows:
        pmf = sum(
            probability * np.pad(pmf, pad)
            for probability, pad in ((low, (0, 1)), (middle, ((1, 0), (0, 1))), (high, ((0, 1), (1, 0))))
        )
    return pmf[pmf > 0]


@pytest.mark.parametrize("epsilons", [LEVEL_EPSILONS, (0.1, 0.3)])
@pytest.mark.parametrize("max_input", [MAX_VALUE, 30])
@pytest.mark.slow
def test_with_mixed_levels_the_bound_is_never_below_exact_histograms_of_thirty_rows(epsilons, max_input):
    def compute_bin_masses(epsilon, step):
        return np.add.reduceat(
            build_probability_table(epsilon)[MAX_VALUE + step], [0, MAX_VALUE + max_input // 3, MAX_VALUE + max_input]
        )

    bin_masses = [
        compute_bin_masses(epsilons[0], 0),
        compute_bin_masses(epsilons[-1], -MAX_VALUE),
        compute_bin_masses(epsilons[-1], MAX_VALUE),
    ]
    for client_epsilon, pair in itertools.product(epsilons, itertools.combinations_with_replacement(bin_masses, 2)):
        others = [pair[0]] * 20 + [pair[1]] * 9
        exact = compute_exact_rdp(
            *(compute_histogram_pmf([compute_bin_masses(client_epsilon, step), *others]) for step in (max_input, 0))
        )
        assert np.all(
            exact <= compute_shuffled_rdp(client_epsilon, max_input, level_epsilons=epsilons, honest_row_count=30)
        )


@pytest.mark.parametrize("epsilon", [0.1, 16.0])
@pytest.mark.slow
def test_the_local_cost_is_the_worst_exact_divergence_of_the_table(epsilon):
    table = build_probability_table(epsilon)
    exact = np.max([compute_exact_rdp(table[MAX_VALUE + step], table[MAX_VALUE]) for step in range(-40, 41, 5)], axis=0)
    assert np.all(exact <= compute_local_rdp(epsilon, 40))
    assert compute_local_rdp(epsilon, 40)[ORDERS < 50] == pytest.approx(exact[ORDERS < 50], rel=1e-4)


def test_top_k_has_no_amplification_and_is_charged_for_every_value():
    size = {"mechanism": "laplace", "dimensions": 7850, "cohort": 1000, "reports": 40}
    dense, sparse = (
        make_mechanism(**size).get_level_budgets()[0],
        make_mechanism(**size, top_b=10).get_level_budgets()[0],
    )
    assert sparse.epsilon == sparse.local_epsilon == dense.local_epsilon
    assert sparse.epsilon == pytest.approx(252, abs=1)
    assert dense.epsilon < sparse.epsilon / 10


def test_looser_levels_and_colluding_rows_give_less_amplification():
    def compute_epsilon(**options):
        return make_mechanism(mechanism="laplace", cohort=200, **options).get_level_budgets()[0].epsilon

    assert compute_epsilon(per_value_epsilon=0.5) < compute_epsilon(per_value_epsilon=(0.5, 3))
    assert compute_epsilon(per_value_epsilon=0.5) < compute_epsilon(per_value_epsilon=0.5, colluding=100)


@pytest.mark.parametrize("kept", [1, 2, 3, 4])
@pytest.mark.parametrize("fill", [0, 20, -MAX_VALUE])
def test_sensitivity_is_the_distance_between_the_two_furthest_rows(kept, fill):
    rows = np.array(
        [row for row in itertools.product([-MAX_VALUE, MAX_VALUE, None], repeat=4) if row.count(None) == 4 - kept]
    )
    rows = np.where(np.equal(rows, None), fill, rows).astype(int)
    assert compute_squared_sensitivity(4, kept, fill) == ((rows[:, None] - rows) ** 2).sum(axis=2).max()


def test_central_noise_is_just_enough():
    sigma = make_mechanism(mechanism="laplace", top_b=16, release_epsilon=3).get_central_noise_stddev(2)
    epsilon = convert_rdp_to_epsilon(10 * ORDERS * 16 * (2 * MAX_VALUE) ** 2 / (2 * sigma**2), 1e-5)
    assert 2.999 < epsilon <= 3
