"""Real worker processes and a real broker, under faults."""

import asyncio
import json
import os
import re
import resource
import subprocess
import sys
import urllib.request
from contextlib import ExitStack, contextmanager

import numpy as np
import psutil
import pytest

from shufflefl_mq.config.run_file import BrokerSettings, RunFile
from shufflefl_mq.deployment.broker.definitions import generate_login
from shufflefl_mq.deployment.broker.node import LocalBroker
from shufflefl_mq.deployment.broker.provision import provision_broker
from shufflefl_mq.deployment.local_run import enroll_with_shufflers, make_local_run
from shufflefl_mq.deployment.run_creation import invite_workers
from shufflefl_mq.deployment.workers import request_finish
from shufflefl_mq.monitoring.status import get_status
from shufflefl_mq.transport.rabbitmq import RabbitMQ
from shufflefl_mq.transport.topology import Topology
from shufflefl_mq.verification.loadtest import synthetic
from shufflefl_mq.verification.loadtest.reconciliation import WireLog, reconcile_reports
from shufflefl_mq.verification.loadtest.scenario import Scenario
from shufflefl_mq.verification.loadtest.scratch_disk import mount_scratch_disk
from tests.support.brokers import create_admin_broker, format_login_url, run_rabbitmqctl
from tests.support.commands import CLI_COMMAND, ROOT, find_processes_in, run_cli_json, wait_until
from tests.support.harness import make_flat_layout

pytestmark = pytest.mark.slow
COMMANDS = {
    "shuffler": [*CLI_COMMAND, "shuffler"],
    "coshuffler": [*CLI_COMMAND, "coshuffler"],
    "analyzer": [*CLI_COMMAND, "analyzer"],
    "client": [sys.executable, "-m", synthetic.__name__, "client", Scenario().model_dump_json(), "3"],
}


class Deployment:
    """Six synthetic clients and the workers, in a run that continues until `request_finish`."""

    def __init__(self, root, broker):
        self.root, self.processes = root, {}
        run = make_local_run(root, RunFile(rounds=50_000), make_flat_layout(64), [6])
        self.topology = Topology.from_run(run)
        self.credentials, self.late_log = provision_broker(root / "broker", broker, self.topology), WireLog(run, root)
        invite_workers(root, run, self.credentials, np.zeros(64, np.float32))
        enroll_with_shufflers(root, run, [root / "client"])

    def start_role(self, role, *options):
        # A pipe would fill up, and a file is under the test's limit on file sizes.
        redirections = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.processes[role] = subprocess.Popen([*COMMANDS[role], *options], cwd=self.root, **redirections)

    @contextmanager
    def run_and_reconcile(self):
        try:
            for role in COMMANDS:
                self.start_role(role)
            self.wait_for_rounds()
            yield
            self.wait_for_rounds()
            request_finish(self.root / "analyzer")
            assert [process.wait(120) for process in self.processes.values()] == [0, 0, 0, 0]
            self.start_role("shuffler")
            assert self.processes["shuffler"].wait(120) == 0
        finally:
            for process in self.processes.values():
                process.kill()
                process.wait()
        asyncio.run(self.late_log.drain_queue(RabbitMQ(self.credentials["shuffler"], self.topology), "reports"))
        late_reports = self.late_log.get_reports()
        reconciliation = reconcile_reports(self.root, [self.root / "client"], None, late_reports=late_reports)
        assert (reconciliation.lost, reconciliation.double_counted, reconciliation.overspent) == (0, 0, 0)

    def get_role_status(self, role):
        return get_status(self.root / role, query_broker=False)

    def wait_for_rounds(self):
        start = self.get_role_status("analyzer").round
        wait_until(lambda: self.get_role_status("analyzer").round > start + 3)


