"""A histogram of each of a table's columns, all inside one unit ball.

Search rounds count rows between public edges, which move to the estimated quantiles. The last round splits each row
linearly between its two nearest edges, so it measures the mean of every piecewise-linear function of a column.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from shufflefl_mq.aggregation.distribution import Estimate, NumberDistribution, project_to_simplex
from shufflefl_mq.aggregation.extra_rounds import ExtraRound
from shufflefl_mq.aggregation.model_update import Float32Array, Float64Array
from shufflefl_mq.errors import UserError
from shufflefl_mq.protocol.run import Run
from shufflefl_mq.protocol.table_metadata import TableMetadata, translate_metadata_errors
from shufflefl_mq.protocol.table_schema import Table

_MIN_EDGE_COUNT, _MAX_EDGE_COUNT = 3, 15
_MAX_LENGTH = 4096  # The encoding's JSON then fits a model's metadata.
_TARGET_BUDGET_FRACTION, _CATEGORY_BUDGET_RATIO = 0.15, 0.4
_MAX_USEFUL_STDDEV = 0.08
_QUANTILE_LEVELS = np.array([0.1, 0.25, 0.5, 0.75, 0.9])


def choose_edge_count(table: Table, vector_length: int) -> int:
    """Return the most edges for each number that fit `vector_length`. A column also has a bin for missing cells."""
    fixed_length = 2 * len(table.numbers) + sum(len(values) + 1 for values in table.categories.values())
    return min((min(vector_length, _MAX_LENGTH) - fixed_length) // max(len(table.numbers), 1), _MAX_EDGE_COUNT)


def choose_round_count(table: Table, vector_length: int, noise_stddev: float) -> int:
    """Return the number of statistics rounds, or raise `UserError` if a number needs them and they do not fit."""
    if table.encoding is None or not (columns := table.columns - table.encoding.blocks.keys()):
        return 0
    unbounded = sorted(column for column in columns if table.numbers.get(column) == ())
    if (edge_count := choose_edge_count(table, vector_length)) < _MIN_EDGE_COUNT:
        if unbounded:
            raise UserError(
                f"table.numbers: this run's reports cannot hold a histogram of each of the {len(table.columns):,} "
                f"columns, so give every number a range, such as {unbounded[0]} = [0, 100]"
            )
        return 0
    # A regression depends on its target's scale more than on the rounds' cost.
    if not unbounded and table.classes and noise_stddev * math.sqrt(len(table.columns)) > _MAX_USEFUL_STDDEV:
        return 0
    return 1 + bool(table.numbers) * math.ceil(math.log(20_000 if unbounded else 200, edge_count + 1))


def _compute_weights(table: Table) -> Float64Array:
    """Return each column's scale in a report. The squares sum to 1."""
    squares = np.array([1 if column in table.numbers else _CATEGORY_BUDGET_RATIO for column in table.columns])
    if not table.classes:
        squares[-1] = max(1, (len(squares) - 1) * _TARGET_BUDGET_FRACTION / (1 - _TARGET_BUDGET_FRACTION))
    return np.asarray(np.sqrt(squares / squares.sum()))


def encode_histograms(run: Run, metadata: bytes, version: int, rows_by_client: Sequence[Float64Array]) -> Float32Array:
    """Return each client's histograms, of L2 norm at most 1, from its raw rows in the order of `Table.columns`.

    Raises `UserError` only for an invalid `run` or `metadata`. A client without rows gets zeros.
    """
    assert run.table
    table, row_counts = run.table, np.array([len(rows) for rows in rows_by_client])
    # With fewer edges, numpy raises only if there is a row, which would reveal that row.
    if (edge_count := choose_edge_count(table, run.policy.vector_length)) < _MIN_EDGE_COUNT:
        raise UserError("the run has statistics rounds, but its reports cannot hold a histogram of each column")
    with translate_metadata_errors():
        edge_rows = iter(
            np.sort(np.reshape(TableMetadata.from_bytes(metadata).edges, (len(table.numbers), edge_count)))
        )
    owners, histograms = np.repeat(np.arange(len(row_counts)), row_counts), []
    values = np.concatenate(rows_by_client).T
    for column, cells, weight in zip(table.columns, values, _compute_weights(table), strict=True):
        if column in table.categories:
            positions, missing_index = np.floor(cells), len(table.categories[column])
        elif version + 1 < run.statistics_rounds:
            positions, missing_index = next(edge_rows).searchsorted(cells), edge_count + 1
        else:
            positions, missing_index = np.interp(cells, next(edge_rows), range(edge_count)), edge_count + 1
        is_valid = np.isfinite(cells) & (positions >= 0) & (positions < missing_index)
        fractions, indices = np.modf(np.where(is_valid, positions, missing_index))
        counts = np.zeros((len(row_counts), missing_index + 2))
        np.add.at(counts, (owners, indices.astype(int)), 1 - fractions)
        np.add.at(counts, (owners, indices.astype(int) + 1), fractions)
        histograms.append(weight * counts[:, :-1] / row_counts.clip(min=1)[:, None])
    return np.concatenate(histograms, axis=1, dtype=np.float32)


