"""Evaluates one model at a time on held-out samples."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.utils.data import Dataset

from shufflefl_mq.errors import UserError
from shufflefl_mq.evaluation.metrics import MetricInputs, PredictionBatch, Scorer, resolve_metrics
from shufflefl_mq.protocol.layout import Weights
from shufflefl_mq.protocol.table_schema import Table
from shufflefl_mq.training.data.batch import Batch
from shufflefl_mq.training.data.partition import Indices
from shufflefl_mq.training.data.samples import describe_row, prepare_samples
from shufflefl_mq.training.fine_tuning import minimise_objective
from shufflefl_mq.training.gradients.forward import ForwardPass
from shufflefl_mq.training.gradients.loss import Loss
from shufflefl_mq.training.model import build_model, decode_personal_tensors, load_tensors, load_weights
from shufflefl_mq.training.task import Task
from shufflefl_mq.training.validation import describe_error, find_invalid_row, find_non_finite_value

_MAX_FORWARD_ROWS, _MAX_FORWARD_ELEMENTS = 512, 1 << 24
_BASELINE_STEPS = 10
_MAX_BASELINE_ELEMENTS = 1 << 21  # With more outputs than this, the best constant is taken to be the mean.


class RowOwners(NamedTuple):
    """For each row of a dataset, the index of its owner and its weight in a score."""

    indices: Indices
    weights: NDArray[np.float64]

    @classmethod
    def from_row_counts(cls, row_counts: Sequence[int], owner_weights: ArrayLike = 1.0) -> Self:
        """Divide each owner's weight among its consecutive rows. Training averages over people in the same way."""
        row_weights = np.asarray(owner_weights, np.float64) / np.maximum(row_counts, 1)
        return cls(np.repeat(np.arange(len(row_counts)), row_counts), np.repeat(row_weights, row_counts))


