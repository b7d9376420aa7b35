"""The checks, before a client joins a run, that its budget holds on the owner's terms."""

from collections.abc import Iterable

from shufflefl_mq import figures
from shufflefl_mq.errors import UserError
from shufflefl_mq.parties.client.ledger.store import Ledger
from shufflefl_mq.parties.runtime.party_files import CONFIRMATION_FILE, INVITATION_FILE
from shufflefl_mq.privacy.composition import DEFAULT_DELTA
from shufflefl_mq.privacy.mechanisms.registry import get_accountant
from shufflefl_mq.protocol.invitation import Confirmation, Invitation
from shufflefl_mq.protocol.run import Run
from shufflefl_mq.storage.text_files import read_toml


def check_policy(ledger: Ledger, run: Run, *, trust_clients: bool, delta: float | None) -> float | None:
    """Raise `UserError` if the policy of `run` is weaker than the owner accepts. Return the owner's delta.

    A run that `ledger` has joined keeps the terms that were accepted, unless `delta` is given.
    """
    policy, joined_run = run.policy, ledger.find_run()
    if joined_run is None or joined_run.digest != run.digest:
        delta = delta or ledger.delta or DEFAULT_DELTA
        if not trust_clients and policy.count_colluding_rows(policy.cohort) < policy.cohort - 1:
            raise UserError(
                f'this run has colluding = {policy.colluding}, not "all": your epsilon does not hold against an '
                f"operator who controls more than {policy.colluding:,} other clients, and an operator can enrol false "
                'ones. Ask for a run with colluding = "all". If you trust the other clients, give --trust-clients, '
                "or trust_clients=True"
            )
    if delta is not None and policy.delta > delta:
        raise UserError(
            f"this run has delta = {policy.delta:g}, above your --delta of {delta:g}. Ask for a run with a smaller "
            f"delta. If the data's owner accepts this one, give --delta {policy.delta!r}, or delta={policy.delta!r}"
        )
    return delta


def check_consent(
    ledger: Ledger, invitation: Invitation, target_epsilons: Iterable[float], *, trust_shuffler: bool
) -> None:
    """Raise `UserError` if a single operator could read the reports, unless `trust_shuffler` accepts that."""
    if not invitation.run.policy.trusted_shuffler:
        _check_confirmation(ledger, invitation)
    # Only the ledger can show that the run began in format 1: an invitation could be forged to claim it.
    elif not trust_shuffler and ledger.format_1_digest != invitation.run.digest:
        accountant = get_accountant(invitation.run.policy)
        for target_epsilon in sorted(set(target_epsilons)):
            if (budget := accountant.select_budget(target_epsilon)) and budget.local_epsilon > target_epsilon:
                raise UserError(
                    "this run has one shuffler, which reads every report. Against it your epsilon is "
                    f"{figures.format_epsilon(budget.local_epsilon)} (local_epsilon), not {target_epsilon:g}. "
                    "If you trust its operator, give --trust-shuffler, or trust_shuffler=True"
                )


def _check_confirmation(ledger: Ledger, invitation: Invitation) -> None:
    """Compare two operators' files. If either operator is honest, the run names three different parties."""
    path = ledger.directory / CONFIRMATION_FILE
    if not path.exists():
        raise UserError(
            f"there is no {path}. Send your public.key to the co-shuffler's operator, and take the file that "
            "`shufflefl enroll --state coshuffler` writes straight from them, never through the shuffler's operator"
        )
    confirmation = Confirmation.parse(read_toml(path), str(path))
    if confirmation.holder != invitation.holder:
        raise UserError(f"{path} is for other keys than those in {ledger.directory}")
    if confirmation.digest != invitation.digest:
        raise UserError(
            f"{path} confirms another run than that of {INVITATION_FILE}, so one of their senders is mistaken or "
            "dishonest. Nothing was sent; ask both operators"
        )
