"""The local broker: a RabbitMQ node in one directory, which needs no root and leaves no daemon."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from string import Template
from typing import NoReturn, Self

import psutil

from shufflefl_mq.deployment.broker.definitions import Definitions, write_definitions
from shufflefl_mq.deployment.broker.installation import find_rabbitmq, get_open_file_limit, get_rabbitmq_series
from shufflefl_mq.deployment.broker.node_data import discard_incompatible_data, wait_for_disk_space
from shufflefl_mq.deployment.processes import DEPLOY_DIRECTORY, read_log_tail, spawn_process
from shufflefl_mq.errors import UserError
from shufflefl_mq.protocol.invitation import is_loopback
from shufflefl_mq.protocol.messages.framing import MAX_MESSAGE_BYTES
from shufflefl_mq.storage.text_files import write_secret

NODE_FILE = "node.json"
VHOST = "shufflefl"

_HOST = "127.0.0.1"
_BOOT_TIMEOUT_SECONDS = 120
# Below the ports that the kernel gives to outgoing connections, which could take one while the node is down.
_PORTS = range(15_000, 30_000)
# Idle schedulers would spin on the workers' cores, and each chunk of a model would be mapped and faulted in anew.
_VM_FLAGS = "+sbwt none +sbwtdcpu none +sbwtdio none +MBsbct 4096 +MBsmbcs 4096 +MBlmbcs 16384"
# After a failed write, as on a full disk, RabbitMQ stops restarting its Raft log, and stays up with no usable queue.
# This expression runs after boot, and halts the VM when a process of that log crashes, so that the node is restarted.
# Matching "enospc" in the broker's log instead would let any client stop the broker.
_HALT_ON_LOG_FAILURE = """spawn(fun() ->
    [monitor(process, Name) || Name <- registered(), re:run(atom_to_list(Name), "^ra_.*(log|segment)") =/= nomatch],
    (fun Wait() -> receive
        {_, _, _, _, Reason} when Reason == shutdown; Reason == normal; Reason == noproc -> Wait();
        {_, _, _, {Name, _}, _} -> catch io:format("halting: ~p crashed; the disk may be full~n", [Name]), halt(1)
    end end)()
end)"""
_PATH_VARIABLES = {
    "LOG_BASE": "log",
    "CONFIG_FILE": "rabbitmq.conf",
    "CONFIG_FILES": "conf.d",  # The default is the system's /etc/rabbitmq/conf.d.
    "ADVANCED_CONFIG_FILE": "advanced.config",
    "CONF_ENV_FILE": "rabbitmq-env.conf",
    "ENABLED_PLUGINS_FILE": "enabled_plugins",
}
_TLS_ONLY = "listeners.tcp = none\nssl_options.versions.1 = tlsv1.3\nssl_options.versions.2 = tlsv1.2\n"


class LocalBroker:
    """The node in `directory`. As a context manager, it runs as a child of this process."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory.resolve()
        try:
            self._settings = json.loads((directory / NODE_FILE).read_text())
            self.name: str = self._settings["name"]
            self.port: int = self._settings["port"]
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"{directory / NODE_FILE} is damaged: {error!r}. Delete it, and run `shufflefl renew --host NAME`"
            ) from None
        self._epmd: subprocess.Popen[bytes] | None = None
        self.server: subprocess.Popen[bytes] | None = None

    @classmethod
    def create(
        cls, directory: Path, definitions: Definitions, *, host: str = _HOST, port: int | None = None, tls: bool = False
    ) -> Self:
        """Write the node's files. With `tls`, `directory` must hold the certificates. Existing data is kept."""
        if (directory / NODE_FILE).exists():
            node = cls(directory)._settings
        else:
            ports = dict(zip(("port", "epmd_port", "dist_port"), _find_free_ports(3), strict=True))
            node = {"format": 1, "name": "shufflefl@localhost", **ports}
            write_secret(directory / ".erlang.cookie", secrets.token_hex(20).encode())
        node["port"] = port = port or node["port"]
        address = f"{_HOST if is_loopback(host) else '0.0.0.0'}:{port}"
        listener = render_tls_config(address) + _TLS_ONLY if tls else f"listeners.tcp.1 = {address}\n"
        template = Template((DEPLOY_DIRECTORY / "rabbitmq.conf").read_text())
        config = template.substitute(max_message_bytes=MAX_MESSAGE_BYTES) + listener
        write_definitions(directory, {"vhosts": [{"name": VHOST}], **definitions})
        for name, text in {"rabbitmq.conf": config, "enabled_plugins": "[].\n", NODE_FILE: json.dumps(node)}.items():
            write_secret(directory / name, text.encode())
        return cls(directory)

    def __enter__(self) -> Self:
        try:
            self.start()
            self.wait_until_ready()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def build_command(self, program: str, *arguments: str) -> tuple[list[str], dict[str, str]]:
        """Return the arguments and environment of `epmd` or a RabbitMQ script, to be run in the node's directory."""
        scripts, search_path = find_rabbitmq()
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(("RABBITMQ_", "ERL_"))}
        environment = inherited | {
            "PATH": search_path,
            "HOME": str(self.directory),
            "ERL_EPMD_PORT": str(self._settings["epmd_port"]),
            "ERL_AFLAGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
            "ERL_CRASH_DUMP_SECONDS": "0",
            # The script then becomes the VM, so this child's process id is the broker's.
            "RUNNING_UNDER_SYSTEMD": "true",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": _VM_FLAGS,
            # RabbitMQ 3.10 hands this path to a shell unquoted, and hangs on a directory such as "Bob's run".
            "RABBITMQ_MNESIA_BASE": "/proc/self/cwd/data",
            "RABBITMQ_NODENAME": self.name,
            "RABBITMQ_DIST_PORT": str(self._settings["dist_port"]),
        }
        environment |= {f"RABBITMQ_{key}": str(self.directory / name) for key, name in _PATH_VARIABLES.items()}
        if program == "rabbitmq-server":
            environment["ERL_ZFLAGS"] = f"-eval '{' '.join(_HALT_ON_LOG_FAILURE.split())}'"
        if program == "epmd":
            epmd = shutil.which("epmd", path=search_path) or "epmd"
            return [epmd, "-address", _HOST, "-port", environment["ERL_EPMD_PORT"]], environment
        wrapper = ["/bin/sh", "-c", f'ulimit -Sn {get_open_file_limit()} && exec "$@"', "sh"]
        return [*wrapper, str(scripts / program), *arguments], environment

    def replace_this_process(self, program: str) -> NoReturn:
        """Replace this process, so that supervisord watches the program itself."""
        if program == "rabbitmq-server":
            wait_for_disk_space(self.directory)
            self._prepare_data()
        arguments, environment = self.build_command(program)
        os.chdir(self.directory)
        os.execvpe(arguments[0], arguments, environment)

    def start(self) -> None:
        """Start the broker, and epmd unless it is running, without waiting for the boot."""
        self._prepare_data()
        self._epmd = self._epmd or self._spawn_program("epmd")
        self.server = self._spawn_program("rabbitmq-server")

    def wait_until_ready(self, log_path: Path | None = None) -> None:
        """Block until the broker listens. Raise `UserError` with the end of its log if it exits or times out."""
        deadline = time.monotonic() + _BOOT_TIMEOUT_SECONDS
        while not self.is_listening():
            if time.monotonic() > deadline or (self.server and self.server.poll() is not None):
                log_tail = read_log_tail(log_path or self.directory / "output.log")
                raise UserError(f"RabbitMQ did not start. Its log ends:\n{log_tail}")
            time.sleep(0.1)

    def is_listening(self) -> bool:
        """Return whether the broker's port accepts connections."""
        return is_port_in_use(self.port)

    def kill(self) -> None:
        """Send SIGKILL to the broker and its child processes."""
        if self.server is not None and self.server.poll() is None:
            children = psutil.Process(self.server.pid).children(recursive=True)
            self.server.kill()
            self.server.wait()
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    child.kill()

    def stop(self) -> None:
        """Kill the broker and epmd. Only temporary brokers stop this way, so no clean shutdown is needed."""
        self.kill()
        if self._epmd is not None:
            self._epmd.kill()
            self._epmd.wait()
            self._epmd = None

    def _prepare_data(self) -> None:
        if series := get_rabbitmq_series():
            discard_incompatible_data(self.directory / "data", series)

    def _spawn_program(self, program: str) -> subprocess.Popen[bytes]:
        arguments, environment = self.build_command(program)
        return spawn_process(arguments, self.directory, self.directory / "output.log", environment)


def render_tls_config(address: str) -> str:
    """Return configuration lines that add a TLS listener and keep the node's other listeners."""
    return Template((DEPLOY_DIRECTORY / "rabbitmq-tls.conf").read_text()).substitute(address=address)


def is_port_in_use(port: int) -> bool:
    """Return whether `port` accepts connections on loopback."""
    with socket.socket() as probe:
        return probe.connect_ex((_HOST, port)) == 0


def _find_free_ports(count: int) -> list[int]:
    ports: set[int] = set()
    while len(ports) < count:
        with socket.socket() as probe, suppress(OSError):
            probe.bind((_HOST, port := secrets.choice(_PORTS)))
            ports.add(port)
    return list(ports)
