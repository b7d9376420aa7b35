"""The public preconditioner that clients apply before clipping, so that a few large inputs do not use the whole clip.

Each layer is a matrix with a row for each output, and its bias as the last column. Its preconditioner is
`inverse(I + factor.T @ factor)`, on the right, where the rows of `factor` are orthogonal.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, cast

import numpy as np

from shufflefl_mq.protocol.layout import Layout, Weights, count_parameters
from shufflefl_mq.protocol.messages.framing import MAX_FACTOR_BYTES

MAX_RANK = 4
_FACTOR_DTYPE = np.dtype("<f4")


def split_layers(layout: Layout, vectors: Any) -> list[list[Any]]:
    """Return each layer's matrix and any bias, as views of the last axis of `vectors`. A vector is one column."""
    layers: list[list[Any]] = []
    start, bias_shape = 0, None
    for spec in layout:
        if spec.size:
            row_count = spec.shape[0] if spec.shape else 1
            if spec.shape != bias_shape:
                layers.append([])
            shape = *vectors.shape[:-1], row_count, spec.size // row_count
            layers[-1].append(vectors[..., start : start + spec.size].reshape(shape))
            start, bias_shape = start + spec.size, (row_count,) if len(spec.shape) > 1 else None
    return layers


def encode_factors(factors: Sequence[Weights]) -> bytes:
    """Encode each layer's rank as one byte, and then all factors."""
    return bytes(map(len, factors)) + b"".join(factor.astype(_FACTOR_DTYPE).tobytes() for factor in factors)


def decode_factors(layout: Layout, encoded: bytes) -> list[Weights]:
    """Return each layer's factor, or raise `ValueError`. Empty bytes give every layer rank 0."""
    layers = split_layers(layout, np.empty((0, count_parameters(layout)), np.float32))
    ranks, values = encoded[: len(layers)] or bytes(len(layers)), np.frombuffer(encoded[len(layers) :], _FACTOR_DTYPE)
    shapes = [(rank, sum(part.shape[-1] for part in parts)) for rank, parts in zip(ranks, layers, strict=True)]
    bounds = list(accumulate(map(math.prod, shapes), initial=0))
    is_valid_size = bounds[-1] == len(values) and max(ranks) <= MAX_RANK and len(encoded) <= MAX_FACTOR_BYTES
    if not is_valid_size or not np.isfinite(values).all():
        raise ValueError(f"the factors must be finite, of rank at most {MAX_RANK}, and match the layout")
    return [
        values[slice(*span)].astype(np.float32).reshape(shape)
        for span, shape in zip(pairwise(bounds), shapes, strict=True)
    ]


@np.errstate(all="ignore")
def apply_preconditioner[Array](
    layout: Layout, encoded_factors: bytes, vectors: Array, power: float, convert: Callable[[Weights], Any] = np.asarray
) -> Array:
    """Multiply each vector by the preconditioner to the given `power`. Without factors, return `vectors` itself.

    Each vector has its own matrix products, so no bit of its result depends on another vector. For torch `vectors`,
    `convert` moves an array to their device.
    """
    if not encoded_factors:
        return vectors
    result: Array = 1 * cast(Any, vectors)  # A copy, in either library.
    for factor, parts in zip(decode_factors(layout, encoded_factors), split_layers(layout, result), strict=True):
        if factor.shape == (1, 1):
            parts[0] *= float((1 + factor[0, 0] ** 2) ** -power)
        elif len(factor):
            rows = np.vstack([factor, 0 * factor[0]])  # With one row, numpy would not call BLAS.
            eigenvalues = np.vecdot(rows, rows).clip(min=1e-6)
            blocks = list(zip(parts, map(convert, np.split(rows, [parts[0].shape[-1]], axis=1)), strict=False))
            projections = sum(part @ columns.T for part, columns in blocks)
            projections *= convert(((1 + eigenvalues) ** -power - 1) / eigenvalues)
            for part, columns in blocks:
                part += projections @ columns
    return result