def test_run_survives_sigterm_full_disk_lost_connections_disk_alarm_and_broker_restart(
    tmp_path, unused_tcp_port, monkeypatch
):
    deployment = Deployment(tmp_path, BrokerSettings())
    with LocalBroker(tmp_path / "broker") as node, deployment.run_and_reconcile():
        for role, process in list(deployment.processes.items()):
            process.terminate()
            assert process.wait(30) in (143, -15)
            deployment.start_role(role, *(["--metrics", str(unused_tcp_port)] if role == "shuffler" else []))
            deployment.wait_for_rounds()

        with urllib.request.urlopen(f"http://127.0.0.1:{unused_tcp_port}/metrics") as response:
            metrics = response.read().decode()
        assert "shufflefl_turnout 6.0" in metrics
        assert "shufflefl_healthy 1.0" in metrics
        shuffler = psutil.Process(deployment.processes["shuffler"].pid)
        assert [c.laddr.ip for c in shuffler.net_connections() if c.status == "LISTEN"] == ["127.0.0.1"]
        assert not [mapping.path for mapping in shuffler.memory_maps() if "/torch/" in mapping.path]

        alerts = (ROOT / "deploy" / "alerts.yml").read_text()
        assert set(re.findall(r"shufflefl_\w+", alerts)) <= set(re.findall(r"shufflefl_\w+", metrics))
        assert run_cli_json("status", "--check", cwd=tmp_path)["attention"] == []

        frozen = psutil.Process(deployment.processes["coshuffler"].pid)
        frozen.suspend()
        with monkeypatch.context() as patch:
            patch.setattr("shufflefl_mq.monitoring.health.HEARTBEAT_TIMEOUT_SECONDS", 4)
            wait_until(lambda: "coshuffler: hung: no heartbeat" in str(get_status(tmp_path).attention))
        frozen.resume()
        wait_until(lambda: not get_status(tmp_path).attention)

        for process in deployment.processes.values():
            # No file may grow, which is how a full disk looks to one process.
            worker = psutil.Process(process.pid)
            worker.rlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
            assert_no_progress(deployment)
            worker.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
            deployment.wait_for_rounds()

        run_rabbitmqctl(node, "close_all_connections", "--global", "test")
        deployment.wait_for_rounds()

        run_rabbitmqctl(node, "set_disk_free_limit", "1000000GB")
        assert_no_progress(deployment)
        wait_until(lambda: "low on disk" in str(get_status(tmp_path, query_broker=False).attention))
        run_rabbitmqctl(node, "set_disk_free_limit", "50MB")
        deployment.wait_for_rounds()

        node.kill()
        wait_until(lambda: "waiting for the broker" in deployment.get_role_status("shuffler").workers["shuffler"])
        attention = run_cli_json("status", "--check", cwd=tmp_path, code=1)["attention"]
        assert attention[0].startswith(f"broker: cannot connect to 127.0.0.1:{node.port}")
        node.start()


def assert_no_progress(deployment):
    rounds = []
    wait_until(lambda: rounds.append(deployment.get_role_status("analyzer").round) or rounds[-20:] == rounds[-1:] * 20)
    assert all(process.poll() is None for process in deployment.processes.values())


@contextmanager
def start_cluster(root):
    """Three nodes that share a port mapper and a cookie. The first creates the cluster, and the others join it."""
    login, nodes = generate_login("admin"), []
    peers = "".join(f"cluster_formation.classic_config.nodes.{i + 1} = n{i}@localhost\n" for i in range(3))
    for index in range(3):
        directory = create_admin_broker(root / f"n{index}", login)[0].directory
        shared = {"epmd_port": json.loads((root / "n0" / "node.json").read_text())["epmd_port"]}
        node_settings = json.loads((directory / "node.json").read_text())
        (directory / "node.json").write_text(json.dumps(node_settings | shared | {"name": f"n{index}@localhost"}))
        (directory / ".erlang.cookie").write_text((root / "n0" / ".erlang.cookie").read_text())
        with (directory / "rabbitmq.conf").open("a") as config:
            config.write(f"cluster_formation.peer_discovery_backend = classic_config\n{peers}" if index else "")
        nodes.append(LocalBroker(directory))
    with ExitStack() as stack:
        yield [stack.enter_context(node) for node in nodes]


