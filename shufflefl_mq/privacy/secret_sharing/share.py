"""One shuffler's share of a round. It is a pure function of its arguments, so a crash cannot change it."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from shufflefl_mq.privacy.mechanisms.batch import Rows
from shufflefl_mq.privacy.policy import Policy
from shufflefl_mq.privacy.random.keystream import Keystream, derive_key
from shufflefl_mq.privacy.secret_sharing.column_chunks import get_chunk_width, list_column_blocks
from shufflefl_mq.privacy.slices import iter_slices
lazy from shufflefl_mq.privacy.secret_sharing.permutation import permute_columns

THREAD_COUNT = min(8, max(1, (os.cpu_count() or 1) // 2))
"""The chunks that are permuted concurrently. The other cores seal and send, which bounds the throughput."""
# A chunk takes about 200 bytes of working memory for each row.
_MAX_CONCURRENT_ROWS = 100_000

type ColumnBlockReader = Callable[[int, slice], Rows]
"""Reads one block, given its index and byte range, of the rows that a shuffler holds, in slot order."""


def generate_share_chunks(
    policy: Policy, seed: bytes, dummy_key: bytes, slots: Sequence[int], read_block: ColumnBlockReader
) -> Iterator[bytes]:
    """Permute and mask the rows at `slots`, plus dummy rows. Both shufflers know `seed`; only one, `dummy_key`."""
    is_stored = np.zeros(policy.row_count, np.bool_)
    # Every slot comes after the unbiased rows, so that the permutation moves it.
    is_stored[policy.unbiased_row_count :][list(slots)] = True
    width = get_chunk_width(policy)

    def permute_chunk(chunk_index: int, stored_rows: Rows) -> bytes:
        rows = np.empty((policy.row_count, stored_rows.shape[1]), np.uint8)
        dummy_rows = generate_dummy_rows(dummy_key, chunk_index, len(rows) - len(stored_rows), rows.shape[1])
        row_dtype = f"V{rows.shape[1]}"  # With a row as one item, numpy copies each run of rows at once.
        for is_selected, source in ((is_stored, stored_rows), (~is_stored, dummy_rows)):
            rows.view(row_dtype)[:, 0][is_selected] = source.view(row_dtype)[:, 0]
        stream = Keystream(derive_key("permutation", seed, chunk_index.to_bytes(4)))
        permute_columns(rows, stream, policy.unbiased_row_count)
        # Both shufflers apply this mask, so it cancels. Until then, a share by itself is uniform.
        return Keystream(derive_key("share pad", seed, chunk_index.to_bytes(4))).xor(rows.reshape(-1).data)

    thread_count = min(THREAD_COUNT, max(1, _MAX_CONCURRENT_ROWS // policy.row_count))
    with ThreadPoolExecutor(thread_count) as pool:
        map_chunks = partial(pool.map, buffersize=thread_count) if thread_count > 1 else map
        for block_index, block in enumerate(list_column_blocks(policy)):
            stored_rows = read_block(block_index, block)
            # The accountant assumes that every row is a client's or a secret dummy.
            if stored_rows.shape != (len(slots), block.stop - block.start):
                raise ValueError(f"{len(slots)} slots cannot take rows of shape {stored_rows.shape}")
            chunks = [stored_rows[:, columns] for columns in iter_slices(stored_rows.shape[1], width)]
            yield from map_chunks(permute_chunk, itertools.count(block.start // width), chunks)
            del stored_rows, chunks  # Before the next block is read.


def compile_permutation(policy: Policy) -> None:
    """Load the compiled permutation now. That takes about a second, and numba then holds over 100 MiB."""
    permute_columns(np.zeros((policy.row_count, 1), np.uint8), Keystream(bytes(32)), policy.unbiased_row_count)


def generate_dummy_rows(dummy_key: bytes, chunk_index: int, row_count: int, width: int) -> Rows:
    """Generate this shuffler's share of one chunk, for the slots that it holds no row for."""
    stream = Keystream(derive_key("cover", dummy_key, chunk_index.to_bytes(4)))
    return stream.read(row_count * width).reshape(row_count, width)
