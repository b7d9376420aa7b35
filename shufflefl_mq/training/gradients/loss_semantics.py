"""Infers the meaning of outputs and targets by evaluating the loss on dummy values. No client's data is used.

The result selects the metrics. It never rejects data or changes the value of a target.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from shufflefl_mq.training.gradients.torch_losses import LossCall, LossInterceptMode
from shufflefl_mq.training.out_of_memory import suppress_user_errors

type LossFunction = Callable[[Tensor, Tensor], Tensor]

_DUMMY_ROWS = 16


@dataclass(frozen=True)
class LossSemantics:
    """How a loss interprets its inputs. An output is the `link` function of a predicted probability or number."""

    task_type: Literal["multiclass", "binary", "regression", "unknown"]
    link: Literal["none", "logit", "log"] = "none"
    class_axis: int = 1

    def apply_inverse_link(self, outputs: Tensor) -> Tensor:
        """Convert `outputs` to predicted probabilities or numbers."""
        if self.link == "logit":
            return outputs.softmax(self.class_axis) if self.task_type == "multiclass" else outputs.sigmoid()
        return outputs.exp() if self.link == "log" else outputs

    def apply_link(self, expected: Tensor) -> Tensor:
        """Convert predicted probabilities or numbers to outputs."""
        if self.link == "logit" and self.task_type != "multiclass":
            return expected.logit(1e-6)
        return expected if self.link == "none" else expected.clamp(min=1e-12).log()


def compute_output_gradient(loss: LossFunction, outputs: Tensor, targets: Tensor) -> Tensor:
    """Return the gradient of `loss` with respect to `outputs`."""
    with torch.enable_grad():
        leaf = outputs.detach().requires_grad_()
        return torch.autograd.grad(loss(leaf.clone(), targets.clone()), leaf)[0]


class LossProbe(NamedTuple):
    """A loss, and outputs and targets of the shapes and types that it takes. Their values are never read."""

    loss: LossFunction
    outputs: Tensor
    targets: Tensor

    def compute_loss(self, output: float, target: float) -> float:
        """Return the loss for a constant `output` and `target`, or NaN if it raises."""
        with suppress_user_errors():
            return float(self._evaluate_loss(output, target))
        return math.nan

    def compute_gradient(self, output: float, targets: Tensor) -> Tensor:
        """Return the gradient at a constant `output`, or NaN if the loss raises."""
        with suppress_user_errors():
            return compute_output_gradient(self.loss, torch.full_like(self.outputs, output), targets)
        return torch.full_like(self.outputs, math.nan)

    def accepts_inputs(self) -> bool:
        """Return whether the loss runs on these shapes and types."""
        for target in 1, 0:
            with suppress_user_errors():
                self._evaluate_loss(0.5, target)
                return True
        return False

    def record_calls(self) -> list[LossCall]:
        """Return the calls of torch's loss functions that the loss makes, up to the first that raises."""
        calls: list[LossCall] = []

        def record_call(call: LossCall) -> Tensor:
            calls.append(call)
            return call.run()

        with LossInterceptMode(record_call):
            self.compute_loss(0.5, 1)
        return calls

    def is_sum(self) -> bool:
        """Return whether the loss doubles when the rows are repeated."""
        doubled = LossProbe(self.loss, self.outputs.repeat_interleave(2, 0), self.targets.repeat_interleave(2, 0))
        value = self.compute_loss(0.3, 1)
        return value != 0 and math.isclose(doubled.compute_loss(0.3, 1), 2 * value, rel_tol=1e-4)

    def is_distance(self) -> bool:
        """Return whether the loss is minimal at the target and grows at most quadratically on both sides of it."""
        return self.infer_semantics() == LossSemantics("regression") and all(
            self.compute_loss(10 * output, 1) <= 200 * self.compute_loss(output, 1) for output in (-10, 10)
        )

    def needs_several_rows(self) -> bool:
        """Return whether the loss has a gradient on a batch of rows, but on none of them alone, as a ranking loss."""
        if len(self.outputs) != len(self.targets):
            return False
        generator = torch.Generator().manual_seed(0)
        outputs = torch.rand(_DUMMY_ROWS, *self.outputs.shape[1:], generator=generator).to(self.outputs)
        targets = torch.randint(2, (_DUMMY_ROWS, *self.targets.shape[1:]), generator=generator).to(self.targets)
        targets[0] = 1

        def compute_max_gradient(outputs: Tensor, targets: Tensor) -> float:
            return float(compute_output_gradient(self.loss, outputs, targets).nan_to_num().abs().max())

        with suppress_user_errors():
            row_gradients = map(compute_max_gradient, outputs[:, None], targets[:, None], strict=True)
            # Not exactly zero, as a likelihood may add a small constant inside its logarithm.
            return max(row_gradients) < 1e-3 * compute_max_gradient(outputs, targets)
        return False

    def infer_semantics(self) -> LossSemantics:
        """Infer the task type and the link from the values of the loss."""
        if self.outputs.shape != self.targets.shape:
            return LossSemantics("unknown") if self._accepts_continuous_targets() else self._infer_class_semantics()
        value = self.compute_loss
        # A softmax is invariant to adding a constant to every output.
        if self.outputs.ndim > 1 and math.isclose(value(0, 0.3), value(3, 0.3), rel_tol=1e-4):
            return self._infer_class_semantics()
        if value(0.9, 1) < value(0.5, 1) and value(0.1, 0) < value(0.5, 0) and not value(3, 0) > value(2, 0):
            return LossSemantics("binary")
        # Label smoothing puts the minimum at a finite logit, and leaves the growth linear.
        logit = 2 if value(-60, 1) < 3 * value(-30, 1) else 6
        if value(logit, 1) <= value(logit / 2, 1) < value(0, 1) and not value(-logit, 0) > value(-logit / 2, 0):
            return LossSemantics("binary", "logit")
        for semantics in LossSemantics("regression"), LossSemantics("regression", "log"):
            optima = {target: float(semantics.apply_link(torch.tensor(target))) for target in (2.0, 9.0)}
            if all(
                value(optimum, t) < value(optimum + offset, t)
                for t, optimum in optima.items()
                for offset in (-0.5, 0.5)
            ):
                return semantics
        return LossSemantics("unknown")

    def _evaluate_loss(self, output: float, target: float) -> Tensor:
        return self.loss(torch.full_like(self.outputs, output), torch.full_like(self.targets, target))

    def _accepts_continuous_targets(self) -> bool:
        """Return whether the loss tells apart two targets that are both too large to be class indices."""
        if not self.outputs.is_cpu:  # On a GPU, an index out of range ends the process.
            return False
        size = max(self.outputs.shape)
        return abs(self.compute_loss(0.5, size + 1) - self.compute_loss(0.5, size + 9)) > 0

    def _infer_class_semantics(self) -> LossSemantics:
        """Find the axis along which the gradient is most negative at the target's index."""
        for axis in dict.fromkeys((self.outputs.ndim - 1, 1) if self.outputs.ndim > 1 else ()):
            matches, class_count = [], self.outputs.shape[axis]
            for label in sorted({0, 1, class_count - 1} & set(range(class_count))):
                targets = torch.full_like(self.targets, label)
                if self.outputs.shape == self.targets.shape:
                    targets.zero_().select(axis, label).fill_(1)
                gradient = self.compute_gradient(0.5, targets)
                if (is_scored := gradient.abs().amax(axis) > 0).any():  # One label may be the padding class.
                    matches.append(bool((gradient.argmin(axis)[is_scored] == label).all()))
                    # The gradient of a logarithm doubles when the probabilities halve.
                    is_logit = bool(self.compute_gradient(0.25, targets).min() > 1.5 * gradient.min())
            if len(matches) >= 2 and all(matches):
                return LossSemantics("multiclass", "logit" if is_logit else "none", axis)
        return LossSemantics("unknown")
