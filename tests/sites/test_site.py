"""A site's `Client`, against the real workers in one process."""

import asyncio
import json
from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from shufflefl_mq import Client, Task, UserError, load_model, personalise, simulate, table_task
from shufflefl_mq.cli.main import main
from shufflefl_mq.config.run_file import UserSettings
from shufflefl_mq.deployment.keygen import STORE_TYPES, create_party, generate_keys
from shufflefl_mq.deployment.local_run import enroll_with_shufflers, make_local_run
from shufflefl_mq.deployment.run_creation import invite_workers
from shufflefl_mq.inference.export import export_model
from shufflefl_mq.monitoring.status import get_status
from shufflefl_mq.parties.analyzer.service import AnalyzerService
from shufflefl_mq.parties.analyzer.store import AnalyzerStore
from shufflefl_mq.parties.client.ledger.store import Ledger
from shufflefl_mq.parties.coshuffler.store import CoshufflerStore
from shufflefl_mq.parties.runtime.runner import gather_or_cancel
from shufflefl_mq.parties.shuffler.store import ShufflerStore
from shufflefl_mq.protocol.invitation import BrokerCredentials
from shufflefl_mq.protocol.roles import Role
from shufflefl_mq.tasks.experiment import Experiment
from shufflefl_mq.transport.in_process import InProcessBroker
from shufflefl_mq.transport.topology import Topology
from tests.support.harness import create_forwarding_service
from tests.support.tables import write_rows

KEYS, ROUNDS = 16, 3
TABLE = {"target": "y", "numbers": {"x": [0, 1]}, "categories": {"y": ["no", "yes"]}}
ACCESS = BrokerCredentials(urls=["amqp://127.0.0.1/"], login={"user": "unused", "password": "unused"})
PLAIN = Task(model=lambda: nn.Linear(1, 2), loss=nn.CrossEntropyLoss())
DATA = TensorDataset(torch.tensor([[0.0], [1.0]]), torch.tensor([0, 1]))


class Site:
    def __init__(self, root, monkeypatch):
        self.root, self.state, self._monkeypatch, self.runs = root, root / "site", monkeypatch, 0
        create_party(Role.CLIENT, self.state, generate_keys(Role.CLIENT, KEYS))

    def create_run(self, task=None, **settings):
        self.runs += 1
        self.directory = self.root / f"run-{self.runs}"
        user_settings = UserSettings({"rounds": ROUNDS, "privacy": {"epsilon": 4, "colluding": KEYS}, **settings})
        self.experiment = experiment = Experiment.from_settings(user_settings, task or table_task(**TABLE))
        self.run = make_local_run(self.directory, experiment.settings, experiment.layout, [KEYS])
        invite_workers(self.directory, self.run, dict.fromkeys(STORE_TYPES, ACCESS), experiment.initial_weights)
        enroll_with_shufflers(self.directory, self.run, [self.state])
        self.broker = InProcessBroker(Topology.from_run(self.run))
        self._monkeypatch.setattr("shufflefl_mq.sites.client.RenewableTransport", lambda *_: self.broker)

    def write_table(self, people, *extra, name="site.csv"):
        rows = [[f"patient-{person}", person, x, "yes" if x else "no"] for person in people for x in (0, 1, 0, 1)]
        return write_rows(self.root / name, [["id", "visit", "x", "y"], *rows, *extra])

    def create_client(self, data, task=None, **options):
        return Client(task, data, **{"epsilon": 4, "state": self.state} | options)

    def join_run(self, data, task=None, **options):
        """Run the client's start-up without connecting, and return its status alerts."""
        with Ledger(self.state) as ledger:
            self.create_client(data, task, **options)._join_run(ledger)
        return get_status(self.state, query_broker=False).attention

    async def run_all_roles(self, client, *, first_round_only=False):
        with ExitStack() as stack:
            stores = ShufflerStore(self.directory / "shuffler"), CoshufflerStore(self.directory / "coshuffler")
            analyzer_store = stack.enter_context(AnalyzerStore(self.directory / "analyzer"))
            roles = [AnalyzerService(self.run, analyzer_store, self.broker, lambda: self.experiment.initial_weights)]
            shufflers = [
                create_forwarding_service(self.run, stack.enter_context(store), self.broker) for store in stores
            ]
            roles += [] if first_round_only else shufflers
            running = asyncio.ensure_future(gather_or_cancel(client.run_async(), *(role.run() for role in roles)))
            while first_round_only and not running.done():
                with Ledger(self.state, lock=False) as ledger:
                    if sum(account.report_count for account in ledger.get_accounts(range(KEYS))) == KEYS:
                        running.cancel()
                        return await asyncio.wait([running])
                await asyncio.sleep(0.01)
            await running
            return [sum(entry.level_counts) for entry in analyzer_store.get_history()[1:]]


