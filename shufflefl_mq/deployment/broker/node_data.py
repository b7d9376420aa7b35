"""Checks of the local broker's data directory before each boot."""

import os
import shutil
import tempfile
import time
from pathlib import Path

from shufflefl_mq.logs import get_logger
from shufflefl_mq.storage.disk import DiskError, translate_disk_errors
from shufflefl_mq.storage.text_files import write_secret

_SERIES_FILE = "rabbitmq-series"
_MIN_BOOT_BYTES = 16 << 20
_POLL_SECONDS = 1.0

log = get_logger(__name__)


def discard_incompatible_data(data_directory: Path, series: str) -> None:
    """Delete `data_directory` if a RabbitMQ of another `series` (major.minor) wrote it, and record `series`.

    RabbitMQ does not boot on data from a newer series or, in general, from an older one. The node recreates its users
    and queues from its definitions, and the roles resend as after any loss of the broker's data.
    """
    marker = data_directory / _SERIES_FILE
    if marker.exists():
        if marker.read_text() == series:
            return
        is_compatible = False
    else:
        # Earlier releases wrote no marker. RabbitMQ's list of enabled feature flags gives the major version.
        is_compatible = all(
            (b"rabbitmq_4.0.0" in path.read_bytes()) != series.startswith("3.")
            for path in data_directory.glob("*-feature_flags")
        )
    if not is_compatible:
        log.warning("deleting the data of another RabbitMQ version", path=str(data_directory), series=series)
        # Renamed first, so that an interrupted deletion leaves no partial data to boot on.
        obsolete_directory = data_directory.with_suffix(".obsolete")
        shutil.rmtree(obsolete_directory, ignore_errors=True)
        shutil.rmtree(data_directory.rename(obsolete_directory))
    write_secret(marker, series.encode())


def wait_for_disk_space(directory: Path) -> None:
    """Block until `directory` has space for a boot, which rewrites files in place and would leave them empty."""
    has_logged = False
    while True:
        try:
            # An allocation, because the file system's free space does not reflect a quota.
            with translate_disk_errors(directory), tempfile.TemporaryFile(dir=directory) as file:
                return os.posix_fallocate(file.fileno(), 0, _MIN_BOOT_BYTES)
        except DiskError as error:
            if not has_logged:
                log.warning(f"waiting for the disk: {error}")
            has_logged = True
        time.sleep(_POLL_SECONDS)
