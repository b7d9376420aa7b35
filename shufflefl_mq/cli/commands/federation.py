"""Commands of a federation: `invite`, `join`, and the first step of `up --next-run`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from shufflefl_mq.cli import options
from shufflefl_mq.errors import UserError
from shufflefl_mq.protocol.roles import Role
lazy from shufflefl_mq.cli import printing
lazy from shufflefl_mq.cli.rendering.terms import render_terms
lazy from shufflefl_mq.deployment import planning
lazy from shufflefl_mq.deployment.broker.node import NODE_FILE
lazy from shufflefl_mq.deployment.joining import invitations, operators, registrar, sites
lazy from shufflefl_mq.deployment.joining.membership import load_membership
lazy from shufflefl_mq.deployment.supervisor.lifecycle import stop_programs

app = typer.Typer()

_RUN_FILE = "run.toml"
_Directory = Annotated[Path, Option("--dir", metavar="DIR", help="The party's directory.")]


@app.command("invite", epilog="Example: shufflefl invite coshuffler analyzer && shufflefl invite clinic --keys 100")
def invite_members(
    names: Annotated[list[str], Argument(metavar="NAME...", help="coshuffler, analyzer, or a name for a site.")],
    keys: Annotated[int | None, Option(metavar="N", help="The most keys that each site may enrol.")] = None,
    revoke: Annotated[bool, Option("--revoke", help="Revoke these invitations and their keys.")] = False,
    directory: _Directory = Path(),
    as_json: options.Json = False,
) -> None:
    """Invite operators and sites, as the shuffler's operator.

    The first call sets up the broker from run.toml. Repeat a site's name to change its --keys.
    """
    if revoke:
        for name in names:
            invitations.revoke_member(directory, name)
        return printing.print_message(f"Revoked {', '.join(names)}.", as_json, revoked=names)
    paths = [invitations.invite_member(directory, directory / _RUN_FILE, name, keys) for name in names]
    message = f"Send {', '.join(map(str, paths))} privately and directly. A member that has joined needs no new copy."
    return printing.print_message(message, as_json, invitations=paths)


@app.command("join", epilog="Example: shufflefl join clinic.invitation --fingerprint HEX")
def join_federation(
    invitation: Annotated[Path | None, Argument(help="From the shuffler's operator. A site needs it once.")] = None,
    fingerprint: Annotated[
        str | None,
        Option(metavar="HEX", help="A site's, from the co-shuffler's operator; that operator's, from the analyzer's."),
    ] = None,
    keys: Annotated[
        int | None, Option(metavar="N", help="A site's total of keys. Default: its current keys, or the invitation's.")
    ] = None,
    directory: _Directory = Path(),
    as_json: options.Json = False,
) -> None:
    """Join as an operator, or enrol a site in the current run.

    A site sees the run's terms, and spends nothing until its client starts.
    """
    fingerprint = fingerprint and "".join(fingerprint.lower().split())
    membership = sites.create_membership(directory, invitation) if invitation else load_membership(directory)
    if (role := membership.ticket.role).is_worker:
        fingerprint = operators.join_as_operator(directory, membership, fingerprint)
        recipient = "each site" if role is Role.COSHUFFLER else "the co-shuffler's operator"
        message = (
            f"Joined as the {role}. Give {recipient} this fingerprint directly, from fingerprint.txt: {fingerprint}"
        )
        return printing.print_message(message, as_json, role=role, fingerprint=fingerprint)
    membership = membership.model_copy(update={"fingerprint": fingerprint or membership.fingerprint})
    run = sites.join_next_run(directory, membership, keys)
    return printing.print_result(planning.describe_terms(run, directory / Role.CLIENT), render_terms, as_json)


@app.command("registrar", epilog="Example: shufflefl registrar")
def run_registrar(directory: _Directory = Path()) -> None:
    """Run an operator's registrar, which `up` also starts."""
    registrar.run_registrar(directory)


def enter_next_run(directory: Path, *, has_terms: bool, as_json: bool) -> None:
    """Make, sign or enrol in the next run, according to the role of `directory`, and stop the last run's programs."""
    membership = load_membership(directory)
    if (role := membership.ticket.role) is Role.CLIENT:
        if not has_terms:
            raise UserError("a site accepts a run with --data and --epsilon; `shufflefl join` only shows its terms")
        run = sites.join_next_run(directory, membership)
        stop_programs(directory)
    elif role is Role.SHUFFLER:
        run = operators.create_next_run(directory, membership, directory / _RUN_FILE)
        if not (directory / "broker" / NODE_FILE).exists():
            printing.print_warning(f"Import {directory / 'broker/definitions.json'} into your cluster again.")
    else:
        run = operators.sign_next_run(directory, membership)
    if not as_json:
        terms = planning.describe_terms(run, None if role.is_worker else directory / role)
        printing.print_result(terms, render_terms, as_json)
