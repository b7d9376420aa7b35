"""Norm layers train on the running statistics that the global model has, unless they are personal."""

import numpy as np
import pytest
import safetensors.torch
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from shufflefl_mq.protocol.settings import TrainingSettings
from shufflefl_mq.training.model import build_global_model, create_initial_weights, decode_personal_tensors
from shufflefl_mq.training.task import Task
from shufflefl_mq.training.trainer import Trainer


def create_rows(row_count):
    inputs = 3 + torch.randn(row_count, 4, generator=torch.Generator().manual_seed(row_count))
    return TensorDataset(inputs, inputs[:, :3].argmax(1))


def create_task(create_norm=lambda: nn.BatchNorm1d(6), personal=()):
    def create_model():
        return nn.Sequential(nn.Linear(4, 6), create_norm(), nn.Tanh(), nn.Linear(6, 3))

    return Task(model=create_model, loss=F.cross_entropy, personal=personal)


def create_instance_norm():
    return nn.Sequential(nn.Unflatten(1, (2, 3)), nn.InstanceNorm1d(2, track_running_stats=True), nn.Flatten())


@pytest.mark.slow
def test_the_global_model_of_a_digits_cnn_with_three_batch_norms_learns():
    def create_model():
        blocks = [
            nn.Sequential(nn.Conv2d(channel_count, 8, 3), nn.BatchNorm2d(8), nn.ReLU()) for channel_count in (1, 8, 8)
        ]
        return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(32, 10))

    images, labels = map(torch.from_numpy, load_digits(return_X_y=True))
    images, task = images.float().view(-1, 1, 8, 8) / 8 - 1, Task(model=create_model, loss=F.cross_entropy)
    datasets = list(map(TensorDataset, images[:1200].split(4), labels[:1200].split(4), strict=True))
    trainer = Trainer(task, datasets, TrainingSettings(), isolates_clients=False)
    weights, velocity, rng = create_initial_weights(task), 0, np.random.default_rng(0)
    for _ in range(60):
        update = trainer.train(weights, rng.choice(300, 20, replace=False), [None] * 20).updates.mean(0)
        velocity = 0.8 * velocity + update / np.linalg.norm(update)
        weights = weights - 0.1 * velocity
    assert (build_global_model(task, weights)(images[1200:]).argmax(1) == labels[1200:]).float().mean() > 0.75


@pytest.mark.parametrize("create_norm", [lambda: nn.BatchNorm1d(6), create_instance_norm])
def test_an_update_is_the_gradient_of_the_model_that_is_scored(create_norm):
    task, rows = create_task(create_norm), create_rows(5)
    settings, weights = TrainingSettings(personal_learning_rate=1.0), create_initial_weights(task)
    updates = Trainer(task, [rows] * 4, settings).train(weights, range(4), [None] * 4).updates
    model = build_global_model(task, weights)
    gradients = torch.autograd.grad(F.cross_entropy(model(rows[:][0]), rows[:][1]), list(model.parameters()))
    np.testing.assert_allclose(updates[0], torch.cat([part.flatten() for part in gradients]), atol=1e-5)


@pytest.mark.parametrize("isolates_clients", [True, False])
@pytest.mark.parametrize("personal", [(), "1"])
def test_a_client_with_one_row_trains_under_batch_norm(personal, isolates_clients):
    task, datasets = create_task(personal=personal), [create_rows(1), create_rows(4)] * 3
    trainer = Trainer(task, datasets, TrainingSettings(), isolates_clients=isolates_clients)
    trainer.validate_data()
    trained = trainer.train(create_initial_weights(task), range(6), [None] * 6)
    assert trained.failures == {}
    assert np.abs(trained.updates).sum(1).min() > 0
    assert all(trainer.personalise(create_initial_weights(task), range(6), [None] * 6))


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize(("personal", "batch_count"), [((), 0), ("1", 1)])
def test_only_a_personal_batch_norm_updates_its_statistics(affine, personal, batch_count):
    task = create_task(lambda: nn.BatchNorm1d(6, affine=affine), personal)
    (state,) = (
        Trainer(task, [create_rows(5)], TrainingSettings()).train(create_initial_weights(task), [0], [None]).states
    )
    assert decode_personal_tensors(state)["1.num_batches_tracked"] == batch_count


def test_statistics_in_an_older_state_do_not_replace_the_fixed_ones():
    task = create_task()
    trainer = Trainer(task, [create_rows(5)], TrainingSettings(warm_start=0.5))
    states = None, safetensors.torch.save({"1.running_mean": torch.full((6,), 9.0)})
    fresh, resumed = (trainer.train(create_initial_weights(task), [0], [state]).updates for state in states)
    np.testing.assert_array_equal(resumed, fresh)
