"""A ledger across runs. tests/sites/test_no_second_budget.py does the same for whole sites."""

import shutil

import pytest
from dp_accounting.rdp.rdp_privacy_accountant import compute_epsilon

from shufflefl_mq.deployment.keygen import create_party, generate_keys
from shufflefl_mq.errors import UserError
from shufflefl_mq.parties.client.ledger.store import Ledger
from shufflefl_mq.privacy.accounting.renyi import ORDERS
from shufflefl_mq.privacy.mechanisms.registry import get_accountant
from shufflefl_mq.protocol.keys import Identity
from shufflefl_mq.protocol.roles import Role
from tests.support.commands import ROOT
from tests.support.harness import make_small_run


def make_run(**privacy):
    return make_small_run(4096, rounds=3, privacy={"epsilon": [2, 4], **privacy})


FIRST, SECOND, THIRD = make_run(), make_run(), make_run()


def spend_budget(ledger, clients=(0,), versions=range(3)):
    for version in versions:
        ledger.charge_reports(version, 3, dict.fromkeys(clients, b"model"), [])


def get_report_rdp(run, target_epsilon=4.0):
    accountant = get_accountant(run.policy)
    return accountant.compute_report_rdp(accountant.select_budget(target_epsilon))


def convert_at_order(rdp, order, delta=1e-5):
    return compute_epsilon([order], rdp[order == ORDERS], delta)[0]


@pytest.fixture
def ledger(tmp_path):
    create_party(Role.CLIENT, tmp_path, generate_keys(Role.CLIENT, 2))
    with Ledger(tmp_path) as ledger:
        ledger.open_accounts(FIRST, [4.0, 4.0])
        ledger.charge_reports(0, 3, {0: b"model"}, [(0, b"report")])
        spend_budget(ledger, versions=(1, 2))
        yield ledger


@pytest.mark.parametrize("report_counts", [(0, 0), (1, 0), (1, 2), (3, 3)])
def test_run_counts_in_full_until_left_and_then_by_stored_reports(tmp_path, report_counts):
    create_party(Role.CLIENT, tmp_path, generate_keys(Role.CLIENT, 2))
    with Ledger(tmp_path) as ledger:
        ledger.open_accounts(FIRST, [4.0, 4.0])
        for client, count in enumerate(report_counts):
            spend_budget(ledger, [client], range(count))
        (total,) = ledger.compose_budgets()
        assert (total.clients, total.runs, total.limit) == (2, 1, 4)
        assert 3.99 < total.epsilon <= 4
        (planned,) = ledger.compose_budgets(SECOND, [2.0, 2.0], [8.0, 8.0])
        ledger.open_accounts(SECOND, [2.0, 2.0], [8.0, 8.0])
        assert ledger.compose_budgets() == [planned]
    rdp = max(report_counts) * get_report_rdp(FIRST) + 3 * get_report_rdp(SECOND, 2.0)
    assert planned.clients == 2
    assert planned.epsilon == pytest.approx(convert_at_order(rdp, planned.renyi_order), rel=1e-9)


def test_renyi_order_is_unchanged_by_a_new_limit_or_delta(ledger):
    (first,) = ledger.compose_budgets()
    ledger.open_accounts(FIRST, [4.0, 4.0], [30.0, 30.0])
    ledger.open_accounts(SECOND, [4.0, 4.0], delta=1e-6)
    (total,) = ledger.compose_budgets()
    rdp = 3 * get_report_rdp(FIRST) + 3 * get_report_rdp(SECOND)
    assert total.renyi_order == first.renyi_order
    assert total.epsilon == pytest.approx(convert_at_order(rdp, first.renyi_order, 1e-6), rel=1e-9)
    assert total.epsilon > compute_epsilon(ORDERS, rdp, 1e-6)[0] + 0.1


def test_limit_known_in_advance_selects_the_optimal_order(tmp_path):
    create_party(Role.CLIENT, tmp_path, generate_keys(Role.CLIENT))
    best, _ = compute_epsilon(ORDERS, 3 * get_report_rdp(FIRST) + 3 * get_report_rdp(SECOND), 1e-5)
    with Ledger(tmp_path) as ledger:
        ledger.open_accounts(FIRST, [4.0], [best * (1 + 1e-9)])
        spend_budget(ledger)
        ledger.open_accounts(SECOND, [4.0])
        assert ledger.compose_budgets()[0].epsilon == pytest.approx(best, rel=1e-9)


def test_format_2_ledger_keeps_its_total_until_it_joins_another_run(tmp_path):
    create_party(Role.CLIENT, tmp_path, generate_keys(Role.CLIENT))
    runs = [make_run(delta=0.01), SECOND]
    with Ledger(tmp_path) as ledger:
        for run in runs:
            ledger.open_accounts(run, [4.0], [12.0], delta=0.01)
            spend_budget(ledger)
        # Format 2 has the same tables, without these fields.
        ledger._db.execute("DELETE FROM facts WHERE name IN ('delta', 'order_indices')")
        ledger._db.execute("PRAGMA user_version = 2")
    rdp = sum(3 * get_report_rdp(run) for run in runs)
    with Ledger(tmp_path) as ledger:
        ledger.open_accounts(SECOND, [4.0])
        (total,) = ledger.compose_budgets()
        assert (total.delta, total.limit, total.renyi_order) == (0.01, 12, None)
        assert total.epsilon == pytest.approx(compute_epsilon(ORDERS, rdp, 0.01)[0], rel=1e-9)

        (other,) = ledger.compose_budgets(make_run(epsilon=8, colluding=0), [8.0], [50.0])
        ledger.open_accounts(THIRD, [4.0], [20.0])
        (total,) = ledger.compose_budgets()
    assert (total.delta, total.renyi_order) == (1e-5, other.renyi_order)
    expected = convert_at_order(rdp + 3 * get_report_rdp(THIRD), total.renyi_order)
    assert total.epsilon == pytest.approx(expected, rel=1e-9)


