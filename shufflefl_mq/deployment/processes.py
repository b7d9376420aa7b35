"""Child processes with log files, and the paths of their launchers and configuration templates."""

import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).resolve().parent.parent
# A wheel has both directories inside the package, and a checkout has them beside it.
_ROOT = _PACKAGE_DIRECTORY if (_PACKAGE_DIRECTORY / "deploy").is_dir() else _PACKAGE_DIRECTORY.parent
DEPLOY_DIRECTORY, LAUNCHER_DIRECTORY = _ROOT / "deploy", _ROOT / "workers"


def spawn_process(
    command: Sequence[str], cwd: Path, log_path: Path, env: Mapping[str, str] | None = None
) -> subprocess.Popen[bytes]:
    """Start `command` in a new session, so that Ctrl-C reaches only the parent, which stops it cleanly."""
    with log_path.open("ab") as log:
        return subprocess.Popen(
            command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )


def read_log_tail(log_path: Path, line_count: int = 12) -> str:
    """Return the last `line_count` lines, or those after RabbitMQ's "BOOT FAILED", which give the cause."""
    text = log_path.read_text(errors="replace")
    _, failed, cause = text.rpartition("\nBOOT FAILED\n")
    return "\n".join(cause.splitlines()[1:line_count] if failed else text.splitlines()[-line_count:])
