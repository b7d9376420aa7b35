import base64
import re
from xml.etree import ElementTree

import numpy as np
import pytest

from shufflefl_mq import predict, simulate, table_task
from shufflefl_mq.inference.effects import compute_column_effects
from shufflefl_mq.monitoring.html_report.page import write_report
from shufflefl_mq.monitoring.status import get_status
from shufflefl_mq.storage.model_files import read_weights
from shufflefl_mq.training.model import get_task_layout
from tests.support.table_models import create_table, write_model
from tests.support.tables import write_rows


@pytest.mark.parametrize(("is_fitted", "median_age", "common_town"), [(True, 37.5, "=York"), (False, 50, "Leeds")])
def test_an_effect_is_the_prediction_with_other_columns_at_their_reference(
    tmp_path, is_fitted, median_age, common_town
):
    task, _ = write_model(path := tmp_path / "model", table := create_table(is_fitted=is_fitted))
    layout = get_task_layout(task)
    effects = compute_column_effects(table, layout, read_weights(path, layout))
    (dose,) = (effect for effect in effects if effect.column == "dose")
    rows = [["age", "dose", "town"], *([median_age, value, common_town] for value in dose.values)]
    expected = predict(path, write_rows(tmp_path / "rows.csv", rows))["P(y = yes)"]
    np.testing.assert_allclose(dose.predictions[:, 1], expected, atol=1e-4)
    assert effects[0].spread > effects[1].spread > effects[2].spread > 0
    assert compute_column_effects(table, layout[:1], np.zeros(0)) == []


@pytest.mark.slow
def test_the_report_shows_evaluation_statistics_and_effects_with_text_as_text(tmp_path):
    column, values, classes = "<script>x", ["<b>東京", r"$\frac$"], ["_no", "$^$", "<i>"]
    rows = [[row, values[row % 2], row % 50, classes[row % 3]] for row in range(300)]
    data = write_rows(tmp_path / "all.csv", [["id", column, "age", "y"], *rows])
    task = table_task(
        data=data, target="y", person="id", numbers={"age": (0, 50)}, categories={column: values, "y": classes}
    )
    simulate(task, epsilon=8, rounds=3, seed=0, folder=tmp_path / "run")
    write_report(tmp_path / "run", tmp_path / "page.html")
    page, status = (tmp_path / "page.html").read_text(), get_status(tmp_path / "run", query_broker=False)

    score, frequency = status.evaluation["accuracy"], status.statistics["y"]["frequencies"]["<i>"]
    assert re.search(r'"headlines">\s*<div><b>(.*?)</b>', page)[1] == f"{score['value']:.1%}"
    assert f"{score['low']:.1%} to {score['high']:.1%}" in page
    assert f"&lt;i&gt;</b> {frequency['value']:.0%} <small>{frequency['low']:.0%} to {frequency['high']:.0%}" in page
    assert "<h2>Calibration</h2>" in page
    assert not re.search("<script|<i>|<b>東京", page)
    chart = re.search(r'<h3>&lt;script&gt;x</h3><img src="data:image/svg\+xml;base64,(.*?)"', page)[1]
    assert {*values, *classes} <= set(ElementTree.fromstring(base64.b64decode(chart)).itertext())
