"""Each comparison method's noisy mean of a round's clipped updates."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Literal, get_args

import numpy as np

from shufflefl_mq.aggregation.model_update import Float32Array
from shufflefl_mq.privacy.mechanisms import registry
from shufflefl_mq.privacy.policy import Policy
from shufflefl_mq.privacy.random.generator import SecureRandom
lazy from shufflefl_mq.privacy.accounting.gaussian_curve import compute_gaussian_mu

Method = Literal["shuffle", "trusted", "local", "none", "alone"]
METHODS: tuple[Method, ...] = get_args(Method)
PRIVATE_METHODS = METHODS[:3]

type ClientBlocks = Iterable[tuple[Sequence[int], Float32Array]]
"""Blocks of client indices, each with the randomiser inputs of those clients."""


type NoisyMean = Callable[[Sequence[int], ClientBlocks], tuple[Float32Array, float]]
"""Maps a round's clients and their blocks to the estimated mean and its per-coordinate noise standard deviation."""


class ShuffledMean:
    """The real randomiser and aggregator. Counts are a sufficient statistic, so nothing is permuted."""

    def __init__(self, policy: Policy) -> None:
        policy = policy.model_copy(update={"batch_form": "counts", "trusted_shuffler": True})
        self._randomiser, self._shuffle = registry.create_randomiser(policy), registry.create_shuffle(policy)
        self._aggregator, self._rng = registry.create_aggregator(policy), SecureRandom()
        self._level_budgets = registry.get_accountant(policy).get_level_budgets()

    def __call__(self, clients: Sequence[int], blocks: ClientBlocks) -> tuple[Float32Array, float]:
        levels = self._level_budgets
        rows = (
            self._randomiser.randomise(values, [levels[client % len(levels)] for client in block], self._rng)
            for block, values in blocks
        )
        batch = self._shuffle.shuffle(rows, [client % len(levels) for client in clients], self._rng)
        aggregate = self._aggregator.aggregate(batch, self._rng)
        return aggregate.update, aggregate.noise_stddev


class GaussianMean:
    """A baseline. Its noise is seeded and in floating point, so it provides no privacy."""

    def __init__(self, sum_stddev: float, seed: int) -> None:
        self._sum_stddev, self._rng = sum_stddev, np.random.default_rng(seed)

    def __call__(self, clients: Sequence[int], blocks: ClientBlocks) -> tuple[Float32Array, float]:
        total: Float32Array = reduce(np.add, (values.sum(0) for _, values in blocks))
        total += self._sum_stddev * self._rng.standard_normal(total.size, np.float32)
        total /= np.float32(len(clients))
        return total, self._sum_stddev / len(clients)


def create_noisy_mean(method: Method, policy: Policy, seed: int) -> NoisyMean:
    """Create the mean of `method`. A baseline is calibrated to the strictest level by exact Gaussian accounting."""
    if method == "shuffle":
        return ShuffledMean(policy)
    stddev = math.sqrt(policy.reports) / compute_gaussian_mu(policy.nominal_levels[0], policy.delta)
    # Without a server to trust, every client adds the whole noise, and the variances add up.
    return GaussianMean({"trusted": stddev, "local": stddev * math.sqrt(policy.cohort), "none": 0.0}[method], seed)
