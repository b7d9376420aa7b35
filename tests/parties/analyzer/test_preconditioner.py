"""The preconditioner, the minimum learning rate and the adapter gain."""

from itertools import pairwise

import numpy as np
import pytest
import safetensors.numpy

from shufflefl_mq.aggregation.model_update import ModelUpdateDecoder, ModelUpdateEncoder, TrainingResult
from shufflefl_mq.parties.analyzer.adaptive.preconditioner import update_factors
from shufflefl_mq.parties.analyzer.adaptive.rules import compute_adapter_gain, has_adapter_below_head
from shufflefl_mq.parties.analyzer.adaptive.server_optimiser import AdaptiveServerOptimiser
from shufflefl_mq.protocol.layout import TensorSpec
from shufflefl_mq.protocol.messages.factors import MAX_RANK, apply_preconditioner, decode_factors
from shufflefl_mq.protocol.messages.framing import MAX_FACTOR_BYTES
from shufflefl_mq.protocol.messages.models import ModelScales
from tests.support.harness import make_small_run

LAYOUT = (TensorSpec(name="weight", shape=(2, 3)), TensorSpec(name="scalar", shape=()))
OSCILLATING, STEADY = np.float32([1, 1, 1, -1, -1, -1, 0]), np.float32([1, -1, 0, 1, -1, 0, 1]) / 10
ADAPTER_SHAPES = (2, 30), (30, 2), (3, 30)


def create_layout(shapes):
    return tuple(TensorSpec(name=str(index), shape=shape) for index, shape in enumerate(shapes))


def create_weights(layout, values):
    return np.repeat(np.float32(values), [spec.size for spec in layout])


def run_oscillating_updates(*, wire_version=3, restart=False, initial_values=(1, 1, 1), **settings):
    """Return the state and the learning rates after 20 rounds of updates that alternate in sign."""
    layout, rng = create_layout(ADAPTER_SHAPES), np.random.default_rng(0)
    weights = create_weights(layout, initial_values)
    run = make_small_run(len(weights), clients=1000, **settings)
    policy = run.policy.model_copy(update={"max_bias": None})
    run = run.model_copy(update={"layout": layout, "wire_version": wire_version, "policy": policy})
    state, direction, rates = AdaptiveServerOptimiser(run).create_state(weights), rng.normal(size=len(weights)), []
    for version in range(20):
        server = AdaptiveServerOptimiser(run)
        updates = np.float32([(-1) ** version * direction + 0.1 * rng.normal(size=len(weights))])
        encoder = ModelUpdateEncoder(run.policy, server.get_scales(state), version, layout)
        (vector,) = encoder.encode(TrainingResult(updates, [], np.float32([1]), {}))
        mean = ModelUpdateDecoder(run.policy, version).decode(vector, 1e-3)
        if statistics := server.apply_round(state, mean, participation_rate=1, round_number=version + 1):
            rates.append(statistics.learning_rate)
        state = safetensors.numpy.load(safetensors.numpy.save(state)) if restart else state
    return state, rates


def fit_factors(updates, layout=LAYOUT):
    factors = b""
    for pair in pairwise(updates):
        previous, update = (apply_preconditioner(layout, factors, vector, 0.5) for vector in pair)
        factors, _ = update_factors(layout, factors, update, previous, noise_stddev=0.01)
    return factors


def test_each_oscillation_quarters_the_gain_along_its_direction_only():
    factors = fit_factors([sign * OSCILLATING + STEADY for sign in (1, -1, 1)])
    damped = apply_preconditioner(LAYOUT, factors, OSCILLATING + STEADY, 1)
    assert damped == pytest.approx(OSCILLATING / 16 + STEADY, abs=1e-5)


@pytest.mark.parametrize("amplitudes", [(0, 0, 0), (0.005, -0.005, 0.005), (1, 0.1, 1)])
def test_a_change_below_the_noise_or_without_a_reversal_is_not_damped(amplitudes):
    assert fit_factors([amplitude * OSCILLATING for amplitude in amplitudes]) == b""


