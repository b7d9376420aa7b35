"""Data on an accelerator, indices for one, and failed allocations. Mocks replace the accelerator."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.data import TensorDataset

from shufflefl_mq.protocol.settings import TrainingSettings
from shufflefl_mq.training.data.samples import prepare_samples, read_targets
from shufflefl_mq.training.gradients.forward import ForwardPass
from shufflefl_mq.training.gradients.range_checks import RangeCheckMode
from shufflefl_mq.training.model import create_initial_weights
from shufflefl_mq.training.out_of_memory import MemoryExhaustedError
from shufflefl_mq.training.task import Task
from shufflefl_mq.training.trainer import Trainer

INPUTS, LABELS = torch.eye(4), torch.tensor([0, 1, 2, 0])
ROWS = TensorDataset(INPUTS, LABELS)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


class DeviceTensor(torch.Tensor):
    """Like a CUDA tensor, it passes its type on to results, and must be moved before `numpy`."""

    def cpu(self):
        return self.as_subclass(torch.Tensor)

    def numpy(self):
        raise TypeError("can't convert a device tensor to numpy")


@pytest.mark.parametrize("device", DEVICES)
def test_a_dataset_on_an_accelerator_is_read_onto_the_host(device):
    tensors = (tensor.as_subclass(DeviceTensor) if device == "cpu" else tensor.to(device) for tensor in ROWS.tensors)
    dataset, task = TensorDataset(*tensors), Task(model=lambda: nn.Linear(4, 3), loss=F.cross_entropy)
    np.testing.assert_array_equal(read_targets(dataset, None).numpy(), LABELS)
    np.testing.assert_array_equal(prepare_samples(dataset).get_full_batch().inputs.numpy(), INPUTS)
    trainer = Trainer(task, [dataset, ROWS] * 2, TrainingSettings(), device=device)
    trainer.validate_data()
    updates = trainer.train(create_initial_weights(task), range(4), [None] * 4).updates
    np.testing.assert_allclose(updates[0], updates[1], atol=1e-6, equal_nan=False)


def test_inputs_move_to_a_device_without_their_targets_or_the_hosts_copy():
    samples = prepare_samples(ROWS)
    moved, original = samples.copy_inputs_to("meta").select_rows([0, 2]), samples.select_rows([0, 2])
    assert (moved.inputs.is_meta, moved.targets.is_cpu, original.inputs.is_cpu) == (True, True, True)
    assert moved.signature != original.signature  # Otherwise a group could mix devices.


def test_a_features_module_gets_its_inputs_on_its_device():
    class ReportsDevice(nn.Linear):
        def forward(self, inputs):
            return torch.full((len(inputs),), inputs.is_meta)

    assert prepare_samples(ROWS, ReportsDevice(4, 1, device="meta")).get_full_batch().inputs.all()


TABLE = torch.zeros(5, 3)
LOOKUPS = {
    "embedding": lambda tokens: F.embedding(tokens, TABLE),
    "embedding_bag": lambda tokens: F.embedding_bag(tokens[None], TABLE),
    "one_hot": lambda tokens: F.one_hot(tokens, num_classes=5),
    "subscript": lambda tokens: TABLE[tokens],
    "second subscript": lambda tokens: TABLE.T[:, tokens],
    "index_select": lambda tokens: TABLE.index_select(0, tokens),
    "scatter_": lambda tokens: (tokens[0] * 0 + TABLE[:, 0]).scatter_(0, tokens, 1.0),
    "cross_entropy": lambda tokens: F.cross_entropy(TABLE.T[:2], tokens),
    "gather": lambda tokens: torch.gather(TABLE[:, 0], dim=0, index=tokens),
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", LOOKUPS)
@pytest.mark.parametrize("is_grouped", [False, True])
def test_an_index_out_of_range_is_rejected_before_its_kernel(name, is_grouped):
    def run_checked_lookup(tokens):
        with RangeCheckMode():
            return LOOKUPS[name](tokens)

    def run_lookup(tokens):
        return (
            torch.vmap(run_checked_lookup)(torch.tensor([[1, 2], tokens]))[1]
            if is_grouped
            else run_checked_lookup(torch.tensor(tokens))
        )

    torch.testing.assert_close(run_lookup([0, 4]), LOOKUPS[name](torch.tensor([0, 4])))
    for token in 5, -6:
        with pytest.raises(IndexError, match=f"index {token} is out of range: it must be from -?[05] to 4"):
            run_lookup([0, token])


def test_a_model_on_an_accelerator_runs_with_index_checks():
    class KeepOnHost(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return args[0] if func is torch.Tensor.to else func(*args, **kwargs or {})

    forward = ForwardPass(nn.Embedding(5, 3), "cuda", classes_second=False)
    with KeepOnHost(), pytest.raises(IndexError, match="it must be from 0 to 4"):
        forward((), [torch.tensor([1, 7]), LABELS[:2]])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("isolates_clients", [True, False])
def test_a_token_out_of_range_fails_only_its_client(device, isolates_clients):
    task = Task(model=lambda: nn.Embedding(5, 3), loss=F.cross_entropy)
    datasets = [TensorDataset(torch.tensor([0, 1, 2, token]), LABELS) for token in (3, 5, 4, -1, 3, 0, 1, 2)]
    trainer = Trainer(task, datasets, TrainingSettings(), device=device, isolates_clients=isolates_clients)
    assert trainer.train(create_initial_weights(task), range(8), [None] * 8).failures == {
        1: "IndexError",
        3: "IndexError",
    }


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("isolates_clients", [True, False])
@pytest.mark.parametrize(
    "loss", [nn.BCELoss(), lambda *pair: F.binary_cross_entropy(*pair)], ids=["built-in", "custom"]
)
@pytest.mark.parametrize("value", [2.0, torch.nan])
def test_a_probability_out_of_range_fails_only_its_client(device, isolates_clients, loss, value, monkeypatch):
    monkeypatch.setattr("shufflefl_mq.training.gradients.loss.select_check_mode", lambda _: RangeCheckMode)
    task = Task(model=lambda: nn.Linear(1, 1, bias=False), loss=loss)
    datasets = [TensorDataset(torch.tensor([[cell]]), torch.ones(1)) for cell in [0.5] * 7 + [value]]
    # Targets of a shape that the loss rejects must not disable the check for other clients.
    datasets.append(TensorDataset(torch.full((1, 1), 0.5), torch.ones(1, 3)))
    trainer = Trainer(task, datasets, TrainingSettings(), device=device, isolates_clients=isolates_clients)
    assert trainer.train(np.ones(1, np.float32), [8], [None]).failures
    assert trainer.train(np.ones(1, np.float32), range(8), [None] * 8).failures == {7: "ValueError"}


def exhaust_host_allocator():
    torch.empty(1 << 60, dtype=torch.uint8)


def exhaust_accelerator():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def exhaust_interpreter():
    raise MemoryError


@pytest.mark.parametrize("isolates_clients", [True, False])
@pytest.mark.parametrize(
    ("stage", "allocate"),
    [
        ("forward", exhaust_host_allocator),
        ("forward", exhaust_accelerator),
        ("forward", exhaust_interpreter),
        ("features", exhaust_accelerator),
        ("collate", exhaust_interpreter),
        ("item", exhaust_interpreter),
    ],
)
def test_a_failed_allocation_stops_training_and_leaves_no_trace(stage, allocate, isolates_clients, caplog):
    failing_stages = {stage}

    def pass_through(name, value):
        if name in failing_stages:
            allocate()
        return value

    class Model(nn.Linear):
        def forward(self, inputs):
            return super().forward(pass_through("forward", inputs))

    class Rows(TensorDataset):
        def __getitem__(self, index):
            return pass_through("item", super().__getitem__(index))

    task = Task(
        model=lambda: Model(4, 3),
        loss=F.cross_entropy,
        features=lambda inputs: pass_through("features", inputs),
        collate=lambda items: pass_through("collate", torch.utils.data.default_collate(items)),
    )
    trainer = Trainer(task, [Rows(INPUTS, LABELS)] * 8, TrainingSettings(), isolates_clients=isolates_clients)
    arguments = create_initial_weights(task), range(8), [None] * 8
    with caplog.at_level("INFO"):
        for method in trainer.train, trainer.personalise:
            with pytest.raises(MemoryExhaustedError, match="ran out of memory"):
                method(*arguments)
        failing_stages.clear()
        assert np.isfinite(trainer.train(*arguments).updates).all()
    assert (trainer.failure_counts, caplog.records) == ({}, [])


def test_a_simulation_retries_with_smaller_groups():
    class Model(nn.Linear):
        def forward(self, inputs):
            if torch._C._functorch.is_batchedtensor(inputs):
                group_sizes.append(len(torch._C._functorch.get_unwrapped(inputs)))
                if group_sizes[-1] > 3:
                    exhaust_accelerator()
            return super().forward(inputs)

    task, group_sizes = Task(model=lambda: Model(4, 3), loss=F.cross_entropy), []
    trainer = Trainer(task, [ROWS] * 12, TrainingSettings(), isolates_clients=False)
    assert trainer.train(create_initial_weights(task), range(12), [None] * 12).failures == {}
    assert group_sizes[-7:] == [12, 6, 3, 3, 6, 3, 3]
