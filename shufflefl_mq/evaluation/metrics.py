"""Metrics over outputs and targets that arrive a batch at a time."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
lazy import sklearn.metrics

from shufflefl_mq.errors import UserError
from shufflefl_mq.training.gradients.loss import Loss
from shufflefl_mq.training.gradients.loss_semantics import LossSemantics
from shufflefl_mq.training.task import METRIC_NAMES, Metric

_DEFAULT_METRICS: dict[str, Metric] = {"multiclass": "accuracy", "binary": "accuracy", "regression": "r2"}
_MAX_RESAMPLING_FACTOR = 10  # Resampled rows for each original row.

type MetricInputs = dict[str, tuple[Tensor, ...]]
"""By metric, the columns that it needs from one batch. The last has the rows' weights."""


def resolve_metrics(metrics: Sequence[Metric], semantics: LossSemantics) -> dict[str, Metric]:
    """Return the metrics to report, by name: `metrics` or the task type's default, followed by the loss."""
    named: dict[str, Metric] = {}
    for metric in (*(metrics or [_DEFAULT_METRICS.get(semantics.task_type, "loss")]), "loss"):
        function = getattr(metric, "func", metric)  # Unwraps a `partial`.
        name = metric if isinstance(metric, str) else getattr(function, "__name__", type(metric).__name__)
        name = name.replace("<lambda>", "score")
        is_taken = named.get(name, metric) != metric or (name in METRIC_NAMES and not isinstance(metric, str))
        named[f"{name} {len(named) + 1}" if is_taken else name] = metric
    return named