@pytest.fixture
def site(tmp_path, monkeypatch):
    site = Site(tmp_path, monkeypatch)
    site.create_run()
    return site


def run_command(capsys, *arguments):
    with pytest.raises(SystemExit) as end:
        main([*map(str, arguments), "--json"])
    output = capsys.readouterr()
    assert end.value.code == 0, output.err
    return json.loads(output.out)


@pytest.mark.slow
async def test_membership_changes_do_not_affect_report_counts(site, caplog):
    await site.run_all_roles(site.create_client(site.write_table(range(12)), person="id"), first_round_only=True)
    with pytest.raises(UserError, match="identifies people by the column 'id', not the column 'visit'"):
        await site.create_client(site.write_table(range(12)), person="visit").run_async()

    changed = site.write_table([*range(1, 12), 20], ["patient-1", 1, 0, "perhaps"], name="site.xlsx")
    with pytest.raises(UserError, match="row 50, column 'y'"):
        site.create_client(changed).check()
    assert await site.run_all_roles(site.create_client(changed)) == [KEYS] * ROUNDS
    assert "row 50, column 'y'" in caplog.text

    stored = Client(state=site.state)
    assert stored.personal_model("PATIENT-20").weight.any()
    probabilities = stored.task.predict(stored.site_model(), site.write_table([0]))
    assert probabilities.argmax(1).tolist() == [0, 1, 0, 1]
    everything = b"".join(path.read_bytes() for path in site.root.glob("*/**/*") if path.is_file())
    assert b"patient-" not in everything


async def test_only_the_keys_of_people_in_the_table_carry_signal(site):
    await site.run_all_roles(site.create_client(site.write_table(range(5)), person="id"), first_round_only=True)
    with Ledger(site.state) as ledger:
        participant = site.create_client(
            site.write_table([1, 2, 3, 9], ["patient-1", 1, "old", "no"])
        )._create_participant(ledger)
        participant.join_run([4.0] * KEYS, None)
        updates = participant.trainer.train(site.experiment.initial_weights, range(KEYS), [None] * KEYS).updates
        expected = sorted(ledger.get_key_index(f"patient-{person}") for person in (1, 2, 3, 9))
    assert np.flatnonzero(np.isfinite(updates).all(1)).tolist() == expected


@pytest.mark.slow
async def test_someone_who_leaves_loses_their_model_and_keeps_their_key(site):
    await site.run_all_roles(site.create_client(site.write_table(range(3)), person="id"), first_round_only=True)
    summary = site.create_client(site.write_table([1, 2, 3])).check()
    assert (summary.people, summary.newcomers, summary.departed, summary.spare_keys) == (3, 1, 1, KEYS - 4)
    await site.run_all_roles(site.create_client(site.write_table([1, 2, 3])))
    with pytest.raises(UserError, match="has no personal model"):
        Client(state=site.state).personal_model("patient-0")


