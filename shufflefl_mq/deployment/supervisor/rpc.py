"""Access to a run directory's supervisord over XML-RPC, and discovery of the processes that it started."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any
from xmlrpc import client as xmlrpc

import psutil

LOG_DIRECTORY = "logs"
# In the environment of every process that `up` starts.
MARKER_VARIABLE = "SHUFFLEFL_WORKERS"

_RPC_TIMEOUT_SECONDS = 5.0

type ProcessInfo = dict[str, Any]  # The result of supervisord's `getProcessInfo`.


class SupervisorUnavailableError(Exception):
    """The directory's supervisord is absent or does not respond."""


class _UnixSocketTransport(xmlrpc.Transport):
    def __init__(self, connected_socket: socket.socket) -> None:
        super().__init__()
        self._http = HTTPConnection("localhost")
        self._http.sock, self._http.auto_open = connected_socket, False

    def make_connection(self, _: object) -> HTTPConnection:
        return self._http


@contextmanager
def connect_rpc(directory: Path, timeout_seconds: float = _RPC_TIMEOUT_SECONDS) -> Iterator[Any]:
    """Yield the `supervisor` namespace of the RPC interface."""
    try:
        with socket.socket(socket.AF_UNIX) as connected:
            connected.settimeout(timeout_seconds)
            directory_fd = os.open(directory / LOG_DIRECTORY, os.O_PATH)
            try:
                # A socket's path holds at most 107 bytes, and the directory's may be longer.
                connected.connect(f"/proc/self/fd/{directory_fd}/supervisord.sock")
            finally:
                os.close(directory_fd)
            yield xmlrpc.ServerProxy("http://localhost", _UnixSocketTransport(connected)).supervisor
    except (OSError, HTTPException, xmlrpc.Error) as error:
        raise SupervisorUnavailableError(str(error)) from None


def get_programs(directory: Path) -> dict[str, ProcessInfo]:
    """Return the programs that have been started, by name, or none if supervisord is unavailable."""
    with suppress(SupervisorUnavailableError), connect_rpc(directory) as supervisor:
        return {program["name"]: program for program in supervisor.getAllProcessInfo() if program["start"]}
    return {}


def find_processes(directory: Path) -> list[psutil.Process]:
    """Return every process that `up` started in `directory`. PIDs are reused, so none is read from a file."""
    run_paths = {str(directory.resolve()), str((directory / "broker").resolve())}
    processes = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.cwd() in run_paths and MARKER_VARIABLE in process.environ() and process.pid != os.getpid():
                processes.append(process)
    return processes
