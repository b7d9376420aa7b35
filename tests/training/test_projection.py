"""A trainer that projects its updates gives the reports of an encoder that does."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from shufflefl_mq.aggregation.model_update import ModelUpdateEncoder
from shufflefl_mq.protocol.layout import TensorSpec
from shufflefl_mq.protocol.messages.factors import encode_factors
from shufflefl_mq.protocol.messages.models import ModelScales
from shufflefl_mq.protocol.settings import TrainingSettings
from shufflefl_mq.training.model import create_initial_weights
from shufflefl_mq.training.projection import _project_on_device
from shufflefl_mq.training.task import Task
from shufflefl_mq.training.trainer import Trainer
from tests.support.harness import make_small_run

TASK = Task(model=lambda: nn.Linear(999, 3), loss=F.cross_entropy)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


def create_encoder(version, sketch_length=1100):
    policy = make_small_run(3000, privacy={"sketch_length": sketch_length}).policy
    layout = TensorSpec(name="weight", shape=(3, 999)), TensorSpec(name="bias", shape=(3,))
    factors = encode_factors([np.full((1, 1000), 0.1, np.float32)])
    return ModelUpdateEncoder(policy, ModelScales(1.0, 1.0, factors), version, layout)


@pytest.mark.parametrize(("version", "sketch_length"), [(0, 1100), (8, 1100), (8, 1500), (8, "off")])
def test_the_projection_for_an_accelerator_equals_the_encoders(version, sketch_length):
    encoder, updates = create_encoder(version, sketch_length), torch.randn(3, 3000)
    np.testing.assert_allclose(_project_on_device(encoder, updates), encoder.project(updates.numpy()), atol=1e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("isolates_clients", [True, False])
def test_projecting_in_the_trainer_changes_no_report(device, isolates_clients):
    datasets = [TensorDataset(torch.randn(3, 999), torch.tensor([0, 1, label])) for label in (2, 9, 0)]
    trainer = Trainer(TASK, datasets, TrainingSettings(), device=device, isolates_clients=isolates_clients)
    encoder, arguments = create_encoder(8), (create_initial_weights(TASK), [2, 0, 1], [None] * 3)
    whole, projected = trainer.train(*arguments), trainer.train(*arguments, encoder)
    assert (projected.updates.shape, list(projected.failures)) == ((3, 1100), [2])
    np.testing.assert_allclose(encoder.encode(projected), encoder.encode(whole), atol=1e-6)
    np.testing.assert_allclose(projected.last_column, whole.updates[:, -1:], atol=1e-6)
