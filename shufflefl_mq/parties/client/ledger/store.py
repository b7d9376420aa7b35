"""The clients' ledger: budgets, personal models, and the reports that may have to be sent again."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from shufflefl_mq import figures
from shufflefl_mq.errors import UserError
from shufflefl_mq.parties.client.ledger.outbox import OUTBOX_TABLE, Outbox, OutboxMessage
from shufflefl_mq.parties.client.ledger.past_runs import PAST_RUNS_TABLE, PastRuns
from shufflefl_mq.parties.client.ledger.persons import PERSONS_TABLE, KeyBinding, PersonIndex
from shufflefl_mq.privacy import composition
from shufflefl_mq.privacy.composition import DEFAULT_DELTA, ComposedBudget, RunBudget
from shufflefl_mq.protocol.keys import Identity
from shufflefl_mq.protocol.roles import Role
from shufflefl_mq.protocol.run import Run
from shufflefl_mq.storage.database import IN_JSON_ARRAY, to_json_array
from shufflefl_mq.storage.store import Snapshot, Store, StoredField
from shufflefl_mq.tabular.ids import normalise_id_argument

# Every other stored field belongs to one run.
_CROSS_RUN_FIELDS = ("role", "format_1_digest", "data_names", "person", "total_epsilon", "delta", "order_indices")


class Account(NamedTuple):
    """One client's key and spending."""

    client: int
    public_key: bytes
    shared_key: bytes
    target_epsilon: float
    report_count: int
    version: int  # Of the newest model that it has used; -1 before the first.
    coshuffler_key: bytes  # The shared key from which its masks are derived.


class BudgetExceededError(Exception):
    """A report past the budget, or a second one for a model version."""


@dataclass(frozen=True)
class LedgerSnapshot(Snapshot):
    """The clients' progress."""

    latest_version: int
    budget_usage: list[tuple[float, int, int]]  # Each target epsilon, its client count and their maximum report count.
    failure_counts: dict[str, int]
    data_error_count: int


