"""A key without valid data does the same work as one with data, and the result is discarded."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from shufflefl_mq import Task
from shufflefl_mq.protocol.settings import TrainingSettings
from shufflefl_mq.training.model import create_initial_weights
from shufflefl_mq.training.trainer import Trainer

ROWS = TensorDataset(torch.eye(3), torch.tensor([0, 1, 0]))
INVALID_ROWS = TensorDataset(torch.eye(3), torch.tensor([0, 1, 7]))


@pytest.mark.parametrize(("data", "failures"), [(None, {}), (INVALID_ROWS, {0: "bad data"})])
def test_an_unassigned_or_invalid_key_takes_as_many_passes_as_a_person_and_has_no_update(data, failures):
    passes = []

    def loss(outputs, targets):
        passes.append(len(targets))
        return nn.functional.cross_entropy(outputs, targets)

    task = Task(model=lambda: nn.Linear(3, 2), loss=loss, metric="accuracy")
    trainer, weights = Trainer(task, [ROWS, data], TrainingSettings(inner_steps=9)), create_initial_weights(task)
    trainer.exclude_invalid_clients()
    trainer.warm_up(weights)

    def train_client(client):
        passes.clear()
        return trainer.train(weights, [client], [None]), list(passes)

    (_, with_a_person), (trained, without) = train_client(0), train_client(1)
    assert without == with_a_person
    assert len(without) >= 9
    assert np.isnan(trained.updates).all()
    assert np.isnan(trained.losses).all()
    assert (trained.states, trained.failures) == ([b""], failures)
