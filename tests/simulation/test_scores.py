"""Scores weigh people as training does, and those side by side are on the same rows or have intervals."""

import numpy as np
import pytest
import safetensors.torch
import torch
from rich.console import Console
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import TensorDataset

from shufflefl_mq import Task, by_user, simulate, table_task
from shufflefl_mq.cli.rendering.experiments import render_simulation
from shufflefl_mq.evaluation.client_scores import create_evaluator, estimate_score, evaluate_run
from shufflefl_mq.evaluation.evaluator import Evaluator, RowOwners
from shufflefl_mq.evaluation.population import create_population
from shufflefl_mq.protocol.settings import TrainingSettings
from shufflefl_mq.simulation.site_results import create_task_population
from shufflefl_mq.training.model import create_initial_weights
from tests.support.tables import write_rows

NO_FIT = {"training": {"final_steps": 0, "alone_steps": 0}}


def create_patient_task(path, healthy_row_count):
    """A fifth of 600 people are ill, and have 25 rows each."""
    rng, rows = np.random.default_rng(0), [["id", "site", "x", "ill"]]
    for person in range(600):
        is_ill = person % 5 == 0
        values = rng.normal(is_ill, 1, 25 if is_ill else healthy_row_count).round(2)
        rows += [[person, f"site {person % 3}", value, int(is_ill)] for value in values]
    description = {"target": "ill", "numbers": {"x": [-4, 5]}, "categories": {"ill": [0, 1]}}
    return table_task(data=write_rows(path, rows), person="id", site="site", **description)


def format_result(result):
    console = Console(width=200)
    with console.capture() as capture:
        console.print(render_simulation(result.as_dict()))
    return capture.get()


@pytest.mark.parametrize("healthy_row_count", [1, 2])
def test_scores_weigh_people_and_not_rows(tmp_path, healthy_row_count):
    task = create_patient_task(tmp_path / "patients.csv", healthy_row_count)
    population = create_task_population(task, None, seed=0)
    ill_fraction = np.mean([int(dataset[0][1]) for dataset in population.datasets])
    entropy = -ill_fraction * np.log(ill_fraction) - (1 - ill_fraction) * np.log(1 - ill_fraction)
    # By rows it would be 0.69. The people with one row who are held out are a random sample.
    tolerance = 0.05 if healthy_row_count == 1 else 1e-4
    assert create_evaluator(task, population).evaluate_constant_baseline()["loss"] == pytest.approx(
        entropy, abs=tolerance
    )


def test_r2_weighs_people_in_its_error_and_its_variance():
    row_counts, targets = [4, 1, 1], torch.tensor([[9.0], [9], [9], [9], [0], [3]])
    task = Task(model=lambda: nn.Linear(1, 1, bias=False), loss=nn.MSELoss())
    evaluator = Evaluator(task, TensorDataset(torch.ones(6, 1), targets), owners=RowOwners.from_row_counts(row_counts))
    assert evaluator(np.float32([3])) == pytest.approx(1 - 15 / np.var([9, 0, 3]))
    assert evaluator.evaluate_constant_baseline()["r2"] == pytest.approx(0, abs=1e-6)


@pytest.mark.slow
def test_equal_models_have_equal_scores_and_levels_have_intervals(tmp_path):
    task = create_patient_task(tmp_path / "patients.csv", 1)
    result = simulate(task, rounds=3, epsilon=[50, 60], seed=0, config=NO_FIT)
    assert result.personal_metrics == pytest.approx(result.metrics, abs=1e-5)
    test = create_task_population(task, None, seed=0).test_dataset
    inputs, labels = test.dataset[test.indices]
    expected = roc_auc_score(labels, result.model(inputs).detach().diff()[:, 0])
    assert result.global_accuracy == pytest.approx(expected, abs=1e-4)
    assert all(site.global_margin > 0 for site in result.sites)
    output = format_result(result)
    assert output.count(" ± ") == 2 * 2 + 3 * 2 + 1  # Two levels, three sites and the legend.
    assert "each person has the same weight" in output


def test_category_indices_are_not_reported_as_unscaled_inputs(tmp_path):
    path = write_rows(tmp_path / "codes.csv", [["code", "y"], *([code, code % 2] for code in range(200))])
    task = table_task(data=path, target="y", categories={"code": list(range(200)), "y": [0, 1]})
    assert "scaling" not in (simulate(task, clients=4, rounds=1, seed=0, config=NO_FIT).advice or "")


@pytest.mark.slow
def test_users_beside_a_test_set_have_a_paired_global_score():
    inputs = torch.randn(400, 1, generator=torch.Generator().manual_seed(0))
    task = Task(
        model=lambda: nn.Linear(1, 1, bias=False),
        loss=nn.MSELoss(),
        data=TensorDataset(inputs, inputs),
        test=TensorDataset(inputs, -inputs),
        partition=by_user(np.arange(400) % 40),
    )
    result = simulate(task, rounds=2, epsilon=[50, 60], seed=0, config=NO_FIT)
    assert result.paired_global_metrics == pytest.approx(result.personal_metrics, abs=1e-5)
    assert [level.global_accuracy for level in result.levels] == pytest.approx(
        [level.personal_accuracy for level in result.levels], abs=1e-5
    )
    assert all(level.personal_margin > 0 for level in result.levels)
    assert "on the same rows as the next two" in format_result(result)


def test_margin_is_over_people_and_not_their_rows():
    # Each person's 20 rows are equal, so only 100 values are independent.
    values = torch.rand(100, 1, generator=torch.Generator().manual_seed(0))
    owners = RowOwners.from_row_counts([20] * 100)
    task = Task(model=lambda: nn.Linear(1, 1, bias=False), loss=nn.L1Loss(), metric="loss")
    evaluator = Evaluator(task, TensorDataset(torch.zeros(2000, 1), values[owners.indices]), owners=owners)
    group_means = values.view(10, 10).mean(0)
    expected = values.mean().item(), 2.262 * group_means.std().item() / 10**0.5
    assert estimate_score(evaluator, owners) == pytest.approx(expected, rel=1e-3)


def test_client_without_a_state_does_not_inherit_a_personal_layer():
    task = Task(
        model=lambda: nn.Linear(1, 1),
        loss=nn.MSELoss(),
        metric="loss",
        personal="bias",
        data=TensorDataset(torch.zeros(4, 1), torch.zeros(4, 1)),
        partition=by_user([0, 0, 1, 1]),
    )
    state = safetensors.torch.save({"bias": torch.tensor([100.0])})
    population, settings = create_population(task, None, seed=0), TrainingSettings(alone_steps=0)
    scores = evaluate_run(
        task, population, settings, create_initial_weights(task), [state, None].__getitem__, groups=[0, 1]
    )
    assert scores.personal_by_client == pytest.approx([10_000, scores.global_accuracy])
