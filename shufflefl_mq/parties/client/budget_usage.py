"""What a directory's clients have spent of their budgets in the run that it joined last."""

from dataclasses import dataclass

from shufflefl_mq.parties.client.ledger.store import LedgerSnapshot
from shufflefl_mq.privacy.mechanisms.registry import get_accountant
from shufflefl_mq.privacy.policy import describe_threat_model


@dataclass(frozen=True)
class BudgetUsage:
    """The clients with one target epsilon (`preference`). Spending is that of the client with the most reports."""

    clients: int
    preference: float
    level: str | None
    epsilon: float
    local_epsilon: float
    epsilon_spent: float
    reports_spent: int
    reports_left: int
    shuffler_epsilon: float
    holds_against: str


def get_budget_usage(snapshot: LedgerSnapshot) -> list[BudgetUsage]:
    """Return the usage for each target epsilon in `snapshot`."""
    if snapshot.run is None:
        return []
    policy = snapshot.run.policy
    accountant = get_accountant(policy)
    threat_model = describe_threat_model(policy.trusted_shuffler, policy.colluding)

    def compute_usage(target_epsilon: float, client_count: int, report_count: int) -> BudgetUsage:
        if (budget := accountant.select_budget(target_epsilon)) is None:
            return BudgetUsage(client_count, target_epsilon, None, 0, 0, 0, 0, 0, 0, threat_model)
        return BudgetUsage(
            clients=client_count,
            preference=target_epsilon,
            level=policy.level_names[budget.level],
            epsilon=budget.epsilon,
            local_epsilon=budget.local_epsilon,
            epsilon_spent=accountant.get_epsilon_spent(budget, report_count),
            reports_spent=report_count,
            reports_left=policy.reports - report_count,
            shuffler_epsilon=accountant.get_shuffler_epsilon(budget),
            holds_against=threat_model,
        )

    return [compute_usage(*group) for group in snapshot.budget_usage]
