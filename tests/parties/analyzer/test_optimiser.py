import numpy as np
import pytest
import safetensors.numpy
import torch

from shufflefl_mq.parties.analyzer import optimiser
from shufflefl_mq.protocol.settings import OptimiserSettings

UPDATES = np.random.default_rng(0).normal(size=(8, 16)).astype(np.float32)
UPDATES.flags.writeable = False
ALL_SETTINGS = [OptimiserSettings(), OptimiserSettings(name="adam"), OptimiserSettings(normalise=False)]


def run_rounds(settings, updates, *, rounds=8, lookahead=0, after_round=lambda state: state):
    """Return every published model, and the final one."""
    state, models = optimiser.create_optimiser_state(settings, np.zeros(16, np.float32)), []
    step = optimiser.StepParameters(settings.learning_rate or 0.5, settings.momentum, lookahead)
    for round_number, update in enumerate(updates, 1):
        optimiser.apply_optimiser_step(settings, state, update, step, round_number=round_number, round_count=rounds)
        state = after_round(state)
        models.append(optimiser.get_published_weights(settings, state, final=False))
    return np.array(models), optimiser.get_published_weights(settings, state, final=True)


@pytest.mark.parametrize("lookahead", [0, 1])
def test_unnormalised_step_matches_torch_sgd_with_momentum(lookahead):
    weights = torch.zeros(16)
    reference = torch.optim.SGD([weights], lr=0.3, momentum=0.9, nesterov=bool(lookahead))
    models, _ = run_rounds(
        OptimiserSettings(learning_rate=0.3, momentum=0.9, normalise=False), UPDATES, lookahead=lookahead
    )
    for update, model in zip(UPDATES, models, strict=True):
        weights.grad = torch.tensor(update)
        reference.step()
        np.testing.assert_allclose(model, weights, atol=1e-5)


def test_adam_matches_torch_adam():
    weights = torch.zeros(16)
    reference = torch.optim.Adam([weights], lr=0.4 / 16**0.5, betas=(0.0, 0.9))
    for update in UPDATES:
        weights.grad = torch.tensor(update)
        reference.step()
    models, _ = run_rounds(OptimiserSettings(name="adam", learning_rate=0.4, momentum=0), UPDATES)
    np.testing.assert_allclose(models[-1], weights, atol=1e-5)


@pytest.mark.parametrize("settings", ALL_SETTINGS[:2])
@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_normalised_step_is_scale_invariant(settings, scale):
    models, _ = run_rounds(settings, UPDATES * scale)
    np.testing.assert_allclose(models, run_rounds(settings, UPDATES)[0], atol=1e-5)
    assert np.linalg.norm(models[0]) == pytest.approx(0.5, rel=1e-5)


@pytest.mark.parametrize("settings", ALL_SETTINGS)
def test_zero_updates_leave_the_weights_unchanged(settings):
    assert not run_rounds(settings, np.zeros_like(UPDATES))[1].any()


@pytest.mark.parametrize(("fraction", "model_count"), [(0, 1), (0.25, 2), (0.3, 3), (1, 8)])
def test_final_model_is_the_mean_of_the_last_models(fraction, model_count):
    models, final = run_rounds(OptimiserSettings(average_last=fraction), UPDATES)
    np.testing.assert_allclose(final, models[-model_count:].mean(0), atol=1e-6)


def test_run_finished_early_keeps_its_last_model():
    models, final = run_rounds(OptimiserSettings(), UPDATES, rounds=100)
    assert final.tolist() == models[-1].tolist()


@pytest.mark.parametrize("settings", ALL_SETTINGS)
def test_checkpoint_after_every_round_changes_nothing(settings):
    _, restarted = run_rounds(
        settings, UPDATES, after_round=lambda s: safetensors.numpy.load(safetensors.numpy.save(s))
    )
    assert restarted.tolist() == run_rounds(settings, UPDATES)[1].tolist()
