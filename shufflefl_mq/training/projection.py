"""Applies `ModelUpdateEncoder.project` on the device that holds the updates, so that only sketches leave it."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from shufflefl_mq.aggregation.model_update import Float32Array, ModelUpdateEncoder
from shufflefl_mq.protocol.messages.factors import apply_preconditioner


def project_updates(encoder: ModelUpdateEncoder, updates: Tensor) -> Float32Array:
    """Return each row's projection on the host. No operation mixes rows."""
    return encoder.project(updates.numpy()) if updates.is_cpu else _project_on_device(encoder, updates).cpu().numpy()


def _project_on_device(encoder: ModelUpdateEncoder, updates: Tensor) -> Tensor:
    to_device = partial(torch.tensor, device=updates.device)
    updates = apply_preconditioner(encoder.layout, encoder.scales.factors, updates, 0.5, to_device)
    if not (sketch := encoder.sketch):
        return updates
    blocks = functional.pad(updates, (0, -updates.shape[1] % sketch.length)).view(len(updates), -1, sketch.length)
    buckets = updates.new_zeros(len(updates), sketch.length)
    for term in sketch.terms:
        signs, block_signs, shifts = map(to_device, term)
        sources = (torch.arange(sketch.length, device=updates.device) - shifts[:, None]) % sketch.length
        buckets += blocks.gather(2, sources.expand_as(blocks)).mul_(signs[sources] * block_signs[:, None]).sum(1)
    return buckets
