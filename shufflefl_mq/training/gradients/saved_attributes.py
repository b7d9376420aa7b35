"""Restores a module's attributes, so that no state passes between the clients that share it."""

from collections.abc import Callable, Iterable
from copy import copy
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

_WORD_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class SavedAttributes:
    """The layers' attributes as they were built.

    `replaced` are the tensors that each client supplies. The rest may be a large frozen backbone, so
    they are not copied: if a pass edits one in place, its values come from a second module, made by `rebuild`.
    """

    def __init__(self, module: nn.Module, replaced: Iterable[Tensor], rebuild: Callable[[], nn.Module]) -> None:
        self._get_original_tensors = cache(lambda: _list_tensors(rebuild()))
        self._containers = [(container, copy(container)) for container in _list_containers(module)]
        skipped = set(map(id, replaced))
        tensors = ((index, tensor) for index, tensor in enumerate(_list_tensors(module)) if id(tensor) not in skipped)
        self._tracked_tensors = [(i, tensor, _compute_checksums(tensor)) for i, tensor in tensors if tensor.numel()]

    def restore(self) -> None:
        """Undo assignments, and edits in place."""
        for live, saved in self._containers:
            if live or saved:
                live.clear()
                (live.extend if isinstance(live, list) else live.update)(saved)
        for index, tensor, checksums in self._tracked_tensors:
            if not torch.equal(_compute_checksums(tensor), checksums):
                tensor.data = self._get_original_tensors()[index].detach().clone()


def _list_containers(module: nn.Module) -> list[Any]:
    values = (value for layer in module.modules() for value in (vars(layer), *vars(layer).values()))
    return [value for value in values if isinstance(value, dict | list | set)]


def _list_tensors(module: nn.Module) -> list[Tensor]:
    contents = (item.values() if isinstance(item, dict) else item for item in _list_containers(module))
    return list({id(value): value for values in contents for value in values if isinstance(value, Tensor)}.values())


def _compute_checksums(tensor: Tensor) -> Tensor:
    """Sum each row's bits. Unlike autograd's version counter, this also detects an edit through `.data`."""
    values = (tensor.to_sparse().coalesce().values() if tensor.layout != torch.strided else tensor).detach()
    word = _WORD_DTYPES.get(values.element_size(), torch.int32)
    rows = len(values) if values.ndim else 1
    return values.contiguous().view(-1).view(word).view(rows, -1).sum(1, dtype=word)
