"""Encoding a table's rows, with one value per column, as a model's inputs."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from shufflefl_mq.protocol.table_schema import Table
from shufflefl_mq.tabular.feature_map import MISSING_CODE, FeatureMap
from shufflefl_mq.tabular.records import MISSING_VALUE

_MAX_INPUTS_PER_COLUMN = 16
_INPUTS_PER_CHUNK = 1 << 18


class TableEncoder:
    """Encodes `TableRecords.values`: a number as its value and a missing flag, and a category as one-hot."""

    def __init__(self, table: Table) -> None:
        columns = table.input_columns
        self._is_numeric = torch.tensor([column in table.numbers for column in columns])
        self._widths = torch.tensor([len(table.categories.get(column, range(2))) for column in columns])
        self._offsets = self._widths.cumsum(0) - self._widths
        self.input_count = len(table.input_names)
        self._chunk_rows = max(_INPUTS_PER_CHUNK // self.input_count, 1)
        """The number of rows whose inputs take about 1 MiB."""
        self.is_deferred = self.input_count > _MAX_INPUTS_PER_COLUMN * len(columns)
        """Whether datasets hold values and the model encodes each batch, since inputs would take too much memory."""

    def encode_rows(self, values: Tensor) -> Tensor:
        """Return the inputs of each row of `values`."""
        is_numeric, is_missing = self._is_numeric.to(values.device), values == MISSING_VALUE
        # Each cell sets one input. A missing category sets its first input to zero.
        codes = values.long().clamp(min=0).minimum(self._widths.to(values.device) - 1)
        indices = self._offsets.to(values.device) + torch.where(is_numeric, is_missing.long(), codes)
        entries = torch.where(is_numeric, values.masked_fill(is_missing, 1), (~is_missing).to(values.dtype))
        return values.new_zeros(*values.shape[:-1], self.input_count).scatter(-1, indices, entries)

    def encode_in_chunks(self, values: Tensor) -> Tensor:
        """Return `encode_rows(values)`, with little temporary memory."""
        inputs = values.new_empty(len(values), self.input_count)
        for start in range(0, len(values), self._chunk_rows):
            rows = slice(start, start + self._chunk_rows)
            inputs[rows] = self.encode_rows(values[rows])
        return inputs

    @torch.no_grad()
    def apply_model(self, model: nn.Module, values: Tensor) -> Tensor:
        """Return the outputs of `model` for the rows of `values`, with little temporary memory."""
        return torch.cat([model(self.encode_rows(chunk)) for chunk in torch.split(values, self._chunk_rows)])

    def encode_arguments(self, module: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """Encode raw values as a forward pre-hook, and pass encoded inputs through."""
        # A 16-bit float cannot hold a category's index.
        if arguments and arguments[0].shape[-1] == len(self._widths) and arguments[0].element_size() >= 4:
            return self.encode_rows(arguments[0]), *arguments[1:]
        return None


class FittedEncoder(TableEncoder):
    """Encodes raw numbers and category indices, with NaN where missing, by the table's `Encoding`."""

    def __init__(self, table: Table) -> None:
        super().__init__(table)
        self._constants = {name: torch.tensor(value) for name, value in vars(FeatureMap(table)).items()}

    def encode_rows(self, values: Tensor) -> Tensor:
        if values.shape[-1] != len(self._widths):
            raise ValueError(f"a row must have {len(self._widths)} values, one for each column; got {values.shape[-1]}")
        constants = SimpleNamespace(**{name: value.to(values.device) for name, value in self._constants.items()})
        numbers = values.index_select(-1, constants.number_indices).unsqueeze(-1)
        fractions = ((numbers - constants.knots) / constants.knot_gaps).clamp(0, 1).float()
        curves = constants.curve_starts + torch.einsum("...ck,ckj->...cj", fractions, constants.curve_steps)
        curves = curves.masked_fill(numbers.isnan(), 0).flatten(-2)
        codes = (values * constants.is_category).nan_to_num(MISSING_CODE).index_select(-1, constants.indicator_columns)
        indicators = (codes == constants.indicator_codes).float() - constants.indicator_means
        inputs = torch.cat([curves, indicators * constants.indicator_scale], -1).index_select(-1, constants.order)
        left, right = (inputs.index_select(-1, indices) for indices in constants.pairs.T)
        return torch.cat([inputs, left * right * constants.pair_scale], -1).to(values.dtype)


def create_encoder(table: Table) -> TableEncoder:
    """Create the encoder of the `TableRecords.values` of `table`."""
    return FittedEncoder(table) if table.encoding else TableEncoder(table)
