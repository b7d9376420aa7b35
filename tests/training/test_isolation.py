"""At a site, no bit of a person's results depends on another person's rows, or on that person's presence."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from shufflefl_mq.aggregation.model_update import clip_and_append_statistics
from shufflefl_mq.protocol.messages.models import ModelScales
from shufflefl_mq.protocol.settings import TrainingSettings
from shufflefl_mq.tasks.table_task import table_task
from shufflefl_mq.training.gradients import network
from shufflefl_mq.training.model import create_initial_weights
from shufflefl_mq.training.task import Task
from shufflefl_mq.training.trainer import Trainer

KEY_COUNT, WIDTH = 13, 36
SETTINGS = TrainingSettings(inner_steps=2, final_steps=1, warm_start=0.5)
CATEGORIES = {name: [f"{name}{value}" for value in range(12)] for name in "abc"}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(12, 5, batch_first=True), nn.Linear(5, 3)

    def forward(self, inputs):
        return self.head(self.lstm(inputs.view(-1, 3, 12))[0][:, -1])


class ReadsValues(nn.Linear):
    """vmap cannot run `item`."""

    def forward(self, inputs):
        return super().forward(inputs if inputs[0].max().item() < 0.5 else -inputs)


class ReadsValuesInTraining(nn.Linear):
    def forward(self, inputs):
        return super().forward(-inputs if self.training and inputs[0].max().item() < 0.5 else inputs)


class BranchesOnMask(nn.Linear):
    """The clients of a group take different branches."""

    def forward(self, inputs):
        return super().forward(inputs if (inputs < 0.9).all() else -inputs)


def create_task(model, loss=F.cross_entropy, **options):
    return Task(model=model, loss=loss, **options)


def create_mlp(*middle):
    return nn.Sequential(nn.Linear(WIDTH, 7), *middle, nn.Sigmoid(), nn.Linear(7, 3))


def create_cnn():
    convolutions = nn.Conv2d(1, 3, 3), nn.ReLU(), nn.Conv2d(3, 5, 3), nn.MaxPool2d(2)
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(5, 3))


TASKS = {
    "table": table_task(target="y", categories=CATEGORIES | {"y": ["low", "medium", "high"]}).bind_table(None),
    "fitted table": table_task(
        target="y", numbers={f"x{index}": (-3, 3) for index in range(WIDTH)}, categories={"y": [0, 1, 2]}
    ).plan_inputs(20_000),
    "mlp": create_task(create_mlp),
    "cnn": create_task(create_cnn, features=lambda inputs: inputs.view(-1, 1, 6, 6)),
    "recurrent": create_task(Recurrent),
    "no vmap": create_task(lambda: ReadsValues(WIDTH, 3)),
    "regression": table_task(target="y", categories=CATEGORIES, numbers={"y": (0, 2)}).bind_table(None),
    "custom loss": create_task(create_mlp, lambda outputs, labels: F.cross_entropy(outputs.exp(), labels)),
    "no vmap in training": create_task(lambda: ReadsValuesInTraining(WIDTH, 3)),
    "branches": create_task(lambda: BranchesOnMask(WIDTH, 3)),
    "personal batch norm": create_task(lambda: create_mlp(nn.BatchNorm1d(7)), personal="1"),
}


def create_rows(rng, row_count):
    """Three one-hot columns, each row with its own scale."""
    one_hot = F.one_hot(torch.from_numpy(rng.integers(12, size=(row_count, 3))), 12).flatten(1)
    scales = torch.from_numpy(rng.random((row_count, 1), np.float32))
    return TensorDataset(one_hot * scales, torch.from_numpy(rng.integers(3, size=row_count)))


def create_weights(task, rng, *, is_crafted):
    weights = rng.normal(0, 0.3, len(create_initial_weights(task))).astype(np.float32)
    if is_crafted:  # The first two columns cancel, and the order of the sum decides whether the third survives.
        weights[:WIDTH] = np.repeat([2.0**30, -(2.0**30), 16.0], 12)
    return weights


def compute_results(task, datasets, weights, calls, **options):
    """By key: the bytes of its update, its report with auxiliary statistics, its state and its personal model."""
    trainer, results = Trainer(task, datasets, SETTINGS, **options), {}
    for keys in calls:
        trained = trainer.train(weights, keys, [None] * len(keys))
        reports = clip_and_append_statistics(trained.updates, trained.losses, ModelScales(0.05, 1.0), version=1)
        models = trainer.personalise(weights, keys, trained.states)
        for index, key in enumerate(keys):
            update, report = trained.updates[index].tobytes(), reports[index].tobytes()
            results[key] = update, report, trained.states[index], models[index]
    return results


def count_changed_results(task, *, is_crafted, **options):
    """Removes one person, resizes that person, gives them rows that fail, and adds a person on an unassigned key."""
    rng = np.random.default_rng(int(is_crafted))
    weights, keys = create_weights(task, rng, is_crafted=is_crafted), list(range(KEY_COUNT))
    datasets = [create_rows(rng, row_count) for row_count in rng.integers(1, 6, KEY_COUNT)]
    unassigned_key = int(rng.integers(1, KEY_COUNT))
    datasets[unassigned_key] = None
    expected, changed_count = compute_results(task, datasets, weights, [keys], **options), 0
    assert sum(np.frombuffer(result[1], np.float32).any() for result in expected.values()) > KEY_COUNT // 2
    failing = TensorDataset(torch.full((3, WIDTH), torch.nan), torch.tensor([0, 1, 99]))
    for key, dataset in (0, None), (0, create_rows(rng, 40)), (0, failing), (unassigned_key, create_rows(rng, 15)):
        changed_site = [dataset if index == key else rows for index, rows in enumerate(datasets)]
        actual = compute_results(task, changed_site, weights, [keys], **options)
        changed_count += sum(actual[other] != expected[other] for other in keys if other != key)
    return changed_count


@pytest.fixture
def fixed_row_order(monkeypatch):
    """Fine-tuning shuffles a person's rows with fresh entropy, which would hide any other change."""

    class IdentityGenerator:
        permutation = staticmethod(np.arange)

    create_generator = np.random.default_rng
    monkeypatch.setattr(
        np.random, "default_rng", lambda seed=None: IdentityGenerator if seed is None else create_generator(seed)
    )