class Ledger(Store):
    """The store of one or more clients. `charge_reports` is the only method that spends budget."""

    ROLE = Role.CLIENT
    TABLES = f"""
    CREATE TABLE accounts (
        client INTEGER PRIMARY KEY, public BLOB NOT NULL, shared_key BLOB NOT NULL, preference REAL NOT NULL,
        reports INTEGER NOT NULL, version INTEGER NOT NULL, coshuffler_key BLOB
    );
    CREATE TABLE personal (client INTEGER PRIMARY KEY, state BLOB NOT NULL);
    {OUTBOX_TABLE}{PERSONS_TABLE}{PAST_RUNS_TABLE}
    """

    format_1_digest = StoredField("format_1_digest", bytes, b"")
    """Of the run that this directory had joined in format 1, when every run had one shuffler."""
    data_names_hash = StoredField[str | None]("data_names", str, None)  # Of the data files' names, in key order.
    person_column = StoredField[str | None]("person", str, None)  # Empty for a mapping's ids, and None without ids.
    metadata = StoredField("metadata", bytes, b"")  # Of the newest model that was trained or personalised.
    site_model = StoredField("site_model", bytes, b"")
    last_run_at = StoredField[float | None]("visited_at", float, None)  # `client --once` has served up to this time.
    data_error_count = StoredField("data_error_count", int, 0)
    """At the last start. The errors' text names ids and cells, so only the log has it."""
    delta = StoredField[float | None]("delta", float, None)
    """The owner's. It is None in a simulation, and until a ledger from before format 3 joins another run."""
    _order_indices = StoredField("order_indices", str, "null")
    _limits = StoredField("total_epsilon", str, "null")
    _trusts_shuffler = StoredField("_trusts_shuffler", bool, True)

    def __init__(self, directory: Path, *, lock: bool = True) -> None:
        super().__init__(directory, lock=lock)
        self.outbox = Outbox(self._db)
        self.persons, self.past_runs = PersonIndex(self._db), PastRuns(self._db)

    def open_accounts(
        self,
        run: Run,
        target_epsilons: Sequence[float],
        limits: Sequence[float] | None = None,
        *,
        trust_shuffler: bool | None = None,
        delta: float | None = None,
    ) -> None:
        """Join the run with one target epsilon for each key, and reserve its whole budget, or change nothing.

        A target epsilon is fixed by its first report. `limits` is each key's total over all runs from now on,
        at `delta`. Without `trust_shuffler`, the stored choice for this run applies.
        """
        keys = self._db.execute("SELECT id, seed FROM keys ORDER BY id").fetchall()
        if len(keys) != len(target_epsilons):
            raise UserError(f"{self.directory} holds {len(keys)} keys, but there is data for {len(target_epsilons)}")
        with self.transaction():
            if trust_shuffler is None:
                trust_shuffler = self._trusts_shuffler or self._run_text != run.text
            self.check_total_budget(run, target_epsilons, limits, trust_shuffler=trust_shuffler, delta=delta)
            *_, total_delta, indices = self._build_composition(run, target_epsilons, limits, trust_shuffler, delta)
            self._order_indices = json.dumps(indices)
            if delta or self._is_new_run(run):
                self.delta = total_delta
            if limits:
                self._limits = json.dumps(list(limits))
            if self._is_new_run(run):
                self._leave_run()
            self._run_text, self._trusts_shuffler = run.text, trust_shuffler
            for client, seed in keys[len(self._get_target_epsilons()) :]:
                self._insert_account(run, client, Identity(seed))
            self._db.executemany("UPDATE accounts SET preference = ?2 WHERE client = ?1", enumerate(target_epsilons))

    def add_keys(self, keys: Sequence[Identity], next_run: Run) -> None:
        """Add `keys` before `next_run`. Each starts at the directory's spent total, since a changed id may take it."""
        with self.transaction():
            if self.has_reported(next_run):
                raise UserError(f"{self.directory} has reported in run {next_run.name}; add keys in the next run")
            limits, indices = json.loads(self._limits), json.loads(self._order_indices)
            is_uniform = self.are_keys_interchangeable() and max(len(set(limits or ())), len(set(indices or ()))) <= 1
            if not self.is_unused(next_run) and (self.person_column is None or not is_uniform):
                raise UserError(f"{self.directory} cannot gain keys: that needs data with ids, and one epsilon for all")
            first_index = len(self.get_public_keys())
            joined_run = self.get_run() if self._get_target_epsilons() else None
            for client, key in enumerate(keys, first_index):
                self._db.execute("INSERT INTO keys VALUES (?, ?, ?)", (client, key.seed, key.public_key))
                if joined_run:
                    self._insert_account(joined_run, client, key)
            query = "SELECT max(preference), max(reports), max(version) FROM accounts"
            self._db.execute(
                "UPDATE accounts SET preference = ?, reports = ?, version = ? WHERE client >= ?",
                (*self._db.execute(query).fetchone(), first_index),
            )
            self._limits = json.dumps(limits and limits + limits[:1] * len(keys))
            self._order_indices = json.dumps(indices and indices + indices[:1] * len(keys))
            self.past_runs.charge_new_keys(len(keys))

    def check_total_budget(
        self,
        run: Run,
        target_epsilons: Sequence[float],
        limits: Sequence[float] | None,
        *,
        trust_shuffler: bool,
        delta: float | None = None,
    ) -> None:
        """Raise `UserError` if `run` was left, a used target epsilon changed, or a total would exceed its limit."""
        if run in self.past_runs:
            raise UserError(
                f"{self.directory} has left run {run.name} for a later one, and cannot go back to it; "
                f"put back the invitation to run {self.get_run().name}"
            )
        for account in self.get_accounts(range(len(target_epsilons)) if self.has_reported(run) else ()):
            if account.report_count and account.target_epsilon != target_epsilons[account.client]:
                raise UserError(
                    f"{self.directory} has already spent part of a budget set by epsilon {account.target_epsilon:g}; "
                    "run it with that epsilon, or leave it stopped to spend no more"
                )
        for total in self.compose_budgets(run, target_epsilons, limits, trust_shuffler=trust_shuffler, delta=delta):
            if not total.epsilon <= total.limit:
                required = figures.format_epsilon(total.epsilon)
                raise UserError(
                    f"run {run.name} would bring a person's epsilon over {total.runs} run{'s' * (total.runs > 1)} "
                    f"to {required} at delta {total.delta:g}, above the total of {total.limit:g}. Nothing has changed. "
                    f"If the data's owner accepts that, give --total-epsilon {required.replace(',', '')} or more; "
                    "or else lower --epsilon"
                )

    def compose_budgets(
        self,
        run: Run | None = None,
        target_epsilons: Sequence[float] = (),
        limits: Sequence[float] | None = None,
        *,
        trust_shuffler: bool = False,
        delta: float | None = None,
    ) -> list[ComposedBudget]:
        """Return the total cost of this directory's runs, after joining `run` if it is given."""
        if run is None or run in self.past_runs:
            if (run := self.find_run()) is None:
                return []
            target_epsilons, trust_shuffler = self._get_target_epsilons(), self._trusts_shuffler
        arguments = self._build_composition(run, target_epsilons, limits, trust_shuffler, delta)
        return composition.compose_budgets(*arguments)

    def compose_spent_budgets(self) -> list[ComposedBudget]:
        """Return the groups of `compose_budgets`, with the joined run charged only for its stored reports."""
        arguments = self.get_run(), self._get_target_epsilons(), None, self._trusts_shuffler, None
        _, limits, delta, order_indices = self._build_composition(*arguments)
        return composition.compose_budgets([spent for _, spent in self.get_run_history()], limits, delta, order_indices)

    def get_run_history(self) -> list[tuple[Run, RunBudget]]:
        """Return each run with its spent budget, the joined run last. Raise `UserError` if there is none."""
        return [*self.past_runs.get_runs(), (self.get_run(), self._compute_spent_budget())]

    def has_reported(self, run: Run) -> bool:
        """Return whether `run` is the joined run and has a stored report."""
        return self._run_text == run.text and bool(self._query_scalar("SELECT count(*) FROM accounts WHERE reports"))

    def is_unused(self, run: Run) -> bool:
        """Return whether `run` would be this directory's first run, with no report stored."""
        return self._run_text in (None, run.text) and not self.past_runs and not self.has_reported(run)

    def are_keys_interchangeable(self) -> bool:
        """Return whether all keys have had one target epsilon in each run."""
        past_budgets = [budget for _, budget in self.past_runs.get_runs()]
        return len(set(self._get_target_epsilons())) <= 1 and all(len(past.rdp_curves) == 1 for past in past_budgets)

    def bind_persons(
        self, person_column: str | None, binding: KeyBinding, *, reset: bool, removed_keys: Sequence[int]
    ) -> None:
        """Store `person_column` and `binding`, and delete the personal models of `removed_keys`."""
        with self.transaction():
            self.person_column = person_column
            self.persons.save_binding(binding, reset=reset)
            self._db.execute(f"DELETE FROM personal WHERE client {IN_JSON_ARRAY}", (to_json_array(removed_keys),))

    def get_accounts(self, clients: Iterable[int]) -> list[Account]:
        """Return the accounts of `clients`, in index order."""
        query = f"SELECT * FROM accounts WHERE client {IN_JSON_ARRAY} ORDER BY client"
        return list(map(Account._make, self._db.execute(query, (to_json_array(clients),))))

    def get_snapshot(self) -> LedgerSnapshot:
        return LedgerSnapshot(
            **vars(super().get_snapshot()),
            latest_version=self.get_latest_version(),
            budget_usage=self._get_budget_usage(),
            failure_counts=self.get_counters("failed"),
            data_error_count=self.data_error_count,
        )

    def get_personal_states(self, clients: Sequence[int]) -> list[bytes | None]:
        """Return each client's personal state, or None if it has none."""
        query = f"SELECT client, state FROM personal WHERE client {IN_JSON_ARRAY}"
        states = dict(self._db.execute(query, (to_json_array(clients),)))
        return [states.get(client) for client in clients]

    def get_personal_state(self, client: int) -> bytes:
        """Return the personal state of `client`. Raise `UserError` if it has none."""
        if (state := self.get_personal_states([client])[0]) is None:
            raise UserError(f"client {client} in {self.directory} has no personal model yet")
        return state

    def get_site_state(self) -> bytes:
        """Return the site model's state. Raise `UserError` if there is none."""
        if self.person_column is None:
            raise UserError(f"{self.directory} has no site model, because its data has no ids")
        if not (state := self.site_model):
            raise UserError(
                f"{self.directory} has no site model yet: it is fitted when the run ends. "
                "`shufflefl personalise` makes one from an exported global model"
            )
        return state

    def get_key_index(self, person: object) -> int:
        """Return the index of the key that is bound to the id `person`."""
        if (client := self.persons.find_key_index(normalise_id_argument(person))) is None:
            raise UserError(f"no key in {self.directory} belongs to the id {person!r}")
        return client

    def charge_reports(
        self,
        version: int,
        max_reports: int,
        states: dict[int, bytes],
        messages: Sequence[tuple[int, bytes]],
        failures: Iterable[str] = (),
    ) -> list[OutboxMessage]:
        """Charge each client in `states` one report, and store `messages` and `failures`, in one transaction."""
        with self.transaction():
            charged = self._db.execute(
                "UPDATE accounts SET reports = reports + 1, version = ?2 "
                f"WHERE reports < ?1 AND version < ?2 AND client {IN_JSON_ARRAY}",
                (max_reports, version, to_json_array(states)),
            )
            if charged.rowcount != len(states) or not all(client in states for client, _ in messages):
                raise BudgetExceededError
            self.increment_counters(Counter(f"failed.{cause}" for cause in failures))
            self._store_states(states)
            return self.outbox.add_messages(messages)

    def save_personal_states(self, version: int, states: dict[int, bytes]) -> None:
        """Store `states` as personalised on model `version`, without a report."""
        with self.transaction():
            query = f"UPDATE accounts SET version = ? WHERE client {IN_JSON_ARRAY}"
            self._db.execute(query, (version, to_json_array(states)))
            self._store_states(states)
            self.outbox.flush_confirmations()

    def record_last_run(self, started_at: float) -> None:
        """Store the start time of a completed `client --once`."""
        with self.transaction():
            self.outbox.flush_confirmations()
            self.last_run_at = started_at

    def finish_run(self) -> None:
        """Mark the run as finished, and delete the stored reports."""
        with self.transaction():
            self.outbox.clear()
            self.is_finished = True

    def get_latest_version(self) -> int:
        """Return the newest model version that any client has used, or -1."""
        return int(self._query_scalar("SELECT coalesce(max(version), -1) FROM accounts"))

    def _insert_account(self, run: Run, client: int, key: Identity) -> None:
        coshuffler_key = key.derive_shared_key(run.get_public_key(Role.COSHUFFLER)) if run.coshuffler else b""
        row = (client, key.public_key, key.derive_shared_key(run.get_public_key(Role.SHUFFLER)), coshuffler_key)
        self._db.execute("INSERT INTO accounts VALUES (?, ?, ?, 0, 0, -1, ?)", row)

    def _get_target_epsilons(self) -> list[float]:
        return [epsilon for (epsilon,) in self._db.execute("SELECT preference FROM accounts ORDER BY client")]

    def _get_budget_usage(self) -> list[tuple[float, int, int]]:
        return self._db.execute("SELECT preference, count(*), max(reports) FROM accounts GROUP BY 1").fetchall()

    def _is_new_run(self, run: Run) -> bool:
        """Return whether joining `run` would leave another run."""
        return self._run_text != run.text and bool(self._query_scalar("SELECT count(*) FROM accounts"))

    def _build_composition(
        self,
        run: Run,
        target_epsilons: Sequence[float],
        limits: Sequence[float] | None,
        trust_shuffler: bool,
        delta: float | None,
    ) -> tuple[list[RunBudget], Sequence[float], float, list[int] | None]:
        """Return the arguments of `compose_budgets` after joining `run`. Only `run` counts with its whole budget."""
        past_budgets, is_new_run = [budget for _, budget in self.past_runs.get_runs()], self._is_new_run(run)
        if is_new_run:
            past_budgets.append(self._compute_spent_budget())
        runs = [*past_budgets, self._compute_run_budget(run, target_epsilons, trust_shuffler)]
        stored_limits = json.loads(self._limits) or runs[0].target_epsilons
        delta = delta or self.delta or (DEFAULT_DELTA if is_new_run else runs[0].policy.delta)
        order_indices = json.loads(self._order_indices)
        has_spent = any(curve.any() for budget in past_budgets for curve in budget.rdp_curves.values())
        if not self.has_reported(run) and not has_spent:
            order_indices = composition.choose_order_indices(runs[-1], limits or stored_limits, delta)
        elif order_indices is None and is_new_run:
            # A ledger from before format 3. Its first run and its stored limits are independent of `run`.
            first_run = runs[0] if self.past_runs else self._compute_joined_budget()
            order_indices = composition.choose_order_indices(first_run, stored_limits, delta)
        return runs, limits or stored_limits, delta, order_indices

    def _compute_spent_budget(self) -> RunBudget:
        """Return the RDP of the joined run's stored reports, whether they were delivered or not.

        Keys of one target epsilon all count the maximum among them, so they stay interchangeable: an unassigned key
        costs the same as any other, and a person who moves to another key between runs is never undercounted.
        """
        return self._compute_joined_budget({epsilon: count for epsilon, _, count in self._get_budget_usage()})

    def _compute_joined_budget(self, counts: dict[float, int] | None = None) -> RunBudget:
        return self._compute_run_budget(self.get_run(), self._get_target_epsilons(), self._trusts_shuffler, counts)

    def _compute_run_budget(
        self, run: Run, target_epsilons: Sequence[float], trust_shuffler: bool, counts: dict[float, int] | None = None
    ) -> RunBudget:
        # In format 1, joining a run implied trusting its shuffler.
        trusts = trust_shuffler or run.digest == self.format_1_digest
        return RunBudget.from_policy(run.policy, target_epsilons, trust_shuffler=trusts, report_counts=counts)

    def _leave_run(self) -> None:
        self.past_runs.add_run(self.get_run(), self._compute_spent_budget())
        self.outbox.clear()
        for table in ("accounts", "personal", "counters"):
            self._db.execute(f"DELETE FROM {table}")
        self._db.execute(f"DELETE FROM facts WHERE name NOT {IN_JSON_ARRAY}", (to_json_array(_CROSS_RUN_FIELDS),))

    def _store_states(self, states: dict[int, bytes]) -> None:
        query = "INSERT INTO personal VALUES (?, ?) ON CONFLICT (client) DO UPDATE SET state = excluded.state"
        self._db.executemany(query, [(client, state) for client, state in states.items() if state])