@pytest.mark.parametrize(
    ("people", "extra", "cause"),
    [
        (range(3), [["patient-0", 0, "old", "no"]], "row 14, column 'x'"),
        (range(3), [["patient-0", 0, 0, "rare"]], "row 14, column 'y'"),
        (range(KEYS + 2), [], "are 2 too few"),
        ([], [], "has no rows"),
    ],
)
async def test_no_row_decides_whether_a_site_joins(site, caplog, people, extra, cause):
    client = site.create_client(site.write_table(people, *extra), person="id")
    with pytest.raises(UserError, match=cause):
        client.check()
    await site.run_all_roles(client, first_round_only=True)
    assert cause in caplog.text
    assert "1 error in the data" in get_status(site.state, query_broker=False).attention[0]
    # A keyed hash decides who gets the last keys, so the corrected table lists only people who have one.
    with Ledger(site.state) as ledger:
        keys = ledger.persons.compute_binding([f"patient-{person}" for person in people], KEYS, reset=False).keys
    corrected = [person for person in people if f"patient-{person}" in keys] or range(3)
    assert site.join_run(site.write_table(corrected)) == []


@pytest.mark.parametrize("rows", [[], [[0, "rare"]], [["old", "no"], [1, "yes"]]])
def test_no_row_decides_whether_a_client_without_ids_joins(site, rows):
    (directory := site.root / "tables").mkdir()
    for key in range(KEYS):
        write_rows(directory / f"{key:02}.csv", [["x", "y"], *([[0, "no"]] if key else rows)])
    with pytest.raises(UserError, match=r"00\.csv"):
        site.create_client(directory).check()
    assert "in the data" in site.join_run(directory)[0]


@pytest.mark.parametrize("has_ids", [False, True])
@pytest.mark.parametrize(("inputs", "targets"), [([[np.nan]], [0]), ([[0.0]], [7]), ([[0.0], [1.0]], [0, -3])])
def test_no_sample_decides_whether_a_python_task_joins(site, has_ids, inputs, targets):
    site.create_run(PLAIN)
    datasets = [TensorDataset(torch.tensor(inputs), torch.tensor(targets))] * KEYS
    assert f"{KEYS} errors in the data" in site.join_run(dict(enumerate(datasets)) if has_ids else datasets, PLAIN)[0]


def test_data_of_the_wrong_shape_stops_a_client_unless_it_is_one_person_s_at_a_site(site):
    site.create_run(PLAIN)
    too_wide = TensorDataset(torch.ones(2, 5), torch.tensor([0, 1]))
    for data in ([DATA] * (KEYS - 1) + [too_wide], {1: too_wide, 2: too_wide}):
        with pytest.raises(UserError, match="cannot train on this data"):
            site.join_run(data, PLAIN)
    assert Client(state=site.state).totals() == []
    assert "1 error in the data" in site.join_run({1: too_wide, 2: DATA}, PLAIN)[0]


@pytest.mark.parametrize("has_reported", [False, True])
async def test_an_unusable_file_stops_a_site_and_spends_nothing(site, monkeypatch, has_reported):
    if has_reported:
        await site.run_all_roles(site.create_client(site.write_table(range(3)), person="id"), first_round_only=True)
    stored = Client(state=site.state)
    before = stored.totals(), stored.spending()
    with pytest.raises(UserError, match="'y'"):
        site.join_run(write_rows(site.root / "short.csv", [["id", "x"], [1, 0]]), person="id")
    monkeypatch.setattr("shufflefl_mq.sites.datasets.read_records", Mock(side_effect=OverflowError))
    with pytest.raises(UserError, match=r"cannot read .*OverflowError"):
        site.join_run(site.write_table(range(3)), person="id")
    assert (stored.totals(), stored.spending()) == before


