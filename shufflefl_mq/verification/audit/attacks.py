"""Estimate epsilon by attacking the real randomiser, masks and shuffles from each operator's view.

Every client is a canary: at random, its update is absent or far above the clip norm, along a distinct axis. The
attacker guesses which. "counts" detects too much signal; "largest row" and "own slot", a missing or whole-row shuffle;
"nearly empty round", missing or known dummies; "own row", a weak mask; "false clients", a default that trusts clients.
The "false clients" attacks run through a count sketch.
"""

import math
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, StrictInt
from scipy.special import betaincinv, ndtri

from shufflefl_mq.privacy.accounting.gaussian_curve import compute_gaussian_epsilon
from shufflefl_mq.privacy.calibration import create_policy
from shufflefl_mq.privacy.mechanisms.registry import get_accountant
from shufflefl_mq.privacy.policy import AUX_STATISTIC_COUNT, MIN_SKETCH_LENGTH, Policy, PrivacySettings
from shufflefl_mq.privacy.random.generator import SecureRandom
from shufflefl_mq.protocol.roles import WORKERS, Role
from shufflefl_mq.schema import Schema
from shufflefl_mq.verification.audit.crafted_model import CraftedModelResult, run_crafted_model_attack
from shufflefl_mq.verification.audit.rounds import CanaryAttack, Membership, Scores, SybilAttack

AUDITED_REPORT_COUNT = 10
"""The length of the audited run. Longer runs have less signal per round, which take more trials to measure."""

_CONFIDENCE = 0.99
_DEFAULT_GUESS_COUNT = 400_000
_SPARSE_REPORT_COUNT = 2
_MAX_SYBIL_CANARIES = 8
_SKETCHED_DIMENSIONS = 4 * MIN_SKETCH_LENGTH
# A round with the default cover has eight times the rows, so fewer of them are run.
_TRIALS_PER_SYBIL_TRIAL = 4
_THRESHOLD_QUANTILES = np.linspace(0.02, 0.98, 49)


class _AuditSize(Schema):
    cohort: Annotated[StrictInt, Field(ge=_SPARSE_REPORT_COUNT, le=2_000)]
    trials: Annotated[StrictInt, Field(ge=100, le=100_000)] | None


@dataclass(frozen=True)
class AttackResult:
    """One attack. The rates are the pessimistic ends of their confidence intervals."""

    seat: str
    name: str
    guesses: int
    true_positive_rate: float
    false_positive_rate: float
    epsilon: float


@dataclass(frozen=True)
class AuditResult:
    """The claimed epsilon, and the maximum that any attack measured."""

    claimed_epsilon: float
    measured_epsilon: float
    seats: dict[str, float]
    """The maximum measured epsilon for each adversary role."""
    passed: bool
    cohort: int
    reports: int
    trials: int
    games: tuple[AttackResult, ...]
    crafted_model: CraftedModelResult


def run_privacy_audit(
    *, epsilon: float, cohort: int, trials: int | None = None, rng: SecureRandom | None = None
) -> AuditResult:
    """Run `trials` rounds of each attack on the `bits` mechanism; by default, enough to approach the claim."""
    _AuditSize.parse({"cohort": cohort, "trials": trials}, "audit")
    trials = trials or min(5_000, _DEFAULT_GUESS_COUNT // cohort)
    # Without dummy rows, a defect of the shuffle is most visible and a round is cheapest.
    policy = _create_audit_policy(cohort, cohort, epsilon=epsilon, colluding=0, batch_form="rows", sketch_length="off")
    claimed = get_accountant(policy).get_level_budgets()[-1].epsilon
    rng = rng or SecureRandom()

    def run_attack(attack: CanaryAttack, trial_count: int) -> list[AttackResult]:
        is_member, scores = attack.run_trials(trial_count)
        return [_evaluate_attack(*key, is_member, score, policy.delta) for key, score in scores.items()]

    results = run_attack(CanaryAttack(policy, cohort, rng), trials)
    for result in run_attack(CanaryAttack(policy, _SPARSE_REPORT_COUNT, rng), trials):
        if result.name.startswith("counts"):
            results.append(replace(result, name=result.name.replace("counts", "nearly empty round")))
    default_policy = _create_audit_policy(
        cohort, _SKETCHED_DIMENSIONS, epsilon=claimed, sketch_length=MIN_SKETCH_LENGTH
    )
    sybil_attack = SybilAttack(default_policy, min(_MAX_SYBIL_CANARIES, cohort // 2), rng)
    results += run_attack(sybil_attack, trials // _TRIALS_PER_SYBIL_TRIAL)
    results.sort(key=lambda result: result.seat)
    epsilons = {role.value: max(result.epsilon for result in results if result.seat == role) for role in WORKERS}
    measured, crafted_model = max(epsilons.values()), run_crafted_model_attack()
    passed = measured <= claimed and crafted_model.passed
    return AuditResult(
        claimed, measured, epsilons, passed, cohort, AUDITED_REPORT_COUNT, trials, tuple(results), crafted_model
    )


def _create_audit_policy(cohort: int, dimensions: int, **privacy: object) -> Policy:
    settings = PrivacySettings.parse(privacy, "audit")
    return create_policy(
        settings, dimensions=dimensions, cohort=cohort, reports=AUDITED_REPORT_COUNT, aux_count=AUX_STATISTIC_COUNT
    )


def _evaluate_attack(role: Role, name: str, is_member: Membership, scores: Scores, delta: float) -> AttackResult:
    # The attacker tunes on a quarter of the trials, which are excluded from the measurement.
    tuning_count = len(scores) // 4
    scores = scores - scores[:tuning_count].mean(axis=0)

    def compute_rates(trials: slice, threshold: float) -> tuple[float, float]:
        guesses, labels = scores[trials] > threshold, is_member[trials]
        return _compute_rate_lower_bound(guesses[labels]), 1 - _compute_rate_lower_bound(~guesses[~labels])

    thresholds = np.quantile(scores[:tuning_count], _THRESHOLD_QUANTILES).tolist()
    best_threshold = max(thresholds, key=lambda threshold: _estimate_mu(*compute_rates(slice(tuning_count), threshold)))
    true_positive, false_positive = compute_rates(slice(tuning_count, None), best_threshold)
    # A Gaussian trade-off is assumed, so this is an estimate and not a proven bound.
    mu = _estimate_mu(true_positive, false_positive) * math.sqrt(AUDITED_REPORT_COUNT)
    epsilon = compute_gaussian_epsilon(mu, delta)
    return AttackResult(role.value, name, scores[tuning_count:].size, true_positive, false_positive, epsilon)


def _compute_rate_lower_bound(outcomes: NDArray[np.bool_]) -> float:
    """Return the lower end of the Clopper-Pearson interval."""
    hit_count = np.count_nonzero(outcomes)
    return float(betaincinv(hit_count, outcomes.size - hit_count + 1, (1 - _CONFIDENCE) / 2)) if hit_count else 0.0


def _estimate_mu(true_positive: float, false_positive: float) -> float:
    return float(ndtri(true_positive) - ndtri(false_positive))
