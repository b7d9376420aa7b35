"""A client's end of the evaluation round. Each person is scored in forward passes of their own."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from shufflefl_mq.aggregation import evaluation
from shufflefl_mq.aggregation.evaluation import LOGIT_EDGES, TARGET_RANGE, PersonScores
from shufflefl_mq.aggregation.model_update import Float32Array
from shufflefl_mq.evaluation.metrics import PredictionBatch
from shufflefl_mq.protocol.messages.models import GlobalModel
from shufflefl_mq.protocol.run import Run
from shufflefl_mq.training.gradients.loss import Loss
from shufflefl_mq.training.out_of_memory import suppress_user_errors
from shufflefl_mq.training.trainer import Trainer


class EvaluationEncoder:
    """Scores a model on one random batch of each client's rows. A failure or an unassigned key gives zeros."""

    def __init__(self, run: Run, trainer: Trainer, get_states: Callable[[Sequence[int]], list[bytes | None]]) -> None:
        self._run, self._trainer, self._get_states = run, trainer, get_states

    @property
    def _loss(self) -> Loss:
        return self._trainer.network.loss  # A table's encoding replaces the network.

    def __call__(self, model: GlobalModel, clients: Sequence[int]) -> Float32Array:
        """Return a vector of L2 norm at most 1 for each of `clients`."""
        length = min(evaluation.MAX_VALUE_COUNT, self._run.policy.vector_length)
        vectors, loss_scale = np.zeros((len(clients), length), np.float32), model.scales.loss_scale or 1.0
        for index, (client, state) in enumerate(zip(clients, self._get_states(clients), strict=True)):
            with suppress_user_errors(), self._trainer.reseed_torch(), np.errstate(all="ignore"):
                outputs, targets, get_offset, has_data = self._trainer.predict_rows(model.weights, client, state)
                scores = self._score_batch(
                    PredictionBatch.from_outputs(self._loss, outputs, targets), get_offset, loss_scale
                )
                vectors[index] = evaluation.encode_scores(scores, loss_scale, length) * has_data
            self._loss.restore_attributes()
        return vectors

    def _score_batch(self, batch: PredictionBatch, get_offset: Callable[[], float], loss_scale: float) -> PersonScores:
        if not batch.valid_mask.any():
            return PersonScores("other", math.nan, has_standard_loss=False)
        loss = float(self._loss.compute_score(batch.outputs, batch.targets, int(batch.valid_mask.sum()))[0])
        task_type, is_aligned = batch.semantics.task_type, batch.outputs.shape == batch.targets.shape
        if task_type in ("binary", "multiclass") or (is_aligned and {"accuracy", "auc"} & set(self._run.metrics)):
            return _score_classes(batch, loss)
        if task_type != "regression" or batch.semantics.link != "none" or batch.is_multi_label:
            return PersonScores("other", loss, has_standard_loss=False)
        # The loss at two constant errors gives the error at which it equals `loss_scale`. No row's value is read.
        zeros = torch.zeros_like(batch.targets)
        unit, double = (float(self._loss.compute_score(zeros + error, zeros, zeros.numel())[0]) for error in (1, 2))
        exponent = math.log2(double / unit)
        # After statistics rounds the target is standardised, and a skewed one's typical loss is far below its mean.
        limit = TARGET_RANGE * (max(loss_scale, bool(self._run.statistics_rounds)) / unit) ** (1 / exponent)
        y_true = batch.y_true[batch.valid_mask].double()
        deviations = torch.stack([y_true - get_offset(), y_true - batch.predict_expected_values()]) / limit
        targets, errors = deviations.clamp(-1, 1).numpy()
        moments = np.mean([targets, targets**2, errors**2], axis=1)
        return PersonScores("regression", loss, math.isclose(exponent, 2, rel_tol=1e-3), tail=moments)


def _score_classes(batch: PredictionBatch, loss: float) -> PersonScores:
    y_true, y_pred, is_valid = (tensor.numpy() for tensor in batch.predict_classes())
    y_true, is_correct = y_true[is_valid].astype(np.int64), (y_true == y_pred)[is_valid]
    expected = batch.predict_expected_values()
    probabilities = (expected.sigmoid() if batch.semantics.task_type == "unknown" else expected).clamp(0, 1).numpy()
    if probabilities.ndim == 1:
        probabilities = np.stack([1 - probabilities, probabilities], axis=1)
    log_loss = -np.log(probabilities[np.arange(len(y_true)), y_true]).mean()
    is_multi_label = batch.is_multi_label and batch.semantics.task_type != "multiclass"
    is_binary = probabilities.shape[1] == 2 and not is_multi_label
    labels, scores = (y_true, probabilities[:, 1]) if is_binary else (is_correct, probabilities.max(1))
    histograms = np.zeros((2, len(LOGIT_EDGES) + 1))
    np.add.at(histograms, (labels.astype(np.int64), np.searchsorted(LOGIT_EDGES, np.log(scores / (1 - scores)))), 1)
    # Pooled frequencies say nothing of the best constant for each label.
    class_counts = np.bincount(y_true, minlength=probabilities.shape[1]) * (not is_multi_label)
    return PersonScores(
        "binary" if is_binary else "multiclass",
        loss,
        math.isclose(loss, log_loss, rel_tol=1e-3, abs_tol=1e-4),
        float(is_correct.mean()),
        histograms / len(y_true),
        class_counts / len(y_true),
    )
