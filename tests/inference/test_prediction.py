import csv
import json
import shutil
from pathlib import Path

import narwhals
import numpy as np
import pandas
import polars
import pyarrow
import pytest
import sklearn.metrics
import torch
from torch import nn

from shufflefl_mq import UserError, evaluate, predict, table_task
from tests.cli.conftest import shufflefl  # noqa: F401
from tests.support.table_models import create_columns, create_table, write_model
from tests.support.tables import write_rows

TABLES = {
    f"{name}, {'fitted' if is_fitted else 'ranges'}": create_table(classes, is_fitted=is_fitted)
    for name, classes in {"binary": ("no", "yes"), "multiclass": ("a", "b", "c"), "regression": ()}.items()
    for is_fitted in (True, False)
}


@pytest.fixture
def model(tmp_path):
    write_model(tmp_path / "model.safetensors", create_table())
    return tmp_path / "model.safetensors"


@pytest.fixture
def run_command(request):
    return request.getfixturevalue("shufflefl")


def write_columns(path, columns):
    return write_rows(path, [list(columns), *zip(*columns.values(), strict=True)])


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_predictions_match_the_module_and_scores_match_scikit_learn(tmp_path, table):
    task, module = write_model(path := tmp_path / "model.safetensors", table)
    data = write_columns(tmp_path / "site.csv", columns := create_columns(table))
    predict(path, data, out=tmp_path / "out.csv")
    predicted = np.array(read_csv(tmp_path / "out.csv")[1:], float)[:, 1:].squeeze()
    np.testing.assert_allclose(predicted, task.predict(module, data), rtol=1e-5, atol=1e-6)

    if table.classes:
        y = np.array([table.classes.index(value) for value in columns["y"]])
        scores = predicted[:, 1] if len(table.classes) == 2 else predicted
        frequencies = np.bincount(y) / len(y)
        expected = {
            "auc": (sklearn.metrics.roc_auc_score(y, scores, multi_class="ovr"), 0.5),
            "accuracy": (sklearn.metrics.accuracy_score(y, predicted.argmax(1)), frequencies.max()),
            "loss": (-np.log(predicted[range(len(y)), y]).mean(), -frequencies @ np.log(frequencies)),
        }
    else:
        y = np.array(columns["y"])
        assert y.max() > 3 * table.numbers["y"][1], "a clamped target would give other scores"
        expected = {
            "r2": (sklearn.metrics.r2_score(y, predicted), 0),
            "root_mean_squared_error": (sklearn.metrics.root_mean_squared_error(y, predicted), y.std()),
        }
    result = evaluate(path, data)
    assert (result["rows"], next(iter(result["evaluation"]))) == (len(y), task.metric)
    for name, pair in expected.items():
        assert tuple(result["evaluation"][name].values()) == pytest.approx(pair, abs=1e-4)


def test_every_row_keeps_its_position_and_bad_cells_are_reported(model, run_command):
    lines = ["id,age,dose,town", "a,30,0.5,", "b,30", "=c(),30,0.5,Paris", ",,,", "", 'e,"30,0.5,Leeds', "-7,old,0.5,"]
    Path("new.csv").write_text("\n".join([*lines, "g,,0.5,", "h,,,"]))
    result = json.loads(run_command(f"predict --model {model} --data new.csv --out out.csv --person id --json"))
    header, *rows = read_csv("out.csv")
    assert header == ["row", "id", "P(y = no)", "P(y = yes)"]
    assert [row[0] for row in rows] == ["2", "3", "4", "5", "7", "8", "9", "10"]
    assert [row[1] for row in rows] == ["a", "", "'=c()", "", "", "'-7", "g", "h"]
    first, short, unseen, empty, unclosed, unreadable, missing, only_id = (row[-1] for row in rows)
    assert (short, unclosed, unseen, unreadable, empty) == ("", "", first, missing, only_id)
    assert len({first, missing, only_id, ""}) == 4
    assert (result["rows"], result["malformed_rows"], result["invalid_cells"]) == (8, 2, {"age": 1, "town": 1})
    assert any("row 4, column 'town': 'Paris'" in message for message in result["errors"])


def test_an_unseen_category_is_logged(model, caplog):
    predict(model, pandas.DataFrame({"age": [1], "dose": [1], "town": ["Paris"]}))
    assert "'Paris' is not one of" in caplog.text


def test_the_files_of_a_parquet_dataset_stay_in_order(tmp_path, model):
    columns = create_columns(create_table(), 6)
    (tmp_path / "parts").mkdir()
    for start in 0, 3:
        write_columns(tmp_path / f"parts/{start}.parquet", {key: cells[start:][:3] for key, cells in columns.items()})
    expected = predict(model, write_columns(tmp_path / "all.csv", columns))["P(y = yes)"]
    np.testing.assert_allclose(predict(model, tmp_path / "parts")["P(y = yes)"], expected, rtol=1e-5)


