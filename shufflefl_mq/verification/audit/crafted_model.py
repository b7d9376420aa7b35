"""The analyzer's attack on a site: weights that turn a change of rounding into a change of the whole update.

The accountant assumes that one person changes only their own report. This attack compares the other people's
reports, before noise, with that person absent and present.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from shufflefl_mq.aggregation.model_update import Float32Array, clip_and_append_statistics
from shufflefl_mq.protocol.messages.models import ModelScales
from shufflefl_mq.protocol.settings import TrainingSettings
from shufflefl_mq.training.task import Task
from shufflefl_mq.training.trainer import Trainer

_PERSON_COUNT = 100
_TARGET_ROW_COUNTS = (1, 15, 200)
# Each row has one category of each column. Its logit is 16 or 0 in float32, according to the order of the sum.
_COLUMN_WEIGHTS = (2.0**30, -(2.0**30), 16.0)
_CATEGORY_COUNT = 6
_SCALES = ModelScales(clip_norm=0.01, loss_scale=1.0)


@dataclass(frozen=True)
class CraftedModelResult:
    """The maximum effect of one person's presence, over the row counts tried for that person."""

    person_count: int
    changed_report_count: int
    """Other people's reports in which any bit changed."""
    shift_clip_norms: float
    """The L2 distance that the sum of the other people's reports moved. The accountant allows 0."""
    passed: bool


def run_crafted_model_attack() -> CraftedModelResult:
    """Train a site of random categorical rows on the crafted model, as a deployed client does."""
    rng, other_count = np.random.default_rng(0), _PERSON_COUNT - 1
    others = [_create_rows(row_count, rng) for row_count in rng.integers(1, 4, other_count).tolist()]
    without_target = _compute_reports(None, others)
    changed_count, shift = 0, 0.0
    for row_count in _TARGET_ROW_COUNTS:
        with_target = _compute_reports(_create_rows(row_count, rng), others)
        is_changed = (with_target.view(np.uint32) != without_target.view(np.uint32)).any(axis=1)
        changed_count = max(changed_count, int(is_changed.sum()))
        shift = max(shift, float(np.linalg.norm((with_target - without_target).sum(axis=0))))
    return CraftedModelResult(_PERSON_COUNT, changed_count, shift, passed=changed_count == 0)


def _create_rows(row_count: int, rng: np.random.Generator) -> TensorDataset:
    categories = torch.from_numpy(rng.integers(_CATEGORY_COUNT, size=(row_count, len(_COLUMN_WEIGHTS))))
    inputs = functional.one_hot(categories, _CATEGORY_COUNT).flatten(1).float()
    return TensorDataset(inputs, torch.zeros(row_count, dtype=torch.int64))


def _compute_reports(target: TensorDataset | None, others: list[TensorDataset]) -> Float32Array:
    """Return the reports of `others`. If `target` is None, the first key is unassigned."""
    logit_weights = np.repeat(np.array(_COLUMN_WEIGHTS, np.float32), _CATEGORY_COUNT)
    task = Task(model=lambda: nn.Linear(len(logit_weights), 2, bias=False), loss=functional.cross_entropy)
    weights = np.concatenate([logit_weights, np.zeros_like(logit_weights)])
    trainer = Trainer(task, [target, *others], TrainingSettings())
    trained = trainer.train(weights, range(_PERSON_COUNT), [None] * _PERSON_COUNT)
    return clip_and_append_statistics(trained.updates, trained.losses, _SCALES, version=0)[1:]