def test_factors_never_exceed_their_rank_or_size():
    layout, rng = create_layout([(1, 3000), (1, 3000), (1, 20_000)]), np.random.default_rng(0)
    updates = [sign * row for row in rng.normal(size=(6, 26_000)).astype(np.float32) for sign in (1, -1)]
    ranks = [len(factor) for factor in decode_factors(layout, fit_factors(updates, layout))]
    assert (sum(ranks), ranks[2]) == (MAX_FACTOR_BYTES // (4 * 3000), 0)
    small_updates = [update[:20] for update in updates]
    (factor,) = decode_factors(create_layout([(1, 20)]), fit_factors(small_updates, create_layout([(1, 20)])))
    assert len(factor) == MAX_RANK


def test_a_state_created_from_a_published_model_keeps_its_factors():
    """A restored analyzer republishes the final model, which must have the same bytes."""
    server = AdaptiveServerOptimiser(make_small_run(7).model_copy(update={"layout": LAYOUT}))
    scales = ModelScales(1.0, 1.0, fit_factors([OSCILLATING, -OSCILLATING]))
    assert scales.factors
    assert server.get_scales(server.create_state(np.zeros(7, np.float32), scales)) == scales


def test_a_regression_on_inputs_with_large_means_and_scales_approaches_the_minimum_loss():
    """Gaussian noise, seeded, at the level of 1,000 clients and epsilon 4."""
    layout, rng, stddev = create_layout([(1, 4), (1,)]), np.random.default_rng(0), 0.008
    standard = rng.normal(size=(1000, 6, 4))
    targets = 6 + standard @ [0.3, 0.2, 0.2, -0.2] + 0.5 * rng.normal(size=(1000, 6))
    inputs = np.dstack([standard * [3, 13, 0.5, 0.5] + [13, 18, 0.5, 0.5], np.ones((1000, 6))])
    run = make_small_run(5, clients=1000, rounds=40).model_copy(update={"layout": layout})
    server = AdaptiveServerOptimiser(run)
    state = server.create_state(np.zeros(5, np.float32))
    for version in range(run.rounds):
        residuals = inputs @ state["weights"] - targets
        updates = np.float32(2 * run.training.effective_learning_rate * (residuals[..., None] * inputs).mean(1))
        encoder = ModelUpdateEncoder(run.policy, server.get_scales(state), version, layout)
        vectors = encoder.encode(TrainingResult(updates, [], np.float32((residuals**2).mean(1)), {}))
        noisy_mean = np.float32(rng.normal(vectors.mean(0), stddev))
        mean = ModelUpdateDecoder(run.policy, version).decode(noisy_mean, stddev)
        server.apply_round(state, mean, participation_rate=1, round_number=version + 1)
    assert np.mean((inputs @ state["average"] - targets) ** 2) < 1.1 * 0.5**2


@pytest.mark.parametrize(
    ("shapes", "values", "expected"),
    [
        (ADAPTER_SHAPES, (1, 0, 1), True),
        (ADAPTER_SHAPES, (1, 1, 0), False),
        (ADAPTER_SHAPES, (1, 0, 0), False),
        (ADAPTER_SHAPES, (1, 1, 1), False),
        (ADAPTER_SHAPES, (0, 0, 1), False),
        ([(8, 8), (8, 8), (1, 8)], (1, 0, 1), False),
        ([(8,)], (0,), False),
    ],
)
def test_adapter_is_a_low_rank_pair_with_zero_output_before_a_nonzero_head(shapes, values, expected):
    layout = create_layout(shapes)
    assert has_adapter_below_head(layout, create_weights(layout, values)) is expected


def test_adapter_gain_warms_up_and_falls_permanently_as_the_clip_norm_grows():
    history, gains = (np.inf, 1), []
    for round_number, clip_norm in (2, 2), (4, 1), (6, 1), (8, 4), (10, 1), (100_000, 32):
        gain, *history = compute_adapter_gain(*history, clip_norm, round_number)
        gains.append(gain)
    assert gains == [2, 4, 8, 2, 2, 1]


def test_persistent_oscillation_does_not_halve_the_learning_rate_below_its_minimum():
    state, rates = run_oscillating_updates(privacy={"clip": 1.0})
    assert min(rates) == state["initial_scales"][0] / 2


def test_restart_after_every_round_gives_the_same_bytes():
    state, restarted = (run_oscillating_updates(restart=flag, initial_values=(1, 0, 1))[0] for flag in (False, True))
    assert {"factors", "adapter", "initial_scales"} <= state.keys()
    assert safetensors.numpy.save(restarted) == safetensors.numpy.save(state)


@pytest.mark.parametrize(
    "options", [{"wire_version": 2}, {"optimiser": {"learning_rate": 0.1}}, {"optimiser": {"name": "adam"}}], ids=str
)
def test_older_runs_and_explicit_optimisers_have_no_new_state(options):
    state, _ = run_oscillating_updates(initial_values=(1, 0, 1), **options)
    assert state.keys() <= {"weights", "velocity", "square", "survey", "tuning", "max_clip", "spacing", "average"}
