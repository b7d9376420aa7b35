"""pFedMe (Dinh, Tran and Nguyen, 2020), on matrices with one row for each client.

A row of `theta` is a personal model: the d shared values, then any personal layers. A row of `w` is the
client's copy of the d shared values. No operation mixes rows.
"""

from collections.abc import Callable, Iterator
from itertools import islice

import torch
from torch import Tensor

from shufflefl_mq.protocol.settings import TrainingSettings

type GradientFunction = Callable[[Tensor], Tensor]
"""The gradient of each client's loss on one batch, at `theta`, in a new tensor."""

_FINE_TUNE_MOMENTUM = 0.8


def run_local_rounds(
    start: Tensor, shared_count: int, gradient_functions: Iterator[GradientFunction], settings: TrainingSettings
) -> tuple[Tensor, Tensor]:
    """Run R local rounds of K steps from `theta = start`, and return `start - theta` and `start - w`.

    The deltas are stored apart from the weights, where rounding would lose a small step. None stands for zero.
    """
    theta_delta = w_delta = None
    rate = settings.local_learning_rate * settings.lam
    for compute_gradient in islice(gradient_functions, settings.local_rounds):
        for _ in range(settings.inner_steps):
            if theta_delta is None:
                theta_delta = compute_gradient(start).mul_(settings.personal_learning_rate)
                continue
            gradient, shared = compute_gradient(start - theta_delta), theta_delta[:, :shared_count]
            gradient[:, :shared_count].sub_(shared if w_delta is None else shared - w_delta, alpha=settings.lam)
            theta_delta = torch.add(theta_delta, gradient, alpha=settings.personal_learning_rate, out=gradient)
        assert theta_delta is not None
        shared = theta_delta[:, :shared_count]
        w_delta = shared if rate == 1 else rate * shared if w_delta is None else w_delta.lerp(shared, rate)
    assert theta_delta is not None
    assert w_delta is not None
    return theta_delta, w_delta


def fine_tune_fixed(
    start: Tensor,
    shared_count: int,
    gradient_functions: Iterator[GradientFunction],
    steps: int,
    learning_rate: float,
    proximal_weight: float,
) -> Tensor:
    """Approach the minimum of `f(theta) + proximal_weight / 2 * |theta - w|^2`, with `w` held at `start`."""
    theta, velocity = start.clone(memory_format=torch.contiguous_format), start.new_zeros(start.shape)
    for compute_gradient in islice(gradient_functions, steps):
        gradient = compute_gradient(theta)
        gradient[:, :shared_count].add_(theta[:, :shared_count] - start[:, :shared_count], alpha=proximal_weight)
        # Clipping the norm preserves the minimum, and keeps an untuned `learning_rate` from diverging.
        norm = torch.linalg.vector_norm(gradient, dim=1, keepdim=True).clamp_(min=1)
        velocity.mul_(_FINE_TUNE_MOMENTUM).addcdiv_(gradient, norm)
        theta.sub_(velocity, alpha=learning_rate)
    return theta
