"""Reading a client's or site's datasets from any accepted form of input, and fine-tuning on them."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from torch.utils.data import ConcatDataset, Dataset, Subset

from shufflefl_mq.errors import UserError
from shufflefl_mq.protocol.layout import Weights
from shufflefl_mq.protocol.settings import TrainingSettings
from shufflefl_mq.tabular.ids import describe_id_conflict, get_legacy_id, normalise_id, parse_id_argument
from shufflefl_mq.tabular.records import TableRecords, ValidationReport, read_records
from shufflefl_mq.tasks.data_files import read_dataset
from shufflefl_mq.tasks.table_task import TableTask, records_to_dataset
from shufflefl_mq.training.data.samples import count_samples
from shufflefl_mq.training.task import Task
from shufflefl_mq.training.trainer import Trainer

DataInput = Dataset[Any] | Sequence[Dataset[Any]] | Mapping[Any, Dataset[Any]] | str | PathLike[str]

_TABLE_BATCH_ROWS, _TABLE_BATCH_ELEMENTS = 8192, 1 << 24
MAPPING_ID_SOURCE = ""
"""The value of `person_column` when the ids are the keys of a mapping."""


@dataclass(frozen=True)
class SiteDatasets:
    """Each person's dataset. Row errors go to `validation_report`, and the caller decides whether they are fatal."""

    datasets: Sequence[Dataset[Any]]
    validation_report: ValidationReport = field(default_factory=ValidationReport)
    person_column: str | None = None
    """The id column, or `MAPPING_ID_SOURCE`. With None there are no ids, and `datasets` are in key order."""
    ids: Sequence[str] = ()
    files: Sequence[Path] = ()
    table_dataset: Dataset[Any] | None = None
    """Everyone's samples together, when they come from a table and so are known to be well formed."""
    legacy_ids: Mapping[str, str] = field(default_factory=dict)
    """As for `TableRecords`."""

    def describe_dataset(self, index: int) -> str:
        """Name `datasets[index]` for an error message."""
        if self.ids:
            return f"id {self.ids[index]!r}"
        return str(self.files[index]) if self.files else f"client {index}"

    def concatenate_datasets(self, excluded_indices: Container[int | None] = ()) -> Dataset[Any] | None:
        """Return all samples as one dataset, or None if there are none."""
        datasets = [dataset for index, dataset in enumerate(self.datasets) if index not in excluded_indices]
        if not datasets or self.table_dataset is not None:
            return self.table_dataset if datasets else None
        return ConcatDataset(datasets) if len(datasets) > 1 else datasets[0]


def read_site_datasets(
    task: Task, data: DataInput, person_column: str | None, *, has_multiple_keys: bool
) -> SiteDatasets:
    """Read `data`. With multiple keys and no ids, a path is a directory with one entry per key."""
    if isinstance(data, str | PathLike):
        if not (path := Path(data)).exists():
            raise UserError(f"there is no data at {path}")
        if person_column is not None:
            return _read_table_datasets(task, path, person_column)
        if has_multiple_keys and isinstance(task, TableTask) and not path.is_dir():
            raise UserError(f"say which column of {path} holds each person's id, with --person")
        entries = sorted(entry for entry in path.glob("*") if not entry.name.startswith("."))
        return _read_file_datasets(task, entries if has_multiple_keys else [path])
    if person_column is not None:
        raise UserError("person names a column, so data must be the path of a table")
    # A list may also hold samples, so it means one dataset per key only if every item is a torch Dataset.
    datasets: Any = data
    if isinstance(data, Mapping):
        return _read_mapping_datasets(data)
    is_list = isinstance(data, list | tuple) and data and all(isinstance(dataset, Dataset) for dataset in data)
    return SiteDatasets(list(datasets) if is_list else [datasets])


def _read_table_datasets(task: Task, path: Path, person_column: str) -> SiteDatasets:
    if not isinstance(task, TableTask):
        raise UserError("--person names a column, but this task has no table; in Python, map each id to its data")
    task.table.validate_person_column(person_column)
    records = _read_table(task, path, person_column=person_column)
    rows = records_to_dataset(records)
    datasets = [Subset(rows, indices.tolist()) for indices in records.group_rows_by_person()]
    ids = [name for _, name in records.people]
    report, legacy_ids = records.validation_report, records.legacy_ids
    return SiteDatasets(datasets, report, person_column, ids, table_dataset=rows, legacy_ids=legacy_ids)


def _read_file_datasets(task: Task, paths: Sequence[Path]) -> SiteDatasets:
    if not isinstance(task, TableTask):
        return SiteDatasets([read_dataset(task, path) for path in paths], files=paths)
    report = ValidationReport()
    datasets = [records_to_dataset(_read_table(task, path, report=report)) for path in paths]
    return SiteDatasets(datasets, report, files=paths)


def _read_table(task: TableTask, path: Path, **options: Any) -> TableRecords:
    try:
        return read_records(task.table, path, **options)
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"cannot read {path}: {type(error).__name__}: {error}") from error


def _read_mapping_datasets(data: Mapping[Any, Dataset[Any]]) -> SiteDatasets:
    report, raw_ids, legacy_ids = ValidationReport(), dict[str, str](), dict[str, str]()
    datasets: dict[str, Dataset[Any]] = {}
    for name, dataset in data.items():
        count_samples(dataset)  # Rejects anything but a Dataset.
        try:
            raw_id = parse_id_argument(name)
        except UserError as error:
            report.add_error(str(error))
            continue
        if (person := normalise_id(raw_id)) in raw_ids:
            report.add_error(f"data: {describe_id_conflict(raw_id, raw_ids[person])}")
            datasets.pop(person, None)
        else:
            raw_ids[person], datasets[person] = raw_id, dataset
            if legacy_id := get_legacy_id(str(name)):
                legacy_ids[person] = legacy_id
    if not data:
        report.add_error("data: the mapping holds nobody")
    return SiteDatasets(list(datasets.values()), report, MAPPING_ID_SOURCE, list(datasets), legacy_ids=legacy_ids)


def fine_tune_on_dataset(
    task: Task,
    dataset: Dataset[Any] | None,
    weights: Weights,
    settings: TrainingSettings,
    device: str,
    *,
    local_only: bool = False,
) -> bytes:
    """Fine-tune on all of `dataset` as one client. Return the personal state, which is empty on failure."""
    fixed_parameters = settings.local_only_parameters if local_only else settings.fine_tune_parameters
    if isinstance(task, TableTask) and not fixed_parameters:
        # Gradients are summed over all rows, so the batch size only bounds memory, and a table's rows are small.
        batch_size = min(_TABLE_BATCH_ROWS, _TABLE_BATCH_ELEMENTS // weights.size)
        settings = settings.model_copy(update={"batch_size": max(settings.batch_size, batch_size)})
    trainer = Trainer(task, [dataset], settings, device=device)
    return trainer.personalise(weights, [0], [None], local_only=local_only, use_all_rows=True)[0]
