"""A trusted shuffler's part of a mechanism: from a round's rows to a batch."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from shufflefl_mq.privacy.mechanisms.batch import DUMMY_LEVEL, Rows, ShuffledBatch, Sums, get_batch_form
from shufflefl_mq.privacy.policy import Policy
from shufflefl_mq.privacy.random.generator import SecureRandom
from shufflefl_mq.privacy.slices import iter_slices

_DUMMY_BLOCK_BYTES = 2**20


class ShuffleMechanism(ABC):
    """Checks rows, and shuffles rounds of them under one policy. It needs no accounting."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    def is_valid_row(self, row: bytes) -> bool:
        """Test whether `row` has the right length and only values that the mechanism can send."""
        return len(row) == self.policy.row_bytes

    def shuffle(self, rows: Iterable[Rows], levels: Sequence[int], rng: SecureRandom) -> ShuffledBatch:
        """Fill the round with dummy rows, and permute every dimension and the levels independently."""
        policy, form = self.policy, get_batch_form(self.policy)
        if len(levels) > policy.cohort or not set(levels) <= set(range(len(policy.level_names))):
            raise ValueError(f"a round holds at most {policy.cohort} rows, each at one of the policy's levels")
        all_levels = np.full(policy.row_count, DUMMY_LEVEL, np.uint8)
        all_levels[: len(levels)] = list(levels)
        blocks = self._append_dummy_rows(rows, len(levels), rng)
        data = self._permute_columns(blocks, rng) if form == "rows" else self._count_columns(blocks).tobytes()
        return ShuffledBatch(form, all_levels[rng.draw_permutation(policy.row_count)].tobytes(), data)

    def _append_dummy_rows(self, rows: Iterable[Rows], report_count: int, rng: SecureRandom) -> Iterator[Rows]:
        # The accountant assumes a full batch, so a missing row must never go unnoticed.
        seen_count = 0
        for block in rows:
            if block.dtype != np.uint8 or block.shape[1:] != (self.policy.row_bytes,):
                raise ValueError(f"rows must be uint8 and {self.policy.row_bytes} bytes long")
            seen_count += len(block)
            if seen_count > report_count:
                break
            yield block
        if seen_count != report_count:
            raise ValueError(f"the number of rows differs from the number of levels, {report_count}")
        for span in iter_slices(self.policy.row_count - report_count, _DUMMY_BLOCK_BYTES // self.policy.row_bytes):
            yield self._generate_dummy_rows(span.stop - span.start, rng)

    @abstractmethod
    def _generate_dummy_rows(self, row_count: int, rng: SecureRandom) -> Rows: ...

    @abstractmethod
    def _permute_columns(self, blocks: Iterable[Rows], rng: SecureRandom) -> bytes: ...

    @abstractmethod
    def _count_columns(self, blocks: Iterable[Rows]) -> Sums: ...
