"""Predicting and scoring a table's rows with an exported model, locally and without a privacy budget."""

import csv
import math
from array import array
from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
lazy import sklearn.metrics

from shufflefl_mq.errors import UserError
from shufflefl_mq.evaluation.metrics import PredictionBatch, Scorer, resolve_metrics
from shufflefl_mq.inference.personalisation import load_model
from shufflefl_mq.logs import get_logger
from shufflefl_mq.protocol.table_schema import Table
from shufflefl_mq.storage.model_files import read_model_metadata
from shufflefl_mq.tabular.cells import cells_to_text
from shufflefl_mq.tabular.encoding import create_encoder
from shufflefl_mq.tabular.files import RowBlock, read_blocks
from shufflefl_mq.tabular.records import RecordParser, ValidationReport
from shufflefl_mq.tasks.loader import resolve_task
from shufflefl_mq.tasks.table_task import TableTask
from shufflefl_mq.training.gradients.loss import Loss
from shufflefl_mq.training.task import Task
lazy from shufflefl_mq.tabular import frames

log = get_logger(__name__)

type FilePath = str | PathLike[str]

_CHUNK_ROWS = 1 << 14
_FORMULA_PREFIXES = ("=", "+", "-", "@")


def predict(
    model: FilePath,
    data: Any,
    *,
    task: Task | str | None = None,
    person: str | None = None,
    out: FilePath | None = None,
) -> Any:
    """Predict each row's target, in order, and return a data frame of the library of `data`.

    For a path, return a dict of arrays, with each row's number in "row". A classifier has a column for each class's
    probability. An unseen category or an unreadable number counts as missing, and is logged. A malformed row gets NaN.

    Args:
        model: A table's model file, from `shufflefl export` or `personalise`.
        data: A pandas, polars or Arrow data frame, or the path of a table. It needs no target column.
        task: The run's `Task` or its name, if `table_task` was given a `model`.
        person: An id column to copy to the result, as text.
        out: A CSV file to write the result to.
    """
    columns = predict_columns(model, data, task, person, out)[0]
    return columns if isinstance(data, str | PathLike) else frames.build_frame(columns, data)


def predict_columns(
    model: FilePath, data: Any, task: Task | str | None, person_column: str | None, output_path: FilePath | None
) -> tuple[dict[str, NDArray[Any]], dict[str, Any]]:
    """Return the columns of `predict`'s result, and a summary of the input."""
    sources = [Path(path).resolve() for path in (model, data) if isinstance(path, str | PathLike)]
    if output_path is not None and Path(output_path).resolve() in sources:
        raise UserError(f"out must differ from model and data, or {output_path} would be overwritten")
    table_task, module = _load_table_model(model, task)
    table, report = table_task.table, ValidationReport()
    table.validate_person_column(person_column)
    names = [f"P({table.target} = {value})" for value in table.classes] or [f"predicted {table.target}"]
    # Growing buffers, since thousands of small arrays between the model's temporaries would fragment the heap.
    row_numbers, predictions, ids = array("q"), array("f"), list[str]()
    for block, outputs, _ in _compute_outputs(table, module, data, report, person_column, has_target=False):
        numbers = np.array([*block.row_numbers, *(number for number, _ in block.malformed_rows)], np.int64)
        values, order = np.full((len(numbers), len(names)), np.nan, np.float32), numbers.argsort()
        values[: len(outputs)] = (outputs.softmax(1) if table.classes else outputs[:, None]).numpy()
        row_numbers.frombytes(numbers[order].tobytes())
        predictions.frombytes(values[order].tobytes())
        if person_column:
            block_ids = [*cells_to_text(block.columns[-1]), *[""] * len(block.malformed_rows)]
            ids += map(block_ids.__getitem__, order.tolist())
    columns = {"row": np.asarray(row_numbers)} if isinstance(data, str | PathLike) else {}
    columns |= {person_column: np.array(ids, object)} if person_column else {}
    columns |= dict(zip(names, np.reshape(predictions, (-1, len(names))).T, strict=True))
    if output_path is not None:
        _write_csv(Path(output_path), columns, len(row_numbers))
    return columns, _summarise_input(len(row_numbers), report)


def evaluate(model: FilePath, data: Any, *, task: Task | str | None = None) -> dict[str, Any]:
    """Score a model exactly, with equal weight for each row that has a target. The result is not private.

    Return the keys of `shufflefl evaluate --json`. "evaluation" maps each metric to the model's "value" and that of
    the best "constant" predictor for these rows. An undefined value, such as the AUC of one class, is None.

    Args:
        model: A table's model file, from `shufflefl export` or `personalise`.
        data: A pandas, polars or Arrow data frame, or the path of a table.
        task: The run's `Task` or its name, if `table_task` was given a `model`.
    """
    table_task, module = _load_table_model(model, task)
    table, report = table_task.table, ValidationReport()
    output_buffer, target_buffer = array("f"), array("d")
    for _, outputs, targets in _compute_outputs(table, module, data, report, None, has_target=True):
        output_buffer.frombytes(outputs.numpy().tobytes())
        target_buffer.frombytes(targets.numpy().tobytes())
    if not (row_count := len(target_buffer)):
        raise UserError("\n".join([f"data has no rows with a value for {table.target!r}", *report.errors]))
    outputs = torch.from_numpy(np.reshape(output_buffer, (row_count, -1))).squeeze(1)
    targets = torch.from_numpy(np.asarray(target_buffer))
    if table.classes:
        targets = targets.long()
        constant = targets.bincount(minlength=len(table.classes)).double().clamp(min=1e-30).log()
    else:
        constant = targets.mean()
    values, constants = (_compute_scores(table_task, x, targets) for x in (outputs, constant.expand(outputs.shape)))
    evaluation = {name: {"value": value, "constant": constants[name]} for name, value in values.items()}
    summary = _summarise_input(row_count, report)
    return {"evaluation": evaluation, "rows_without_target": report.rows_without_target, **summary}


