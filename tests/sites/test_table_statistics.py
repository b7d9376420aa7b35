"""A table without ranges, from its statistics rounds to its exported models."""

import numpy as np
import pytest
from torch import nn

from shufflefl_mq import Client, compare, load_model, personalise, simulate, table_task
from shufflefl_mq.deployment.workers import _create_holdout_evaluator
from shufflefl_mq.inference.export import export_model, load_global_weights
from shufflefl_mq.monitoring.status import get_status
from shufflefl_mq.parties.analyzer.store import AnalyzerStore
from shufflefl_mq.parties.client.ledger.store import Ledger
from shufflefl_mq.protocol.messages.models import GlobalModel
from tests.sites.test_site import KEYS, ROUNDS, Site
from tests.support.tables import write_rows

pytestmark = pytest.mark.slow

TABLE = {"target": "cost", "numbers": ["year", "cost"]}
NO_PERSONAL_MODELS = {"training": {"alone_steps": 0, "final_steps": 0}}


def write_costs(path, person_count, row_count=2):
    years = np.random.default_rng(0).uniform(2000, 2020, person_count * row_count)
    rows = [[index // row_count, year, 5000 + 400 * (year - 2000)] for index, year in enumerate(years)]
    return write_rows(path, [["id", "year", "cost"], *rows])


@pytest.mark.parametrize("model", [None, nn.Linear])
def test_every_exported_model_carries_the_fitted_encoding(tmp_path, model):
    data = write_costs(tmp_path / "all.csv", 150)
    task = table_task(**TABLE, data=data, person="id", model=model)
    result = simulate(task, epsilon=30, rounds=15, seed=0, folder=tmp_path / "run", config=NO_PERSONAL_MODELS)
    assert result.global_accuracy > 0.8
    assert result.history[-1]["r2"] == pytest.approx(result.global_accuracy, abs=1e-3)
    statistics = get_status(tmp_path / "run", query_broker=False).statistics
    assert 2005 < statistics["year"]["quantiles"]["0.5"]["value"] < 2015

    export_model(tmp_path / "run/analyzer", tmp_path / "global")
    export_model(tmp_path / "run/client", tmp_path / "personal", client=3)
    fitted = personalise(task, tmp_path / "global", data, person="id", out=tmp_path / "fitted")
    for name, expected in {"global": result.model, "personal": result.personal_model(3), "fitted": fitted}.items():
        predictions = task.predict(load_model(task, tmp_path / name), data)
        np.testing.assert_allclose(predictions, task.predict(expected, data), rtol=1e-5)
        assert predictions.mean() == pytest.approx(9000, rel=0.1)

    with AnalyzerStore(tmp_path / "run/analyzer") as store:
        if model is None:
            score_model = _create_holdout_evaluator(store, store.get_run(), None, data)
            assert (
                score_model(GlobalModel(store.get_header(), load_global_weights(store), metadata=store.metadata)) > 0.8
            )


def test_compare_fits_the_encoding(tmp_path):
    task = table_task(**TABLE, data=write_costs(tmp_path / "all.csv", 150), person="id")
    rows = compare(task, epsilon=30, seeds=1, rounds=15, methods="shuffle", config=NO_PERSONAL_MODELS).rows
    assert rows[0]["global"] > 0.8


def test_skewed_target_keeps_its_mean_and_is_not_clamped(tmp_path):
    costs = np.where(np.arange(200) % 10, 100, 2100)
    data = write_rows(
        tmp_path / "all.csv", [["id", "x", "cost"], *([row // 2, 1, costs[row // 2]] for row in range(400))]
    )
    task = table_task(target="cost", numbers={"x": [], "cost": [0, 1000]}, data=data, person="id")
    assert task.data().tensors[1].max() == 2100
    config = NO_PERSONAL_MODELS | {"privacy": {"epsilon": 30, "clip": 0.1}}
    result = simulate(task, rounds=16, seed=0, config=config)
    assert task.predict(result.model, data).mean() == pytest.approx(300, rel=0.15)


class CrashError(BaseException):
    """Ends every role at once, as a kill does."""


async def test_crash_in_each_statistics_round_loses_nothing(tmp_path, monkeypatch):
    site, data = Site(tmp_path, monkeypatch), write_costs(tmp_path / "site.csv", KEYS)
    site.create_run(table_task(**TABLE))
    save_checkpoint, pending_batches = AnalyzerStore.save_checkpoint, set(range(1, site.run.statistics_rounds + 1))

    def save_and_crash(store, header, *arguments):
        save_checkpoint(store, header, *arguments)
        if header.batch in pending_batches:
            pending_batches.remove(header.batch)
            raise CrashError

    monkeypatch.setattr(AnalyzerStore, "save_checkpoint", save_and_crash)
    assert len(pending_batches) > 1
    while pending_batches:
        with pytest.raises((CrashError, BaseExceptionGroup)):
            await site.run_all_roles(site.create_client(data, person="id"))
    assert await site.run_all_roles(site.create_client(data, person="id")) == [KEYS] * ROUNDS
    with AnalyzerStore(site.directory / "analyzer") as store, Ledger(site.state) as ledger:
        assert {entry.report_count for entry in store.get_extra_rounds()} == {KEYS}
        assert {account.report_count for account in ledger.get_accounts(range(KEYS))} == {site.run.policy.reports}
        assert ledger.metadata == store.metadata
    client = Client(state=site.state)
    export_model(site.state, tmp_path / "exported")
    expected = client.task.predict(client.site_model(), data)
    np.testing.assert_array_equal(client.task.predict(load_model(None, tmp_path / "exported"), data), expected)
