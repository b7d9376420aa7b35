"""Converts a user's `Dataset` to batches for training and evaluation."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from copy import copy
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset, default_collate

from shufflefl_mq.errors import UserError
from shufflefl_mq.training.data.batch import Batch, concatenate_batches
from shufflefl_mq.training.out_of_memory import raise_if_out_of_memory

type Features = Callable[[Any], Any] | None
type Collate = Callable[[list[Any]], Any] | None

_CHUNK_ROWS = 64
_TARGET_KEYS = ("labels", "label")
_EMPTY_BATCH = Batch.from_inputs(torch.empty(0), torch.empty(0))


class Samples:
    """A dataset in memory: as tensors after `features`, or with `collate` as the original samples."""

    def __init__(self, dataset: Dataset[Any], features: Features, collate: Collate) -> None:
        self._row_count, self._features, self._collate = count_samples(dataset), features, collate
        self._items = _read_items(dataset, range(self._row_count)) if collate else []
        self.is_collated = collate is not None
        self._full_batch = None if self._row_count else _EMPTY_BATCH
        if self._row_count and not collate:
            self._full_batch = _read_full_batch(dataset, features)

    def __len__(self) -> int:
        return self._row_count

    def get_full_batch(self) -> Batch:
        """Return all rows as one cached batch."""
        if self._full_batch is None:
            self._full_batch = self.select_rows(range(self._row_count))
        return self._full_batch

    def copy_inputs_to(self, device: str) -> Samples:
        """Return these samples with their inputs on `device`. Collated inputs stay on the host."""
        samples = copy(self)
        if not self.is_collated:
            *inputs, targets = (batch := self.get_full_batch()).tensors
            samples._full_batch = Batch(batch.tree_spec, [*(tensor.to(device) for tensor in inputs), targets])
        return samples

    def select_rows(self, row_indices: Sequence[int]) -> Batch:
        """Return these rows as a batch."""
        if self._collate is None:
            return self.get_full_batch().select_rows(row_indices)
        # Copies, because a collate function may take the labels out of its rows.
        items = [copy(self._items[row]) for row in row_indices]
        return _create_batch(self._collate(items), self._features)

    def iterate_batches(self, max_rows: int) -> Iterator[tuple[range, Batch]]:
        """Yield all rows, in consecutive batches of near-equal size."""
        count = math.ceil(self._row_count / max_rows)
        for index in range(count):
            rows = range(index * self._row_count // count, (index + 1) * self._row_count // count)
            yield rows, self.get_full_batch() if count == 1 else self.select_rows(rows)


class ClientSubset(Subset[Any]):
    """A simulated client's subset. It caches its features for both training and evaluation."""

    cached_samples: tuple[tuple[Features, Collate], Samples] | None = None


