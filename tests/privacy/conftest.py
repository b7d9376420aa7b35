"""Generators here are keyed, so each statistical test gives the same verdict on every run.

A stated false-alarm rate is the probability that correct code would fail under a new key.
"""

import pytest

from shufflefl_mq.privacy.random.generator import SecureRandom


@pytest.fixture
def rng():
    return SecureRandom(bytes(range(32)))
