"""The values of the page for a site's privacy officer. It reads no id, path or count of persons."""

import math
import secrets
import time
from collections import Counter
from pathlib import Path

from shufflefl_mq.parties.client.budget_usage import get_budget_usage
from shufflefl_mq.parties.client.ledger.store import Ledger
from shufflefl_mq.privacy.composition import RunBudget
from shufflefl_mq.privacy.mechanisms.registry import get_accountant
from shufflefl_mq.protocol.run import Run


def describe_site(directory: Path) -> dict[str, object]:
    """Return the template's values for the clients whose ledger is in `directory`."""
    with Ledger(directory, lock=False) as ledger:
        history, snapshot = ledger.get_run_history(), ledger.get_snapshot()
        run, budget = history[-1]
        next_run = run.model_copy(update={"name": secrets.token_hex(6)})
        return {
            "run": run,
            "runs": [_describe_run(*entry) for entry in history],
            "finished": snapshot.is_finished,
            "usage": get_budget_usage(snapshot),
            "has_ids": ledger.person_column is not None,
            "key_count": len(budget.target_epsilons),
            "totals": list(zip(ledger.compose_spent_budgets(), ledger.compose_budgets(), strict=True)),
            "next_totals": ledger.compose_budgets(
                next_run, budget.target_epsilons, trust_shuffler=budget.trusts_shuffler
            ),
            "format_remainder": _format_remainder,
            "written_at": time.strftime("%Y-%m-%d %H:%M %Z"),
        }


def _describe_run(run: Run, run_budget: RunBudget) -> dict[str, object]:
    """Return `run`, with the key count, whole-run budget and shuffler epsilon of each target epsilon that reports."""
    accountant = get_accountant(run.policy)
    groups = [
        (key_count, budget, accountant.get_shuffler_epsilon(budget))
        for target_epsilon, key_count in sorted(Counter(run_budget.target_epsilons).items())
        if (budget := accountant.select_budget(target_epsilon))
    ]
    return {"run": run, "groups": groups, "trusts_shuffler": run_budget.trusts_shuffler}


def _format_remainder(epsilon: float) -> str:
    """Round down, so that the page never shows more budget than is left."""
    return f"{math.floor(100 * max(epsilon, 0)) / 100:,.2f}"
