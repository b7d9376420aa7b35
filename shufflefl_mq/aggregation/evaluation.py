"""The evaluation round: each person's scores as a vector of norm at most 1, and metrics from the cohort's mean.

Intervals are a parametric bootstrap of the privacy noise, which is known, and of the sampling of people.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
lazy from scipy.special import expit

from shufflefl_mq.aggregation.extra_rounds import ExtraRound
from shufflefl_mq.aggregation.model_update import Float64Array
from shufflefl_mq.protocol.messages.models import RoundKind
from shufflefl_mq.protocol.run import Run

type TaskType = Literal["binary", "multiclass", "regression", "other"]

MAX_VALUE_COUNT = 138
LOGIT_EDGES = 2 * np.sinh(0.12 * np.arange(-15, 16))
"""The 31 edges of the 32 score bins, which are narrowest at even odds."""
TARGET_RANGE = 3.5
"""Regression targets and errors are clipped at this multiple of the first model's typical error."""


class _Layout(NamedTuple):
    """The indices that count a task type's people, and its weights, whose squares sum to at most 1."""

    count_indices: slice
    count_weight: float
    histogram_weight: float
    tail_weight: float
    metrics: tuple[str, ...]  # The first is the default.


_LAYOUTS: dict[TaskType, _Layout] = {
    "binary": _Layout(slice(0, 2), 0.4, 0.82, 0.0, ("accuracy", "auc", "perplexity")),
    "multiclass": _Layout(slice(2, 4), 0.63, 0.5, 0.43, ("accuracy", "perplexity")),
    "regression": _Layout(slice(4, 5), 0.45, 0.0, 0.52, ("r2",)),
    "other": _Layout(slice(5, 6), 0.9, 0.0, 0.0, ("loss",)),
}
_STANDARD, _LOSS, _HISTOGRAMS, _TAIL = 6, 7, slice(8, 74), slice(74, None)
_STANDARD_WEIGHT, _LOSS_WEIGHT = 0.2, 0.35
_MOMENT_WEIGHTS = np.array([0.55, 1, 1])
_REPLICATE_COUNT, _CALIBRATION_BIN_COUNT, _MIN_COUNT_STDDEVS = 2000, 5, 4


def _build_histogram_transform() -> Float64Array:
    """Return a matrix with unit rows: a constant, and the Fourier series of a step function.

    Sums over ranges of bins, which AUC and calibration need, then have about half the noise of a plain histogram's.
    """
    harmonics = np.arange(1, 32, 2)
    angles, weights = np.outer(np.arange(32), harmonics) * math.pi / 32, np.sqrt(0.7 / harmonics / sum(1 / harmonics))
    return np.hstack([np.full((32, 1), math.sqrt(0.3)), weights * np.cos(angles), weights * np.sin(angles)])


_TRANSFORM = _build_histogram_transform()


class PersonScores(NamedTuple):
    """Means over one person's predictions."""

    task_type: TaskType
    loss: float
    has_standard_loss: bool  # Cross-entropy or squared error, for which a constant's loss can be derived.
    accuracy: float = 1.0
    histograms: Float64Array = np.zeros((2, 32))  # By class, or with over two classes by whether it is right.
    tail: Float64Array = np.zeros(0)  # Class frequencies, or the clipped target, its square and the squared error.


@dataclass(frozen=True)
class Evaluation:
    """The last model's scores, or in `skipped` why there are none."""

    metrics: dict[str, dict[str, float | None]] = field(default_factory=dict)
    calibration: list[dict[str, float]] = field(default_factory=list)
    skipped: str | None = None


def get_loss_range(task_type: TaskType, loss_scale: float) -> tuple[float, float]:
    """Return the range to which a person's loss is clipped, from the first model's typical loss."""
    if task_type in ("binary", "multiclass"):
        return 0.0, max(2 * loss_scale, min(8 * loss_scale, loss_scale + 5))
    return (0.0, 12 * loss_scale) if task_type == "regression" else (-4 * loss_scale, 8 * loss_scale)


def encode_scores(scores: PersonScores, loss_scale: float, length: int) -> Float64Array:
    """Return a vector of `length`, which has zeros if a score is not finite."""
    layout, vector, tail = _LAYOUTS[scores.task_type], np.zeros(length), scores.tail
    counts = vector[layout.count_indices]
    counts[:] = layout.count_weight * np.array([scores.accuracy, 1 - scores.accuracy])[: len(counts)]
    vector[_STANDARD] = _STANDARD_WEIGHT * (1 if scores.has_standard_loss else -1)
    vector[_LOSS] = _LOSS_WEIGHT * np.interp(scores.loss, get_loss_range(scores.task_type, loss_scale), (-1, 1))
    vector[_HISTOGRAMS] = layout.histogram_weight * (scores.histograms @ _TRANSFORM).ravel()
    if scores.task_type == "regression":
        tail = _MOMENT_WEIGHTS * (tail * (1, 2, 2) - (0, 1, 1))
    if len(tail) <= len(vector[_TAIL]):
        vector[_TAIL][: len(tail)] = layout.tail_weight * tail
    return vector if np.isfinite(vector).all() else np.zeros(length)


