"""Mechanisms and rounds for tests."""

from functools import cache

import numpy as np

from shufflefl_mq.privacy.calibration import create_policy
from shufflefl_mq.privacy.mechanisms.registry import (
    create_aggregator,
    create_randomiser,
    create_shuffle,
    get_accountant,
)
from shufflefl_mq.privacy.policy import Policy, PrivacySettings

SEED = "000102030405060708090a0b0c0d0e0f"


class Mechanism:
    """Every party's part of one policy, since a test runs them all."""

    def __init__(self, policy):
        self.policy = policy
        self._factories = list(map(cache, (get_accountant, create_shuffle, create_randomiser, create_aggregator)))

    def __getattr__(self, name):
        parts = (factory(self.policy) for factory in self._factories)
        return next(getattr(part, name) for part in parts if hasattr(part, name))


def make_mechanism(*, dimensions=64, cohort=20, reports=10, **settings):
    """A mechanism whose rotation is the same on every run."""
    policy = create_policy(
        PrivacySettings(**{"clip": 1, "colluding": 0, "cover": 0, "trusted_shuffler": True} | settings),
        dimensions=dimensions,
        cohort=cohort,
        reports=reports,
    )
    seed = {"rotation_seed": SEED} if policy.mechanism == "bits" else {}
    return Mechanism(Policy(**policy.model_dump() | seed))


def randomise_rows(mechanism, update, levels, rng):
    updates = np.tile(np.asarray(update, np.float32), (len(levels), 1))
    return mechanism.randomise(updates, [mechanism.get_level_budgets()[level] for level in levels], rng)


def unpack_values(mechanism, rows):
    """One integer for each value of each row."""
    return np.unpackbits(rows, axis=1) if mechanism.policy.mechanism == "bits" else rows


def unpack_batch(mechanism, batch):
    """The rows of a batch in the rows form, unpacked."""
    data, cohort = np.frombuffer(batch.data, np.uint8), mechanism.policy.cohort
    if mechanism.policy.mechanism == "bits":
        return np.unpackbits(data).reshape(cohort, -1)
    return data.reshape(-1, cohort).T