async def test_ids_that_have_all_changed_are_an_error_that_withholds_no_key(site):
    await site.run_all_roles(site.create_client(site.write_table(range(10)), person="id"), first_round_only=True)
    table = site.write_table(range(100, 104))
    with pytest.raises(UserError, match=r"4 ids are new to .* and 10 are gone"):
        site.create_client(table).check()
    assert "1 error in the data" in site.join_run(table)[0]
    with Ledger(site.state) as ledger:
        assert len({ledger.get_key_index(f"patient-{person}") for person in (*range(10), *range(100, 104))}) == 14


def test_one_person_changes_one_key_assignment_in_any_row_order(site):
    ids = [str(number) for number in range(KEYS + 5)]
    with Ledger(site.state) as ledger:

        def get_ids_with_keys(ids):
            return set(ledger.persons.compute_binding(ids, KEYS, reset=False).keys)

        expected = get_ids_with_keys(ids)
        assert get_ids_with_keys(ids[::-1]) == expected
        for absent in ids:
            actual = get_ids_with_keys([each for each in ids if each != absent])
            assert (len(actual), expected - actual) == (KEYS, expected & {absent})


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("1234567890123456789", "1234567890123450000"),
        ("1234567890123456789", "1234567890123460000"),
        ("-1234567890123450", "-1234567890123456"),
    ],
)
async def test_a_rounded_id_is_an_error_that_withholds_no_key(site, before, after):
    await site.run_all_roles(
        site.create_client(site.write_table([1], [before, 0, 0, "no"]), person="id"), first_round_only=True
    )
    with pytest.raises(UserError, match="but for rounding to 15 digits"):
        site.create_client(site.write_table([1, 2], [after, 0, 0, "no"])).check()
    with Ledger(site.state) as ledger:
        for ids, error_count in (([after], 1), ([before, after], 0)):
            binding = ledger.persons.compute_binding(ids, KEYS, reset=False)
            assert (binding.added_ids, binding.rounded_id_count) == ([after], error_count)


@pytest.mark.parametrize("is_mapping", [False, True])
async def test_an_id_that_an_earlier_release_read_with_its_mark_keeps_its_key(site, is_mapping):
    site.create_run(task := PLAIN if is_mapping else None)
    table = site.write_table([], ["'1041", 0, 0, "no"])
    data, options = ({"'1041": DATA}, {}) if is_mapping else (table, {"person": "id"})
    await site.run_all_roles(site.create_client(data, task, **options), first_round_only=True)
    with Ledger(site.state) as ledger:
        key = ledger.get_key_index(1041)
        ledger._db.execute("UPDATE persons SET tag = ?", (ledger.persons._compute_tag("'1041"),))
    site.join_run(data, task, **options)
    with Ledger(site.state) as ledger:
        assert ledger.get_key_index(1041) == key
        assert ledger.persons.compute_binding(["1041"], KEYS, reset=False).unassigned_key_count == KEYS - 1


@pytest.mark.parametrize("people", [[], [1]])
def test_untrainable_table_task_is_rejected_for_any_rows(site, people):
    site.create_run(task := table_task(**TABLE))
    broken = replace(task, loss=Mock(side_effect=OverflowError))
    with pytest.raises(UserError, match="a row of the run's table"):
        site.join_run(site.write_table(people), broken, person="id")


@pytest.mark.parametrize("has_ids", [False, True])
@pytest.mark.parametrize("category_count", [2, 40])
def test_forward_passes_do_not_show_whether_any_row_has_a_listed_target(site, has_ids, category_count):
    """A description that lists one rare target value leaves a site with one person's rows, or with none."""
    input_shapes = []

    class RecordingLinear(nn.Linear):
        def forward(self, inputs):
            input_shapes.append(inputs.shape)
            return super().forward(inputs)

    categories = {"y": ["rare", "other"], "x": list(range(category_count))}
    site.create_run(task := table_task(target="y", categories=categories, model=RecordingLinear))
    (directory := site.root / "tables").mkdir()

    def record_input_shapes(target):
        for key in range(KEYS):
            write_rows(directory / f"{key:02}.csv", [["id", "x", "y"], [key, 1, "no" if key else target]])
        data, person = (directory / "00.csv", "id") if has_ids else (directory, None)
        with Ledger(site.state) as ledger:
            input_shapes.clear()
            participant = site.create_client(data, task, person=person)._create_participant(ledger)
            participant.join_run([4.0] * KEYS, None)
            trained = participant.trainer.train(site.experiment.initial_weights, range(KEYS), [None] * KEYS)
        assert np.isfinite(trained.updates).all(1).sum() == (target == "rare")
        return list(input_shapes)

    assert record_input_shapes("no") == record_input_shapes("rare")


