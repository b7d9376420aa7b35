"""A run with all parties under one directory, as in a simulation or a load test."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from shufflefl_mq.config.run_file import RunFile, build_run
from shufflefl_mq.deployment.enrolment import enroll_clients
from shufflefl_mq.deployment.keygen import create_party, generate_keys
from shufflefl_mq.errors import UserError
from shufflefl_mq.parties.runtime.party_files import PUBLIC_KEY_FILE
from shufflefl_mq.protocol.keys import Identity
from shufflefl_mq.protocol.layout import Layout
from shufflefl_mq.protocol.roles import Role
from shufflefl_mq.protocol.run import Run


@contextmanager
def open_run_directory(output_directory: Path | str | None) -> Iterator[Path]:
    """Yield `output_directory`, which must be empty or absent, or a temporary directory if it is None."""
    if output_directory is None:
        with tempfile.TemporaryDirectory(prefix="shufflefl-") as name:
            yield Path(name)
        return
    directory = Path(output_directory)
    if directory.exists() and any(directory.iterdir()):
        raise UserError(f"{directory} is not empty; a new run needs a new directory")
    directory.mkdir(parents=True, exist_ok=True)
    yield directory


def get_client_directory(root: Path, index: int) -> Path:
    """Return the state directory of client pool `index`."""
    return root / (f"{Role.CLIENT}-{index}" if index else Role.CLIENT)


def make_local_run(root: Path, settings: RunFile, layout: Layout, group_sizes: Sequence[int]) -> Run:
    """Create the run and every party's keys. Write nothing if `settings` is invalid."""
    workers = {role: Identity() for role in settings.worker_roles}
    keys = {role: identity.public_key for role, identity in workers.items()}
    run = build_run(settings, layout, population=sum(group_sizes), public_keys=keys)
    for role, identity in workers.items():
        create_party(role, root / role, [identity])
    for index, size in enumerate(group_sizes):
        create_party(Role.CLIENT, get_client_directory(root, index), generate_keys(Role.CLIENT, size))
    return run


def enroll_with_shufflers(root: Path, run: Run, client_directories: Sequence[Path]) -> None:
    """Enrol the clients with each shuffler. Group sizes are not checked, since one user holds every key."""
    key_files = [directory / PUBLIC_KEY_FILE for directory in client_directories]
    for role in run.workers:
        if role is not Role.ANALYZER:
            enroll_clients(root / role, key_files, check_group_sizes=False)
