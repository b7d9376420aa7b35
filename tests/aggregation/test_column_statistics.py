"""Histograms on the client and their decoder, with seeded Gaussian noise in place of the randomiser."""

import json

import numpy as np
import pytest
import torch

from shufflefl_mq import UserError, table_task
from shufflefl_mq.aggregation.column_statistics import ColumnStatistics, encode_histograms
from shufflefl_mq.aggregation.extra_rounds import ExtraRound
from shufflefl_mq.aggregation.mean_residual import add_mean_residual, get_residual_limit
from shufflefl_mq.aggregation.model_update import ModelUpdateEncoder, TrainingResult
from shufflefl_mq.config.run_file import UserSettings, build_run
from shufflefl_mq.parties.analyzer.table_metadata import build_metadata
from shufflefl_mq.protocol.keys import Identity
from shufflefl_mq.protocol.messages.models import ModelScales, RoundKind
from shufflefl_mq.protocol.table_metadata import apply_metadata
from shufflefl_mq.tabular.encoding import create_encoder
from shufflefl_mq.tasks.experiment import Experiment

TABLE = {"target": "income", "numbers": ["year", "income"], "categories": {"smoker": ["no", "yes"]}}


def create_run(table=TABLE, client_count=2000, **privacy):
    user_settings = UserSettings({"table": table, "privacy": {"epsilon": 4} | privacy})
    experiment = Experiment.from_settings(user_settings).with_client_count(client_count)
    keys = {role: Identity().public_key for role in experiment.settings.worker_roles}
    return build_run(experiment.settings, experiment.layout, population=client_count, public_keys=keys)


@pytest.fixture(scope="module")
def run():
    return create_run()


def run_statistics(run, rows):
    rng, rounds = np.random.default_rng(0), []
    for version in range(run.statistics_rounds):
        mean = encode_histograms(run, build_metadata(run, rounds), version, rows[:, None]).mean(0)
        rounds.append(ExtraRound(RoundKind.STATISTICS, len(rows), 0.005, rng.normal(mean, 0.005).tolist()))
    return rounds


def create_rows():
    rng = np.random.default_rng(0)
    years = np.where(rng.random(2000) < 0.2, np.nan, rng.uniform(2000, 2020, 2000))
    return np.column_stack([rng.random(2000) < 0.3, years, rng.lognormal(10, 0.5, 2000)])


@pytest.mark.parametrize(
    "numbers", [["year", "income"], ["income", {"year": [0, 1e6]}], {"year": [], "income": [0, 1e9]}]
)
def test_statistics_find_each_column_with_absent_or_wide_ranges(numbers):
    run, rows = create_run(TABLE | {"numbers": numbers}), create_rows()
    rounds = run_statistics(run, rows)
    columns = ColumnStatistics(run, rounds).describe_columns()
    assert columns["smoker"]["frequencies"]["yes"]["value"] == pytest.approx(0.3, abs=0.03)
    assert columns["year"]["missing"]["value"] == pytest.approx(0.2, abs=0.03)
    assert columns["income"]["mean"]["value"] == pytest.approx(rows[:, 2].mean(), rel=0.05)
    median = columns["year"]["quantiles"]["0.5"]
    assert 2005 < median["low"] < np.nanmedian(rows[:, 1]) < median["high"] < 2015
    assert ColumnStatistics(run, rounds[:-1]).describe_columns() == {}

    table = apply_metadata(run.table, build_metadata(run, rounds))
    inputs = create_encoder(table).encode_rows(torch.tensor(rows[:, :2], dtype=torch.float32))
    assert inputs[:, : len(table.main_inputs)].mean(0).abs().max() < 0.1
    assert 0.7 < inputs[:, table.input_names.index("year")].std() < 1.1


