"""The classes of each mechanism. Imports are lazy, so a shuffler loads no accountant, randomiser or aggregator."""

from functools import lru_cache

from shufflefl_mq.privacy.policy import Policy
lazy from shufflefl_mq.privacy.accounting.accountant import Accountant
lazy from shufflefl_mq.privacy.mechanisms.aggregator import Aggregator
lazy from shufflefl_mq.privacy.mechanisms.bits.accountant import BitsAccountant
lazy from shufflefl_mq.privacy.mechanisms.bits.aggregator import BitsAggregator
lazy from shufflefl_mq.privacy.mechanisms.bits.columns import BitsShuffle
lazy from shufflefl_mq.privacy.mechanisms.bits.randomiser import BitsRandomiser
lazy from shufflefl_mq.privacy.mechanisms.laplace.accountant import LaplaceAccountant
lazy from shufflefl_mq.privacy.mechanisms.laplace.aggregator import LaplaceAggregator
lazy from shufflefl_mq.privacy.mechanisms.laplace.columns import LaplaceShuffle
lazy from shufflefl_mq.privacy.mechanisms.laplace.randomiser import LaplaceRandomiser
lazy from shufflefl_mq.privacy.mechanisms.randomiser import LocalRandomiser
lazy from shufflefl_mq.privacy.mechanisms.shuffle import ShuffleMechanism


@lru_cache(maxsize=8)
def get_accountant(policy: Policy) -> Accountant:
    """Return the accountant of `policy`. Equal policies share one, so a process calibrates once."""
    return (BitsAccountant if policy.mechanism == "bits" else LaplaceAccountant)(policy)


def create_randomiser(policy: Policy) -> LocalRandomiser:
    """Create the client's part, which clips and randomises updates."""
    return (BitsRandomiser if policy.mechanism == "bits" else LaplaceRandomiser)(policy)


def create_shuffle(policy: Policy) -> ShuffleMechanism:
    """Create a trusted shuffler's part, which validates and permutes rows."""
    return (BitsShuffle if policy.mechanism == "bits" else LaplaceShuffle)(policy)


def create_aggregator(policy: Policy) -> Aggregator:
    """Create the analyzer's part, which estimates the mean update."""
    return (BitsAggregator if policy.mechanism == "bits" else LaplaceAggregator)(get_accountant(policy))
