"""Trust in a single operator, or in a group of client keys, requires an explicit opt-in."""

import json
import shutil
from pathlib import Path
from unittest.mock import AsyncMock, Mock

import numpy as np
import pytest

from shufflefl_mq.errors import UserError
from shufflefl_mq.parties.client.consent import check_consent
from shufflefl_mq.parties.client.ledger.store import Ledger
from shufflefl_mq.parties.runtime.party_files import (
    load_validated_invitation,
    read_invitation,
    read_public_keys,
    write_invitation,
)
from shufflefl_mq.protocol.roles import WORKERS, Role
from shufflefl_mq.protocol.run import Run
from tests.support.commands import ROOT


def prepare_run(shufflefl, privacy="", roles=(*WORKERS, "client")):
    Path("run.toml").write_text(f"clients = 300\n[pacing]\nround_seconds = 0\n[privacy]\n{privacy}")
    for role in roles:
        shufflefl(f"keygen {role}")


def check_client_consent(target_epsilon=4, *, trust_shuffler=False):
    with Ledger(Path("client")) as ledger:
        check_consent(ledger, load_validated_invitation(ledger), [target_epsilon], trust_shuffler=trust_shuffler)


@pytest.mark.parametrize(
    ("privacy", "roles", "cause"),
    [
        ("", ("shuffler", "analyzer"), "keygen coshuffler"),
        ('mechanism = "laplace"', WORKERS, "one shuffler only"),
        ('batch_form = "counts"', WORKERS, "one shuffler only"),
    ],
)
def test_init_requires_opt_in_for_one_shuffler_and_prints_its_epsilon(shufflefl, privacy, roles, cause):
    prepare_run(shufflefl, privacy, roles)
    error_text = shufflefl("init", code=2)
    prepare_run(shufflefl, f"{privacy}\ntrusted_shuffler = true", ())
    init_result = json.loads(shufflefl("init --json"))
    assert cause in error_text
    assert "trusted_shuffler = true" in error_text
    shuffler_epsilon = float(error_text.partition("is an epsilon of ")[2].split()[0].replace(",", ""))
    assert shuffler_epsilon == pytest.approx(init_result["levels"][-1]["shuffler_epsilon"], rel=0.01)
    assert "Against the shuffler, only local_epsilon" in init_result["holds_against"]
    assert not Path("coshuffler/invitation.toml").exists()


def test_client_joins_one_shuffler_run_only_with_opt_in_or_sufficient_target_epsilon(shufflefl):
    prepare_run(shufflefl, "trusted_shuffler = true\ncolluding = 0")
    shufflefl("init"), shufflefl("enroll client/public.key")
    with pytest.raises(UserError, match=r"your epsilon is 19\d .*--trust-shuffler"):
        check_client_consent()
    check_client_consent(trust_shuffler=True)
    check_client_consent(1000)


def test_client_command_checks_consent_before_joining(shufflefl):
    prepare_run(shufflefl, "trusted_shuffler = true")
    shufflefl("init"), shufflefl("enroll client/public.key")
    np.savez("data.npz", x=np.ones((3, 64), np.float32), y=np.arange(3))
    assert "--trust-shuffler" in shufflefl("client --task digits --data data.npz --epsilon 4", code=2)
    with Ledger(Path("client")) as ledger:
        assert ledger.find_run() is None


@pytest.mark.parametrize(
    ("privacy", "option"), [("colluding = 5", "--trust-clients"), ("delta = 0.01", "--delta 0.01")]
)
def test_client_command_rejects_weak_policy_without_opt_in(shufflefl, monkeypatch, privacy, option):
    prepare_run(shufflefl, privacy)
    shufflefl("init"), shufflefl("enroll client/public.key")
    shufflefl("enroll --state coshuffler client/public.key")
    np.savez("data.npz", x=np.ones((3, 64), np.float32), y=np.arange(3))
    monkeypatch.setattr("shufflefl_mq.sites.client.ClientPool.run", AsyncMock())
    line = "client --task digits --data data.npz --epsilon 4"
    assert option in shufflefl(line, code=2)

    monkeypatch.setattr("shufflefl_mq.deployment.supervisor.lifecycle.start_programs", start := Mock())
    shufflefl(f"up --only client --data data.npz --epsilon 4 {option}")
    for name, value in start.call_args.args[2].items():
        monkeypatch.setenv(f"SHUFFLEFL_{name.upper()}", value)
    shufflefl(line)
    with Ledger(Path("client")) as ledger:
        assert ledger.find_run() == load_validated_invitation(ledger).run


