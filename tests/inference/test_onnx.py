"""ONNX files are run by onnx's reference evaluator, which shares no code with this package."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pandas
import pytest
from onnx.reference import ReferenceEvaluator
from torch import nn

from shufflefl_mq import UserError, predict
from shufflefl_mq.inference.onnx_graph import build_onnx_model
from shufflefl_mq.protocol.table_schema import Encoding, Table
from shufflefl_mq.storage.model_files import read_arrays
from tests.cli.conftest import shufflefl  # noqa: F401
from tests.support.table_models import TOWNS, create_columns, create_table, write_model

TABLES = [
    *(create_table(classes, is_fitted=is_fitted) for classes in (("a", "b", "c"), ()) for is_fitted in (True, False)),
    Table(target="y", categories={"town": TOWNS, "y": ["no", "yes"]}, encoding=Encoding(curve_count=2)),
    Table(target="y", categories={"town": TOWNS, "y": ["no", "yes"]}),
]


def run_onnx(content, frame):
    onnx.checker.check_model(model := onnx.load_from_string(content), full_check=True)
    columns = json.loads(model.metadata_props[0].value)
    inputs = {name: frame[name].to_numpy(float) for name in columns["numbers"] if name != "y"}
    inputs |= {name: frame[name].fillna("").to_numpy(object) for name in columns["categories"] if name != "y"}
    return ReferenceEvaluator(model).run(["y"], inputs)[0]


@pytest.mark.parametrize("table", TABLES)
def test_onnx_predicts_as_the_package_does(tmp_path, table):
    write_model(path := tmp_path / "model.safetensors", table)
    frame = pandas.DataFrame(create_columns(table, 200)).replace({"town": {"Leeds": "unseen"}})
    outputs = run_onnx(build_onnx_model(table, read_arrays(path)), frame)
    np.testing.assert_allclose(outputs, predict(path, frame), atol=2e-5)


def test_a_user_s_model_and_a_model_without_a_table_are_rejected(tmp_path):
    write_model(path := tmp_path / "own", table := create_table(), lambda *sizes: nn.Sequential(nn.Linear(*sizes)))
    for description in table, None:
        with pytest.raises(UserError, match="a table's default model"):
            build_onnx_model(description, read_arrays(path))


@pytest.mark.parametrize(
    ("kind", "source", "output"),
    [("global", "", "--format onnx"), ("personal", "--state client --person patient-3", "--out model.onnx")],
)
def test_export_writes_a_released_run_s_model(request, tmp_path, kind, source, output):
    shutil.unpack_archive(Path(__file__).parents[1] / "compatibility/format-2.tar.gz", tmp_path, filter="data")
    run_command, frame = request.getfixturevalue("shufflefl"), pandas.DataFrame({"x": [0, 0.75, None, 2]})
    assert json.loads(run_command(f"export {source} {output} --json"))["model"] == kind
    run_command(f"export {source}")
    outputs = run_onnx(Path("model.onnx").read_bytes(), frame)
    np.testing.assert_allclose(outputs, predict("model.safetensors", frame), atol=1e-6)
    assert kind == "global" or Path("model.onnx").stat().st_mode & 0o077 == 0