@pytest.mark.parametrize("create_frame", [pandas.DataFrame, polars.DataFrame, pyarrow.table])
def test_a_frame_gives_a_frame_of_its_library(tmp_path, model, create_frame):
    columns = create_columns(create_table(), 5000)
    frame, path = create_frame(columns), write_columns(tmp_path / "site.csv", columns)
    result = predict(model, frame)
    assert type(result) is type(frame)
    assert narwhals.from_native(result).columns == ["P(y = no)", "P(y = yes)"]
    np.testing.assert_allclose(np.array(result["P(y = yes)"]), predict(model, path)["P(y = yes)"], atol=1e-6)
    assert evaluate(model, frame)["evaluation"]["auc"] == pytest.approx(evaluate(model, path)["evaluation"]["auc"])
    assert len(predict(model, frame[:0])) == 0


def test_a_pandas_frame_keeps_its_index_and_may_have_nullable_types(model):
    frame = pandas.DataFrame(create_columns(create_table(), 50), index=[f"p{index % 7}" for index in range(50)])
    result = predict(model, frame.convert_dtypes().astype({"town": "category"}))
    assert result.index.equals(frame.index)
    assert result.equals(predict(model, frame))


def test_evaluate_omits_rows_without_a_target_and_gives_no_auc_for_one_class(model, run_command):
    Path("site.csv").write_text("age,dose,town,y\n30,1,Leeds,yes\n40,1,Leeds,\n50,1,Leeds,maybe\n60,1,Leeds,yes\n")
    result = json.loads(run_command(f"evaluate --model {model} --data site.csv --json"))
    assert (result["rows"], result["rows_without_target"], result["invalid_cells"]) == (2, 1, {"y": 1})
    assert result["evaluation"]["auc"] == {"value": None, "constant": None}
    assert "100.0%" in run_command(f"evaluate --model {model} --data site.csv")


@pytest.mark.parametrize(
    ("command", "text", "cause"),
    [
        ("predict --out out.csv", "age,town\n1,Leeds", "no column 'dose'"),
        ("predict --out out.csv", 'age,dose,town\n15.000,1,\n"1.250,5",1,', "thousands separator"),
        ("predict --out site.csv", "age,dose,town\n1,1,", "would be overwritten"),
        ("predict --out out.csv --task digits", "age,dose,town\n1,1,", "is not a table's"),
        ("evaluate", "age,dose,town\n1,1,", "no column 'y'"),
        ("evaluate", "age,dose,town,y\n1,1,,", "no rows with a value for 'y'"),
    ],
)
def test_bad_input_names_its_cause_and_changes_no_file(model, run_command, command, text, cause):
    Path("site.csv").write_text(text)
    Path("out.csv").write_text("earlier")
    assert cause in run_command(f"{command} --model {model} --data site.csv", code=2)
    assert (Path("site.csv").read_text(), Path("out.csv").read_text()) == (text, "earlier")


def test_data_of_another_type_is_rejected(model):
    with pytest.raises(UserError, match="pandas, polars or Arrow"):
        predict(model, np.zeros((2, 3)))


def test_a_user_s_model_needs_its_task_and_keeps_its_released_encoding(tmp_path):
    def build_network(input_count, output_count):
        return nn.Sequential(nn.Linear(input_count, 3), nn.Tanh(), nn.Dropout(), nn.Linear(3, output_count))

    table = create_table(is_fitted=False)
    _, module = write_model(path := tmp_path / "model.safetensors", table, build_network)
    task = table_task(target="y", numbers=table.numbers, categories=table.categories, model=build_network)
    frame = pandas.DataFrame({"age": [75], "dose": [None], "town": ["Leeds"]})
    expected = module(torch.tensor([[0.5, 0, 0, 1, 1, 0, 0]])).softmax(1)
    np.testing.assert_allclose(predict(path, frame, task=task), expected, rtol=1e-6)
    with pytest.raises(UserError, match="give that task"):
        predict(path, frame)


def test_released_models_predict_their_released_outputs(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "compatibility/format-2.tar.gz", tmp_path, filter="data")
    for kind, logits in json.loads((tmp_path / "expected.json").read_text())["outputs"].items():
        predicted = predict(tmp_path / f"{kind}.safetensors", pandas.DataFrame({"x": [0, 0.75, None]}))
        np.testing.assert_allclose(predicted, torch.tensor(logits).softmax(1), atol=1e-6)
