import asyncio
import gc
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from shufflefl_mq import UserError, simulate
from shufflefl_mq.privacy.mechanisms.bits import randomiser
from shufflefl_mq.privacy.mechanisms.bits.biases import sample_bernoulli_bits
from tests.support.brokers import format_login_url
from tests.support.commands import CLI_COMMAND, ROOT, find_processes_in, run_cli, run_cli_json, wait_until

pytestmark = pytest.mark.slow
# One run's accuracy on 297 images is about 95.7%, with a deviation of 1 point.
ONE_RUN_FLOOR = 0.87
PATENT = ROOT / "examples" / "patent.toml"


def test_the_default_run_reaches_ninety_percent_and_beats_training_alone():
    """The floor is five deviations under the mean of two runs, and nearly three above that of two runs at 90%."""
    results = [simulate(seed=seed) for seed in range(2)]
    assert sum(result.global_accuracy for result in results) / 2 >= 0.92
    assert all(result.personal_accuracy > result.local_only_accuracy for result in results)
    assert [(level.epsilon, level.clients) for level in results[0].levels] == [(2, 100), (4, 100), (8, 100)]
    assert results[0].reports == 12_000
    assert 0 < results[0].clipped_share <= 1
    assert 0 < results[0].signal_to_noise < 1


def test_a_private_broker_gives_the_same_accuracy_and_leaves_no_process(tmp_path):
    result = run_cli_json("simulate", "--broker", "private", "--dir", "run", cwd=tmp_path)
    assert result["global_accuracy"] >= ONE_RUN_FLOOR
    assert result["personal_accuracy"] > result["local_only_accuracy"]
    assert {"name", "epsilon", "local_epsilon", "signal", "noise_ratio"} <= result["levels"][0].keys()
    assert find_processes_in(tmp_path) == []


@pytest.mark.parametrize("on_rabbitmq", [False, True])
def test_the_patents_recipe_learns_and_prints_its_whole_run_epsilon(tmp_path, request, on_rabbitmq):
    broker = ["--broker", format_login_url(request.getfixturevalue("rabbit"))] if on_rabbitmq else []
    result = run_cli_json("simulate", "--config", PATENT, *broker, cwd=tmp_path)
    assert result["global_accuracy"] >= 0.8
    assert all(level["epsilon"] > 100 * level["per_value_epsilon"] for level in result["levels"])
    assert result["levels"][-1]["reader_epsilon"] == 500


def test_seeding_torch_and_numpy_does_not_reach_the_noise(monkeypatch):
    def collect_noise_rows():
        noise_rows = set()

        def sample_without_signal(biases, rng, repeat_count):
            # With no bias, a row depends on neither the update nor the run's rotation: it is the noise alone.
            rows = sample_bernoulli_bits(np.zeros_like(biases), rng, repeat_count)
            noise_rows.update(map(bytes, rows))
            return rows

        monkeypatch.setattr(randomiser, "sample_bernoulli_bits", sample_without_signal)
        torch.manual_seed(42)
        np.random.seed(42)
        simulate(clients=20, rounds=1, seed=0)
        return noise_rows

    assert len(collect_noise_rows() | collect_noise_rows()) == 2 * 40  # A training round and the evaluation.


async def test_it_runs_inside_a_running_event_loop_or_beside_it():
    assert simulate(clients=20, rounds=2).reports == 40
    assert (await asyncio.to_thread(simulate, clients=20, rounds=2)).reports == 40


def test_smaller_cohort_is_scheduled_and_target_epsilons_select_the_levels():
    result = simulate(clients=40, cohort=10, rounds=6, preferences=[1e-9, 1, 5, 100])
    assert result.reports == 60
    assert [level.clients for level in result.levels] == [10, 10, 10]


def test_budget_that_cannot_fill_the_rounds_is_rejected_before_training():
    with pytest.raises(UserError, match="can fill 2 rounds, not 5"):
        simulate(clients=20, rounds=5, config={"privacy": {"reports": 3}})


def test_saved_run_can_be_reported_exported_and_continued(tmp_path):
    # With the default five rows each, nearly every client would keep the global model.
    first = simulate(clients=30, rounds=20, seed=0, folder=tmp_path / "run")
    run_cli("export", "--state", "run/analyzer", "--out", "global.safetensors", cwd=tmp_path)
    run_cli("export", "--state", "run/client", "--client", 7, "--out", "personal.safetensors", cwd=tmp_path)
    exported, personal = load_file(tmp_path / "global.safetensors"), load_file(tmp_path / "personal.safetensors")
    torch.testing.assert_close(exported, dict(first.model.state_dict()))
    torch.testing.assert_close(personal, dict(first.personal_model(7).state_dict()))
    assert any(not torch.equal(first.personal_model(client).weight, first.model.weight) for client in range(30))

    (tmp_path / "next.toml").write_text('start_from = "global.safetensors"\n[optimiser]\nlearning_rate = 1e-6')
    continued = simulate(config=tmp_path / "next.toml", rounds=1)
    assert continued.global_accuracy == pytest.approx(first.global_accuracy, abs=0.01)

    run_cli("report", "--dir", "run", cwd=tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert f"{first.global_accuracy:.1%}" in page
    assert re.findall(r'(?:src|href)="(\w+):', page) == ["data"] * 7


@pytest.mark.parametrize(("signal_number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_an_interrupt_stops_the_run_and_its_broker_cleanly(tmp_path, signal_number, code):
    command = [*CLI_COMMAND, "simulate", "--broker=private", "--rounds=5000", "--clients=20", "--dir=run"]
    # A test run in a shell's background ignores SIGINT, and its children would inherit that.
    command = ["env", "--default-signal=INT", *command]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: list(tmp_path.glob("run/analyzer/checkpoint-[1-9]*")))
        finally:
            process.send_signal(signal_number)
        _, errors = process.communicate(timeout=60)
    assert (process.returncode, errors.count("\n")) == (code, 1), errors
    assert find_processes_in(tmp_path) == []


def test_importing_the_package_and_the_command_loads_nothing_heavy():
    code = "import sys, shufflefl_mq.cli.main; print({'torch', 'numpy', 'pydantic', 'aio_pika'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.timeout(60)
def test_callback_error_ends_the_run_and_is_not_treated_as_a_full_disk(tmp_path):
    with pytest.raises(FileNotFoundError):
        simulate(clients=20, rounds=2, progress=lambda *_: (tmp_path / "missing").open())


def test_simulation_does_not_change_garbage_collector_thresholds():
    thresholds = {gc.get_threshold()}
    simulate(clients=20, rounds=1, progress=lambda *_: thresholds.add(gc.get_threshold()))
    assert len(thresholds) == 1
