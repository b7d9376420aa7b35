import itertools
import sqlite3
from contextlib import closing

import pytest

from shufflefl_mq.parties.analyzer.share_buffer import SHARE_BUFFER_TABLES, ShareBuffer


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_round_is_complete_only_when_every_chunk_is_combined_in_any_order(order):
    with closing(sqlite3.connect(":memory:")) as db:
        db.executescript(SHARE_BUFFER_TABLES)
        buffer = ShareBuffer(db)
        with buffer.defer_writes():
            for index in order:
                buffer.put_chunk(index, b"sender", b"share")
            buffer.put_chunk(order[0], None, bytes([order[0]]))
        with buffer.defer_writes():
            for index in order[1:]:
                assert not buffer.is_complete(3)
                buffer.put_chunk(index, None, bytes([index]))
            assert buffer.is_complete(3)
            assert buffer.pop_counts() == bytes(range(3))
        assert buffer.get_chunk(0) is None