def decode_evaluation(run: Run, extra_rounds: Sequence[ExtraRound], *, is_finished: bool = True) -> Evaluation:
    """Return the metrics of the evaluation round among `extra_rounds`."""
    if not extra_rounds or (result := extra_rounds[-1]).kind is not RoundKind.EVALUATION:
        is_skipped = run.evaluation and is_finished
        return Evaluation(skipped="the run ended before its evaluation round" if is_skipped else None)
    if not result.report_count:
        return Evaluation(skipped="no client reported before the evaluation round's timeout")
    mean, rng = np.array(result.mean[:MAX_VALUE_COUNT]), np.random.default_rng(0)
    task_type, layout = max(_LAYOUTS.items(), key=lambda item: mean[item[1].count_indices].sum())
    counts = mean[layout.count_indices]
    if counts.sum() < _MIN_COUNT_STDDEVS * result.noise_stddev * math.sqrt(len(counts)):
        return Evaluation(skipped=f"the noise hides the scores of {result.report_count:,} reports")
    # Row 0 is the estimate, and the others are replicates. Each is a mean over the people with data.
    rows = mean + result.noise_stddev * _draw_normals(rng, len(mean))
    person_fractions = rows[:, layout.count_indices].sum(1, keepdims=True).clip(1e-9) / layout.count_weight
    person_count = min(run.policy.cohort * person_fractions[0, 0], result.report_count)
    decoder = _MetricDecoder(rows / person_fractions, layout, person_count, rng)
    metrics, calibration = decoder.estimate_metrics(task_type, result.loss_scale)
    names: list[str] = [name for name in run.metrics if name in metrics] or [layout.metrics[0]]
    return Evaluation({name: metrics[name] for name in (*names, "loss") if name in metrics}, calibration)


def _draw_normals(rng: np.random.Generator, *shape: int) -> Float64Array:
    normals = rng.standard_normal((_REPLICATE_COUNT, *shape))
    normals[0] = 0
    return normals


def _summarise_replicates(
    values: Float64Array, constant: float | None, low: float, high: float
) -> dict[str, float | None]:
    bounds = np.clip([values[0], *np.quantile(values, (0.025, 0.975))], low, high).tolist()
    return dict(zip(("value", "low", "high"), bounds, strict=True)) | {"constant": constant}


