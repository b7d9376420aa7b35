"""Fine-tuning without hyperparameters: each client estimates its proximal weight and learning rate.

Every tensor has one row for each client, and no operation mixes rows. Per-client scalars are column vectors.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

type Objective = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""Maps `theta` and a mask of active clients to each client's gradient and mean loss on all of its rows."""

_PRIOR_ROWS = 4  # The global model always counts for at least this many of the client's rows.
_NOISE_MARGIN = 1.5  # The noise is estimated from few folds, so a gradient must exceed it by this factor.
_SECANT_CORRECTION = 1.5  # For a rare event, the ratio of the curvature at the global model to the secant estimate.
_SEARCH_STEPS = 8
# A new row's outputs can change many times as much as those of the client's rows, so a step is tested at a multiple.
_MAX_EXTRAPOLATION = 24  # Empirical. An input far beyond 20 standard deviations can overflow a double exponential.
_MAX_DISTANCE_EXTRAPOLATION = 4  # Enough for a loss that grows at most quadratically.
_MAX_HALVINGS = 6
_CONVERGENCE_TOLERANCE = 1e-4  # Of the first squared gradient.


class GradientEstimate(NamedTuple):
    """The gradient at the global model, and its expected squared norm if that model were optimal for the client."""

    gradient: Tensor
    noise_variance: Tensor
    row_counts: Tensor

    @classmethod
    def from_folds(cls, folds: Iterable[tuple[Tensor, Tensor]]) -> GradientEstimate:
        """Combine each fold's gradient and row count. With one fold, `noise_variance` is NaN."""
        total: Tensor | None = None
        squares = rows = count = torch.zeros(())
        for gradient, size in folds:
            squares, rows, count = squares + size * _compute_squared_norms(gradient), rows + size, count + (size > 0)
            total = gradient.mul_(size) if total is None else total.addcmul_(gradient, size)
        assert total is not None
        mean = total.div_(rows.clamp(min=1))
        variance = (squares / rows - _compute_squared_norms(mean)).clamp(min=0)
        return cls(mean, (variance / (count - 1)).where(count > 1, torch.nan), rows)


def fine_tune_proximal(
    objective: Objective, start: Tensor, estimate: GradientEstimate, steps: int, *, dispersion: float
) -> Tensor:
    """Minimise `f(theta) + proximal_weight / 2 * |theta - start|^2`. `dispersion` is `Loss.dispersion`.

    A `proximal_weight` of `curvature * noise / signal` shrinks the client's optimal step along the gradient by
    `signal / (signal + noise)`, which minimises the expected error. Without signal, the result is `start`.
    """
    noise, rows = estimate.noise_variance / _compute_squared_norms(estimate.gradient), estimate.row_counts
    if not (is_active := _NOISE_MARGIN * noise < 1).any():
        return start
    # Under a sum or a ranking loss, its gradient differs from the mean gradient of the folds.
    descent = _GradientDescent(objective, start, is_active)
    # Rows without a rare event agree by chance. A likelihood's noise is its curvature (Fisher information).
    fisher_noise = dispersion * _SECANT_CORRECTION * descent.curvature / rows
    noise = noise.maximum(fisher_noise / _compute_squared_norms(descent.gradient))
    signal = 1 - _NOISE_MARGIN * noise
    relative_weight = noise / signal + _PRIOR_ROWS / rows
    proximal_weight = descent.curvature * relative_weight
    is_active = is_active & (signal > 0) & proximal_weight.isfinite()
    theta = descent.minimise_loss(proximal_weight, steps, is_active)
    # A step with a higher signal-to-noise ratio is tested at a smaller multiple.
    max_factor = _MAX_EXTRAPOLATION if dispersion else _MAX_DISTANCE_EXTRAPOLATION
    factor = (max_factor * relative_weight).clamp(1, max_factor).where(is_active, 1)
    return start - descent.limit_step(start - theta, factor, is_active, limits_growth=dispersion > 0)


def minimise_objective(objective: Objective, start: Tensor, steps: int) -> Tensor:
    """Minimise `objective` from `start`, without a proximal term."""
    descent = _GradientDescent(objective, start, start.new_ones((len(start), 1), dtype=torch.bool))
    return descent.minimise_loss(torch.zeros_like(descent.curvature), steps, descent.curvature > 0)