pytestmark = pytest.mark.usefixtures("fixed_row_order")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "is_crafted"),
    [(name, False) for name in TASKS] + [(name, True) for name in ("table", "mlp", "cnn", "recurrent", "no vmap")],
)
def test_one_person_changes_no_bit_of_another_persons_results(name, is_crafted):
    assert count_changed_results(TASKS[name], is_crafted=is_crafted) == 0


@pytest.mark.slow
@pytest.mark.parametrize("is_crafted", [False, True], ids=["ordinary", "crafted"])
def test_grouping_by_size_changes_other_peoples_results(is_crafted):
    assert count_changed_results(TASKS["table"], is_crafted=is_crafted, isolates_clients=False) > 0


@pytest.mark.slow
@pytest.mark.parametrize("thread_count", [1, 3])
def test_results_do_not_depend_on_how_keys_are_split_into_calls(thread_count):
    # Wide enough for threads to split a tensor, and for keys to share lanes.
    task = create_task(lambda: nn.Sequential(nn.Linear(WIDTH, 401), nn.Sigmoid(), nn.Linear(401, 3)))
    rng = np.random.default_rng(0)
    weights = create_weights(task, rng, is_crafted=False)
    datasets = [create_rows(rng, row_count) for row_count in rng.integers(1, 3, 37)]
    keys, previous_count = rng.permutation(37).tolist(), torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        expected = compute_results(task, datasets, weights, [sorted(keys)])
        assert compute_results(task, datasets, weights, [keys[:1], keys[1:6], keys[6:]]) == expected
    finally:
        torch.set_num_threads(previous_count)


@pytest.mark.parametrize("name", ["table", "fitted table", "regression", "mlp", "cnn", "recurrent", "custom loss"])
def test_isolated_clients_still_share_a_pass(name, monkeypatch):
    task, rng, pass_sizes = TASKS[name], np.random.default_rng(0), []
    trainer = Trainer(task, [create_rows(rng, count % 2 + 3) for count in range(12)], TrainingSettings())
    trainer.warm_up(create_initial_weights(task))
    compute_gradient = network.Network.compute_gradients

    def record_pass(self, rows, *arguments, **options):
        pass_sizes.append(len(rows))
        return compute_gradient(self, rows, *arguments, **options)

    monkeypatch.setattr(network.Network, "compute_gradients", record_pass)
    assert not trainer.train(create_initial_weights(task), range(12), [None] * 12).failures
    assert pass_sizes == [13]


def test_one_persons_values_do_not_choose_another_persons_input_types():
    class BranchesOnType(nn.Linear):
        def forward(self, counts):
            if counts[0, 0].item() > 9:
                return super().forward(counts)  # Accepts only floats.
            return super().forward((counts * 100).float())  # Wraps around for uint8.

    def compute_update(first_count):
        task = create_task(lambda: BranchesOnType(1, 3))
        rows = [TensorDataset(torch.tensor([[n]], dtype=torch.uint8), torch.tensor([0])) for n in (first_count, 3)]
        trained = Trainer(task, rows, TrainingSettings()).train(create_initial_weights(task), [0, 1], [None] * 2)
        assert not trained.failures
        return trained.updates[1].tobytes()

    assert compute_update(1) == compute_update(10)


def test_a_tasks_seed_does_not_make_dropout_predictable():
    # With a known seed, a mask would show how many draws earlier people took. 256 fair bits repeat with p < 1e-70.
    task = create_task(lambda: nn.Sequential(nn.Dropout(), nn.Linear(256, 3)))
    rows = TensorDataset(torch.ones(1, 256), torch.tensor([0]))

    def compute_update():
        torch.manual_seed(0)
        return (
            Trainer(task, [rows], TrainingSettings()).train(create_initial_weights(task), [0], [None]).updates.tobytes()
        )

    assert compute_update() != compute_update()
