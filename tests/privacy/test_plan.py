import json
import re
from dataclasses import asdict

import numpy as np
import pytest
from dp_accounting import get_epsilon_gaussian

from shufflefl_mq.privacy.accounting.gaussian_curve import compute_gaussian_epsilon, compute_gaussian_mu
from shufflefl_mq.privacy.plan import MAX_NOISE_RATIO, TARGET_NOISE_RATIO, create_plan
from shufflefl_mq.privacy.random.generator import SecureRandom
from tests.privacy.builders import make_mechanism, randomise_rows


@pytest.mark.parametrize("mu", [0.05, 1, 30])
def test_the_gaussian_reference_agrees_with_dp_accounting(mu):
    epsilon = compute_gaussian_epsilon(mu, 1e-5)
    assert epsilon == pytest.approx(get_epsilon_gaussian(1 / mu, 1e-5), rel=1e-6)
    assert compute_gaussian_mu(epsilon, 1e-5) == pytest.approx(mu, rel=1e-6)


def test_a_plan_shows_each_level_against_each_party():
    result = create_plan(
        make_mechanism(dimensions=10**6, cohort=100, reports=40, epsilon=(1, 4, 8), release_epsilon=5).policy
    )
    assert (result.theta, [level.name for level in result.levels]) == (0.125, ["A", "B", "C"])
    assert [(level.epsilon, level.reader_epsilon) for level in result.levels] == [(1, 1), (4, 4), (8, 5)]
    assert [level.local_epsilon for level in result.levels] == pytest.approx([14, 81, 208], rel=0.01)
    assert [level.noise_ratio for level in result.levels] == pytest.approx([1.293, 1.170, 1.142], rel=0.005)


@pytest.mark.parametrize(
    "options",
    [
        {"cohort": 1, "dimensions": 1, "reports": 1},
        {"epsilon": (0.05, 1e6), "dimensions": 2 * 10**8, "reports": 10**5},
        {"mechanism": "laplace", "per_value_epsilon": (0.001, 16), "dimensions": 10**6, "delta": 1e-12},
        {"mechanism": "laplace", "top_b": 1, "dimensions": 10**6, "fill": 1, "release_epsilon": 0.05},
    ],
)
@pytest.mark.slow
def test_extreme_policies_have_finite_plans(options):
    result = create_plan(make_mechanism(**options).policy)
    json.dumps(asdict(result), allow_nan=False)
    assert all(level.signal > 0 and level.noise_ratio > 1 for level in result.levels)


@pytest.mark.parametrize(
    "options",
    [{}, {"sample": 20, "release_epsilon": 3}, {"mechanism": "laplace", "top_share": 0.2, "fill": 0.5}],
)
def test_noise_over_signal_is_what_a_round_shows(options, rng):
    mechanism, levels = make_mechanism(dimensions=20_000, cohort=30, **options), [0, 1, 2] * 10
    batch = mechanism.shuffle([randomise_rows(mechanism, np.zeros(20_000), levels, rng)], levels, rng)
    max_norm = 1 if mechanism.policy.mechanism == "bits" else np.sqrt(20_000)
    measured = np.linalg.norm(mechanism.aggregate(batch, rng).update) / max_norm
    assert measured == pytest.approx(create_plan(mechanism.policy).noise_over_signal, rel=0.03)  # Six standard errors.


@pytest.mark.parametrize("options", [{}, {"mechanism": "laplace", "per_value_epsilon": 0.03}])
def test_a_policy_that_cannot_learn_is_told_a_cohort_that_could(options):
    advice = create_plan(make_mechanism(dimensions=7850, cohort=12, reports=40, **options).policy).advice
    cohort = int(re.search(r"cohort of about ([\d,]+)", advice)[1].replace(",", ""))
    better = create_plan(make_mechanism(dimensions=7850, cohort=cohort, reports=40, **options).policy)
    assert better.advice is None
    assert TARGET_NOISE_RATIO / 2 < better.noise_over_signal <= TARGET_NOISE_RATIO


def test_a_policy_that_cannot_learn_is_told_a_model_size_that_could():
    advice = create_plan(make_mechanism(dimensions=10**6, cohort=12).policy).advice
    dimensions = int(re.search(r"model of about ([\d,]+)", advice)[1].replace(",", ""))
    smaller = create_plan(make_mechanism(dimensions=dimensions, cohort=12).policy)
    assert smaller.noise_over_signal == pytest.approx(TARGET_NOISE_RATIO, rel=0.01)


def test_a_large_model_with_little_noise_per_value_gets_no_advice():
    plan = create_plan(make_mechanism(dimensions=203_530, cohort=100, reports=40, epsilon=8).policy)
    assert plan.noise_over_signal > MAX_NOISE_RATIO
    assert plan.advice is None


@pytest.mark.parametrize(("mechanism", "max_byte"), [("bits", 255), ("laplace", 254)])
def test_a_dishonest_row_moves_the_update_as_far_as_the_plan_says(mechanism, max_byte):
    options = (
        {"epsilon": (4,)}
        if mechanism == "bits"
        else {"per_value_epsilon": (4,), "top_share": 1, "release_epsilon": 1e9}
    )
    built, rng = make_mechanism(dimensions=2048, cohort=5, mechanism=mechanism, **options), SecureRandom()
    rows = np.full((5, built.policy.row_bytes), max_byte, np.uint8)
    update = built.aggregate(built.shuffle([rows], [0] * 5, rng), rng).update
    max_honest_norm = 1 if mechanism == "bits" else np.sqrt(2048)
    assert np.linalg.norm(update) / max_honest_norm == pytest.approx(
        create_plan(built.policy).one_dishonest_outweighs, rel=0.05
    )


def test_a_dishonest_row_counts_with_its_repeats(rng):
    built = make_mechanism(dimensions=8, cohort=3000, epsilon=4, batch_form="counts")
    assert built.policy.repeat_count > 1
    honest_rows = np.resize(np.uint8([[0], [255]]), (2998, 1)).repeat(built.policy.row_bytes, axis=1)
    dishonest_rows = np.full((2, built.policy.row_bytes), 255, np.uint8)
    counts = built.shuffle([honest_rows, dishonest_rows], [0] * 3000, rng).data
    contribution = built.rotation.apply_inverse(np.frombuffer(counts, "<u2").astype(np.float32) - 1500) / 2
    expected = np.linalg.norm(contribution) / built.get_level_budgets()[0].signal_norm
    assert create_plan(built.policy).one_dishonest_outweighs == pytest.approx(expected, rel=1e-4)
