"""What each column does to a table model's prediction. It uses only the public model and its encoding."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from shufflefl_mq.protocol.layout import Layout, Weights
from shufflefl_mq.protocol.table_schema import Table
from shufflefl_mq.tabular.encoding import create_encoder
from shufflefl_mq.tabular.feature_map import get_block
from shufflefl_mq.tasks.table_task import create_table_task
from shufflefl_mq.training.model import build_global_model, get_task_layout

_GRID_POINTS = 40
_MAX_CATEGORY_VALUES = 12


class ColumnEffect(NamedTuple):
    """Predictions as `column` varies, with each other column at its median or its most frequent value."""

    column: str
    values: list[Any]
    """Numbers from the 5th to the 95th percentile, or a category's most frequent values."""
    predictions: NDArray[np.float32]
    """For each of `values`, the predicted number or each class's probability."""

    @property
    def spread(self) -> float:
        """The largest difference between two predictions."""
        return float(np.ptp(self.predictions, axis=0).max())


def compute_column_effects(table: Table, layout: Layout, weights: Weights) -> list[ColumnEffect]:
    """Return each column's effect, the largest first, or none if `layout` is not the default model's."""
    if get_task_layout(task := create_table_task(table)) != layout:
        return []
    model, encoder, effects = build_global_model(task, weights), create_encoder(table), []
    grids = {column: _create_grid(table, column) for column in table.input_columns}
    reference_row = torch.tensor([[reference for _, _, reference in grids.values()]])
    for index, (column, (values, cells, _)) in enumerate(grids.items()):
        rows = reference_row.repeat(len(values), 1)
        rows[:, index] = torch.from_numpy(cells)
        outputs = encoder.apply_model(model, rows)
        predictions = outputs.softmax(1) if table.classes else outputs[:, None]
        effects.append(ColumnEffect(column, values, predictions.numpy()))
    return sorted(effects, key=lambda effect: -effect.spread)


def _create_grid(table: Table, column: str) -> tuple[list[Any], NDArray[Any], float]:
    """Return the values to plot, their form in `TableRecords.values`, and the reference value in that form."""
    block = get_block(table, column)
    if values := table.categories.get(column):
        indices = np.sort(np.argsort(-block, kind="stable")[:_MAX_CATEGORY_VALUES])
        return [values[index] for index in indices], indices, float(block.argmax())
    knots, masses = block[:-1].reshape(2, -1)
    low, median, high = np.interp([0.05, 0.5, 0.95], masses.cumsum() - masses / 2, knots)
    points = np.r_[np.linspace(low, high, _GRID_POINTS), median].clip(*table.get_bounds(column))
    cells = points if table.encoding else np.interp(points, table.get_bounds(column), (-1, 1))
    return points[:-1].tolist(), cells[:-1], float(cells[-1])
