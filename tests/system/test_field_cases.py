"""End-to-end tests of `simulate` on small, realistic inputs."""

import json
import math

import numpy as np
import pytest
import torch
from rich.console import Console
from safetensors.torch import save_file
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from shufflefl_mq import Task, UserError, simulate
from shufflefl_mq.cli.rendering.experiments import render_simulation

pytestmark = pytest.mark.slow
INPUTS = torch.randn(100, 4, generator=torch.Generator().manual_seed(0))
LABELS = INPUTS[:, :3].argmax(1)
NO_LEARNING = {"optimiser": {"learning_rate": 1e-9}}


def create_task(**options):
    defaults = {"model": lambda: nn.Linear(4, 3), "loss": cross_entropy, "data": TensorDataset(INPUTS, LABELS)}
    return Task(**defaults | options)


def run_simulation(task, **options):
    return simulate(task, **{"clients": 10, "rounds": 2, "seed": 0} | options)


def render_text(result):
    with (console := Console(width=200)).capture() as capture:
        console.print(render_simulation(json.loads(json.dumps(result.as_dict(), allow_nan=False))))
    return " ".join(capture.get().split())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"test": TensorDataset(INPUTS.index_fill(0, torch.tensor(9), math.nan), LABELS)},
            "row 9: the input is NaN",
        ),
        (
            {
                "data": TensorDataset(INPUTS, LABELS.index_fill(0, torch.tensor(9), 3)),
                "test": TensorDataset(INPUTS, LABELS),
            },
            "sample 9 of",
        ),
        (
            {
                "loss": lambda outputs, targets: (outputs.sum(1) - targets).square().mean(),
                "metric": "perplexity",
            },
            "needs a loss over classes",
        ),
    ],
)
def test_invalid_task_is_rejected_before_the_first_round(options, message):
    rounds = []
    with pytest.raises(UserError, match=message):
        run_simulation(create_task(**options), progress=lambda *completed_rounds: rounds.append(completed_rounds))
    assert rounds == []


def test_later_training_failures_are_counted_by_cause():
    started = []

    def compute_loss(outputs, targets):
        if started:
            raise KeyError("gone")
        return cross_entropy(outputs, targets)

    def record_progress(completed_rounds, rounds):
        started[:] = [True] * (completed_rounds < rounds)

    # The analyzer calls `progress` after it publishes, so the first and last round may or may not fail.
    result = run_simulation(create_task(loss=compute_loss), rounds=4, progress=record_progress)
    assert list(result.failed_turns) == ["KeyError"]
    assert 30 <= result.failed_turns["KeyError"] <= result.reports == 40
    assert f"failed turns KeyError {result.failed_turns['KeyError']}" in render_text(result)


def test_the_first_metric_fills_the_accuracies_and_labels_name_it():
    result = run_simulation(create_task(metric=["auc", "accuracy"]))
    assert (result.metric, list(result.metrics)) == ("auc", ["auc", "accuracy", "loss"])
    assert result.global_accuracy == result.metrics["auc"]
    assert result.personal_accuracy == result.personal_metrics["auc"]
    table = render_text(result)
    assert f"global auc {result.global_accuracy:.3f}" in table
    assert f"loss global {result.metrics['loss']:.3f}" in table


def test_advice_for_personal_batch_norm_names_the_layer_and_the_fix():
    advice = run_simulation(
        create_task(model=lambda: nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), personal="1")
    ).advice
    assert "1 (BatchNorm1d)" in advice
    assert "GroupNorm" in advice


def test_pixels_from_0_to_255_get_advice_to_scale_them():
    pixels = TensorDataset((INPUTS * 60 + 128).clamp(0, 255).to(torch.uint8), LABELS)
    mlp = create_task(model=lambda: nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)), data=pixels)
    assert "inputs need scaling" in run_simulation(mlp).advice


def test_target_epsilons_may_be_an_array():
    assert [level.clients for level in run_simulation(create_task(), preferences=np.array([2, 8])).levels] == [5, 0, 5]


def test_a_run_may_start_from_bfloat16(tmp_path):
    start = {"weight": torch.eye(3, 4).bfloat16(), "bias": torch.zeros(3).bfloat16()}
    save_file(start, tmp_path / "start.safetensors")
    assert (
        run_simulation(
            create_task(), config=NO_LEARNING | {"start_from": str(tmp_path / "start.safetensors")}
        ).global_accuracy
        == 1
    )


def test_seed_determines_initial_weights():
    first, again, other = (
        run_simulation(create_task(), rounds=1, seed=seed, config=NO_LEARNING).model.weight for seed in (0, 0, 1)
    )
    assert torch.allclose(first, again, atol=1e-6)
    assert not torch.allclose(first, other, atol=0.01)
