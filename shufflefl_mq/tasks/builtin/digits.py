"""Handwritten digits of 8 x 8 pixels (Alpaydin and Kaynak, UCI), from the copy that scikit-learn ships."""

from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset
lazy from sklearn.datasets import load_digits

from shufflefl_mq.tasks.builtin.features import standardise_images
from shufflefl_mq.tasks.table_task import build_linear_model
from shufflefl_mq.training.data.partition import dirichlet
from shufflefl_mq.training.task import Task

_TRAINING_IMAGES = 1500

# Chosen by cross-validation within the training images.
_DEFAULT_SETTINGS = {
    "clients": 300,
    "rounds": 40,
    "privacy": {"clip": 0.03},
    "training": {"inner_steps": 2},
    "optimiser": {"learning_rate": 0.3},
}


def create_digits_task() -> Task:
    """Create the task: 1,500 training images, five for each of 300 clients, and 297 test images."""
    return Task(
        model=partial(build_linear_model, 64, 10),
        loss=cross_entropy,
        data=partial(_read_dataset, slice(_TRAINING_IMAGES)),
        test=partial(_read_dataset, slice(_TRAINING_IMAGES, None)),
        partition=dirichlet(0.5),
        features=_extract_features,
        defaults=_DEFAULT_SETTINGS,
    )


def _extract_features(batch: Tensor) -> Tensor:
    """Subtract half of each column's mean, which attenuates the vertical stroke common to all digits."""
    images = batch.reshape(len(batch), 8, 8).float()
    return standardise_images(images - images.mean(1, keepdim=True) / 2)


def _read_dataset(row_slice: slice) -> TensorDataset:
    images, labels = load_digits(return_X_y=True)
    rows = np.random.default_rng(0).permutation(len(labels))[row_slice]
    return TensorDataset(torch.tensor(images[rows], dtype=torch.float32), torch.tensor(labels[rows]))
