"""The `simulate` API: all roles of a deployment in one process, with real keys and stores."""

import json
import secrets
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from shufflefl_mq.aggregation.evaluation import decode_evaluation
from shufflefl_mq.config.run_file import UserSettings
from shufflefl_mq.deployment.broker.provision import open_temporary_broker
from shufflefl_mq.deployment.enrolment import enroll_keys
from shufflefl_mq.deployment.keygen import STORE_TYPES
from shufflefl_mq.deployment.local_run import make_local_run, open_run_directory
from shufflefl_mq.errors import UserError
from shufflefl_mq.evaluation.client_scores import create_evaluator, evaluate_run
from shufflefl_mq.evaluation.population import Population
from shufflefl_mq.evaluation.private import EvaluationEncoder
from shufflefl_mq.inference.export import load_global_weights
from shufflefl_mq.parties.analyzer.service import AnalyzerService
from shufflefl_mq.parties.analyzer.store import AnalyzerStore
from shufflefl_mq.parties.client.ledger.store import Ledger
from shufflefl_mq.parties.client.scheduling import Participation
from shufflefl_mq.parties.client.service import ClientPool
from shufflefl_mq.parties.coshuffler.handler import CoshufflerHandler
from shufflefl_mq.parties.coshuffler.store import CoshufflerStore
from shufflefl_mq.parties.forwarding.service import ForwardingService
from shufflefl_mq.parties.runtime.runner import gather_or_cancel, run_blocking
from shufflefl_mq.parties.runtime.subscriber import ModelSubscriber
from shufflefl_mq.parties.shuffler.handler import ShufflerHandler
from shufflefl_mq.parties.shuffler.store import ShufflerStore
from shufflefl_mq.privacy.mechanisms.registry import get_accountant
from shufflefl_mq.protocol.messages.models import GlobalModel, RoundKind
from shufflefl_mq.protocol.roles import Role
from shufflefl_mq.protocol.rounds import check_report_capacity, select_round_robin_cohort
from shufflefl_mq.protocol.run import Pacing
from shufflefl_mq.protocol.table_metadata import apply_metadata
from shufflefl_mq.simulation.advice import build_simulation_advice
from shufflefl_mq.simulation.history import HistoryRecorder, HistoryRow
from shufflefl_mq.simulation.result import PersonalStates, Result, build_result
from shufflefl_mq.simulation.site_results import create_simulation_trainer, create_task_population, evaluate_sites
from shufflefl_mq.simulation.update_monitor import UpdateMonitor
from shufflefl_mq.sites.client import assign_target_epsilons
from shufflefl_mq.storage.model_files import INITIAL_MODEL_FILE, write_client_base, write_weights
from shufflefl_mq.tasks.experiment import Experiment
from shufflefl_mq.tasks.table_task import TableTask
from shufflefl_mq.training.data.samples import count_samples
from shufflefl_mq.training.frozen import collect_base_tensors, compute_frozen_sketch
from shufflefl_mq.training.model import build_global_model
from shufflefl_mq.training.task import Task
from shufflefl_mq.transport.in_process import InProcessBroker
from shufflefl_mq.transport.interface import Transport
from shufflefl_mq.transport.rabbitmq import RabbitMQ
from shufflefl_mq.transport.topology import Topology

_SHUFFLER_TYPES = (ShufflerHandler, ShufflerStore), (CoshufflerHandler, CoshufflerStore)