class ColumnStatistics:
    """The estimates from the statistics rounds among `extra_rounds`. They are deterministic, so none is stored."""

    def __init__(self, run: Run, extra_rounds: Sequence[ExtraRound]) -> None:
        assert run.table
        self._table = table = run.table
        self._weights = _compute_weights(table)
        edge_count = choose_edge_count(table, run.policy.vector_length)
        numbers = (column for column in table.columns if column in table.numbers)
        self._numbers = {column: NumberDistribution(table.numbers[column], edge_count) for column in numbers}
        self._lengths = np.array([len(table.categories.get(name, range(edge_count + 1))) + 1 for name in table.columns])
        self._sums = {column: np.zeros(len(table.categories.get(column, "1")) + 1) for column in table.columns}
        self._precision, self._remaining_count = 0.0, run.statistics_rounds
        for entry in extra_rounds[: run.statistics_rounds]:
            # The floor is for a comparison's method without noise.
            self._apply_round(entry.mean, max(entry.noise_stddev, 1e-6), entry.report_count / run.policy.cohort)

    def build_metadata(self) -> TableMetadata:
        """Return the next statistics round's edges, or after the last round the fitted encoding."""
        if self._remaining_count:
            return TableMetadata(edges=tuple(tuple(number.edges) for number in self._numbers.values()))
        blocks = []
        for column, weight in zip(self._table.columns, self._weights, strict=True):
            *frequencies, missing_rate = self._estimate_frequencies(column, weight).value
            number = self._numbers.get(column)
            blocks.append((*number.edges, *number.knot_masses, missing_rate) if number else tuple(frequencies))
        return TableMetadata(blocks=tuple(blocks))

    def describe_columns(self) -> dict[str, dict[str, Any]]:
        """Return each column's statistics as JSON data, or nothing before the last statistics round."""
        columns: dict[str, dict[str, Any]] = {}
        for column, weight in () if self._remaining_count else zip(self._table.columns, self._weights, strict=True):
            *frequencies, missing = _list_estimates(self._estimate_frequencies(column, weight))
            columns[column] = {"missing": missing}
            if number := self._numbers.get(column):
                quantiles = _list_estimates(number.estimate_quantiles(_QUANTILE_LEVELS))
                columns[column]["mean"] = _list_estimates(number.estimate_mean())[0]
                columns[column]["quantiles"] = dict(zip(map(str, _QUANTILE_LEVELS), quantiles, strict=True))
            else:
                columns[column]["frequencies"] = dict(zip(self._table.categories[column], frequencies, strict=True))
        return columns

    def _apply_round(self, mean: list[float], noise_stddev: float, participation_rate: float) -> None:
        histograms = np.split(np.asarray(mean, np.float64), self._lengths.cumsum())[:-1]
        # Spare keys report zeros, so the fraction of the cohort with rows can be below `participation_rate`.
        precision = np.sum(self._weights**2 / self._lengths)
        measured = np.array(list(map(np.sum, histograms))) @ (self._weights / self._lengths) / precision
        if measured < participation_rate - 2 * noise_stddev / precision**0.5:
            participation_rate = max(measured, noise_stddev)
        self._precision += (round_precision := (participation_rate / noise_stddev) ** 2)
        self._remaining_count -= 1
        for column, histogram, weight in zip(self._table.columns, histograms, self._weights, strict=True):
            masses, number = histogram / weight / participation_rate, self._numbers.get(column)
            self._sums[column] += round_precision * (np.array([1 - masses[-1], masses[-1]]) if number else masses)
            if number:
                present_rate = max(self._estimate_frequencies(column, weight).value[0], 0.02)
                update = number.update_cdf if self._remaining_count else number.update_knot_masses
                update(masses[:-1] / present_rate, noise_stddev / weight / participation_rate / present_rate)
                if self._remaining_count == 1:
                    number.fix_knots()

    def _estimate_frequencies(self, column: str, weight: float) -> Estimate:
        """Return the frequency of each category, or of any number, followed by the missing rate."""
        raw, margin = self._sums[column] / self._precision, 1.96 / weight / math.sqrt(self._precision)
        low, high = np.clip([raw - margin, raw + margin], 0, 1)
        return Estimate(project_to_simplex(raw).clip(low, high), low, high)


def _list_estimates(estimate: Estimate) -> list[dict[str, float]]:
    return [dict(zip(Estimate._fields, values, strict=True)) for values in np.transpose(estimate).tolist()]
