"""A user error exits 2 with a message that names the cause."""

import json
import re
import shutil
from pathlib import Path

import pytest
import typer

from shufflefl_mq import figures
from shufflefl_mq.cli.main import app
from shufflefl_mq.config.run_file import UserSettings
from shufflefl_mq.errors import UserError
from shufflefl_mq.parties.runtime.party_files import read_invitation, read_public_keys, write_invitation
from shufflefl_mq.parties.shuffler.store import ShufflerStore
from shufflefl_mq.protocol.keys import Identity
from shufflefl_mq.protocol.roles import WORKERS, Role
from tests.support.harness import make_key_alias


@pytest.fixture
def deployed(shufflefl):
    shufflefl("init")
    Path("run.toml").write_text(Path("run.toml").read_text().replace('# colluding = "all"', "colluding = 3000"))
    for line in (
        "keygen shuffler",
        "keygen coshuffler",
        "keygen analyzer",
        "init",
        "keygen client",
        "enroll client/public.key",
        "enroll client/public.key --state coshuffler",
    ):
        shufflefl(line)
    return shufflefl


@pytest.mark.parametrize("command", typer.main.get_command(app).commands)
def test_every_help_has_an_example(shufflefl, command):
    assert "Example: shufflefl " in shufflefl(f"{command} --help")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("simulate --epsilon 0", "privacy.epsilon"),
        ("simulate --epsilon nan", "privacy.epsilon"),
        ("simulate --epsilon inf", "privacy.epsilon"),
        ("simulate --epsilon 4,2", "must increase"),
        ("simulate --epsilon four", "such as 2,4,8"),
        ("simulate --cohort 0", "cohort: must be an integer from 1"),
        ("simulate --cohort 301", "cohort: must be from 1 to 300"),
        ("simulate --config absent.toml", "cannot read absent.toml"),
        ("simulate --task digts", "unknown task"),
        ("simulate --broker localhost", "amqps://USER:PASSWORD@HOST"),
        ("simulate --broker amqp://a:b@mq.invalid/", "allow_plaintext"),
        ("plan --cohort 10 --dimensions 10 --delta 1", "privacy.delta"),
        ("plan --dimensions 10", "--cohort"),
        ("loadtest --clients 0", "clients: must be"),
        ("audit --cohort 1", "cohort"),
        ("shuffler", "shufflefl keygen"),
        ("client --data x.npz", "--epsilon"),
        ("keygen analyzer --count 2", "1 for a worker"),
        ("status", "there is no run"),
        ("up", "there is no run"),
        ("up --only shufler", "--only takes"),
    ],
)
def test_user_error_names_its_cause(shufflefl, line, message):
    assert message in shufflefl(line, code=2)


def test_value_of_wrong_type_is_not_coerced(shufflefl):
    Path("run.toml").write_text('[training]\nlam = true\nlocal_rounds = "3"\n[optimiser]\nlearning_rate = 1')
    assert re.findall(r"run.toml: (\S+):", shufflefl("plan --config run.toml", code=2)) == [
        "training.local_rounds",
        "training.lam",
    ]


