"""The calls of torch's built-in loss functions that a task's loss makes, directly or inside the user's code."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from shufflefl_mq.errors import UserError

CLASS_LOSSES = (functional.cross_entropy, functional.nll_loss)
_TARGET_RANGES: dict[Any, tuple[float, float, str]] = {
    functional.binary_cross_entropy: (0, 1, "from 0 to 1"),
    functional.binary_cross_entropy_with_logits: (0, 1, "from 0 to 1"),
    functional.soft_margin_loss: (-1, 1, "from -1 to 1"),
    functional.poisson_nll_loss: (0, torch.inf, "a count of 0 or more"),
}
_INTERCEPTED_LOSSES = (*CLASS_LOSSES, *_TARGET_RANGES, functional.l1_loss)


class LossCall(NamedTuple):
    """One call of a torch loss function. `options` holds every argument after the targets."""

    function: Callable[..., Tensor]
    outputs: Tensor
    targets: Tensor
    options: dict[str, Any]

    @property
    def has_class_indices(self) -> bool:
        """Whether the targets are integer classes."""
        return self.function in CLASS_LOSSES and not self.targets.is_floating_point()

    @property
    def class_weights(self) -> Tensor | None:
        """The class weights of a mean that torch divides by the batch's own sum of weights."""
        return self.options["weight"] if self.has_class_indices and self.options["reduction"] == "mean" else None

    def run(self, **options: Any) -> Tensor:
        """Make the call, with `options` in place of its own."""
        return self.function(self.outputs, self.targets, **self.options | options)


class LossInterceptMode(TorchFunctionMode):
    """Inside this context, `handler` makes each call of a recorded loss function.

    Torch omits the `weight` of `l1_loss` under any such mode, so a loss that calls it must not train in one.
    """

    def __init__(self, handler: Callable[[LossCall], Tensor]) -> None:
        self._handler = handler

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        if func in _INTERCEPTED_LOSSES:
            return self._handler(LossCall(func, args[0], args[1], kwargs or {}))
        return func(*args, **kwargs or {})


def estimate_mean_weight(class_weights: Tensor) -> Tensor:
    """Return the harmonic mean of the positive weights: the rows' mean weight, for inverse class frequencies."""
    is_positive = class_weights > 0
    return is_positive.sum() / class_weights.reciprocal().where(is_positive, 0).sum()


def run_with_row_mean(call: LossCall) -> Tensor:
    """Divide a class-weighted loss by the row count, as the weights of a few rows would cancel in their own sum."""
    if (weights := call.class_weights) is None:
        return call.run()
    row_count = (call.targets != call.options["ignore_index"]).sum()
    mean: Tensor = call.run(reduction="sum") / (row_count.clamp(min=1) * estimate_mean_weight(weights))
    return mean.where(row_count > 0, torch.nan)


def validate_targets(loss: Callable[[Tensor, Tensor], Tensor], outputs: Tensor, targets: Tensor) -> None:
    """Raise `UserError` if `loss` trains on a target that is outside the domain of a torch loss function."""
    invalid_calls = []

    def validate_call(call: LossCall) -> Tensor:
        is_invalid, message = _find_invalid_targets(call)
        if is_invalid.any():
            if call.has_class_indices or call.function is functional.binary_cross_entropy:
                raise UserError(message.format(call.targets[is_invalid][0]))  # Torch would raise too.
            # The caller may mask these terms afterwards. The gradient of a separate view shows whether it does.
            call = call._replace(outputs=call.outputs.view_as(call.outputs))
            invalid_calls.append((call, is_invalid, message))
        return call.run()

    with torch.enable_grad():
        inputs = outputs.detach().requires_grad_().clone(), targets.clone()
        with LossInterceptMode(validate_call):
            value = loss(*inputs)
    for call, is_invalid, message in invalid_calls:
        if call.outputs.requires_grad:
            (gradient,) = torch.autograd.grad(value, call.outputs, retain_graph=True, materialize_grads=True)
            if (is_trained := is_invalid & (gradient != 0)).any():
                raise UserError(message.format(call.targets.expand_as(is_trained)[is_trained][0]))


def _find_invalid_targets(call: LossCall) -> tuple[Tensor, str]:
    """Return a mask of the targets outside the function's domain, and a message template for one of them."""
    targets, class_axis = call.targets, min(call.outputs.ndim - 1, 1)
    if call.has_class_indices:
        last_class = call.outputs.shape[class_axis] - 1
        is_invalid = ((targets < 0) | (targets > last_class)) & (targets != call.options["ignore_index"])
        return is_invalid, f"the target {{}} is not a class from 0 to {last_class}"
    if call.function is functional.cross_entropy and targets.shape == call.outputs.shape:
        sums = targets.sum(class_axis, keepdim=True)
        is_invalid = (targets < 0) | (((sums - 1).abs() >= 0.02) & (sums != 0))
        return is_invalid, "class probabilities must be 0 or more, and add up to 1"
    lower, upper, domain = _TARGET_RANGES.get(call.function, (-torch.inf, torch.inf, ""))
    return (targets < lower) | (targets > upper), f"the target {{:g}} is not {domain}, as the loss needs"
