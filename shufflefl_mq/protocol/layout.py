"""The position of each shared tensor in a model's flat weight vector."""

from collections.abc import Mapping
from itertools import zip_longest
from math import prod
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from shufflefl_mq.errors import UserError
from shufflefl_mq.schema import Schema

type Weights = NDArray[np.float32]


class TensorSpec(Schema):
    """One tensor, named as in the model's `state_dict`."""

    name: str
    shape: tuple[Annotated[int, Field(ge=0, le=2**31)], ...] = Field(max_length=32)

    @property
    def size(self) -> int:
        """Return the number of values in the tensor."""
        return prod(self.shape)

    def __str__(self) -> str:
        return f"{self.name} {list(self.shape)}"


Layout = tuple[TensorSpec, ...]


def count_parameters(layout: Layout) -> int:
    """Return the number of values in all tensors of `layout`."""
    return sum(spec.size for spec in layout)


def unflatten_weights(layout: Layout, weights: Weights) -> dict[str, Weights]:
    """Return views of `weights`, by tensor name."""
    validate_weight_count(layout, weights)
    segments = np.split(weights, np.cumsum([spec.size for spec in layout], dtype=np.int64))
    return {spec.name: segment.reshape(spec.shape) for spec, segment in zip(layout, segments, strict=False)}


def flatten_weights(layout: Layout, tensors: Mapping[str, NDArray[Any]]) -> Weights:
    """Concatenate the `tensors` that `layout` names, which must be finite and have its shapes."""
    weights = np.empty(count_parameters(layout), np.float32)
    for name, view in unflatten_weights(layout, weights).items():
        if name not in tensors:
            raise UserError(f"tensor {name} {list(view.shape)} is missing")
        if (shape := tensors[name].shape) != view.shape:
            raise UserError(f"tensor {name} has shape {list(shape)}, but the run needs {list(view.shape)}")
        view[...] = tensors[name]
        if not np.isfinite(view).all():
            raise UserError(f"tensor {name} holds NaN or infinity")
    return weights


def validate_layout(expected: Layout, actual: Layout) -> None:
    """Raise `UserError` unless a model's shared tensors, `actual`, equal the run's, `expected`."""
    for expected_spec, actual_spec in zip_longest(expected, actual):
        if expected_spec != actual_spec:
            raise UserError(
                f"this model is not the run's: it has {actual_spec or 'no more tensors'} "
                f"where the run has {expected_spec or 'no more tensors'}; use the task that the run was made with"
            )


def validate_weight_count(layout: Layout, weights: Weights) -> None:
    """Raise `UserError` unless `weights` has one value for each parameter of `layout`."""
    if weights.shape != (count := count_parameters(layout),):
        raise UserError(f"the model has {count:,} shared values, but the weights have {weights.size:,}")
