"""The output of `status` for a client's directory between two runs."""

import json
import shutil
from pathlib import Path

import pytest

from shufflefl_mq.deployment.keygen import create_party, generate_keys
from shufflefl_mq.parties.client.ledger.store import Ledger
from shufflefl_mq.parties.runtime.party_files import write_invitation
from shufflefl_mq.protocol.invitation import BrokerCredentials
from shufflefl_mq.protocol.roles import Role
from shufflefl_mq.storage.disk import write_heartbeat
from tests.support.harness import make_small_run

CREDENTIALS = BrokerCredentials(urls=["amqp://127.0.0.1/"], login={"user": "unused", "password": "unused"})
CLIENT_DIRECTORY = Path("client")
FIRST_RUN, SECOND_RUN = make_small_run(), make_small_run()


def invite_to_run(run):
    with Ledger(CLIENT_DIRECTORY, lock=False) as ledger:
        write_invitation(CLIENT_DIRECTORY / "invitation.toml", Role.CLIENT, ledger.get_public_keys(), run, CREDENTIALS)


def join_run(run):
    with Ledger(CLIENT_DIRECTORY) as ledger:
        ledger.open_accounts(run, [4.0], [8.0])


@pytest.fixture
def get_status_fields(shufflefl):
    create_party(Role.CLIENT, CLIENT_DIRECTORY, generate_keys(Role.CLIENT))
    invite_to_run(FIRST_RUN)
    join_run(FIRST_RUN)
    return lambda *keys: [json.loads(shufflefl("status --json"))[key] for key in keys]


def test_a_new_invitation_is_not_shown_as_a_finished_run(shufflefl, get_status_fields):
    with Ledger(CLIENT_DIRECTORY) as ledger:
        ledger.finish_run()
    assert get_status_fields("run", "invited_to", "finished") == [FIRST_RUN.name, None, True]
    totals = get_status_fields("totals")

    invite_to_run(SECOND_RUN)
    assert get_status_fields("run", "invited_to", "finished", "budgets") == [None, SECOND_RUN.name, False, []]
    assert get_status_fields("workers", "attention") == [{"client": "stopped"}, []]
    assert get_status_fields("totals") == totals
    assert f"invited to {SECOND_RUN.name}" in " ".join(shufflefl("status").split())

    join_run(SECOND_RUN)
    assert get_status_fields("run", "invited_to", "finished") == [SECOND_RUN.name, None, False]


def test_running_client_shows_its_current_run(get_status_fields):
    invite_to_run(SECOND_RUN)
    with Ledger(CLIENT_DIRECTORY):
        write_heartbeat(CLIENT_DIRECTORY)
        assert get_status_fields("run", "invited_to") == [FIRST_RUN.name, None]


def test_unusable_invitation_does_not_hide_the_current_run(get_status_fields):
    join_run(SECOND_RUN)
    assert get_status_fields("run", "invited_to") == [SECOND_RUN.name, None]
    shutil.copy(CLIENT_DIRECTORY / "public.key", CLIENT_DIRECTORY / "invitation.toml")
    assert get_status_fields("run", "invited_to") == [SECOND_RUN.name, None]