def test_legacy_run_resumes_but_new_invitation_cannot_imitate_one(shufflefl):
    shutil.unpack_archive(ROOT / "tests/compatibility/format-1.tar.gz", filter="data")
    check_client_consent(2)
    old = read_invitation(Path("client/invitation.toml"))
    forged_run = Run.parse(json.loads(old.run.text) | {"name": "0" * 12}, "test")
    public_keys = read_public_keys(Path("client/public.key"), Role.CLIENT)
    write_invitation(Path("client/invitation.toml"), Role.CLIENT, public_keys, forged_run, old.broker)
    with pytest.raises(UserError, match="--trust-shuffler"):
        check_client_consent(2)

    shutil.rmtree("client")
    shufflefl("keygen client"), shufflefl("enroll client/public.key")
    with pytest.raises(UserError, match="--trust-shuffler"):
        check_client_consent(2)


def test_client_requires_coshuffler_confirmation_of_its_keys_and_run(shufflefl):
    prepare_run(shufflefl)
    shufflefl("init"), shufflefl("enroll client/public.key"), shufflefl("keygen client --state other")
    with pytest.raises(UserError, match="straight from them"):
        check_client_consent(trust_shuffler=True)
    shufflefl("enroll --state coshuffler other/public.key")
    shutil.copy("other/confirmation.toml", "client")
    with pytest.raises(UserError, match="for other keys"):
        check_client_consent()
    shufflefl("enroll --state coshuffler client/public.key")
    check_client_consent()

    # The shuffler's operator invites the client to a run in which it holds the co-shuffler's key too.
    shufflefl("keygen coshuffler --state attacker")
    invitation = read_invitation(Path("client/invitation.toml"))
    attacker_key = read_public_keys(Path("attacker/public.key"), Role.COSHUFFLER)[0].hex()
    public_keys = read_public_keys(Path("client/public.key"), Role.CLIENT)
    forged_run = invitation.run.model_copy(update={"coshuffler": attacker_key})
    write_invitation(Path("client/invitation.toml"), Role.CLIENT, public_keys, forged_run, invitation.broker)
    with pytest.raises(UserError, match="confirms another run"):
        check_client_consent()


@pytest.mark.parametrize("role", ["analyzer", "coshuffler"])
def test_coshuffler_does_not_confirm_run_with_substituted_key(shufflefl, role):
    prepare_run(shufflefl)
    shufflefl(f"keygen {role} --state attacker")
    shufflefl(f"init --{role} attacker/public.key")
    error_text = shufflefl("enroll --state coshuffler client/public.key", code=2)
    assert {"analyzer": "names another key as the analyzer's", "coshuffler": "for other keys"}[role] in error_text
    assert not Path("client/confirmation.toml").exists()
    if role == "analyzer":
        Path("analyzer/public.key").unlink()
        assert "--analyzer" in shufflefl("enroll --state coshuffler client/public.key", code=2)


@pytest.mark.parametrize("state", ["shuffler", "coshuffler"])
@pytest.mark.parametrize(
    ("colluding", "earlier", "rejected"),
    [
        ("0", "group/public.key", "client/public.key"),
        ("4", "client/public.key", "group/public.key"),
        ("4", "", "group/public.key client/public.key"),
        ("3", "client/public.key first.key", "last.key"),
        ("0", "group/public.key group/public.key first.key", ""),
        ("5", "group/public.key client/public.key", ""),
        ('"all"', "group/public.key client/public.key", ""),
    ],
)
def test_key_group_is_enrolled_with_others_only_if_colluding_covers_it(shufflefl, state, colluding, earlier, rejected):
    prepare_run(shufflefl, f"colluding = {colluding}")
    shufflefl("init"), shufflefl("keygen client --state group --count 5")
    lines = Path("group/public.key").read_text().splitlines(keepends=True)
    Path("first.key").write_text("".join(lines[:3]))
    Path("last.key").write_text("".join(lines[2:]))
    for name in earlier.split():
        shufflefl(f"enroll --state {state} {name}")
    written = set(Path().rglob("*.toml"))
    if rejected:
        assert "colluding = 5" in shufflefl(f"enroll --state {state} {rejected}", code=2)
    assert set(Path().rglob("*.toml")) == written
    assert len(written) > 4 or not earlier


def test_shuffler_that_did_not_create_the_run_verifies_analyzer_key(shufflefl):
    prepare_run(shufflefl)
    shufflefl("keygen analyzer --state attacker")
    shutil.copy("shuffler/public.key", "shuffler.key")
    shufflefl(
        "init --dir west --shuffler shuffler.key --coshuffler coshuffler/public.key --analyzer attacker/public.key"
    )
    shutil.copy("west/shuffler/invitation.toml", "shuffler")
    assert "names another key as the analyzer's" in shufflefl("enroll client/public.key", code=2)
    assert not Path("client/invitation.toml").exists()


def test_shuffler_that_created_the_run_does_not_need_analyzer_key_again(shufflefl):
    prepare_run(shufflefl)
    Path("analyzer/public.key").rename("south.key")
    shufflefl("init --analyzer south.key")
    assert json.loads(shufflefl("enroll client/public.key --json"))["enrolled"] == 1
