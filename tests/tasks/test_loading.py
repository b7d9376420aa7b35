import sys
import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

from shufflefl_mq.errors import UserError
from shufflefl_mq.tasks.data_files import read_dataset, write_dataset
from shufflefl_mq.tasks.loader import BUILTIN_TASK_NAMES, load_task
from shufflefl_mq.training.model import get_task_layout
from shufflefl_mq.training.task import Task

SOURCE = """
from torch import nn
from shufflefl_mq import Task
from user_sizes import WIDTH
task = Task(model=lambda: nn.Linear(WIDTH, 2), loss=nn.MSELoss())
"""


def create_task(load=None):
    return Task(model=lambda: nn.Linear(2, 2), loss=nn.MSELoss(), load=load, features=torch.neg)


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "user_task.py").write_text(SOURCE)
    (tmp_path / "user_sizes.py").write_text("WIDTH = 7")
    (tmp_path / "broken_task.py").write_text("1 / 0")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield tmp_path
    for name in "user_task", "user_sizes":
        sys.modules.pop(name, None)


@pytest.mark.parametrize("name", BUILTIN_TASK_NAMES)
def test_a_built_in_model_needs_no_data(name, tmp_path):
    task = load_task(name, data_directory=None if name == "digits" else tmp_path / "absent")
    assert [spec.name for spec in get_task_layout(task)] == ["weight", "bias"]


@pytest.mark.parametrize("name", ["user_task:task", "user_task.py:task", "{project}/user_task.py:task"])
def test_user_task_can_import_sibling_modules(project, name):
    assert get_task_layout(load_task(name.format(project=project)))[0].shape == (2, 7)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mnist", "unknown task 'mnist'; use digits, fashion-mnist"),
        ("user_task:", "unknown task"),
        ("absent.py:task", "no task file absent.py"),
        ("absent:task", "No module named 'absent'"),
        ("broken_task:task", "cannot import the task from broken_task: ZeroDivisionError"),
        ("user_task:tsak", "does not exist; the Tasks in user_task are: task"),
        ("user_task:WIDTH", "is a int, not a Task"),
    ],
)
def test_a_task_that_cannot_be_loaded_is_explained(project, name, message):
    with pytest.raises(UserError, match=message):
        load_task(name)


def test_unused_data_directory_is_rejected(tmp_path):
    with pytest.raises(UserError, match="only the Fashion-MNIST tasks"):
        load_task("digits", data_directory=tmp_path)


@pytest.mark.parametrize("rows", [[3, 1], []])
def test_a_written_data_set_reads_back_without_features(tmp_path, rows):
    inputs, targets = torch.arange(8, dtype=torch.uint8).view(4, 2), torch.arange(4)
    write_dataset(Subset(TensorDataset(inputs, targets), rows), tmp_path / "mine")
    dataset = read_dataset(create_task(), tmp_path / "mine")
    assert [tensor.tolist() for tensor in dataset.tensors] == [inputs[rows].tolist(), rows]


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "there is no data at"),
        (lambda path: path.write_text("x,y\n1,2"), "give the Task `load=`"),
        (lambda path: path.mkdir(), "must be a .npz file"),
        (lambda path: np.savez(path, x=np.ones(2)), "y is not a file"),
        (lambda path: np.savez(path, x=np.ones(2), y=np.ones(3)), r"shapes are \[2\] and \[3\]"),
        (lambda path: np.savez(path, x=np.array([{}]), y=np.ones(1)), "allow_pickle"),
        (lambda path: np.savez(path, x=np.array(["a"]), y=np.ones(1)), "numeric arrays"),
    ],
)
def test_an_unusable_data_file_is_explained(tmp_path, write, message):
    write(tmp_path / "data.npz")
    with pytest.raises(UserError, match=message):
        read_dataset(create_task(), tmp_path / "data.npz")


def test_npz_with_oversized_header_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "data.npz", "w") as archive:
        for name in "xy":
            with archive.open(f"{name}.npy", "w") as file:
                header = {"descr": "<f4", "fortran_order": False, "shape": (64_000_000, 1000)}
                np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(UserError, match=r"data\.npz"):
        read_dataset(create_task(), tmp_path / "data.npz")


def test_a_tasks_user_loader_is_used_and_checked(tmp_path):
    assert read_dataset(create_task(lambda path: [(path, 0)]), tmp_path) == [(tmp_path, 0)]
    with pytest.raises(UserError, match=r"cannot load .*IsADirectoryError"):
        read_dataset(create_task(lambda path: path.read_text()), tmp_path)
    with pytest.raises(UserError, match="must be a Dataset"):
        read_dataset(create_task(lambda path: None), tmp_path)
