"""The commands of the README and the tutorial, run as they are written."""

import os
import re
import sqlite3
import subprocess
import sys
import tomllib
from contextlib import closing
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from shufflefl_mq.deployment.supervisor import lifecycle as supervision
from shufflefl_mq.inference.export import export_model
from shufflefl_mq.monitoring.status import get_status
from shufflefl_mq.parties.client.ledger.store import Ledger
from shufflefl_mq.storage.model_files import read_model_metadata
from tests.support.commands import ROOT, find_processes_in, run_cli_json

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def get_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def run_script(script, directory):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    try:
        result = subprocess.run(
            ["bash", "-euc", script], cwd=directory, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        assert find_processes_in(directory) == []
    finally:
        for logs in directory.glob("*/logs"):
            supervision.stop_programs(logs.parent)
    return result.stdout


@pytest.mark.slow
def test_make_demo_trains():
    assert get_code_blocks("README.md", "sh")[0].startswith("make demo")
    output = subprocess.check_output(["make", "demo"], cwd=ROOT, text=True)
    assert float(re.search(r"global accuracy +([\d.]+)%", output)[1]) > 87


@pytest.mark.slow
def test_the_readmes_run_under_supervisor_learns_and_leaves_no_process(tmp_path):
    (tmp_path / ".venv").symlink_to(sys.prefix)
    run_script(get_code_blocks("README.md", "sh")[1], tmp_path)
    status = run_cli_json("status", cwd=tmp_path)
    assert (status["round"], status["finished"]) == (40, True)
    assert status["global_accuracy"] == status["holdout"]["accuracy"] > 0.87
    assert 0 < status["holdout"]["loss"] < 1
    assert (tmp_path / "report.html").exists()


def test_the_readme_shows_the_own_model_example():
    assert get_code_blocks("README.md", "python") == [(ROOT / "examples" / "own_model.py").read_text()]


def count_commands(script):
    """Count the `shufflefl` commands in `script`, with one for each iteration of a loop."""
    loops = [re.match(r"for \w+ in (.*?); do", line) for line in script.splitlines()]
    counts = [len(re.findall(r"\bshufflefl ", line)) for line in script.splitlines()]
    return sum(count * (len(loop[1].split()) if loop else 1) for count, loop in zip(counts, loops, strict=True))


def test_the_tutorial_needs_few_commands_and_hand_offs():
    script = "".join(get_code_blocks("docs/tutorial.md", "sh"))
    first_run, _, second_run = script.partition("sed -i")
    assert count_commands(script) <= 30
    assert first_run.count("../") <= 8
    assert not re.search(r"\.\./|\b(cp|mv) ", second_run)
    assert re.findall(r"cd clinic && shufflefl (\w+)", first_run) == ["join", "client", "export"]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_tutorial_takes_two_sites_through_two_runs_with_three_operators_over_tls(tmp_path):
    run_script("".join(get_code_blocks("docs/tutorial.md", "sh")), tmp_path)
    (archive,) = tmp_path.glob("south/runs/*")
    first, second = (get_status(directory, query_broker=False) for directory in (archive, tmp_path / "south"))
    assert [(status.round, status.finished, status.voided) for status in (first, second)] == [(8, True, {})] * 2
    assert first.global_accuracy > 0.75
    assert "any one of the three operators, together with the broker and all other" in second.holds_against
    assert load_file(tmp_path / "clinic/clinic.safetensors").keys() == {"weight", "bias"}
    assert read_model_metadata(tmp_path / "clinic/clinic.safetensors").kind == "site"

    assert len((tmp_path / "south/predicted.csv").read_text().splitlines()) == 401
    assert (tmp_path / "clinic/report.html").exists()

    export_model(archive / "analyzer", tmp_path / "last.safetensors")
    last, initial = (
        load_file(tmp_path / name)["weight"] for name in ("last.safetensors", "south/analyzer/first-model.safetensors")
    )
    assert initial.shape[1] == last.shape[1] + 1
    assert initial[initial != 0].tolist() == pytest.approx(last[last != 0].tolist())
    for site, key_count in ("clinic", 120), ("hospital", 200):
        status = get_status(tmp_path / site)
        (total,) = status.totals
        assert (total.clients, total.runs, total.limit, total.trusted_shuffler) == (key_count, 2, 6.5, False)
        # The first run is charged for its stored reports, whose number depends on timing. One report gives 4.28.
        assert 4.2 < total.epsilon <= 6.25
    with Ledger(tmp_path / "clinic/client") as ledger:
        assert (len({ledger.get_key_index(person) for person in range(1, 106)}), ledger.data_error_count) == (105, 0)

    invitations = [*tmp_path.glob("*/*/invitation.toml"), *tmp_path.glob("north/*.invitation")]
    brokers = [tomllib.loads(path.read_text())["broker"] for path in invitations]
    assert [broker["urls"][0][:8] for broker in brokers] == ["amqps://"] * 11
    logs = "".join(path.read_text() for path in tmp_path.glob("*/logs/*"))
    assert not [broker for broker in brokers if broker["login"]["password"] in logs]
    patterns = "**/state.db", "north/broker/*.key", "north/broker/*.json", "*/*/membership.toml", "*/*/members.db"
    secrets = [*invitations, *(path for pattern in patterns for path in tmp_path.glob(pattern))]
    assert {path.stat().st_mode & 0o077 for path in secrets} == {0}

    clients = re.findall(r"client (\w+)", "".join(path.read_text() for path in tmp_path.glob("*/client/public.key")))
    at_south = b"".join(path.read_bytes() for path in (tmp_path / "south").rglob("*") if path.is_file())
    assert len(clients) == 320
    assert not [key for key in clients if key[:16].encode() in at_south or bytes.fromhex(key) in at_south]
    for path in (*tmp_path.glob("north/**/shuffler/state.db"), tmp_path / "west/coshuffler/state.db"):
        with closing(sqlite3.connect(path)) as database:
            assert database.execute("SELECT seed FROM keys").fetchall() == [(b"",)]
    with closing(sqlite3.connect(tmp_path / "north/shuffler/state.db")) as database:
        for table in ("held", "rows", "chunks", "outbox"):
            assert database.execute(f"SELECT * FROM {table}").fetchall() == []


MANUAL_SETUP = """
mkdir north west south alice
printf 'x,y\\n0,no\\n1,yes\\n' > alice/alice.csv
cat > north/run.toml <<'EOF'
rounds = 2
table = { target = "y", numbers = { x = [0, 1] }, categories = { y = ["no", "yes"] } }
privacy = { epsilon = [2, 4] }
pacing = { round_seconds = 0 }
EOF
(cd alice && shufflefl keygen client)
(cd north && shufflefl keygen shuffler)
(cd west && shufflefl keygen coshuffler)
(cd south && shufflefl keygen analyzer)
cp west/coshuffler/public.key north/west.key
for operator in north west; do
  cp south/analyzer/public.key $operator/south.key
  cp alice/client/public.key $operator/alice.key
done
(cd north && shufflefl init --coshuffler west.key --analyzer south.key alice.key && shufflefl enroll alice.key)
mv north/coshuffler/invitation.toml west/coshuffler/
mv north/analyzer/{invitation.toml,first-model.safetensors} south/analyzer/
(cd west && shufflefl enroll --state coshuffler --analyzer south.key alice.key)
mv north/alice.key.invitation.toml alice/client/invitation.toml
mv west/alice.key.confirmation.toml alice/client/confirmation.toml
for operator in north west south; do (cd $operator && shufflefl up); done
(cd alice && shufflefl client --data alice.csv --epsilon 2)
for operator in south west north; do (cd $operator && shufflefl down); done
"""


@pytest.mark.slow
def test_the_set_up_by_hand_completes_a_run_with_three_operators(tmp_path):
    run_script(MANUAL_SETUP, tmp_path)
    south = get_status(tmp_path / "south", query_broker=False)
    assert (south.round, south.finished, south.applied, south.voided) == (2, True, 3, {})
    (alice,) = run_cli_json("status", cwd=tmp_path / "alice")["budgets"]
    assert (alice["level"], alice["epsilon"], alice["shuffler_epsilon"]) == ("A", 2, 2)
    assert alice["epsilon_spent"] <= 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
