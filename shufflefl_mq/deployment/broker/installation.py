"""The local broker's host requirements: RabbitMQ's scripts and the limit on open files."""

import os
import re
import resource
import shutil
import sys
from pathlib import Path

from shufflefl_mq.errors import UserError

# RabbitMQ's scripts give Erlang as many ports, and a limit in the millions slows every start.
_MAX_OPEN_FILES = 65_536
_MIN_RECOMMENDED_FILES = 8192
_RESERVED_FILES = 100


def find_rabbitmq() -> tuple[Path, str]:
    """Return the directory of RabbitMQ's scripts, and a PATH that has its Erlang first."""
    # Debian puts it in /usr/sbin, and `make rabbitmq` puts conda-forge's inside the Python environment.
    search_path = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", f"{sys.prefix}/rabbitmq/bin"])
    if (wrapper := shutil.which("rabbitmq-server", path=search_path)) is None:
        raise UserError(
            "RabbitMQ is not installed. Install it with `sudo apt-get install rabbitmq-server`, "
            "or `micromamba install -c conda-forge rabbitmq-server`"
        )
    # What is on PATH is a wrapper that switches user. Debian and conda-forge link to it where it lies beside
    # the real scripts, and RabbitMQ's own .deb and .rpm copy it to sbin.
    scripts = Path(wrapper).resolve().parent
    if not (scripts / "rabbitmq-env").exists() and (packaged := scripts.parent / "lib/rabbitmq/bin").is_dir():
        scripts = packaged
    return scripts, os.pathsep.join([str(Path(wrapper).absolute().parent), search_path])


def get_rabbitmq_series() -> str | None:
    """Return the installed RabbitMQ's major and minor version, such as "3.10", or None for an unknown layout."""
    home = (find_rabbitmq()[0] / "rabbitmq-server").resolve().parents[1]
    matches = (re.match(r"rabbit_common-(\d+\.\d+)", path.name) for path in home.glob("plugins/*"))
    return next((match[1] for match in matches if match), None)


def get_open_file_limit() -> int:
    """Return the broker's limit on open files. It derives from the hard limit: the soft one is often 1,024."""
    return min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], _MAX_OPEN_FILES)


def get_open_files_warning() -> str | None:
    """Return a warning if the hard limit on open files restricts the number of connections."""
    if (limit := get_open_file_limit()) >= _MIN_RECOMMENDED_FILES:
        return None
    # A connected client needs two descriptors: a socket, and a file of the models stream.
    return (
        f"The hard limit on open files is {limit:,}, so the broker can serve about {(limit - _RESERVED_FILES) // 2:,} "
        "connections. For more, raise `ulimit -Hn`, or LimitNOFILE under systemd."
    )
