"""One method's run on one data partition, with a simulation's training but no keys, ledgers or broker."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from shufflefl_mq.aggregation.extra_rounds import ExtraRound, gather_mean, spread_vectors
from shufflefl_mq.aggregation.mean_residual import add_mean_residual
from shufflefl_mq.aggregation.model_update import Float32Array, ModelUpdateDecoder, ModelUpdateEncoder
from shufflefl_mq.config.run_file import PacingSettings, RunFile, build_run
from shufflefl_mq.evaluation.client_scores import SimulationScores, compute_mean_score, evaluate_run
from shufflefl_mq.evaluation.population import Population
from shufflefl_mq.parties.analyzer import optimiser
from shufflefl_mq.parties.analyzer.adaptive.server_optimiser import AdaptiveServerOptimiser
from shufflefl_mq.parties.analyzer.table_metadata import build_metadata
from shufflefl_mq.parties.client.reporter import encode_statistics
from shufflefl_mq.privacy.slices import iter_slices
from shufflefl_mq.protocol.keys import Identity
from shufflefl_mq.protocol.layout import Weights
from shufflefl_mq.protocol.messages.models import ModelScales, RoundKind
from shufflefl_mq.protocol.messages.quantisation import dequantise_weights, quantise_weights
from shufflefl_mq.protocol.rounds import check_report_capacity, select_round_robin_cohort
from shufflefl_mq.protocol.run import Run
from shufflefl_mq.protocol.table_metadata import apply_metadata
from shufflefl_mq.simulation.comparison.methods import Method, NoisyMean, create_noisy_mean
from shufflefl_mq.simulation.comparison.results import Row
from shufflefl_mq.simulation.site_results import create_simulation_trainer
from shufflefl_mq.tasks.experiment import Experiment


class MethodRun:
    """Trains and scores one method."""

    def __init__(self, experiment: Experiment, population: Population, *, device: str = "cpu") -> None:
        experiment = experiment.with_client_count(len(population.datasets))
        self._experiment, self._population, self._device = experiment, population, device
        self._task = experiment.task
        self._trainer = create_simulation_trainer(experiment, population, device)
        self._states: list[bytes | None] = [None] * len(population.datasets)

    def train_model(self, method: Method, seed: int, on_round: Callable[[], None] = lambda: None) -> Weights:
        """Train and return the final global weights. `seed` fixes a baseline's noise, never that of "shuffle"."""
        experiment, client_range = self._experiment, range(len(self._states))
        settings, run = experiment.settings, self._build_run(method)
        policy, server_optimiser = run.policy, AdaptiveServerOptimiser(run)
        check_report_capacity(len(client_range), policy, run.statistics_rounds + settings.rounds)
        noisy_mean = create_noisy_mean(method, policy, seed)
        extra_rounds = self._fit_encoding(run, noisy_mean)
        state = server_optimiser.create_state(experiment.initial_weights)
        published = experiment.initial_weights
        for version in range(settings.rounds):
            clients = select_round_robin_cohort(client_range, policy.cohort, version)
            blocks = self._train_clients(run, clients, published, server_optimiser.get_scales(state), version)
            update = ModelUpdateDecoder(policy, version).decode(*noisy_mean(clients, blocks))
            server_optimiser.apply_round(state, update, participation_rate=1, round_number=version + 1)
            encoded = quantise_weights(state["weights"], server_optimiser.get_quantisation_step(state))
            published = dequantise_weights(np.frombuffer(encoded, np.uint8).copy(), len(published))
            on_round()
        self._bind_metadata(run, build_metadata(run, extra_rounds, state))
        return optimiser.get_published_weights(settings.optimiser, state, final=True)

    def evaluate_model(self, weights: Weights, *, fine_tune: bool = True) -> SimulationScores:
        """Score `weights` and the personal models. Without `fine_tune`, each personal model is the global one."""
        clients = range(len(self._states))
        states = self._trainer.personalise(weights, clients, self._states) if fine_tune else [b""] * len(clients)
        return self._compute_scores(weights, states.__getitem__, local_only_steps=0)

    def evaluate_local_only(self) -> SimulationScores:
        """Score local-only training. The other scores in the result are meaningless."""
        run = self._build_run("none")
        self._fit_encoding(run, create_noisy_mean("none", run.policy, 0))
        steps = self._experiment.settings.training.alone_steps
        return self._compute_scores(self._experiment.initial_weights, lambda _: None, local_only_steps=steps)

    def _build_run(self, method: Method) -> Run:
        settings, layout = self._experiment.settings, self._experiment.layout
        if method != "shuffle" and settings.privacy.mechanism == "bits":  # A sketch would only weaken a baseline.
            privacy = settings.privacy.model_copy(update={"sketch_length": "off"})
            settings = settings.model_copy(update={"privacy": privacy})
        keys = {role: Identity().public_key for role in settings.worker_roles}
        synchronous = settings.model_copy(update={"pacing": PacingSettings(max_staleness=0)})
        return build_run(synchronous, layout, population=len(self._states), public_keys=keys)

    def _fit_encoding(self, run: Run, noisy_mean: NoisyMean) -> list[ExtraRound]:
        """Run and return a table's statistics rounds."""
        extra_rounds: list[ExtraRound] = []
        for version in range(run.statistics_rounds):
            clients = select_round_robin_cohort(range(len(self._states)), run.policy.cohort, version)
            encode = partial(encode_statistics, run, self._trainer, build_metadata(run, extra_rounds), version)
            blocks = (clients[block] for block in iter_slices(len(clients), self._trainer.batch_size))
            vectors = ((block, spread_vectors(encode(block), run.policy.vector_length)) for block in blocks)
            mean, stddev = noisy_mean(clients, vectors)
            extra_rounds.append(ExtraRound(RoundKind.STATISTICS, len(clients), stddev, gather_mean(mean)))
        self._bind_metadata(run, build_metadata(run, extra_rounds))
        return extra_rounds

    def _bind_metadata(self, run: Run, metadata: bytes) -> None:
        table = apply_metadata(run.table, metadata)
        self._task = self._task.bind_table(table)
        self._trainer.bind_table(table)

    def _compute_scores(
        self, weights: Weights, get_state: Callable[[int], bytes | None], *, local_only_steps: int
    ) -> SimulationScores:
        training = self._experiment.settings.training.model_copy(update={"alone_steps": local_only_steps})
        return evaluate_run(self._task, self._population, training, weights, get_state, device=self._device)

    def _train_clients(
        self, run: Run, clients: Sequence[int], weights: Weights, scales: ModelScales, version: int
    ) -> Iterator[tuple[Sequence[int], Float32Array]]:
        encoder = ModelUpdateEncoder(run.policy, scales, version, run.layout)
        for block_slice in iter_slices(len(clients), self._trainer.batch_size):
            block = clients[block_slice]
            result = self._trainer.train(weights, block, [self._states[client] for client in block], encoder)
            for client, state in zip(block, result.states, strict=True):
                self._states[client] = state
            vectors = encoder.encode(result)
            add_mean_residual(run, scales, vectors, result.get_last_values())
            yield block, vectors


@dataclass(frozen=True, eq=False)
class SeedTrials:
    """Runs any method at any epsilon on one seed's data partition."""

    experiment: Experiment
    at_epsilon: Mapping[float, RunFile]
    population: Population
    device: str
    seed: int

    def __call__(self, method: Method, budget: float | None, on_round: Callable[[], None] = lambda: None) -> Row:
        settings = self.at_epsilon[budget or max(self.at_epsilon)]
        settings = settings.model_copy(update={"table": self.experiment.settings.table})
        experiment = replace(self.experiment, settings=settings).with_site_collusion()
        # On a worker that cannot read the samples, training would only log a warning and give a wrong score.
        create_simulation_trainer(experiment, self.population, self.device).validate_data()
        trial = MethodRun(experiment, self.population, device=self.device)
        if method == "alone":
            global_score, personal = None, compute_mean_score(trial.evaluate_local_only().local_only_by_client)
        else:
            scores = trial.evaluate_model(trial.train_model(method, self.seed, on_round))
            global_score = compute_mean_score(scores.global_accuracy)
            personal = compute_mean_score(scores.personal_by_client)
        return {"method": method, "epsilon": budget, "seed": self.seed, "global": global_score, "personal": personal}
