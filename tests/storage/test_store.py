import sqlite3
from contextlib import closing

import pytest

from shufflefl_mq.deployment.keygen import create_party, generate_keys
from shufflefl_mq.errors import UserError
from shufflefl_mq.parties.client.ledger.store import BudgetExceededError, Ledger
from shufflefl_mq.parties.shuffler.store import ShufflerStore
from shufflefl_mq.protocol.roles import Role
from shufflefl_mq.storage.disk import is_locked
from shufflefl_mq.storage.migrations import FORMAT_VERSION
from tests.support.harness import make_small_run

RUN = make_small_run()


@pytest.fixture
def directory(tmp_path):
    create_party(Role.CLIENT, tmp_path, generate_keys(Role.CLIENT, 2))
    with Ledger(tmp_path) as ledger:
        ledger.open_accounts(RUN, [4.0, 8.0])
    return tmp_path


def test_restart_restores_charge_report_and_personal_model(directory):
    with Ledger(directory) as ledger:
        stored = ledger.charge_reports(5, 2, {0: b"model"}, [(0, b"report")])
    with Ledger(directory) as ledger:
        assert [(account.report_count, account.version) for account in ledger.get_accounts([0, 1])] == [
            (1, 5),
            (0, -1),
        ]
        assert ledger.outbox.get_unsent_messages([0, 1]) == stored
        assert ledger.get_personal_states([0, 1]) == [b"model", None]


@pytest.mark.parametrize(("version", "limit"), [(6, 1), (5, 2), (4, 2)])
def test_report_over_budget_or_on_used_version_is_rejected_atomically(directory, version, limit):
    with Ledger(directory) as ledger:
        ledger.charge_reports(5, limit, {0: b"old"}, [(0, b"first")])
        with pytest.raises(BudgetExceededError):
            ledger.charge_reports(version, limit, {0: b"new", 1: b"new"}, [(0, b"second"), (1, b"other")])
        assert [account.report_count for account in ledger.get_accounts([0, 1])] == [1, 0]
        assert [unsent.message for unsent in ledger.outbox.get_unsent_messages([0, 1])] == [b"first"]
        assert ledger.get_personal_states([0, 1]) == [b"old", None]


def test_late_confirm_does_not_remove_newer_report(directory):
    with Ledger(directory) as ledger:
        (first,) = ledger.charge_reports(0, 9, {0: b""}, [(0, b"first")])
        ledger.outbox.confirm_messages([first.id])
        second = ledger.charge_reports(1, 9, {0: b""}, [(0, b"second")])
        ledger.outbox.confirm_messages([first.id])
        assert ledger.outbox.get_unsent_messages([0]) == second


def test_target_epsilon_is_fixed_by_first_report(directory):
    with Ledger(directory) as ledger:
        ledger.open_accounts(RUN, [2.0, 8.0])
        ledger.charge_reports(0, 9, {0: b""}, [])
        with pytest.raises(UserError, match="set by epsilon 2"):
            ledger.open_accounts(RUN, [8.0, 8.0])


def test_default_total_budget_rejects_second_run(directory):
    with Ledger(directory) as ledger:
        ledger.charge_reports(0, 9, {0: b""}, [])
        with pytest.raises(UserError, match="above the total of 4"):
            ledger.open_accounts(make_small_run(), [4.0, 8.0])


def test_directory_is_locked_while_open(directory):
    with Ledger(directory):
        assert is_locked(directory)
        with pytest.raises(UserError, match="in use"):
            Ledger(directory)
    assert not is_locked(directory)


def test_keys_are_private_and_never_replaced(directory):
    with Ledger(directory):
        assert {path.stat().st_mode & 0o77 for path in (directory, *directory.glob("state.db*"))} == {0}
    with pytest.raises(UserError, match="already holds a key"):
        create_party(Role.CLIENT, directory, generate_keys(Role.CLIENT))


def test_state_of_other_role_newer_format_corrupt_or_missing_is_rejected(directory):
    with pytest.raises(UserError, match="of the client, not of the shuffler"):
        ShufflerStore(directory)
    with closing(sqlite3.connect(directory / "state.db")) as db:
        db.execute(f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    with pytest.raises(UserError, match=f"has format {FORMAT_VERSION + 1}"):
        Ledger(directory)
    for content in (b"", b"not a database" * 100):
        (directory / "state.db").write_bytes(content)
        with pytest.raises(UserError, match="damaged"):
            Ledger(directory)
    (directory / "state.db").unlink()
    with pytest.raises(UserError, match="cannot rejoin"):
        Ledger(directory)


def test_changed_run_has_different_digest():
    assert RUN.digest != RUN.model_copy(update={"rounds": 7}).digest
    assert RUN.digest == RUN.model_copy().digest
