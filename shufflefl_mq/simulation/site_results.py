"""Setting up a simulation's population and trainer, and scoring each site of a table."""

from collections.abc import Iterator
from dataclasses import dataclass

from shufflefl_mq.evaluation.client_scores import ScoreEstimate, compute_mean_score, estimate_score
from shufflefl_mq.evaluation.evaluator import Evaluator
from shufflefl_mq.evaluation.population import Population, create_population
from shufflefl_mq.protocol.layout import Weights
from shufflefl_mq.protocol.settings import TrainingSettings
from shufflefl_mq.sites.datasets import fine_tune_on_dataset
from shufflefl_mq.tasks.experiment import Experiment
from shufflefl_mq.tasks.table_task import TableTask
from shufflefl_mq.training.model import create_initial_weights
from shufflefl_mq.training.task import Task
from shufflefl_mq.training.trainer import Trainer


@dataclass(frozen=True)
class SiteResult:
    """Three models on one site's held-out rows, by the task's first metric. None means that there is no score."""

    name: str
    clients: int
    global_accuracy: float | None
    site_accuracy: float | None
    local_only_accuracy: float | None
    """The site training alone on all of its rows, without privacy."""
    global_margin: float | None
    """Each margin is the half-width of a 95% confidence interval, since sites are scored on different people."""
    site_margin: float | None
    local_only_margin: float | None


def create_simulation_trainer(experiment: Experiment, population: Population, device: str) -> Trainer:
    """Create a trainer without client isolation that saves only final states, which saves a third of the time."""
    task, settings = experiment.task, experiment.settings.training
    return Trainer(task, population.datasets, settings, device=device, always_save_states=False, isolates_clients=False)


def create_task_population(task: Task, client_count: int | None, *, seed: int, device: str = "cpu") -> Population:
    """Apply `create_population`, except that a table's people keep their sites and are scored even with one row."""
    sites = []
    if isinstance(task, TableTask) and task.load_records and task.partition.user_count and task.test is None:
        sites = [site for site, _ in task.load_records().people]
    return create_population(task, client_count, seed=seed, device=device, user_sites=sites)


def evaluate_sites(
    task: Task, population: Population, weights: Weights, settings: TrainingSettings, device: str
) -> Iterator[SiteResult]:
    """Score the global, site and local-only models on each site's held-out rows."""
    starts = [weights, create_initial_weights(task)] if population.sites and settings.alone_steps else [weights]
    for name, site in population.sites.items():
        estimates = [ScoreEstimate()] * 3
        if len(site.held_out_dataset):
            evaluator = Evaluator(task, site.held_out_dataset, device, site.owners)
            evaluator.load_global_weights(weights)
            estimates[0] = estimate_score(evaluator, site.owners)
            for index, start in enumerate(starts if site.client_count else (), 1):
                state = fine_tune_on_dataset(task, site.training_dataset, start, settings, device, local_only=index > 1)
                if state:
                    evaluator.load_client_state(state)
                    estimates[index] = estimate_score(evaluator, site.owners)
        values, margins = zip(*estimates, strict=True)
        yield SiteResult(name, site.client_count, *map(compute_mean_score, values + margins))
