"""Stores and exported models that each released commit wrote. Never regenerate an archive: add a migration.

`format-2.tar.gz` (commit effb8d6) holds a site of 16 keys in its second run. Round 4 of 6 is in flight: both
shufflers have sent their shares, and the analyzer has not applied them. `format-1-outputs.tar.gz` (commit 49d0be7)
holds the exports of `format-1.tar.gz`. In each, `expected.json` records what the released code printed, published
and predicted. The keys are for these tests only.
"""

import hashlib
import json
import shutil
import sqlite3
from contextlib import asynccontextmanager, closing
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn

from shufflefl_mq import Client, Task, load_model
from shufflefl_mq.monitoring.status import get_status
from shufflefl_mq.parties.analyzer.service import AnalyzerService
from shufflefl_mq.parties.analyzer.store import AnalyzerStore
from shufflefl_mq.parties.coshuffler.store import CoshufflerStore
from shufflefl_mq.parties.runtime.runner import gather_or_cancel
from shufflefl_mq.parties.shuffler.store import ShufflerStore
from shufflefl_mq.transport.in_process import InProcessBroker
from shufflefl_mq.transport.topology import Topology
from tests.support.harness import create_forwarding_service

ARCHIVE_DIRECTORY = Path(__file__).parent
ARCHIVES = {1: ["format-1.tar.gz", "format-1-outputs.tar.gz"], 2: ["format-2.tar.gz"]}
# These are prose, depend on the clock or the broker, or are clamped to their range.
UNPINNED_VALUES = {"attention", "holds_against", "stalled", "queues", "loss_removed"}


def unpack_format(format_version, directory):
    for name in ARCHIVES[format_version]:
        shutil.unpack_archive(ARCHIVE_DIRECTORY / name, directory, filter="data")
    return json.loads((directory / "expected.json").read_text())


def assert_contains(actual, expected):
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual
            if key not in UNPINNED_VALUES:
                assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_contains(*pair)
    else:
        assert actual == pytest.approx(expected)


class HashingTransport:
    """Records the SHA-256 of the first message that a role publishes on each route."""

    def __init__(self, broker, role, hashes):
        self._broker, self._role, self._hashes = broker, role, hashes

    @asynccontextmanager
    async def connect(self):
        async with self._broker.connect() as connection:
            publish = connection.publish

            async def hash_and_publish(route, messages):
                self._hashes.setdefault(f"{self._role} {route}", hashlib.sha256(messages[0]).hexdigest())
                await publish(route, messages)

            connection.publish = hash_and_publish
            yield connection


@pytest.mark.parametrize("format_version", ARCHIVES)
def test_status_reports_every_released_key_and_value(tmp_path, format_version):
    expected = unpack_format(format_version, tmp_path)["status"]
    assert_contains(asdict(get_status(tmp_path, query_broker=False)), expected)


@pytest.mark.parametrize("format_version", ARCHIVES)
def test_exported_models_predict_the_released_outputs(tmp_path, format_version):
    task, inputs = {
        1: (Task(model=lambda: nn.Linear(3, 2), loss=nn.CrossEntropyLoss()), torch.eye(3)),
        2: (None, torch.tensor([[-1.0, 0.0], [0.5, 0.0], [0.0, 1.0]])),
    }[format_version]
    for kind, expected in unpack_format(format_version, tmp_path)["outputs"].items():
        outputs = load_model(task, tmp_path / f"{kind}.safetensors")(inputs)
        np.testing.assert_allclose(outputs.detach(), expected, atol=1e-6)


@pytest.mark.slow
async def test_format_2_run_resends_identical_messages_and_finishes(tmp_path, monkeypatch):
    expected, hashes = unpack_format(2, tmp_path), {}
    checkpoint_keys = load_file(tmp_path / "analyzer/checkpoint-3.safetensors").keys()
    assert checkpoint_keys == {"weights", "velocity", "square", "survey", "tuning", "spacing"}
    with closing(sqlite3.connect(tmp_path / "client/state.db")) as database:
        released_bindings = sorted(database.execute("SELECT * FROM persons"))
    client = Client(None, tmp_path / "site.csv", epsilon=4, state=tmp_path / "client")
    with (
        ShufflerStore(tmp_path / "shuffler") as shuffler_store,
        CoshufflerStore(tmp_path / "coshuffler") as coshuffler_store,
        AnalyzerStore(tmp_path / "analyzer") as analyzer_store,
    ):
        run = analyzer_store.get_run()
        broker = InProcessBroker(Topology.from_run(run))
        monkeypatch.setattr("shufflefl_mq.sites.client.RenewableTransport", lambda *_: broker)
        await gather_or_cancel(
            client.run_async(),
            create_forwarding_service(run, shuffler_store, HashingTransport(broker, "shuffler", hashes)).run(),
            create_forwarding_service(run, coshuffler_store, HashingTransport(broker, "coshuffler", hashes)).run(),
            AnalyzerService(run, analyzer_store, HashingTransport(broker, "analyzer", hashes), None).run(),
        )
    assert hashes == expected["published"]
    assert load_file(tmp_path / "analyzer/checkpoint-6.safetensors").keys() >= checkpoint_keys
    final_status = get_status(tmp_path, query_broker=False)
    assert (final_status.finished, final_status.applied, final_status.voided) == (True, 6 * 16, {})
    (total,) = final_status.totals
    assert (total.runs, total.limit) == (2, 8)
    assert total.epsilon >= expected["status"]["totals"][0]["epsilon"] - 1e-9
    with closing(sqlite3.connect(tmp_path / "client/state.db")) as database:
        assert sorted(database.execute("SELECT * FROM persons")) == released_bindings
    assert client.personal_model("patient-3").weight.any()
    assert client.site_model().weight.any()
