"""Measure the accuracy cost of privacy on the built-in image tasks, and ablate their settings."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from torch.utils.data import TensorDataset

from benchmarks.accuracy.result_cache import ResultCache
from shufflefl_mq import Comparison, Task
from shufflefl_mq.config.run_file import UserSettings
from shufflefl_mq.evaluation.client_scores import compute_mean_score
from shufflefl_mq.evaluation.population import create_population
from shufflefl_mq.simulation.comparison.methods import METHODS, PRIVATE_METHODS, Method
from shufflefl_mq.simulation.comparison.results import ScoreSummary
from shufflefl_mq.simulation.comparison.trial import MethodRun
from shufflefl_mq.tasks.experiment import Experiment
from shufflefl_mq.tasks.loader import load_task
from shufflefl_mq.tasks.table_task import build_linear_model
from shufflefl_mq.training.data.samples import prepare_samples

RUN_COUNT, DIGITS_RUN_COUNT = 3, 10
EPSILONS = (1, 2, 8)
_FASHION = "fashion-mnist"
_SELF_TUNED = "tuning itself"
_FIRST_ORDER_FEATURE_COUNT = 14**2 + 16 * 7**2
_VALIDATION_IMAGE_COUNT = 10_000

# Runs with three privacy levels. The patent's `clip` bounds each value, not the L2 norm.
_PATENT_PRIVACY = {"mechanism": "laplace", "per_value_epsilon": [0.1, 0.5, 1.0], "top_share": 0.2, "clip": 8e-5}
_MIXED_LEVEL_VARIANTS = {"Levels 1, 4 and 8": {"epsilon": [1, 4, 8]}, "The patent's recipe": _PATENT_PRIVACY}

# One change per variant. Without momentum the learning rate is higher, to keep the steady-state step size.
_ABLATIONS = {
    "The default": {},
    "No second-order scattering": {},
    "One inner step, not two": {"training": {"inner_steps": 1}},
    "No momentum": {"optimiser": {"momentum": 0.0, "learning_rate": 1.5}},
    "Adam": {"optimiser": {"name": "adam"}},
    "No averaging of models": {"optimiser": {"average_last": 0.0}},
}


def _remove_tuned_defaults(task: Task) -> Task:
    """Return `task` without its default clip norm and learning rate."""
    return replace(
        task,
        defaults={key: value for key, value in task.defaults.items() if key not in ("privacy", "optimiser")},
    )


class ImageBenchmark:
    """The measurements of the image tasks. Each task's features are computed once and shared by all runs."""

    def __init__(self, results: ResultCache, data_directory: Path | None) -> None:
        self._results, self._data_directory = results, data_directory
        self._get_task = cache(self._load_task_with_features)

    def generate_tables(self, plot_path: Path | None) -> Iterator[str]:
        """Yield the default settings' accuracy, and the comparison of methods."""
        for name, run_count in ("digits", DIGITS_RUN_COUNT), (_FASHION, RUN_COUNT):
            for variant in "", _SELF_TUNED:
                yield _format_row(
                    f"{name} {variant}", [self.measure_run(name, variant, seed) for seed in range(run_count)]
                )
        comparison = self._compare_methods(_FASHION, METHODS, run_count=1)
        yield f"\n{comparison}"
        if plot_path:
            comparison.write_plot(plot_path)

    def generate_variant_tables(self) -> Iterator[str]:
        """Yield the mixed-level runs, the ablations, and the comparison on raw pixels."""
        for variant in *_MIXED_LEVEL_VARIANTS, *_ABLATIONS:
            yield _format_row(variant, [self.measure_run(_FASHION, variant, seed) for seed in range(RUN_COUNT)])
        yield f"\nOn pixels\n{self._compare_methods('fashion-mnist-pixels', ('shuffle', 'trusted'), RUN_COUNT)}"

    def _compare_methods(self, name: str, methods: Sequence[Method], run_count: int) -> Comparison:
        rows = [
            {"method": method, "epsilon": epsilon, "seed": seed}
            | self.measure_run(name, "", seed, method, epsilon or 8)
            for method in methods
            for epsilon in (EPSILONS if method in PRIVATE_METHODS else [None])
            for seed in range(run_count)
        ]
        return Comparison("accuracy", 1e-5, rows)

    def measure_run(self, name: str, variant: str, seed: int, method: Method = "shuffle", epsilon: float = 8) -> dict:
        """Return one run's global and personal accuracy. Digits ignores `epsilon` and uses its three default levels."""

        def compute_scores() -> dict:
            task = self._create_ablation_task(variant) if variant in _ABLATIONS else self._get_task(name)
            privacy = _MIXED_LEVEL_VARIANTS.get(variant, {} if name == "digits" else {"epsilon": epsilon})
            user_settings = UserSettings({"privacy": privacy} | _ABLATIONS.get(variant, {}))
            experiment = Experiment.from_settings(
                user_settings, _remove_tuned_defaults(task) if variant == _SELF_TUNED else task, seed=seed
            )
            method_run = MethodRun(experiment, create_population(task, experiment.settings.clients, seed=seed))
            if method == "alone":
                return {
                    "global": None,
                    "personal": compute_mean_score(method_run.evaluate_local_only().local_only_by_client),
                }
            scores = method_run.evaluate_model(method_run.train_model(method, seed))
            return {"global": scores.global_accuracy, "personal": compute_mean_score(scores.personal_by_client)}

        return self._results.get_or_measure(
            compute_scores, task=name, variant=variant, method=method, epsilon=epsilon, seed=seed
        )

    def _load_task_with_features(self, name: str) -> Task:
        task = load_task(name, data_directory=None if name == "digits" else self._data_directory)
        batches = (prepare_samples(load(), task.features).get_full_batch() for load in (task.data, task.test))
        data, test = (TensorDataset(batch.inputs, batch.targets) for batch in batches)
        return replace(task, features=None, data=data, test=test)

    def _create_ablation_task(self, label: str) -> Task:
        """Evaluate on a validation split of the training images, so that no setting is selected on the test set."""
        task = self._get_task(_FASHION)
        inputs, targets = task.data.tensors
        inputs = inputs[:, :_FIRST_ORDER_FEATURE_COUNT] if label == "No second-order scattering" else inputs
        data, test = (
            TensorDataset(inputs[row_slice], targets[row_slice])
            for row_slice in (slice(-_VALIDATION_IMAGE_COUNT), slice(-_VALIDATION_IMAGE_COUNT, None))
        )
        return replace(task, model=partial(build_linear_model, inputs.shape[1], 10), data=data, test=test)


def _format_row(label: str, runs: list[dict]) -> str:
    cells = (
        ScoreSummary.from_scores([run[score] for run in runs]).format_text("accuracy")
        for score in ("global", "personal")
    )
    return f"| {label} | {' | '.join(cells)} |"
