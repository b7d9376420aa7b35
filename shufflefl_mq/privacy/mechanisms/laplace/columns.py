"""Columns of bytes: permuting them, and the histograms that carry the same information as a permuted column."""

import io
import sys
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shufflefl_mq.privacy.mechanisms.batch import VALUE_COUNT, Rows, Sums, get_counts_dtype, has_histograms
from shufflefl_mq.privacy.mechanisms.laplace.table import INVALID_BYTE, TableSampler
from shufflefl_mq.privacy.mechanisms.laplace.top_k import sparsify_rows
from shufflefl_mq.privacy.mechanisms.shuffle import ShuffleMechanism
from shufflefl_mq.privacy.random.generator import SecureRandom
from shufflefl_mq.privacy.slices import CACHE_VALUES, iter_slices

type Histograms = NDArray[np.integer[Any]]

_TILE_VALUES = 256_000
# Up to this length, 24 random bits a value give a tie in at most one column in eight.
_MAX_SHORT_KEY_ROWS = 2048
_LOW_BYTE = 0 if sys.byteorder == "little" else -1


def permute_in_place(columns: NDArray[np.uint8], rng: SecureRandom) -> None:
    """Give each row of `columns` an exactly uniform permutation, in place."""
    height = columns.shape[1]
    for span in iter_slices(len(columns), _TILE_VALUES // height):
        tile = columns[span]
        keys = _draw_sort_keys(tile, np.uint32 if height <= _MAX_SHORT_KEY_ROWS else np.uint64, rng)
        keys.sort()
        tile[:] = keys
        # Equal keys were ordered by their values, which is not uniform, so those columns are permuted again.
        is_tied = ((keys[:, 1:] ^ keys[:, :-1]) < 256).any(axis=1)
        permute_in_place(retried := tile[is_tied], rng)
        tile[is_tied] = retried


def _draw_sort_keys[T: np.unsignedinteger[Any]](columns: Rows, dtype: type[T], rng: SecureRandom) -> NDArray[T]:
    """Store each value in the low byte of a random key, so that numpy's vectorised sort moves the values."""
    keys = rng.draw_words(dtype, *columns.shape)
    keys[..., None].view(np.uint8)[..., _LOW_BYTE] = columns
    return keys


def add_to_histograms(histograms: Histograms, rows: NDArray[np.uint8]) -> None:
    """Count each column's values into the matching row of `histograms`."""
    one = histograms.dtype.type(1)
    for columns in iter_slices(rows.shape[1], max(256, CACHE_VALUES // max(1, len(rows)))):
        chunk = histograms[columns]
        starts = np.arange(len(chunk)) * chunk.shape[1]
        for span in iter_slices(len(rows), CACHE_VALUES // len(chunk)):
            np.add.at(chunk.reshape(-1), (starts + rows[span, columns]).reshape(-1), one)


def subsample_sums(histograms: Histograms, row_count: int, sample_size: int, rng: SecureRandom) -> NDArray[np.int64]:
    """Sum `sample_size` values, fewer than `row_count`, drawn without replacement from each histogram."""
    sums = np.empty(len(histograms), np.int64)
    outputs = np.arange(histograms.shape[1], dtype=np.uint8)
    for columns in iter_slices(len(histograms), _TILE_VALUES // max(row_count, len(outputs))):
        chunk = histograms[columns]
        values = np.repeat(np.tile(outputs, len(chunk)), chunk.reshape(-1)).reshape(len(chunk), row_count)
        sums[columns] = _sum_samples(values, sample_size, rng)
    return sums


def _sum_samples(columns: NDArray[np.uint8], sample_size: int, rng: SecureRandom) -> NDArray[np.int64]:
    """Sum each row's values with the smallest keys: a uniform sample, found without sorting."""
    keys = _draw_sort_keys(columns, np.uint32, rng)
    keys.partition(sample_size)
    sampled = keys[:, :sample_size]
    sums: NDArray[np.int64] = sampled.astype(np.uint8).sum(axis=1, dtype=np.int64)
    # Only a tie across the sample's edge was decided by the values, so short keys do for any height.
    tied = np.flatnonzero((sampled.max(axis=1) ^ keys[:, sample_size]) < 256)
    if tied.size:
        sums[tied] = _sum_samples(columns[tied], sample_size, rng)
    return sums


class LaplaceShuffle(ShuffleMechanism):
    """Sorts each column of bytes by random keys, or counts it."""

    def is_valid_row(self, row: bytes) -> bool:
        return super().is_valid_row(row) and INVALID_BYTE not in row

    @cached_property
    def _sampler(self) -> TableSampler:
        return TableSampler(self.policy.nominal_levels)

    def _generate_dummy_rows(self, row_count: int, rng: SecureRandom) -> Rows:
        rows = np.empty((row_count, self.policy.dimensions), np.uint8)
        for columns in iter_slices(rows.shape[1], CACHE_VALUES // row_count):
            zeros = np.zeros(rows[:, columns].shape, np.int32)
            rows[:, columns] = self._sampler.draw_outputs(np.zeros(row_count, np.intp), zeros, rng)
        return sparsify_rows(rows, self.policy, rng)

    def _permute_columns(self, blocks: Iterable[Rows], rng: SecureRandom) -> bytes:
        # Working inside the stream's buffer leaves the whole batch in memory only once.
        stream, filled = io.BytesIO(bytes(self.policy.dimensions * self.policy.row_count)), 0
        columns = np.frombuffer(stream.getbuffer(), np.uint8).reshape(self.policy.dimensions, -1)
        for block in blocks:
            columns[:, filled : (filled := filled + len(block))] = block.T
        permute_in_place(columns, rng)
        del columns  # While a view exists, `getvalue` copies.
        return stream.getvalue()

    def _count_columns(self, blocks: Iterable[Rows]) -> Sums:
        if has_histograms(self.policy):
            histograms = np.zeros((self.policy.dimensions, VALUE_COUNT), get_counts_dtype(self.policy))
            for block in blocks:
                add_to_histograms(histograms, block)
            return histograms
        sums = np.zeros(self.policy.dimensions, get_counts_dtype(self.policy))
        for block in blocks:
            for columns in iter_slices(len(sums), CACHE_VALUES):
                sums[columns] += block[:, columns].sum(axis=0, dtype=sums.dtype)
        return sums
