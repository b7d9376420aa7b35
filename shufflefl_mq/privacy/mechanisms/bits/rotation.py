"""The public rotation that spreads an update evenly over its bits, so that few biases are clamped."""

import hashlib
from dataclasses import dataclass

import numpy as np
import scipy.fft
from numpy.typing import NDArray

from shufflefl_mq.privacy.policy import Policy


@dataclass(frozen=True)
class Rotation:
    """Each block is multiplied by `signs`, read as complex numbers, and put through a unitary DFT.

    That is an orthogonal map of the real values, at about half the cost of a DCT. A row that needs more
    bits than `length` repeats the result, which spreads it as evenly as a longer transform and costs far less.
    """

    signs: NDArray[np.float32]
    length: int

    @classmethod
    def from_policy(cls, policy: Policy) -> Rotation:
        """Create the rotation of a `bits` policy."""
        seed = policy.rotation_seed or ""
        return cls.from_seed(seed, block_length=policy.block_length or 0, length=policy.rotated_length)

    @classmethod
    def from_seed(cls, seed: str, *, block_length: int, length: int) -> Rotation:
        """Derive the signs from the hexadecimal `seed` with SHAKE-256."""
        stream = hashlib.shake_256(bytes.fromhex(seed)).digest(block_length // 8)
        bits = np.unpackbits(np.frombuffer(stream, np.uint8))
        return cls(np.where(bits, np.float32(-1), np.float32(1)), length)

    def apply(self, updates: NDArray[np.float32]) -> NDArray[np.float32]:
        """Pad each row with zeros and rotate it, into a new array."""
        count, dimensions = updates.shape
        block = len(self.signs)
        full_blocks, remainder = divmod(dimensions, block)
        padded = np.empty((count, self.length), np.float32)
        blocks = padded.reshape(count, -1, block)
        split = full_blocks * block
        np.multiply(updates[:, :split].reshape(count, full_blocks, block), self.signs, out=blocks[:, :full_blocks])
        np.multiply(updates[:, split:], self.signs[:remainder], out=padded[:, split:dimensions])
        padded[:, dimensions:] = 0
        # One call per row: a call on several rounds each row differently, according to its index and their number.
        for row in blocks.view(np.complex64):
            row[:] = scipy.fft.fft(row, norm="ortho", overwrite_x=True)
        return padded

    def apply_inverse(self, rotated: NDArray[np.float32]) -> NDArray[np.float32]:
        """Average the repeats of each row and undo the rotation. `rotated` may be overwritten."""
        copies = rotated.reshape(*rotated.shape[:-1], -1, self.length)
        if (repeats := copies.shape[-2]) > 1:
            rotated = copies.sum(axis=-2) / np.float32(repeats**0.5)
        spectrum = rotated.reshape(-1, len(self.signs)).view(np.complex64)
        blocks: NDArray[np.float32] = scipy.fft.ifft(spectrum, norm="ortho", overwrite_x=True).view(np.float32)
        blocks *= self.signs
        return blocks.reshape(rotated.shape)
