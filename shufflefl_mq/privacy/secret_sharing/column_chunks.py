"""The partition of a round's columns. Widths are in bytes of a row, each of which holds eight columns.

A *tile* is permuted in one pass. A *chunk* is the tiles of one message. A *block* is the chunks that a shuffler reads
in one pass over its rows. Memory therefore grows with the cohort or the model, never with their product.
"""

import math
from collections.abc import Buffer

import numpy as np

from shufflefl_mq.privacy.mechanisms.batch import get_counts_dtype
from shufflefl_mq.privacy.mechanisms.bits.columns import Counts, add_column_counts
from shufflefl_mq.privacy.policy import Policy
from shufflefl_mq.privacy.slices import iter_slices

COLUMN_CHUNK_BYTES = 1_000_000
_BLOCK_BYTES = 32 << 20
# The fixed cost of reading a row equals that of about this many of its bytes.
_MIN_BLOCK_WIDTH = 768


def get_tile_width(row_count: int) -> int:
    """Return the width at which a tile of `row_count` rows fits the CPU cache."""
    return 32 if row_count <= 384 else 8 if row_count <= 1 << 15 else 1


def get_chunk_width(policy: Policy) -> int:
    """Return the width of every chunk but the last."""
    max_width = max(1, COLUMN_CHUNK_BYTES // policy.row_count)
    return min(max_width - max_width % get_tile_width(policy.row_count) or max_width, policy.row_bytes)


def count_column_chunks(policy: Policy) -> int:
    """Return the number of messages in one share."""
    return math.ceil(policy.row_bytes / get_chunk_width(policy))


def get_column_chunk(policy: Policy, chunk_index: int) -> slice:
    """Return the bytes of a row that chunk `chunk_index` covers."""
    width = get_chunk_width(policy)
    return slice(chunk_index * width, min((chunk_index + 1) * width, policy.row_bytes))


def list_column_blocks(policy: Policy) -> list[slice]:
    """List the blocks of a row. The shuffler stores rows in these blocks, so a change here needs a migration."""
    width = get_chunk_width(policy)
    block_width = max(_MIN_BLOCK_WIDTH, _BLOCK_BYTES // policy.row_count, width) // width * width
    return list(iter_slices(policy.row_bytes, block_width))


def combine_shares(policy: Policy, first_share: Buffer, second_share: Buffer) -> Counts:
    """XOR the two shares of a chunk, as the analyzer does, and return only each column's count of ones."""
    rows = (np.frombuffer(first_share, np.uint8) ^ np.frombuffer(second_share, np.uint8)).reshape(policy.row_count, -1)
    counts = np.zeros(8 * rows.shape[1], get_counts_dtype(policy))
    add_column_counts(counts, rows)
    return counts