def _compute_scores(task: TableTask, outputs: Tensor, targets: Tensor) -> dict[str, float | None]:
    errors = sklearn.metrics.root_mean_squared_error, sklearn.metrics.mean_absolute_error
    metrics = [*task.metrics, *(("auc", "accuracy") if task.table.classes else ("r2", *errors))]
    loss, variance = Loss(task.loss, "cpu"), float(targets.double().var(correction=0)) or math.nan
    scores: dict[str, float] = {}
    # One metric at a time, since each holds its own copy of the rows.
    for name, metric in resolve_metrics(metrics, loss.infer_semantics(outputs[:2].double(), targets[:2])[0]).items():
        scorer = Scorer({name: metric}, loss, variance)
        chunks = zip(torch.split(outputs, _CHUNK_ROWS), torch.split(targets, _CHUNK_ROWS), strict=True)
        batches = (PredictionBatch.from_outputs(loss, chunk.double(), y_true) for chunk, y_true in chunks)
        scores |= scorer.compute_metrics(list(map(scorer.extract_inputs, batches)))
    return {name: score if math.isfinite(score) else None for name, score in scores.items()}


def _load_table_model(model: FilePath, task: Task | str | None) -> tuple[TableTask, nn.Module]:
    table = read_model_metadata(Path(model)).table
    if not (table or task) or not isinstance(table_task := resolve_task(task, table), TableTask):
        raise UserError(f"{model} is not a table's model, or the task is not a table's; use `load_model` in Python")
    try:
        return table_task, load_model(table_task, model)
    except UserError as error:
        raise UserError(f"{error}. If `table_task` was given a `model`, give that task with --task") from None


def _compute_outputs(
    table: Table, module: nn.Module, data: Any, report: ValidationReport, person_column: str | None, *, has_target: bool
) -> Iterator[tuple[RowBlock, Tensor, Tensor]]:
    """Yield each block of `data`, with its outputs and targets. With `has_target`, rows without one are omitted."""
    is_path, encoder = isinstance(data, str | PathLike), create_encoder(table)
    parser = RecordParser(table, Path(data) if is_path else frames.FRAME_PATH, has_target=has_target, report=report)
    columns = [*parser.columns, *filter(None, [person_column])]
    if is_path:
        blocks = read_blocks(Path(data), columns, person_column, parser.is_value)
    else:
        blocks = frames.read_frame_blocks(data, columns)
    for block in blocks:
        if block.empty_rows and not has_target:
            cells = [[*column, *[""] * len(block.empty_rows)] for column in block.columns]
            block = block._replace(row_numbers=[*block.row_numbers, *block.empty_rows], columns=cells)
        values, targets, _ = map(torch.from_numpy, parser.parse_block(block))
        yield block, encoder.apply_model(module, values).float(), targets
    if errors := list(parser.find_inconsistencies()):
        raise UserError("\n".join(errors))


def _summarise_input(row_count: int, report: ValidationReport) -> dict[str, Any]:
    for message in report.errors:
        log.warning(message)
    if report.invalid_counts:
        log.warning("unseen categories and unreadable numbers count as missing", cells=dict(report.invalid_counts))
    if malformed_count := report.error_count - report.invalid_counts.total():
        log.warning("malformed rows have no prediction", rows=malformed_count)
    report.log_warnings()
    counts = {"invalid_cells": dict(report.invalid_counts), "clamped_cells": dict(report.clamped_counts)}
    return {"rows": row_count, "malformed_rows": malformed_count, **counts, "errors": report.errors}


def _write_csv(path: Path, columns: Mapping[str, NDArray[Any]], row_count: int) -> None:
    with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(_format_cells(np.array(list(columns), object)))
        for start in range(0, row_count, _CHUNK_ROWS):
            cells = [_format_cells(values[start : start + _CHUNK_ROWS]) for values in columns.values()]
            writer.writerows(zip(*cells, strict=True))


def _format_cells(values: NDArray[Any]) -> list[Any]:
    cells: list[Any] = values.tolist()
    if values.dtype == object:
        # The apostrophe stops a spreadsheet from running the text as a formula.
        return [f"'{text}" if text.lstrip().startswith(_FORMULA_PREFIXES) else text for text in cells]
    if values.dtype == np.float32:  # Nine digits identify each value. One format call is twice as fast as many.
        return ("%.9g," * len(cells) % tuple(cells)).replace("nan", "").split(",")[:-1]
    return cells