@pytest.mark.slow
def test_a_weaker_colluding_needs_trust_only_to_join(site):
    site.create_run(privacy={"epsilon": 4, "colluding": KEYS - 2})
    table = site.write_table(range(3))
    with pytest.raises(UserError, match=r"colluding = 14, not .*--trust-clients"):
        site.join_run(table, person="id")
    assert Client(state=site.state).totals() == []
    site.join_run(table, person="id", trust_clients=True)
    site.join_run(table, person="id")
    site.create_run(privacy={"epsilon": 4, "colluding": 0})
    with pytest.raises(UserError, match="--trust-clients"):
        site.join_run(table, person="id")


@pytest.mark.slow
def test_the_owner_s_delta_bounds_each_policy_and_is_that_of_the_total(site):
    table, stored = site.write_table(range(3)), Client(state=site.state)
    site.create_run(privacy={"epsilon": 4, "delta": 0.01})
    with pytest.raises(UserError, match=r"delta = 0.01, above your --delta of 1e-05"):
        site.join_run(table, person="id")
    site.join_run(table, person="id", delta=0.02)
    site.join_run(table, person="id")
    assert (stored.totals()[0].delta, stored.totals()[0].epsilon < 3.9) == (0.02, True)
    with pytest.raises(UserError, match=r"above your --delta of 0\.001"):
        site.join_run(table, person="id", delta=1e-3)

    site.create_run(privacy={"epsilon": 4, "delta": 1e-7})
    site.join_run(table, person="id", delta=1e-7)
    site.create_run()
    with pytest.raises(UserError, match="above your --delta of 1e-07"):
        site.join_run(table, person="id")


@pytest.mark.parametrize("delta", [0, 1, -1e-5, float("nan"), "1e-5"])
def test_delta_must_be_a_probability(delta):
    with pytest.raises(UserError, match="delta: must be"):
        Client(delta=delta)


@pytest.mark.slow
async def test_a_python_task_takes_a_mapping_from_id_to_data(site):
    site.create_run(PLAIN)
    with pytest.raises(UserError, match="'007' and '7'"):
        site.create_client({7: DATA, "007": DATA}, PLAIN).check()
    await site.run_all_roles(site.create_client({7: DATA, 8: DATA}, PLAIN), first_round_only=True)
    with pytest.raises(UserError, match="the ids of a mapping, not the order"):
        await site.create_client([DATA] * KEYS, PLAIN).run_async()
    bad = TensorDataset(torch.tensor([[np.nan]]), torch.tensor([0]))
    client = site.create_client({"7": DATA, np.int64(8): bad, 9.0: DATA}, PLAIN)
    assert await site.run_all_roles(client) == [KEYS] * ROUNDS
    assert all(model.weight.isfinite().all() for model in (client.personal_model(9), client.site_model()))


@pytest.mark.slow
async def test_pool_without_ids_may_adopt_them_between_runs(site):
    await site.run_all_roles(site.create_client([TensorDataset(torch.eye(2), torch.tensor([0, 1]))] * KEYS))
    with pytest.raises(UserError, match="by the order of their data"):
        site.create_client(site.write_table(range(3)), person="id").check()
    site.create_run()
    client = site.create_client(site.write_table(range(3)), person="id", total_epsilon=8)
    await site.run_all_roles(client)
    assert client.totals()[0].runs == 2


