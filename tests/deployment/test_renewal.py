"""Renewal of the broker's credentials during a run."""

import json
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest

from shufflefl_mq.config.run_file import BrokerSettings, RunFile
from shufflefl_mq.deployment.broker.provision import provision_broker
from shufflefl_mq.deployment.enrolment import enroll_clients, revoke_keys
from shufflefl_mq.deployment.local_run import enroll_with_shufflers, make_local_run
from shufflefl_mq.deployment.renewal import renew_credentials
from shufflefl_mq.deployment.run_creation import invite_workers
from shufflefl_mq.deployment.supervisor import lifecycle
from shufflefl_mq.deployment.workers import request_finish
from shufflefl_mq.errors import UserError
from shufflefl_mq.monitoring.status import get_status
from shufflefl_mq.parties.runtime.party_files import read_invitation
from shufflefl_mq.transport.topology import Topology
from shufflefl_mq.verification.loadtest import synthetic
from shufflefl_mq.verification.loadtest.reconciliation import reconcile_reports
from shufflefl_mq.verification.loadtest.scenario import Scenario
from tests.support.commands import run_cli_json, wait_until
from tests.support.harness import make_flat_layout

HONEST, REVOKED = "client", "client-1"


def create_deployment(root, broker):
    settings = RunFile.parse({"rounds": 50_000, "pacing": {"deadline_seconds": 0.3, "min_reports": 3}}, "test")
    run = make_local_run(root, settings, make_flat_layout(64), [5, 1])
    invite_workers(
        root, run, provision_broker(root / "broker", broker, Topology.from_run(run)), np.zeros(64, np.float32)
    )
    enroll_with_shufflers(root, run, [root / HONEST, root / REVOKED])
    return run


@pytest.mark.slow
def test_revoked_client_stays_locked_out_across_restarts_while_others_finish(tmp_path, unused_tcp_port):
    run = create_deployment(tmp_path, BrokerSettings())

    def wait_for_rounds():
        start = get_status(tmp_path / "analyzer", query_broker=False).round
        wait_until(lambda: get_status(tmp_path / "analyzer", query_broker=False).round > start + 2)

    with ExitStack() as stack:
        stack.callback(lifecycle.stop_programs, tmp_path)
        lifecycle.start_programs(tmp_path, ["broker", *run.workers], {})
        clients = {}
        for name in (HONEST, REVOKED):
            command = [sys.executable, "-m", synthetic.__name__, name, Scenario().model_dump_json(), "1"]
            clients[name] = stack.enter_context(subprocess.Popen(command, cwd=tmp_path))
            stack.callback(clients[name].kill)
        wait_for_rounds()

        revoke_keys(tmp_path / "shuffler", str(tmp_path / REVOKED / "public.key"))
        # This restarts the broker, which reloads its passwords from the definitions.
        assert run_cli_json("renew", cwd=tmp_path) == {
            "invitations": [f"{HONEST}/invitation.toml"],
            "revoked": [f"{REVOKED}/public.key"],
            "uninvited": 0,
            "next_step": None,
        }
        wait_until(lambda: "ask for a new invitation" in get_status(tmp_path / REVOKED).workers[REVOKED])
        wait_for_rounds()

        run_cli_json("renew", "--certificates", "--port", unused_tcp_port, cwd=tmp_path)
        invitation = read_invitation(tmp_path / HONEST / "invitation.toml")
        assert invitation.broker.urls == (f"amqps://127.0.0.1:{unused_tcp_port}/shufflefl",)
        assert invitation.digest == run.digest.hex()
        wait_for_rounds()
        request_finish(tmp_path / "analyzer")
        assert clients[HONEST].wait(60) == 0
        assert clients[REVOKED].poll() is None
        wait_until(lambda: get_status(tmp_path / "shuffler", query_broker=False).is_idle)
    reconciliation = reconcile_reports(tmp_path, [tmp_path / HONEST, tmp_path / REVOKED], None)
    assert (reconciliation.double_counted, reconciliation.overspent) == (0, 0)


def test_enrolling_revoked_key_does_not_disclose_new_login(tmp_path):
    create_deployment(tmp_path, BrokerSettings())
    before = (tmp_path / REVOKED / "invitation.toml").read_text()
    revoke_keys(tmp_path / "shuffler", str(key := tmp_path / REVOKED / "public.key"))
    assert renew_credentials(tmp_path, [key]).uninvited == 5
    with pytest.raises(UserError, match="is revoked"):
        enroll_clients(tmp_path / "shuffler", [key])
    assert (tmp_path / REVOKED / "invitation.toml").read_text() == before


def test_move_to_cluster_writes_its_files_and_disables_local_broker(tmp_path):
    run = create_deployment(tmp_path, BrokerSettings())
    urls = ("amqps://mq1.example.org/fl", "amqps://mq2.example.org/fl")
    result = renew_credentials(tmp_path, broker_changes={"urls": urls})
    assert "import_definitions" in result.next_step
    assert [read_invitation(path).broker.urls for path in result.invitations] == [urls] * (len(run.workers) + 2)
    assert "broker" not in lifecycle.find_programs(tmp_path, has_data=False)
    assert {queue["vhost"] for queue in json.loads((tmp_path / "broker/definitions.json").read_text())["queues"]} == {
        "fl"
    }


def test_empty_node_file_is_named_and_renewal_recreates_it(tmp_path):
    create_deployment(tmp_path, BrokerSettings())
    (path := tmp_path / "broker/node.json").write_text("")
    with pytest.raises(UserError, match=f"{path} is damaged"):
        lifecycle.start_programs(tmp_path, ["broker"], {})
    path.unlink()
    renew_credentials(tmp_path, broker_changes={"host": "127.0.0.1"})
    (url,) = read_invitation(tmp_path / HONEST / "invitation.toml").broker.urls
    assert f":{json.loads(path.read_text())['port']}/" in url


def test_renewal_keeps_system_authorities(tmp_path):
    create_deployment(tmp_path, BrokerSettings())
    for broker_changes in ({"urls": ("amqps://mq.example.org/fl",), "system_ca": True}, {"tls": True}):
        result = renew_credentials(tmp_path, broker_changes=broker_changes)
        assert {read_invitation(path).broker.ca for path in result.invitations} == {None}


@pytest.mark.parametrize(
    "broker_changes", [{"urls": ["amqp://mq.example.org/"]}, {"host": "a b"}, {"port": 0}, {"ca_file": "ca.pem"}]
)
def test_invalid_broker_changes_modify_no_file(tmp_path, broker_changes):
    create_deployment(tmp_path, BrokerSettings())

    def read_files():
        return {path: path.read_bytes() for path in tmp_path.glob("*/*") if ".db" not in path.name}

    before = read_files()
    with pytest.raises(UserError):
        renew_credentials(tmp_path, broker_changes=broker_changes)
    assert read_files() == before
