"""Columns of packed bits. A uniformly permuted column is a uniform arrangement of its count of ones."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shufflefl_mq.privacy.mechanisms.batch import Rows, get_counts_dtype
from shufflefl_mq.privacy.mechanisms.shuffle import ShuffleMechanism
from shufflefl_mq.privacy.random.generator import SecureRandom, get_word_dtype
from shufflefl_mq.privacy.slices import CACHE_VALUES, iter_slices

type Counts = NDArray[np.unsignedinteger[Any]]

_CHUNK_BYTES = 2048
_TILE_BYTES = 1 << 20
_MAX_UNPACKED_ROWS = 32


def add_column_counts(counts: Counts, rows: Rows) -> None:
    """Add each column's number of ones to `counts`."""
    for columns in iter_slices(rows.shape[1], max(_CHUNK_BYTES, _TILE_BYTES // max(1, len(rows)))):
        addends, weight = rows[:, columns].copy(), 1
        while len(addends):
            carries = [addends[:0]]
            while len(addends) > _MAX_UNPACKED_ROWS:
                # A full adder on packed bits replaces three rows with their parity and a carry of twice the weight.
                count = len(addends) // 3
                carry, second, parity = addends[: 3 * count].reshape(3, count, -1)
                second ^= carry
                carry ^= parity
                parity ^= second
                carry |= second
                carry ^= parity
                carries.append(carry)
                addends = addends[2 * count :]
            ones = np.unpackbits(addends, axis=1).sum(axis=0, dtype=np.uint8)
            counts[8 * columns.start : 8 * columns.stop] += ones * counts.dtype.type(weight)
            addends, weight = np.concatenate(carries), 2 * weight


def sample_permuted_rows(counts: Counts, row_count: int, rng: SecureRandom) -> NDArray[np.uint8]:
    """Sample packed rows in which each column has its count of ones, at uniform and independent indices."""
    rows = np.empty((row_count, len(counts) // 8), np.uint8)
    for columns in iter_slices(rows.shape[1], _CHUNK_BYTES):
        ones = counts[8 * columns.start : 8 * columns.stop].astype(get_word_dtype(row_count))
        for row_slice, bits in _draw_rows(ones, row_count, row_count, rng):
            rows[row_slice, columns] = np.packbits(bits, axis=1)
    return rows


def subsample_counts(counts: Counts, row_count: int, sample_size: int, rng: SecureRandom) -> Counts:
    """Sample the counts of `sample_size` of the rows of `sample_permuted_rows`: a hypergeometric draw."""
    sampled = np.empty_like(counts)
    draw_count = min(sample_size, row_count - sample_size)
    for columns in iter_slices(len(counts), 8 * _CHUNK_BYTES):
        remaining = counts[columns].astype(get_word_dtype(row_count))
        for _ in _draw_rows(remaining, row_count, draw_count, rng):
            pass
        sampled[columns] = counts[columns] - remaining if draw_count == sample_size else remaining
    return sampled


def _draw_rows(
    one_counts: Counts, row_count: int, draw_count: int, rng: SecureRandom
) -> Iterator[tuple[slice, NDArray[np.bool_]]]:
    """Draw rows without replacement from columns of `row_count` bits, subtracting the ones from `one_counts`."""
    for row_slice in iter_slices(draw_count, 2 * CACHE_VALUES // len(one_counts)):
        bounds = row_count - np.arange(row_slice.start, row_slice.stop)
        draws = rng.draw_below(bounds, len(one_counts)).astype(one_counts.dtype, copy=False)
        bits = np.empty(draws.shape, np.bool_)
        for draw, row, drawn_ones in zip(draws, bits, bits.view(np.uint8), strict=True):
            np.less(draw, one_counts, out=row)
            one_counts -= drawn_ones
        yield row_slice, bits


class BitsShuffle(ShuffleMechanism):
    """Permutes each column by counting its ones and placing them uniformly."""

    def _generate_dummy_rows(self, row_count: int, rng: SecureRandom) -> Rows:
        return rng.draw_words(np.uint8, row_count, self.policy.row_bytes)

    def _permute_columns(self, blocks: Iterable[Rows], rng: SecureRandom) -> bytes:
        return sample_permuted_rows(self._count_columns(blocks), self.policy.row_count, rng).tobytes()

    def _count_columns(self, blocks: Iterable[Rows]) -> Counts:
        counts = np.zeros(self.policy.row_length, get_counts_dtype(self.policy))
        for block in blocks:
            add_column_counts(counts, block)
        return counts
