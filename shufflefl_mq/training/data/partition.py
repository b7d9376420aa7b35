"""Partitions of one dataset among the clients of a simulation."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from shufflefl_mq.errors import UserError

type Indices = NDArray[np.int64]


class ClassProportions(NamedTuple):
    """The sorted class labels, and the probabilities that the samples were drawn with, by client and class."""

    classes: NDArray[Any]
    probabilities: NDArray[np.float64]


class PartitionResult(NamedTuple):
    """Each client's sample indices and, if clients differ by class, their class proportions."""

    indices_by_client: list[Indices]
    class_proportions: ClassProportions | None = None


class Partition(Protocol):
    """Gives each sample to exactly one client."""

    @property
    def user_count(self) -> int | None:
        """The number of real users, or None if clients are synthetic and any count is valid."""

    def partition_samples(
        self, sample_count: int, read_labels: Callable[[], NDArray[Any]], client_count: int, rng: np.random.Generator
    ) -> PartitionResult:
        """Assign the samples to clients. `read_labels` reads the whole dataset, so call it only if needed."""


def iid() -> Partition:
    """Create a `Task.partition` that assigns equally many samples to every client, uniformly at random."""
    return _IidPartition()


def dirichlet(alpha: float) -> Partition:
    """Create a `Task.partition` that assigns equally many samples to every client, with random class proportions.

    Args:
        alpha: The concentration of the Dirichlet distribution of the proportions. At 0.1 a client has
            mostly one or two classes, and at 100 nearly the overall proportions.
    """
    if not 0 < alpha < math.inf:
        raise UserError(f"dirichlet: alpha must be above 0 and finite, but is {alpha}")
    return _DirichletPartition(alpha)


def by_user(ids: ArrayLike) -> Partition:
    """Create a `Task.partition` with one client for each real user.

    The last fifth of each user's samples is held out, after a gap if neighbouring samples overlap.

    Args:
        ids: The owner of each sample of `data`, as numbers or strings. Clients are numbered in the ids' sorted
            order.
    """
    if isinstance(ids, list | tuple):
        ids = [owner.tolist() if isinstance(owner, Tensor) else owner for owner in ids]
    owners = np.asarray(ids.tolist() if isinstance(ids, Tensor) else ids)
    if owners.ndim != 1 or not owners.size:
        raise UserError(f"by_user needs one id for each sample, but the ids have shape {list(owners.shape)}")
    if any(owner is None or owner != owner for owner in owners.tolist()):
        raise UserError("by_user: some ids are missing (None or NaN); drop those samples or give them an id")
    try:
        return _UserPartition(np.unique(owners, return_inverse=True)[1])
    except TypeError:
        raise UserError("by_user: the ids must be all numbers or all strings") from None


@dataclass(frozen=True)
class _IidPartition:
    user_count: ClassVar[None] = None

    def partition_samples(
        self, sample_count: int, read_labels: Callable[[], NDArray[Any]], client_count: int, rng: np.random.Generator
    ) -> PartitionResult:
        return PartitionResult(np.array_split(rng.permutation(sample_count), client_count))


@dataclass(frozen=True)
class _DirichletPartition:
    alpha: float
    user_count: ClassVar[None] = None

    def partition_samples(
        self, sample_count: int, read_labels: Callable[[], NDArray[Any]], client_count: int, rng: np.random.Generator
    ) -> PartitionResult:
        labels = read_labels()
        if labels.size != sample_count or (labels != labels.round()).any():
            raise UserError("dirichlet needs one integer class for each sample; use iid or by_user")
        classes, class_indices, class_sizes = np.unique(labels.ravel(), return_inverse=True, return_counts=True)
        sizes = sample_count // client_count + (np.arange(client_count) < sample_count % client_count)
        # The offset avoids a division by zero when all of a client's classes are exhausted.
        proportions = rng.dirichlet(np.full(class_sizes.size, self.alpha), client_count) + 1e-12
        owners = np.empty(sample_count, np.int64)
        for index, counts in enumerate(_sample_class_counts(proportions, sizes, class_sizes, rng).T):
            owners[class_indices == index] = rng.permutation(np.repeat(np.arange(client_count), counts))
        expected = ClassProportions(classes, _compute_expected_proportions(proportions, sizes, class_sizes))
        return PartitionResult(_group_by_owner(owners, client_count), expected)


@dataclass(frozen=True, eq=False)
class _UserPartition:
    owner_indices: Indices = field(repr=False)

    @property
    def user_count(self) -> int:
        return int(self.owner_indices.max()) + 1

    def partition_samples(
        self, sample_count: int, read_labels: Callable[[], NDArray[Any]], client_count: int, rng: np.random.Generator
    ) -> PartitionResult:
        if sample_count != self.owner_indices.size:
            raise UserError(f"by_user has {self.owner_indices.size:,} ids, but the data has {sample_count:,} samples")
        return PartitionResult(_group_by_owner(self.owner_indices, client_count))


def _sample_class_counts(
    proportions: NDArray[np.float64], client_sizes: Indices, class_sizes: Indices, rng: np.random.Generator
) -> Indices:
    """Draw counts by client and class. When a class is exhausted, the excess is redrawn from the other classes."""
    counts = np.zeros(proportions.shape, np.int64)
    while (remaining := class_sizes - counts.sum(0)).any():
        weights = proportions * (remaining > 0)
        requested = rng.multinomial(client_sizes - counts.sum(1), weights / weights.sum(1, keepdims=True))
        for label in np.flatnonzero(requested.sum(0) > remaining):
            requested[:, label] = rng.multivariate_hypergeometric(requested[:, label], remaining[label])
        counts += requested
    return counts


def _compute_expected_proportions(
    proportions: NDArray[np.float64], client_sizes: Indices, class_sizes: Indices
) -> NDArray[np.float64]:
    """Return the mean of `_sample_class_counts` as proportions. A rare class is rarer than in `proportions`."""
    counts = np.zeros(proportions.shape)
    while (is_available := (remaining := class_sizes - counts.sum(0)) > 1e-6).any():
        weights = proportions * is_available
        requested = (client_sizes - counts.sum(1))[:, None] * weights / weights.sum(1, keepdims=True)
        counts += requested * np.minimum(remaining / np.maximum(requested.sum(0), 1e-300), 1)
        if (requested.sum(0) <= remaining + 1e-6).all():
            break
    expected: NDArray[np.float64] = counts.clip(min=0) / client_sizes[:, None]
    return expected


def _group_by_owner(owner_indices: Indices, client_count: int) -> list[Indices]:
    ends = np.cumsum(np.bincount(owner_indices, minlength=client_count))
    return np.split(np.argsort(owner_indices, kind="stable"), ends[:-1])