def test_a_run_on_three_nodes_loses_nothing_when_the_leader_is_killed(tmp_path):
    with start_cluster(tmp_path / "cluster") as nodes:
        urls = tuple(f"amqp://127.0.0.1:{node.port}/shufflefl" for node in nodes)
        deployment = Deployment(tmp_path / "run", BrokerSettings(urls=urls))
        run_rabbitmqctl(nodes[0], "import_definitions", str(tmp_path / "run" / "broker" / "definitions.json"))
        with deployment.run_and_reconcile():
            listing = run_rabbitmqctl(
                nodes[0], "list_queues", "-p", "shufflefl", "name", "leader", "members", "--formatter", "json"
            )
            (queue,) = (q for q in json.loads(listing) if q["name"] == deployment.topology.get_queue_name("reports"))
            assert len(queue["members"]) == 3
            next(node for node in nodes if node.name == queue["leader"]).kill()


def test_random_kills_lose_nothing(tmp_path):
    result = run_cli_json("loadtest", "--clients", 12, "--dimensions", 500, "--kills", 8, "--dir", "run", cwd=tmp_path)
    assert sum(result["kills"].values()) == 8
    assert result["sent"] == result["applied"] + result["dropped"] > 0
    assert [result[key] for key in ("lost", "double_counted", "overspent", "conflicts")] == [0, 0, 0, 0]
    assert result["peak_rss_mib"].keys() == {"client", "shuffler", "coshuffler", "analyzer", "broker"}
    assert find_processes_in(tmp_path) == []


def test_mixed_faults_lose_only_wiped_reports_and_the_run_completes(tmp_path):
    with mount_scratch_disk() as disk:
        disk_faults = {"full_disk"} if disk else set()
    options = ("--clients", 4, "--dimensions", 100, "--faults", 13, "--dir", "run")
    result = run_cli_json("loadtest", *options, cwd=tmp_path)
    assert result["faults"].keys() == {"kill", "freeze", "cut", "silence", "throttle", "wipe"} | disk_faults
    assert result["rounds"] == get_status(tmp_path / "run" / "analyzer", query_broker=False).round == 59
    assert result["sent"] == result["applied"] + result["dropped"] + result["wiped"]
    assert [result[key] for key in ("lost", "double_counted", "overspent", "conflicts")] == [0, 0, 0, 0]


def test_the_load_test_fails_when_deduplication_is_removed(tmp_path, rabbit):
    (tmp_path / "sitecustomize.py").write_text(
        "from shufflefl_mq.parties.forwarding.registry import RegistryEntry\n"
        "from shufflefl_mq.transport.rabbitmq import RabbitConnection\n"
        "RegistryEntry.has_reported = lambda *_: False\n"
        "publish = RabbitConnection.publish\n"
        "RabbitConnection.publish = lambda self, route, messages: "
        "publish(self, route, [*messages] * (1 + (route == 'reports')))\n"
    )
    arguments = ("loadtest", "--clients", 4, "--rounds", 5, "--broker", format_login_url(rabbit))
    result = run_cli_json(*arguments, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)}, code=1)
    assert result["double_counted"] > 0


def test_a_paced_run_with_slow_clients_and_dropouts_finishes_with_few_stale_reports(tmp_path, rabbit):
    """About one client in 80 is slow enough to go stale. It takes 11 to fail, which is about once in 10,000."""
    size = ("--clients=200", "--cohort=20", "--rounds=30", "--connections=4", "--dimensions=100")
    pace = ("--round-seconds=0.6", "--training-seconds=0.3", "--dropouts=0.2")
    result = run_cli_json("loadtest", *size, *pace, "--broker", format_login_url(rabbit), cwd=tmp_path)
    assert result["rounds"] == 30
    assert result["dropped_by_reason"].get("stale", 0) < 0.05 * result["sent"]
    assert result["lost"] == result["double_counted"] == 0