def test_exceeded_total_changes_nothing_and_names_a_sufficient_limit(ledger):
    with pytest.raises(UserError, match=r"give --total-epsilon [\d.]+ or more") as error:
        ledger.open_accounts(SECOND, [4.0, 4.0], [5.0, 5.0])
    assert (ledger.get_run(), ledger.compose_budgets()[0].limit) == (FIRST, 4)
    assert len(ledger.outbox.get_unsent_messages([0])) == 1
    required = float(str(error.value).split("--total-epsilon ")[1].split()[0])
    ledger.open_accounts(SECOND, [4.0, 4.0], [required] * 2)
    assert required - 0.01 < ledger.compose_budgets()[0].epsilon <= required < 8


def test_later_run_resets_accounts_and_keeps_keys(ledger):
    ledger.finish_run()
    ledger.site_model = b"site"
    ledger.open_accounts(SECOND, [4.0, 4.0], [8.0, 8.0])
    account, _ = ledger.get_accounts([0, 1])
    key = Identity(ledger.get_identity().seed)
    assert (account.report_count, account.version, account.public_key) == (0, -1, key.public_key)
    assert account.shared_key == key.derive_shared_key(SECOND.get_public_key(Role.SHUFFLER))
    assert (ledger.is_finished, ledger.site_model, ledger.get_personal_states([0])) == (False, b"", [None])


def test_stored_limit_applies_to_every_later_change(ledger):
    ledger.open_accounts(SECOND, [2.0, 2.0], [5.0, 5.0])
    ledger.open_accounts(SECOND, [2.0, 2.0])
    for run, limits in ((SECOND, None), (THIRD, None)):
        with pytest.raises(UserError, match="above the total of 5"):
            ledger.open_accounts(run, [4.0, 4.0], limits)
    with pytest.raises(UserError, match="above the total of 4"):
        ledger.open_accounts(SECOND, [2.0, 2.0], [4.0, 4.0])


def test_rejoining_a_past_run_is_rejected(ledger):
    ledger.open_accounts(SECOND, [4.0, 4.0], [100.0, 100.0])
    assert ledger.outbox.get_unsent_messages([0]) == []
    with pytest.raises(UserError, match=f"has left run {FIRST.name}"):
        ledger.open_accounts(FIRST, [4.0, 4.0])


def test_total_uses_the_owners_delta_and_the_weakest_threat_model(tmp_path):
    create_party(Role.CLIENT, tmp_path, generate_keys(Role.CLIENT, 2))
    runs = [
        make_run(delta=1e-7, colluding="all"),
        make_run(delta=1e-3, colluding=2, trusted_shuffler=True),
        make_run(colluding=3),
    ]
    with Ledger(tmp_path) as ledger:
        for run in runs:
            ledger.open_accounts(run, [2.0, 4.0], [20.0, 20.0], delta=1e-7 if run is runs[0] else None)
            spend_budget(ledger, (0, 1))
        strict, loose = ledger.compose_budgets()
    assert (strict.runs, strict.delta, strict.trusted_shuffler, strict.colluding) == (3, 1e-7, True, 2)
    assert "Against the shuffler" in strict.holds_against
    assert 4 < strict.epsilon < loose.epsilon


def test_format_1_run_counts_in_the_total(tmp_path):
    shutil.unpack_archive(ROOT / "tests/compatibility/format-1.tar.gz", tmp_path, filter="data")
    with Ledger(tmp_path / "client") as ledger:
        before, first_run = ledger.compose_budgets(), ledger.get_run()
        assert before[0].epsilon == pytest.approx(8, rel=1e-5)
        assert [total.limit for total in before] == [entry[0] for entry in ledger.get_snapshot().budget_usage]
        with pytest.raises(UserError, match="over 2 runs"):
            ledger.open_accounts(make_run(epsilon=8), [8.0] * 4)
        ledger.open_accounts(SECOND, [4.0] * 4, [20.0] * 4)
        (total,) = ledger.compose_budgets()
    rdp = 3 * get_report_rdp(first_run, 8.0) + 3 * get_report_rdp(SECOND)
    assert total.epsilon == pytest.approx(convert_at_order(rdp, total.renyi_order), rel=1e-9)


@pytest.mark.parametrize("privacy", [{"epsilon": 0.5}, {"mechanism": "laplace", "per_value_epsilon": 0.01}])
def test_untrusted_single_shuffler_is_accounted_at_local_epsilon(tmp_path, privacy):
    create_party(Role.CLIENT, tmp_path, generate_keys(Role.CLIENT))
    runs = [make_small_run(clients=100, rounds=3, privacy=privacy | {"trusted_shuffler": True}) for _ in range(3)]
    (level,) = get_accountant(runs[0].policy).get_level_budgets()
    with Ledger(tmp_path) as ledger:
        ledger.open_accounts(runs[0], [level.local_epsilon * 1.01], trust_shuffler=False)
        ledger.open_accounts(runs[0], [level.local_epsilon * 1.01])
        spend_budget(ledger)
        (total,) = ledger.compose_budgets()
        assert (total.epsilon, total.trusted_shuffler) == (pytest.approx(level.local_epsilon), False)
        with pytest.raises(UserError, match="above the total"):
            ledger.open_accounts(runs[1], [total.limit], trust_shuffler=False)
        ledger.open_accounts(runs[1], [total.limit], [100.0], trust_shuffler=False)
        assert not ledger.compose_budgets()[0].trusted_shuffler
        ledger.open_accounts(runs[2], [total.limit], trust_shuffler=True)
        assert ledger.compose_budgets()[0].trusted_shuffler
