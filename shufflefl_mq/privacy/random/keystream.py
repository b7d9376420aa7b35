"""Deterministic streams, which two parties or a restarted party must reproduce. See docs/wire-format.md."""

import numpy as np
from blake3 import blake3
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

_ZEROS = memoryview(bytes(1 << 16))
_BLOCK_BYTES = 16
_INITIAL_COUNTER = 2


def derive_key(label: str, *fields: bytes) -> bytes:
    """Derive a key. Each use has a distinct `label`, under which every field but the last has a fixed width."""
    return blake3(b"".join(fields[:-1]), derive_key_context=f"shufflefl-mq 2 {label}").update(fields[-1]).digest()


class Keystream:
    """The AES-256-CTR keystream of a key, from byte `offset` on. It ends just short of 2^36 bytes."""

    def __init__(self, key: bytes, offset: int = 0) -> None:
        blocks, remainder = divmod(offset, _BLOCK_BYTES)
        mode = modes.CTR((_INITIAL_COUNTER + blocks).to_bytes(_BLOCK_BYTES))
        self._stream = Cipher(algorithms.AES256(key), mode).encryptor()
        if remainder:
            self.xor(bytes(remainder))

    def xor(self, data: bytes | memoryview) -> bytes:
        """Return `data` XOR the stream's next bytes."""
        return self._stream.update(data)

    def read(self, size: int) -> NDArray[np.uint8]:
        """Return the stream's next `size` bytes."""
        self.read_into(buffer := np.empty(size, np.uint8))
        return buffer

    def read_into(self, buffer: NDArray[np.uint8]) -> None:
        """Fill the one-dimensional `buffer` with the stream's next bytes."""
        for start in range(0, len(buffer), len(_ZEROS)):
            self._stream.update_into(_ZEROS[: len(buffer) - start], buffer.data[start:])
