"""pfl's simulator on a workload, with central Gaussian noise. Arguments: its name, rounds, and optionally a device."""

import json
import os
import sys

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from pfl.privacy import CentrallyAppliedPrivacyMechanism, GaussianMechanism

from benchmarks.speed.timing import Timing, read_clocks
from benchmarks.speed.workloads import CLIENT_COUNT, SAMPLE_COUNTS, WORKLOADS, Workload, use_one_core


class WithLoss(torch.nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.model, self._loss = workload.model(), workload.loss

    def loss(self, inputs, targets):
        return self._loss(self.model(inputs), targets)

    @torch.no_grad()
    def metrics(self, inputs, targets):
        return {"loss": Weighted.from_unweighted(self.loss(inputs, targets).item())}


class TimingCallback(TrainingProcessCallback):
    def __init__(self, cohort_size: int) -> None:
        self._cohort_size = cohort_size
        self.timings: list[Timing] = []

    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        self.timings.append(read_clocks(self._cohort_size * (central_iteration + 1)))
        return False, Metrics()


def measure_throughput(name: str, rounds: int, device: str = "cpu") -> Timing:
    """pfl always evaluates in its first round, so that one is not timed. Its data starts on the device."""
    workload, os.environ["PFL_PYTORCH_DEVICE"] = WORKLOADS[name], device
    samples = workload.generate_samples(sum(SAMPLE_COUNTS))
    inputs, targets = (tensor.to(device).split(SAMPLE_COUNTS) for tensor in samples)
    datasets = [Dataset(tensors) for tensors in zip(inputs, targets, strict=True)]
    users = FederatedDataset(datasets.__getitem__, get_user_sampler("minimize_reuse", list(range(CLIENT_COUNT))))
    noise = GaussianMechanism.construct_single_iteration(clipping_bound=1.0, epsilon=4.0, delta=1e-5)
    network, timer = WithLoss(workload).to(device), TimingCallback(CLIENT_COUNT)
    FederatedAveraging().run(
        NNAlgorithmParams(
            central_num_iterations=rounds + 1,
            evaluation_frequency=rounds + 1,
            train_cohort_size=CLIENT_COUNT,
            val_cohort_size=None,
        ),
        SimulatedBackend(users, None, postprocessors=[CentrallyAppliedPrivacyMechanism(noise)]),
        PyTorchModel(network, torch.optim.SGD, torch.optim.SGD(network.parameters(), lr=1.0)),
        NNTrainHyperParams(local_num_epochs=1, local_learning_rate=0.1, local_batch_size=None),
        callbacks=[timer],
        send_metrics_to_platform=False,
    )
    return timer.timings[-1].subtract(timer.timings[0])


if __name__ == "__main__":
    use_one_core()
    print(json.dumps(measure_throughput(sys.argv[1], int(sys.argv[2]), *sys.argv[3:])))
