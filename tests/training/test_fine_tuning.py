"""Personal models with no settings, from the true global model, judged by their exact excess loss."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from shufflefl_mq import Task
from shufflefl_mq.protocol.settings import TrainingSettings
from shufflefl_mq.training.model import build_personal_model, create_initial_weights, decode_personal_tensors
from shufflefl_mq.training.trainer import Trainer

CLIENTS = 200


@pytest.fixture(autouse=True)
def fixed_folds(monkeypatch):
    """A client splits its rows into folds at random, which moves the rare event's loss by about 0.15%."""
    monkeypatch.setattr(np.random, "default_rng", partial(np.random.default_rng, 0))


def fine_tune_clients(loss, weights, inputs, targets, **options):
    """Each client's weights, with the bias last."""
    task = Task(model=lambda: nn.Linear(inputs.shape[2], 1), loss=loss)
    trainer = Trainer(task, list(map(TensorDataset, inputs, targets, strict=False)), TrainingSettings())
    states = trainer.personalise(weights.numpy(), range(len(inputs)), [None] * len(inputs), **options)
    return torch.stack(
        [torch.cat([state["weight"][0], state["bias"]]) for state in map(decode_personal_tensors, states)]
    )


def compute_regression_errors(rows, spread, scale, loss=F.mse_loss, clients=CLIENTS, **options):
    """The squared errors of the global and the personal models on new rows, over that of the noise."""
    torch.manual_seed(0)
    shared, inputs = torch.randn(6), torch.randn(clients, rows, 5)
    true_weights = shared + spread * torch.randn(clients, 6)
    targets = (inputs @ true_weights[:, :5, None])[..., 0] + true_weights[:, 5:] + torch.randn(clients, rows)
    personal = fine_tune_clients(loss, scale * shared, inputs, scale * targets, **options) / scale
    return tuple(1 + (weights - true_weights).square().sum(1).mean().item() for weights in (shared, personal))


@pytest.mark.slow
@pytest.mark.parametrize("loss", [F.mse_loss, F.l1_loss])
@pytest.mark.parametrize("scale", [1e-3, 1, 1e5])
def test_clients_that_differ_gain_at_any_scale_of_targets(scale, loss):
    shared, personal = compute_regression_errors(20, 1, scale, loss)
    assert personal < 0.65 * shared


@pytest.mark.parametrize("rows", [2, 5, 30])
def test_clients_that_are_alike_lose_almost_nothing(rows):
    assert compute_regression_errors(rows, 0, 1e5)[1] < 1.02


def test_a_client_with_one_row_keeps_the_global_model():
    shared, personal = compute_regression_errors(1, 1, 1)
    assert personal == pytest.approx(shared)


def test_a_client_whose_folds_are_too_small_for_the_loss_keeps_the_global_model():
    def pairwise_loss(outputs, targets):
        return F.mse_loss(outputs[1] - outputs[0], targets[1] - targets[0])

    shared, personal = compute_regression_errors(3, 1, 1, pairwise_loss, clients=2)
    assert personal == pytest.approx(shared)


@pytest.mark.slow
def test_a_large_client_uses_all_of_its_rows():
    assert compute_regression_errors(3000, 1, 1, clients=3)[1] < 1.01


def test_local_only_training_needs_no_learning_rate_at_any_scale():
    assert compute_regression_errors(100, 1, 1e5, clients=10, local_only=True)[1] < 1.15


@pytest.mark.parametrize(("spread", "max_ratio"), [(0, 1.01), (2, 0.9)])
def test_a_rare_event_is_not_forgotten_by_clients_that_have_not_seen_it(spread, max_ratio):
    torch.manual_seed(0)
    inputs, risks = torch.rand(CLIENTS, 15, 3), (-3 + spread * torch.randn(CLIENTS, 1)).sigmoid()
    shared = torch.tensor([0, 0, 0, risks.mean().logit()])
    personal = fine_tune_clients(F.binary_cross_entropy_with_logits, shared, inputs, risks.expand(-1, 15).bernoulli())
    logits = personal[:, :3] @ torch.rand(3, 50) + personal[:, 3:]
    personal_loss, global_loss = (
        F.binary_cross_entropy_with_logits(values.expand(CLIENTS, 50), risks.expand(-1, 50))
        for values in (logits, shared[3])
    )
    assert personal_loss < max_ratio * global_loss


def test_a_fit_under_batch_norm_and_dropout_serves_in_eval_mode():
    torch.manual_seed(0)
    inputs = 50 + torch.randn(200, 2)
    labels = (inputs[:, 0] > 50).long()
    task = Task(
        model=lambda: nn.Sequential(nn.BatchNorm1d(2, momentum=0.5), nn.Dropout(0.1), nn.Linear(2, 2)),
        loss=F.cross_entropy,
        personal=("0",),
    )
    (state,) = Trainer(task, [TensorDataset(inputs, labels)], TrainingSettings()).personalise(
        create_initial_weights(task), [0], [None]
    )
    assert np.mean((build_personal_model(task, state)(inputs).argmax(1) == labels).numpy()) > 0.9


def test_a_run_that_states_either_setting_keeps_the_fixed_fit():
    assert TrainingSettings().fine_tune_parameters is None
    assert TrainingSettings(final_lam=10).fine_tune_parameters == (0.05, 10)
    assert TrainingSettings(final_learning_rate=0.2).fine_tune_parameters == (0.2, 0.1)
