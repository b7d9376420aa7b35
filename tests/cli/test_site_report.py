"""The page that `shufflefl report` writes for a site's privacy officer."""

import html
import re
import shutil
from pathlib import Path

import pytest

from shufflefl_mq.figures import format_epsilon
from shufflefl_mq.parties.client.ledger.store import Ledger
from shufflefl_mq.privacy.mechanisms.registry import get_accountant
from shufflefl_mq.protocol.keys import Identity
from tests.compatibility.test_released_stores import unpack_format
from tests.support.harness import SINGLE_SHUFFLER, make_small_run


def read_page_text():
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", Path("report.html").read_text(encoding="utf-8"))).split())


def open_new_ledger(key_count=2, name="client"):
    Ledger.create(Path(name), [Identity() for _ in range(key_count)])
    return Ledger(Path(name))


def charge_first_key(ledger, report_count):
    for version in range(report_count):
        ledger.charge_reports(version, report_count, {0: b""}, [])


def test_totals_match_what_the_ledger_charges(shufflefl):
    runs = [make_small_run(rounds=4) for _ in range(3)]
    runs[1] = runs[1].model_copy(update={"name": "0" * 12})  # The operator chooses a run's name.
    with open_new_ledger() as ledger:
        for run, report_count in zip(runs, (4, 1), strict=False):
            ledger.open_accounts(run, [4, 4], [6.2, 6.2])
            charge_first_key(ledger, report_count)
        shufflefl("report")
        ((spent,), (reserved,)) = ledger.compose_spent_budgets(), ledger.compose_budgets()
        (next_total,) = ledger.compose_budgets(runs[2], [4, 4])
        # A run without a level within this target epsilon is charged nothing.
        assert ledger.compose_budgets(runs[2], [1e-9, 1e-9])[0].epsilon == spent.epsilon
    text = read_page_text()
    assert 4 < spent.epsilon < reserved.epsilon < 6.2 < next_total.epsilon
    assert f"{format_epsilon(spent.epsilon)} epsilon spent over all runs" in text
    assert f"{format_epsilon(reserved.epsilon)} if the last run uses all its reports" in text
    assert f"total to {format_epsilon(next_total.epsilon)}. This site would refuse it" in text
    assert 0 <= 6.2 - spent.epsilon - float(re.search(r"(\S+) left under the limit", text)[1]) < 0.01
    assert "any one operator, even one who breaks the rules and controls the broker and all other clients" in text
    assert "at most 1 of the 4 reports" in text
    assert [run.name in text for run in runs] == [True, True, False]
    assert "before release 0.3.0" not in text


@pytest.mark.parametrize("trust_shuffler", [False, True])
def test_single_shuffler_is_counted_or_named_as_trusted(shufflefl, trust_shuffler):
    run = make_small_run(privacy=SINGLE_SHUFFLER)
    budget = get_accountant(run.policy).select_budget(4)
    with open_new_ledger() as ledger:
        ledger.open_accounts(run, [4, 4], [1e4, 1e4], trust_shuffler=trust_shuffler)
    shufflefl("report --dir client")
    text, local_epsilon = read_page_text(), format_epsilon(budget.local_epsilon)
    assert f"2 {format_epsilon(budget.epsilon)} {local_epsilon} {local_epsilon}" in text
    assert ("do not hold against the shuffler" in text) == trust_shuffler
    assert ("The totals count the epsilon against that shuffler" in text) != trust_shuffler
    assert " 0 epsilon spent" in text


def test_each_key_group_has_a_separate_total(shufflefl):
    with open_new_ledger(3) as ledger:
        ledger.open_accounts(make_small_run(), [2, 8, 1e-9])
        charge_first_key(ledger, 1)
    shufflefl("report")
    spent = re.findall(r"1 keys (\S+) epsilon spent", read_page_text())
    assert [float(epsilon) > 0 for epsilon in spent] == [False, True, False]


def test_column_names_stay_text(shufflefl):
    name = "<script>{{ 7 * 7 }}</script>"
    table = {"target": name, "categories": {name: ["no", "yes"], "smoker": ["no", "yes"]}}
    with open_new_ledger() as ledger:
        ledger.open_accounts(make_small_run().model_copy(update={"table": table}), [4, 4])
    shufflefl("report")
    assert "<script" not in Path("report.html").read_text(encoding="utf-8")
    assert name in read_page_text()


@pytest.mark.parametrize(
    ("format_version", "phrases"),
    [
        (1, ["each client has spent", "6.12 epsilon spent", "not hold against the shuffler", "but no other client"]),
        (2, ["each person has spent", "5.87 if the last run", "2 runs", "up to 16 of the other clients"]),
    ],
)
def test_released_directories_show_their_weaker_terms_and_no_person(shufflefl, tmp_path, format_version, phrases):
    unpack_format(format_version, tmp_path)
    shutil.rmtree("analyzer")
    shufflefl("report")
    text = read_page_text()
    assert [phrase for phrase in [*phrases, "before release 0.3.0"] if phrase not in text] == []
    assert "patient" not in text
    assert tmp_path.name not in text


def test_unjoined_or_ambiguous_directory_is_refused(shufflefl):
    with open_new_ledger():
        assert "has not started a run yet" in shufflefl("report", code=2)
    with open_new_ledger(name="other"):
        assert "2 client directories; name one with --dir" in shufflefl("report", code=2)
    assert not Path("report.html").exists()
