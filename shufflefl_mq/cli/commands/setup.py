"""Commands that set a run up: `keygen`, `init`, `enroll`, `revoke` and `renew`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from shufflefl_mq.cli import options
from shufflefl_mq.protocol.roles import Role
lazy from shufflefl_mq.cli import printing
lazy from shufflefl_mq.cli.rendering.terms import render_plan
lazy from shufflefl_mq.config.run_file import UserSettings
lazy from shufflefl_mq.deployment import enrolment, keygen, planning, renewal, run_creation
lazy from shufflefl_mq.deployment.processes import DEPLOY_DIRECTORY
lazy from shufflefl_mq.parties.runtime.party_files import INVITATION_FILE, PUBLIC_KEY_FILE
lazy from shufflefl_mq.storage.model_files import INITIAL_MODEL_FILE

app = typer.Typer()


@app.command("keygen", epilog="Example: shufflefl keygen client --state alice")
def generate_party_keys(
    role: Annotated[Role, Argument(help="shuffler, coshuffler, analyzer or client.")],
    state: Annotated[Path | None, Option(metavar="DIR", help="The new state directory. Default: ./ROLE.")] = None,
    count: Annotated[int, Option(metavar="N", help="The number of client keys.")] = 1,
    as_json: options.Json = False,
) -> None:
    """Make a party's key and state directory."""
    directory = state or Path(role)
    keygen.create_party(role, directory, keygen.generate_keys(role, count))
    public_key_file = directory / PUBLIC_KEY_FILE
    printing.print_message(
        f"Hand over {public_key_file}. Everything else in {directory} stays with you.",
        as_json,
        public_key=public_key_file,
        count=count,
    )


@app.command(
    "init", epilog="Example: shufflefl init --coshuffler coshuffler.key --analyzer analyzer.key north.key south.key"
)
def initialise_run(
    site_key_files: Annotated[
        list[Path] | None,
        Argument(metavar="[KEY_FILE]...", help="The clients' key files, to count the clients from."),
    ] = None,
    config: Annotated[Path, Option(metavar="FILE", help="The run file.")] = Path("run.toml"),
    shuffler: Annotated[Path | None, Option(metavar="FILE", help="Default: DIR/shuffler/public.key.")] = None,
    coshuffler: Annotated[Path | None, Option(metavar="FILE", help="Default: DIR/coshuffler/public.key.")] = None,
    analyzer: Annotated[Path | None, Option(metavar="FILE", help="Default: DIR/analyzer/public.key.")] = None,
    directory: Annotated[Path, Option("--dir", metavar="DIR", help="Where to write the run.")] = Path(),
    as_json: options.Json = False,
) -> None:
    """Write a run file, then make a run from it.

    Without a run file, writes one to edit. With one, makes the run for the workers' public keys.
    """
    if not config.exists():
        config.write_text((DEPLOY_DIRECTORY / "run.toml").read_text())
        return printing.print_message(
            f"Wrote {config}. Edit it, then run init again to make the run.", as_json, run_file=config
        )
    key_files = {Role.SHUFFLER: shuffler, Role.COSHUFFLER: coshuffler, Role.ANALYZER: analyzer}
    run = run_creation.create_run(UserSettings(config), directory, key_files, site_key_files or [])
    printing.print_result(
        planning.describe_run(run) | {"run": run.name} | run.pacing.model_dump(), render_plan, as_json
    )
    files = [
        *(directory / role / INVITATION_FILE for role in run.workers),
        directory / Role.ANALYZER / INITIAL_MODEL_FILE,
    ]
    printing.print_warning(
        f"Made run {run.name}, at {run.pacing.round_seconds:g} s a round. Hand {', '.join(map(str, files))} "
        f"and {directory / 'broker'} to their operators, who should take no other file."
    )
    return None


@app.command("enroll", epilog="Example: shufflefl enroll alice.key bob.key")
def enroll_clients(
    key_files: Annotated[list[Path], Argument(metavar="KEYFILE...", help="Clients' public.key files, under any name.")],
    state: options.StateDirectory = Path("shuffler"),
    analyzer: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="The analyzer's key, from its owner. Default: analyzer/public.key beside the state."
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Enroll clients' keys in a shuffler's registry.

    The shuffler writes each key file's invitation. The co-shuffler (--state coshuffler) checks the analyzer's key,
    and writes each one's confirmation.
    """
    new_key_count, written = enrolment.enroll_clients(state, key_files, analyzer)
    kind = written[0].name.split(".")[-2]
    location = written[0] if len(written) == 1 else f"the {kind} beside each of the {len(written)} key files"
    message = f"New keys enrolled: {new_key_count}. The owner keeps {location} as {kind}.toml in their state directory."
    printing.print_message(message, as_json, enrolled=new_key_count, **{f"{kind}s": written})


@app.command("revoke", epilog="Example: shufflefl revoke alice.key")
def revoke_keys(
    key: Annotated[str, Argument(help="A file of public keys, or one key's hex digits.")],
    state: options.StateDirectory = Path("shuffler"),
    as_json: options.Json = False,
) -> None:
    """Reject a client's reports permanently."""
    count = enrolment.revoke_keys(state, key)
    printing.print_message(f"Keys revoked: {count}.", as_json, revoked=count)


@app.command("renew", epilog="Example: shufflefl revoke mallory.key && shufflefl renew")
def renew_credentials(
    key_files: Annotated[
        list[Path] | None,
        Argument(metavar="[KEYFILE]...", help="Clients' key files. Default: DIR/*.key and DIR/*/public.key."),
    ] = None,
    directory: options.RunDirectory = None,
    certificates: Annotated[bool, Option("--certificates", help="Also replace the broker's certificates.")] = False,
    host: Annotated[str | None, Option(metavar="NAME", help="The private node's new host name.")] = None,
    port: Annotated[int | None, Option(metavar="N", help="The private node's new port.")] = None,
    urls: Annotated[
        list[str] | None,
        Option("--url", metavar="URL", help="Move to your own cluster. Repeat for each node."),
    ] = None,
    ca_file: Annotated[
        str | None, Option(metavar="FILE", help="The authority that signed your cluster's certificates.")
    ] = None,
    system_ca: Annotated[bool, Option("--system-ca", help="Your cluster has a publicly trusted certificate.")] = False,
    as_json: options.Json = False,
) -> None:
    """Replace the clients' broker login, and invite again all who are not revoked.

    With new certificates or a new address, the workers get new invitations too. The run and all budgets stay.
    """
    flags = {"host": host, "port": port, "urls": urls, "ca_file": ca_file, "system_ca": system_ca, "tls": certificates}
    changes = options.drop_unset_options(flags)
    result = renewal.renew_credentials(options.resolve_run_directory(directory), key_files or (), changes)
    lines = [
        f"New invitations: {len(result.invitations)}, each where `init` or `enroll` wrote the last. "
        "Its owner keeps it as invitation.toml, and a running party reloads it.",
        result.revoked and f"Key files left out as revoked: {len(result.revoked)}.",
        result.uninvited and f"Keys in none of the files: {result.uninvited}. `enroll` writes their invitations.",
        result.next_step,
    ]
    printing.print_message("\n".join(str(line) for line in lines if line), as_json, **asdict(result))
