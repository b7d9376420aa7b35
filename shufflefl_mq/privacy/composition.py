"""Composition of several runs on the same people, under a Renyi filter (Feldman and Zrnic, 2021).

The filter holds for policies and stopping times that are chosen from earlier results, but only at one Renyi order,
which must be fixed before the first report.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal, Self

import numpy as np

from shufflefl_mq.privacy.accounting.renyi import ORDERS, Float64Array, compute_rdp_budget, convert_rdp_to_epsilon
from shufflefl_mq.privacy.mechanisms.registry import get_accountant
from shufflefl_mq.privacy.policy import Policy, describe_threat_model

DEFAULT_DELTA = 1e-5


@dataclass(frozen=True)
class RunBudget:
    """What one run is charged to each key of a directory."""

    policy: Policy
    target_epsilons: Sequence[float]
    """One for each key."""
    rdp_curves: Mapping[float, Float64Array]
    """For each target epsilon, the Renyi curve of the reports that are charged."""
    trusts_shuffler: bool
    """Whether the curves hold only if the run's one shuffler is honest."""

    @classmethod
    def from_policy(
        cls,
        policy: Policy,
        target_epsilons: Sequence[float],
        *,
        trust_shuffler: bool,
        report_counts: Mapping[float, int] | None = None,
    ) -> Self:
        """Charge `report_counts[target_epsilon]` reports, or by default all that `policy` allows.

        A single shuffler reads the rows, so without `trust_shuffler` the shuffle gives no amplification.
        """
        accountant = get_accountant(policy)
        is_exposed = policy.trusted_shuffler and not trust_shuffler
        compute_rdp = accountant.compute_local_rdp if is_exposed else accountant.compute_report_rdp
        curves = {}
        for target_epsilon, count in (report_counts or dict.fromkeys(target_epsilons, policy.reports)).items():
            budget = accountant.select_budget(target_epsilon)
            curves[target_epsilon] = count * compute_rdp(budget) if budget and count else np.zeros(len(ORDERS))
        return cls(policy, target_epsilons, curves, policy.trusted_shuffler and trust_shuffler)


@dataclass(frozen=True)
class ComposedBudget:
    """All the runs of the keys that had the same target epsilon in each. It holds under the weakest trust of any."""

    clients: int
    runs: int
    epsilon: float
    limit: float
    """The upper bound on `epsilon`."""
    delta: float
    trusted_shuffler: bool
    colluding: int | Literal["all"]
    holds_against: str
    renyi_order: float | None
    """The order at which `epsilon` is counted. None is the best one, in a ledger from before format 3."""


def choose_order_indices(first_run: RunBudget, limits: Sequence[float], delta: float) -> list[int]:
    """Return, for each key, the index in `ORDERS` at which its limit admits the largest multiple of `first_run`."""

    @cache
    def choose_index(target_epsilon: float, limit: float) -> int:
        curve = first_run.rdp_curves[target_epsilon]
        allowed = compute_rdp_budget(max(limit, convert_rdp_to_epsilon(curve, delta)), delta)
        # A key that reports nothing gets the best order for a Gaussian mechanism.
        return int(np.argmax(allowed / (curve if curve.any() else ORDERS)))

    return list(map(choose_index, first_run.target_epsilons, limits, strict=True))


def compose_budgets(
    runs: Sequence[RunBudget], limits: Sequence[float], delta: float, order_indices: Sequence[int] | None
) -> list[ComposedBudget]:
    """Compose `runs` at `delta`. `limits` and `order_indices` have one entry for each key."""
    trusted = any(run.trusts_shuffler for run in runs)
    colluding = min((run.policy.colluding for run in runs), key=lambda count: (count == "all", count))
    indices: Sequence[int | None] = order_indices or [None] * len(limits)
    groups = Counter(zip(limits, indices, *(run.target_epsilons for run in runs), strict=True))
    threat_model, budgets = describe_threat_model(trusted, colluding), []
    for (limit, index, *targets), clients in sorted(groups.items()):
        curves = [run.rdp_curves[target] for run, target in zip(runs, targets, strict=True)]
        epsilon = compute_composed_epsilon(curves, delta, index)
        order = None if index is None else float(ORDERS[index])
        budgets.append(
            ComposedBudget(clients, len(runs), epsilon, limit, delta, trusted, colluding, threat_model, order)
        )
    return budgets


def compute_composed_epsilon(rdp_curves: Sequence[Float64Array], delta: float, order_index: int | None) -> float:
    """Return the epsilon of the sum of `rdp_curves`, rounded up, at `ORDERS[order_index]` or else at the best order."""
    if not (nonzero_curves := [curve for curve in rdp_curves if curve.any()]):
        return 0.0
    total = nonzero_curves[0]
    for curve in nonzero_curves[1:]:
        total = np.nextafter(total + curve, np.inf)
    if order_index is not None:
        total = np.where(np.arange(len(ORDERS)) == order_index, total, np.inf)
    return convert_rdp_to_epsilon(total, delta)
