import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from shufflefl_mq.errors import UserError
from shufflefl_mq.evaluation.population import create_population
from shufflefl_mq.training.data.partition import by_user, dirichlet, iid
from shufflefl_mq.training.task import Task

# A sample's input is its number.
DATA = TensorDataset(torch.arange(1000.0).unsqueeze(1), torch.arange(1000) % 5)


def build_population(clients, seed=0, **options):
    task = Task(**{"model": lambda: nn.Linear(1, 5), "loss": cross_entropy, "data": DATA} | options)
    return create_population(task, clients, seed=seed)


def list_sample_indices(*datasets):
    return sorted(int(dataset[index][0]) for dataset in datasets for index in range(len(dataset)))


@pytest.mark.parametrize("partition", [iid(), dirichlet(0.5), dirichlet(1e-4), dirichlet(1e6)])
def test_every_sample_goes_to_one_client_or_to_the_test_set(partition):
    population = build_population(30, partition=partition)
    assert list_sample_indices(*population.datasets, population.test_dataset) == list(range(1000))
    assert len(population.test_dataset) == 200
    assert {len(dataset) for dataset in population.datasets} == {26, 27}


def test_the_seed_decides_the_partition():
    first, again, other = (
        list_sample_indices(build_population(10, seed, partition=dirichlet(1)).datasets[0]) for seed in (0, 0, 1)
    )
    assert first == again != other


@pytest.mark.parametrize("alpha", [0.1, 0.5, 10])
def test_dirichlet_proportions_are_as_skewed_as_the_distribution(alpha):
    labels = np.arange(60_000) % 10
    rows_by_client = (
        dirichlet(alpha).partition_samples(60_000, lambda: labels, 1000, np.random.default_rng(0)).indices_by_client
    )
    counts = np.array([np.bincount(labels[rows], minlength=10) for rows in rows_by_client])
    # The chance that two of a client's samples share a class. The tolerance is over four standard errors.
    alike = (counts * (counts - 1)).sum(1).mean() / (60 * 59)
    assert alike == pytest.approx((alpha + 1) / (10 * alpha + 1), rel=0.08)


def test_proportions_account_for_an_exhausted_class():
    labels = (np.arange(20_000) % 10 == 0).astype(int)
    rows_by_client, proportions = dirichlet(0.5).partition_samples(
        20_000, lambda: labels, 100, np.random.default_rng(0)
    )
    np.testing.assert_allclose(proportions.probabilities.mean(0), [0.9, 0.1])
    np.testing.assert_allclose(
        proportions.probabilities[:, 1], [labels[rows].mean() for rows in rows_by_client], atol=0.1
    )


def test_each_users_samples_are_split_into_training_and_holdout():
    ids = ["cy"] * 989 + ["ann"] + ["bo"] * 10
    population = build_population(None, partition=by_user(ids))
    assert [len(dataset) for dataset in population.datasets] == [1, 8, 792]
    assert list_sample_indices(population.datasets[1], population.held_out[1]) == list(range(990, 1000))
    assert list_sample_indices(population.test_dataset) == list_sample_indices(*population.held_out)


def test_an_explicit_test_set_leaves_all_the_data_for_training():
    population = build_population(None, data=lambda: DATA, test=[(torch.ones(1), 0)])
    assert list_sample_indices(*population.datasets) == list(range(1000))


@pytest.mark.parametrize(
    ("clients", "options", "message"),
    [
        (5, {"data": None}, "give the Task `data=`"),
        (5, {"data": []}, "data has no samples"),
        (5, {"data": DataLoader(DATA)}, "not a DataLoader"),
        (5, {"data": TensorDataset(torch.ones(20, 1))}, r"pair \(input, target\)"),
        (5, {"data": [(torch.ones(1), "cat")] * 20}, "number the classes"),
        (5, {"data": [("text", 0)] * 20}, "`features` function"),
        (1, {"data": [(torch.ones(n), 0) for n in range(1, 20)]}, "of one shape"),
        (5, {"features": lambda batch: batch[:1]}, "one row for each sample"),
        (5, {"model": lambda: nn.Linear(2, 5)}, "cannot train on this data"),
        (5, {"model": lambda: nn.GRU(1, 5)}, "must return one tensor"),
        (0, {}, "clients must be from 1 to 800"),
        (801, {}, "clients must be from 1 to 800"),
        (5, {"seed": -1}, "seed must be 0 or more"),
        (5, {"partition": by_user(np.arange(1000) % 4)}, "by_user makes 4 clients"),
        (None, {"partition": by_user([1, 2])}, "2 ids, but the data has 1,000"),
        (None, {"partition": by_user(np.arange(1000))}, "give the Task `test=`"),
        (5, {"data": [(torch.ones(1), 0.5)] * 20, "partition": dirichlet(1)}, "integer class"),
    ],
)
def test_invalid_data_is_rejected_with_its_cause(clients, options, message):
    with pytest.raises(UserError, match=message):
        build_population(clients, **options)


@pytest.mark.parametrize(
    ("partition", "argument"),
    [(dirichlet, 0), (dirichlet, np.nan), (by_user, []), (by_user, [1, None]), (by_user, [1.0, np.nan])],
)
def test_an_invalid_partition_is_rejected(partition, argument):
    with pytest.raises(UserError, match=partition.__name__):
        partition(argument)
