"""The runs that a client's directory has left, with the RDP of each. No charge is ever changed or removed."""

import json
import sqlite3

import numpy as np

from shufflefl_mq.privacy.composition import RunBudget
from shufflefl_mq.protocol.run import Run

PAST_RUNS_TABLE = """
CREATE TABLE past_runs (
    position INTEGER PRIMARY KEY, run TEXT NOT NULL, preferences TEXT NOT NULL, curves TEXT NOT NULL,
    trusts_shuffler INTEGER NOT NULL
);
"""


class PastRuns:
    """The past runs table of a ledger. Changes run inside the ledger's transaction."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def __bool__(self) -> bool:
        return self._db.execute("SELECT 1 FROM past_runs").fetchone() is not None

    def __contains__(self, run: Run) -> bool:
        return self._db.execute("SELECT 1 FROM past_runs WHERE run = ?", (run.text,)).fetchone() is not None

    def add_run(self, run: Run, run_budget: RunBudget) -> None:
        """Store `run` with its RDP curves, because a later release's accountant might choose another signal norm."""
        curves = [(epsilon, curve.tolist()) for epsilon, curve in run_budget.rdp_curves.items()]
        row = run.text, json.dumps(list(run_budget.target_epsilons)), json.dumps(curves), run_budget.trusts_shuffler
        self._db.execute("INSERT INTO past_runs (run, preferences, curves, trusts_shuffler) VALUES (?, ?, ?, ?)", row)

    def charge_new_keys(self, key_count: int) -> None:
        """Charge `key_count` more keys for every run, as its first key was charged."""
        for position, text in self._db.execute("SELECT position, preferences FROM past_runs").fetchall():
            epsilons = json.loads(text)
            row = json.dumps(epsilons + epsilons[:1] * key_count), position
            self._db.execute("UPDATE past_runs SET preferences = ? WHERE position = ?", row)

    def get_runs(self) -> list[tuple[Run, RunBudget]]:
        """Return each run with the budget spent in it, oldest first."""
        rows = self._db.execute("SELECT run, preferences, curves, trusts_shuffler FROM past_runs ORDER BY position")
        runs = []
        for run_text, epsilons, curves, trusts_shuffler in rows.fetchall():
            run = Run.from_text(run_text)
            rdp_curves = {epsilon: np.array(curve) for epsilon, curve in json.loads(curves)}
            runs.append((run, RunBudget(run.policy, json.loads(epsilons), rdp_curves, bool(trusts_shuffler))))
        return runs
