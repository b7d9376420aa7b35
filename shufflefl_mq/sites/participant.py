"""A state directory's data in one run: reading, key assignment, validation and the site model."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

from torch.utils.data import Dataset

from shufflefl_mq.errors import UserError
from shufflefl_mq.logs import get_logger
from shufflefl_mq.parties.client.ledger.store import Ledger
from shufflefl_mq.protocol.layout import validate_layout
from shufflefl_mq.protocol.messages.models import GlobalModel
from shufflefl_mq.protocol.run import Run
from shufflefl_mq.protocol.table_metadata import apply_metadata
from shufflefl_mq.sites.datasets import DataInput, fine_tune_on_dataset, read_site_datasets
from shufflefl_mq.sites.format_check import find_format_error, make_dummy_dataset
from shufflefl_mq.sites.key_assignment import assign_keys
from shufflefl_mq.tasks.loader import resolve_task
from shufflefl_mq.tasks.table_task import TableTask
from shufflefl_mq.training.data.samples import count_samples
from shufflefl_mq.training.task import Task
from shufflefl_mq.training.trainer import Trainer

log = get_logger(__name__)


@dataclass(frozen=True)
class DataSummary:
    """Counts that describe valid data. They are private, and never leave the site."""

    people: int
    rows: int
    newcomers: int
    departed: int
    spare_keys: int
    rows_without_target: int
    missing: dict[str, int]
    """Empty cells, by column."""
    clamped: dict[str, int]
    """Numbers outside their range, by column."""


class Participant:
    """Reads the data without changing the ledger. Construction raises only errors that no row's content decides."""

    def __init__(
        self,
        ledger: Ledger,
        run: Run,
        task: Task | str | None,
        data: DataInput,
        *,
        person_column: str | None,
        device: str,
    ) -> None:
        self._ledger, self._run, self._device = ledger, run, device
        self.task = resolve_task(task, run.table)
        if person_column is None and isinstance(data, str | PathLike) and not ledger.is_unused(run):
            person_column = ledger.person_column or None
        has_multiple_keys = len(ledger.get_public_keys()) > 1
        self._site = read_site_datasets(self.task, data, person_column, has_multiple_keys=has_multiple_keys)
        self.assignment = assignment = assign_keys(ledger, run, self._site)
        self._dummy_dataset = make_dummy_dataset(self.task.table) if isinstance(self.task, TableTask) else None
        self.trainer = Trainer(
            self.task,
            assignment.datasets,
            run.training,
            device=device,
            describe_client=assignment.describe_client,
            dummy_dataset=self._dummy_dataset,
        )
        if task is None and self.trainer.layout != run.layout:
            raise UserError("this run has a model of its own, so --task is needed. Ask the operator for its code")
        validate_layout(run.layout, self.trainer.layout)
        self._excluded_clients: Collection[int] = ()

    def validate_data(self) -> None:
        """Raise `UserError` for any error in the data."""
        self._site.validation_report.raise_if_invalid()
        if self._site.table_dataset is None:
            self.trainer.validate_data()
            return
        # All rows of a table have one shape and dtype, so only the row count can make a model fail.
        sizes = [count_samples(dataset) for dataset in self._site.datasets]
        extremes = [self._site.datasets[sizes.index(size)] for size in (min(sizes), max(sizes))]
        Trainer(self.task, extremes, self._run.training, device=self._device).validate_data()

    def summarise_data(self) -> DataSummary:
        """Count the people, rows, key changes and imputed cells."""
        datasets, report, binding = self._site.datasets, self._site.validation_report, self.assignment.binding
        return DataSummary(
            people=len(datasets),
            rows=sum(count_samples(dataset) for dataset in datasets),
            newcomers=len(binding.added_ids),
            departed=len(binding.removed_keys),
            spare_keys=binding.unassigned_key_count,
            rows_without_target=report.rows_without_target,
            missing=dict(report.missing_counts),
            clamped=dict(report.clamped_counts),
        )

    def join_run(
        self,
        target_epsilons: Sequence[float],
        total_epsilons: Sequence[float] | None,
        *,
        trust_shuffler: bool = False,
        delta: float | None = None,
    ) -> None:
        """Reserve the run's budget and store the key assignment.

        The operators choose the task and see who joins, so an error in a row is only logged and counted.
        """
        ledger, report = self._ledger, self._site.validation_report
        has_mixed_epsilons = any(len(set(values or ())) > 1 for values in (target_epsilons, total_epsilons))
        if self._site.person_column is not None and has_mixed_epsilons:
            raise UserError("epsilon: a site's people take their keys at random, so give one value for all of them")

        # The operator's description selects a table's rows, so checking them would show in the start-up time.
        if self._site.table_dataset is None and not (self._dummy_dataset and self._site.files):
            self._excluded_clients = self.trainer.exclude_invalid_clients()
        self._validate_formats()
        for message in report.errors:
            log.error("error in the data; the client goes on", reason=message, of=report.error_count)
        report.log_warnings()
        ledger.open_accounts(self._run, target_epsilons, total_epsilons, trust_shuffler=trust_shuffler, delta=delta)
        ledger.data_error_count = report.error_count + len(self._excluded_clients)
        self.assignment.save_to_ledger(ledger)

    def _validate_formats(self) -> None:
        """Raise `UserError` for data whose shape or type does not fit the task. It would only waste the budget."""
        datasets = self.assignment.datasets
        candidates: dict[str, Dataset[Any] | None]
        if self._dummy_dataset:
            # The operator describes the table, and could make the task fail on some values. So no real row is tried.
            candidates = {"a row of the run's table": self._dummy_dataset}
        elif self._site.person_column is None:
            candidates = {self.assignment.describe_client(key): datasets[key] for key in self._excluded_clients}
        elif len(self._excluded_clients) == len(self.assignment.binding.keys):
            candidates = {"data": self._site.concatenate_datasets()}
        else:
            return  # Whether a site joins must not depend on one person's presence.
        for name, dataset in candidates.items():
            if dataset is not None and (cause := find_format_error(self.task, dataset, self._device)):
                raise UserError(f"the task cannot train on this data: {name}: {cause}")

    def fine_tune_site_model(self, final_model: GlobalModel) -> None:
        """Store the site model. No report follows the final model, and joining a later run deletes it."""
        if self._site.person_column is not None:
            excluded_indices = {self.assignment.dataset_indices[key] for key in self._excluded_clients}
            rows, weights = self._site.concatenate_datasets(excluded_indices), final_model.weights
            task = self.task.bind_table(apply_metadata(self._run.table, final_model.metadata))
            self._ledger.site_model = fine_tune_on_dataset(task, rows, weights, self._run.training, self._device)
