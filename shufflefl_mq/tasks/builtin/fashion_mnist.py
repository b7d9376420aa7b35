"""Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research, 2017), from its IDX files."""

import gzip
import zlib
from collections.abc import Callable
from functools import partial
from math import prod
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from shufflefl_mq.errors import UserError
from shufflefl_mq.tasks.builtin.features import apply_gaussian_pooling, compute_scattering, standardise_images
from shufflefl_mq.tasks.table_task import build_linear_model
from shufflefl_mq.training.data.partition import dirichlet
from shufflefl_mq.training.task import Task

DEBIAN_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")
_IDX_UINT8_MAGIC = b"\0\0\x08"
_IMAGE_SIZE = 28
_SCATTERING_FEATURE_COUNT = 14**2 + 16 * 7**2 + 32 * 4**2

# Chosen on 10,000 of the training images, held out from the rest.
_DEFAULT_SETTINGS = {
    "clients": 1000,
    "rounds": 40,
    "privacy": {"clip": 0.01},
    "training": {
        "inner_steps": 2,
        "personal_learning_rate": 0.03,
        "final_steps": 20,
        "final_learning_rate": 0.003,
        "final_lam": 5.0,
        "alone_steps": 30,
        "alone_learning_rate": 0.04,
    },
}


def create_scattering_task(data_directory: Path = DEBIAN_DIRECTORY) -> Task:
    """Create the task with a linear model on scattering features."""
    return _create_task(data_directory, extract_scattering_features, _SCATTERING_FEATURE_COUNT, learning_rate=0.3)


def create_pixel_task(data_directory: Path = DEBIAN_DIRECTORY) -> Task:
    """Create the task with a linear model on standardised pixels."""
    return _create_task(data_directory, standardise_images, _IMAGE_SIZE**2, learning_rate=0.15)


def extract_scattering_features(images: Tensor) -> Tensor:
    """Compute scattering features. Each channel is standardised per image, so no dataset statistic is used."""
    grey, first, second = compute_scattering(images / 255)
    # Second-order channels are many and vary slowly, so a coarse grid loses little and shortens reports.
    channels = grey, apply_gaussian_pooling(first, grid_size=7), apply_gaussian_pooling(second, grid_size=4)
    return torch.cat([standardise_images(maps.flatten(0, 1)).view(len(images), -1) for maps in channels], 1)


def _create_task(
    data_directory: Path, features: Callable[[Tensor], Tensor], feature_count: int, *, learning_rate: float
) -> Task:
    return Task(
        model=partial(build_linear_model, feature_count, 10),
        loss=cross_entropy,
        data=partial(_read_dataset, data_directory, "train"),
        test=partial(_read_dataset, data_directory, "t10k"),
        partition=dirichlet(0.5),
        features=features,
        defaults=_DEFAULT_SETTINGS | {"optimiser": {"learning_rate": learning_rate}},
    )


def read_idx(path: Path) -> NDArray[np.uint8]:
    """Read an array of unsigned bytes from an IDX file, gzipped or not."""
    try:
        content = path.read_bytes()
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"cannot read {path}: {error}") from None
    if len(content) < 4 or not content.startswith(_IDX_UINT8_MAGIC):
        raise UserError(f"{path} is not an IDX file of unsigned bytes")
    start = 4 + 4 * content[3]
    shape = [int.from_bytes(content[offset : offset + 4], "big") for offset in range(4, start, 4)]
    if len(content) != start + prod(shape):
        raise UserError(f"{path} is damaged: it has {len(content):,} bytes, not {start + prod(shape):,}")
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape).copy()


def _read_dataset(data_directory: Path, split: str) -> TensorDataset:
    images = read_idx(_find_idx_file(data_directory, f"{split}-images-idx3-ubyte"))
    labels = read_idx(_find_idx_file(data_directory, f"{split}-labels-idx1-ubyte"))
    if images.shape[1:] != (_IMAGE_SIZE, _IMAGE_SIZE) or labels.shape != images.shape[:1] or (labels > 9).any():
        raise UserError(f"{data_directory}: the {split} files must hold 28 x 28 images, each with a label from 0 to 9")
    return TensorDataset(torch.from_numpy(images), torch.from_numpy(labels).long())


def _find_idx_file(data_directory: Path, name: str) -> Path:
    for path in (data_directory / name, data_directory / f"{name}.gz"):
        if path.is_file():
            return path
    raise UserError(
        f"{data_directory} has no {name} or {name}.gz; install Fashion-MNIST with "
        "`sudo apt-get install dataset-fashion-mnist`, or give the directory of its IDX files with --data"
    )
