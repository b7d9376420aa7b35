import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from shufflefl_mq import Task, by_user, dirichlet, iid
from shufflefl_mq.evaluation.client_scores import evaluate_run
from shufflefl_mq.evaluation.holdout import create_user_splitter
from shufflefl_mq.evaluation.population import create_population
from shufflefl_mq.protocol.settings import TrainingSettings

USERS, ROWS, WINDOW, HORIZON = 40, 80, 12, 8
OWNERS = np.repeat(np.arange(USERS), ROWS)


def create_windows():
    """Sliding windows over each user's random walk, as its past and its future."""
    steps = torch.randn(USERS, ROWS + WINDOW + HORIZON - 1, generator=torch.Generator().manual_seed(0))
    windows = steps.cumsum(1).unfold(1, WINDOW + HORIZON, 1).flatten(0, 1)
    return windows[:, :WINDOW], windows[:, WINDOW:]


def split_users(inputs, targets, owners=OWNERS):
    rows_by_user = [np.flatnonzero(owners == user) for user in np.unique(owners)]
    splitter = create_user_splitter(TensorDataset(inputs, targets), None, rows_by_user)
    rng = np.random.default_rng(0)
    return [splitter.split_rows(rows, rng) for rows in rows_by_user]


def get_min_distance(training_rows, held_out_rows):
    return np.abs(np.subtract.outer(training_rows, held_out_rows)).min()


@pytest.mark.parametrize(
    ("transform", "min_distance"),
    [
        (lambda past, future: (past, future), WINDOW + HORIZON),
        (lambda past, future: (past, future[:, -1] > past[:, -1]), WINDOW),
        (lambda past, future: (past - past[:, -1:], future[:, -1] - past[:, -1]), HORIZON),
        (lambda past, future: ((9 * past.diff()).long(), (9 * future.diff()).long()), HORIZON - 1),
    ],
    ids=["raw", "direction", "normalised windows", "token sequences"],
)
def test_last_rows_are_held_out_after_a_gap(transform, min_distance):
    for training_rows, held_out_rows in split_users(*transform(*create_windows())):
        assert (len(held_out_rows), held_out_rows[-1] % ROWS) == (ROWS // 5, ROWS - 1)
        assert held_out_rows.min() - training_rows.max() >= min_distance


def test_description_counts_users_with_too_few_rows_for_the_gap():
    rows_by_user = [np.arange(ROWS if user else 20) + user * ROWS for user in range(USERS)]
    splitter = create_user_splitter(TensorDataset(*create_windows()), None, rows_by_user)
    training_rows, _ = splitter.split_rows(rows_by_user[0], np.random.default_rng(0))
    assert training_rows.tolist() == list(range(8))
    assert "people have too few rows" in splitter.describe_split(rows_by_user[:1])


@pytest.mark.parametrize("row_count", [2, 5, 80])
def test_independent_rows_lose_nothing_to_a_gap(row_count):
    generator, owners = torch.Generator().manual_seed(0), np.arange(3200) // row_count
    # Each user has a constant column, and its own mean target.
    constants = torch.randn(3200, generator=generator)[owners]
    inputs = torch.column_stack([constants, torch.randint(256, (3200, 50), generator=generator)])
    splits = split_users(inputs, constants + torch.randn(3200, generator=generator), owners)
    assert {len(training) + len(held_out) for training, held_out in splits} == {row_count}


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [2, 0, 3, 1]])
@pytest.mark.parametrize("has_overlap", [False, True])
def test_rows_sorted_by_class_keep_every_class_on_both_sides(order, has_overlap):
    inputs = create_windows()[0][:, :4] if has_overlap else torch.zeros(USERS * ROWS, 1)
    labels = torch.tensor(order).repeat_interleave(ROWS // 4).repeat(USERS)
    splits = split_users(inputs, labels)
    for rows in map(np.concatenate, zip(*splits, strict=True)):
        assert labels[rows].bincount(minlength=4).min() > 0.1 * len(rows)
    assert min(get_min_distance(*split) for split in splits) == (4 if has_overlap else 1)


def test_windows_without_owners_are_held_out_in_blocks():
    past, future = create_windows()
    task = Task(model=lambda: nn.Linear(WINDOW, HORIZON), loss=nn.MSELoss(), data=TensorDataset(past, future))
    population = create_population(task, 2, seed=0)
    training_rows = population.datasets[0].dataset.indices
    assert get_min_distance(training_rows, population.test_dataset.indices) >= WINDOW + HORIZON
    assert len(population.test_dataset) == pytest.approx(len(past) / 5, rel=0.02)


@pytest.mark.slow
def test_random_walks_are_not_predictable():
    past, future = create_windows()
    task = Task(
        model=lambda: nn.Sequential(nn.Linear(WINDOW, 16), nn.Tanh(), nn.Linear(16, 1)),
        loss=nn.MSELoss(),
        data=TensorDataset(past / 5, (future[:, -1:] - past[:, -1:]) / 3),
        partition=by_user(OWNERS),
    )
    weights = np.zeros(16 * WINDOW + 33, np.float32)
    scores = evaluate_run(task, create_population(task, None, seed=0), TrainingSettings(), weights, lambda _: None)
    assert scores.local_only_scores.metrics["r2"] < 0


class DeviceTensor(torch.Tensor):
    """Like a CUDA tensor, it and everything computed from it must be moved to the CPU for numpy."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.numpy, torch.Tensor.__array__):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        result = super().__torch_function__(function, types, args, kwargs)
        is_moved = function is torch.Tensor.cpu or (function is torch.Tensor.to and "cpu" in map(str, args[1:]))
        return result.as_subclass(torch.Tensor) if is_moved else result


@pytest.mark.parametrize(
    "create_partition",
    [lambda ids: iid(), lambda ids: dirichlet(1), by_user, lambda ids: by_user(list(ids))],
    ids=["iid", "dirichlet", "tensor of ids", "list of ids"],
)
def test_data_on_a_device_scores_as_on_the_cpu(create_partition):
    def compute_scores(tensor_type):
        labels = (torch.arange(60) % 7 % 3).as_subclass(tensor_type)
        task = Task(
            model=lambda: nn.Linear(3, 3, bias=False),
            loss=nn.CrossEntropyLoss(),
            data=TensorDataset(nn.functional.one_hot(labels).float(), labels),
            partition=create_partition((torch.arange(60) // 15).as_subclass(tensor_type)),
        )
        weights, settings = np.arange(9, dtype=np.float32), TrainingSettings(alone_steps=0)
        return evaluate_run(task, create_population(task, 4, seed=0), settings, weights, lambda _: None)

    assert compute_scores(DeviceTensor).personal_scores.metrics == compute_scores(torch.Tensor).personal_scores.metrics
