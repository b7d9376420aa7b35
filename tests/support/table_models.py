"""Exported table models with random weights."""

import numpy as np
import safetensors.torch
import torch

from shufflefl_mq.protocol.table_schema import Encoding, Table
from shufflefl_mq.storage.model_files import ModelMetadata
from shufflefl_mq.tabular.feature_map import plan_encoding
from shufflefl_mq.tasks.table_task import create_table_task
from shufflefl_mq.training.model import build_model

TOWNS = ["Leeds", "=York", "Łódź"]


def create_table(classes=("no", "yes"), *, is_fitted=True):
    """Describe `age`, `dose`, `town` and `y`, which is a number unless there are `classes`."""
    numbers = {"age": (0, 100), "dose": (0, 1)} | ({} if classes else {"y": (0, 10)})
    table = Table(target="y", numbers=numbers, categories={"town": TOWNS} | ({"y": classes} if classes else {}))
    if not is_fitted:
        return table
    # A repeated knot makes a step, which only a 32-bit 0.1 lies on.
    blocks = {
        "age": (20, 40, 70, 0.3, 0.5, 0.2, 0.1),
        "dose": (0.1, 0.1, 0.7, 0.4, 0.3, 0.3, 0),
        "town": (0.2, 0.7, 0.1),
    }
    return table.model_copy(update={"encoding": Encoding(**dict(plan_encoding(table, 1e5)) | {"blocks": blocks})})


def write_model(path, table, model_factory=None):
    """Write a model of `table` to `path`, and return its task and module."""
    task = create_table_task(table, model=model_factory)
    module, generator = build_model(task).eval().requires_grad_(False), torch.Generator().manual_seed(0)
    for parameter in module.parameters():
        parameter.normal_(std=0.4, generator=generator)
    safetensors.torch.save_file(module.state_dict(), path, ModelMetadata(table=table).to_header())
    return task, module


def create_columns(table, row_count=700):
    """Return random cells by column. Some are missing, and some numbers are outside their range."""
    rng = np.random.default_rng(0)
    return {
        "age": [None if age < 0 else age for age in rng.uniform(-10, 130, row_count).round(1).tolist()],
        "dose": rng.choice([0.1, 0.25, 0.9], row_count).tolist(),
        "town": rng.choice([*TOWNS, None], row_count).tolist(),
        "y": (rng.choice(table.classes, row_count) if table.classes else rng.exponential(6, row_count)).tolist(),
    }
