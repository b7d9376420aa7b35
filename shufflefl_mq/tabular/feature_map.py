"""A table's `Encoding` as arrays: curves of each number, an indicator of each category value, and their products."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shufflefl_mq.protocol.table_schema import MAX_PAIR_COUNT, Encoding, Table

type Floats = NDArray[np.float64]

# A smaller scale regularises an input, since its weight must grow further. Chosen on five real tables.
_CURVE_SCALES = {1: (1.0,), 2: (1.0, 0.3), 4: (1.0, 0.55, 0.375, 0.275)}
_INDICATOR_SCALE = 1.5
_MIN_BUDGET_FOR_PAIRS, _BUDGET_PER_PAIR = 4000, 16
_PRIOR_KNOT_COUNT = 15
MISSING_CODE = -1


def plan_encoding(table: Table, budget: float) -> Encoding:
    """Choose the default model's inputs for `budget`, the sum of the clients' epsilons. It uses no data."""
    if budget < _MIN_BUDGET_FOR_PAIRS:
        return Encoding(curve_count=2)
    inputs = table.model_copy(update={"encoding": Encoding(curve_count=4)}).main_inputs
    candidates: dict[str, list[int]] = {}
    for index, (column, position) in enumerate(inputs):
        if not position or len(table.categories.get(column, ())) > 2:
            candidates.setdefault(column, []).append(index)
    factors, pair_count = list[int](), 0
    for indices in sorted(candidates.values(), key=len):  # Categories with many values are the first to be left out.
        if pair_count + len(indices) * len(factors) <= min(budget / _BUDGET_PER_PAIR, MAX_PAIR_COUNT):
            pair_count, factors = pair_count + len(indices) * len(factors), factors + indices
    pair_scale = min(0.3, (1.1 if table.classes else 0.4) / math.sqrt(len(candidates)))
    return Encoding(curve_count=4, factors=tuple(factors if pair_count else ()), pair_scale=pair_scale)


def get_block(table: Table, column: str) -> Floats:
    """Return the entry of `Encoding.blocks` for `column`, or without one that of a uniform distribution."""
    if table.encoding and column in table.encoding.blocks:
        return np.array(table.encoding.blocks[column])
    if values := table.categories.get(column):
        return np.full(len(values), 1 / len(values))
    masses = np.r_[0.5, np.ones(_PRIOR_KNOT_COUNT - 2), 0.5] / (_PRIOR_KNOT_COUNT - 1)
    return np.concatenate([np.linspace(*table.get_bounds(column), _PRIOR_KNOT_COUNT), masses, [0]])


def get_target_scaling(table: Table) -> tuple[float, float]:
    """Return a regression's `(offset, scale)`. Its prediction is `offset + scale * output`."""
    if table.encoding is None:
        low, high = table.get_bounds(table.target)
        return (low + high) / 2, (high - low) / 2
    knots, masses = get_block(table, table.target)[:-1].reshape(2, -1)
    mean = float(masses @ knots)
    scale = math.sqrt((masses + 1e-3) @ (knots - mean) ** 2) or 1.0
    return mean + scale * table.encoding.target_shift, scale


def _build_curves(block: Floats, curve_count: int, knot_count: int) -> Floats:
    """Return `knot_count` rows, each with a knot and the values there of centred, nearly orthogonal curves."""
    knots, masses = block[:-1].reshape(2, -1)
    weights = (masses + 0.005) / (masses + 0.005).sum()
    ranks, basis = weights.cumsum() - weights / 2, [np.ones(len(knots))]
    candidates = knots - weights @ knots, ranks, np.cos(2 * np.pi * ranks), np.cos(3 * np.pi * ranks)
    for candidate in candidates[:: len(candidates) // curve_count]:
        # Gram-Schmidt. The ridge keeps a linearly dependent curve near zero, instead of amplifying rounding errors.
        ridge = 0.01 * (weights @ (candidate - weights @ candidate) ** 2) + 1e-30
        curve = candidate
        for previous in basis:
            curve = curve - previous * (weights @ (curve * previous))
        basis.append(curve / np.sqrt(weights @ curve**2 + ridge))
    curves = np.array([curve - masses @ curve for curve in basis[1:]]).T * _CURVE_SCALES[curve_count]
    rows = np.pad(np.column_stack([knots, curves]), ((1, knot_count - len(knots) - 1), (0, 0)), "edge")
    # The linear curve continues for one span beyond the outer knots, where too few rows lie to be measured.
    spans = np.ptp(rows[:, :2], axis=0)
    rows[0, :2] -= spans
    rows[-1, :2] += spans
    return rows


class FeatureMap:
    """The constants of `FittedEncoder.encode_rows`. `Encoding.blocks` never changes their inputs' count or order."""

    def __init__(self, table: Table) -> None:
        assert table.encoding
        curve_count, inputs = table.encoding.curve_count, table.main_inputs
        indices = {column: index for index, column in enumerate(table.input_columns)}
        blocks = {column: get_block(table, column) for column in indices}
        numbers = [column for column in indices if column in table.numbers]
        knot_count = 2 + max((len(blocks[column]) // 2 for column in numbers), default=0)
        points = np.array([_build_curves(blocks[column], curve_count, knot_count) for column in numbers], np.float32)
        points = points.reshape(len(numbers), knot_count, 1 + curve_count)
        self.number_indices = np.array([indices[column] for column in numbers], np.int64)
        self.knots, self.knot_gaps = points[:, :-1, 0], np.diff(points[:, :, 0]).clip(min=1e-20)
        self.curve_starts, self.curve_steps = points[:, 0, 1:], np.diff(points[:, :, 1:], axis=1)
        self.is_category = np.array([column in table.categories for column in indices], np.float32)

        is_indicator = np.array([column in table.categories or position == curve_count for column, position in inputs])
        indicators = [
            (column, position if column in table.categories else MISSING_CODE)
            for (column, position), is_selected in zip(inputs, is_indicator, strict=True)
            if is_selected
        ]
        self.indicator_columns = np.array([indices[column] for column, _ in indicators], np.int64)
        self.indicator_codes = np.array([code for _, code in indicators], np.float32)
        # A user's model, which has one curve, gets plain one-hot indicators.
        self.indicator_means = np.array([blocks[name][code] * (curve_count > 1) for name, code in indicators], "f4")
        self.indicator_scale = _INDICATOR_SCALE if curve_count > 1 else 1.0
        self.order = np.argsort(np.argsort(is_indicator, kind="stable"))
        """For each main input, its index among the curves followed by the indicators."""
        self.pairs: NDArray[Any] = np.array(table.pairs, np.int64).reshape(-1, 2)
        self.pair_scale = table.encoding.pair_scale
