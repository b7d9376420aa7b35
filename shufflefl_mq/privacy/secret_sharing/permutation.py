"""An exactly uniform permutation of every column of packed bits, which depends on its key alone.

So it commutes with XOR: two shufflers that permute their shares alike have permuted the rows. It is Fisher-Yates,
on one *tile* of adjacent bytes at a time. docs/wire-format.md specifies the order of the draws.
"""

from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from numpy.typing import NDArray

from shufflefl_mq.privacy.mechanisms.batch import Rows
from shufflefl_mq.privacy.random.keystream import Keystream
from shufflefl_mq.privacy.secret_sharing.column_chunks import get_tile_width

_MIN_BUFFER_WORDS, _MAX_BUFFER_WORDS = 1 << 10, 1 << 16


def permute_columns(rows: Rows, stream: Keystream, unbiased_count: int = 0) -> None:
    """Permute each column independently, in place.

    The first `unbiased_count` rows must be independent fair bits. Their steps are skipped: permuting them among
    themselves would not change the distribution of the result.
    """
    (height, width), tile_width, start = rows.shape, get_tile_width(len(rows)), max(1, unbiased_count)
    padded = np.pad(rows, ((0, 0), (0, -width % tile_width))) if width % tile_width else rows
    tile_view = padded.reshape(height, -1, tile_width).view(f"<u{min(tile_width, 8)}").swapaxes(0, 1)
    tiles = tile_view.copy()
    # One word makes several draws (Brackett-Rozinsky and Lemire, 2024), as long as few words are then rejected.
    draws_per_word = 4 if height <= 1 << 6 else 2 if height <= 1 << 14 else 1
    step, step_count = 0, len(tiles) * (height - start)
    words = np.empty(min(_MIN_BUFFER_WORDS + step_count * 8 * tile_width // draws_per_word, _MAX_BUFFER_WORDS), "<u4")
    unused_words = words[:0]
    while step < step_count:
        words[: len(unused_words)] = unused_words
        stream.read_into(words[len(unused_words) :].view(np.uint8))
        step, used_count = _apply_steps(tiles, start, step, words, (0,) * draws_per_word, (0,) * tile_width)
        unused_words = words[used_count:]
    tile_view[:] = tiles
    rows[:] = padded[:, :width]


def _jit_compile[F: Callable[..., Any]](function: F) -> F:
    """Compile with numba. Hot indices in `function` are unsigned, so that numba skips its negative-index check."""
    try:
        return cast(F, numba.njit(nogil=True, cache=True)(function))
    except RuntimeError:  # No cache directory is writable, so each start compiles it, in about a second.
        return cast(F, numba.njit(nogil=True)(function))


@_jit_compile
def _apply_steps(
    tiles: NDArray[np.unsignedinteger[Any]],
    start: int,
    first_step: int,
    words: NDArray[np.uint32],
    word_draws: tuple[int, ...],
    tile_bytes: tuple[int, ...],
) -> tuple[int, int]:
    """Apply as many steps from `first_step` as `words` suffice for. Return the next step and the words consumed.

    A tile has one step for each row from `start`. A tuple's length is part of its type, so the lengths of `word_draws`
    and `tile_bytes` are constants, and the loops over them are unrolled.
    """
    draw_count, width, height = len(word_draws), len(tile_bytes), tiles.shape[1]
    lane_bytes, lane_count = min(width, 8), (width + 7) // 8  # A tile's row is little-endian integers, its lanes.
    indices = np.empty(8 * tiles[0, 0].nbytes, np.uint32)
    accepted = np.empty(len(indices) // draw_count, np.uint32)
    word_count, step, offset = np.uint64(len(accepted)), first_step, np.uint64(0)
    for tile_index in range(first_step // (height - start), len(tiles)):
        tile = tiles[tile_index].reshape(-1)
        for row in range(start + step % (height - start), height):
            choices, outcomes = np.uint32(row + 1), np.uint32((row + 1) ** draw_count)
            # A word whose product with `outcomes` is below this would favour some rows.
            threshold = np.uint32(np.uint32(~outcomes + np.uint32(1)) % outcomes)
            kept = consumed = np.uint64(0)
            if offset + word_count <= len(words):  # The common case of no rejection, in vector instructions.
                has_rejects = False
                for index in range(word_count):
                    accepted[index] = words[offset + index]
                    has_rejects |= bool(np.uint32(accepted[index] * outcomes) < threshold)
                if not has_rejects:
                    kept = consumed = word_count
            while kept < word_count:
                if offset + consumed == len(words):
                    return step, int(np.int64(offset))
                accepted[kept] = words[offset + consumed]
                kept += np.uint64(np.uint32(accepted[kept] * outcomes) >= threshold)
                consumed += np.uint64(1)
            step, offset = step + 1, offset + consumed
            for index in range(word_count):
                word = accepted[index]
                for draw in range(draw_count):
                    product = np.uint64(word) * np.uint64(choices)
                    indices[np.uint64(draw_count) * index + np.uint64(draw)] = product >> np.uint64(32)
                    word = np.uint32(product)
            for lane in range(lane_count):
                old = new = np.uint64(tile[row * lane_count + lane])
                for byte in range(lane_bytes):
                    for bit in range(8):
                        target = np.uint64(indices[np.uint64(bit * width + 8 * lane + byte)] * lane_count + lane)
                        differs = (tile[target] ^ old) & np.uint64(1) << np.uint64(8 * byte + bit)
                        tile[target] ^= differs
                        new ^= differs
                tile[row * lane_count + lane] = new
    return step, int(np.int64(offset))
