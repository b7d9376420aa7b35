"""The `compare` API: every method at every epsilon, over several seeds."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import chain, count, starmap
from pathlib import Path
from typing import Any

import numpy as np

from shufflefl_mq.config.run_file import RunFile, UserSettings
from shufflefl_mq.errors import UserError
from shufflefl_mq.simulation.comparison.methods import METHODS, PRIVATE_METHODS, Method
from shufflefl_mq.simulation.comparison.parallel import start_workers
from shufflefl_mq.simulation.comparison.results import Comparison, Row

# Lazy, so that the workers start before this process imports torch.
lazy from shufflefl_mq.evaluation.client_scores import create_evaluator
lazy from shufflefl_mq.simulation.comparison.trial import SeedTrials
lazy from shufflefl_mq.simulation.site_results import create_task_population
lazy from shufflefl_mq.tasks.experiment import Experiment
lazy from shufflefl_mq.training.task import Task

_TRIAL_MODULE = "shufflefl_mq.simulation.comparison.trial"
_MAX_SEEDS = 1000


def compare(
    task: Task | str | None = None,
    *,
    epsilon: float | Iterable[float] | None = None,
    seeds: int = 3,
    methods: str | Iterable[str] = METHODS,
    clients: int | None = None,
    rounds: int | None = None,
    cohort: int | None = None,
    config: Path | str | Mapping[str, Any] | UserSettings | None = None,
    device: str = "cpu",
    progress: Callable[[int, int], None] | None = None,
) -> Comparison:
    """Measure what privacy costs on a task's own data. Every method has the same clients, training and tuning.

    Trials run on all CPU cores, or as `joblib.parallel_config` sets.

    Args:
        task: A `Task`, or a name as for `shufflefl simulate --task`. Default: the run file's, or digits.
        epsilon: Whole-run budgets. Each gets separate runs, with every client at it. Default: the levels.
        seeds: The number of repetitions, each with its own data partition.
        methods: Any of "shuffle" (ours), "trusted" (a server adds Gaussian noise), "local" (each client
            adds all of it), "none" (no noise) and "alone" (no federation). The last two ignore `epsilon`.
        clients: The number of clients. Default: 300, or one for each user.
        rounds: The number of rounds per run. Default: 40.
        cohort: The number of reports per round. Default: one from every client.
        config: A run file's path, or a mapping with the same structure. The other arguments override it.
        device: The torch device for training and scoring.
        progress: Called with the completed and total step counts.
    """
    selected = _parse_methods(methods)
    if not isinstance(seeds, int) or not 1 <= seeds <= _MAX_SEEDS:
        raise UserError(f"seeds: must be an integer from 1 to {_MAX_SEEDS:,}; got {seeds!r}")
    user_settings = UserSettings(config, {"clients": clients, "rounds": rounds, "cohort": cohort})
    budgets = None if epsilon is None else np.array(epsilon, object).ravel().tolist()
    budget_count = len(budgets or user_settings.resolve_settings().privacy.epsilon or ())
    trial_count = seeds * sum(budget_count if method in PRIVATE_METHODS else 1 for method in selected)
    with start_workers(trial_count, device, _TRIAL_MODULE) as schedule_trials:
        experiment = Experiment.from_settings(user_settings, task)
        at_epsilon = _resolve_settings(experiment, user_settings, budgets)
        runs = [(name, budget) for name in selected for budget in (at_epsilon if name in PRIVATE_METHODS else [None])]
        keys = [(seed, method, budget) for seed in range(seeds) for method, budget in runs]
        step_counts: dict[str, int] = {name: 1 + experiment.settings.rounds * (name != "alone") for name in selected}
        step_counter, total_steps, rows = count(1), sum(step_counts[method] for _, method, _ in keys), {}

        def report_progress() -> None:
            if progress:
                progress(next(step_counter), total_steps)

        @lru_cache(maxsize=1)
        def prepare_seed(seed: int) -> SeedTrials:
            population = create_task_population(experiment.task, experiment.settings.clients, seed=seed, device=device)
            seeded = Experiment.from_settings(user_settings, experiment.task, seed=seed)
            return SeedTrials(seeded, at_epsilon, population, device, seed)

        def create_trial(seed: int, method: Method, budget: float | None) -> partial[Row]:
            return partial(prepare_seed(seed), method, budget)

        metric = create_evaluator(experiment.task, prepare_seed(0).population, device).primary_metric
        remaining_trials = (create_trial(*key) for key in keys if key not in rows)
        for trial in chain(schedule_trials(starmap(create_trial, keys)), remaining_trials):
            row = trial(report_progress) if callable(trial) else trial
            rows[row["seed"], row["method"], row["epsilon"]] = row
            for _ in range(1 if callable(trial) else step_counts[row["method"]]):
                report_progress()
    return Comparison(metric=metric, delta=experiment.settings.privacy.delta, rows=[rows[key] for key in keys])


def _parse_methods(names: str | Iterable[str]) -> Sequence[Method]:
    names = [names] if isinstance(names, str) else list(names)
    if unknown := [name for name in names if name not in METHODS]:
        raise UserError(f"methods: there is no {unknown[0]!r}; choose from {', '.join(METHODS)}")
    if not names:
        raise UserError(f"methods: choose at least one of {', '.join(METHODS)}")
    return [method for method in METHODS if method in names]


def _resolve_settings(
    experiment: Experiment, user_settings: UserSettings, budgets: list[float] | None
) -> dict[float, RunFile]:
    """Resolve the settings for every epsilon, so that an invalid one is rejected before any training."""
    if (levels := experiment.settings.privacy.epsilon) is None:
        raise UserError('compare needs whole-run budgets, so it works only with mechanism = "bits"')
    by_epsilon = {}
    for budget in levels if budgets is None else budgets:
        overridden = UserSettings(user_settings, {"privacy": {"epsilon": [budget]}})
        by_epsilon[float(budget)] = overridden.resolve_settings(experiment.task.defaults)
    if not by_epsilon:
        raise UserError("epsilon: give at least one budget, such as [1, 4, 8]")
    return dict(sorted(by_epsilon.items()))
