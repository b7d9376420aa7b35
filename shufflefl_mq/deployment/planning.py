"""`plan`: a policy's guarantees and costs, computed before any training."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from shufflefl_mq.config.run_file import (
    PacingSettings,
    UserSettings,
    count_statistics_rounds,
    create_run_policy,
    has_evaluation,
)
from shufflefl_mq.errors import UserError
from shufflefl_mq.parties.client.ledger.store import Ledger
from shufflefl_mq.parties.runtime.party_files import read_invitation
from shufflefl_mq.privacy.plan import create_plan
from shufflefl_mq.privacy.policy import Policy, describe_threat_model
from shufflefl_mq.protocol.keys import compute_fingerprint
from shufflefl_mq.protocol.layout import count_parameters
from shufflefl_mq.protocol.messages.payloads import count_report_bytes
from shufflefl_mq.protocol.roles import Role
from shufflefl_mq.protocol.run import Pacing, Run
from shufflefl_mq.storage.store import STATE_FILE, read_role
lazy from shufflefl_mq.tasks.experiment import Experiment

_MAX_SAFE_COHORT_FRACTION = 0.9
_EARLY_END_MESSAGE = "The run then ends early, with a final model."


def describe_plan(user_settings: UserSettings, dimensions: int | None) -> dict[str, Any]:
    """Return the plan as JSON data. If `dimensions` is None, load the task for its size and defaults."""
    settings = user_settings.resolve_settings()
    client_count = settings.clients or settings.cohort
    if dimensions is None:
        experiment = Experiment.from_settings(user_settings).with_site_collusion()
        known_count = settings.clients or experiment.task.partition.user_count
        settings = experiment.settings
        # The task's default client count must not limit the requested cohort.
        client_count = known_count or max(settings.clients or 0, settings.cohort or 0)
        experiment = experiment.with_client_count(client_count)
        settings, dimensions = experiment.settings, count_parameters(experiment.layout)
    if not client_count:
        raise UserError("set the number of reports in a round with --cohort")
    # `init` paces a run file by the clock unless round_seconds is 0. Flags alone describe a simulation.
    is_paced = user_settings.has_run_file and settings.pacing.round_seconds != 0
    policy = create_run_policy(settings, dimensions=dimensions, client_count=client_count, is_paced=is_paced)
    round_count = settings.rounds + count_statistics_rounds(settings, dimensions=dimensions, cohort_size=policy.cohort)
    reports = policy.reports - has_evaluation(settings, round_count, policy.cohort, client_count)
    warnings = _list_participation_warnings(policy.cohort, reports, settings.pacing, round_count, client_count)
    return _describe_policy(policy) | {"warnings": warnings if user_settings.has_run_file else []}


def describe_run(run: Run) -> dict[str, Any]:
    """Return the plan of an existing run as JSON data."""
    reports, rounds = run.reports_before_evaluation, run.statistics_rounds + run.rounds
    warnings = _list_participation_warnings(run.policy.cohort, reports, run.pacing, rounds, run.population)
    return _describe_policy(run.policy) | {"warnings": warnings}


def describe_terms(run: Run, state_directory: Path | None) -> dict[str, Any]:
    """Return the plan of `run` with its training terms, and the keys and total of the site in `state_directory`."""
    target = run.table and run.table.target
    terms = {"run": run.name, "rounds": run.rounds, "round_seconds": run.pacing.round_seconds, "target": target}
    if state_directory is None:
        return describe_run(run) | terms
    with Ledger(state_directory, lock=False) as ledger:
        return _describe_join(run, ledger) | terms | {"keys": len(ledger.get_public_keys())}


def describe_invitation(path: Path, state_directory: Path | None) -> dict[str, Any]:
    """Return the plan of the invitation at `path`, with the total of the directory whose keys it invites, if any."""
    invitation = read_invitation(path)
    for directory in [state_directory] if state_directory else [path.parent, Path(Role.CLIENT)]:
        if (directory / STATE_FILE).is_file() and read_role(directory) is Role.CLIENT:
            with Ledger(directory, lock=False) as ledger:
                if compute_fingerprint(ledger.get_public_keys()) == invitation.holder:
                    return _describe_join(invitation.run, ledger)
    if state_directory:
        raise UserError(f"{state_directory} does not hold the keys that {path} invites")
    return describe_run(invitation.run)


def _describe_policy(policy: Policy) -> dict[str, Any]:
    keys = {"mechanism", "dimensions", "cohort", "cover", "reports", "delta", "colluding", "trusted_shuffler"}
    threat_model = describe_threat_model(policy.trusted_shuffler, policy.colluding)
    derived = {"report_bytes": count_report_bytes(policy), "holds_against": threat_model}
    return policy.model_dump(include=keys) | asdict(create_plan(policy)) | derived


def _describe_join(run: Run, ledger: Ledger) -> dict[str, Any]:
    """Return the run's plan and, if `ledger` has another run, the composed budget after joining at each level."""
    description, key_count = describe_run(run), len(ledger.get_public_keys())
    if not ledger.past_runs and (ledger.find_run() or run).digest == run.digest:
        return description
    for level in description["levels"]:
        for key, trust_shuffler in (("total_without_trust", False), ("total_epsilon", True)):
            totals = ledger.compose_budgets(run, [level["epsilon"]] * key_count, trust_shuffler=trust_shuffler)
            level[key] = max(total.epsilon for total in totals)
    shared = {key: getattr(totals[0], key) for key in ("runs", "delta", "holds_against")}
    return description | {"total": shared | {"limit": min(total.limit for total in totals)}}


def _list_participation_warnings(
    cohort: int, reports: int, pacing: Pacing | PacingSettings, rounds: int, client_count: int
) -> list[str]:
    """Return warnings of an early end or short rounds. `round_seconds` is None until `init` measures it."""
    is_paced, warnings = pacing.round_seconds != 0, []
    if (full_rounds := client_count * reports // cohort) < rounds:
        warnings.append(
            f"{client_count:,} clients with {reports:,} training reports each can fill {full_rounds:,} of the "
            f"{rounds:,} rounds. {_EARLY_END_MESSAGE} Raise privacy.reports, or lower rounds or cohort."
        )
    # Without pacing, every client reports on every model, and the surplus reports become stale.
    elif not is_paced and reports + pacing.max_staleness < rounds:
        warnings.append(
            f"With round_seconds = 0, deployed clients report on every model, so their {reports:,} reports may be "
            f"spent after about {reports + pacing.max_staleness:,} of the {rounds:,} rounds. {_EARLY_END_MESSAGE} "
            "Set round_seconds, or make the cohort all of the clients."
        )
    if is_paced and cohort > _MAX_SAFE_COHORT_FRACTION * client_count:
        warnings.append(
            f"A cohort of {cohort:,} out of {client_count:,} clients allows no missed participation, so rounds "
            "may wait for their deadline and close short. Omit cohort to use 70%."
        )
    if pacing.deadline_seconds is not None and pacing.deadline_seconds < (pacing.round_seconds or 0):
        warnings.append(
            "deadline_seconds is below round_seconds, the time that a cohort takes to report, so rounds may "
            "close short. Omit it to use three times round_seconds."
        )
    return warnings
