"""Scores of a simulation's global, personalised and local-only models."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy.special import stdtrit
from torch import Tensor

from shufflefl_mq.evaluation.evaluator import Evaluator, RowOwners
from shufflefl_mq.evaluation.metrics import MetricInputs, PredictionBatch
from shufflefl_mq.evaluation.population import Population
from shufflefl_mq.protocol.layout import Weights
from shufflefl_mq.protocol.settings import TrainingSettings
from shufflefl_mq.training.data.batch import Batch
from shufflefl_mq.training.data.partition import ClassProportions
from shufflefl_mq.training.model import create_initial_weights
from shufflefl_mq.training.task import Task
from shufflefl_mq.training.trainer import Trainer

# Each client is scored on one fold of the test set, so the cost does not grow as clients times samples.
_FOLD_SAMPLES = 1000
_JACKKNIFE_GROUPS = 10

type _Fold = list[tuple[Batch, float]]
type IndexedStates = Iterable[tuple[int, bytes]]
"""Client indices with their states. A client that is absent is scored with the shared weights."""


class ScoreEstimate(NamedTuple):
    """A score, and the half-width of its 95% confidence interval over the choice of people. Either may be NaN."""

    value: float = math.nan
    margin: float = math.nan


@dataclass(frozen=True)
class ClientScores:
    """The scores of one model per client: all `metrics` overall, and the primary metric by group and by client."""

    metrics: dict[str, float]
    by_group: dict[Hashable, ScoreEstimate]
    by_client: NDArray[np.float64]
    """Real users have their group's score, since one or two rows have no AUC."""


@dataclass(frozen=True)
class SimulationScores:
    """The scores of a simulation, with the primary metric first. A value that cannot be computed is NaN."""

    metrics: dict[str, float]
    """Of the global model, on the test set."""
    baseline_metrics: dict[str, float]
    """Of the best constant output."""
    global_scores: ClientScores
    personal_scores: ClientScores
    local_only_scores: ClientScores

    @property
    def primary_metric(self) -> str:
        """The name of the task's first metric."""
        return next(iter(self.metrics))

    @property
    def global_accuracy(self) -> float:
        """The global model's primary metric."""
        return self.metrics[self.primary_metric]

    @property
    def personal_by_client(self) -> NDArray[np.float64]:
        """The primary metric of each personalised model."""
        return self.personal_scores.by_client

    @property
    def local_only_by_client(self) -> NDArray[np.float64]:
        """The primary metric of each local-only model."""
        return self.local_only_scores.by_client


def compute_mean_score(scores: ArrayLike) -> float | None:
    """Return the mean of the `scores` that are not NaN, or None if all are."""
    values = np.asarray(scores, np.float64)
    return None if np.isnan(values).all() else float(np.nanmean(values))


def create_evaluator(task: Task, population: Population, device: str = "cpu") -> Evaluator:
    """Create the global model's evaluator. Call it before training, to reject invalid samples or metrics early."""
    is_by_user = population.all_held_out is population.test_dataset
    evaluator = Evaluator(task, population.test_dataset, device, population.owners if is_by_user else None)
    if population.all_held_out and not is_by_user:
        evaluator.validate_dataset(population.all_held_out)
    return evaluator


def evaluate_run(
    task: Task,
    population: Population,
    settings: TrainingSettings,
    weights: Weights,
    get_state: Callable[[int], bytes | None],
    *,
    device: str = "cpu",
    groups: Sequence[Hashable] | None = None,
) -> SimulationScores:
    """Score a finished simulation. A client without a state is scored with the global model.

    `groups` has a key for each client, such as its privacy level, for `ClientScores.by_group`.
    """
    evaluator, owners = create_evaluator(task, population, device), population.owners
    metrics, baseline = evaluator.evaluate_weights(weights), evaluator.evaluate_constant_baseline()
    clients = list(range(len(population.datasets)))
    groups = [None] * len(clients) if groups is None else groups
    unscored = ClientScores(dict.fromkeys(metrics, math.nan), {}, np.full(len(clients), np.nan))
    if owners is None:
        folds = _make_folds(evaluator, len(clients))
        evaluate_models = partial(_evaluate_on_folds, evaluator, groups, folds, population.class_proportions)
    else:
        if not (clients := np.intersect1d(owners.indices, clients).tolist()):
            return SimulationScores(metrics, baseline, unscored, unscored, unscored)
        if population.all_held_out and population.all_held_out is not population.test_dataset:
            evaluator = Evaluator(task, population.all_held_out, device, owners)
        evaluate_models = partial(_evaluate_users, evaluator, groups, owners)

    global_scores, local_only_scores = evaluate_models(weights, ()), unscored
    personal_scores = evaluate_models(weights, ((client, state) for client in clients if (state := get_state(client))))
    if settings.alone_steps:
        trainer = Trainer(task, population.datasets, settings, device=device, isolates_clients=False)
        initial_weights = create_initial_weights(task)
        local_only_scores = evaluate_models(initial_weights, _train_local_only(trainer, clients, initial_weights))
    return SimulationScores(metrics, baseline, global_scores, personal_scores, local_only_scores)


