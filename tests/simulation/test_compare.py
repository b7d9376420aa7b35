import csv
import json
from unittest.mock import Mock

import joblib
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset
from typer.testing import CliRunner

from shufflefl_mq import Task, UserError, compare, table_task
from shufflefl_mq.cli.main import app
from shufflefl_mq.privacy.mechanisms.bits.randomiser import BitsRandomiser
from shufflefl_mq.privacy.plan import create_plan
from shufflefl_mq.simulation.comparison.methods import create_noisy_mean
from tests.support.harness import make_small_run
from tests.support.tables import write_rows

INPUTS = torch.randn(500, 4, generator=torch.Generator().manual_seed(0))
TASK = Task(
    model=lambda: nn.Linear(4, 1),
    loss=nn.MSELoss(),
    data=TensorDataset(INPUTS, 50 * INPUTS.sum(1, keepdim=True)),
)


@pytest.fixture(autouse=True)
def run_in_process():
    with joblib.parallel_config(n_jobs=1):
        yield


@pytest.mark.slow
def test_shuffle_is_near_a_trusted_server_and_far_above_local_noise():
    steps = []
    result = compare(TASK, epsilon=[8, 2], seeds=1, clients=400, progress=lambda *step: steps.append(step))
    scores = {(row["method"], row["epsilon"]): row["global"] for row in result.rows}
    private = [(method, epsilon) for method in ("shuffle", "trusted", "local") for epsilon in (2, 8)]
    assert list(scores) == [*private, ("none", None), ("alone", None)]
    assert min(scores["shuffle", 8], scores["trusted", 8], scores["none", None]) > 0.95
    assert scores["local", 2] < 0.8
    assert (scores["alone", None], result.rows[-1]["personal"] < 0.6) == (None, True)
    assert steps[-1] == (len(steps), len(steps))


def test_shuffle_uses_the_real_randomiser(monkeypatch):
    monkeypatch.setattr(
        BitsRandomiser, "compute_biases", lambda *arguments, real=BitsRandomiser.compute_biases: -real(*arguments)
    )
    (row,) = compare(TASK, epsilon=8, seeds=1, methods="shuffle", rounds=10).rows
    assert row["global"] < 0


def test_colluding_is_raised_to_the_max_site_size(tmp_path, monkeypatch):
    rows = [["north" if person < 7 else "south", person, x, x] for person in range(10) for x in (0, 1)]
    data = write_rows(tmp_path / "all.csv", [["site", "id", "x", "y"], *rows])
    task = table_task(data=data, person="id", site="site", target="y", numbers={"x": (0, 1), "y": (0, 1)})
    monkeypatch.setattr(
        "shufflefl_mq.simulation.comparison.trial.create_noisy_mean", spy := Mock(wraps=create_noisy_mean)
    )
    compare(task, epsilon=[2, 8], seeds=1, methods="shuffle", rounds=1, config={"privacy": {"colluding": 0}})
    assert [call.args[1].colluding for call in spy.call_args_list] == [7, 7]


def test_the_baselines_have_the_noise_that_plan_compares_with():
    policy = make_small_run(64, clients=100, privacy={"epsilon": 4}).policy
    blocks = [(range(100), torch.zeros(100, policy.vector_length).numpy())]
    ours, trusted, local, none = (
        create_noisy_mean(method, policy, 0)(range(100), blocks)[1]
        for method in ("shuffle", "trusted", "local", "none")
    )
    assert (ours / trusted, local / trusted, none) == pytest.approx((create_plan(policy).levels[0].noise_ratio, 10, 0))


@pytest.mark.slow
def test_the_command_prints_rows_and_writes_a_plot_and_a_table(tmp_path):
    files = ["--csv", str(tmp_path / "rows.csv"), "--plot", str(tmp_path / "cost.svg")]
    options = ["compare", "--epsilon", "8", "--seeds", "2", "--rounds", "2", "--clients", "20", "--methods"]
    outcome = CliRunner().invoke(app, [*options, "shuffle, alone", "--json", *files])
    rows = json.loads(outcome.stdout)["rows"]
    assert [list(row) for row in rows] == [["method", "epsilon", "seed", "global", "personal"]] * 4
    with (tmp_path / "rows.csv").open() as file:
        assert [float(row["personal"]) for row in csv.DictReader(file)] == [row["personal"] for row in rows]
    assert "Each client alone" in (tmp_path / "cost.svg").read_text()
    assert "% ± " in CliRunner().invoke(app, [*options, "none"]).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"methods": ["central"]}, "there is no 'central'"),
        ({"methods": []}, "at least one"),
        ({"seeds": 0}, "seeds: must be"),
        ({"epsilon": [4, -1]}, "epsilon: "),
        ({"epsilon": []}, "at least one budget"),
        ({"config": {"privacy": {"mechanism": "laplace"}}}, "whole-run budgets"),
        ({"config": {"privacy": {"reports": 2}}}, "can fill 2 rounds"),
    ],
)
def test_invalid_argument_is_rejected_before_training(arguments, message):
    with pytest.raises(UserError, match=message):
        compare(TASK, **arguments, progress=pytest.fail)


@pytest.mark.parametrize("option", [["--plot", "cost.docx"], ["--csv", "no/such/rows.csv"]])
def test_unwritable_output_is_rejected_before_training(option):
    assert isinstance(CliRunner().invoke(app, ["compare", *option]).exception, UserError)
