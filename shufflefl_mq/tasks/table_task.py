"""Creating a `Task` from a table description."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from shufflefl_mq.errors import UserError
from shufflefl_mq.protocol.table_schema import Encoding, Table, TableSettings
from shufflefl_mq.tabular.encoding import TableEncoder, create_encoder
from shufflefl_mq.tabular.feature_map import get_target_scaling, plan_encoding
from shufflefl_mq.tabular.records import TableRecords, read_records
from shufflefl_mq.training.data.partition import PartitionResult, by_user, iid
from shufflefl_mq.training.gradients.loss import ScaledSquaredError
from shufflefl_mq.training.task import Task

type ModelFactory = Callable[[int, int], nn.Module]


@dataclass(frozen=True, kw_only=True, eq=False)
class TableTask(Task):
    """A task whose samples are the rows of a table. `table_task` makes one."""

    table: Table
    """The public description of the columns."""
    load_records: Callable[[], TableRecords] | None = None
    """Reads the rows of `data`, once."""
    settings: TableSettings
    model_factory: ModelFactory | None = None
    """The user's `model`, if any."""

    def bind_table(self, table: Table | None) -> Self:
        encoding = table and table.encoding
        if encoding == self.table.encoding:
            return self
        bound = self.table.model_copy(update={"encoding": encoding})
        fields = _create_model_fields(bound, self.model_factory)
        if not isinstance(self.loss, ScaledSquaredError):
            fields["loss"] = self.loss
        if encoding is None or self.table.encoding is None:  # The samples have another form.
            fields |= _create_data_fields(self.settings.model_copy(update={"encoding": encoding}))
        return replace(self, **fields)

    def plan_inputs(self, budget: float) -> Self:
        """Return this task with the inputs of a new run, before its statistics.

        Args:
            budget: The sum of the clients' epsilons. A larger one gives the default model more inputs.
        """
        encoding = Encoding(curve_count=1) if self.model_factory else plan_encoding(self.table, budget)
        return self.bind_table(self.table.model_copy(update={"encoding": encoding}))

    def count_people_by_site(self) -> list[int]:
        """Count the people at each site of `data`."""
        people = self.load_records().people if self.load_records and self.settings.site else []
        return list(Counter(site for site, _ in people).values())

    def predict(self, model: nn.Module, data: str | PathLike[str]) -> NDArray[np.float32]:
        """Predict each row's target: a number in the target's units, or a probability for each category.

        Args:
            model: A global, site or personal model of this task.
            data: A CSV, Parquet or Excel file. It needs no target column.
        """
        table = getattr(model, "table_description", self.table)
        records = read_records(table, Path(data), has_target=False)
        records.validation_report.raise_if_invalid()
        outputs = create_encoder(table).apply_model(model, torch.from_numpy(records.values))
        return (outputs.softmax(1) if self.table.classes else outputs).numpy()


def table_task(
    *,
    data: str | PathLike[str] | None = None,
    target: str,
    person: str | None = None,
    site: str | None = None,
    numbers: Sequence[str] | Mapping[str, Sequence[float] | None] | None = None,
    categories: Mapping[str, Sequence[str | float]] | None = None,
    metric: Any = None,
    model: ModelFactory | None = None,
) -> TableTask:
    """Create a task that predicts one column of a table from the others.

    Args:
        data: A CSV, Parquet or Excel file with everyone's rows. Only a simulation reads it.
        target: The column to predict: a regression if it is in `numbers`, a classification if in `categories`.
        person: The id column of `data`. A simulation creates one client per person, or without it partitions at random.
        site: The column of `data` that names each person's site. It requires `person`.
        numbers: The numeric columns, or a mapping from each to `()` or a public range `(low, high)`, which clamps
            an input.
        categories: Each categorical column, with all of its values.
        metric: As for `Task`. The default is "r2" for a number, "auc" for two values, and otherwise "accuracy".
        model: A function `(input_count, output_count)` that builds the module. It gets each number standardised,
            with a missing flag, and each category one-hot. Above 16 inputs per column on average, it must take 32- or
            64-bit floats. The default fits a curve for each number, and interactions if the budget allows.
    """
    keys = {"target": target, "person": person, "site": site, "numbers": numbers, "categories": categories}
    keys["data"] = str(data) if isinstance(data, PathLike) else data
    values = {key: value for key, value in keys.items() if value is not None}
    return create_table_task(TableSettings.parse(values, "table_task"), metric=metric, model=model).plan_inputs(0)


