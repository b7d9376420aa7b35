"""The clients of a simulation, and their held-out data."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Dataset

from shufflefl_mq.errors import UserError
from shufflefl_mq.evaluation.evaluator import RowOwners
from shufflefl_mq.evaluation.holdout import HELD_OUT_FRACTION, RowSplit, create_user_splitter, split_pooled_rows
from shufflefl_mq.protocol.settings import TrainingSettings
from shufflefl_mq.training.data.partition import ClassProportions, Indices, PartitionResult
from shufflefl_mq.training.data.samples import ClientSubset, count_samples, read_targets
from shufflefl_mq.training.task import DataSource, Task
from shufflefl_mq.training.trainer import Trainer

DEFAULT_CLIENT_COUNT = 300
_NO_TEST_ROWS = "no client has a second sample to hold out; give the Task `test=`"


class UserGroup(NamedTuple):
    """Several users' rows together."""

    client_count: int
    training_dataset: ClientSubset
    held_out_dataset: ClientSubset
    owners: RowOwners


@dataclass(frozen=True)
class Population:
    """A task's data, partitioned among clients."""

    datasets: Sequence[Dataset[Any]]
    """Each client's training samples, before the task's features."""
    test_dataset: Dataset[Any]
    """Samples that no client trains on."""
    held_out: Sequence[Dataset[Any]] | None = None
    """If clients are real users: each one's held-out samples."""
    all_held_out: Dataset[Any] | None = None
    """Those samples as one dataset."""
    class_proportions: ClassProportions | None = None
    """If synthetic clients differ by class: the proportions that each was drawn with."""
    owners: RowOwners | None = None
    """The owner of each row of `all_held_out`. An index beyond the clients is a person who does not train."""
    held_out_description: str = ""
    """Which of each user's samples are held out."""
    sites: Mapping[str, UserGroup] = field(default_factory=dict)


def create_population(
    task: Task, client_count: int | None, *, seed: int, device: str = "cpu", user_sites: Sequence[str] = ()
) -> Population:
    """Partition and validate the task's data. `client_count` defaults to one for each user, or else to 300.

    A table's people have `user_sites`, in which "" is no site. Some of those with one row are held out entirely.
    """
    if task.data is None:
        raise UserError("a simulation needs samples: give the Task `data=`, a Dataset of (input, target)")
    if seed < 0:
        raise UserError(f"seed must be 0 or more, but is {seed}")
    data, rng = _load_dataset(task.data, "data"), np.random.default_rng(seed)
    test = None if task.test is None else _load_dataset(task.test, "test")
    if (user_count := task.partition.user_count) is None:
        population = _partition_to_synthetic_clients(task, data, test, client_count, rng)
    elif client_count not in (None, user_count):
        source = "the table's person column" if user_sites else "by_user"
        raise UserError(f"{source} makes {user_count:,} clients, one for each id, not {client_count:,}; omit clients")
    else:
        population = _partition_to_users(task, data, test, user_sites, rng)

    # Errors in the task are raised here, once. During a run they would only be a warning from every client.
    Trainer(task, population.datasets, TrainingSettings(), device=device).validate_data()
    return population


def _partition_to_synthetic_clients(
    task: Task, data: Dataset[Any], test: Dataset[Any] | None, client_count: int | None, rng: np.random.Generator
) -> Population:
    if test is None:
        training, held_out = split_pooled_rows(data, count_samples(data), rng)
        if not held_out.size:
            raise UserError(_NO_TEST_ROWS)
        data, test = _make_subset(data, training), _make_subset(data, held_out)
    sample_count = count_samples(data)
    client_count = min(DEFAULT_CLIENT_COUNT, sample_count) if client_count is None else client_count
    if not 1 <= client_count <= sample_count:
        raise UserError(f"clients must be from 1 to {sample_count:,}, the training samples, but is {client_count:,}")
    rows_by_client, proportions = _partition_dataset(task, data, client_count, rng)
    return Population([_make_subset(data, rows) for rows in rows_by_client], test, class_proportions=proportions)


def _partition_to_users(
    task: Task, data: Dataset[Any], test: Dataset[Any] | None, user_sites: Sequence[str], rng: np.random.Generator
) -> Population:
    rows_by_user = _partition_dataset(task, data, task.partition.user_count or 0, rng).indices_by_client
    splitter, by_site = create_user_splitter(data, task.collate, rows_by_user), defaultdict[str, list[RowSplit]](list)
    for site, rows in zip(user_sites or repeat(""), rows_by_user, strict=False):
        is_held_out = user_sites and len(rows) == 1 and rng.random() < HELD_OUT_FRACTION
        by_site[site].append((rows[:0], rows) if is_held_out else splitter.split_rows(rows, rng))
    # Clients come first, so that a person's index is that of its client.
    splits = sorted(chain(*by_site.values()), key=lambda split: not len(split[0]))
    client_count, _, all_held_out, owners = _group_users(data, splits)
    if not client_count or (test is None and not len(all_held_out)):
        raise UserError("the table has too few rows both to train on and to hold out" if user_sites else _NO_TEST_ROWS)
    return Population(
        [_make_subset(data, rows) for rows, _ in splits[:client_count]],
        all_held_out if test is None else test,
        [_make_subset(data, rows) for _, rows in splits[:client_count]],
        all_held_out,
        owners=owners,
        held_out_description=splitter.describe_split(rows_by_user),
        sites={name: _group_users(data, by_site[name]) for name in sorted(by_site) if name},
    )


def _group_users(data: Dataset[Any], splits: Sequence[RowSplit]) -> UserGroup:
    training, held_out = zip(*splits, strict=True)
    # A person who is held out entirely represents the single-row people who train and have no score.
    weights = [1 if len(rows) else (1 - HELD_OUT_FRACTION) / HELD_OUT_FRACTION for rows in training]
    return UserGroup(
        sum(len(rows) > 0 for rows in training),
        _make_subset(data, np.concatenate(training)),
        _make_subset(data, np.concatenate(held_out)),
        RowOwners.from_row_counts(list(map(len, held_out)), weights),
    )


def _partition_dataset(task: Task, data: Dataset[Any], client_count: int, rng: np.random.Generator) -> PartitionResult:
    return task.partition.partition_samples(
        count_samples(data), lambda: read_targets(data, task.collate).double().numpy(), client_count, rng
    )


def _make_subset(data: Dataset[Any], indices: Indices) -> ClientSubset:
    return ClientSubset(data, indices.tolist())


def _load_dataset(source: DataSource, name: str) -> Dataset[Any]:
    dataset = source() if callable(source) and not isinstance(source, Dataset) else source
    if not count_samples(dataset):
        raise UserError(f"Task: {name} has no samples")
    return dataset
