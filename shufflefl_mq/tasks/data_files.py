"""Reading and writing one client's dataset file."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch.utils.data import Dataset, TensorDataset

from shufflefl_mq.errors import UserError
from shufflefl_mq.training.data.samples import count_samples, prepare_samples
from shufflefl_mq.training.task import Task


def read_dataset(task: Task, path: Path) -> Dataset[Any]:
    """Read a dataset with `task.load`, or else from a `.npz` file with arrays `x` and `y`."""
    if not path.exists():
        raise UserError(f"there is no data at {path}")
    if task.load is None:
        return _read_npz(path)
    try:
        dataset = task.load(path)
    except Exception as error:
        raise UserError(f"the task cannot load {path}: {type(error).__name__}: {error}") from error
    count_samples(dataset)  # Rejects anything but a Dataset.
    return dataset


def write_dataset(dataset: Dataset[Any], path: Path) -> None:
    """Write the `.npz` file that `read_dataset` reads."""
    batch = prepare_samples(dataset).get_full_batch()
    if not isinstance(batch.inputs, torch.Tensor):
        raise UserError("a .npz file holds one array of inputs, so these samples need the Task's own `load=`")
    with path.open("wb") as file:  # Given a name, numpy would add a suffix to it.
        np.savez(file, x=batch.inputs.numpy(), y=batch.targets.numpy())


def _read_npz(path: Path) -> TensorDataset:
    requirement = f"{path} must be a .npz file with numeric arrays x and y, one row for each sample"
    if not zipfile.is_zipfile(path):
        raise UserError(f"{requirement}; for another format give the Task `load=`")
    try:
        with np.load(path, allow_pickle=False) as arrays:
            if (size := sum(entry.file_size for entry in arrays.zip.infolist())) > psutil.virtual_memory().available:
                raise MemoryError(f"it unpacks to {size / 2**30:,.1f} GiB")
            inputs, targets = torch.from_numpy(arrays["x"]), torch.from_numpy(arrays["y"])
    except MemoryError as error:  # Also from numpy, when an array's header declares more than the file holds.
        raise UserError(f"{path} is damaged, or too large for this machine's memory: {error}") from None
    except (OSError, KeyError, ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{requirement}: {error}") from None
    if not inputs.ndim or inputs.shape[:1] != targets.shape[:1]:
        raise UserError(f"{requirement}, but their shapes are {list(inputs.shape)} and {list(targets.shape)}")
    return TensorDataset(inputs, targets)