class PredictionBatch(NamedTuple):
    """Outputs and targets as the loss takes them, with the labels that it scores."""

    outputs: Tensor
    targets: Tensor
    semantics: LossSemantics
    y_true: Tensor
    """A class or a number for each prediction."""
    valid_mask: Tensor
    """False where the loss ignores the target."""

    @classmethod
    def from_outputs(cls, loss: Loss, outputs: Tensor, targets: Tensor) -> PredictionBatch:
        """Align `outputs` and `targets` with `loss`, and infer their labels."""
        semantics = loss.infer_semantics(outputs, targets)[0]
        outputs, targets = loss.align_inputs(outputs, targets)
        y_true, valid_mask = _infer_labels(loss, semantics, outputs, targets)
        return cls(outputs, targets, semantics, y_true.cpu(), valid_mask.cpu())

    def predict_classes(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the true classes, the predicted classes and the mask of valid entries."""
        outputs, targets, semantics = self.outputs.cpu(), self.targets.cpu(), self.semantics
        if semantics.task_type == "multiclass":
            return self.y_true, outputs.argmax(semantics.class_axis), self.valid_mask
        if outputs.shape != targets.shape:
            return targets, outputs.argmax(-1 if outputs.shape[:-1] == targets.shape else 1), targets >= 0
        threshold = 0.0 if semantics.link == "logit" or semantics.task_type == "unknown" else 0.5
        return (targets > 0.5).long(), (outputs > threshold).long(), self.valid_mask

    @property
    def is_multi_label(self) -> bool:
        """Whether each row has several targets, with one output for each."""
        return self.outputs.ndim == 2 and self.outputs.shape == self.y_true.shape and self.y_true.shape[1] > 1

    def restore_columns(self, values: Tensor) -> Tensor:
        """Arrange the values of the valid targets as rows by labels, with 0 for the others."""
        return values.new_zeros(self.valid_mask.shape).masked_scatter(self.valid_mask, values)

    def predict_expected_values(self) -> Tensor:
        """Return the predicted probabilities or numbers of the valid targets, with a column for each class."""
        expected = self.semantics.apply_inverse_link(self.outputs.cpu().double())
        if self.semantics.task_type == "multiclass" or self.outputs.shape != self.targets.shape:
            expected = expected.movedim(self.semantics.class_axis, -1)
        return expected[self.valid_mask]


def _infer_labels(loss: Loss, semantics: LossSemantics, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Infer the labels and the valid mask from the loss's gradient, which reflects any shift or masking."""

    def compute_gradient(output: float) -> Tensor:
        return loss.compute_output_gradient(torch.full_like(outputs, output), targets)

    if semantics.task_type == "multiclass":
        has_labels = outputs.shape != targets.shape
        if loss.is_builtin_mean and has_labels:
            return targets, targets != loss.ignore_index
        gradient = compute_gradient(0.3)
        y_true = gradient.argmin(semantics.class_axis) if has_labels else targets.argmax(semantics.class_axis)
        return y_true, gradient.abs().amax(semantics.class_axis) > 0
    if loss.is_builtin_mean or outputs.shape != targets.shape:
        return targets, targets.isfinite()
    # At two outputs, since either may happen to be the target.
    second_output = 0.7 if semantics.task_type == "binary" else 77.7
    is_scored = (compute_gradient(0.3) != 0) | (compute_gradient(second_output) != 0)
    if semantics.task_type == "unknown":  # A ranking loss has no gradient on some rows that it does score.
        is_scored |= targets >= 0
    return targets, is_scored & targets.isfinite()


@dataclass(frozen=True)
class Scorer:
    """Computes `metrics` over any set of batches.

    R² is against `variance`, that of the whole test set, because that of a client's few samples can be near zero.
    """

    metrics: dict[str, Metric]
    loss: Loss
    variance: float

    def extract_inputs(self, batch: PredictionBatch, weight: float = 1) -> MetricInputs:
        """Return what the metrics need from `batch`, in which every row has this `weight`."""
        inputs = {}
        for name, metric in self.metrics.items() if batch.valid_mask.any() else ():
            if metric == "loss":
                value, loss_weight = self.loss.compute_score(batch.outputs, batch.targets, int(batch.valid_mask.sum()))
                columns: Sequence[Tensor] = [value[None]]
            else:
                columns, loss_weight = self._extract_columns(metric, batch), 1
            if loss_weight:
                weights = torch.full(columns[0].shape[:1], weight * loss_weight)
                inputs[name] = (*(column.cpu() for column in columns), weights)
        return inputs

    def compute_metrics(self, batches: Sequence[MetricInputs]) -> dict[str, float]:
        """Return each metric by name. It is NaN if no target is valid or a prediction is not finite."""
        values = dict.fromkeys(self.metrics, math.nan)
        for name, metric in self.metrics.items():
            if not (inputs := [batch[name] for batch in batches if name in batch]):
                continue
            columns = list(map(_concatenate_padded, zip(*inputs, strict=True)))
            if callable(metric) and not (_get_sklearn_input_name(metric) and _get_parameter(metric, "sample_weight")):
                columns = _resample_rows(columns)
            if callable(metric) and not _get_sklearn_input_name(metric):
                values[name] = float(metric(*columns[:2]))
            elif all(column.isfinite().all() for column in columns):
                values[name] = float(self._compute_metric(metric, *(column.numpy() for column in columns)))
        return values

    def _extract_columns(self, metric: Metric, batch: PredictionBatch) -> tuple[Tensor, ...]:
        input_name = _get_sklearn_input_name(metric)
        is_classification = batch.semantics.task_type in ("multiclass", "binary")
        if metric == "accuracy" or (input_name == "y_pred" and is_classification):
            y_true, y_pred, is_valid = batch.predict_classes()
            arrays = y_true[is_valid], y_pred[is_valid]
            # Masked cells become true negatives, which precision, recall and F-scores do not count.
            is_by_label = batch.is_multi_label and _averages_labels(metric)
            return tuple(map(batch.restore_columns, arrays)) if is_by_label else arrays
        if metric == "perplexity":
            if batch.semantics.task_type != "multiclass":
                raise UserError('Task: the metric "perplexity" needs a loss over classes, such as cross-entropy')
            return (-batch.predict_expected_values().gather(1, batch.y_true[batch.valid_mask, None])[:, 0].log(),)
        if callable(metric) and not input_name:
            return batch.outputs, batch.targets
        y_true, y_score = batch.y_true[batch.valid_mask], batch.predict_expected_values()
        if metric == "auc" and y_true.is_floating_point():
            if batch.semantics.task_type == "regression" and ((y_true != 0) & (y_true != 1)).any():
                raise UserError('Task: the metric "auc" needs targets that are classes')
            y_true = y_true > 0.5
        if y_score.shape[1:] == (2,):
            y_score = y_score[:, 1]
        elif batch.is_multi_label and metric != "r2":
            return tuple(map(batch.restore_columns, (y_true, y_score, batch.valid_mask[batch.valid_mask].long())))
        return y_true, y_score

    def _compute_metric(self, metric: Metric, *columns: NDArray[Any]) -> Any:
        *arrays, weights = columns
        if metric in ("loss", "perplexity"):
            mean = np.average(arrays[0], weights=weights)
            return mean if metric == "loss" else math.exp(min(mean, 700))

        # A simulation scores each client, and scikit-learn's validation would cost a hundred times these means.
        if metric in ("accuracy", "r2"):
            y_true, y_pred = arrays[0], arrays[1].reshape(arrays[0].shape)
            if metric == "r2":
                return 1 - np.average(np.square(y_true - y_pred), weights=weights) / self.variance
            if y_true.dtype.kind == "f" and (y_true % 1).any():
                raise UserError('Task: the metric "accuracy" needs targets that are classes')
            return np.average(y_true == y_pred, weights=weights)
        with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
            y_true, predictions, *masks = arrays
            function = metric if callable(metric) else sklearn.metrics.roc_auc_score
            # A column that `_concatenate_padded` padded is -100.
            is_valid = masks[0] > 0 if masks else np.broadcast_to(True, predictions.shape)
            if callable(metric) and is_valid.all():
                return _call_weighted(function, y_true, predictions, weights)
            # Each class or label against the rest, on the rows where it is not masked.
            y_true, predictions, is_valid = (x.reshape(len(x), -1) for x in (y_true, predictions, is_valid))
            y_true = y_true if y_true.shape == predictions.shape else y_true == np.arange(predictions.shape[1])
            scores = [
                _call_weighted(function, y_true[rows, label], predictions[rows, label], weights[rows])
                for label, rows in enumerate(is_valid.T)
                if len(np.unique(y_true[rows, label])) > 1  # One that is never or always true has no curve.
            ]
            return np.mean(scores) if scores else math.nan


def _call_weighted(metric: Callable[..., Any], y_true: Any, predictions: Any, weights: NDArray[Any]) -> Any:
    return metric(y_true, predictions, **{"sample_weight": weights} if weights.min() < weights.max() else {})


def _resample_rows(columns: list[Tensor]) -> list[Tensor]:
    """Repeat rows in proportion to their weights, the last column, for a metric that cannot take weights."""
    weights = columns[-1].double()
    if weights.min() == weights.max():
        return columns
    row_count = min(round(float(weights.sum() / weights.min())), _MAX_RESAMPLING_FACTOR * len(weights))
    rows = torch.searchsorted(weights.cumsum(0), (torch.arange(row_count) + 0.5) * (weights.sum() / row_count))
    return [*(column[rows] for column in columns[:-1]), torch.ones(row_count)]


def _get_parameter(metric: Metric, name: str) -> inspect.Parameter | None:
    return inspect.signature(metric).parameters.get(name) if callable(metric) else None


def _averages_labels(metric: Metric) -> bool:
    """Whether it is a scikit-learn function with an `average` over labels, such as "macro"."""
    average = _get_parameter(metric, "average")
    return average is not None and average.default != "binary"


def _get_sklearn_input_name(metric: Metric) -> str | None:
    """Return the name of the second parameter of a function of `(y_true, ...)`, and otherwise None."""
    names = list(inspect.signature(metric).parameters) if callable(metric) else []
    return names[1] if names[:1] == ["y_true"] and len(names) > 1 else None


def _concatenate_padded(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate batches of sequences, padding floats with 0 and integer targets with -100."""
    if len({tensor.shape[1:] for tensor in tensors}) > 1:
        sizes, fill = np.max([tensor.shape for tensor in tensors], 0), 0 if tensors[0].is_floating_point() else -100
        paddings = ([n for gap in (sizes - tensor.shape)[:0:-1] for n in (0, int(gap))] for tensor in tensors)
        tensors = [torch.nn.functional.pad(*pair, value=fill) for pair in zip(tensors, paddings, strict=True)]
    return torch.cat(list(tensors))