@dataclass(frozen=True)
class _MetricDecoder:
    rows: Float64Array
    layout: _Layout
    person_count: float
    rng: np.random.Generator

    def estimate_metrics(
        self, task_type: TaskType, loss_scale: float
    ) -> tuple[dict[str, dict[str, float | None]], list[dict[str, float]]]:
        low, high = get_loss_range(task_type, loss_scale)
        losses = low + (high - low) * self._resample_fraction((self.rows[:, _LOSS] / _LOSS_WEIGHT + 1) / 2)
        is_standard = self.rows[0, _STANDARD] > 0
        metrics, calibration, constant_loss = {}, [], None
        if task_type == "regression" and (r2 := self._estimate_r2()) is not None:
            metrics["r2"] = _summarise_replicates(r2, 0.0, -100, 1)
            constant_loss = max(float(losses[0]), 0) / (1 - r2[0]) if r2[0] < 0.9 else None
        elif self.layout.histogram_weight:
            histograms = self._estimate_histograms()
            calibration, majority = _estimate_calibration(histograms), None
            if task_type == "binary":
                metrics["auc"] = _estimate_auc(histograms)
            if (frequencies := self._estimate_frequencies(histograms[0])) is not None:
                majority, constant_loss = float(frequencies.max()), -frequencies @ np.log(frequencies.clip(1e-12))
            accuracies = self.rows[:, self.layout.count_indices.start] / self.layout.count_weight
            metrics["accuracy"] = _summarise_replicates(self._resample_fraction(accuracies), majority, 0, 1)
            if is_standard:
                constant = constant_loss and math.exp(constant_loss)
                metrics["perplexity"] = _summarise_replicates(np.exp(losses.clip(0, 100)), constant, 1, math.inf)
        constant_loss = float(constant_loss) if is_standard and constant_loss is not None else None
        return metrics | {"loss": _summarise_replicates(losses, constant_loss, low, high)}, calibration

    def _resample_fraction(self, means: Float64Array) -> Float64Array:
        """Add the largest sampling error that a mean of values from 0 to 1 can have."""
        mean = min(max(means[0], 0.02), 0.98)
        return means + math.sqrt(mean * (1 - mean) / self.person_count) * _draw_normals(self.rng)

    def _estimate_r2(self) -> Float64Array | None:
        """Return None if so many targets are clipped that their variance is unknown."""
        moments = self.rows[:, _TAIL][:, :3] / (self.layout.tail_weight * _MOMENT_WEIGHTS)
        mean, square, error = ((moments + (0, 1, 1)) / (1, 2, 2)).T  # noqa: RUF005 - an array
        if np.quantile(square, 0.025) > 0.4:
            return None
        r2: Float64Array = 1 - error.clip(1e-6) / (square - mean**2).clip(1e-6)
        # Twice the variance under normal errors (Olkin and Finn, 1995), to allow for heavier tails.
        estimate = min(max(r2[0], 0.05), 0.95)
        return r2 + math.sqrt(8 * estimate / self.person_count) * (1 - estimate) * _draw_normals(self.rng)

    def _estimate_histograms(self) -> Float64Array:
        transformed = self.rows[:, _HISTOGRAMS].reshape(_REPLICATE_COUNT, 2, -1) / self.layout.histogram_weight
        histograms: Float64Array = transformed @ np.linalg.pinv(_TRANSFORM)
        # A person with several rows varies less than a Poisson count does.
        histograms += np.sqrt(histograms[0].clip(0) / self.person_count) * _draw_normals(self.rng, 2, 32)
        return histograms

    def _estimate_frequencies(self, histograms: Float64Array) -> Float64Array | None:
        """Return the classes' frequencies, or None if the clients had too many classes to send them."""
        if not self.layout.tail_weight:
            frequencies = histograms.sum(1)
        else:
            noisy = self.rows[:, _TAIL] / self.layout.tail_weight
            # The number of classes is unknown, so the estimate shrinks toward the nearest uniform distribution.
            counts = np.arange(1, noisy.shape[1] + 1)
            gains = (2 * noisy[0].cumsum() - 1) / counts
            uniform = (counts <= counts[gains.argmax()]) / counts[gains.argmax()]
            deviations = noisy[0] - uniform
            frequencies = uniform + deviations * (abs(deviations) > 3 * noisy.std(0))
            if gains.max() <= 0:
                return None
        return np.asarray(frequencies.clip(1e-9) / frequencies.clip(1e-9).sum())


def _estimate_auc(histograms: Float64Array) -> dict[str, float | None]:
    negatives, positives = (histograms / histograms.sum(2, keepdims=True).clip(1e-9)).transpose(1, 0, 2)
    aucs = (positives * (negatives.cumsum(1) - negatives / 2)).sum(1)
    # Pairs within one bin count as ties. That error grows with their fraction's square, up to 0.5.
    tie_error = min(max(positives[0] @ negatives[0], 0), 1) ** 2 / 2
    return _summarise_replicates(aucs + tie_error * np.sign(aucs - aucs[0]), 0.5, 0, 1)


def _estimate_calibration(histograms: Float64Array) -> list[dict[str, float]]:
    """Merge the score bins into a few of similar mass, and omit those that the noise hides."""
    masses, edges = histograms[0].sum(0), np.r_[-8, LOGIT_EDGES, 8]
    cumulative = np.maximum.accumulate(masses.cumsum()) / max(masses.sum(), 1e-9)
    ends = np.searchsorted(cumulative, np.arange(1, _CALIBRATION_BIN_COUNT) / _CALIBRATION_BIN_COUNT) + 1
    centres, calibration = expit((edges[:-1] + edges[1:]) / 2), []
    for bins in np.split(np.arange(len(masses)), ends):
        totals = histograms[:, :, bins].sum((1, 2))
        if totals[0] > 2 * totals.std():
            observed = _summarise_replicates(histograms[:, 1, bins].sum(1) / totals.clip(1e-9), None, 0, 1)
            predicted = np.clip(masses[bins] @ centres[bins] / totals[0], centres[bins[0]], centres[bins[-1]])
            values = predicted, observed["value"], observed["low"], observed["high"], min(totals[0], 1)
            names = "predicted", "observed", "low", "high", "fraction"
            calibration.append(dict(zip(names, np.array(values, float).tolist(), strict=True)))
    return calibration