def test_task_with_other_ranges_than_the_run_is_rejected(site):
    other = table_task(**TABLE | {"numbers": {"x": [0, 2]}})
    with pytest.raises(UserError, match="differs from the run's in its numbers"):
        site.create_client(site.write_table([1]), other, person="id").check()


@pytest.mark.slow
def test_models_pass_from_one_run_to_the_next_and_the_total_is_shown(site, capsys):
    table, files = (
        site.write_table(range(12)),
        {kind: site.root / f"{kind}.safetensors" for kind in ("global", "site", "personal")},
    )
    asyncio.run(site.run_all_roles(site.create_client(table, person="id")))
    assert export_model(site.directory / "analyzer", files["global"]).kind == "global"
    assert run_command(capsys, "export", "--state", site.state, "--out", files["site"])["model"] == "site"
    assert export_model(site.state, files["personal"], person="patient-3").kind == "personal"
    stored = Client(state=site.state).site_model().state_dict()
    torch.testing.assert_close(load_model(None, files["site"]).state_dict(), stored)

    again = site.root / "again"
    run_command(capsys, "personalise", "--model", files["global"], "--data", table, "--person", "id", "--out", again)
    for path in (files["site"], files["personal"], again):
        assert path.stat().st_mode & 0o077 == 0
        with pytest.raises(UserError, match="model, which is not private"):
            site.create_run(start_from=str(path))

    site.create_run(start_from=str(files["global"]))
    planned = run_command(capsys, "plan", "--invitation", site.state / "invitation.toml")
    with pytest.raises(UserError, match="above the total of 4"):
        site.create_client(table).run()
    asyncio.run(site.run_all_roles(site.create_client(table, total_epsilon=7)))
    (total,) = run_command(capsys, "status", "--dir", site.state)["totals"]
    assert (total["runs"], total["limit"], total["colluding"]) == (2, 7, KEYS)
    assert 4 < total["epsilon"] == pytest.approx(planned["levels"][0]["total_epsilon"])


@pytest.mark.slow
def test_site_model_improves_an_atypical_site(tmp_path):
    rng = np.random.default_rng(0)
    rows = [
        [site, person, x, "yes" if rng.random() < (x if site == "large" else 1 - x) else "no"]
        for site, people in (("large", 300), ("small", 100))
        for person in range(people)
        for x in rng.beta(0.5, 0.5, 5)
    ]
    data = write_rows(tmp_path / "all.parquet", [["site", "id", "x", "y"], *rows])
    task = table_task(data=data, person="id", site="site", **TABLE)
    result = simulate(task, epsilon=8, rounds=10, seed=0, folder=tmp_path / "run")
    large, small = result.sites
    assert (result.metric, large.clients, small.clients) == ("auc", 300, 100)
    assert "all other clients" in result.holds_against
    assert small.global_accuracy < 0.3 < 0.8 < min(small.site_accuracy, small.local_only_accuracy)
    assert large.site_accuracy >= large.global_accuracy > 0.8

    export_model(tmp_path / "run" / "analyzer", tmp_path / "global")
    site_table = write_rows(tmp_path / "own.csv", [["x", "y"], *(row[2:] for row in rows if row[0] == "small")])
    weight = personalise(None, tmp_path / "global", site_table).weight
    assert weight[1, 0] < weight[0, 0]


@pytest.mark.slow
def test_a_table_of_one_row_a_person_holds_out_people(tmp_path):
    rows = [[person, person % 2, "yes" if person % 2 else "no"] for person in range(200)]
    task = table_task(data=write_rows(tmp_path / "all.csv", [["id", "x", "y"], *rows]), person="id", **TABLE)
    result = simulate(task, epsilon=8, rounds=5, seed=0)
    assert 140 < result.levels[0].clients < 180
    assert (result.global_accuracy, result.personal_accuracy, result.sites) == (1, None, ())
