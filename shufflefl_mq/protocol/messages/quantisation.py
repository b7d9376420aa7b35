"""Quantisation of published weights, with a step size that is small relative to the model's last update.

The error therefore scales with the update, not with the weights. Each block takes as many bits per value as its
range needs. The analyzer keeps the exact weights, so errors do not accumulate.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shufflefl_mq.privacy.slices import iter_slices
from shufflefl_mq.protocol.messages.framing import MessageRejectedError

type Float32Array = NDArray[np.float32]
type ByteArray = NDArray[np.uint8]

_FLOAT_DTYPE = np.dtype("<f4")
_BLOCK_LENGTH = 256
_SECTION_VALUES = 1024 * _BLOCK_LENGTH
# A block that needs more keeps its floats, because single precision could not hold it on the grid.
_MAX_BITS, _FLOAT_BITS = 20, 32
_MAX_PADDING_BYTES = 1024
_SAMPLE_SIZE = 1 << 14
_SHIFTS = {bits: np.arange(0, 8, bits, dtype=np.uint8)[:, None] for bits in (8, 4, 2, 1)}


def sample_weights(weights: Float32Array) -> Float32Array:
    """Copy a strided sample of `weights`, from which `compute_step_size` measures the next update."""
    return weights[:: math.ceil(len(weights) / _SAMPLE_SIZE) | 1].copy()


def compute_step_size(previous_sample: Float32Array, weights: Float32Array) -> float:
    """Return half the median change since `previous_sample`. The error is then a tenth of a Gaussian update."""
    with np.errstate(all="ignore"):
        return float(np.median(np.abs(sample_weights(weights) - previous_sample)) / 2)


def quantise_weights(weights: Float32Array, step_size: float | None) -> bytes | memoryview:
    """Encode `weights`, as floats if `step_size` is None or saves no bytes. At 0, only constant blocks shrink."""
    exact = np.ascontiguousarray(weights, _FLOAT_DTYPE)
    if step_size is not None and step_size <= float(np.finfo(_FLOAT_DTYPE).max):
        grid = np.array(max(step_size, float(np.finfo(_FLOAT_DTYPE).tiny)), _FLOAT_DTYPE)
        sections = (exact[span] for span in iter_slices(len(exact), _SECTION_VALUES))
        data = b"".join([grid.tobytes(), *(field for values in sections for field in _quantise_section(values, grid))])
        if len(data) < exact.nbytes:
            return data
    return exact.view(np.uint8).data


def dequantise_weights(data: ByteArray, dimensions: int) -> Float32Array:
    """Decode the output of `quantise_weights`, or raise `MessageRejectedError`."""
    if len(data) == dimensions * _FLOAT_DTYPE.itemsize:
        return data.view(_FLOAT_DTYPE)
    position = 0

    def read(size: int) -> ByteArray:
        nonlocal position
        if (position := position + size) > len(data):
            raise MessageRejectedError("wrong_length")
        return data[position - size : position]

    step_size = read(_FLOAT_DTYPE.itemsize).view(_FLOAT_DTYPE)[0]
    blocks = np.empty((math.ceil(dimensions / _BLOCK_LENGTH), _BLOCK_LENGTH), _FLOAT_DTYPE)
    for section in iter_slices(len(blocks), _SECTION_VALUES // _BLOCK_LENGTH):
        _dequantise_section(blocks[section], step_size, read)
    if position < len(data):
        raise MessageRejectedError("wrong_length")
    return blocks.reshape(-1)[:dimensions]


def _quantise_section(values: Float32Array, step_size: Float32Array) -> Iterator[bytes]:
    blocks = np.concatenate([values, np.full(-len(values) % _BLOCK_LENGTH, values[-1])]).reshape(-1, _BLOCK_LENGTH)
    minima = blocks.min(axis=1)
    with np.errstate(all="ignore"):
        steps = np.rint((blocks - minima[:, None]) / step_size)
        max_steps, levels = steps.max(axis=1), steps.astype(np.int32)
    is_exact = ~(max_steps < 1 << _MAX_BITS)
    levels[is_exact] = blocks[is_exact].view(np.int32)
    widths = _equalise_widths(np.where(is_exact, _FLOAT_BITS, np.frexp(max_steps)[1]).astype(np.uint8))
    yield minima.tobytes() + widths.tobytes()
    for width in sorted(set(widths.tobytes())):
        group = levels[widths == width].reshape(-1)
        for shift, bits in _iter_bit_planes(width):
            fields = ((group >> shift).astype(np.uint8) & (1 << bits) - 1).reshape(8 // bits, -1)
            yield np.bitwise_or.reduce(fields << _SHIFTS[bits]).tobytes()


def _equalise_widths(widths: ByteArray) -> ByteArray:
    """Use one width for all blocks, preferably 8, if that adds few bytes: each bit plane is slow to decode."""
    max_width, max_padding = int(widths.max()), min(len(widths), _MAX_PADDING_BYTES * 8 // _BLOCK_LENGTH)
    for width in (max(max_width, 8), max_width):
        if width <= _MAX_BITS and width * len(widths) - int(widths.sum()) <= max_padding:
            return np.full_like(widths, width)
    return widths


def _dequantise_section(blocks: Float32Array, step_size: np.float32, read: Callable[[int], ByteArray]) -> None:
    minima, widths = read(_FLOAT_DTYPE.itemsize * len(blocks)).view(_FLOAT_DTYPE), read(len(blocks))
    distinct_widths = sorted(set(widths.tobytes()))
    if distinct_widths[-1] > _FLOAT_BITS:
        raise MessageRejectedError("malformed")
    dtype = np.min_scalar_type((1 << distinct_widths[-1]) - 1)
    if len(distinct_widths) == 1:
        levels = _read_levels(len(blocks), distinct_widths[0], dtype, read)
    else:
        levels = np.empty(blocks.shape, dtype)
        for width in distinct_widths:
            has_width = widths == width
            levels[has_width] = _read_levels(int(np.count_nonzero(has_width)), width, dtype, read)
    with np.errstate(all="ignore"):
        blocks[:] = levels
        blocks *= step_size
        blocks += minima[:, None]
    if distinct_widths[-1] == _FLOAT_BITS:
        blocks[widths == _FLOAT_BITS] = levels[widths == _FLOAT_BITS].view(np.float32)


def _read_levels(block_count: int, width: int, dtype: np.dtype[Any], read: Callable[[int], ByteArray]) -> NDArray[Any]:
    count, levels = block_count * _BLOCK_LENGTH, None
    for shift, bits in _iter_bit_planes(width):
        plane = read(count * bits // 8)
        fields = plane if bits == 8 else (plane >> _SHIFTS[bits] & (1 << bits) - 1).reshape(-1)
        levels = fields if levels is None else levels | fields * dtype.type(1 << shift)
    return (np.zeros(count, dtype) if levels is None else levels).reshape(block_count, _BLOCK_LENGTH)


def _iter_bit_planes(width: int) -> Iterator[tuple[int, int]]:
    """Split `width` bits into fields that never straddle a byte, and yield each field's shift and bit count."""
    shift = 0
    for bits in _SHIFTS:
        while width - shift >= bits:
            yield shift, bits
            shift += bits
