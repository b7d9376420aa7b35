"""The result of a simulation."""

import copy
import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, fields
from itertools import accumulate
from numbers import Integral
from typing import Any

import numpy as np
from pydantic import TypeAdapter
from torch import nn

from shufflefl_mq.errors import UserError
from shufflefl_mq.evaluation.client_scores import ScoreEstimate, SimulationScores, compute_mean_score
from shufflefl_mq.evaluation.population import Population
from shufflefl_mq.privacy.accounting.accountant import Budget
from shufflefl_mq.privacy.plan import LevelPlan, create_plan
from shufflefl_mq.privacy.policy import describe_threat_model
from shufflefl_mq.protocol.run import Run
from shufflefl_mq.simulation.history import HistoryRow
from shufflefl_mq.simulation.site_results import SiteResult
from shufflefl_mq.simulation.update_monitor import UpdateMonitor
from shufflefl_mq.training.model import decode_personal_tensors, load_tensors
from shufflefl_mq.training.trainer import Trainer


class PersonalStates:
    """Clients' personal states, in an anonymous memory-mapped file, since they may exceed memory."""

    def __init__(self, states: Iterable[bytes | None]) -> None:
        with tempfile.TemporaryFile() as file:
            self._offsets = [0, *accumulate(file.write(state or b"") for state in states)]
            file.write(b"\0")  # An empty file cannot be mapped.
            file.flush()
            self._buffer = np.memmap(file, np.uint8, "r")

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, client: int) -> bytes:
        return self._buffer[self._offsets[client] : self._offsets[client + 1]].tobytes()


@dataclass(frozen=True)
class LevelResult(LevelPlan):
    """A level's guarantees, and three scores on the same rows of its clients."""

    clients: int
    global_accuracy: float | None
    personal_accuracy: float | None
    local_only_accuracy: float | None
    global_margin: float | None
    """Each margin is the half-width of a 95% confidence interval, since levels are scored on different clients."""
    personal_margin: float | None
    local_only_margin: float | None


@dataclass(frozen=True)
class Result:
    """The result of `simulate`. The three accuracies are in `metric`. None means that nobody could be scored.

    Attributes:
        metric: The name of the task's first metric.
        global_accuracy: The final global model's score on the test set, or NaN if it has none.
        personal_accuracy: The score of the clients' personal models.
        local_only_accuracy: The same for each client training alone, which costs no privacy.
        metrics: Every metric of the global model by name, and its "loss".
        personal_metrics: The same for the personal models.
        local_only_metrics: The same for each client alone.
        paired_global_metrics: The same for the global model, on the rows that the personal models are scored on.
        scored_on: Which rows the scores come from, and how they are weighted.
        levels: Each level's `epsilon` and `local_epsilon`, and its clients' scores with their margins of error.
        delta: The delta that goes with every epsilon.
        holds_against: The threat model under which each level's `epsilon` would hold in a deployment.
        reports: The number of reports applied in training.
        failed_turns: The number of zero updates sent because training failed, by cause.
        seconds: The time from the first model to the last, excluding start-up and final scoring.
        clipped_share: The fraction of updates, or under `laplace` of their values, that were clipped.
        signal_to_noise: The L2 norm of a round's mean clipped update over that of its noise. Below about 0.1, try
            more clients, fewer shared parameters or a larger epsilon.
        advice: Why the run did not learn, or what limited it, with a suggested fix.
        history: A row for each round: `round`, `seconds`, `reports`, the model's metrics on the test set, and
            the auxiliary statistics, with NaN for missing values. Without `on_round`, a long run scores about 100
            of its models.
        model: The final global model, in eval mode.
        evaluation: What `shufflefl status` would show: for each metric, the private estimate on the training rows
            (`value`), its 95% interval (`low`, `high`) and a `constant` predictor's score.
        calibration: From the same round, a classifier's `predicted` and `observed` rates in a few bins.
        sites: For a table with a `site` column, each site's scores.
        _states: What `personal_model` reads.
    """

    metric: str
    global_accuracy: float
    personal_accuracy: float | None
    local_only_accuracy: float | None
    metrics: dict[str, float | None]
    personal_metrics: dict[str, float | None]
    local_only_metrics: dict[str, float | None]
    paired_global_metrics: dict[str, float | None]
    scored_on: str
    levels: tuple[LevelResult, ...]
    delta: float
    holds_against: str
    reports: int
    failed_turns: dict[str, int]
    seconds: float
    clipped_share: float
    signal_to_noise: float
    advice: str | None
    history: list[HistoryRow] = field(repr=False)
    model: nn.Module = field(repr=False)
    _states: PersonalStates = field(repr=False)
    sites: tuple[SiteResult, ...] = ()
    evaluation: dict[str, dict[str, float | None]] = field(default_factory=dict)
    calibration: list[dict[str, float]] = field(default_factory=list)

    def personal_model(self, client: int) -> nn.Module:
        """Return a new copy of one client's personal model, in eval mode.

        Args:
            client: The client's index, from 0. With `by_user`, clients are in the sorted order of their ids. With a
                table, the people who train are numbered site by site, in the order of their first rows.
        """
        if not isinstance(client, Integral) or not 0 <= client < len(self._states):
            raise UserError(f"client: must be an integer from 0 to {len(self._states) - 1:,}; got {client!r}")
        model = copy.deepcopy(self.model)
        if state := self._states[client]:
            load_tensors(model, decode_personal_tensors(state))
        return model

    def as_dict(self) -> dict[str, Any]:
        """Return everything except the models as JSON values. A non-finite number becomes None."""
        names = [*(item.name for item in fields(self) if item.repr), "history"]
        return {name: TypeAdapter(Any).dump_python(getattr(self, name), mode="json") for name in names}


