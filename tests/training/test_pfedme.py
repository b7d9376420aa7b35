"""pFedMe through the trainer, on least squares, where every quantity has a closed form."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from shufflefl_mq.parties.analyzer import optimiser
from shufflefl_mq.protocol.settings import OptimiserSettings, TrainingSettings
from shufflefl_mq.training.model import decode_personal_tensors
from shufflefl_mq.training.task import Task
from shufflefl_mq.training.trainer import Trainer

LAM = 2.0
TASK = Task(model=lambda: nn.Linear(3, 1, bias=False), loss=lambda out, y: (out - y).square().mean() / 2)
RNG = np.random.default_rng(0)
X = RNG.normal(size=(4, 20, 3))
Y = (X @ RNG.normal(size=(4, 3, 1)))[..., 0] + 0.1 * RNG.normal(size=(4, 20))
DATASETS = [TensorDataset(torch.tensor(x), torch.tensor(y)) for x, y in zip(X, Y, strict=True)]
# Client i's loss is theta' A[i] theta / 2 - B[i]' theta, plus a constant.
A, B = X.mT @ X / 20, (X.mT @ Y[..., None])[..., 0] / 20
INVERSE = np.linalg.inv(A + LAM * np.eye(3))
W = np.array([1, -2, 0.5], np.float32)
CLIENTS, NEW = range(4), [None] * 4


def create_trainer(**settings):
    exact = {"lam": LAM, "inner_steps": 40, "personal_learning_rate": 0.25, "local_learning_rate": 0.2}
    return Trainer(TASK, DATASETS, TrainingSettings(**exact | settings))


def solve_proximal(w):
    """Each client's argmin of loss(theta) + LAM / 2 * |theta - w|^2."""
    return (INVERSE @ (B + LAM * w)[..., None])[..., 0]


def decode_weights(states):
    return np.array([decode_personal_tensors(state)["weight"][0].numpy() for state in states])


@pytest.mark.slow
@pytest.mark.parametrize("local_rounds", [1, 3])
def test_local_rounds_reach_the_closed_form(local_rounds):
    updates, states, *_ = create_trainer(local_rounds=local_rounds).train(W, CLIENTS, NEW)
    w = W
    for _ in range(local_rounds):
        theta = solve_proximal(w)
        w = w - 0.2 * LAM * (w - theta)
    np.testing.assert_allclose(decode_weights(states), theta, atol=1e-5)
    np.testing.assert_allclose(updates, W - w, atol=1e-5)


@pytest.mark.slow
def test_rounds_reach_the_minimum_of_the_mean_moreau_envelope():
    # There the mean of w - proximal(w) is zero, which is linear in w.
    best = np.linalg.solve(np.eye(3) - LAM * INVERSE.mean(0), solve_proximal(np.zeros(3)).mean(0))
    settings = OptimiserSettings(learning_rate=6, momentum=0, normalise=False)
    clients, state = create_trainer(inner_steps=15), optimiser.create_optimiser_state(settings, W)
    for number in range(1, 16):
        updates, states, *_ = clients.train(state["weights"], CLIENTS, NEW)
        optimiser.apply_optimiser_step(
            settings,
            state,
            updates.mean(0),
            optimiser.StepParameters(settings.learning_rate, settings.momentum),
            round_number=number,
            round_count=15,
        )
    np.testing.assert_allclose(state["weights"], best, atol=1e-4)
    np.testing.assert_allclose(decode_weights(states), solve_proximal(best), atol=1e-4)


def test_fine_tuning_reaches_the_closed_form():
    states = create_trainer(final_steps=150, final_lam=LAM).personalise(W, CLIENTS, NEW)
    np.testing.assert_allclose(decode_weights(states), solve_proximal(W), atol=1e-4)


def test_a_warm_start_begins_from_the_global_model_less_the_last_update():
    warm = create_trainer(warm_start=0.5)
    first, states, *_ = warm.train(W, CLIENTS, NEW)
    np.testing.assert_allclose(first, 0.2 * LAM * (W - solve_proximal(W)), atol=1e-5)
    second, *_ = warm.train(W, CLIENTS, warm.personalise(W, CLIENTS, states))
    start = W - 0.5 * first
    np.testing.assert_allclose(second, 0.2 * LAM * (start - solve_proximal(start)), atol=1e-5)
