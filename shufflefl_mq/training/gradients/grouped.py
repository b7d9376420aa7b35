"""Gradients for a simulation: each client's result equals its unbatched result, up to rounding."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shufflefl_mq.logs import get_logger
from shufflefl_mq.training.data.batch import Batch
from shufflefl_mq.training.gradients.forward import Tensors
from shufflefl_mq.training.gradients.kernels import BranchDivergenceError
from shufflefl_mq.training.gradients.network import Network
from shufflefl_mq.training.out_of_memory import is_out_of_memory, raise_if_out_of_memory, suppress_user_errors

type Batches = Sequence[Batch | None]

log = get_logger(__name__)

STEP_COPIES = 2  # A group holds each client's weights and its gradient.
_OVERHEAD_DIVISOR = 16
_TYPICAL_TENSOR_COUNT = 12
_NO_VMAP_MESSAGE = "vmap cannot run this model, so clients train one at a time"


def estimate_overhead_bytes(max_bytes: int) -> int:
    """Return the fixed cost of a pass, as bytes processed in equal time on a device with this group limit."""
    return max_bytes // _OVERHEAD_DIVISOR


class MemoryLimit(NamedTuple):
    """The memory limit of a group, and the cost of each client and each batch element."""

    max_bytes: int
    client_bytes: int
    element_bytes: float
    tensor_count: int


def plan_client_groups(batches: Sequence[Batch], limit: MemoryLimit, *, allow_padding: bool) -> Iterator[list[int]]:
    """Yield groups of indices of `batches`, which have one signature. A group's longest batch is first."""
    sizes = [batch.element_count for batch in batches]
    order = sorted(range(len(batches)), key=sizes.__getitem__, reverse=True)
    overhead = estimate_overhead_bytes(limit.max_bytes) / limit.element_bytes
    # A group takes shorter batches until their padding costs as much as another pass, which grows with the layers.
    start, max_padding = 0, overhead * max(limit.tensor_count / _TYPICAL_TENSOR_COUNT, 0.5)
    while start < len(order):
        max_size, end, padding = sizes[order[start]], start + 1, 0
        # vmap saves only the overhead of a pass, and its kernels are slower, so a large batch runs unbatched.
        max_clients = int(limit.max_bytes / (limit.client_bytes + limit.element_bytes * max_size))
        last = min(len(order), start + max_clients) if max_size < overhead else end
        while end < last:
            padding += max_size - sizes[order[end]]
            if padding and not (allow_padding and padding < max_padding):
                break
            end += 1
        yield order[start:end]
        start = end


class GradientResult(NamedTuple):
    """Results by client: zeros for a client without a batch, and NaN for one that failed."""

    gradients: Tensor
    losses: Tensor
    errors: dict[int, Exception]


class GradientCall:
    """The arguments of one gradient computation, by client index, and the `result` that its passes write."""

    def __init__(self, network: Network, weights: Tensor, buffers: Tensors, batches: Batches, eval_mode: bool) -> None:
        self.network, self.weights, self.buffers = network, weights, buffers
        self.batches, self.eval_mode = batches, eval_mode
        self.result = GradientResult(weights.new_empty(weights.shape), weights.new_zeros(len(weights)), {})
        self.result.gradients[[index for index, batch in enumerate(batches) if batch is None]] = 0

    def run_pass(self, indices: list[int]) -> None:
        """Run one pass over exactly these clients. If it raises, nothing is stored."""
        rows, index = self.weights, torch.tensor(indices, device=self.weights.device)
        rows = rows[0].clone().expand(len(indices), -1) if rows.stride(0) == 0 else rows.index_select(0, index)
        buffers = {name: buffer.index_select(0, index) for name, buffer in self.buffers.items()}
        batches = [batch for client in indices if (batch := self.batches[client])]
        gradients, losses = self.network.compute_gradients(rows, buffers, batches, eval_mode=self.eval_mode)
        self.store_results(indices, [*gradients, losses, *buffers.values()])

    def run_unbatched(self, index: int) -> None:
        """Run one client without vmap, and record its error, if any."""
        try:
            self.run_pass([index])
        except Exception as error:  # noqa: BLE001 - the user's code may raise anything
            raise_if_out_of_memory(error)
            self.result.errors[index] = error.with_traceback(None)
            self.result.gradients[index] = self.result.losses[index] = torch.nan

    def store_results(self, indices: list[int], tensors: Sequence[Tensor]) -> None:
        """Store `tensors`: each parameter's gradients, the losses and each buffer, with a row for each index."""
        index = torch.tensor(indices, device=self.weights.device)
        columns = self.result.gradients.split_with_sizes(self.network.parameter_sizes, 1)
        for target, source in zip((*columns, self.result.losses, *self.buffers.values()), tensors, strict=True):
            if target.is_cpu and target.dtype == torch.float32:  # `index_copy_` would move one value at a time.
                target.numpy()[indices] = source.detach().numpy()  # A layer may write a buffer without `no_grad`.
            else:
                target.index_copy_(0, index, source)


