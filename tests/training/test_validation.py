import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from shufflefl_mq import Task, UserError
from shufflefl_mq.evaluation.population import create_population
from shufflefl_mq.protocol.settings import TrainingSettings
from shufflefl_mq.training.model import create_initial_weights
from shufflefl_mq.training.trainer import Trainer


def create_rows(count=5, *, cell=1.0, target=1.0, row_index=-1):
    inputs, targets = torch.ones(count, 4), torch.ones(count)
    inputs[row_index, 2], targets[row_index] = cell, target
    return TensorDataset(inputs, targets)


def create_trainer(odd_dataset, loss=F.cross_entropy, outputs=3, create_model=None):
    task = Task(model=create_model or (lambda: nn.Linear(4, outputs)), loss=loss)
    return Trainer(
        task, [*[create_rows()] * 40, odd_dataset, create_rows()], TrainingSettings()
    ), create_initial_weights(task)


def create_batch_norm():
    return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3, track_running_stats=False))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((create_rows(cell=math.nan),), "client 40, row 4: the input is NaN in column 2"),
        ((create_rows(1000, cell=math.inf, row_index=777),), "client 40, row 777: the input is infinite"),
        ((create_rows(1000, target=3),), "client 40, row 999: the target 3 is not a class from 0 to 2"),
        ((create_rows(target=-1),), "client 40, row 4: the target -1 is not a class"),
        ((create_rows(target=0.5),), "client 40, row 4: the target 0.5 is not a class"),
        ((create_rows(target=3), lambda o, t: F.cross_entropy(o, t)), "client 40, row 4: the target 3 is not a class"),
        ((create_rows(target=math.nan), F.l1_loss, 1), "client 40, row 4: the target is NaN"),
        ((create_rows(target=2), nn.BCEWithLogitsLoss(), 1), "client 40, row 4: the target 2 is not from 0 to 1"),
        ((create_rows(target=-1), nn.BCEWithLogitsLoss(), 1), "client 40, row 4: the target -1 is not from 0 to 1"),
        ((create_rows(target=-2), nn.PoissonNLLLoss(), 1), "client 40, row 4: the target -2 is not a count"),
        ((create_rows(), F.cross_entropy, 1), "client 0.*needs an output for each class"),
        ((TensorDataset(torch.ones(2, 4), torch.ones(2, 3)),), "client 40, row 0: class probabilities"),
        (([],), "client 40: the data has no rows"),
        (([(torch.ones(5), 0)],), "client 40, row 0: RuntimeError: .*mat1"),
        ((create_rows(1), F.cross_entropy, 3, create_batch_norm), "client 40.*more than 1 value"),
        (
            (create_rows(cell=math.nan, row_index=3), F.cross_entropy, 3, create_batch_norm),
            "client 40, row 3: the input is NaN",
        ),
        (
            (
                create_rows(),
                F.cross_entropy,
                3,
                lambda: nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.ReLU(inplace=True)),
            ),
            "client 0.*modified by an inplace operation",
        ),
    ],
)
def test_invalid_data_is_rejected_with_its_client_row_and_cause(arguments, message):
    with pytest.raises(UserError, match=message):
        create_trainer(*arguments)[0].validate_data()


class ImputingLinear(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs.nan_to_num())


@pytest.mark.parametrize(
    "arguments",
    [
        (create_rows(1, target=-100),),
        (create_rows(target=-1), lambda o, t: F.cross_entropy(o, t, ignore_index=-1)),
        (create_rows(target=-1), nn.SoftMarginLoss(), 1),
        (create_rows(cell=math.nan), F.cross_entropy, 3, lambda: ImputingLinear(4, 3)),
    ],
    ids=["every target ignored", "its own ignored target", "a hinge's no", "a model that fills gaps"],
)
def test_unusual_data_that_the_task_accepts_trains(arguments):
    pool_trainer, weights = create_trainer(*arguments)
    pool_trainer.validate_data()
    assert pool_trainer.train(weights, range(42), [None] * 42).failures == {}


def test_excluded_client_has_no_update_even_where_torch_would_train_on_it(caplog):
    pool_trainer, weights = create_trainer(create_rows(target=2), nn.BCEWithLogitsLoss(), 1)
    pool_trainer.exclude_invalid_clients()
    assert "client 40, row 4: the target 2" in caplog.text
    trained = pool_trainer.train(weights, range(42), [None] * 42)
    assert trained.failures == {40: "bad data"}
    assert np.flatnonzero(np.isnan(trained.updates).any(1)).tolist() == [40]


def test_no_clients_data_decides_whether_another_is_excluded():
    def event_loss(outputs, targets):
        """As in survival analysis, it is undefined for a batch with no event."""
        return (outputs * targets).sum() / targets.sum()

    def list_excluded(neighbour):
        eventless = TensorDataset(torch.ones(5, 4), torch.zeros(5))
        # Its one event is enough for the batch that it trains on.
        late_event = TensorDataset(torch.ones(40, 4), torch.arange(40) // 39)
        task = Task(model=lambda: nn.Linear(4, 1), loss=event_loss)
        return Trainer(
            task, [create_rows(), eventless, neighbour, late_event], TrainingSettings()
        ).exclude_invalid_clients()

    assert list_excluded(create_rows()) == [1]
    assert list_excluded(create_rows(cell=math.nan)) == [1, 2]


@pytest.mark.slow
def test_small_clients_share_the_passes_of_validation():
    passes = []

    def create_model():
        layer = nn.Linear(4, 3)
        layer.register_forward_hook(lambda *_: passes.append(1))
        return layer

    Trainer(
        Task(model=create_model, loss=F.cross_entropy), [create_rows(1), create_rows(7)] * 500, TrainingSettings()
    ).validate_data()
    assert len(passes) <= 6


def test_a_simulation_names_the_sample_of_the_whole_data():
    task = Task(
        model=lambda: nn.Linear(4, 3),
        loss=F.cross_entropy,
        data=create_rows(90, target=3, row_index=71),
        test=create_rows(),
    )
    with pytest.raises(UserError, match=r"client \d+, row \d \(sample 71 of the task's data\)"):
        create_population(task, 30, seed=0)
