"""`init`: a run from a run file and the workers' public keys."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from shufflefl_mq.config.run_file import RunFile, UserSettings, build_run, create_run_policy
from shufflefl_mq.deployment.broker.provision import provision_broker
from shufflefl_mq.deployment.enrolment import RoleCredentials, write_worker_invitations
from shufflefl_mq.errors import UserError
from shufflefl_mq.figures import format_epsilon
from shufflefl_mq.parties.runtime.party_files import INVITATION_FILE, PUBLIC_KEY_FILE, read_public_keys
from shufflefl_mq.parties.shuffler.store import ShufflerStore
from shufflefl_mq.privacy.mechanisms.registry import get_accountant
from shufflefl_mq.privacy.policy import Policy
from shufflefl_mq.protocol.layout import Weights, count_parameters
from shufflefl_mq.protocol.roles import WORKERS, Role
from shufflefl_mq.protocol.run import Run
from shufflefl_mq.storage.model_files import INITIAL_MODEL_FILE, Arrays, write_weights
from shufflefl_mq.storage.store import STATE_FILE, read_role
from shufflefl_mq.transport.topology import Topology
lazy from shufflefl_mq.evaluation.population import create_population
lazy from shufflefl_mq.tasks.experiment import Experiment
lazy from shufflefl_mq.training.frozen import collect_base_tensors, compute_frozen_sketch
lazy from shufflefl_mq.training.trainer import Trainer

_TIMED_CLIENT_COUNT = 5
# At most a third of one core's throughput on a table's linear model, so one site could hold every client.
_TABLE_REPORTS_PER_SECOND = 1000


def create_run(
    user_settings: UserSettings,
    run_directory: Path,
    key_files: Mapping[Role, Path | None],
    client_key_files: Sequence[Path] = (),
    *,
    provision: Callable[[Topology], RoleCredentials] | None = None,
) -> Run:
    """Create a run, and write the directories of its workers and, without `provision`, of a new broker."""
    paths = {role: key_files.get(role) or run_directory / role / PUBLIC_KEY_FILE for role in WORKERS}
    for role in WORKERS:
        if (path := run_directory / role / INVITATION_FILE).exists():
            raise UserError(f"{path} exists: this directory already has a run. Use another with --dir")
    # Validate the settings and keys before the slow import of torch.
    user_settings.resolve_settings()
    keys = {role: read_public_keys(paths[role], role)[0] for role in (Role.SHUFFLER, Role.ANALYZER)}
    key_groups = {frozenset(read_public_keys(path, Role.CLIENT)) for path in client_key_files}

    experiment = Experiment.from_settings(user_settings).with_site_collusion(list(map(len, key_groups)))
    client_count = _count_clients(user_settings, experiment, key_groups)
    experiment = experiment.with_client_count(client_count)
    settings = _resolve_round_seconds(user_settings, experiment, client_count)
    if not settings.privacy.trusted_shuffler:
        if settings.privacy.needs_one_shuffler or not paths[Role.COSHUFFLER].exists():
            dimensions, is_paced = count_parameters(experiment.layout), bool(settings.pacing.round_seconds)
            policy = create_run_policy(settings, dimensions=dimensions, client_count=client_count, is_paced=is_paced)
            raise UserError(_describe_single_shuffler_error(user_settings.source, policy, paths[Role.COSHUFFLER]))
        keys[Role.COSHUFFLER] = read_public_keys(paths[Role.COSHUFFLER], Role.COSHUFFLER)[0]
    elif key_files.get(Role.COSHUFFLER):
        raise UserError(f"{user_settings.source} says trusted_shuffler = true, so the run has no use for --coshuffler")
    run = build_run(settings, experiment.layout, population=client_count, public_keys=keys)
    run = run.model_copy(
        update={"frozen": compute_frozen_sketch(experiment.task), "metrics": experiment.task.metric_names}
    )
    provision = provision or partial(provision_broker, run_directory / "broker", settings.broker)
    credentials = provision(Topology.from_run(run))
    invite_workers(run_directory, run, credentials, experiment.initial_weights, collect_base_tensors(experiment.task))
    _record_run_creator(paths[Role.SHUFFLER].parent, run)
    return run


def invite_workers(
    run_directory: Path, run: Run, credentials: RoleCredentials, initial_weights: Weights, base: Arrays | None = None
) -> None:
    """Write the workers' invitations and the analyzer's initial model."""
    write_worker_invitations(run_directory, run, credentials)
    write_weights(run_directory / Role.ANALYZER / INITIAL_MODEL_FILE, run, initial_weights, base)


def _count_clients(user_settings: UserSettings, experiment: Experiment, key_groups: set[frozenset[bytes]]) -> int:
    if key_groups:
        # The run file's `clients` may reserve capacity for later clients; the task's default must not.
        return max(user_settings.resolve_settings().clients or 0, len(frozenset().union(*key_groups)))
    if experiment.settings.clients is None:
        raise UserError(f"{user_settings.source}: clients: set the number of clients, or give init their key files")
    return experiment.settings.clients


def _resolve_round_seconds(user_settings: UserSettings, experiment: Experiment, client_count: int) -> RunFile:
    settings = experiment.settings
    if settings.pacing.round_seconds is not None:
        return settings
    if user_settings.resolve_settings().table is None:
        seconds = _estimate_round_seconds(experiment, user_settings.source)
    else:
        seconds = math.ceil(client_count / _TABLE_REPORTS_PER_SECOND)
    return settings.model_copy(update={"pacing": settings.pacing.model_copy(update={"round_seconds": seconds})})


def _record_run_creator(directory: Path, run: Run) -> None:
    """Record that the shuffler's operator created `run`, so `enroll` need not check the analyzer's key."""
    if (directory / STATE_FILE).exists() and read_role(directory) is Role.SHUFFLER:
        with ShufflerStore(directory, lock=False) as store:
            store.created_run_digest = run.digest


def _describe_single_shuffler_error(source: str, policy: Policy, coshuffler_key: Path) -> str:
    max_budget = get_accountant(policy).get_level_budgets()[-1]
    if policy.needs_one_shuffler:
        cause = f"{source}: this mechanism or batch_form works with one shuffler only."
    else:
        cause = (
            f"there is no {coshuffler_key}. Have a third operator run `shufflefl keygen coshuffler`, "
            "and name its public.key with --coshuffler."
        )
    return (
        f"{cause} One shuffler alone reads every report: against it, a budget of {format_epsilon(max_budget.epsilon)} "
        f"is an epsilon of {format_epsilon(max_budget.local_epsilon)} (local_epsilon). "
        "To accept that, set trusted_shuffler = true under [privacy]"
    )


def _estimate_round_seconds(experiment: Experiment, source: str) -> float:
    """Return four times the median training time on this machine, rounded up to an integer."""
    if experiment.task.data is None:
        raise UserError(f"{source}: pacing.round_seconds: set it to four times a client's typical training time")
    datasets = create_population(experiment.task, None, seed=0).datasets[:_TIMED_CLIENT_COUNT]
    trainer = Trainer(experiment.task, datasets, experiment.settings.training, isolates_clients=False)
    seconds = []
    for client in range(len(datasets)):
        start_time = time.perf_counter()
        trainer.train(experiment.initial_weights, [client], [None])
        seconds.append(time.perf_counter() - start_time)
    return math.ceil(4 * statistics.median(seconds))
