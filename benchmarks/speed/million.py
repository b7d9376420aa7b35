"""Slices of a round of 100,000 reports of a million values, which is too large to run whole."""

import itertools
import os
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.speed.commands import run_loadtest
from shufflefl_mq.privacy.calibration import create_policy
from shufflefl_mq.privacy.policy import AUX_STATISTIC_COUNT, PrivacySettings
from shufflefl_mq.privacy.secret_sharing.column_chunks import combine_shares, count_column_chunks
from shufflefl_mq.privacy.secret_sharing.share import compile_permutation, generate_share_chunks

COHORT_SIZE, DIMENSIONS = 100_000, 1_000_000

_DISK_POLL_SECONDS = 1.0
_CHUNK_COUNT = 200


def run_smaller_round(clients: int) -> dict[str, Any]:
    """Return the load test's result for one round of `clients` reports, with each directory's `peak_disk_bytes`."""
    with tempfile.TemporaryDirectory(prefix="shufflefl-") as root, ThreadPoolExecutor(1) as thread:
        options = {"clients": clients, "connections": 4, "dimensions": DIMENSIONS, "rounds": 1, "dir": root}
        outcome, peaks = thread.submit(run_loadtest, **options), Counter()
        while wait([outcome], _DISK_POLL_SECONDS).not_done:
            peaks |= _measure_directories(Path(root))
        return outcome.result() | {"peak_disk_bytes": peaks}


def _measure_directories(root: Path) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for directory, _, names in root.walk():
        for name in names:
            with suppress(FileNotFoundError):
                role = (directory / name).relative_to(root).parts[0].partition("-")[0].removesuffix(".log")
                sizes[role] += 512 * (directory / name).lstat().st_blocks
    return sizes


def time_full_height_chunks() -> tuple[int, float, float]:
    """Return a share's chunk count at the full cohort, and the CPU seconds to generate a chunk and to combine two."""
    sizes = {"dimensions": DIMENSIONS, "cohort": COHORT_SIZE, "reports": 10, "aux_count": AUX_STATISTIC_COUNT}
    policy = create_policy(PrivacySettings(epsilon=4), **sizes)
    compile_permutation(policy)

    def read_block(_block_index, columns):
        return np.random.default_rng().integers(256, size=(COHORT_SIZE, columns.stop - columns.start), dtype=np.uint8)

    share = generate_share_chunks(policy, os.urandom(32), os.urandom(32), range(COHORT_SIZE), read_block)
    other_chunk, started_at = next(share), time.process_time()
    chunks = list(itertools.islice(share, _CHUNK_COUNT))
    generated_at = time.process_time()
    for chunk in chunks:
        combine_shares(policy, chunk, other_chunk)
    seconds = generated_at - started_at, time.process_time() - generated_at
    return count_column_chunks(policy), seconds[0] / _CHUNK_COUNT, seconds[1] / _CHUNK_COUNT
