"""The cryptographic generator behind all privacy noise and every permutation."""

import math
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shufflefl_mq.privacy.random.keystream import Keystream

_MAX_BYTES_PER_KEY = 1 << 35


class SecureRandom:
    """The AES-256-CTR keystream under a key from the operating system. Use it from one thread at a time.

    `key` (32 bytes) makes the stream repeatable and so voids privacy: it is for tests.
    """

    def __init__(self, key: bytes | None = None) -> None:
        self._set_key(os.urandom(32) if key is None else key)

    def _set_key(self, key: bytes) -> None:
        self._pid, self._used_bytes = os.getpid(), 0
        self._stream = Keystream(key)

    def draw_words[T: np.integer[Any]](self, dtype: type[T], *shape: int) -> NDArray[T]:
        """Draw integers that are uniform over the whole range of `dtype`."""
        # A forked child would otherwise repeat its parent's noise.
        if self._pid != os.getpid() or self._used_bytes > _MAX_BYTES_PER_KEY:
            self._set_key(os.urandom(32))
        size = math.prod(shape) * np.dtype(dtype).itemsize
        self._used_bytes += size
        return self._stream.read(size).view(dtype).reshape(shape)

    def draw_below(self, bounds: NDArray[np.integer[Any]], width: int) -> NDArray[np.unsignedinteger[Any]]:
        """Draw, for each of `bounds`, a row of `width` integers that are exactly uniform on `range(bound)`."""
        dtype = get_word_dtype(int(bounds.max()))
        limits = bounds.astype(dtype)
        divisors = dtype(np.iinfo(dtype).max) // limits
        draws = self.draw_words(dtype, len(limits), width)
        draws //= divisors[:, None]
        # The few words past the last multiple of a bound would bias it, so they are drawn again.
        rejected = np.flatnonzero(draws >= limits[:, None])
        while rejected.size:
            rows = rejected // width
            redrawn = self.draw_words(dtype, rejected.size) // divisors[rows]
            draws.reshape(-1)[rejected] = redrawn
            rejected = rejected[redrawn >= limits[rows]]
        return draws

    def draw_permutation(self, length: int) -> NDArray[np.intp]:
        """Draw an exactly uniform permutation of `range(length)`."""
        while True:
            keys = self.draw_words(np.uint64, length)
            order = np.argsort(keys)
            if np.all(np.diff(keys[order])):
                return order


def get_word_dtype(bound: int) -> type[np.unsignedinteger[Any]]:
    """Return the narrowest dtype from which integers below `bound` are drawn with few rejections."""
    return np.uint16 if bound <= 2048 else np.uint32