def estimate_score(evaluator: Evaluator, owners: RowOwners) -> ScoreEstimate:
    """Estimate the primary metric of the model loaded in `evaluator`, whose rows belong to `owners`."""
    subsamples = owners.indices % _JACKKNIFE_GROUPS
    batches = (evaluator.make_batches(np.flatnonzero(subsamples == index)) for index in np.unique(subsamples))
    return _estimate_by_jackknife(evaluator, list(map(evaluator.extract_inputs, batches)))


def _estimate_by_jackknife(evaluator: Evaluator, subsamples: list[list[MetricInputs]]) -> ScoreEstimate:
    """Apply the delete-a-group jackknife (Kott, 2001) to `subsamples`, which hold disjoint sets of people."""

    def compute_score(selected: list[list[MetricInputs]]) -> float:
        return evaluator.scorer.compute_metrics([*chain(*selected)])[evaluator.primary_metric]

    count = len(subsamples)
    replicates = [compute_score(subsamples[:index] + subsamples[index + 1 :]) for index in range(count)]
    return ScoreEstimate(compute_score(subsamples), _compute_margin(math.sqrt((count - 1) * np.var(replicates)), count))


def _compute_margin(standard_error: float, sample_count: int) -> float:
    return float(stdtrit(sample_count - 1, 0.975)) * standard_error


def _evaluate_users(
    evaluator: Evaluator, groups: Sequence[Hashable], owners: RowOwners, weights: Weights, states: IndexedStates
) -> ClientScores:
    """Score real users on their own held-out rows, pooled and weighted as for the global model."""
    inputs_by_client, people_by_group = {}, defaultdict(list)
    for client, state in states:
        evaluator.load_client_state(state)
        rows = np.arange(*owners.indices.searchsorted([client, client + 1]))
        inputs_by_client[client] = evaluator.extract_inputs(evaluator.make_batches(rows))
    evaluator.load_global_weights(weights)

    def extract_inputs(people: list[int]) -> list[MetricInputs]:
        rows = np.flatnonzero(np.isin(owners.indices, [person for person in people if person not in inputs_by_client]))
        personal = [batch for person in people for batch in inputs_by_client.get(person, ())]
        return personal + evaluator.extract_inputs(evaluator.make_batches(rows))

    for person in np.unique(owners.indices).tolist():
        # People who do not train are spread over the groups as clients are.
        people_by_group[groups[person % len(groups)]].append(person)
    subsamples = {
        group: [extract_inputs(people[index::_JACKKNIFE_GROUPS]) for index in range(len(people))[:_JACKKNIFE_GROUPS]]
        for group, people in people_by_group.items()
    }
    metrics = evaluator.scorer.compute_metrics([*chain(*chain(*subsamples.values()))])
    if len(set(groups)) == 1:
        by_group = {groups[0]: ScoreEstimate(metrics[evaluator.primary_metric])}
    else:
        by_group = {group: _estimate_by_jackknife(evaluator, inputs) for group, inputs in subsamples.items()}
    values = [by_group.get(group, ScoreEstimate()).value for group in groups]
    return ClientScores(metrics, by_group, np.where(np.isin(range(len(groups)), owners.indices), values, np.nan))


