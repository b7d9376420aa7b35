import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from shufflefl_mq.protocol.settings import TrainingSettings
from shufflefl_mq.training.out_of_memory import MemoryExhaustedError
from shufflefl_mq.training.task import Task
from shufflefl_mq.training.trainer import Trainer
from tests.support.harness import RunHarness


class ExhaustsMemory(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.zeros(64))

    def forward(self, inputs):
        raise torch.OutOfMemoryError("CUDA out of memory")


async def test_out_of_memory_stops_client_without_spending_budget(tmp_path):
    harness, task = RunHarness(tmp_path), Task(model=ExhaustsMemory, loss=nn.MSELoss())
    harness.learner = Trainer(task, [TensorDataset(torch.ones(2, 64), torch.ones(2))] * 4, TrainingSettings())
    async with harness.run_in_background(harness.run_analyzer):
        with pytest.raises(MemoryExhaustedError):
            await harness.run_clients()
    with harness.open_ledger() as ledger:
        assert [account.report_count for account in ledger.get_accounts(range(4))] == [0] * 4
    assert harness.published["reports"] == []
