"""Loading models, and personalising a global model locally, without keys, a broker or a privacy budget."""

from os import PathLike
from pathlib import Path

import safetensors.torch
from torch import nn

from shufflefl_mq.config.run_file import UserSettings
from shufflefl_mq.errors import UserError
from shufflefl_mq.inference.export import write_personalised_model
from shufflefl_mq.sites.datasets import DataInput, fine_tune_on_dataset, read_site_datasets
from shufflefl_mq.storage.model_files import ModelMetadata, read_model_metadata, read_weights
from shufflefl_mq.tasks.loader import resolve_task
from shufflefl_mq.training.frozen import collect_base_tensors, compute_frozen_sketch, matches_frozen_sketch
from shufflefl_mq.training.model import build_model, build_personal_model, get_task_layout, load_tensors
from shufflefl_mq.training.task import Task
from shufflefl_mq.training.trainer import Trainer


def personalise(
    task: Task | str | None,
    model: str | PathLike[str],
    data: DataInput,
    *,
    person: str | None = None,
    out: str | PathLike[str] | None = None,
    device: str = "cpu",
) -> nn.Module:
    """Fine-tune a global model on all of `data`, and return it in eval mode. The result is not private.

    Args:
        task: The run's `Task` or its name. None uses the table description in the model file.
        model: The global model's file, from `shufflefl export`.
        data: One person's samples or a site's, in any form that `Client` accepts.
        person: The id column, when `data` is a site's table.
        out: A file to save the model in, readable only by its owner.
        device: The torch device to train on.
    """
    metadata = read_model_metadata(Path(model))
    task = _resolve_matching_task(task, metadata, Path(model))
    weights = read_weights(Path(model), get_task_layout(task))
    site = read_site_datasets(task, data, person, has_multiple_keys=False)
    site.validation_report.raise_if_invalid()
    site.validation_report.log_warnings()
    settings = metadata.training or UserSettings().resolve_settings(task.defaults).training
    if site.table_dataset is None:
        trainer = Trainer(task, site.datasets, settings, device=device, describe_client=site.describe_dataset)
        trainer.validate_data(for_training=False)
    if not (state := fine_tune_on_dataset(task, site.concatenate_datasets(), weights, settings, device)):
        raise UserError("training failed on this data; the log has the cause")
    if out is not None:
        is_site, sketch = site.person_column is not None or len(site.datasets) > 1, compute_frozen_sketch(task)
        output_metadata = ModelMetadata(kind="site" if is_site else "personal", table=metadata.table, frozen=sketch)
        write_personalised_model(Path(out), state, output_metadata, collect_base_tensors(task))
    return build_personal_model(task, state)


def load_model(task: Task | str | None, model: str | PathLike[str]) -> nn.Module:
    """Load a global, site or personal model, in eval mode.

    Args:
        task: The run's `Task` or its name. None uses the table description in the model file.
        model: A file from `shufflefl export` or `shufflefl personalise`.
    """
    task = _resolve_matching_task(task, read_model_metadata(Path(model)), Path(model))
    module, tensors = build_model(task).eval(), safetensors.torch.load_file(model)
    if missing := [spec.name for spec in get_task_layout(task) if spec.name not in tensors]:
        raise UserError(f"{model} is not of this task's model: it has no tensor {missing[0]}")
    load_tensors(module, tensors)
    return module


def _resolve_matching_task(task: Task | str | None, metadata: ModelMetadata, path: Path) -> Task:
    task = resolve_task(task, metadata.table)
    if not matches_frozen_sketch(task, metadata.frozen):
        raise UserError(
            f"{path} was trained on other frozen weights than this task's, so its predictions would be wrong; "
            "load the same pretrained weights, at the same revision, as the run that made it"
        )
    return task
