import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from shufflefl_mq.protocol.settings import TrainingSettings
from shufflefl_mq.training.model import create_initial_weights
from shufflefl_mq.training.task import Task
from shufflefl_mq.training.trainer import Trainer


class Centring(nn.Module):
    def __init__(self, remember):
        super().__init__()
        self.remember, self.mean, self.seen = remember, None, []
        self.frozen = nn.Parameter(torch.zeros(4), requires_grad=False)
        self.linear = nn.Linear(4, 4)

    def forward(self, inputs):
        return self.linear(inputs - self.remember(self, inputs.mean(0).detach()))


def store_in_attribute(layer, mean):
    layer.mean = mean if layer.mean is None else layer.mean
    return layer.mean


def store_in_list(layer, mean):
    layer.seen.append(mean)
    return layer.seen[0]


def store_in_personal_parameter(layer, mean):
    with torch.no_grad():
        layer.linear.bias.add_(mean)
    return 0


def store_in_shared_parameter(layer, mean):
    layer.linear.weight.data.add_(mean / 100)
    return 0


def store_in_frozen_parameter(layer, mean):
    return layer.frozen.add_(mean)


def store_in_frozen_data(layer, mean):
    return layer.frozen.data.add_(mean)


class Recurrent(nn.LSTM):
    def forward(self, inputs):
        return super().forward(inputs)[0]


def compute_second_update(layer, first_clients_shift, personal=()):
    task = Task(model=lambda: nn.Sequential(layer(), nn.Linear(4, 3)), loss=cross_entropy, personal=personal)
    inputs, targets = torch.eye(4), torch.tensor([0, 1, 2, 0])
    datasets = [TensorDataset(inputs + first_clients_shift, targets), TensorDataset(inputs, targets)]
    trainer = Trainer(task, datasets, TrainingSettings())
    trainer.validate_data()
    return trainer.train(create_initial_weights(task), [0, 1], [None, None])[0][1]


@pytest.mark.parametrize(
    "remember",
    [
        store_in_attribute,
        store_in_list,
        store_in_personal_parameter,
        store_in_shared_parameter,
        store_in_frozen_parameter,
        store_in_frozen_data,
    ],
)
def test_what_a_layer_remembers_of_one_client_does_not_reach_another(remember):
    updates = [compute_second_update(lambda: Centring(remember), shift, ["0.linear.bias"]) for shift in (0, 50)]
    assert np.abs(updates[0]).max() > 0
    np.testing.assert_array_equal(*updates)


class TiedEmbedding(nn.Module):
    """`max_norm` shortens the rows that a client looks up, in place, and the output reads every row."""

    def __init__(self, frozen=False):
        super().__init__()
        self.embedding = nn.Embedding(4, 3, max_norm=0.5).requires_grad_(not frozen)
        self.middle = nn.Linear(3, 3)

    def forward(self, words):
        return self.middle(self.embedding(words)) @ self.embedding.weight.T


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("neighbours_words", [[0, 1], [0, 1, 1], [2, 2]])
def test_an_update_is_the_same_beside_a_client_whose_layer_edits_its_weights(frozen, neighbours_words):
    def compute_last_update(*words):
        task = Task(model=lambda: TiedEmbedding(frozen), loss=cross_entropy)
        trainer = Trainer(
            task, [TensorDataset(tokens, tokens) for tokens in map(torch.tensor, words)], TrainingSettings()
        )
        return trainer.train(create_initial_weights(task), range(len(words)), [None] * len(words))[0][-1]

    unbatched = compute_last_update([3, 3])
    assert np.abs(unbatched).max() > 0
    np.testing.assert_allclose(compute_last_update(neighbours_words, [3, 3]), unbatched, atol=1e-6)


def test_a_layer_that_edits_its_input_leaves_the_samples_as_they_were():
    task = Task(model=lambda: nn.Sequential(nn.LeakyReLU(0.5, inplace=True), nn.Linear(4, 3)), loss=cross_entropy)
    trainer = Trainer(task, [TensorDataset(-torch.eye(4), torch.tensor([0, 1, 2, 0]))], TrainingSettings())
    first = trainer.train(create_initial_weights(task), [0], [None])[0]
    trainer.validate_data()
    np.testing.assert_array_equal(trainer.train(create_initial_weights(task), [0], [None])[0], first)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("layer", [lambda: Recurrent(4, 4), lambda: nn.utils.weight_norm(nn.Linear(4, 4))])
def test_layers_that_rewrite_their_attributes_train(layer):
    assert (np.abs(compute_second_update(layer, 0)[:16]) > 0).any()