class GroupedGradients:
    """Groups clients by size, within about `max_bytes`.

    One client's rows change the rounding of the others', so a deployment uses `IsolatedGradients`.
    """

    def __init__(self, network: Network, max_bytes: int) -> None:
        self.network, self._max_bytes = network, max_bytes
        self._memory_limit: MemoryLimit | None = None
        self._allows_padding: dict[Hashable, bool] = {}
        self._supports_vmap = True

    def __call__(self, weights: Tensor, buffers: Tensors, batches: Batches, eval_mode: bool = False) -> GradientResult:
        """Return each client's gradient and loss at its row of `weights`, updating `buffers` in place."""
        call = GradientCall(self.network, weights, buffers, batches, eval_mode)
        for indices in self._group_clients(batches):
            self._run_group(call, indices)
        return call.result

    def _run_group(self, call: GradientCall, indices: list[int]) -> None:
        """Run the group in one pass if possible, and otherwise one client at a time."""
        reason = None
        if self._supports_vmap and len(indices) > 1:
            try:
                call.run_pass(indices)
                return
            except BranchDivergenceError as divergence:
                for branch in True, False:
                    pairs = zip(indices, divergence.predicates, strict=True)
                    self._run_group(call, [index for index, predicate in pairs if predicate == branch])
                return
            except Exception as error:  # noqa: BLE001 - invalid data, a limit of vmap, or too little memory
                reason = None if is_out_of_memory(error) else str(error)
            if reason is None:  # Outside the handler, whose traceback holds the group's memory.
                self._run_group(call, indices[: len(indices) // 2])
                self._run_group(call, indices[len(indices) // 2 :])
                return
        for index in indices:
            call.run_unbatched(index)
        if reason is not None and call.result.errors.keys().isdisjoint(indices):
            log.info(_NO_VMAP_MESSAGE, reason=reason)
            self._supports_vmap = False

    def _group_clients(self, batches: Batches) -> Iterator[list[int]]:
        by_signature: dict[Hashable, dict[int, Batch]] = defaultdict(dict)
        for index, batch in enumerate(batches):
            if batch:
                by_signature[batch.signature][index] = batch
        for batch_by_index in by_signature.values():
            indices, similar = list(batch_by_index), list(batch_by_index.values())
            can_group = len(similar) > 1 and similar[0].is_row_aligned
            if can_group and self._supports_vmap and self._memory_limit is None:
                self._profile_model(similar)
            if can_group and self._supports_vmap and self._memory_limit:
                groups = plan_client_groups(similar, self._memory_limit, allow_padding=self._can_pad(similar))
                yield from ([indices[position] for position in group] for group in groups)
            else:
                yield from ([index] for index in indices)

    def _can_pad(self, batches: list[Batch]) -> bool:
        first = batches[0]
        if first.signature not in self._allows_padding and any(batch.row_count != first.row_count for batch in batches):
            self._allows_padding[first.signature] = self.network.is_row_independent(first)
        return self._allows_padding.get(first.signature, False)

    def _profile_model(self, batches: list[Batch]) -> None:
        """Measure the model's memory and test vmap. An invalid batch postpones that to the next call."""
        network, median = self.network, sorted(batches, key=lambda batch: batch.element_count)[len(batches) // 2]
        with suppress_user_errors():  # That client's pass reports the error.
            element_bytes, probe = network.dry_run(median).working_bytes / median.element_count, median
            with suppress_user_errors():  # The model may reject dummy rows.
                network.compute_initial_gradients([dummy := median.make_dummy_batch(4)], eval_mode=True)
                probe = dummy
            self._supports_vmap = check_vmap_support(network, probe)
            client_bytes = STEP_COPIES * network.client_bytes
            self._memory_limit = MemoryLimit(self._max_bytes, client_bytes, element_bytes, len(network.parameters))


def check_vmap_support(network: Network, batch: Batch) -> bool:
    """Return whether vmap can replace plain torch on `batch`, and log why not. Eval mode excludes dropout."""

    def compute_gradients(client_count: int) -> Tensor:
        with network.enter_probe_mode():
            return torch.cat(network.compute_initial_gradients([batch] * client_count, eval_mode=True)[0], 1)

    unbatched, reason = compute_gradients(1), "its gradients differ from those of plain torch"
    rounding = max(torch.finfo(parameter.dtype).eps for parameter in network.parameters.values())
    try:
        if not (compute_gradients(2) - unbatched).norm() > max(1e-3, 8 * rounding) * unbatched.norm():
            return True
    except Exception as error:  # noqa: BLE001 - a limit of vmap
        raise_if_out_of_memory(error)
        reason = str(error) or type(error).__name__
    log.info(_NO_VMAP_MESSAGE, reason=reason)
    return False
