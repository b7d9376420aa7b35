"""Recording a simulation's per-round history."""

import math
from collections.abc import Callable
from dataclasses import fields
from itertools import pairwise, starmap

from shufflefl_mq.evaluation.evaluator import Evaluator
from shufflefl_mq.parties.analyzer.adaptive.round_statistics import RoundStatistics
from shufflefl_mq.parties.analyzer.store import AnalyzerStore, RoundRecord
from shufflefl_mq.protocol.messages.models import GlobalModel, RoundKind
from shufflefl_mq.protocol.run import Run
from shufflefl_mq.protocol.table_metadata import apply_metadata

HistoryRow = dict[str, float]

_MAX_SCORED_MODELS, _MAX_PENDING_ELEMENTS = 100, 1 << 27


class HistoryRecorder:
    """Scores published models. Without `on_round`, scoring is deferred so that `seconds` excludes it."""

    def __init__(
        self, run: Run, store: AnalyzerStore, evaluator: Evaluator, on_round: Callable[[HistoryRow], object] | None
    ) -> None:
        self._store, self._evaluator, self._on_round, self._table = store, evaluator, on_round, run.table
        max_models = max(1, min(_MAX_SCORED_MODELS, _MAX_PENDING_ELEMENTS // run.policy.dimensions))
        self._stride = math.ceil(run.rounds / max_models)
        self._pending_models: dict[int, GlobalModel] = {}
        self._scores: dict[int, dict[str, float]] = {}

    def record_model(self, model: GlobalModel) -> None:
        """Score `model` or defer it. A republished model is recorded once."""
        number = model.header.round_number
        if model.header.kind is RoundKind.STATISTICS:
            return
        if not self._on_round:
            if number % self._stride == 0 or model.header.final:
                self._pending_models[number] = model
        elif number not in self._scores:
            self._evaluate_model(model)
            if number:
                self._on_round(self._build_row(*self._store.get_history(since=number - 1)[:2]))

    def build_rows(self) -> list[HistoryRow]:
        """Score the deferred models, and return one row per round."""
        while self._pending_models:
            self._evaluate_model(self._pending_models.popitem()[1])
        return list(starmap(self._build_row, pairwise(self._store.get_history())))

    def _evaluate_model(self, model: GlobalModel) -> None:
        self._evaluator = self._evaluator.with_table(apply_metadata(self._table, model.metadata))
        scores = self._scores[model.header.round_number] = self._evaluator.evaluate_weights(model.weights)
        self._store.record_score(model.header, scores[self._evaluator.primary_metric])

    def _build_row(self, previous: RoundRecord, current: RoundRecord) -> HistoryRow:
        """Build a row with NaN for missing values, since experiment loggers reject None."""
        statistics = {item.name: getattr(current.statistics, item.name, math.nan) for item in fields(RoundStatistics)}
        scores = self._scores.get(current.number) or dict.fromkeys(self._scores[0], math.nan)
        seconds, report_count = current.ended_at - previous.ended_at, sum(current.level_counts)
        return {"round": current.number, "seconds": seconds, "reports": report_count} | scores | statistics
