"""Splits samples into training and held-out rows, so that sliding windows do not leak across the split.

Overlap of raw text, or of inputs normalised per window, is detected only through the targets. Drifting targets get
a gap too, which makes scores slightly pessimistic.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from shufflefl_mq.training.data.partition import Indices
from shufflefl_mq.training.data.samples import ClientSubset, Collate, read_targets

HELD_OUT_FRACTION = 0.2

_OVERLAP_PROBE_COUNT = 32
_MAX_OVERLAP_LAG = 1024
_MAX_TARGET_ROWS = 20_000
_MIN_CORRELATION = 0.3
_MIN_TARGET_CHANGES = 10
_MAJORITY_FRACTION = 0.9
_FIRST_LAG_VOTE, _LATER_LAG_VOTE = 0.75, 0.25
_GAPS_PER_BLOCK = 20

type _Floats = NDArray[np.float64]
type RowSplit = tuple[Indices, Indices]
"""Training rows and held-out rows."""


@dataclass(frozen=True)
class UserSplitter:
    """Holds out a fifth of each user's rows: the last ones, unless the rows are sorted by target."""

    gap_rows: int
    """Unused rows next to the held-out ones. They cost a user at most half of its training rows."""
    is_sorted_by_target: bool
    """The last rows would then hold target values that training never sees."""

    def split_rows(self, rows: Indices, rng: np.random.Generator) -> RowSplit:
        """Split one user's `rows`. A single row is for training."""
        if self.is_sorted_by_target and not self.gap_rows:
            return _split_at_random(rows, rng)
        last_start = len(rows) - _count_held_out(rows)
        start = int(rng.integers(last_start + 1)) if self.is_sorted_by_target else last_start
        return _split_block(rows, start, self._limit_gap(rows))

    def describe_split(self, rows_by_user: Sequence[Indices]) -> str:
        """Describe the held-out rows for `Result.scored_on`."""
        fraction = "a random fifth" if self.is_sorted_by_target else "the last fifth"
        description = f"{fraction} of each person's rows"
        if self.gap_rows:
            description += f", with a gap of {self.gap_rows:,} rows because neighbouring rows are dependent"
        if short_count := sum(len(rows) > 1 and self._limit_gap(rows) < self.gap_rows for rows in rows_by_user):
            description += f" ({short_count:,} people have too few rows for it, so their scores may be too high)"
        return description

    def _limit_gap(self, rows: Indices) -> int:
        return min(self.gap_rows, (len(rows) - _count_held_out(rows)) // (4 if self.is_sorted_by_target else 2))


def create_user_splitter(dataset: Dataset[Any], collate: Collate, rows_by_user: Sequence[Indices]) -> UserSplitter:
    """Measure how far each row depends on its neighbours in `dataset`. Only a simulation may compare rows."""
    series = [rows for rows in rows_by_user if len(rows) > 1]
    if not series:
        return UserSplitter(0, is_sorted_by_target=False)
    gap_rows, targets = _measure_overlap(dataset, series), _read_target_means(dataset, collate, series)
    is_sorted = _is_sorted(targets)
    return UserSplitter(gap_rows if is_sorted else max(gap_rows, _measure_correlation_range(targets)), is_sorted)


def split_pooled_rows(dataset: Dataset[Any], row_count: int, rng: np.random.Generator) -> RowSplit:
    """Hold out a random fifth of rows that have no owner, or evenly spaced blocks if neighbours overlap."""
    rows = np.arange(row_count)
    if not (gap_rows := _measure_overlap(dataset, [rows])):
        return _split_at_random(rows, rng)
    blocks = np.array_split(rows, max(row_count // (_GAPS_PER_BLOCK * gap_rows), 1))
    splits = [_split_block(block, 2 * len(block) // 5, min(gap_rows, len(block) // 5)) for block in blocks]
    training_rows, held_out_rows = map(np.concatenate, zip(*splits, strict=True))
    return training_rows, held_out_rows


def _count_held_out(rows: Indices) -> int:
    return max(int(HELD_OUT_FRACTION * len(rows)), 1) if len(rows) > 1 else 0


def _split_at_random(rows: Indices, rng: np.random.Generator) -> RowSplit:
    shuffled, count = rng.permutation(rows), _count_held_out(rows)
    return shuffled[count:], shuffled[:count]


def _split_block(rows: Indices, start: int, gap_rows: int) -> RowSplit:
    stop = start + _count_held_out(rows)
    return np.concatenate([rows[: max(start - gap_rows, 0)], rows[stop + gap_rows :]]), rows[start:stop]


def _measure_overlap(dataset: Dataset[Any], series: Sequence[Indices]) -> int:
    """Return the largest lag up to which probed rows share more values than they do with a distant row."""

    def read_values(row: int) -> _Floats:
        fields = []
        with suppress(Exception):  # `Trainer.validate_data` reports an unreadable sample, with its client.
            fields = list(_flatten_numbers(dataset[int(row)]))
        # A single integer is a class or an id, which neighbours share without overlapping.
        fields = [field for field in fields if field.size > 1 or (field != field.round()).any()]
        return np.unique(np.concatenate([[], *fields]))

    def count_shared(values: _Floats, row: int) -> int:
        return np.intersect1d(values, read_values(row), assume_unique=True).size

    positions = [(rows, index) for rows in series for index in range(max(4 * len(rows) // 5, 2), len(rows))]
    probes = []
    for choice in np.random.default_rng(0).permutation(len(positions))[:_OVERLAP_PROBE_COUNT]:
        rows, index = positions[choice]
        values = read_values(rows[index])
        probes.append((rows, index, values, count_shared(values, rows[0])))
    for lag in range(1, _MAX_OVERLAP_LAG + 1):
        probes = [probe for probe in probes if probe[1] > lag]
        votes = [np.sign(count_shared(values, rows[index - lag]) - base) for rows, index, values, base in probes]
        # Later lags need fewer votes, because a probe may be near the start of one of several joined series.
        if sum(votes) <= (_FIRST_LAG_VOTE if lag == 1 else _LATER_LAG_VOTE) * len(votes):
            return lag - 1
    return _MAX_OVERLAP_LAG


def _flatten_numbers(value: Any) -> Iterator[_Floats]:
    """Yield the numbers of a sample, as one array for each tensor, array, list of numbers or number in it."""
    if isinstance(value, Tensor):
        yield value.detach().cpu().double().flatten().numpy()
    elif isinstance(value, Mapping | tuple) or (isinstance(value, list) and not all(map(np.isscalar, value))):
        for child in value.values() if isinstance(value, Mapping) else value:
            yield from _flatten_numbers(child)
    elif np.issubdtype((array := np.asarray(value)).dtype, np.number):
        yield array.astype(np.float64).ravel()


def _read_target_means(dataset: Dataset[Any], collate: Collate, series: Sequence[Indices]) -> list[_Floats]:
    """Return each row's mean target, for evenly spaced users. Overlapping target sequences have correlated means."""
    series = series[:: max(sum(map(len, series)) // _MAX_TARGET_ROWS, 1)]
    rows = np.concatenate(series).tolist()
    if collate:  # Targets may differ in length.
        means = torch.stack([read_targets(ClientSubset(dataset, [row]), collate).double().nanmean() for row in rows])
    else:
        means = read_targets(ClientSubset(dataset, rows), None).double().view(len(rows), -1).nanmean(1)
    return np.split(means.nan_to_num(0, 0, 0).cpu().numpy(), np.cumsum(list(map(len, series)))[:-1])


def _is_sorted(targets: Sequence[_Floats]) -> bool:
    """Return whether targets change in one direction, or classes follow each other in one order, for most users."""
    before, after = _pair_at_lag(targets, 1)
    changes = np.stack([before, after], 1)[before != after]
    if len(changes) < _MIN_TARGET_CHANGES:
        # With so few changes, the last rows of a user would hold a single class.
        return 0 < len(changes) < (1 - _MAJORITY_FRACTION) * len(before)
    increasing_fraction = (changes[:, 0] < changes[:, 1]).mean()
    pairs = set(map(tuple, changes.tolist()))
    has_fixed_order = 2 * len(pairs) <= len(changes) and pairs.isdisjoint(pair[::-1] for pair in pairs)
    return has_fixed_order or bool(max(increasing_fraction, 1 - increasing_fraction) >= _MAJORITY_FRACTION)


def _measure_correlation_range(targets: Sequence[_Floats]) -> int:
    """Return the lag beyond which a user's targets are uncorrelated, from their variogram."""
    pair_count = sum(len(values) - 1 for values in targets)
    variance = sum(len(values) * values.var() for values in targets) / pair_count

    def compute_semivariance(lag: int) -> float:
        before, after = _pair_at_lag([values for values in targets if len(values) > lag], lag)
        return float(np.square(after - before).mean() / 2)

    # The second term is four standard errors of the correlation of independent rows.
    if compute_semivariance(1) >= (1 - max(_MIN_CORRELATION, 4 / pair_count**0.5)) * variance:
        return 0
    max_lag = max(map(len, targets)) - 1
    # Doubled, because correlation lowers the variance about a user's own mean, and so the first lag to reach it.
    return 2 * next((lag for lag in range(1, max_lag) if compute_semivariance(lag) >= variance), max_lag)


def _pair_at_lag(targets: Sequence[_Floats], lag: int) -> tuple[_Floats, _Floats]:
    return np.concatenate([row[:-lag] for row in targets]), np.concatenate([row[lag:] for row in targets])
