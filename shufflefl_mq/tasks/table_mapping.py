"""Maps a model's weights from one description of a table to another, by column and value name."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from shufflefl_mq.errors import UserError
from shufflefl_mq.protocol.table_schema import Table, normalise_column_name
from shufflefl_mq.tabular.cells import CategoryParser, InvalidCellError
from shufflefl_mq.tabular.encoding import create_encoder
from shufflefl_mq.tabular.feature_map import get_block
from shufflefl_mq.tasks.table_task import TargetScaler

type Array = NDArray[Any]

# A class that the old model never saw starts at under 1% of the probability of its likeliest class.
_NEW_CLASS_LOGIT_OFFSET = -math.log(100)


def inherit_encoding(old: Table | None, new: Table) -> Table:
    """Return `new` with the encoding that weights trained on `old` need. The run then fits only the added columns."""
    if old is None or old.encoding is None:
        if unbounded := [column for column, bounds in new.numbers.items() if not bounds]:
            raise UserError(f"it scales each number by its range, so table.numbers needs one for {unbounded[0]!r}")
        return new.model_copy(update={"encoding": None})
    blocks = {}
    for column, (old_column, positions) in _match_columns(old, new).items():
        block = get_block(old, old_column)
        if values := new.categories.get(column):
            blocks[column] = tuple(block[positions[index]] if index in positions else 0 for index in range(len(values)))
        elif old.numbers[old_column] or old_column in old.encoding.blocks:  # Or else that run ended before training.
            blocks[column] = tuple(block)
    encoding = old.encoding.model_copy(update={"blocks": blocks, "factors": ()})
    indices = _match_inputs(old, new.model_copy(update={"encoding": encoding}))
    factors = tuple(indices[index] for index in old.encoding.factors if index in indices)
    return new.model_copy(update={"encoding": encoding.model_copy(update={"factors": factors})})


def map_tensors(tensors: Mapping[str, Array], old: Table, new: Table, model: nn.Module) -> dict[str, Array]:
    """Convert `tensors`, trained on `old`, so that `model` makes the same predictions from rows of `new`.

    A new column or category value starts with zero weights. Raises `UserError` if there is no such conversion.
    """
    mapped = dict(tensors)
    if (old.target, old.numbers, old.categories) == (new.target, new.numbers, new.categories):
        return mapped
    _match_columns(old, new)
    layers = list(_list_layers(model, ""))
    for (prefix, layer), axis, old_size, convert in (
        (layers[0], 1, len(old.input_names), _map_inputs),
        (layers[-1], 0, len(old.classes) or 1, _map_outputs),
    ):
        weight, bias = (mapped.get(prefix + name) for name in ("weight", "bias"))
        if (
            type(layer) is not nn.Linear
            or layer.bias is None
            or not all(parameter.requires_grad for parameter in layer.parameters())
            or weight is None
            or bias is None
            or (weight.ndim, bias.shape) != (2, weight.shape[:1])
            or weight.shape[axis] != old_size
        ):
            raise UserError(
                "its table has other columns, ranges or values. Weights are mapped by name only for an nn.Linear, "
                "or an nn.Sequential that starts and ends with a trainable one with a bias; keep the old description"
            )
        mapped[prefix + "weight"], mapped[prefix + "bias"] = convert(weight.astype(float), bias.astype(float), old, new)
    return mapped


def _describe_target(table: Table) -> str:
    return f"the {'category' if table.classes else 'number'} {table.target!r}"


def _list_layers(model: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """Yield layers in execution order, which only these containers guarantee."""
    if type(model) in (nn.Sequential, TargetScaler):
        for name, child in model.named_children():
            yield from _list_layers(child, f"{prefix}{name}.")
    else:
        yield prefix, model


def _match_columns(old: Table, new: Table) -> dict[str, tuple[str, dict[int, int]]]:
    """Map each column of `new` that `old` has to its old name, and each input's position to its old position."""
    if normalise_column_name(old.target) != normalise_column_name(new.target) or bool(old.classes) != bool(new.classes):
        mismatch = f"it predicts {_describe_target(old)}, but table.target is {_describe_target(new)}"
        raise UserError(f"{mismatch}; remove start_from")
    new_columns, matches = {normalise_column_name(column): column for column in new.columns}, {}
    for old_column in old.columns:
        column = new_columns.get(normalise_column_name(old_column), "")
        if old_column in old.numbers and column in new.numbers:
            input_count = 1 + (old.encoding.curve_count if old.encoding else 1)
            matches[column] = old_column, dict(enumerate(range(input_count)))
        elif old_column in old.categories and column in new.categories:
            matches[column] = old_column, _match_values(column, old.categories[old_column], new.categories[column])
        else:
            section = "numbers" if old_column in old.numbers else "categories"
            raise UserError(f"it uses the column {old_column!r}, which is not in table.{section}; list it there")
    return matches


