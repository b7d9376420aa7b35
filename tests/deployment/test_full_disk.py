"""A whole deployment under `up` on one small file system."""

import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from shufflefl_mq.config.run_file import BrokerSettings
from shufflefl_mq.deployment.processes import LAUNCHER_DIRECTORY
from shufflefl_mq.deployment.supervisor import lifecycle, rpc
from shufflefl_mq.deployment.workers import request_finish
from shufflefl_mq.monitoring.status import get_status
from shufflefl_mq.verification.loadtest import synthetic
from shufflefl_mq.verification.loadtest.reconciliation import reconcile_reports
from shufflefl_mq.verification.loadtest.scenario import Scenario
from shufflefl_mq.verification.loadtest.scratch_disk import mount_scratch_disk
from tests.deployment.test_renewal import HONEST, create_deployment
from tests.support.commands import wait_until

SUPERVISORD_CONFIG = """
[supervisord]
nodaemon = true
silent = true
[program:printer]
command = /bin/sh -c 'while true; do echo line; sleep 0.01; done'
stdout_logfile = printer.log
stdout_logfile_maxbytes = 50
"""


@pytest.mark.slow
def test_supervisord_survives_log_rotation_on_full_disk():
    with mount_scratch_disk() as disk, ExitStack() as stack:
        if disk is None:
            pytest.skip("this user cannot mount a tmpfs")
        (disk.path / "supervisord.conf").write_text(SUPERVISORD_CONFIG)
        command = [sys.executable, "-P", LAUNCHER_DIRECTORY / "supervisord.py", "-c", "supervisord.conf"]
        output = stack.enter_context((disk.path / "output").open("wb"))
        process = stack.enter_context(subprocess.Popen(command, cwd=disk.path, stderr=output))
        stack.callback(process.terminate)
        rotated_log = disk.path / "printer.log.1"
        wait_until(rotated_log.exists)
        with disk.fill():
            time.sleep(1)
        rotated_log.unlink(missing_ok=True)
        wait_until(lambda: rotated_log.exists() or process.poll() is not None)
        assert process.poll() is None


@pytest.mark.slow
def test_run_resumes_after_its_disk_was_full():
    with mount_scratch_disk() as disk, ExitStack() as stack:
        if disk is None:
            pytest.skip("this user cannot mount a tmpfs")
        root = disk.path
        run = create_deployment(root, BrokerSettings())

        def wait_for_rounds():
            first_round = get_status(root / "analyzer", query_broker=False).round
            wait_until(lambda: get_status(root / "analyzer", query_broker=False).round > first_round + 2)

        stack.callback(lifecycle.stop_programs, root)
        lifecycle.start_programs(root, ["broker", *run.workers], {})
        command = [sys.executable, "-m", synthetic.__name__, HONEST, Scenario().model_dump_json(), "1"]
        client = stack.enter_context(subprocess.Popen(command, cwd=root))
        stack.callback(client.kill)
        wait_for_rounds()

        with disk.fill():
            time.sleep(12)
            assert "waiting for the disk" in str(get_status(root, query_broker=False).attention)
        wait_for_rounds()

        assert rpc.get_programs(root).keys() >= {"broker", *run.workers}
        request_finish(root / "analyzer")
        assert client.wait(60) == 0
        wait_until(lambda: get_status(root / "shuffler", query_broker=False).is_idle)
        reconciliation = reconcile_reports(root, [root / HONEST], None)
        assert (reconciliation.double_counted, reconciliation.overspent) == (0, 0)
