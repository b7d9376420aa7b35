"""One training or fine-tuning call for a set of clients, from their saved states to their new states."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shufflefl_mq.protocol.settings import TrainingSettings
from shufflefl_mq.training import fine_tuning, pfedme
from shufflefl_mq.training.data.batch import Batch
from shufflefl_mq.training.data.samples import Samples
from shufflefl_mq.training.gradients.grouped import GroupedGradients
from shufflefl_mq.training.gradients.isolated import IsolatedGradients
from shufflefl_mq.training.out_of_memory import raise_if_out_of_memory
from shufflefl_mq.training.state import ClientState, encode_client_states

type GradientComputer = GroupedGradients | IsolatedGradients
type _Fold = tuple[list[Batch | None], Tensor]

_FOLD_COUNT = 6
_MAX_FINE_TUNE_BATCHES = 64  # Fine-tuning reads every row at each step, so a larger client is subsampled.


class ClientInput(NamedTuple):
    """One client's samples and saved state."""

    samples: Samples
    state: ClientState


class LocalTraining:
    """The work of one call. `errors` holds each client's first error, by its index in `clients`."""

    def __init__(
        self, gradients: GradientComputer, settings: TrainingSettings, weights: Tensor, clients: Sequence[ClientInput]
    ) -> None:
        self._network = network = gradients.network
        self._gradients, self._settings, self._clients = gradients, settings, clients
        self._row_counts = [len(client.samples) for client in clients]
        self._active_indices = [index for index, count in enumerate(self._row_counts) if count]
        self._global_weights = weights.expand(len(clients), -1)
        self._buffers = {name: self._stack_saved_tensor(name, initial) for name, initial in network.buffers.items()}
        # Unseeded, so that one client's random numbers do not depend on how many another has drawn.
        self._rng = np.random.default_rng()
        self.errors: dict[int, Exception] = {}
        self.initial_losses: Tensor | None = None

    def compute_updates(self, *, save_states: bool) -> tuple[Tensor, list[bytes]]:
        """Return the updates and the new states, which are empty without `save_states`."""
        warm_start, shared_count = self._settings.warm_start, self._network.shared_parameter_count
        shared = self._global_weights - warm_start * self._stack_last_updates() if warm_start else self._global_weights
        start = self._append_personal_weights(shared)
        delta, updates = pfedme.run_local_rounds(start, shared_count, self._sample_gradient_functions(), self._settings)
        self._record_non_finite_errors([updates])
        if not save_states:
            return updates, [b""] * len(start)
        return updates, self._encode_states(start - delta, updates if warm_start else None)

    def fine_tune(self, *, local_only: bool, use_all_rows: bool) -> list[bytes]:
        """Return the fine-tuned states. With `local_only`, no proximal term ties them to the global weights."""
        settings, theta = self._settings, self._append_personal_weights(self._global_weights)
        steps = settings.alone_steps if local_only else settings.final_steps
        if parameters := settings.local_only_parameters if local_only else settings.fine_tune_parameters:
            shared_count = self._network.shared_parameter_count
            theta = pfedme.fine_tune_fixed(theta, shared_count, self._sample_gradient_functions(), steps, *parameters)
        elif steps:
            theta = self._fine_tune_adaptively(theta, steps, local_only=local_only, use_all_rows=use_all_rows)
        return self._encode_states(theta, self._stack_last_updates() if settings.warm_start else None)

    def _fine_tune_adaptively(self, start: Tensor, steps: int, *, local_only: bool, use_all_rows: bool) -> Tensor:
        max_rows = None if use_all_rows else _MAX_FINE_TUNE_BATCHES * self._settings.batch_size
        rows: list[list[int]] = [self._rng.permutation(n)[:max_rows].tolist() if n else [] for n in self._row_counts]
        self._refresh_buffers(start, steps)
        objective = partial(self._evaluate_objective, self._split_folds(rows, 1))
        if local_only:
            return fine_tuning.minimise_objective(objective, start, steps)
        # A fold that is too small for the loss gives NaN, and its client then keeps the global model.
        estimate = fine_tuning.GradientEstimate.from_folds(
            (self._gradients(start, self._buffers, batches, eval_mode=True).gradients, counts)
            for batches, counts in self._split_folds(rows, _FOLD_COUNT)
        )
        dispersion = self._network.loss.dispersion
        return fine_tuning.fine_tune_proximal(objective, start, estimate, steps, dispersion=dispersion)

    def _refresh_buffers(self, start: Tensor, max_passes: int) -> None:
        """Update the running statistics for the global model, because fine-tuning runs in eval mode."""
        buffers = [buffer for name, buffer in self._buffers.items() if name not in self._network.fixed_buffers]
        active = self._active_indices if buffers else []
        for _ in range(max_passes):
            if not active:
                return
            before = [buffer.clone() for buffer in buffers]
            self._compute_gradients(self._sample_batches(active), start)
            changes = [(old != new).reshape(len(start), -1) for old, new in zip(before, buffers, strict=True)]
            # Each client stops when its buffers have converged.
            active = torch.cat(changes, 1).any(1).nonzero().flatten().tolist()

    def _split_folds(self, rows_by_client: list[list[int]], min_count: int) -> list[_Fold]:
        """Split each client's rows into at least `min_count` folds, each with its batches and their row counts."""
        batch_size = self._settings.batch_size
        counts = [max(min(min_count, len(rows)), math.ceil(len(rows) / batch_size)) for rows in rows_by_client]
        folds = []
        for fold in range(max(1, *counts)):
            selected = [rows[fold::n] if fold < n else [] for rows, n in zip(rows_by_client, counts, strict=True)]
            sizes = torch.tensor([[float(len(rows))] for rows in selected], device=self._global_weights.device)
            folds.append(([self._select_batch(index, rows) for index, rows in enumerate(selected)], sizes))
        return folds

    def _evaluate_objective(self, folds: list[_Fold], theta: Tensor, active_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return each client's gradient and mean loss over `folds`. If the model raises, the gradient is NaN."""
        rows = torch.stack([counts for _, counts in folds]).sum(0)
        gradient, loss, mask = None, torch.zeros_like(rows), active_mask.flatten().tolist()
        for batches, counts in folds:
            active_batches = [batch if is_active else None for batch, is_active in zip(batches, mask, strict=True)]
            result, fraction = self._gradients(theta, self._buffers, active_batches, eval_mode=True), counts / rows
            losses = result.losses.nan_to_num(torch.inf, torch.inf)
            if (is_nan := result.losses.isnan()).any():
                # A batch whose targets are all ignored has a loss of NaN too, but a gradient of zero.
                losses[is_nan & ~result.gradients.any(1)] = 0
            term = result.gradients if len(folds) == 1 else result.gradients.mul_(fraction)
            gradient = term if gradient is None else gradient.add_(term)
            loss += fraction * losses[:, None]
        assert gradient is not None
        return gradient, loss

    def _sample_gradient_functions(self) -> Iterator[pfedme.GradientFunction]:
        while True:
            yield partial(self._compute_gradients, self._sample_batches(self._active_indices))

    def _sample_batches(self, indices: Sequence[int]) -> list[Batch | None]:
        size = self._settings.batch_size
        batches: list[Batch | None] = [None] * len(self._clients)
        for index in indices:
            count = self._row_counts[index]
            rows = range(count) if count <= size else self._rng.choice(count, size, replace=False).tolist()
            batches[index] = self._select_batch(index, rows)
        return batches

    def _select_batch(self, index: int, row_indices: Sequence[int]) -> Batch | None:
        samples = self._clients[index].samples
        if not row_indices or index in self.errors:
            return None
        try:
            return samples.get_full_batch() if len(row_indices) == len(samples) else samples.select_rows(row_indices)
        except Exception as error:  # noqa: BLE001 - the user's collate function may raise anything
            raise_if_out_of_memory(error)
            self.errors[index] = error
            return None

    def _compute_gradients(self, batches: Sequence[Batch | None], theta: Tensor) -> Tensor:
        result = self._gradients(theta, self._buffers, batches)
        self.errors = result.errors | self.errors
        if self.initial_losses is None:
            self.initial_losses = result.losses
        return result.gradients

    def _stack_last_updates(self) -> Tensor:
        zeros, updates = torch.zeros(self._network.shared_parameter_count), (c.state.last_update for c in self._clients)
        return torch.stack([zeros if update is None else update for update in updates]).to(self._network.device)

    def _stack_saved_tensor(self, name: str, initial: Tensor) -> Tensor:
        """Stack each client's saved tensor `name`, with `initial` as the default."""
        stacked = initial.detach().expand(len(self._clients), *initial.shape)
        stacked = stacked.clone(memory_format=torch.contiguous_format)
        for index in () if name in self._network.fixed_buffers else self._active_indices:
            if (saved := self._clients[index].state.tensors.get(name)) is not None:
                stacked[index] = saved
        return stacked

    def _append_personal_weights(self, shared: Tensor) -> Tensor:
        parameters = self._network.personal_parameters.items()
        personal = [self._stack_saved_tensor(*item).reshape(len(shared), -1).float() for item in parameters]
        return torch.cat([shared, *personal], 1) if personal else shared

    def _encode_states(self, theta: Tensor, last_updates: Tensor | None) -> list[bytes]:
        tensors = self._network.unflatten_parameters(theta)
        tensors |= {name: self._buffers[name] for name in sorted(self._network.saved_buffers)}
        exempt = self._network.non_finite_buffers
        self._record_non_finite_errors([tensor for name, tensor in tensors.items() if name not in exempt])
        return encode_client_states(tensors, last_updates, self._active_indices)

    def _record_non_finite_errors(self, tensors: Sequence[Tensor]) -> None:
        # A sum is finite only if every term is, and is far quicker than testing each.
        sums = torch.stack([tensor.reshape(len(tensor), -1).sum(1, dtype=torch.float32) for tensor in tensors])
        for index in (~sums.isfinite().all(0)).nonzero().flatten().tolist():
            self.errors.setdefault(index, FloatingPointError("scale the inputs, or lower the learning rates"))
