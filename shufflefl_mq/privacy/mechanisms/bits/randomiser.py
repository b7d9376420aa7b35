"""The client's part of `bits`."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shufflefl_mq.privacy.accounting.accountant import Budget
from shufflefl_mq.privacy.mechanisms.batch import Rows
from shufflefl_mq.privacy.mechanisms.bits.biases import compute_bit_biases, sample_bernoulli_bits
from shufflefl_mq.privacy.mechanisms.bits.rotation import Rotation
from shufflefl_mq.privacy.mechanisms.randomiser import LocalRandomiser
from shufflefl_mq.privacy.policy import Policy
from shufflefl_mq.privacy.random.generator import SecureRandom


class BitsRandomiser(LocalRandomiser):
    """Rotates and clips an update, and samples one biased bit for each value."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self.rotation = Rotation.from_policy(policy)

    def compute_biases(self, updates: NDArray[np.float32], budgets: Sequence[Budget]) -> NDArray[np.int32]:
        """Return the bit biases, in units of 2^-32. A report depends on its update only through them."""
        signals = np.array([budget.signal_norm for budget in budgets]) / math.sqrt(self.policy.repeat_count)
        return compute_bit_biases(updates, signals, self.policy.clip_norm, self.rotation, self.policy.bias_limit)

    def _randomise(self, updates: NDArray[np.float32], budgets: Sequence[Budget], rng: SecureRandom) -> Rows:
        return sample_bernoulli_bits(self.compute_biases(updates, budgets), rng, self.policy.repeat_count)
