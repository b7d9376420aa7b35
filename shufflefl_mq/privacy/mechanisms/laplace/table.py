"""Clip-Laplace as a table of integer weights. The sampler and the accountant read the same table."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from shufflefl_mq.privacy.accounting.renyi import Float64Array
from shufflefl_mq.privacy.mechanisms.batch import VALUE_COUNT
from shufflefl_mq.privacy.random.generator import SecureRandom

MAX_VALUE = VALUE_COUNT // 2
"""Inputs and outputs are integers from -MAX_VALUE to MAX_VALUE, stored in a byte as value + MAX_VALUE."""
INVALID_BYTE = bytes([VALUE_COUNT])
TOTAL_WEIGHT = 2**32

_BUCKET_COUNT = 256
_BUCKET_WEIGHT = TOTAL_WEIGHT // _BUCKET_COUNT


@lru_cache(maxsize=16)
def build_weight_table(per_value_epsilon: float) -> NDArray[np.int64]:
    """Build the weight of each output (column) for each input (row). Every row sums to TOTAL_WEIGHT."""
    inputs, outputs = np.arange(MAX_VALUE, VALUE_COUNT), np.arange(VALUE_COUNT)
    density = np.exp(-per_value_epsilon * np.abs(outputs - inputs[:, None]) / (2 * MAX_VALUE))
    upper = np.floor(TOTAL_WEIGHT * density / density.sum(axis=1, keepdims=True)).astype(np.int64)
    upper[inputs - MAX_VALUE, inputs] += TOTAL_WEIGHT - upper.sum(axis=1)
    # Mirroring makes the table exactly symmetric, which the accountant relies on.
    table = np.concatenate([upper[:0:-1, ::-1], upper])
    table.setflags(write=False)
    return table


def build_probability_table(per_value_epsilon: float) -> Float64Array:
    """Build the probability of each output (column) for each input (row)."""
    return build_weight_table(per_value_epsilon) / TOTAL_WEIGHT


class TableSampler:
    """Draws exactly from the tables of several levels, by the alias method, with one 32-bit word a value."""

    def __init__(self, per_value_epsilons: tuple[float, ...]) -> None:
        rows = [row for epsilon in per_value_epsilons for row in build_weight_table(epsilon).tolist()]
        self._entries = np.concatenate([_build_alias_entries(row) for row in rows])

    def draw_outputs(self, levels: NDArray[np.intp], inputs: NDArray[np.int32], rng: SecureRandom) -> NDArray[np.uint8]:
        """Draw an output byte for each of `inputs`, whose rows are at `levels`."""
        words = rng.draw_words(np.uint32, *inputs.shape)
        return self.select_outputs(levels[:, None], inputs, words)

    def select_outputs(
        self, levels: NDArray[np.intp], inputs: NDArray[np.int32], words: NDArray[np.uint32]
    ) -> NDArray[np.uint8]:
        """Map `words` to outputs: a word's low byte selects a bucket, and its other bits one of two outputs."""
        buckets = words.astype(np.uint8)
        entries = self._entries.take((levels * VALUE_COUNT + MAX_VALUE + inputs) * _BUCKET_COUNT + buckets)
        aliases = entries.astype(np.uint8)
        is_primary = (words | np.uint32(0xFF)) < (entries & np.uint32(0xFFFFFF00))
        outputs: NDArray[np.uint8] = aliases + is_primary * (buckets - aliases)
        return outputs


def _build_alias_entries(row: list[int]) -> NDArray[np.uint32]:
    """For each bucket: the weight of its primary output, shifted left by a byte, and its alias."""
    remaining = row + [0] * (_BUCKET_COUNT - len(row))
    entries = list(range(_BUCKET_COUNT))  # A bucket that is exactly full is its own alias.
    underfull = [output for output, weight in enumerate(remaining) if weight < _BUCKET_WEIGHT]
    overfull = [output for output, weight in enumerate(remaining) if weight >= _BUCKET_WEIGHT]
    while underfull:
        bucket, donor = underfull.pop(), overfull[-1]
        entries[bucket] = remaining[bucket] << 8 | donor
        remaining[donor] -= _BUCKET_WEIGHT - remaining[bucket]
        if remaining[donor] < _BUCKET_WEIGHT:
            underfull.append(overfull.pop())
    return np.array(entries, np.uint32)