class Evaluator:
    """Scores global weights on a fixed dataset. The constructor validates the data and every metric.

    Without `owners`, every row has the same weight.
    """

    def __init__(self, task: Task, dataset: Dataset[Any], device: str = "cpu", owners: RowOwners | None = None) -> None:
        self._task, self._model, self._loss = task, build_model(task, device).eval(), Loss(task.loss, device)
        self._forward = ForwardPass(self._model, device, classes_second=self._loss.is_class_loss)
        self._arguments = dataset, device, owners
        self.samples = prepare_samples(dataset, task.features, task.collate)
        if not len(self.samples):
            raise UserError("the data to score on has no samples")
        self._batch_size = 2
        self._state: bytes | None = None
        self._initial_tensors: dict[str, Tensor] = {}
        self._row_weights = np.ones(len(self.samples)) if owners is None else owners.weights
        try:
            self._example = self._predict_batch(self.samples.select_rows(range(min(2, len(self.samples)))))
            self._batch_size = min(max(_MAX_FORWARD_ELEMENTS // self._example.outputs.numel(), 1), _MAX_FORWARD_ROWS)
        finally:
            self.validate_dataset(dataset)  # Replaces any error above with its row and cause.
        self._batches = self.make_batches(np.arange(len(self.samples)))
        metrics = resolve_metrics(task.metrics, self._example.semantics)
        self.primary_metric = next(iter(metrics))
        """The name of the first metric."""
        try:
            self.scorer = Scorer(metrics, self._loss, self._compute_target_variance() if "r2" in metrics else math.nan)
            self.scorer.compute_metrics(self.extract_inputs(self._batches[:1]))
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"Task: a metric cannot score (outputs, targets): {describe_error(error)}") from error

    def __call__(self, weights: Weights) -> float:
        """Return the primary metric of the shared `weights`."""
        return self.evaluate_weights(weights)[self.primary_metric]

    def with_table(self, table: Table | None) -> Evaluator:
        """Return an evaluator of the same samples under the encoding of `table`."""
        task = self._task.bind_table(table)
        return self if task is self._task else Evaluator(task, *self._arguments)

    def evaluate_weights(self, weights: Weights) -> dict[str, float]:
        """Return every metric of the shared `weights`, by name."""
        self.load_global_weights(weights)
        return self.scorer.compute_metrics(self.extract_inputs(self._batches))

    def evaluate_constant_baseline(self) -> dict[str, float]:
        """Return the metrics of the best constant output."""
        output, inputs = self._optimise_constant_output(self._compute_mean_output()), []
        for batch, weight in self._iterate_target_batches():
            inputs.append(self.scorer.extract_inputs(batch._replace(outputs=output.expand_as(batch.outputs)), weight))
        return self.scorer.compute_metrics(inputs)

    def load_global_weights(self, weights: Weights) -> None:
        """Load shared `weights`, and reset the personal layers and buffers that a client's state changed."""
        load_tensors(self._model, self._initial_tensors)
        load_weights(self._task, self._model, weights)
        self._state, self._initial_tensors = None, {}

    def load_client_state(self, state: bytes) -> None:
        """Load a client's personalised model."""
        if state != self._state:  # Clients that keep the global model have one state.
            tensors = decode_personal_tensors(state)
            if not self._initial_tensors:
                current = self._model.state_dict()
                self._initial_tensors = {name: current[name].clone() for name in current.keys() & tensors}
            load_tensors(self._model, tensors)
            self._state = state

    def extract_inputs(self, batches: Iterable[tuple[Batch, float]]) -> list[MetricInputs]:
        """Apply the loaded model to `batches` from `make_batches`, and return what `scorer` needs."""
        return [self.scorer.extract_inputs(self._predict_batch(batch), weight) for batch, weight in batches]

    def make_batches(self, row_indices: Indices) -> list[tuple[Batch, float]]:
        """Batch these rows of the samples. Each batch comes with the weight that all of its rows have."""
        batches, row_weights = [], self._row_weights[row_indices]
        for weight in np.unique(row_weights).tolist():
            equal_rows = row_indices[row_weights == weight]
            for chunk in np.array_split(equal_rows, math.ceil(len(equal_rows) / self._batch_size)):
                # A range selects a view of the samples, and a list a copy.
                is_range = (np.diff(chunk) == 1).all()
                selection = range(chunk[0], chunk[-1] + 1) if is_range else chunk.tolist()
                batches.append((self.samples.select_rows(selection), weight))
        return batches

    @torch.no_grad()
    def compute_outputs(self, batch: Batch) -> Tensor:
        """Return the loaded model's outputs for `batch`."""
        return self._forward(batch.tree_spec, batch.tensors)

    def _predict_batch(self, batch: Batch) -> PredictionBatch:
        return PredictionBatch.from_outputs(self._loss, self.compute_outputs(batch), batch.targets)

    def validate_dataset(self, dataset: Dataset[Any]) -> None:
        """Raise `UserError` for the first sample that cannot be scored."""
        samples = prepare_samples(dataset, self._task.features, self._task.collate)
        for rows, batch in samples.iterate_batches(self._batch_size):
            if cause := self._find_batch_error(batch):
                row, cause = find_invalid_row(samples, rows, cause, self._find_batch_error)
                location = "" if row is None else f"{describe_row(dataset, row)}: "
                raise UserError(f"cannot score on this data: {location}{cause}")

    def _find_batch_error(self, batch: Batch) -> str | None:
        try:
            outputs = self.compute_outputs(batch)
            if cause := self._loss.find_target_error(outputs, batch.targets):
                return cause
            loss = self._loss(*self._loss.align_inputs(outputs.clone(), batch.targets.clone()))
        except Exception as error:  # noqa: BLE001 - the user's code may raise anything
            return describe_error(error)
        finally:
            self._loss.restore_attributes()
        return find_non_finite_value(batch) if outputs.isnan().any() or not loss.isfinite() else None

    def _iterate_target_batches(self) -> Iterator[tuple[PredictionBatch, float]]:
        """Yield the batches with placeholder outputs, whose shape takes one forward pass for each signature."""
        placeholders: dict[Any, Tensor] = {}
        for batch, weight in self._batches:
            if (key := (batch.signature, batch.row_count)) not in placeholders:
                outputs = self.compute_outputs(batch)
                placeholders[key] = outputs.new_zeros(()).expand(outputs.shape)
            yield PredictionBatch.from_outputs(self._loss, placeholders[key], batch.targets), weight

    def _gather_targets(self, *, flatten: bool = False) -> tuple[Tensor, Tensor]:
        """Return every label and its weight, which is 0 where the loss ignores it. Ragged batches are flattened."""
        labels, weights = [], []
        for batch, weight in self._iterate_target_batches():
            labels.append(batch.y_true.double().where(batch.valid_mask, 0))
            weights.append(batch.valid_mask.double() * weight)
        if flatten or len({tensor.shape[1:] for tensor in labels}) > 1:
            labels, weights = list(map(torch.flatten, labels)), list(map(torch.flatten, weights))
        return torch.cat(labels), torch.cat(weights)

    def _compute_target_variance(self) -> float:
        """Return the variance about each column's mean, as in scikit-learn's R²."""
        y_true, weights = self._gather_targets()
        # Shifted by a true value, so that a constant column has a variance of exactly 0.
        y_true = y_true - y_true.gather(0, weights.argmax(0, keepdim=True))
        deviations = y_true - ((y_true * weights).sum(0) / weights.sum(0)).nan_to_num()
        return float((deviations.square() * weights).sum() / weights.sum()) or math.nan

    def _compute_mean_output(self) -> Tensor:
        semantics, outputs = self._example.semantics, self._example.outputs
        y_true, weights = self._gather_targets(flatten=semantics.task_type == "multiclass")
        if semantics.task_type == "multiclass":
            mean = y_true.long().bincount(weights, outputs.shape[semantics.class_axis]) / weights.sum()
            mean = mean.view([-1 if axis == semantics.class_axis else 1 for axis in range(outputs.ndim)])
        elif y_true.shape[1:] == outputs.shape[1:]:
            mean = (y_true * weights).sum(0) / weights.sum(0)
        else:
            mean = (y_true * weights).sum() / weights.sum()
            mean = mean.expand(outputs.shape[1:] if outputs.ndim == 2 and not self._task.collate else ())
        return semantics.apply_link(mean.nan_to_num().to(outputs))

    def _optimise_constant_output(self, output: Tensor) -> Tensor:
        """Under class weights or an absolute error, the best constant is not the mean."""
        semantics = self._example.semantics
        is_probability = semantics.task_type in ("multiclass", "binary") and semantics.link == "none"
        if is_probability or len(self.samples) * self._example.outputs[0].numel() > _MAX_BASELINE_ELEMENTS:
            return output
        batches = [(batch, weight) for batch, weight in self._iterate_target_batches() if batch.valid_mask.any()]

        def to_output(theta: Tensor) -> Tensor:
            values = theta.view(output.shape).to(output)
            # NLLLoss needs log-probabilities.
            return values.log_softmax(semantics.class_axis) if semantics.task_type == "multiclass" else values

        @torch.enable_grad()
        def evaluate_objective(theta: Tensor, _active_mask: Tensor) -> tuple[Tensor, Tensor]:
            gradient, value, leaf = torch.zeros_like(theta), theta.new_zeros(1, 1), theta.detach().requires_grad_()
            for batch, weight in batches:
                outputs = to_output(leaf).expand_as(batch.outputs)
                loss, loss_weight = self._loss.compute_score(outputs, batch.targets, int(batch.valid_mask.sum()))
                loss = loss * (weight * loss_weight)
                gradient += torch.autograd.grad(loss, leaf)[0]
                value += loss.detach().float()
            return gradient, value

        return to_output(minimise_objective(evaluate_objective, output.float().reshape(1, -1), _BASELINE_STEPS))
