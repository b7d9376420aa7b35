import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from shufflefl_mq.errors import UserError
from shufflefl_mq.evaluation.client_scores import create_evaluator, evaluate_run
from shufflefl_mq.evaluation.population import Population, create_population
from shufflefl_mq.protocol.settings import TrainingSettings
from shufflefl_mq.training.data.partition import ClassProportions, by_user
from shufflefl_mq.training.task import Task
from shufflefl_mq.training.trainer import Trainer

SETTINGS = TrainingSettings(final_steps=50, final_learning_rate=0.2, final_lam=0.01)


def create_linear_task(inputs, outputs, loss=functional.cross_entropy, **options):
    return Task(model=lambda: nn.Linear(inputs, outputs, bias=False), loss=loss, **options)


def create_one_hot_dataset(labels):
    return TensorDataset(torch.eye(3)[labels], torch.tensor(labels))


def personalise_and_score(task, population, weights):
    clients = range(len(population.datasets))
    states = Trainer(task, population.datasets, SETTINGS).personalise(weights, clients, [None] * len(clients))
    return evaluate_run(task, population, SETTINGS, weights, states.__getitem__)


def test_test_rows_are_resampled_to_each_clients_class_proportions():
    proportions = ClassProportions(np.arange(3), np.array([[0.75, 0.25, 0], [0, 1, 0], [0, 0, 1]]))
    datasets = [create_one_hot_dataset([0, 0, 0, 1]), create_one_hot_dataset([1]), create_one_hot_dataset([2])]
    population = Population(datasets, create_one_hot_dataset([0, 1, 1] * 1000), class_proportions=proportions)
    always_zero = np.array([1, 1, 1, 0, 0, 0, 0, 0, 0], np.float32)
    scores = evaluate_run(create_linear_task(3, 3), population, SETTINGS, always_zero, lambda client: None)
    assert scores.global_accuracy == pytest.approx(1 / 3)
    assert scores.baseline_metrics["accuracy"] == pytest.approx(2 / 3)
    np.testing.assert_allclose(scores.personal_by_client, [0.75, 0, np.nan], atol=0.002)
    np.testing.assert_allclose(scores.local_only_by_client, [1, 1, np.nan])


@pytest.mark.slow
def test_random_labels_score_one_in_ten_however_few_a_client_has():
    generator = torch.Generator().manual_seed(0)
    data = TensorDataset(1 + torch.randn(1000, 8, generator=generator), torch.randint(10, (1000,), generator=generator))
    task = create_linear_task(8, 10, data=data)
    scores = personalise_and_score(task, create_population(task, 160, seed=0), np.zeros(80, np.float32))
    assert scores.personal_by_client.mean() == pytest.approx(0.1, abs=0.02)
    assert scores.local_only_by_client.mean() == pytest.approx(0.1, abs=0.02)


def test_users_with_one_held_out_row_share_an_auc_within_their_group():
    # The input is the label for even users, and its opposite for odd ones.
    users = torch.arange(400) // 2
    labels = users // 2 % 2
    data = TensorDataset((labels ^ users % 2).float()[:, None], labels)
    task = create_linear_task(1, 1, nn.BCEWithLogitsLoss(), data=data, partition=by_user(users), metric="auc")
    population, groups = create_population(task, None, seed=0), np.arange(200) % 2
    scores = evaluate_run(task, population, SETTINGS, np.ones(1, np.float32), lambda _: None, groups=groups.tolist())
    assert scores.global_accuracy == 0.5
    assert scores.personal_by_client.tolist() == (1 - groups).tolist()


def test_held_out_samples_are_validated_beside_an_explicit_test_set():
    inputs = torch.ones(10, 3)
    task = create_linear_task(
        3, 3, data=TensorDataset(inputs, torch.zeros(10)), test=create_one_hot_dataset([0]), partition=by_user([7] * 10)
    )
    (row, _) = create_population(task, None, seed=0).held_out[0].indices
    inputs[row, 1] = np.nan
    with pytest.raises(UserError, match=f"sample {row} of the task's data.*NaN in column 1"):
        create_evaluator(task, create_population(task, None, seed=0))


def test_personal_accuracy_is_that_of_the_personal_model():
    # The two users label the same inputs in opposite ways, so no one model can serve both.
    signs = torch.tensor([0, 1] * 20)
    users = torch.arange(40) // 20
    task = create_linear_task(3, 3, data=TensorDataset(torch.eye(3)[signs], signs ^ users), partition=by_user(users))
    scores = personalise_and_score(task, create_population(task, None, seed=0), np.eye(3, dtype=np.float32).ravel())
    assert scores.global_accuracy == 0.5
    assert scores.personal_by_client.tolist() == [1, 1]


def test_memorising_the_training_samples_earns_nothing():
    # Every sample has its own input and a random label: easy to fit, and impossible to predict.
    labels = torch.randint(2, (400,), generator=torch.Generator().manual_seed(0))
    task = create_linear_task(
        400, 2, data=TensorDataset(10 * torch.eye(400), labels), partition=by_user(np.arange(400) % 10)
    )
    scores = personalise_and_score(task, create_population(task, None, seed=0), np.zeros(800, np.float32))
    assert scores.personal_by_client.mean() < 0.7
    assert scores.local_only_by_client.mean() < 0.7


def test_the_baseline_can_be_left_out():
    population = Population([create_one_hot_dataset([0])], create_one_hot_dataset([0]))
    settings = TrainingSettings(alone_steps=0)
    scores = evaluate_run(
        create_linear_task(3, 3), population, settings, np.eye(3, dtype=np.float32).ravel(), lambda _: None
    )
    assert scores.personal_by_client.tolist() == [1]
    assert np.isnan(scores.local_only_by_client).all()
