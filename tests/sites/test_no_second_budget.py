"""Whatever a site does between starts, what each person's rows have really cost stays within the total.

A person's rows hold their number, so the test sees whose data is behind each key without asking the ledger.
"""

import tempfile
from collections import defaultdict
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pytest
from dp_accounting.rdp.rdp_privacy_accountant import compute_epsilon
from hypothesis import example, given, settings
from hypothesis import strategies as st

from shufflefl_mq.deployment.keygen import create_party, generate_keys
from shufflefl_mq.errors import UserError
from shufflefl_mq.parties.client.ledger.store import Ledger
from shufflefl_mq.privacy.accounting.renyi import ORDERS
from shufflefl_mq.privacy.mechanisms.registry import get_accountant
from shufflefl_mq.protocol.roles import Role
from shufflefl_mq.protocol.table_schema import Table
from shufflefl_mq.sites.participant import Participant
from shufflefl_mq.tasks.table_task import create_table_task
from shufflefl_mq.training.model import get_task_layout
from tests.support.harness import make_small_run
from tests.support.tables import write_rows

KEYS, PEOPLE, DELTA = 5, 7, 1e-3
TABLE = Table(target="y", numbers={"who": (0, 8)}, categories={"y": [0, 1]})
LAYOUT = get_task_layout(create_table_task(TABLE))
RUNS = [
    make_small_run(6, clients=KEYS, rounds=3, privacy=privacy).model_copy(update={"table": TABLE, "layout": LAYOUT})
    for privacy in (
        {"epsilon": [1, 2]},
        {"epsilon": [1, 2], "delta": 1e-3, "colluding": 2},
        {"epsilon": 2, "delta": 1e-7, "reports": 2, "trusted_shuffler": True},
    )
]
ID_FORMATS = {
    "csv": ["{}", "00{}", "{}.0", " {} "],
    "parquet": [int, float, "0{}"],
    "xlsx": [int, "{}"],
}


class Start(NamedTuple):
    run: int = 0
    people: tuple[int, ...] = (1, 2, 3)
    id_format: tuple[str, object] = ("csv", "{}")
    invalid_person: int = 0
    person: str | None = "id"
    epsilon: float = 2.0
    total: float | None = None
    crashes: bool = False
    report_count: int = 3


STARTS = st.builds(
    Start,
    run=st.sampled_from([0, 0, 1, 1, 2]),
    people=st.lists(st.integers(1, PEOPLE), min_size=1, max_size=6).map(tuple),
    id_format=st.sampled_from([(suffix, each) for suffix, forms in ID_FORMATS.items() for each in forms]),
    invalid_person=st.sampled_from([0, 0, 0, 1]),
    person=st.sampled_from(["id", "id", "id", None, "visit"]),
    epsilon=st.sampled_from([2.0, 2.0, 2.0, 1.0, 0.5]),
    total=st.sampled_from([None, None, 2.0, 3.0, 4.0]),
    crashes=st.sampled_from([False, False, False, True]),
    report_count=st.integers(0, 4),
)


def write_site_table(directory, start, number):
    """`visit` is another column of ids for the same people, and they differ from one start to the next."""
    suffix, id_format = start.id_format
    format_id = id_format.format if isinstance(id_format, str) else id_format
    rows = [
        [
            format_id(100 + person_number),
            1 + (person_number + number) % PEOPLE,
            person_number,
            9 if person_number == start.invalid_person else 1,
        ]
        for person_number in start.people
    ]
    return write_rows(directory / f"site.{suffix}", [["id", "visit", "who", "y"], *rows])


class Crash(Exception):
    pass


@pytest.mark.slow
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(STARTS, min_size=2, max_size=8))
@example([Start(), Start(people=(3, 4), id_format=("xlsx", int)), Start(people=(4, 1), id_format=("csv", "00{}"))])
@example([Start(), Start(run=1), Start(run=1, total=3.0, crashes=True), Start(run=1), Start(), Start(run=2)])
@example([Start(), Start(person="visit"), Start(run=1, person="visit", total=3.0)])
def test_composed_epsilon_never_exceeds_the_total(starts):
    rdp_by_person, keys_by_person = defaultdict(lambda: np.zeros(len(ORDERS))), defaultdict(set)
    first, allowed, joined, version = None, None, {}, 0
    stored_rdp, orders = np.zeros(len(ORDERS)), set()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        create_party(Role.CLIENT, directory, generate_keys(Role.CLIENT, KEYS))
        for number, start in enumerate(starts):
            # The first report must use the correct id column.
            run, person = RUNS[start.run], start.person if keys_by_person else "id"
            with Ledger(directory) as ledger:
                participant = None
                crash = patch.object(Ledger, "bind_persons", side_effect=Crash) if start.crashes else nullcontext()
                try:
                    with crash, suppress(Crash):
                        candidate = Participant(
                            ledger,
                            run,
                            None,
                            write_site_table(directory, start, number),
                            person_column=person,
                            device="cpu",
                        )
                        candidate.join_run(
                            [start.epsilon] * KEYS,
                            start.total and [start.total] * KEYS,
                            trust_shuffler=True,
                            delta=DELTA,
                        )
                        participant = candidate
                except UserError:
                    continue
                first, allowed = first or run, start.total or allowed
                accountant = get_accountant(run.policy)
                budget = accountant.select_budget(start.epsilon)
                joined[run.name] = start.epsilon

                for _ in range(start.report_count if participant else 0):
                    version += 1
                    due = [
                        each.client
                        for each in ledger.get_accounts(range(KEYS))
                        if each.report_count < run.policy.reports
                    ]
                    ledger.charge_reports(version, run.policy.reports, dict.fromkeys(due, b""), [])
                    stored_rdp += bool(due) * accountant.compute_report_rdp(budget)
                    for key in due:
                        for person_number in get_people(participant.assignment.datasets[key]):
                            rdp_by_person[person_number] += accountant.compute_report_rdp(budget)
                            keys_by_person[person_number].add(key)

                (total,) = ledger.compose_budgets()
                reports_left = run.policy.reports - ledger.get_accounts([0])[0].report_count
                reserved_rdp = stored_rdp + reports_left * accountant.compute_report_rdp(budget)
                at_order = total.renyi_order == ORDERS
                expected, _ = compute_epsilon(ORDERS[at_order], reserved_rdp[at_order], DELTA)
                assert total.epsilon == pytest.approx(expected, rel=1e-9)
                assert total.epsilon <= total.limit == (allowed or joined[first.name])
                for rdp in rdp_by_person.values():
                    assert rdp[at_order] <= reserved_rdp[at_order] * (1 + 1e-12)
                if stored_rdp.any():
                    orders.add(total.renyi_order)
    assert len(orders) <= 1
    assert all(len(keys) == 1 for keys in keys_by_person.values())
    assert len(set().union(*keys_by_person.values())) == len(keys_by_person)


def get_people(dataset):
    return {round((float(inputs[0]) + 1) * 4) for inputs, _ in dataset or ()}