def simulate(
    task: Task | str | None = None,
    *,
    clients: int | None = None,
    rounds: int | None = None,
    cohort: int | None = None,
    epsilon: float | Sequence[float] | None = None,
    preferences: Sequence[float] | None = None,
    config: Path | str | Mapping[str, Any] | UserSettings | None = None,
    broker: str | None = None,
    device: str = "cpu",
    seed: int | None = None,
    folder: Path | str | None = None,
    progress: Callable[[int, int], None] | None = None,
    on_round: Callable[[HistoryRow], object] | None = None,
) -> Result:
    """Train privately on the task's own data, and score the result.

    Args:
        task: A `Task`, or a name as for `shufflefl simulate --task`. Default: the run file's, or digits.
        clients: The number of clients. Default: 300, or one for each user.
        rounds: The number of training rounds. Default: 40.
        cohort: The number of reports per round. Default: one from every client.
        epsilon: One to three increasing whole-run privacy levels, assigned in equal fractions. Default: (2, 4, 8).
        preferences: Each client's maximum epsilon, assigned round-robin. Default: the levels.
        config: A run file's path, or a mapping with the same structure. The other arguments override it.
        broker: "private" or a RabbitMQ URL. Default: an in-process broker.
        device: The torch device for training and scoring. Noise is always sampled on the CPU.
        seed: Fixes the data partition and the initial weights, never the noise. Default: random.
        folder: A new directory that keeps the run, for `shufflefl report` and `shufflefl export`. Default: temporary.
        progress: Called with the completed and total round counts. An exception in it ends the run.
        on_round: Called after each round, on another thread, with its row of `Result.history`: a dict of
            numbers, suitable for TensorBoard or MLflow. An exception in it ends the run.
    """
    flags = {"clients": clients, "rounds": rounds, "cohort": cohort, "privacy": {"epsilon": epsilon}}
    seed = secrets.randbits(32) if seed is None else seed
    user_settings = UserSettings(config, flags | {"pacing": {"round_seconds": 0}})
    experiment = Experiment.from_settings(user_settings, task, seed=seed).with_site_collusion()
    population = create_task_population(experiment.task, experiment.settings.clients, seed=seed, device=device)
    experiment = experiment.with_client_count(len(population.datasets))
    with open_run_directory(folder) as directory, ExitStack() as stack:
        simulation = _Simulation(experiment, population, directory, preferences, device)
        if folder is not None:
            simulation.prepare_export(directory)
        topology = Topology.from_run(simulation.run)
        if broker is None:
            transports: Mapping[Role, Transport] = dict.fromkeys(STORE_TYPES, InProcessBroker(topology))
        else:
            manager = open_temporary_broker(broker, directory / "broker", experiment.settings.broker, topology)
            credentials = stack.enter_context(manager).credentials
            transports = {role: RabbitMQ(credentials[role], topology) for role in credentials}
        return simulation.run_all_roles(directory, transports, progress, on_round)


