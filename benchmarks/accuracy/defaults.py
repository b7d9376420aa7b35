"""Compare the default settings with a constant predictor, and with a grid search over clip norm and learning rate."""

import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import product
from statistics import fmean

import torch

from benchmarks.accuracy import suite
from benchmarks.accuracy.result_cache import ResultCache
from shufflefl_mq import Task
from shufflefl_mq.config.run_file import UserSettings
from shufflefl_mq.evaluation.client_scores import compute_mean_score, create_evaluator
from shufflefl_mq.evaluation.population import Population, create_population
from shufflefl_mq.simulation.comparison.methods import Method
from shufflefl_mq.simulation.comparison.results import ScoreSummary
from shufflefl_mq.simulation.comparison.trial import MethodRun
from shufflefl_mq.tasks.experiment import Experiment
from shufflefl_mq.training.model import build_global_model

RUN_COUNT = 5
GRID = (0.01, 0.3, 1, 4), (0.03, 0.1, 0.3, 0.6, 1.2)  # Clip norms and learning rates.
FINALIST_COUNT = 2
# Tasks whose runs are slow have fewer seeds, and a smaller grid.
_SMALL_GRID = (0.01, 0.3, 4), (0.1, 0.3, 1.2)
SLOW_TASKS = {
    "Lecture ratings": (3, _SMALL_GRID),
    "Matrix factorisation": (3, _SMALL_GRID),
    "LoRA on MiniLM": (1, ((0.01,), (3,))),  # The better of two settings, with adapters on the last layer only.
}
_LOWER_IS_BETTER = ("loss", "perplexity")


class TaskBenchmark:
    """The measurements of one task. `grid_scale` multiplies the search grid; the default runs do not receive it."""

    def __init__(self, results: ResultCache, name: str, make_task: Callable[[], Task], grid_scale: float = 1) -> None:
        self._results, self._name, self._grid_scale = results, name, grid_scale
        self._run_count, self._grid = SLOW_TASKS.get(name, (RUN_COUNT, GRID))
        self._get_task = cache(make_task)
        self._get_population = cache(self._create_population)

    def measure_defaults(self) -> list[dict]:
        """Return the scores with default settings, one entry per seed."""
        return [
            self._results.get_or_measure(partial(self._measure_default_run, seed), task=self._name, seed=seed)
            for seed in range(self._run_count)
        ]

    def format_row(self) -> str:
        """Run the grid search, and return the task's Markdown table row."""
        runs = self.measure_defaults()
        metric, constant = runs[0]["metric"], fmean(run["constant"] for run in runs)
        sign = -1 if metric in _LOWER_IS_BETTER else 1

        def compute_signed_score(setting: tuple[float, float], method: Method, seed_count: int) -> float:
            mean = fmean(self._measure_fixed_run(*setting, method, seed) for seed in range(seed_count))
            return -math.inf if math.isnan(mean) else sign * mean

        grid = [
            (self._grid_scale * clip, self._grid_scale * learning_rate) for clip, learning_rate in product(*self._grid)
        ]
        if len(grid) > FINALIST_COUNT:  # Gaussian noise of nearly the same variance is much cheaper to sample.
            grid.sort(key=partial(compute_signed_score, method="trusted", seed_count=1))
        clip, learning_rate = max(
            grid[-FINALIST_COUNT:], key=partial(compute_signed_score, method="shuffle", seed_count=self._run_count)
        )
        best = ScoreSummary.from_scores(
            [self._measure_fixed_run(clip, learning_rate, "shuffle", seed) for seed in range(self._run_count)]
        )
        default_scores = [run.get("score", run["global"]) for run in runs]
        gap_fractions = [(score - constant) / (best.mean - constant) for score in default_scores]
        cells = (
            self._name,
            metric,
            ScoreSummary(constant, None).format_text(metric),
            f"{best.format_text(metric)} ({clip:g}, {learning_rate:g})",
            ScoreSummary.from_scores(default_scores).format_text(metric),
            f"{fmean(gap_fractions):.0%} ({min(gap_fractions):.0%})" if sign * (best.mean - constant) > 0 else "no gap",
            *(
                ScoreSummary.from_scores([run[key] for run in runs]).format_text(metric)
                for key in ("global, by client", "personal")
            ),
        )
        return f"| {' | '.join(cells)} |"

    def _create_population(self, seed: int) -> Population:
        return create_population(self._get_task(), self._get_task().defaults.get("clients"), seed=seed)

    def _create_run(self, config: dict, seed: int) -> MethodRun:
        return MethodRun(
            Experiment.from_settings(UserSettings(config), self._get_task(), seed=seed), self._get_population(seed)
        )

    def _measure_default_run(self, seed: int) -> dict:
        task, population, run = self._get_task(), self._get_population(seed), self._create_run({}, seed)
        weights = run.train_model("shuffle", seed)
        scores = run.evaluate_model(weights)
        measurements = {
            "metric": scores.primary_metric,
            "constant": scores.baseline_metrics[scores.primary_metric],
            "global": scores.global_accuracy,
            "global, by client": compute_mean_score(run.evaluate_model(weights, fine_tune=False).personal_by_client),
            "personal": compute_mean_score(scores.personal_by_client),
        }
        if task.personal:  # The global model alone cannot predict.
            measurements["score"] = measurements["personal"]
        if isinstance(task.loss, torch.nn.BCEWithLogitsLoss):
            inputs, targets = population.test_dataset.tensors
            risk = build_global_model(task, weights)(inputs).detach().sigmoid().mean()
            measurements |= {"risk": float(risk), "true risk": float(targets.mean())}
        return measurements

    def _measure_fixed_run(self, clip: float, learning_rate: float, method: Method, seed: int) -> float:
        def measure_run() -> dict:
            run = self._create_run({"privacy": {"clip": clip}, "optimiser": {"learning_rate": learning_rate}}, seed)
            task, weights = self._get_task(), run.train_model(method, seed)
            if task.personal:
                return {"score": compute_mean_score(run.evaluate_model(weights).personal_by_client)}
            return {"global": create_evaluator(task, self._get_population(seed), "cpu")(weights)}

        keys = {"task": self._name, "clip": clip, "step": learning_rate, "method": method, "seed": seed}
        (score,) = self._results.get_or_measure(measure_run, **keys).values()
        return math.nan if score is None else score


def generate_tables(results: ResultCache) -> Iterator[str]:
    """Yield the lines of the Markdown tables: tuning tasks, held-out tasks, and risk calibration."""
    for tasks in suite.TUNING_TASKS, suite.HELD_OUT_TASKS:
        yield (
            "| Task | Metric | Constant | Best fixed (clip, step) | Defaults | Gap closed (worst run) "
            "| Global, by client | Personal |"
        )
        yield "|---" * 8 + "|"
        yield from (TaskBenchmark(results, name, *task).format_row() for name, task in tasks.items())
        yield ""
    yield "| RAND admissions | Mean predicted risk | True rate |\n|---|---|---|"
    for name, weight in ("RAND admissions", None), ("RAND admissions, pos_weight 5", 5.0):
        runs = TaskBenchmark(results, name, partial(suite.create_rand_task, pos_weight=weight)).measure_defaults()
        risk = ScoreSummary.from_scores([run["risk"] for run in runs]).format_text("accuracy")
        yield f"| `pos_weight` {weight or 1:g} | {risk} | {runs[0]['true risk']:.1%} |"