class _GradientDescent:
    """An objective, with its gradient, loss and curvature at `start`."""

    def __init__(self, objective: Objective, start: Tensor, is_active: Tensor) -> None:
        self._objective, self._start = objective, start
        self.gradient, self._loss = objective(start, is_active)
        self.curvature = self._estimate_curvature(is_active)

    def minimise_loss(self, proximal_weight: Tensor, steps: int, is_active: Tensor) -> Tensor:
        """Descend with the step sizes of Barzilai and Borwein (1988), rejecting any step that increases the loss."""
        if not is_active.any():
            return self._start
        learning_rate = (1 / (self.curvature + proximal_weight)).where(is_active, 0)
        proximal_weight = proximal_weight.where(is_active, 0)
        delta, gradient, loss = self._start.new_zeros(self._start.shape), self.gradient, self._loss
        square = first_square = _compute_squared_norms(gradient)
        for _ in range(steps):
            if not (is_active := is_active & (square > _CONVERGENCE_TOLERANCE * first_square)).any():
                break
            new_delta = torch.addcmul(delta, gradient, learning_rate)
            new_gradient, new_loss = self._objective(self._start - new_delta, is_active)
            new_square = _compute_squared_norms(new_gradient.addcmul_(new_delta, proximal_weight, value=-1))
            new_loss = new_loss + proximal_weight / 2 * _compute_squared_norms(new_delta)
            is_better = is_active & (new_loss <= loss) & new_square.isfinite()
            decrease = square - torch.linalg.vecdot(gradient, new_gradient)[:, None]
            learning_rate = learning_rate * (square / decrease.clamp(min=0)).clamp(0.25, 2).where(is_better, 0.25)
            delta, gradient = new_delta.where(is_better, delta), new_gradient.where(is_better, gradient)
            loss, square = new_loss.where(is_better, loss), new_square.where(is_better, square)
        return self._start - delta

    def limit_step(self, step: Tensor, factor: Tensor, is_active: Tensor, *, limits_growth: bool) -> Tensor:
        """Halve `step` until the loss at `start ± factor * step` is close to quadratic.

        An overshoot must not cost much more than the opposite step, as it does when all rows lie on one side of a
        quantile. With `limits_growth`, neither may cost more than under a quadratic loss, since a loss with
        exponentials can be low on the client's rows and overflow on a new one.
        """
        for _ in range(_MAX_HALVINGS):
            if not is_active.any():
                break
            points = (self._start + sign * factor * step for sign in (-1, 1))
            forward, backward = (self._objective(point, is_active)[1] - self._loss for point in points)
            is_safe = forward <= 2 * backward.abs()
            if limits_growth:
                linear_term = torch.linalg.vecdot(self.gradient, step)[:, None].abs()
                is_safe &= forward.maximum(backward) <= (factor + factor.square() / 2) * linear_term
            is_active = is_active & ~is_safe
            step = (step / 2).where(is_active, step)
        return step.where(~is_active, 0)

    def _estimate_curvature(self, is_active: Tensor) -> Tensor:
        """Return the secant curvature over the distance that halves the gradient, so an L1 loss has one too."""
        norm = _compute_squared_norms(self.gradient).sqrt()
        direction = (self.gradient / norm).nan_to_num_()
        distance = 0.01 * _compute_squared_norms(self._start).sqrt().clamp(min=0.01)
        is_active = is_active & (norm > 0)
        for _ in range(_SEARCH_STEPS):
            if not is_active.any():
                break
            gradient = self._objective(torch.addcmul(self._start, direction, distance, value=-1), is_active)[0]
            decrease = 1 - torch.linalg.vecdot(gradient, direction)[:, None] / norm
            factor = (0.5 / decrease.nan_to_num(nan=torch.inf).clamp(min=0)).clamp(1 / 8, 8)
            distance = (distance * factor).where(is_active, distance)
            is_active = is_active & ((factor < 0.7) | (factor > 1.4))
        return 0.5 * norm / distance


def _compute_squared_norms(vectors: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(vectors, dim=1, keepdim=True)
    return norms.square()
