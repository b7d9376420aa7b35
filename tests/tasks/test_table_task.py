import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from shufflefl_mq import UserError, simulate, table_task
from tests.support.tables import write_rows

NUMBERS = {"x": (0, 10), "cost": (0, 50_000)}


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"target": "y"}, "list 'y' under numbers"),
        ({"numbers": {"cost": (0, 1)}}, "must make 1 to 10,000 inputs"),
        ({"numbers": NUMBERS | {"x": (5, 5)}}, "numbers.x: a range must increase"),
        ({"numbers": NUMBERS | {"x": (0, float("nan"))}}, "numbers.x: must be a range"),
        ({"categories": {"X": [1, 2]}}, "described twice"),
        ({"categories": {"town": "Leeds"}}, "categories.town: must be a list"),
        ({"categories": {"town": [1, 1.0]}}, "lists '1' twice"),
        ({"site": "clinic"}, "site needs person"),
        ({"model": nn.Linear(2, 1)}, r"function of \(inputs, outputs\)"),
    ],
)
def test_invalid_description_is_rejected(keys, cause):
    with pytest.raises(UserError, match=cause):
        table_task(**{"target": "cost", "numbers": NUMBERS} | keys)


@pytest.mark.slow
def test_a_regression_learns_and_predicts_in_the_target_s_units(tmp_path):
    rows = [[row // 2, x, 5000 + 4000 * x] for row, x in enumerate(np.random.default_rng(0).uniform(0, 10, 600))]
    data = write_rows(tmp_path / "all.csv", [["id", "x", "cost"], *rows])
    task = table_task(data=data, target="cost", person="id", numbers=NUMBERS)
    result = simulate(task, epsilon=8, rounds=20, seed=0)
    assert (result.metric, result.levels[0].clients) == ("r2", 300)
    assert result.global_accuracy > 0.9
    predicted = task.predict(result.model, write_rows(tmp_path / "new.csv", [["x"], [2], [8]]))
    np.testing.assert_allclose(predicted, [13_000, 37_000], atol=4000)


def test_the_description_loads_without_torch():
    code = "import sys, shufflefl_mq.protocol.table_schema; assert not {'torch', 'pyarrow'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("is_legacy", "scale"), [(True, 1), (False, 1.666)])
def test_many_category_values_take_one_value_a_cell_and_encode_as_one_hot(tmp_path, is_legacy, scale):
    data = write_rows(tmp_path / "all.csv", [["code", "x", "y"], ["c4321", 7.5, 0], ["", "", 1], ["c8999", 0, 1]])
    categories = {"code": [f"c{index}" for index in range(9000)], "y": [0, 1]}
    task = table_task(data=data, target="y", numbers={"x": (0, 10)}, categories=categories, model=nn.Identity)
    task = task.bind_table(None) if is_legacy else task
    values = task.data().tensors[0]
    expected = torch.zeros(3, 9002)
    expected[[0, 0, 1, 2, 2], [4321, 9000, 9001, 8999, 9000]] = torch.tensor([1, 0.5 * scale, 1, 1, -scale])
    assert values.shape == (3, 2)
    torch.testing.assert_close(task.model()(values), expected, atol=0, rtol=0 if is_legacy else 0.05)
    assert torch.equal(task.model()(expected), expected)


@pytest.mark.slow
def test_a_table_with_many_category_values_trains(tmp_path):
    data = write_rows(
        tmp_path / "all.csv", [["id", "code", "y"], *([row // 2, row % 4, row % 2] for row in range(600))]
    )
    task = table_task(data=data, target="y", person="id", categories={"code": list(range(20)), "y": [0, 1]})
    assert task.data().tensors[0].shape == (600, 1)
    result = simulate(task, epsilon=8, rounds=10, seed=0)
    assert result.global_accuracy > 0.9
    assert task.predict(result.model, data).argmax(1)[:4].tolist() == [0, 1, 0, 1]
