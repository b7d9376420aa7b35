"""Whole simulations, with a seeded partition and unseeded noise. Each case is far from its threshold."""

import json
import math
import pickle
import re

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from shufflefl_mq import Task, UserError, simulate

pytestmark = pytest.mark.slow

_RANDOM = torch.Generator().manual_seed(0)
INPUTS = torch.randn(500, 4, generator=_RANDOM)
SUMS = INPUTS.sum(1, keepdim=True)
QUICK = {"training": {"alone_steps": 0, "final_steps": 0}}


def run_simulation(inputs=INPUTS, targets=SUMS, *, model=lambda: nn.Linear(4, 1), config=QUICK, **options):
    task = Task(model=model, loss=nn.MSELoss(), data=TensorDataset(inputs, targets))
    return simulate(task, **{"clients": 20, "rounds": 4, "epsilon": 200, "seed": 0} | options, config=config)


class FailsOnceTrained(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        nn.init.zeros_(self.weight)

    def forward(self, inputs):
        return super().forward(inputs) * (math.nan if self.training and self.weight.any() else 1)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        (
            {"targets": torch.randn(500, 1, generator=_RANDOM) + 1000},
            "did not learn.*constant's is.*more rounds",
        ),
        ({"inputs": 255 * INPUTS}, "inputs need scaling"),
        ({"model": FailsOnceTrained}, "60 of 80 updates failed"),
        (
            {"epsilon": 0.5, "targets": SUMS + 1000},
            "did not learn.*too much noise|did not learn.*unlikely to learn",
        ),
        (
            {"config": QUICK | {"optimiser": {"learning_rate": 300}}},
            "did not learn.*Remove `optimiser.learning_rate`",
        ),
    ],
    ids=["a constant does as well", "unscaled", "failed updates", "noise", "fixed step"],
)
def test_a_run_that_did_not_learn_says_why(options, pattern):
    assert re.search(pattern, run_simulation(**options).advice)


def test_a_run_that_learns_has_no_advice_and_a_row_for_each_round():
    rows = []
    result = run_simulation(rounds=15, config={"training": {"alone_steps": 0}}, on_round=rows.append)
    assert (result.advice, result.global_accuracy > 0.8) == (None, True)
    assert repr(rows) == repr(result.history)
    assert [(row["round"], row["reports"]) for row in rows] == [(number, 20) for number in range(1, 16)]
    assert (rows[-1]["r2"], rows[-1]["loss"]) == (result.global_accuracy, result.metrics["loss"])
    assert all(math.isfinite(value) for value in rows[-1].values())
    assert json.loads(json.dumps(result.as_dict(), allow_nan=False))["history"][0]["clip"] is None

    personal = pickle.loads(pickle.dumps(result)).personal_model(19)
    assert (personal is result.model, personal.training) == (False, False)
    with pytest.raises(UserError, match="from 0 to 19"):
        result.personal_model(20)


def test_a_global_model_with_no_score_is_null_in_json():
    one_class = TensorDataset(INPUTS, torch.zeros(500))
    task = Task(model=lambda: nn.Linear(4, 1), loss=nn.BCEWithLogitsLoss(), data=one_class, metric="auc")
    result = simulate(task, clients=4, rounds=1, config=QUICK, seed=0)
    assert math.isnan(result.global_accuracy)
    assert json.loads(json.dumps(result.as_dict(), allow_nan=False))["global_accuracy"] is None


def test_an_error_in_on_round_ends_the_run():
    with pytest.raises(ZeroDivisionError):
        run_simulation(on_round=lambda row: 1 / 0)
