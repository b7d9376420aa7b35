"""A task's loss: conversion of outputs and targets, and its value for each client of a group."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from copy import deepcopy
from functools import cached_property, lru_cache, partial
from itertools import groupby, product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from shufflefl_mq.errors import UserError
from shufflefl_mq.training.gradients import loss_semantics, torch_losses
from shufflefl_mq.training.gradients.loss_semantics import LossFunction, LossProbe, LossSemantics
from shufflefl_mq.training.gradients.range_checks import select_check_mode
from shufflefl_mq.training.gradients.saved_attributes import SavedAttributes


class ScaledSquaredError(nn.Module):
    """The mean squared error in units of `scale`. As one of `_MEAN_LOSSES`, it takes a group in one call."""

    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale, self.reduction = scale, "mean"

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the loss, reduced according to `reduction`."""
        terms = ((outputs - targets) / self.scale).square()
        return terms if self.reduction == "none" else terms.mean()


_CLASS_LOSSES = (nn.CrossEntropyLoss, nn.NLLLoss, *torch_losses.CLASS_LOSSES)
# Built-in losses whose value is the mean of a term for each target.
_MEAN_LOSSES = (
    *_CLASS_LOSSES,
    *(nn.MSELoss, functional.mse_loss, nn.L1Loss, functional.l1_loss, nn.HuberLoss, functional.huber_loss),
    *(nn.SmoothL1Loss, functional.smooth_l1_loss, nn.PoissonNLLLoss, functional.poisson_nll_loss),
    *(nn.BCELoss, functional.binary_cross_entropy, ScaledSquaredError),
    *(nn.BCEWithLogitsLoss, functional.binary_cross_entropy_with_logits),
)
_MIN_VMAP_CLIENTS = 3  # vmap costs as much as about this many plain calls of a loss.
_MAX_CACHED_ADAPTERS = 1024

type Lanes = Sequence[int] | None
type _Shape = tuple[int, ...]


