"""A task together with its resolved settings and initial weights."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

from shufflefl_mq.config.run_file import RunFile, UserSettings
from shufflefl_mq.errors import UserError
from shufflefl_mq.protocol.layout import Layout, Weights
from shufflefl_mq.protocol.table_schema import TableSettings
from shufflefl_mq.storage.model_files import Arrays, ModelMetadata, read_model_metadata, read_weights
from shufflefl_mq.tasks.loader import load_task
from shufflefl_mq.tasks.table_mapping import inherit_encoding, map_tensors
from shufflefl_mq.tasks.table_task import TableTask, create_table_task
from shufflefl_mq.training.frozen import matches_saved_frozen_weights
from shufflefl_mq.training.model import build_model, create_initial_weights, get_task_layout
from shufflefl_mq.training.task import Task


def _convert_initial_tensors(task: Task, tensors: Arrays, metadata: ModelMetadata) -> Arrays:
    """Convert the tensors of `start_from` so that they mean the same in `task`, or raise `UserError`."""
    if not matches_saved_frozen_weights(task, tensors, metadata.frozen):
        raise UserError(
            "it was trained on other frozen weights than this task's; "
            "load the same weights into the frozen layers in the Task's `model`"
        )
    if metadata.table and isinstance(task, TableTask):
        return map_tensors(tensors, metadata.table, task.table, build_model(task))
    return tensors


@dataclass(frozen=True)
class Experiment:
    """A task, the settings resolved over its defaults, and the model that a run starts from."""

    task: Task
    settings: RunFile
    layout: Layout
    initial_weights: Weights

    @classmethod
    def from_settings(cls, user_settings: UserSettings, task: Task | str | None = None, *, seed: int = 0) -> Self:
        """Resolve `user_settings`. `task` overrides the run file's, and `seed` fixes the initial weights."""
        settings = user_settings.resolve_settings()
        if task is None and settings.table:
            task = create_table_task(settings.table).plan_inputs(0)
        elif not isinstance(task, Task):
            task = load_task(task or settings.task, data_directory=Path(settings.data) if settings.data else None)
        settings = user_settings.resolve_settings(task.defaults)
        if settings.start_from and isinstance(task, TableTask):
            try:
                task = task.bind_table(
                    inherit_encoding(read_model_metadata(Path(settings.start_from)).table, task.table)
                )
            except UserError as error:
                raise UserError(f"cannot start from {settings.start_from}: {error}") from None
        return cls._create(task, settings, seed)

    def with_client_count(self, client_count: int) -> Self:
        """Choose the inputs of a table's default model, which depend on the population and its epsilons."""
        task, settings = self.task, self.settings
        if not isinstance(task, TableTask) or task.model_factory or settings.start_from:
            return self
        budget = client_count * statistics.fmean(settings.privacy.epsilon or [0])
        return self._create(task.plan_inputs(budget), settings, 0)

    @classmethod
    def _create(cls, task: Task, settings: RunFile, seed: int) -> Self:
        layout = get_task_layout(task)
        table = TableSettings(**dict(task.table)) if isinstance(task, TableTask) else None
        settings = settings.model_copy(update={"table": table})
        if settings.start_from:
            weights = read_weights(Path(settings.start_from), layout, partial(_convert_initial_tensors, task))
        else:
            weights = create_initial_weights(task, seed)
        return cls(task, settings, layout, weights)

    def with_site_collusion(self, site_sizes: Sequence[int] | None = None) -> Self:
        """Raise `colluding` to the largest of `site_sizes`, which default to those in the task's table."""
        if site_sizes is None:
            site_sizes = self.task.count_people_by_site() if isinstance(self.task, TableTask) else []
        privacy, max_size = self.settings.privacy, max(site_sizes, default=0)
        if max_size < 2 or privacy.colluding == "all" or privacy.colluding >= max_size:
            return self
        privacy = privacy.model_copy(update={"colluding": max_size})
        return replace(self, settings=self.settings.model_copy(update={"privacy": privacy}))
