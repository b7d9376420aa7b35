"""Warnings and checks that run before any budget is spent."""

import json
from pathlib import Path

import numpy as np
import pytest

from shufflefl_mq.protocol.roles import Role

TASKS = """
import torch
from torch import nn
from shufflefl_mq import Task

def create_task(seed):
    def build_model():
        body = nn.Linear(3, 8).requires_grad_(False)
        nn.init.normal_(body.weight, generator=torch.Generator().manual_seed(seed))
        return nn.Sequential(body, nn.Linear(8, 2))
    return Task(model=build_model, loss=nn.CrossEntropyLoss())

ours, other = create_task(1), create_task(2)
"""


def initialise_run(shufflefl, run_file):
    Path("tasks.py").write_text(TASKS)
    Path("run.toml").write_text(f'task = "tasks.py:ours"\n{run_file}')
    for role in Role:
        shufflefl(f"keygen {role}")
    return json.loads(shufflefl("init --json"))


@pytest.mark.parametrize(
    ("run_file", "warning"),
    [
        ("cohort = 20\n[pacing]\nround_seconds = 0", "spent after about 24 of the 40 rounds"),
        ("[privacy]\nreports = 8\n[pacing]\nround_seconds = 1", "can fill 10 of the 40 rounds"),
        ("cohort = 60\n[pacing]\nround_seconds = 1", "allows no missed participation"),
        ("[pacing]\nround_seconds = 9\ndeadline_seconds = 3", "deadline_seconds is below round_seconds"),
        ("[pacing]\nround_seconds = 1", None),
        ("[pacing]\nround_seconds = 0", None),
    ],
)
def test_plan_and_init_warn_when_rounds_may_not_be_filled(shufflefl, run_file, warning):
    init_result = initialise_run(shufflefl, f"clients = 60\n{run_file}")
    assert json.loads(shufflefl("plan --config run.toml --json"))["warnings"] == init_result["warnings"]
    assert [warning in line for line in init_result["warnings"]] == [True] * bool(warning)
    assert ("warning" in shufflefl("plan --config run.toml")) == bool(warning)


@pytest.mark.parametrize(("reports", "warning_count"), [(5, 1), (20, 0)])
def test_plan_counts_statistics_rounds_in_its_warning_as_init_does(shufflefl, reports, warning_count):
    table = '[table]\ntarget = "y"\nnumbers = ["x", "y"]'
    Path("run.toml").write_text(f"clients = 60\nrounds = 5\n[privacy]\nreports = {reports}\n{table}")
    for role in Role:
        shufflefl(f"keygen {role}")
    planned, created = (json.loads(shufflefl(f"{line} --json")) for line in ("plan --config run.toml", "init"))
    assert planned["warnings"] == created["warnings"]
    assert ["ends early" in line for line in planned["warnings"]] == [True] * warning_count


def test_client_with_different_frozen_weights_exits_before_spending_budget(shufflefl):
    initialise_run(shufflefl, "clients = 2\n[pacing]\nround_seconds = 1")
    shufflefl("enroll client/public.key")
    shufflefl("enroll --state coshuffler --analyzer analyzer/public.key client/public.key")
    np.savez("data.npz", x=np.eye(3, dtype=np.float32), y=[0, 1, 0])
    shufflefl("client --task tasks.py:ours --data data.npz --check")
    errors = shufflefl("client --task tasks.py:other --data data.npz --epsilon 8", code=2)
    assert "frozen weights are not the run's" in errors
    assert json.loads(shufflefl("status --dir client --json"))["budgets"] == []