def _match_inputs(old: Table, new: Table) -> dict[int, int]:
    """Map the index of each of `old.main_inputs` that `new` keeps to its new index."""
    old_indices, new_indices = ({key: index for index, key in enumerate(table.main_inputs)} for table in (old, new))
    return {
        old_indices[old_column, old_position]: new_indices[column, position]
        for column, (old_column, positions) in _match_columns(old, new).items()
        for position, old_position in positions.items()
        if column != new.target
    }


def _map_inputs(weight: Array, bias: Array, old: Table, new: Table) -> tuple[Array, Array]:
    indices, main_count = _match_inputs(old, new), len(old.main_inputs)
    if old.encoding:
        # A removed value's centred indicator is a constant, which moves to its pairs' other factors and to the bias.
        constants = create_encoder(old).encode_rows(torch.full((1, len(old.input_columns)), math.nan))[0].numpy()
        pair_indices = count(len(new.main_inputs))
        for index, (left, right) in enumerate(old.pairs, main_count):
            if left in indices and right in indices:
                indices[index] = next(pair_indices)
            else:
                removed, other = (right, left) if left in indices else (left, right)
                weight[:, other] += weight[:, index] * constants[removed] * old.encoding.pair_scale
        removed_indices = [index for index in range(main_count) if index not in indices]
        bias = bias + weight[:, removed_indices] @ constants[removed_indices]
    mapped = np.zeros((len(weight), len(new.input_names)))
    mapped[:, list(indices.values())] = weight[:, list(indices)]
    matches = {} if old.encoding else _match_columns(old, new)
    for index, (column, position) in enumerate(new.main_inputs):
        if column in matches and column in new.numbers and not position:
            # The old input is `scale * input + shift`, except that both are 0 where the cell is missing.
            scale, shift = _convert_range(new.get_bounds(column), old.get_bounds(matches[column][0]))
            bias = bias + shift * mapped[:, index]
            mapped[:, index + 1] -= shift * mapped[:, index]
            mapped[:, index] *= scale
    return mapped, bias


def _map_outputs(weight: Array, bias: Array, old: Table, new: Table) -> tuple[Array, Array]:
    if not new.classes and new.encoding:
        return weight, bias
    if not new.classes:
        scale, shift = _convert_range(old.get_bounds(old.target), new.get_bounds(new.target))
        return scale * weight, scale * bias + shift
    indices = _match_values(new.target, old.classes, new.classes)
    old_rows = np.column_stack([weight, bias])[list(indices.values())]
    rows = np.tile(old_rows.mean(0), (len(new.classes), 1))
    rows[:, -1] += _NEW_CLASS_LOGIT_OFFSET
    rows[list(indices)] = old_rows
    return rows[:, :-1], rows[:, -1]


def _convert_range(source: tuple[float, float], destination: tuple[float, float]) -> tuple[float, float]:
    """Return the scale and shift from a number normalised over `source` to one normalised over `destination`."""
    width = destination[1] - destination[0]
    return (source[1] - source[0]) / width, (sum(source) - sum(destination)) / width


def _match_values(column: str, old_values: Sequence[str], new_values: Sequence[str]) -> dict[int, int]:
    """Map each new value's index to its old index, if any. Values match as cells do, so `Yes` matches `yes`."""
    parser, indices = CategoryParser(old_values), {}
    for index, value in enumerate(new_values):
        with suppress(InvalidCellError):
            if not math.isnan(old_index := parser.parse_cell(value, allow_decimal_comma=False)):
                indices[index] = int(old_index)
    removed = sorted(set(range(len(old_values))) - set(indices.values()))
    added = sorted(set(range(len(new_values))) - indices.keys())
    if removed and added:
        raise UserError(
            f"the column {column!r} has lost the value {old_values[removed[0]]!r} and gained "
            f"{new_values[added[0]]!r}, which may be the same one renamed; keep the old value in table.categories"
        )
    return indices