class _Conversion(NamedTuple):
    """A conversion of outputs and targets to the shapes and dtypes that a loss may require."""

    float_dtype: torch.dtype
    as_classes: bool
    squeezes_targets: bool

    def __call__(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        outputs, targets = outputs.to(self.float_dtype), targets[:, 0] if self.squeezes_targets else targets
        if self.as_classes:
            return outputs, targets.long()
        if outputs.numel() == targets.numel():
            # One output for each target. Shapes [n, 1] and [n] would otherwise broadcast to [n, n], silently.
            return outputs.reshape(targets.shape), targets.to(self.float_dtype)
        return outputs, targets.to(self.float_dtype) if targets.is_floating_point() else targets


class _LossAdapter(NamedTuple):
    """The conversion that the loss accepts for one shape, and the results of probing it."""

    conversion: _Conversion
    probe: LossProbe
    may_call_l1_loss: bool  # If so, no torch function mode may be entered. See `LossInterceptMode`.
    semantics: LossSemantics = LossSemantics("unknown")
    has_class_weights: bool = False
    is_sum: bool = False


class Loss:
    """Wraps the user's loss, which is never moved or changed. Caches depend only on shapes and dtypes."""

    def __init__(self, loss: LossFunction, device: str) -> None:
        def copy_loss(device: str) -> Any:
            return deepcopy(loss).to(device) if isinstance(loss, nn.Module) else loss

        self._loss, self._device, self._check_mode = copy_loss(device), device, select_check_mode(device)
        # Probes stay on the CPU where they can: on a GPU, a target out of range ends the whole process.
        self._cpu_loss = copy_loss("cpu")
        self.is_class_loss = loss in _CLASS_LOSSES or type(loss) in _CLASS_LOSSES
        self._saved_attributes = None
        is_builtin = loss in _MEAN_LOSSES or type(loss) in _MEAN_LOSSES
        self.is_builtin_mean = is_builtin and getattr(loss, "reduction", "mean") == "mean"
        """Whether it is a built-in mean, which scores every target except `ignore_index`."""
        if self.is_builtin_mean:
            self._unreduced_loss = _make_unreduced_loss(copy_loss(device))
        elif isinstance(loss, nn.Module):
            self._saved_attributes = SavedAttributes(self._loss, (), partial(copy_loss, device))
        self._get_cached_adapter = lru_cache(_MAX_CACHED_ADAPTERS)(self._find_adapter)

    @cached_property
    def dispersion(self) -> float:
        """The minimum variance of a row's gradient per unit of curvature, probed on fixed dummy shapes.

        It is 0 for a distance, whose scale is that of the targets. Any other loss is treated as a likelihood,
        which makes fine-tuning conservative: 1, or more where a weight amplifies a rare class.
        """
        loss, column = partial(self._evaluate_probe, "cpu"), torch.empty(2, 1)
        probes = LossProbe(loss, column, column), LossProbe(loss, torch.empty(2, 2), torch.empty(2, dtype=torch.long))
        with warnings.catch_warnings(action="ignore"):  # These shapes may not be the task's.
            if probes[0].is_distance():
                return 0.0
            calls = [call for probe in probes for call in probe.record_calls()]
        max_weight = 0.0
        for call in calls:
            if (weights := call.class_weights) is not None:
                max_weight = max(max_weight, float(weights.max() / torch_losses.estimate_mean_weight(weights)))
            elif (weights := call.options.get("pos_weight")) is not None:
                max_weight = max(max_weight, float(weights.max()))
        # Half, as the curvature of a client that has rows of the rare class already includes their weight.
        return max(1.0, max_weight / 2)

    @property
    def ignore_index(self) -> int:
        """The target value that the loss ignores."""
        return int(getattr(self._loss, "ignore_index", -100))

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the loss of aligned inputs. Call `restore_attributes` after computing its gradient."""
        with self._check_mode():
            value: Tensor = self._loss(self._restore_column(outputs), targets).mean()
        return value

    def restore_attributes(self) -> None:
        """Undo any change that the last call made to the loss object."""
        if self._saved_attributes:
            self._saved_attributes.restore()

    def align_inputs(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Convert `outputs` and `targets` to the shapes, dtypes and device that the loss accepts."""
        adapter = self._get_adapter(outputs, targets)
        # Set for each input, so that one client's shapes cannot disable the checks on another's values.
        self._check_mode = nullcontext if adapter.may_call_l1_loss else select_check_mode(self._device)
        return adapter.conversion(outputs, targets.to(outputs.device))

    def infer_semantics(self, outputs: Tensor, targets: Tensor) -> tuple[LossSemantics, LossProbe]:
        """Return the semantics and the probe for unaligned inputs. They depend only on shapes and dtypes."""
        adapter = self._get_adapter(outputs, targets)
        return adapter.semantics, adapter.probe

    def compute_output_gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the gradient with respect to aligned `outputs`."""
        gradient = loss_semantics.compute_output_gradient(self, outputs, targets)
        self.restore_attributes()
        return gradient

    def find_target_error(self, outputs: Tensor, targets: Tensor) -> str | None:
        """Describe a target that `align_inputs` would round or that is outside the domain of a torch loss, if any."""
        adapter = self._get_adapter(outputs, targets)
        if self.is_class_loss and outputs.numel() == len(targets):
            return "a loss over classes needs an output for each class; for one logit use BCEWithLogitsLoss"
        if adapter.conversion.as_classes and len(fractional := targets[targets != targets.round()]):
            return f"the target {fractional[0]:g} is not a class, and the loss takes only integers"
        aligned = (tensor.to(adapter.probe.outputs.device) for tensor in self.align_inputs(outputs, targets))
        try:
            torch_losses.validate_targets(adapter.probe.loss, *aligned)
        except UserError as error:
            return str(error)
        finally:
            self.restore_attributes()
        return None

    def compute_score(self, outputs: Tensor, targets: Tensor, target_count: int) -> tuple[Tensor, float]:
        """Return the mean loss of an aligned batch with `target_count` scored targets, and its weight among batches."""
        adapter, weight = self._get_adapter(outputs, targets), float(target_count)

        def record_weight(call: torch_losses.LossCall) -> Tensor:
            nonlocal weight
            if call.class_weights is not None:
                weight = float(call.class_weights[call.targets[call.targets != call.options["ignore_index"]]].sum())
            return call.run()

        with torch_losses.LossInterceptMode(record_weight) if adapter.has_class_weights else nullcontext():
            value = self(outputs.clone(), targets.clone())
        self.restore_attributes()
        return (value / len(targets), len(targets)) if adapter.is_sum else (value, weight)

    def compute_client_loss(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return one client's loss, and its gradient with respect to `outputs`."""
        function = partial(self._compute_equal_size_losses, targets=targets[None].clone())
        losses, (gradients,) = self._compute_with_gradients({function: outputs[None]})
        return losses, gradients[0]

    def compute_group_losses(
        self, outputs: Tensor, targets: Tensor, row_counts: Sequence[int], lanes: Lanes = None
    ) -> tuple[Tensor, Tensor]:
        """Return each client's loss and output gradient. Rows beyond its `row_counts` are padding, with no gradient.

        With `lanes`, only those results are valid, and no other lane's row count affects how one is computed.
        """
        outputs, index = outputs.detach(), None if lanes is None else torch.tensor(lanes, device=outputs.device)
        if self.is_builtin_mean:
            if index is not None:  # Other lanes get zeros, because `BCELoss` raises on NaN.
                outputs = torch.zeros_like(outputs).index_copy_(0, index, outputs[index])
            function = partial(self._compute_masked_means, targets=targets, row_counts=row_counts)
            means, (gradients,) = self._compute_with_gradients({function: outputs})
            return means, gradients
        losses, gradients, groups = [], torch.zeros_like(outputs), list(_group_by_row_count(row_counts, lanes))
        # A module must be restored after each backward pass, so only a function's groups share one.
        for slices in zip(groups) if self._saved_attributes else [groups]:
            values, group_gradients = self._compute_with_gradients(
                {partial(self._compute_equal_size_losses, targets=targets[rows]): outputs[rows] for rows in slices}
            )
            losses.append(values)
            for rows, gradient in zip(slices, group_gradients, strict=True):
                gradients[rows] = gradient
        values = torch.cat(losses)
        return values if index is None else values.new_zeros(len(row_counts)).index_copy_(0, index, values), gradients

    def _compute_with_gradients(self, calls: dict[Callable[..., Tensor], Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        """Apply each loss function in `calls` to its outputs. Return all losses, and each call's gradient."""
        leaves = [outputs.detach().requires_grad_() for outputs in calls.values()]
        inputs = leaves if self.is_builtin_mean else map(Tensor.clone, leaves)
        try:
            losses = torch.hstack([function(outputs) for function, outputs in zip(calls, inputs, strict=True)])
            # A client's outputs reach only its own term, so the sum keeps clients independent, even when one is NaN.
            return losses.detach().float(), torch.autograd.grad(losses.sum(), leaves)
        finally:
            self.restore_attributes()

    def _compute_equal_size_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        is_unbatched = len(outputs) == 1
        rows = (outputs[0], targets[0]) if is_unbatched else (outputs.flatten(0, 1), targets.flatten(0, 1))
        aligned, is_weighted = self.align_inputs(*rows), self._get_adapter(*rows).has_class_weights
        with torch_losses.LossInterceptMode(torch_losses.run_with_row_mean) if is_weighted else nullcontext():
            if is_unbatched:
                return self(*aligned)[None]
            by_client = (torch.unflatten(tensor, 0, (len(outputs), -1)) for tensor in aligned)
            losses: Tensor = torch.vmap(self.__call__, randomness="different")(*by_client)
            return losses

    def _compute_masked_means(self, outputs: Tensor, targets: Tensor, row_counts: Sequence[int]) -> Tensor:
        shape = len(row_counts), max(row_counts), -1
        outputs, targets = self.align_inputs(outputs.flatten(0, 1), targets.flatten(0, 1))
        with self._check_mode():
            terms = self._unreduced_loss(outputs, targets).reshape(shape)
        is_real = (torch.arange(shape[1]) < torch.tensor(row_counts)[:, None])[..., None].to(terms.device)
        counts = is_real.expand(terms.shape)
        if self.is_class_loss and not targets.is_floating_point():
            counts = is_real * (targets != self.ignore_index).reshape(shape)
            if (weights := getattr(self._loss, "weight", None)) is not None:
                terms = terms / torch_losses.estimate_mean_weight(weights)
        total = counts.sum((1, 2))
        means = terms.where(is_real, 0).sum((1, 2)) / total.where(total > 0, 1)
        return means.where(total > 0, math.nan)

    def _get_adapter(self, outputs: Tensor, targets: Tensor) -> _LossAdapter:
        shapes = targets.shape if outputs.numel() == targets.numel() else outputs.shape, targets.shape
        row_count = math.gcd(shapes[0][0], shapes[1][0])
        output_shape, target_shape = ((2 * shape[0] // row_count, *shape[1:]) for shape in shapes)
        return self._get_cached_adapter(output_shape, outputs.dtype, target_shape, targets.dtype)

    def _find_adapter(
        self, output_shape: _Shape, output_dtype: torch.dtype, target_shape: _Shape, target_dtype: torch.dtype
    ) -> _LossAdapter:
        """Find the first conversion that the loss accepts. Targets become integers only if it rejects floats."""
        may_be_classes = output_shape != target_shape
        is_column = may_be_classes and target_shape[1:] == (1,) and len(output_shape) == 2
        inputs = torch.empty(output_shape, dtype=output_dtype), torch.empty(target_shape, dtype=target_dtype)
        adapters = []
        for device, as_classes, float_dtype, squeezes in product(
            dict.fromkeys(("cpu", self._device)),
            dict.fromkeys((False, may_be_classes)),
            dict.fromkeys((output_dtype, torch.float64, torch.float32)),  # To match the dtype of the loss's weights.
            dict.fromkeys((is_column, False)),
        ):
            conversion = _Conversion(float_dtype, as_classes, squeezes)
            zeros = (torch.zeros((), dtype=t.dtype, device=device).expand(t.shape) for t in conversion(*inputs))
            probe = LossProbe(partial(self._evaluate_probe, device), *zeros)
            adapters.append(_LossAdapter(conversion, probe, may_call_l1_loss=not self.is_builtin_mean))
            semantics = probe.infer_semantics() if probe.accepts_inputs() else None
            if semantics and (semantics.task_type == "multiclass" or not squeezes):
                calls = probe.record_calls()
                has_l1_loss = any(call.function is functional.l1_loss for call in calls)
                has_weights = not has_l1_loss and any(call.class_weights is not None for call in calls)
                return _LossAdapter(conversion, probe, has_l1_loss, semantics, has_weights, probe.is_sum())
        return next(adapter for adapter in adapters if not adapter.conversion.squeezes_targets)

    @cached_property
    def _needs_column(self) -> bool:
        """Whether the loss flattens a column of outputs itself, as with `outputs.squeeze(1)`."""
        loss, row = partial(self._evaluate_probe, "cpu", restores_column=False), torch.empty(2)
        flat_probe, column_probe = LossProbe(loss, row, row), LossProbe(loss, row[:, None], row)
        with warnings.catch_warnings(action="ignore"):  # These shapes may not be the task's.
            return not flat_probe.accepts_inputs() and column_probe.accepts_inputs()

    def _restore_column(self, outputs: Tensor) -> Tensor:
        return outputs[:, None] if outputs.ndim == 1 and self._needs_column else outputs

    def _evaluate_probe(self, device: str, outputs: Tensor, targets: Tensor, *, restores_column: bool = True) -> Tensor:
        outputs = self._restore_column(outputs) if restores_column else outputs
        may_have_state = isinstance(self._cpu_loss, nn.Module) and not self.is_builtin_mean
        loss = deepcopy(self._cpu_loss) if may_have_state else self._cpu_loss
        with select_check_mode(device)():
            value: Tensor = (loss if device == "cpu" else self._loss)(outputs, targets).mean()
        return value


def _group_by_row_count(row_counts: Sequence[int], lanes: Lanes) -> Iterator[tuple[slice, slice]]:
    """Yield the clients that share a call of the loss, and their unpadded rows. Each of `lanes` has its own call."""
    start, max_count = 0, max(row_counts)
    if lanes is not None:
        for lane in lanes:
            yield slice(lane, lane + 1), slice(row_counts[lane] if row_counts[lane] < max_count else None)
        return
    for count, run in groupby(row_counts):
        end, rows = start + len(list(run)), slice(count if count < max_count else None)
        step = end - start if end - start >= _MIN_VMAP_CLIENTS else 1
        yield from ((slice(first, first + step), rows) for first in range(start, end, step))
        start = end


def _make_unreduced_loss(loss: Any) -> Callable[[Tensor, Tensor], Tensor]:
    if not isinstance(loss, nn.Module):
        return partial(loss, reduction="none")
    vars(loss)["reduction"] = "none"
    return loss
