"""Measuring updates before noise, which only a simulation may do."""

from collections.abc import Sequence
from typing import Any

import torch

from shufflefl_mq.aggregation.model_update import ModelUpdateEncoder, TrainingResult
from shufflefl_mq.parties.client.reporter import Learner
from shufflefl_mq.privacy.policy import Policy
from shufflefl_mq.protocol.layout import Weights


class UpdateMonitor:
    """A learner that also measures its updates, once projected, against their round's clip norm."""

    def __init__(self, learner: Learner, policy: Policy) -> None:
        self._learner, self._clips_values = learner, policy.mechanism == "laplace"
        self.update_count, self.clipped_count = 0, 0.0
        self._clip_norm, self._previous_norm_sum = policy.clip_norm, 0.0
        self._round_sum = torch.zeros(policy.update_length)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._learner, name)

    def begin_round(self, clip_norm: float) -> None:
        """Close the previous round's sum, and start one with `clip_norm`."""
        self._clip_norm, self._previous_norm_sum = clip_norm, self._compute_norm_sum()
        self._round_sum.zero_()

    def train(
        self,
        weights: Weights,
        clients: Sequence[int],
        states: Sequence[bytes | None],
        encoder: ModelUpdateEncoder | None = None,
    ) -> TrainingResult:
        result = self._learner.train(weights, clients, states, encoder)
        # In torch, because numpy's BLAS would start threads of its own that spin on the same cores.
        rows = torch.from_numpy(result.updates)
        norms = torch.linalg.vector_norm(rows, dim=1)
        if not (finite := norms.isfinite()).all():
            rows, norms = rows[finite], norms[finite]
        if self._clips_values:
            values, size = rows / self._clip_norm, rows.shape[1]
            self._round_sum += values.clamp(-1, 1).sum(0) / size**0.5
            self.clipped_count += int((values.abs() > 1).sum()) / size
        else:
            self._round_sum += norms.clamp(min=self._clip_norm).reciprocal() @ rows
            self.clipped_count += int((norms > self._clip_norm).sum())
        self.update_count += len(clients)
        return result

    @property
    def mean_norm(self) -> float:
        """The norm of a round's mean clipped update, relative to the maximum after clipping."""
        return self._compute_norm_sum() / self.update_count

    def _compute_norm_sum(self) -> float:
        return self._previous_norm_sum + float(torch.linalg.vector_norm(self._round_sum))