def _make_folds(evaluator: Evaluator, client_count: int) -> list[_Fold]:
    rows = np.arange(len(evaluator.samples))
    batches = [batch for batch, _ in evaluator.make_batches(rows)]
    if all(batch.targets.numel() == batch.row_count for batch in batches):
        # Round-robin assignment in the order of the targets stratifies the folds.
        rows = torch.cat([batch.targets.flatten() for batch in batches]).argsort(stable=True).cpu().numpy()
    # Every fold has a client, so that together they are scored on the whole test set.
    count = min(max(len(rows) // _FOLD_SAMPLES, 1), client_count)
    return [evaluator.make_batches(rows[fold::count]) for fold in range(count)]


def _evaluate_on_folds(
    evaluator: Evaluator,
    groups: Sequence[Hashable],
    folds: list[_Fold],
    proportions: ClassProportions | None,
    weights: Weights,
    states: IndexedStates,
) -> ClientScores:
    """Score each synthetic client on one fold of the test set, resampled to its class proportions if it has any."""
    scorer, cache, scores = evaluator.scorer, dict[Hashable, Any](), {}
    # One offset for each client, so that all of its models are scored on the same rows.
    offsets = np.random.default_rng(0).random(len(groups))

    def evaluate_client(client: int, model_key: Hashable) -> dict[str, float]:
        # Consecutive clients share a fold, which then stays in the cache.
        index = client * len(folds) // len(groups)
        fold, key = folds[index], (index, model_key)
        if proportions is None:
            if key not in cache:  # Most IID clients keep the global model, and so have one score.
                cache[key] = scorer.compute_metrics(evaluator.extract_inputs(fold))
            return dict(cache[key])
        if key not in cache:
            cache.clear()
            cache[key] = torch.cat([evaluator.compute_outputs(batch) for batch, _ in fold])
        targets = torch.cat([batch.targets for batch, _ in fold])
        if (rows := _resample_rows(targets, proportions, client, offsets[client])) is None:
            return scorer.compute_metrics([])
        predictions = PredictionBatch.from_outputs(scorer.loss, cache[key][rows], targets[rows])
        return scorer.compute_metrics([scorer.extract_inputs(predictions)])

    for client, state in states:
        evaluator.load_client_state(state)
        scores[client] = evaluate_client(client, hash(state))
    evaluator.load_global_weights(weights)
    rows = [scores.get(client) or evaluate_client(client, None) for client in range(len(groups))]
    columns = {name: np.array([row[name] for row in rows]) for name in scorer.metrics}
    by_client, by_group = columns[evaluator.primary_metric], {}
    for key in set(groups):
        if len(values := by_client[np.array([group == key for group in groups]) & np.isfinite(by_client)]):
            standard_error = values.std() / math.sqrt(max(len(values) - 1, 1))
            by_group[key] = ScoreEstimate(float(values.mean()), _compute_margin(standard_error, len(values)))
    means = {name: compute_mean_score(values) for name, values in columns.items()}
    metrics = {name: math.nan if mean is None else mean for name, mean in means.items()}
    return ClientScores(metrics, by_group, by_client)


def _resample_rows(targets: Tensor, proportions: ClassProportions, client: int, offset: float) -> Tensor | None:
    """Sample rows systematically from `offset`, with replacement, in the class proportions of `client`.

    The frequencies of its training labels would bias its score upward.
    """
    labels, inverse, counts = np.unique(targets.cpu().double().numpy().ravel(), return_inverse=True, return_counts=True)
    indices = np.searchsorted(proportions.classes, labels).clip(max=len(proportions.classes) - 1)
    weights = (proportions.probabilities[client, indices] * (proportions.classes[indices] == labels) / counts)[inverse]
    if not weights.any():
        return None
    points = (np.arange(_FOLD_SAMPLES) + offset) * (weights.sum() / _FOLD_SAMPLES)
    return torch.from_numpy(np.searchsorted(weights.cumsum(), points).clip(max=len(weights) - 1))


def _train_local_only(trainer: Trainer, clients: list[int], initial_weights: Weights) -> IndexedStates:
    for chunk in batched(clients, trainer.batch_size, strict=False):
        states = trainer.personalise(initial_weights, chunk, [None] * len(chunk), local_only=True)
        yield from ((client, state) for client, state in zip(chunk, states, strict=True) if state)
