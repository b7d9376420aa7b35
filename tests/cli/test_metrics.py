"""Counters, as Prometheus and `status` show them."""

import json

import pytest

from shufflefl_mq.deployment.keygen import create_party, generate_keys
from shufflefl_mq.monitoring.prometheus import _StatusCollector
from shufflefl_mq.parties.shuffler.store import ShufflerStore
from shufflefl_mq.protocol.roles import Role
from tests.support.harness import make_small_run


@pytest.fixture
def store(tmp_path):
    create_party(Role.SHUFFLER, tmp_path / "shuffler", generate_keys(Role.SHUFFLER))
    with ShufflerStore(tmp_path / "shuffler") as store:
        store.join_run(make_small_run())
        yield store


def collect_counters(store):
    families = (family for family in _StatusCollector(store.directory).collect() if family.type == "counter")
    return {(s.name, s.labels.get("reason")): s.value for family in families for s in family.samples}


def test_counters_exist_at_zero_before_first_event(store):
    before = collect_counters(store)
    store.increment_counters({"dropped.stale": 40, "refused.report.forged": 3, "refused.report.duplicate": 7})
    after = collect_counters(store)
    assert set(before.values()) == {0}
    assert after.keys() == before.keys()
    assert {key: value for key, value in after.items() if value} == {
        ("shufflefl_reports_dropped_total", "stale"): 40,
        ("shufflefl_messages_refused_total", "report.forged"): 3,
        ("shufflefl_messages_resent_total", None): 7,
    }


def test_duplicates_are_not_shown_as_rejections(shufflefl, store):
    store.increment_counters({"refused.report.duplicate": 2967})
    result = json.loads(shufflefl("status --json"))
    assert (result["refused"], result["duplicates"]) == ({}, {"report": 2967})
    table = shufflefl("status")
    assert "resent" in table
    assert "refused" not in table
