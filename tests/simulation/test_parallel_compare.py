"""`compare` on joblib's default backend and on a local Dask cluster."""

import os
import subprocess
import sys
import threading
from dataclasses import replace

import joblib
import psutil
import pytest
import torch
from distributed import Client, LocalCluster
from torch.utils.data import TensorDataset

from shufflefl_mq import UserError, compare, table_task
from shufflefl_mq.simulation.comparison import parallel
from shufflefl_mq.tasks.loader import load_task
from tests.support.commands import wait_until
from tests.support.tables import write_rows

TASK_SOURCE = """
import os
from pathlib import Path
import torch
from shufflefl_mq import Task
from sibling_loss import compute_loss

class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        Path(__file__).with_name(f"{os.getpid()}.pid").touch()

inputs = torch.randn(100, 4, generator=torch.Generator().manual_seed(0))
task = Task(model=Model, loss=compute_loss, data=torch.utils.data.TensorDataset(inputs, inputs.sum(1, True)))
"""
OPTIONS = {"epsilon": 8, "seeds": 2, "methods": ["trusted", "alone"], "clients": 20, "rounds": 3}


@pytest.fixture
def task_name(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "own.py").write_text(TASK_SOURCE)
    (tmp_path / "sibling_loss.py").write_text("def compute_loss(outputs, y): return (outputs - y).square().mean()")
    return f"{tmp_path / 'own.py'}:task"


@pytest.fixture
def task(task_name):
    return load_task(task_name)


def assert_matches_sequential_run(task, on_step=lambda: None):
    steps = []
    rows = compare(task, **OPTIONS, progress=lambda *step: (steps.append(step), on_step())).rows
    assert steps == [(step, 10) for step in range(1, 11)]
    with joblib.parallel_config(backend="sequential"):
        assert rows == [pytest.approx(row, abs=1e-4) for row in compare(task, **OPTIONS).rows]


def get_worker_pids(directory):
    return {int(path.stem) for path in directory.glob("*.pid")} - {os.getpid()}


@pytest.mark.slow
@pytest.mark.skipif(joblib.cpu_count() < 2, reason="needs two cores")
def test_task_file_runs_in_worker_processes_by_default(task_name, tmp_path, caplog):
    # The caller runs trials too, and would finish these before a worker has started.
    assert_matches_sequential_run(task_name, lambda: wait_until(lambda: get_worker_pids(tmp_path)))
    assert not any(map(psutil.pid_exists, get_worker_pids(tmp_path)))
    assert "cannot run on workers" not in caplog.text


@pytest.mark.slow
def test_dask_cluster_runs_the_trials(task, tmp_path, caplog):
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**options, local_directory=tmp_path) as cluster, Client(cluster) as client:
        with joblib.parallel_config(backend="dask"):
            assert_matches_sequential_run(task)
        assert get_worker_pids(tmp_path) == set(client.run(os.getpid).values())
    assert "cannot run on workers" not in caplog.text


def test_table_task_is_sent_to_workers(tmp_path, caplog):
    data = write_rows(tmp_path / "all.csv", [["id", "x", "y"], *([row // 3, row % 2, row % 2] for row in range(60))])
    task = table_task(data=data, person="id", target="y", numbers={"x": (0, 1), "y": (0, 1)})
    with joblib.parallel_config(backend="threading", n_jobs=2), caplog.at_level("DEBUG", parallel.__name__):
        assert len(compare(task, **OPTIONS).rows) == 4
    assert "cannot run on workers" not in caplog.text


class DatasetWithLock(TensorDataset):
    def __getstate__(self):
        return threading.Lock()


class DatasetThatFailsToLoad(TensorDataset):
    def __setstate__(self, state):
        raise ModuleNotFoundError("No module named 'own_data'")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "dataset_type"),
    [("loky", DatasetWithLock), ("threading", DatasetWithLock), ("threading", DatasetThatFailsToLoad)],
)
def test_task_that_cannot_be_sent_runs_in_this_process(task, backend, dataset_type, caplog):
    with joblib.parallel_config(backend=backend, n_jobs=2):
        assert_matches_sequential_run(replace(task, data=dataset_type(*task.data.tensors)))
    assert caplog.text.count("cannot run on workers") == 1


def test_invalid_settings_raise_the_same_error_through_workers(task, caplog):
    with joblib.parallel_config(backend="threading", n_jobs=2), pytest.raises(UserError, match="can fill 2 rounds"):
        compare(task, **OPTIONS | {"methods": "trusted"}, config={"privacy": {"reports": 2}})
    assert "cannot run on workers" not in caplog.text


def test_exception_in_progress_ends_the_comparison_and_restores_the_thread_count(task, caplog):
    thread_count = torch.get_num_threads()
    with joblib.parallel_config(n_jobs=2), pytest.raises(ZeroDivisionError):
        compare(task, **OPTIONS, progress=lambda *_: 1 / 0)
    assert torch.get_num_threads() == thread_count
    assert "cannot run on workers" not in caplog.text


def test_workers_can_start_before_torch_is_imported():
    code = "import sys, shufflefl_mq.simulation.comparison.compare; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_gpu_trials_use_no_workers_by_default():
    with parallel.start_workers(2, "cuda", "os") as schedule_jobs:
        assert list(schedule_jobs(iter([os.getpid] * 2))) == []
