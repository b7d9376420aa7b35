import json
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from shufflefl_mq.aggregation.model_update import (
    CLIP_WEIGHT,
    SCORE_WEIGHT,
    ModelUpdateDecoder,
    ModelUpdateEncoder,
    TrainingResult,
    clip_and_append_statistics,
)
from shufflefl_mq.privacy.mechanisms.bits.biases import BIAS_SCALE
from shufflefl_mq.privacy.mechanisms.bits.randomiser import BitsRandomiser
from shufflefl_mq.privacy.mechanisms.registry import create_aggregator, create_shuffle, get_accountant
from shufflefl_mq.privacy.policy import AUX_STATISTIC_COUNT
from shufflefl_mq.privacy.random.generator import SecureRandom
from shufflefl_mq.protocol.messages.factors import encode_factors
from shufflefl_mq.protocol.messages.models import INITIAL_SCALES, MAX_SCALE, MIN_SCALE, ModelScales
from tests.privacy.builders import SEED
from tests.support.harness import make_small_run

RUN = make_small_run(5, clients=300)
POLICY = RUN.policy
RANDOMISER, BUDGETS = BitsRandomiser(POLICY), get_accountant(POLICY).get_level_budgets()
MAGNITUDES = st.floats(MIN_SCALE, MAX_SCALE)
FACTORS = st.floats(allow_nan=False, allow_infinity=False, width=32).map(lambda x: encode_factors([np.float32([[x]])]))
SCALES = st.builds(ModelScales, MAGNITUDES, st.just(0.0) | MAGNITUDES, st.just(b"") | FACTORS)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(arrays(np.float32, (3, 5)), arrays(np.float32, 3), SCALES, st.integers(0, 100_000))
@pytest.mark.slow
def test_encoded_report_never_exceeds_its_signal_norm(updates, losses, scales, version):
    values = ModelUpdateEncoder(POLICY, scales, version, RUN.layout).encode(TrainingResult(updates, [], losses, {}))
    # The randomiser would clip a larger norm, which would bias the statistics.
    assert np.linalg.norm(values.astype(np.float64), axis=1).max() < 1
    for biases, budget in zip(RANDOMISER.compute_biases(values, BUDGETS).tolist(), BUDGETS, strict=True):
        assert POLICY.repeat_count * sum(bias**2 for bias in biases) <= (budget.signal_norm * BIAS_SCALE) ** 2
        assert max(map(abs, biases)) <= POLICY.max_bias * BIAS_SCALE


def test_randomiser_enforces_the_bound_on_any_statistics():
    values = np.zeros((3, POLICY.vector_length), np.float32)
    values[:, -AUX_STATISTIC_COUNT:] = 1e6
    biases = RANDOMISER.compute_biases(values, BUDGETS) / BIAS_SCALE
    assert (
        np.linalg.norm(biases, axis=1) * POLICY.repeat_count**0.5 <= [budget.signal_norm for budget in BUDGETS]
    ).all()


@pytest.mark.parametrize("scales", [INITIAL_SCALES, ModelScales(0.5, 2.0)])
def test_failed_training_gives_zero_biases(scales):
    updates = np.float32([[np.nan] * 5, [1, 2, np.inf, 0, 0], [1, 2, 3, 0, 0]])
    biases = RANDOMISER.compute_biases(
        clip_and_append_statistics(updates, np.float32([np.nan, 1, 1]), scales, 3), BUDGETS
    )
    assert biases.any(axis=1).tolist() == [False, False, True]


def test_vector_is_independent_of_other_clients_in_the_batch():
    updates, losses = np.float32([[1, 0, 2, 0, 0], [np.nan] * 5, [1e30] * 5]), np.float32([1, np.nan, 1e38])
    for scales in INITIAL_SCALES, ModelScales(0.5, 2.0):
        batched, separate = (clip_and_append_statistics(updates[:n], losses[:n], scales, 1) for n in (3, 1))
        assert batched[0].tolist() == separate[0].tolist()


@pytest.mark.parametrize(
    "privacy", [{}, {"sample": 100}, {"release_epsilon": 1}], ids=["plain", "sample", "release noise"]
)
@pytest.mark.slow
def test_decoded_statistics_have_the_stated_noise(privacy):
    """The noise and the rotation are fixed. Under others, correct code would fail with a chance under 1e-3."""
    policy = make_small_run(5, clients=300, privacy={"epsilon": 8, "batch_form": "counts"} | privacy).policy
    policy = policy.model_copy(update={"rotation_seed": SEED})
    randomiser, shuffle, aggregator = BitsRandomiser(policy), create_shuffle(policy), create_aggregator(policy)
    updates = np.float32([[3, 0, 0, 0, 0]] * 60 + [[0.1, 0, 0, 0, 0]] * 180)
    values = clip_and_append_statistics(updates, np.full(240, 0.5, np.float32), ModelScales(1.0, 2.0), 0)
    rng, budgets, samples = SecureRandom(bytes(32)), get_accountant(policy).get_level_budgets() * 240, []
    for _ in range(200):
        batch = shuffle.shuffle([randomiser.randomise(values, budgets, rng)], [0] * 240, rng)
        aggregate = aggregator.aggregate(batch, rng)
        samples.append(ModelUpdateDecoder(policy, 0).decode(aggregate.update, aggregate.noise_stddev).statistics[:3])
    noise = aggregate.noise_stddev / np.array([CLIP_WEIGHT, CLIP_WEIGHT, SCORE_WEIGHT])
    assert np.std(samples, axis=0) == pytest.approx(noise, rel=0.22)
    # The clamp shortens a report of the loosest level by up to 5%.
    expected = np.array([0.2, 0.6, 0.6])
    assert (abs(np.mean(samples, axis=0) - expected) < 0.3 * noise + 0.05 * expected).all()


def test_documented_test_vectors_match():
    page = (Path(__file__).parents[2] / "docs" / "tuning.md").read_text()
    (vectors,) = map(json.loads, re.findall(r"```json\n(.*?)```", page, re.DOTALL))
    for vector in vectors:
        expected = np.zeros(2 + AUX_STATISTIC_COUNT)
        expected[list(map(int, vector["values"]))] = list(vector["values"].values())
        scales = ModelScales(vector["clip"], vector["loss_scale"])
        actual = clip_and_append_statistics(
            np.float32([vector["update"]]), np.float32([vector["loss"]]), scales, vector["version"]
        )
        assert actual[0] == pytest.approx(expected, abs=5e-5)
