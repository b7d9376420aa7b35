"""Frozen weights, which are never sent: a sketch that identifies them, and their values for an exported model."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from blake3 import blake3
from numpy.typing import NDArray
from torch import Tensor, nn

from shufflefl_mq.errors import UserError
from shufflefl_mq.training.model import build_model, split_trainable_parameters
from shufflefl_mq.training.task import Task

_SKETCH_LENGTH = 16
_CHUNK_ELEMENTS = 1 << 20
_SKETCH_TOLERANCE = 0.006  # Relative to a tensor's norm. Rounding to bfloat16 changes a sketch by about 0.002.
_MIN_RMS = 1e-6
_MAX_BASE_ELEMENTS = 1 << 22


def compute_frozen_sketch(task: Task) -> tuple[float, ...] | None:
    """Return a random projection in which every frozen tensor has equal weight, or None if nothing is frozen."""
    sketches = [_sketch_tensor(name, tensor) for name, tensor in _iterate_frozen_tensors(task)]
    if not sketches:
        return None
    return tuple(round(float(total), 6) for total in np.sum(sketches, axis=0) / math.sqrt(len(sketches)))


def matches_frozen_sketch(task: Task, expected: tuple[float, ...] | None) -> bool:
    """Compare the sketch of `task` with `expected`. Their distance is about the tensors' relative difference."""
    if expected is None:
        return True
    return math.dist(expected, compute_frozen_sketch(task) or [0] * _SKETCH_LENGTH) <= _SKETCH_TOLERANCE


def matches_saved_frozen_weights(
    task: Task, saved: Mapping[str, NDArray[Any]], expected: tuple[float, ...] | None
) -> bool:
    """Compare the frozen weights of `task` with a saved global model, whose run may have frozen other layers.

    Tensors in `saved` are compared by name, and the sketch `expected` decides only if some are absent.
    """
    frozen = dict(_iterate_frozen_tensors(task))
    for name in frozen.keys() & saved.keys():
        # A file with no sketch may come from other software, whose buffers are its own statistics.
        if expected is not None or isinstance(frozen[name], nn.Parameter):
            distance = math.dist(_sketch_tensor(name, frozen[name]), _sketch_tensor(name, torch.tensor(saved[name])))
            if distance > 2 * _SKETCH_TOLERANCE:  # One tensor's sketch varies more than the mean of many.
                return False
    return frozen.keys() <= saved.keys() or matches_frozen_sketch(task, expected)


def validate_frozen_weights(task: Task, expected: tuple[float, ...] | None) -> None:
    """Raise `UserError` unless `task` has the frozen weights of the run whose sketch is `expected`."""
    if not matches_frozen_sketch(task, expected):
        raise UserError(
            "this model's frozen weights are not the run's, so its reports would only add noise. Nothing was "
            "spent. Load the same pretrained weights, at the same revision, as the operator who made the run"
        )


def collect_base_tensors(task: Task) -> dict[str, NDArray[Any]]:
    """Return the initial frozen parameters, personal parameters and buffers, for an exported file.

    For a large model, return only those that depend on the seed: the task's code loads the pretrained ones.
    """
    model = build_model(task)
    seen, tensors = set(map(id, split_trainable_parameters(task, model)[0].values())), {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        # A second name of a tied tensor would overwrite its trained values in `load_state_dict`.
        if _is_dense(tensor) and not tensor.is_quantized and id(tensor) not in seen:
            seen.add(id(tensor))
            tensors[name] = tensor.detach()
    if sum(tensor.numel() for tensor in tensors.values()) > _MAX_BASE_ELEMENTS:
        reseeded = build_model(task, seed=1).state_dict()
        tensors = {name: tensor for name, tensor in tensors.items() if not torch.equal(tensor, reseeded[name])}
    # numpy has no bfloat16, and float32 holds every narrower float exactly.
    return {
        name: (tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor).contiguous().numpy()
        for name, tensor in tensors.items()
    }


def _iterate_frozen_tensors(task: Task) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in build_model(task).state_dict(keep_vars=True).items():
        if _is_sketchable(tensor) and not tensor.requires_grad:
            yield name, tensor
    if isinstance(task.features, nn.Module):
        tensors = task.features.state_dict(keep_vars=True)
        yield from ((f"features/{name}", tensor) for name, tensor in tensors.items() if _is_sketchable(tensor))


def _is_dense(entry: object) -> bool:
    return isinstance(entry, Tensor) and not nn.parameter.is_lazy(entry) and entry.layout == torch.strided


def _is_sketchable(entry: Any) -> bool:
    """Exclude integer buffers, which hold counts and positions and differ between releases of a library."""
    return _is_dense(entry) and entry.numel() > 0 and (entry.is_floating_point() or isinstance(entry, nn.Parameter))


def _sketch_tensor(name: str, tensor: Tensor) -> list[float]:
    sums, squares, stream = np.zeros(_SKETCH_LENGTH), 0.0, blake3(name.encode())

    def generate_signs(count: int, position: int) -> np.ndarray:
        return 2.0 * np.unpackbits(np.frombuffer(stream.digest(count // 8, seek=position // 8), np.uint8)) - 1

    for index, chunk in enumerate(torch.split(tensor.detach().flatten(), _CHUNK_ELEMENTS)):
        values = torch.nan_to_num(chunk.cpu().float(), 0, 0, 0).double().numpy()
        values = np.pad(values, (0, -len(values) % _SKETCH_LENGTH))
        signed = values * generate_signs(len(values), _SKETCH_LENGTH + index * _CHUNK_ELEMENTS)
        sums += signed.reshape(-1, _SKETCH_LENGTH).sum(axis=0)
        squares += float(values @ values)
    norm = max(math.sqrt(squares), _MIN_RMS * math.sqrt(tensor.numel()))
    # The first term encodes the direction, and the second the norm.
    return list(sums / norm + generate_signs(_SKETCH_LENGTH, 0) * math.log(norm) / math.sqrt(_SKETCH_LENGTH))
