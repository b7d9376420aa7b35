"""The digits demo, deployed by the same steps that operators run."""

from pathlib import Path

from shufflefl_mq.config.run_file import UserSettings
from shufflefl_mq.deployment.keygen import create_party, generate_keys
from shufflefl_mq.deployment.local_run import enroll_with_shufflers, open_run_directory
from shufflefl_mq.deployment.run_creation import create_run
from shufflefl_mq.parties.runtime.party_files import INVITATION_FILE, read_invitation
from shufflefl_mq.protocol.roles import WORKERS, Role
lazy from shufflefl_mq.evaluation.population import create_population
lazy from shufflefl_mq.tasks.data_files import write_dataset
lazy from shufflefl_mq.tasks.loader import load_task

_TASK = "digits"
_RUN_FILE = f'task = "{_TASK}"\n\n[pacing]\nround_seconds = 0\n'


def prepare_demo(run_directory: Path) -> dict[str, str]:
    """Create the demo unless it exists, and return its workers' options."""
    data, holdout = run_directory.resolve() / "demo-data", run_directory.resolve() / "demo-holdout.npz"
    if not holdout.exists():
        with open_run_directory(run_directory):
            _create_demo(run_directory, data, holdout)
    levels = read_invitation(run_directory / Role.CLIENT / INVITATION_FILE).run.policy.nominal_levels
    return {"task": _TASK, "data": str(data), "holdout": str(holdout), "epsilon": ",".join(map(str, levels))}


def _create_demo(run_directory: Path, data_directory: Path, holdout_path: Path) -> None:
    (run_directory / "run.toml").write_text(_RUN_FILE)
    for role in WORKERS:
        create_party(role, run_directory / role, generate_keys(role))
    run = create_run(UserSettings(run_directory / "run.toml"), run_directory, {})
    create_party(Role.CLIENT, run_directory / Role.CLIENT, generate_keys(Role.CLIENT, run.population))
    enroll_with_shufflers(run_directory, run, [run_directory / Role.CLIENT])
    population = create_population(load_task(_TASK), run.population, seed=0)
    data_directory.mkdir()
    for index, dataset in enumerate(population.datasets):
        write_dataset(dataset, data_directory / f"{index:03}.npz")
    write_dataset(population.test_dataset, holdout_path)