def create_table_task(settings: Table, *, metric: Any = None, model: ModelFactory | None = None) -> TableTask:
    """Create the task of a run file's `[table]`, or of the description in an invitation or a model file."""
    settings = TableSettings(**dict(settings))
    table = settings.description
    if settings.site and not settings.person:
        raise UserError("table: site needs person, the column that says whose row each is")
    if isinstance(model, nn.Module) or not (model is None or callable(model)):
        raise UserError("table_task: model must be a function of (inputs, outputs) that builds the module")
    metric = metric or table.metric or {0: "r2", 2: "auc"}.get(len(table.classes), "accuracy")
    fields = _create_data_fields(settings) | _create_model_fields(table, model)
    return TableTask(settings=settings, model_factory=model, metric=metric, **fields)


def _create_data_fields(settings: TableSettings) -> dict[str, Any]:
    table = settings.description
    records = _TableFile(table, settings.data, settings.person, settings.site) if settings.data else None
    return {
        "load_records": records,
        "data": (lambda: records_to_dataset(records())) if records else None,
        "partition": _PersonPartition(records) if records and settings.person else iid(),
        "load": lambda path: records_to_dataset(_TableFile(table, path)()),
    }


def _create_model_fields(table: Table, model_factory: ModelFactory | None) -> dict[str, Any]:
    encoder = create_encoder(table)
    return {
        "table": table,
        "model": partial(_build_table_model, table, encoder, model_factory or build_linear_model),
        "loss": functional.cross_entropy if table.classes else ScaledSquaredError(get_target_scaling(table)[1]),
        "features": encoder.encode_rows if table.encoding and not encoder.is_deferred else None,
    }


def records_to_dataset(records: TableRecords) -> TensorDataset:
    """Return the samples of `records`, in memory proportional to the number of cells. An `encoding` applies later."""
    encoder, values = TableEncoder(records.table), torch.from_numpy(records.values)
    inputs = values if encoder.is_deferred or records.table.encoding else encoder.encode_in_chunks(values)
    return TensorDataset(inputs, torch.from_numpy(records.targets))


@dataclass(eq=False, repr=False)
class _TableFile:
    """Reads a file without errors, on the first call. A copy for another process has the rows."""

    table: Table
    path: Path | str
    person_column: str | None = None
    site_column: str | None = None
    _records: TableRecords | None = None

    def __call__(self) -> TableRecords:
        if self._records is None:
            records = read_records(
                self.table, Path(self.path), person_column=self.person_column, site_column=self.site_column
            )
            records.validation_report.raise_if_invalid()
            records.validation_report.log_warnings()
            self._records = records
        return self._records


@dataclass(frozen=True)
class _PersonPartition:
    """A `by_user` partition that reads the table on first use."""

    load_records: Callable[[], TableRecords]

    @property
    def user_count(self) -> int:
        return len(self.load_records().people)

    def partition_samples(
        self, sample_count: int, read_labels: Callable[[], NDArray[Any]], client_count: int, rng: np.random.Generator
    ) -> PartitionResult:
        partition = by_user(self.load_records().owner_indices)
        return partition.partition_samples(sample_count, read_labels, client_count, rng)


class TargetScaler(nn.Module):
    """Maps outputs of about unit scale to the target's units, so that the weights' scale does not depend on those."""

    def __init__(self, model: nn.Module, midpoint: float, half_range: float) -> None:
        super().__init__()
        self.model, self.midpoint, self.half_range = model, midpoint, half_range

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.model(inputs)
        return outputs.reshape(len(inputs)) * self.half_range + self.midpoint


def _build_table_model(table: Table, encoder: TableEncoder, model_factory: ModelFactory) -> nn.Module:
    try:
        model = model_factory(encoder.input_count, len(table.classes) or 1)
    except TypeError as error:
        raise UserError(f"table_task: model must be a function of (inputs, outputs): {error}") from error
    if not isinstance(model, nn.Module):
        return model
    if not table.classes:
        model = TargetScaler(model, *get_target_scaling(table))
    vars(model)["table_description"] = table  # With the encoding that these weights need.
    if encoder.is_deferred or table.encoding:
        # A hook, unlike a wrapper, keeps the names of the parameters.
        model.register_forward_pre_hook(encoder.encode_arguments)
    return model


def build_linear_model(input_count: int, output_count: int) -> nn.Module:
    """Build a zero-initialised linear model. Its loss is convex, so random weights would only add noise."""
    model = nn.Linear(input_count, output_count)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    return model
