"""The public count sketch that shortens a model update. docs/wire-format.md specifies it.

A batch mixes model versions, and the shuffle hides which row has which. The sketch therefore interpolates between
independent count sketches, so that nearby versions share most of their signal and no report is dropped.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
lazy from scipy.sparse import dia_array

from shufflefl_mq.privacy.policy import Policy
from shufflefl_mq.privacy.random.keystream import Keystream, derive_key
from shufflefl_mq.privacy.slices import CACHE_VALUES, iter_slices

SKETCH_PERIOD = 6
"""The versions from one count sketch to the next. A longer period repeats the same collisions in more rounds."""
_SIGNS = np.array([1, -1], np.float32)
_MIN_MATRIX_BLOCKS = 16  # For fewer blocks, a numpy call for each is faster than a sparse product for each row.

type Float32Array = NDArray[np.float32]


class SketchTerm(NamedTuple):
    """Adds value `i` of block `b`, times `signs[i] * block_signs[b]`, to bucket `(i + shifts[b]) % length`."""

    signs: Float32Array  # Scaled by the term's weight.
    block_signs: Float32Array
    shifts: NDArray[np.intp]

    def get_signed_shifts(self) -> NDArray[np.intp]:
        """Return `shifts`, with those of negative blocks increased by twice the length."""
        return self.shifts + 2 * len(self.signs) * (self.block_signs < 0)

    def add_to_buckets(self, updates: Float32Array, buckets: Float32Array) -> None:
        """Add each row of `updates` to its row of `buckets`, which is twice as long and does not wrap around."""
        length, whole_count = len(self.signs), 0
        if len(self.shifts) >= _MIN_MATRIX_BLOCKS:
            # Each whole block is a diagonal of a sparse matrix, and negative ones lie in its lower half. A product with
            # the signs reads each value once. The constructor would reject equal offsets, so they are assigned.
            matrix, whole_count = dia_array((4 * length, length), dtype=np.float32), updates.shape[1] // length
            matrix.offsets = -self.get_signed_shifts()[:whole_count]
            for update, target in zip(updates, buckets, strict=True):
                matrix.data = update[: whole_count * length].reshape(whole_count, length)
                target += np.subtract(*(matrix @ self.signs).reshape(2, -1))
        for block in range(whole_count, len(self.shifts)):
            values = updates[:, block * length : (block + 1) * length]
            target = buckets[:, self.shifts[block] :][:, : values.shape[1]]
            add = np.add if self.block_signs[block] > 0 else np.subtract
            add(target, values * self.signs[: values.shape[1]], out=target)


class CountSketch:
    """The linear map of training version `version`, which may be a fractional mean of several versions."""

    def __init__(self, policy: Policy, version: float) -> None:
        self.length, self._dimensions = policy.update_length, policy.dimensions
        self._seed, self._block_count = bytes.fromhex(policy.rotation_seed or ""), -(-policy.dimensions // self.length)
        index, remainder = divmod(version, SKETCH_PERIOD)
        angle = math.pi / 2 * remainder / SKETCH_PERIOD
        self.terms = [self._generate_term(int(index), math.cos(angle))]
        if remainder:
            self.terms.append(self._generate_term(int(index) + 1, math.sin(angle)))

    def apply(self, updates: Float32Array) -> Float32Array:
        """Sketch each row. A bucket is a sum in a fixed order, so no bit of a row's result depends on another row."""
        length, buckets = self.length, np.zeros((len(updates), 2 * self.length), np.float32)
        with np.errstate(all="ignore"):
            for rows in iter_slices(len(updates), CACHE_VALUES // length):
                for term in self.terms:
                    term.add_to_buckets(updates[rows], buckets[rows])
            return buckets[:, :length] + buckets[:, length:]

    def apply_transpose(self, sketch: Float32Array) -> Float32Array:
        """Return an unbiased estimate of the update that has this `sketch`."""
        estimate = np.zeros((self._block_count, self.length), np.float32)
        rotations = sliding_window_view(np.concatenate([sketch, sketch, -sketch, -sketch]), self.length)
        for term in self.terms:
            starts = term.get_signed_shifts()
            for blocks in iter_slices(self._block_count, CACHE_VALUES // self.length):
                estimate[blocks] += rotations[starts[blocks]] * term.signs
        return estimate.reshape(-1)[: self._dimensions]

    def _generate_term(self, index: int, weight: float) -> SketchTerm:
        stream = Keystream(derive_key("count sketch", self._seed, index.to_bytes(4)))
        signs = _SIGNS.take(stream.read(self.length) & 1) * weight
        words = stream.read(8 * self._block_count).view(">u8")
        return SketchTerm(signs, _SIGNS.take(words & 1), (words // 2 % self.length).astype(np.intp))
