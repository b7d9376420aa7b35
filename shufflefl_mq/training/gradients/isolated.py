"""Gradients for a deployment: no bit of one client's result depends on another client, or on its presence.

Floating-point kernels round differently for another shape or another position in a tensor, and crafted weights
amplify any such difference. So all that selects a kernel is a function of the client's own batch and index:

- The batch's signature and row count give the group's shape, by probes of the initial model on dummy data.
- The index gives the lane.
- Unused lanes hold the initial model and dummy data, which the probes have shown to raise nothing. A group therefore
  raises only if some client would raise in it with no other client present.
- A group that raises is bisected, with the same shape and lanes. Only a client that raises alone runs unbatched.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from shufflefl_mq.training.data.batch import Batch
from shufflefl_mq.training.gradients import grouped
from shufflefl_mq.training.gradients.forward import Tensors
from shufflefl_mq.training.gradients.grouped import Batches, GradientCall, GradientResult
from shufflefl_mq.training.gradients.network import Network
from shufflefl_mq.training.model import seed_from_entropy, seed_torch
from shufflefl_mq.training.out_of_memory import suppress_user_errors

_PROBE_ROWS = 4
_LANE_OVERHEAD_BYTES = 8192  # The interpreter's work for one lane, as the bytes processed in the same time.
_ROW_ARITHMETIC_FRACTION = 1 / 8  # Likewise for one row's arithmetic, as a fraction of the weights' bytes.
_MIN_LANES = 8  # Groups are only partly full, so fewer would be slower than unbatched passes.


def assign_lanes(keys: Iterable[int], lane_count: int) -> list[dict[int, int]]:
    """Split `keys` into groups that map each lane to an index of `keys`. A key's lane is `key % lane_count`."""
    groups: dict[int, dict[int, int]] = defaultdict(dict)
    depths = Counter[int]()
    for index, key in enumerate(keys):
        depths[lane := key % lane_count] += 1
        groups[depths[lane]][lane] = index
    return list(groups.values())


class _SignatureProfile(NamedTuple):
    """The probe results for one batch signature."""

    row_bytes: float
    allows_padding: bool


@dataclass(frozen=True, eq=False)
class _GroupShape:
    """`lane_count` lanes for clients, and a last one that always holds `dummy_batch`, which sets the padded length."""

    lane_count: int
    dummy_batch: Batch