class _Simulation:
    def __init__(
        self,
        experiment: Experiment,
        population: Population,
        directory: Path,
        epsilons: Sequence[float] | None,
        device: str,
    ) -> None:
        self._experiment, self._population, self._device = experiment, population, device
        self._evaluator = create_evaluator(experiment.task, population, device)
        run = make_local_run(directory, experiment.settings, experiment.layout, [len(population.datasets)])
        accountant = get_accountant(run.policy)
        levels = [level.epsilon for level in accountant.get_level_budgets()]
        requested = [] if epsilons is None else list(epsilons)
        self._target_epsilons = assign_target_epsilons(requested or levels, len(population.datasets))
        self._budgets = list(map(accountant.select_budget, self._target_epsilons))
        self._reporting_clients = [client for client, budget in enumerate(self._budgets) if budget]
        if not self._reporting_clients:
            raise UserError("no client's preference can be met by this policy")
        check_report_capacity(
            len(self._reporting_clients), run.policy, run.statistics_rounds + run.rounds, run.evaluation
        )
        # No simulated client is late, so a round closes as soon as its scheduled clients have reported.
        min_reports = min(run.policy.cohort, len(self._reporting_clients))
        pacing = Pacing(round_seconds=0, deadline_seconds=0, min_reports=min_reports, max_staleness=0)
        self.run = run.model_copy(update={"pacing": pacing, "metrics": experiment.task.metric_names})
        self._trainer = create_simulation_trainer(experiment, population, device)
        self._trainer.validate_row_counts()
        self._trainer.warm_up(experiment.initial_weights)
        self._monitor = UpdateMonitor(self._trainer, run.policy)

    def prepare_export(self, directory: Path) -> None:
        """Store the frozen weights and buffers, which `shufflefl export` needs."""
        task, base = self._experiment.task, collect_base_tensors(self._experiment.task)
        self.run = self.run.model_copy(update={"frozen": compute_frozen_sketch(task)})
        write_weights(directory / Role.ANALYZER / INITIAL_MODEL_FILE, self.run, self._experiment.initial_weights, base)
        write_client_base(directory / Role.CLIENT, base)

    def run_all_roles(
        self,
        directory: Path,
        transports: Mapping[Role, Transport],
        progress: Callable[[int, int], None] | None,
        on_round: Callable[[HistoryRow], object] | None,
    ) -> Result:
        run, weights = self.run, self._experiment.initial_weights

        def on_model(model: GlobalModel) -> None:
            history.record_model(model)
            if progress and model.header.kind is RoundKind.TRAINING:
                progress(model.header.round_number, run.rounds)

        with ExitStack() as stack:
            ledger = stack.enter_context(Ledger(directory / Role.CLIENT))
            store = stack.enter_context(AnalyzerStore(directory / Role.ANALYZER))
            history, shufflers = HistoryRecorder(run, store, self._evaluator, on_round), []
            for handler_type, store_type in _SHUFFLER_TYPES[: 2 if run.coshuffler else 1]:
                role_store = stack.enter_context(store_type(directory / store_type.ROLE))
                enroll_keys(role_store, [ledger.get_public_keys()])
                # The clock is constant, so that a slow evaluation never reaches its timeout.
                transport = transports[store_type.ROLE]
                shufflers.append(ForwardingService(handler_type, run, role_store, transport, clock=lambda: 0.0))
            transport, scheduler = transports[Role.CLIENT], self._schedule_participations
            encoders = {RoundKind.EVALUATION: EvaluationEncoder(run, self._trainer, ledger.get_personal_states)}
            pool = ClientPool(
                run, ledger, transport, self._monitor, self._target_epsilons, scheduler=scheduler, encoders=encoders
            )
            analyzer = AnalyzerService(run, store, transports[Role.ANALYZER], lambda: weights, on_model)
            run_blocking(lambda: gather_or_cancel(pool.run(), analyzer.run(), *(role.run() for role in shufflers)))
            result = self._evaluate_run(ledger, store, history)
            store.simulation = json.dumps(result.as_dict())
            return result

    def _evaluate_run(self, ledger: Ledger, store: AnalyzerStore, history: HistoryRecorder) -> Result:
        run, task, population, device = self.run, self._experiment.task, self._population, self._device
        task = task.bind_table(apply_metadata(run.table, store.metadata))
        weights, budgets, trainer, monitor = load_global_weights(store), self._budgets, self._trainer, self._monitor
        states = PersonalStates(ledger.get_personal_states([client])[0] for client in range(len(budgets)))
        groups = [budget and budget.level for budget in budgets]
        scores = evaluate_run(task, population, run.training, weights, states.__getitem__, device=device, groups=groups)
        rows, model = history.build_rows(), build_global_model(task, weights)
        unscaled_samples = None if isinstance(task, TableTask) else self._evaluator.samples
        advice = build_simulation_advice(run, store.get_history(), scores, trainer, unscaled_samples)
        sites = evaluate_sites(task, population, weights, run.training, device)
        result = build_result(run, population, rows, scores, budgets, trainer, monitor, model, states, advice, sites)
        evaluation = decode_evaluation(run, store.get_extra_rounds())
        return replace(result, evaluation=evaluation.metrics, calibration=evaluation.calibration)

    async def _schedule_participations(
        self, subscriber: ModelSubscriber, _clients: Sequence[int]
    ) -> AsyncGenerator[Participation]:
        """Schedule each model's cohort round-robin, without a clock."""
        sizes = list(map(count_samples, self._population.datasets))
        while True:
            model = await subscriber.receive_model()
            self._monitor.begin_round(model.scales.clip_norm)
            due = select_round_robin_cohort(self._reporting_clients, self.run.policy.cohort, model.header.version)
            # Similar sizes batch efficiently. A deployed pool must not sort like this, since the order leaks sizes.
            yield Participation(model, sorted(due, key=sizes.__getitem__))
