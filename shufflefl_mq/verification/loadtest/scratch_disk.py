"""A tmpfs for a load test, which can be filled without affecting the machine's disks."""

import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_DEFAULT_SIZE = "50%"  # Of the memory, as for any tmpfs. Only the stored files use any.
_MARGIN_BYTES = 32 << 20
_RESIZE_ATTEMPTS = 8
_BLOCK_BYTES = 1 << 16


class ScratchDisk:
    """A tmpfs that is mounted at `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def fill(self) -> Iterator[None]:
        """Leave no free space until the block ends. The file system shrinks first, so this takes little memory."""
        with tempfile.TemporaryFile(dir=self.path, buffering=0) as filler:
            # A resize fails if the files have meanwhile grown by more than the margin.
            for attempt in range(1, _RESIZE_ATTEMPTS + 1):
                size_bytes = shutil.disk_usage(self.path).used + attempt * _MARGIN_BYTES
                if self._set_size(str(size_bytes)):
                    break
            else:
                raise OSError(f"cannot resize the tmpfs at {self.path}")
            try:
                with suppress(OSError):
                    for _ in range(size_bytes // _BLOCK_BYTES + 1):
                        filler.write(bytes(_BLOCK_BYTES))
                yield
            finally:
                self._set_size(_DEFAULT_SIZE)

    def _set_size(self, size: str) -> bool:
        return _run_command("mount", "-o", f"remount,size={size}", str(self.path))


@contextmanager
def mount_scratch_disk() -> Iterator[ScratchDisk | None]:
    """Mount a tmpfs on a new temporary directory. Yield None if this user may not mount one."""
    with tempfile.TemporaryDirectory(prefix="shufflefl-") as directory:
        if not _run_command("mount", "-t", "tmpfs", "-o", f"size={_DEFAULT_SIZE},mode=700", "tmpfs", directory):
            yield None
            return
        try:
            yield ScratchDisk(Path(directory).resolve())
        finally:
            _run_command("umount", "--lazy", directory)


def _run_command(*arguments: str) -> bool:
    return bool(shutil.which(arguments[0])) and subprocess.run(arguments, capture_output=True).returncode == 0
