"""A batch as flat tensors, whatever tuples and dicts its inputs are nested in."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from shufflefl_mq.errors import UserError

type TreeSpec = tuple[Any, ...]
"""How tensors nest: `()` for a tensor, `(value,)` for a constant, and otherwise `(type, keys, children)`."""


class Batch:
    """Rows of one or more clients. `tensors` holds the input tensors, followed by the targets."""

    __slots__ = ("element_count", "row_count", "signature", "tensors", "tree_spec")

    def __init__(self, tree_spec: TreeSpec, tensors: Sequence[Tensor]) -> None:
        self.tree_spec, self.tensors = tree_spec, tensors
        self.row_count, self.element_count = tensors[-1].shape[0], sum(map(Tensor.numel, tensors))
        """A measure of the work in the batch."""
        is_aligned = all(tensor.shape[:1] == (self.row_count,) for tensor in tensors)
        row_types = tuple((tensor.shape[is_aligned:], tensor.dtype, tensor.device) for tensor in tensors)
        self.signature: tuple[bool, Hashable] = is_aligned, (tree_spec, row_types)
        """Batches with one signature differ at most in `row_count`, and only if they are row-aligned."""

    @classmethod
    def from_inputs(cls, inputs: Any, targets: Tensor) -> Self:
        """Flatten nested `inputs` into a batch."""
        tensors: list[Tensor] = []
        return cls(_flatten_inputs(inputs, tensors), [*tensors, targets])

    @property
    def inputs(self) -> Any:
        """The inputs, with their original nesting."""
        return unflatten_inputs(self.tree_spec, iter(self.tensors))

    @property
    def targets(self) -> Tensor:
        """The last of `tensors`."""
        return self.tensors[-1]

    @property
    def is_row_aligned(self) -> bool:
        """Whether every tensor has one entry for each row. The offsets of an `EmbeddingBag` do not."""
        return self.signature[0]

    def map_tensors(self, transform: Callable[[Tensor], Tensor]) -> Batch:
        """Apply `transform` to every tensor."""
        return Batch(self.tree_spec, [transform(tensor) for tensor in self.tensors])

    def select_rows(self, rows: Sequence[int]) -> Batch:
        """Return these rows: a view for a `range`, and otherwise a copy."""
        index = slice(rows.start, rows.stop, rows.step) if isinstance(rows, range) else torch.tensor(rows)
        return self.map_tensors(lambda tensor: tensor[index])

    def make_dummy_batch(self, row_count: int) -> Batch:
        """Return a batch with this signature and no private data: values from 0 to 1, and a first row of ones."""
        generator, tensors = torch.Generator().manual_seed(0), []
        for tensor in self.tensors:
            values = torch.rand(row_count, *tensor.shape[1:], generator=generator)
            if not tensor.is_floating_point():
                values = values.round()
                # The first row differs from the second even with one column, and no mask is all zeros.
                cells = values.view(row_count, -1)
                cells[:, :1], cells[1, -1:] = 1, 0
            values[0] = 1
            tensors.append(values.to(tensor))
        return Batch(self.tree_spec, tensors)


def concatenate_batches(batches: Sequence[Batch]) -> Batch:
    """Concatenate the rows of batches with one signature. A single batch is not copied."""
    if len(batches) == 1:
        return batches[0]
    return Batch(batches[0].tree_spec, list(map(torch.cat, zip(*(batch.tensors for batch in batches), strict=True))))


def stack_batches(batches: Sequence[Batch]) -> list[Tensor]:
    """Copy the tensors, with the client as first dimension. A short batch is padded with its last row."""
    rows = np.array([batch.row_count for batch in batches])
    if (rows == rows[0]).all():
        return list(map(torch.stack, zip(*(batch.tensors for batch in batches), strict=True)))
    index = (np.cumsum(rows) - rows)[:, None] + np.minimum(np.arange(rows.max()), rows[:, None] - 1)
    flat, tensors = torch.from_numpy(index.ravel()), concatenate_batches(batches).tensors
    return [torch.unflatten(tensor.index_select(0, flat.to(tensor.device)), 0, index.shape) for tensor in tensors]


def unflatten_inputs(tree_spec: TreeSpec, tensors: Iterator[Tensor]) -> Any:
    """Rebuild the nested inputs that `tree_spec` describes, consuming `tensors`."""
    if len(tree_spec) < 2:
        return tree_spec[0] if tree_spec else next(tensors)
    container, keys, children = tree_spec
    values = [unflatten_inputs(child, tensors) for child in children]
    if container is dict:
        return dict(zip(keys, values, strict=True))
    return container(*values) if hasattr(container, "_fields") else tuple(values)


def _flatten_inputs(value: Any, tensors: list[Tensor]) -> TreeSpec:
    if isinstance(value, Tensor):
        tensors.append(value.detach())
        return ()
    if value is None or isinstance(value, int | float):
        return (value,)
    if isinstance(value, Mapping):
        # A table's text columns often stay beside their tokens, and no model takes them.
        if keys := tuple(key for key in value if not _is_text(value[key])):
            return dict, keys, tuple(_flatten_inputs(value[key], tensors) for key in keys)
    elif isinstance(value, list | tuple) and not _is_text(value):
        return type(value), (), tuple(_flatten_inputs(child, tensors) for child in value)
    actual = "text" if isinstance(value, Mapping) or _is_text(value) else f"a {type(value).__name__}"
    raise UserError(
        f"a batch of inputs must be a tensor, or a tuple or dict of tensors, not {actual}; "
        "give the Task a `features` function or a `collate` function that makes tensors"
    )


def _is_text(column: Any) -> bool:
    return isinstance(column, list | tuple) and any(isinstance(cell, str) for cell in column[:1])