def count_samples(dataset: Dataset[Any]) -> int:
    """Return the length of `dataset`, or raise `UserError` if it is not a map-style dataset."""
    if isinstance(dataset, IterableDataset) or not (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")):
        raise UserError(f"data must be a Dataset with a length and items by index, not a {type(dataset).__name__}")
    return len(dataset)


def prepare_samples(dataset: Dataset[Any], features: Features = None, collate: Collate = None) -> Samples:
    """Read every sample once."""
    if not isinstance(dataset, ClientSubset):
        return Samples(dataset, features, collate)
    if dataset.cached_samples is None or dataset.cached_samples[0] != (features, collate):
        dataset.cached_samples = (features, collate), Samples(dataset, features, collate)
    return dataset.cached_samples[1]


def read_targets(dataset: Dataset[Any], collate: Collate) -> Tensor:
    """Return every sample's target, flattened."""
    targets = []
    for rows in batched(range(count_samples(dataset)), _CHUNK_ROWS, strict=False):
        batch = collate([*map(copy, _read_items(dataset, rows))]) if collate else _collate_rows(dataset, rows, raw=True)
        targets.append(_split_inputs_and_targets(batch)[1].flatten())
    return torch.cat(targets)


def describe_row(dataset: Dataset[Any], row_index: int) -> str:
    """Describe a row by its index, and by its index in the task's data if `dataset` is a subset."""
    if not isinstance(dataset, ClientSubset):
        return f"row {row_index}"
    sample = row_index
    while isinstance(dataset, ClientSubset):
        sample, dataset = int(dataset.indices[sample]), dataset.dataset
    return f"row {row_index} (sample {sample} of the task's data)"


def _read_full_batch(dataset: Dataset[Any], features: Features) -> Batch:
    chunks = batched(range(count_samples(dataset)), _CHUNK_ROWS if features else 64 * _CHUNK_ROWS, strict=False)
    batches = [_create_batch(_collate_rows(dataset, rows, raw=bool(features)), features) for rows in chunks]
    if not all(batch.is_row_aligned for batch in batches):
        raise UserError("features must keep one row for each sample")
    if len({batch.signature for batch in batches}) > 1:
        raise UserError("samples must be of one shape and type; give the Task a `collate` function that pads them")
    return concatenate_batches(batches)


def _create_batch(collated: Any, features: Features) -> Batch:
    inputs, targets = _split_inputs_and_targets(collated)
    if isinstance(features, nn.Module) and isinstance(inputs, Tensor):
        inputs = inputs.to(next(features.parameters(), inputs).device)
    if features:
        with torch.no_grad():
            inputs = features(inputs)
    batch = Batch.from_inputs(inputs, targets)
    # One device and one memory layout, because the layout of one batch could otherwise select a group's kernels.
    return batch.map_tensors(lambda value: value.cpu().contiguous() if value.layout == torch.strided else value.cpu())


def _split_inputs_and_targets(batch: Any) -> tuple[Any, Tensor]:
    inputs: Any
    if isinstance(batch, Mapping) and (key := next((key for key in _TARGET_KEYS if key in batch), None)):
        inputs, targets = {name: batch[name] for name in batch if name not in _TARGET_KEYS}, batch[key]
    elif isinstance(batch, list | tuple) and len(batch) >= 2:
        inputs, targets = batch[0] if len(batch) == 2 else tuple(batch[:-1]), batch[-1]
    else:
        raise UserError('each sample of the data must be a pair (input, target), or a dict with "labels"')
    if not isinstance(targets, Tensor) or not targets.ndim:
        raise UserError("targets must be numbers or tensors, one for each sample; number the classes from 0")
    targets = targets.cpu()
    # Losses require classes as int64, whatever width they were stored in.
    return inputs, targets.detach() if targets.is_floating_point() else targets.long()


def _collate_rows(dataset: Dataset[Any], row_indices: Sequence[int], *, raw: bool) -> Any:
    """Apply `default_collate`. With `raw`, lists in the inputs of a pair stay lists, for `features` to read."""
    # Exact types only, because a subclass may change what an item is.
    if isinstance(dataset, Subset) and type(dataset) in (Subset, ClientSubset):
        return _collate_rows(dataset.dataset, [int(dataset.indices[row]) for row in row_indices], raw=raw)
    if type(dataset) is TensorDataset:
        return dataset[torch.from_numpy(np.array(row_indices))]
    items = [_convert_lists_to_tensors(item, raw) for item in _read_items(dataset, row_indices)]
    try:
        return default_collate(items)
    except (RuntimeError, TypeError, KeyError) as error:
        raise_if_out_of_memory(error)
        raise UserError(
            "samples must be tensors, arrays, numbers or text of one shape, "
            f"or else the Task needs a `collate` function: {error}"
        ) from None


def _convert_lists_to_tensors(item: Any, raw: bool) -> Any:
    """Convert lists of numbers to tensors, since `default_collate` would batch them by position."""

    def convert_value(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: convert_value(child) for key, child in value.items()}
        if isinstance(value, list) and value and isinstance(value[0], int | float | list):
            with suppress(ValueError, TypeError):
                return torch.tensor(value)
        return value

    if isinstance(item, list | tuple) and item:
        return *(item[:-1] if raw else map(convert_value, item[:-1])), convert_value(item[-1])
    return convert_value(item)


def _read_items(dataset: Dataset[Any], row_indices: Sequence[int]) -> list[Any]:
    items = []
    for row in row_indices:
        try:
            items.append(dataset[row])
        except UserError:
            raise
        except Exception as error:
            raise_if_out_of_memory(error)
            raise UserError(f"sample {row} cannot be read: {type(error).__name__}: {error}") from error
    return items