@pytest.mark.parametrize("is_last_round", [False, True])
def test_report_has_bounded_norm_and_ignores_other_clients(run, is_last_round):
    rng, version = np.random.default_rng(0), is_last_round * (run.statistics_rounds - 1)
    values = [-np.inf, -1e15, -1, 0, 0.5, 1, 2, 1e15, np.inf, np.nan]
    rows = [rng.choice(values, (count, 3)) for count in [0, *rng.integers(1, 4, 200)]]
    metadata = json.dumps({"edges": rng.choice(values[1:-2], (2, 15)).tolist()}).encode()
    vectors = encode_histograms(run, metadata, version, rows)
    assert not vectors[0].any()
    assert 0.999 < np.linalg.norm(vectors, axis=1).max() < 1 + 1e-6
    assert encode_histograms(run, metadata, version, rows[5:6]).tobytes() == vectors[5].tobytes()


@pytest.mark.parametrize("edges", ["[]", "[[1, 2], [3]]", "[[NaN], [1]]", "[[1e300], [1]]", "{"])
def test_invalid_edges_are_rejected(run, edges):
    with pytest.raises(UserError, match="invalid metadata"):
        encode_histograms(run, f'{{"edges": {edges}}}'.encode(), 0, [np.zeros((1, 3))])


@pytest.mark.parametrize("row_count", [0, 1])
def test_run_without_capacity_for_edges_is_rejected_with_or_without_rows(run, row_count):
    value_count = run.policy.vector_length - 5  # Each number then has zero edges.
    table = TABLE | {"categories": {"code": list(range(value_count))}, "encoding": {"curve_count": 1}}
    invalid_run = run.model_copy(update={"table": table, "statistics_rounds": 1})
    with pytest.raises(UserError, match="cannot hold a histogram"):
        encode_histograms(invalid_run, b'{"edges": [[], []]}', 0, [np.zeros((row_count, 3))])


@pytest.mark.parametrize("block", [None, [], [1], [0, 1, 0.5, 0.5], [0, 1, -1, 2, 0]])
def test_invalid_encoding_is_rejected(run, block):
    blocks = [[0.5, 0.5], [0, 1, 0.5, 0.5, 0], *([] if block is None else [block])]
    with pytest.raises(UserError, match="invalid metadata"):
        apply_metadata(run.table, json.dumps({"blocks": blocks}).encode())


def test_mean_residual_keeps_the_norm_bounded(run):
    updates, scales = np.zeros((5, run.policy.dimensions), np.float32), ModelScales(0.1, 1.0)
    updates[:, -1] = 0.2, -0.4, 1e30, np.inf, np.nan
    vectors = ModelUpdateEncoder(run.policy, scales, 5).encode(TrainingResult(updates, [], np.ones(5), {}))
    add_mean_residual(run, scales, vectors, updates)
    limit = get_residual_limit(run)
    np.testing.assert_allclose(vectors[:, -1], [-1 / limit, 2 / limit, -1, 0, 0], rtol=1e-6)
    assert np.linalg.norm(vectors, axis=1).max() <= 1


def test_table_too_wide_for_histograms_needs_ranges():
    table = TABLE | {"categories": {"code": list(range(5000))}}
    with pytest.raises(UserError, match=r"give every number a range, such as income = \[0, 100\]"):
        create_run(table)
    assert create_run(table | {"numbers": {"year": [2000, 2020], "income": [0, 1e5]}}).statistics_rounds == 0


def test_laplace_needs_ranges():
    with pytest.raises(UserError, match="give every number a range"):
        create_run(mechanism="laplace", epsilon=None)


def test_sketch_is_disabled_if_histograms_do_not_fit():
    run = create_run(TABLE | {"categories": {"code": list(range(1000))}}, 100, sketch_length=256)
    assert run.statistics_rounds
    assert run.policy.sketch_length is None


def test_pairs_need_a_budget_and_a_user_s_model_keeps_its_inputs():
    task, custom = table_task(**TABLE), table_task(**TABLE, model=torch.nn.Linear)
    assert not task.plan_inputs(1000).table.pairs
    assert task.plan_inputs(8000).table.input_names[-1] == "smoker = no * year"
    assert custom.plan_inputs(8000).table.input_names == ["smoker = no", "smoker = yes", "year", "year is missing"]
