"""`up` and `down`: a run directory's parties and local broker under supervisord."""

import os
import sys
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from shufflefl_mq.deployment.broker.installation import find_rabbitmq
from shufflefl_mq.deployment.broker.node import NODE_FILE, LocalBroker
from shufflefl_mq.deployment.keygen import STORE_TYPES, open_store
from shufflefl_mq.deployment.processes import DEPLOY_DIRECTORY, LAUNCHER_DIRECTORY, read_log_tail, spawn_process
from shufflefl_mq.deployment.supervisor import rpc
from shufflefl_mq.deployment.supervisor.rpc import LOG_DIRECTORY, ProcessInfo, SupervisorUnavailableError
from shufflefl_mq.errors import UserError
from shufflefl_mq.parties.runtime.party_files import load_validated_invitation
from shufflefl_mq.protocol.roles import Role
from shufflefl_mq.storage.disk import is_locked
from shufflefl_mq.storage.store import STATE_FILE

PROGRAMS = ("broker", *Role, "registrar")

UNSUPERVISED_MESSAGE = "gone or hung, so nothing is restarted; run `shufflefl down`, then `up`"

_CONFIG_PATH = DEPLOY_DIRECTORY / "supervisord.conf"
_START_TIMEOUT_SECONDS, _STOP_TIMEOUT_SECONDS = 180, 60


def find_programs(directory: Path, *, has_data: bool) -> list[str]:
    """Return the programs that `up` starts by default."""
    programs = ["broker"] if (directory / "broker" / NODE_FILE).exists() else []
    roles = [role for role in STORE_TYPES if role.is_worker or has_data]
    programs += [role for role in roles if (directory / role / STATE_FILE).exists()]
    # A shuffler's registrar also runs before the first run.
    if (directory / "operator" / ("membership.toml" if programs else "members.db")).exists():
        programs.append("registrar")
    if not programs:
        raise UserError(f"there is no run in {directory.resolve()}; make one with `shufflefl init`, or try `up --demo`")
    return programs


def start_programs(directory: Path, programs: Collection[str], options: Mapping[str, str]) -> None:
    """Start `programs`, and wait until all are ready. `options` reach the workers as SHUFFLEFL_* variables."""
    if rpc.find_processes(directory):
        raise UserError(f"{directory} is already up; stop it first with `shufflefl down`")
    _validate_programs(directory, programs)
    (directory / LOG_DIRECTORY).mkdir(0o700, exist_ok=True)
    output_path = directory / LOG_DIRECTORY / "supervisord.output"
    # A task named `module:attribute` is imported from the user's working directory.
    task_path = str(Path.cwd()) if "task" in options else None
    # Paths and options go through the environment, so none can be parsed as configuration syntax.
    environment = {
        **os.environ,
        **{f"SHUFFLEFL_{name.upper()}": value for name, value in options.items()},
        **{f"SHUFFLEFL_START_{name.upper()}": str(name in programs) for name in PROGRAMS},
        "SHUFFLEFL_PYTHON": sys.executable,
        rpc.MARKER_VARIABLE: str(LAUNCHER_DIRECTORY),
        "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), task_path])),
    }
    command = [sys.executable, "-P", str(LAUNCHER_DIRECTORY / "supervisord.py"), "--configuration", str(_CONFIG_PATH)]
    supervisor = spawn_process(command, directory, output_path, environment)
    try:
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while pending := _list_starting_programs(directory, programs):
            if supervisor.poll() is not None:
                raise UserError(f"supervisord stopped:\n{read_log_tail(output_path)}")
            if time.monotonic() > deadline:
                raise UserError(f"{', '.join(pending)} did not start; see {directory / LOG_DIRECTORY}")
            time.sleep(0.1)
    except BaseException:
        supervisor.terminate()
        supervisor.wait()
        raise
    supervisor.returncode = 0  # Suppresses the ResourceWarning: supervisord outlives this process.


def stop_programs(directory: Path) -> bool:
    """Stop every process that `up` started, even without supervisord. Return whether any was running."""
    if not (processes := set(rpc.find_processes(directory))):
        return False
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.resume()
    signalled: set[psutil.Process] = set()
    with suppress(SupervisorUnavailableError), rpc.connect_rpc(directory) as supervisor:
        supervisor.shutdown()
        signalled |= processes
    deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
    # Scan on each poll: a supervisord that did not answer may restart a worker before it sees its own signal.
    while processes := set(filter(_is_alive, processes.union(rpc.find_processes(directory)))):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                if time.monotonic() > deadline:
                    process.kill()
                elif process not in signalled:
                    process.terminate()
                    signalled.add(process)
        time.sleep(0.1)
    return True


def stop_broker(directory: Path, *, restart: bool) -> bool:
    """Stop the broker and, if `restart`, wait until it listens again. Return whether it was supervised."""
    if "broker" not in rpc.get_programs(directory):
        return False
    try:
        with rpc.connect_rpc(directory, _STOP_TIMEOUT_SECONDS) as supervisor:
            supervisor.stopProcessGroup("broker")
            if restart:
                supervisor.startProcess("broker", False)
    except SupervisorUnavailableError:
        return False
    if restart:
        LocalBroker(directory / "broker").wait_until_ready(directory / LOG_DIRECTORY / "broker.log")
    return True


def describe_programs(directory: Path) -> dict[str, str]:
    """Return the state of each program that `up` started, or of supervisord if it is unavailable."""
    if programs := rpc.get_programs(directory):
        return {name: _describe_program(program) for name, program in programs.items()}
    return {"supervisord": UNSUPERVISED_MESSAGE} if rpc.find_processes(directory) else {}


def _describe_program(program: ProcessInfo) -> str:
    state, pid, exit_status = program["statename"].lower(), program["pid"], program["exitstatus"]
    with suppress(psutil.NoSuchProcess):
        if pid and psutil.Process(pid).status() == psutil.STATUS_STOPPED:
            return f"hung: process {pid} was stopped by a signal"
    if state == "exited":
        return "finished" if exit_status == 0 else f"exited with {exit_status}; see its log"
    return "failing to start; see its log" if state in ("backoff", "fatal") else str(state)


def _validate_programs(directory: Path, programs: Collection[str]) -> None:
    if "broker" in programs:
        if not (directory / "broker" / NODE_FILE).exists():
            raise UserError(f"{directory} has no private broker; `shufflefl init` makes one unless [broker] has urls")
        find_rabbitmq()
        if (node := LocalBroker(directory / "broker")).is_listening():
            raise UserError(f"port {node.port}, which the private broker needs, is in use")
    for role, store_type in STORE_TYPES.items():
        if role in programs:
            with store_type(directory / role) as store:
                load_validated_invitation(store)
                store.health_state = "stopped"


def _list_starting_programs(directory: Path, names: Collection[str]) -> list[str]:
    started = rpc.get_programs(directory)
    return [name for name in names if not (name in started and _is_ready(directory, name, started[name]))]


def _is_ready(directory: Path, name: str, program: ProcessInfo) -> bool:
    if program["stop"]:  # It has exited at least once.
        if (program["statename"], program["exitstatus"]) == ("EXITED", 0):
            return True
        raise UserError(f"the {name} stopped:\n{read_log_tail(directory / LOG_DIRECTORY / f'{name}.log')}")
    if name == "registrar":
        return True  # Its callers resend until it answers.
    if name == "broker":
        return LocalBroker(directory / name).is_listening()
    with open_store(directory / name) as store:
        return is_locked(store.directory) and store.health_state != "stopped"


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
