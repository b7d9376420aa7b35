"""A policy's guarantees, noise and message sizes, computed before any training."""

import math
from dataclasses import dataclass
from statistics import fmean

from shufflefl_mq.privacy.accounting.accountant import Accountant, Budget
from shufflefl_mq.privacy.accounting.gaussian_curve import compute_gaussian_mu
from shufflefl_mq.privacy.accounting.renyi import compute_replacement_epsilon
from shufflefl_mq.privacy.mechanisms.batch import count_batch_bytes, get_batch_form
from shufflefl_mq.privacy.mechanisms.registry import get_accountant
from shufflefl_mq.privacy.policy import MAX_COHORT, Policy

# Rules of thumb for noise over signal, from linear models that were trained for 40 rounds.
TARGET_NOISE_RATIO = 2.5
MAX_NOISE_RATIO = 10.0
# Under `bits`, values beyond this many add noise mostly in directions that do not change the predictions.
_MAX_EFFECTIVE_DIMENSIONS = 8000


@dataclass(frozen=True)
class LevelPlan:
    """One level's guarantees and noise."""

    name: str
    epsilon: float
    """Against the analyzer."""
    replacement_epsilon: float
    """Against the analyzer, if the client's data is replaced with any other instead of zeroed."""
    shuffler_epsilon: float
    """Against either shuffler."""
    local_epsilon: float
    """Against two operators together, or a trusted shuffler."""
    reader_epsilon: float
    """Against readers of the models."""
    signal: float
    noise_ratio: float
    """The level's own noise, before sampling and central noise, over a trusted server's at that epsilon."""
    per_value_epsilon: float | None
    release_sigma: float
    """The noise on each sum when this level is the loosest in a batch. With two shufflers, always the last's."""


@dataclass(frozen=True)
class Plan:
    """A policy's sizes, its noise and its levels."""

    theta: float | None
    sketch_length: int | None
    """The values that represent an update in a report, or None if the report holds the whole update."""
    row_bytes: int
    batch_form: str
    batch_bytes: int
    noise_over_signal: float
    """The norm of a round's noise over that of the largest clipped update, with levels in equal fractions."""
    one_dishonest_outweighs: float
    """The largest norm that a valid row can contribute, over that of the largest honest update."""
    advice: str | None
    levels: tuple[LevelPlan, ...]


def create_plan(policy: Policy) -> Plan:
    """Compute the plan of `policy`."""
    accountant = get_accountant(policy)
    budgets = accountant.get_level_budgets()
    mean_signal = fmean(budget.signal_norm for budget in budgets)
    row_variance = fmean(accountant.compute_row_noise(budget.level) ** 2 for budget in budgets)
    local_noise = math.sqrt(row_variance * policy.sampled_row_count) / (policy.sampled_report_count * mean_signal)
    central_noise = accountant.compute_sum_noise(accountant.get_central_noise_stddev(budgets[-1].level))
    central_noise /= policy.sampled_report_count * mean_signal
    # Under `bits` the whole row counts: its padding, its repeats and its auxiliary statistics.
    max_row_norm = math.sqrt(policy.row_length) / 2 if policy.mechanism == "bits" else 1.0
    return Plan(
        theta=policy.bias_limit if policy.mechanism == "bits" else None,
        sketch_length=policy.sketch_length,
        row_bytes=policy.row_bytes,
        batch_form=get_batch_form(policy) if policy.trusted_shuffler else "shares",
        batch_bytes=count_batch_bytes(policy) if policy.trusted_shuffler else 2 * policy.row_count * policy.row_bytes,
        noise_over_signal=math.hypot(local_noise, central_noise),
        one_dishonest_outweighs=max_row_norm / mean_signal,
        advice=_build_advice(policy, local_noise, central_noise),
        levels=tuple(_plan_level(accountant, budget) for budget in budgets),
    )


def _plan_level(accountant: Accountant, budget: Budget) -> LevelPlan:
    policy = accountant.policy
    noise = accountant.compute_row_noise(budget.level) * math.sqrt(policy.row_count)
    noise /= budget.signal_norm * policy.cohort
    mu = compute_gaussian_mu(budget.epsilon, policy.delta)
    trusted_noise = math.sqrt(policy.dimensions * policy.reports) / (mu * policy.cohort)
    run_rdp = policy.reports * accountant.compute_report_rdp(budget)
    noise_level = budget.level if policy.trusted_shuffler else len(policy.level_names) - 1
    return LevelPlan(
        name=policy.level_names[budget.level],
        epsilon=budget.epsilon,
        replacement_epsilon=compute_replacement_epsilon(run_rdp, policy.delta),
        shuffler_epsilon=accountant.get_shuffler_epsilon(budget),
        local_epsilon=budget.local_epsilon,
        reader_epsilon=min(budget.epsilon, policy.release_epsilon or math.inf),
        signal=budget.signal_norm,
        noise_ratio=noise / trusted_noise,
        per_value_epsilon=policy.per_value_epsilon[budget.level] if policy.per_value_epsilon else None,
        release_sigma=accountant.get_central_noise_stddev(noise_level),
    )


def _build_advice(policy: Policy, local_noise: float, central_noise: float) -> str | None:
    dimensions = min(policy.dimensions, _MAX_EFFECTIVE_DIMENSIONS) if policy.mechanism == "bits" else policy.dimensions
    noise = math.hypot(local_noise, central_noise) * math.sqrt(dimensions / policy.dimensions)
    if noise <= MAX_NOISE_RATIO:
        return None
    excess = noise / TARGET_NOISE_RATIO
    if policy.mechanism == "bits":
        # Signals grow with the root of the cohort, so noise over signal goes as sqrt(dimensions) / cohort.
        growth, model_fraction = excess, excess**-2
    else:
        # Local noise goes as 1 / sqrt(cohort), and central noise as sqrt(dimensions) / cohort.
        local, central = (local_noise / TARGET_NOISE_RATIO) ** 2, (central_noise / TARGET_NOISE_RATIO) ** 2
        growth = local / 2 + math.sqrt(local**2 / 4 + central)
        model_fraction = (1 - local) / central if central else 0
    scope = f" over {dimensions:,} of the values" if dimensions < policy.dimensions else ""
    cohort, dimensions = math.ceil(policy.cohort * growth), math.floor(dimensions * model_fraction)
    hints = [f"a cohort of about {cohort:,}"] if cohort <= MAX_COHORT else []
    if dimensions >= 1:
        hints.append(f"a model of about {dimensions:,} trainable values")
    hint = " or ".join(hints) or "looser levels, together with a larger cohort and a smaller model"
    return (
        f"This policy is unlikely to learn well: a round's noise{scope} is {noise:,.0f} times its signal, "
        f"and about {TARGET_NOISE_RATIO:g} or less works. It needs {hint}."
    )