def _describe_scoring(population: Population) -> str:
    if population.owners is None:
        if population.class_proportions is None:
            return "the test set"
        return "the test set, resampled to each client's class mix for personal and local-only scores"
    description = f"{population.held_out_description}; each person has the same weight, as in training"
    owners, client_count = set(population.owners.indices.tolist()), len(population.datasets)
    if max(owners, default=0) >= client_count:
        description += "; a fifth of the people with one row are held out, and stand for the others"
    elif len(owners) < client_count:
        description += f"; {client_count - len(owners):,} people with one row have no score"
    if population.all_held_out is population.test_dataset:
        return description
    return f"the test set for the global model, and otherwise {description}"


def _summarise_level(level: LevelPlan, index: int, client_count: int, scores: SimulationScores) -> LevelResult:
    models = scores.global_scores, scores.personal_scores, scores.local_only_scores
    values: dict[str, Any] = asdict(level)
    for name, model in zip(("global", "personal", "local_only"), models, strict=True):
        estimate = model.by_group.get(index, ScoreEstimate())
        values[f"{name}_accuracy"], values[f"{name}_margin"] = map(compute_mean_score, estimate)
    return LevelResult(**values, clients=client_count)


def _replace_nan(metrics: dict[str, float]) -> dict[str, float | None]:
    return {name: compute_mean_score(value) for name, value in metrics.items()}


def build_result(
    run: Run,
    population: Population,
    history: list[HistoryRow],
    scores: SimulationScores,
    budgets: Sequence[Budget | None],
    trainer: Trainer,
    monitor: UpdateMonitor,
    model: nn.Module,
    states: PersonalStates,
    advice: str | None,
    sites: Iterable[SiteResult],
) -> Result:
    """Assemble the `Result` of a finished run."""
    plan = create_plan(run.policy)
    counts = Counter(budget.level for budget in budgets if budget)
    levels = [_summarise_level(level, index, counts[index], scores) for index, level in enumerate(plan.levels)]
    personal, local_only = _replace_nan(scores.personal_scores.metrics), _replace_nan(scores.local_only_scores.metrics)
    return Result(
        metric=scores.primary_metric,
        global_accuracy=scores.global_accuracy,
        personal_accuracy=personal[scores.primary_metric],
        local_only_accuracy=local_only[scores.primary_metric],
        metrics=_replace_nan(scores.metrics),
        personal_metrics=personal,
        local_only_metrics=local_only,
        paired_global_metrics=_replace_nan(scores.global_scores.metrics),
        scored_on=_describe_scoring(population),
        levels=tuple(levels),
        delta=run.policy.delta,
        holds_against=describe_threat_model(run.policy.trusted_shuffler, run.policy.colluding),
        reports=int(sum(row["reports"] for row in history)),
        failed_turns=dict(trainer.failure_counts.most_common()),
        seconds=sum(row["seconds"] for row in history),
        clipped_share=monitor.clipped_count / monitor.update_count,
        signal_to_noise=monitor.mean_norm / plan.noise_over_signal,
        advice=advice,
        history=history,
        model=model,
        _states=states,
        sites=tuple(sites),
    )
