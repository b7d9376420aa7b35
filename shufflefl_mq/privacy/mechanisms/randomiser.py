"""The client's part of a mechanism: from an update to a row."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shufflefl_mq.privacy.accounting.accountant import Budget
from shufflefl_mq.privacy.mechanisms.batch import Rows
from shufflefl_mq.privacy.policy import Policy
from shufflefl_mq.privacy.random.generator import SecureRandom
from shufflefl_mq.privacy.slices import iter_slices

_GROUP_VALUES = 1 << 18  # The values randomised in one call. Smaller groups are slower.


class LocalRandomiser(ABC):
    """Clips and randomises updates under one policy."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    def randomise(self, updates: NDArray[np.float32], budgets: Sequence[Budget], rng: SecureRandom) -> Rows:
        """Clip and randomise each client's update into a row. A non-finite update is treated as zero."""
        expected = (len(budgets), self.policy.vector_length)
        if updates.shape != expected:
            raise ValueError(f"updates have shape {updates.shape}, but the budgets and policy need {expected}")
        updates = np.asarray(updates, np.float32)
        rows = np.empty((len(budgets), self.policy.row_bytes), np.uint8)
        for clients in iter_slices(len(budgets), _GROUP_VALUES // self.policy.rotated_length):
            rows[clients] = self._randomise(updates[clients], budgets[clients], rng)
        return rows

    @abstractmethod
    def _randomise(self, updates: NDArray[np.float32], budgets: Sequence[Budget], rng: SecureRandom) -> Rows: ...