class IsolatedGradients:
    """Groups clients in fixed shapes of about `group_bytes`. Every cache holds a pure function of its key."""

    def __init__(self, network: Network, group_bytes: int, max_lanes: int) -> None:
        self.network, self._group_bytes, self._max_lanes = network, group_bytes, max_lanes
        self._lane_bytes = grouped.STEP_COPIES * network.client_bytes + _LANE_OVERHEAD_BYTES
        self._profiles: dict[Hashable, _SignatureProfile | None] = {}
        self._shapes: dict[tuple[Hashable, int], _GroupShape | None] = {}

    def __call__(self, weights: Tensor, buffers: Tensors, batches: Batches, eval_mode: bool = False) -> GradientResult:
        call = GradientCall(self.network, weights, buffers, batches, eval_mode)
        groups: dict[_GroupShape | None, list[int]] = defaultdict(list)
        for index, batch in enumerate(batches):
            if batch:
                groups[self._get_shape(batch)].append(index)
        for shape, indices in groups.items():
            if shape is None:
                for index in indices:
                    self._run_unbatched(call, index)
            else:
                for group in assign_lanes(indices, shape.lane_count):
                    self._run_or_bisect(call, shape, [indices[position] for position in group.values()])
        return call.result

    def _run_unbatched(self, call: GradientCall, index: int) -> None:
        with seed_from_entropy(self.network.device):
            call.run_unbatched(index)

    def _run_or_bisect(self, call: GradientCall, shape: _GroupShape, indices: list[int]) -> None:
        with suppress_user_errors(), seed_from_entropy(self.network.device):
            self._run_group(call, shape, indices)
            return
        if len(indices) == 1:
            self._run_unbatched(call, indices[0])
        else:
            self._run_or_bisect(call, shape, indices[::2])
            self._run_or_bisect(call, shape, indices[1::2])

    def _run_group(self, call: GradientCall, shape: _GroupShape, indices: list[int]) -> None:
        lanes = [index % shape.lane_count for index in indices]
        source, target = torch.tensor([indices, lanes], device=call.weights.device)
        rows, buffers = self.network.create_initial_state(shape.lane_count + 1)
        rows, batches = rows.contiguous(), [shape.dummy_batch] * len(rows)
        for stacked, values in zip((rows, *buffers.values()), (call.weights, *call.buffers.values()), strict=True):
            stacked[target] = values.index_select(0, source)
        for lane, index in zip(lanes, indices, strict=True):
            batches[lane] = call.batches[index] or shape.dummy_batch
        gradients, losses = call.network.compute_gradients(rows, buffers, batches, call.eval_mode, lanes)
        tensors = (*gradients, losses, *buffers.values())
        call.store_results(indices, [tensor.index_select(0, target) for tensor in tensors])

    def _get_shape(self, batch: Batch) -> _GroupShape | None:
        """Return the group shape for `batch`, or None to run it unbatched. No value of the batch is read."""
        if not batch.is_row_aligned or self._count_lanes(0) < _MIN_LANES:
            return None
        if batch.signature not in self._profiles:
            self._profiles[batch.signature] = self._profile_signature(batch.make_dummy_batch(_PROBE_ROWS))
        if (profile := self._profiles[batch.signature]) is None:
            return None
        row_count = batch.row_count
        if profile.allows_padding:
            # Rows that cost less than the lane itself are nearly free. Above that, pad to a power of 2.
            row_cost = profile.row_bytes + _ROW_ARITHMETIC_FRACTION * self.network.client_bytes
            row_count = 1 << (max(row_count, int(self._lane_bytes / row_cost)) - 1).bit_length()
        if (key := (batch.signature, row_count)) not in self._shapes:
            self._shapes[key] = self._create_shape(batch, row_count, self._count_lanes(row_count * profile.row_bytes))
        return self._shapes[key]

    def _create_shape(self, template: Batch, row_count: int, lane_count: int) -> _GroupShape | None:
        if lane_count < _MIN_LANES:
            return None
        shape = _GroupShape(lane_count, template.make_dummy_batch(max(row_count, 2)).select_rows(range(row_count)))
        return shape if self._are_lanes_isolated(shape) else None

    def _count_lanes(self, working_bytes: float) -> int:
        return min(int(self._group_bytes / (self._lane_bytes + working_bytes)), self._max_lanes)

    def _profile_signature(self, dummy: Batch) -> _SignatureProfile | None:
        network = self.network
        with suppress_user_errors(), seed_torch(0, network.device):  # The model may reject dummy rows.
            if grouped.check_vmap_support(network, dummy):
                row_bytes = network.dry_run(dummy).working_bytes / dummy.row_count
                return _SignatureProfile(row_bytes, network.is_row_independent(dummy))
        return None

    def _are_lanes_isolated(self, shape: _GroupShape) -> bool:
        """Check that the dummy group runs and NaN stays in its lane. A kernel may multiply a neighbour by zero."""
        network, lane_count = self.network, shape.lane_count + 1

        def compute_gradients(*, has_nan: bool, eval_mode: bool) -> Tensor:
            rows, buffers = network.create_initial_state(lane_count)
            rows = rows.contiguous()
            if has_nan:
                rows[1::2] = torch.nan
            batches, lanes = [shape.dummy_batch] * lane_count, range(0, lane_count, 2)
            with seed_torch(0, network.device):
                tensors, _ = network.compute_gradients(rows, buffers, batches, eval_mode=eval_mode, lanes=lanes)
            return torch.cat(tensors, 1)[::2]

        with suppress_user_errors():
            compute_gradients(has_nan=False, eval_mode=True)
            return torch.equal(*(compute_gradients(has_nan=has_nan, eval_mode=False) for has_nan in (False, True)))
        return False