def test_all_validation_errors_are_reported_at_once_by_key(shufflefl):
    Path("bad.toml").write_text("rounds = 0\ncohrot = 3\n[privacy]\ndelta = 1\n[pacing]\nround_seconds = -1\n")
    lines = shufflefl("plan --config bad.toml", code=2).removeprefix("error: ").splitlines()
    assert sorted(line.split(": ")[1] for line in lines) == [
        "cohrot",
        "pacing.round_seconds",
        "privacy.delta",
        "rounds",
    ]
    assert any("did you mean cohort?" in line for line in lines)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("rounds = 3".encode("utf-16"), "save it again as UTF-8"),
        ("task = “digits”".encode(), "line 1"),
        (b"a = " + b"[\n" * 50_000, "too deeply"),
        (b"a" + b".a" * 100_000 + b" = 1", "cannot nest"),
        (b"#" * (2 << 20), "limit of 1 MiB"),
        (b"privacy = 3", "privacy"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_run_file_is_rejected(shufflefl, content, message):
    Path("run.toml").write_bytes(content)
    assert message in shufflefl("plan --config run.toml", code=2)


def save_as_on_windows(path):
    Path(path).write_bytes(b"\xef\xbb\xbf" + Path(path).read_bytes().replace(b"\n", b"\r\n"))


def test_files_saved_on_windows_read_like_clean_ones(deployed):
    clean = UserSettings("run.toml").resolve_settings(), read_invitation(Path("client/invitation.toml"))
    for path in ("run.toml", "client/invitation.toml", "client/public.key"):
        save_as_on_windows(path)
    assert (UserSettings("run.toml").resolve_settings(), read_invitation(Path("client/invitation.toml"))) == clean
    assert json.loads(deployed("enroll client/public.key --json"))["enrolled"] == 0


def test_a_retyped_invitation_cannot_change_the_policy_unnoticed(deployed):
    path = Path("client/invitation.toml")
    path.write_text(path.read_text().replace("cohort = 210", "cohort = 201"))
    with pytest.raises(UserError, match="ask for the invitation again"):
        read_invitation(path)


def test_an_invitation_never_names_code(deployed):
    path = Path("client/invitation.toml")
    path.write_text('task = "os:system"\n' + path.read_text())
    with pytest.raises(UserError, match="task: unknown key"):
        read_invitation(path)


@pytest.mark.parametrize("role", ["shuffler", "coshuffler", "analyzer", "client"])
def test_party_that_lost_its_state_cannot_rejoin(deployed, role):
    line = f"{role} --data . --epsilon 4" if role == "client" else role
    Path(role, "state.db").unlink()
    assert "cannot rejoin" in deployed(line, code=2)
    deployed(f"keygen {role}")
    assert "is for other keys" in deployed(line, code=2)


def test_keys_and_invitations_of_another_role_are_rejected(deployed):
    assert "key of the analyzer" in deployed("enroll analyzer/public.key", code=2)
    assert "already has a run" in deployed("init", code=2)
    shutil.copy("analyzer/invitation.toml", "shuffler")
    assert "invites the analyzer" in deployed("shuffler", code=2)


def test_shuffler_rejects_run_that_encrypts_reports_to_another_key(deployed):
    path = Path("shuffler/invitation.toml")
    invitation = read_invitation(path)
    run = invitation.run.model_copy(update={"shuffler": Identity().public_key.hex()})
    public_keys = read_public_keys(Path("shuffler/public.key"), Role.SHUFFLER)
    write_invitation(path, "shuffler", public_keys, run, invitation.broker, invitation.client_login)
    for line in ("enroll client/public.key", "shuffler"):
        assert "names another key as the shuffler's" in deployed(line, code=2)


@pytest.mark.slow
def test_thousands_are_enrolled_at_once_and_one_is_revoked(deployed):
    deployed("keygen client --state group --count 3000")
    assert json.loads(deployed("enroll group/public.key --json"))["enrolled"] == 3000
    key = Path("group/public.key").read_text().split()[-1]
    assert json.loads(deployed(f"revoke {key} --json")) == {"revoked": 1}
    deployed("keygen client --state stranger")
    assert "is not enrolled" in deployed("revoke stranger/public.key", code=2)


def test_plan_shows_the_same_policy_for_flags_a_run_file_and_its_invitation(deployed):
    lines = (
        "--cohort 210 --dimensions 650 --colluding 3000",
        "--config run.toml",
        "--invitation client/invitation.toml",
    )
    first, *others = (json.loads(deployed(f"plan {line} --json")) for line in lines)
    assert others == [first, first]
    assert first["theta"] == 0.375
    assert first["report_bytes"] > first["row_bytes"]


def test_plan_warns_when_a_policy_cannot_learn(shufflefl):
    assert "unlikely to learn" in shufflefl("plan --cohort 12 --dimensions 7850")


def test_a_printed_epsilon_is_never_below_the_true_one():
    assert list(map(figures.format_epsilon, (8.0, 1.9991, 0.12301, 6593.2))) == ["8", "2", "0.124", "6,600"]


@pytest.mark.parametrize(("pacing", "cohort"), [("", 70), ("round_seconds = 5", 70), ("round_seconds = 0", 100)])
def test_plan_and_init_agree_on_the_default_cohort(shufflefl, pacing, cohort):
    Path("run.toml").write_text(f"clients = 100\n[pacing]\n{pacing}")
    for role in WORKERS:
        shufflefl(f"keygen {role}")
    planned, init_result = (json.loads(shufflefl(f"{line} --json")) for line in ("plan --config run.toml", "init"))
    assert planned == {key: init_result[key] for key in planned}
    assert planned["cohort"] == cohort


@pytest.mark.parametrize("files", ["alias.key", "group/public.key both.key"])
def test_key_alias_is_not_enrolled(deployed, files):
    deployed("keygen client --state group")
    for name, directory in (("alias.key", "client"), ("both.key", "group")):
        (public,) = read_public_keys(Path(directory, "public.key"), Role.CLIENT)
        Path(name).write_text(f"shufflefl-1 client {make_key_alias(public).hex()}")
    assert "is an alias of another key" in deployed(f"enroll {files}", code=2)
    with ShufflerStore(Path("shuffler")) as store:
        assert len(store.registry.get_report_counts()) == 1
