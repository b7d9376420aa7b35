"""Distinguishing shape and dtype errors, which may stop a client, from invalid values, which must not."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, TensorDataset

from shufflefl_mq.protocol.table_schema import Table
from shufflefl_mq.tabular.encoding import TableEncoder
from shufflefl_mq.training.data.samples import Samples, count_samples, prepare_samples
from shufflefl_mq.training.gradients.network import Network
from shufflefl_mq.training.task import Task
from shufflefl_mq.training.validation import DataValidator

_MAX_PROBED_ROWS = 16


def find_format_error(task: Task, dataset: Dataset[Any], device: str) -> str | None:
    """Return the cause of an error that occurs in each of the first rows, with and without zeroing, or None."""
    row_count = min(count_samples(dataset), _MAX_PROBED_ROWS)

    def prepare_probe(index: int) -> Samples:
        is_zeroed, row = divmod(index, row_count)
        sample = _zero_numbers(dataset[row]) if is_zeroed else dataset[row]
        pair: Any = [sample, sample]  # BatchNorm rejects a batch of one row.
        return prepare_samples(pair, task.features, task.collate)

    validator, causes = DataValidator(Network(task, device), 2, prepare_probe), []
    for index in range(2 * row_count):
        if (error := next(validator.find_issues([index]), None)) is None:
            return None
        causes.append(error.cause)
    return causes[0] if causes else None


def make_dummy_dataset(table: Table) -> Dataset[Any]:
    """Create one sample with the shape and dtype of the rows of `table`, from its description alone."""
    target = 0 if table.classes else float(table.get_bounds(table.target)[0])
    inputs = table.input_columns if table.encoding or TableEncoder(table).is_deferred else table.input_names
    return TensorDataset(torch.ones(1, len(inputs)), torch.tensor([target]))


def _zero_numbers(value: Any) -> Any:
    match value:
        case torch.Tensor():
            return torch.zeros_like(value)
        case np.ndarray():
            return np.zeros_like(value)
        case int() | float() | np.number():
            return type(value)(0)
        case Mapping():
            return {key: _zero_numbers(item) for key, item in value.items()}
        case list():
            return list(map(_zero_numbers, value))
        case tuple():
            return tuple(map(_zero_numbers, value))
    return value
