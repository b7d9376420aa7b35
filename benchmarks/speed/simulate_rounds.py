"""`simulate` on one of the workloads. Arguments: its name, rounds, and optionally a device and "off" for no sketch.

It prints the run's sketch length, and then the timing.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from torch.utils.data import TensorDataset

from benchmarks.speed.timing import Timing, read_clocks
from benchmarks.speed.workloads import CLIENT_COUNT, SAMPLE_COUNTS, WORKLOADS, use_one_core
from shufflefl_mq import Task, simulate
from shufflefl_mq.parties.analyzer.store import AnalyzerStore
from shufflefl_mq.training.data.partition import PartitionResult


class BySizes:
    """Unlike `by_user` it holds nothing out, so both simulators train on the same number of samples."""

    user_count = None

    def partition_samples(self, sample_count, read_labels, client_count, rng) -> PartitionResult:
        return PartitionResult(np.split(np.arange(sample_count), np.cumsum(SAMPLE_COUNTS)[:-1]))


def measure_throughput(name: str, rounds: int, device: str = "cpu", sketch_length: str | None = None) -> Timing:
    workload = WORKLOADS[name]
    task = Task(
        model=workload.model,
        loss=workload.loss,
        data=TensorDataset(*workload.generate_samples(sum(SAMPLE_COUNTS))),
        test=TensorDataset(*workload.generate_samples(10)),
        partition=BySizes(),
    )
    timings: dict[int, Timing] = {}
    with TemporaryDirectory(prefix="shufflefl-") as directory:
        result = simulate(
            task,
            clients=CLIENT_COUNT,
            rounds=rounds,
            device=device,
            # Fine-tuning and the local-only baseline run after the timed rounds.
            config={"training": {"final_steps": 0, "alone_steps": 0}, "privacy": {"sketch_length": sketch_length}},
            folder=directory,
            progress=lambda completed_rounds, _: timings.setdefault(completed_rounds, read_clocks(0)),
        )
        with AnalyzerStore(Path(directory, "analyzer")) as store:
            print(json.dumps(store.get_run().policy.sketch_length))
    return Timing(result.reports, result.seconds, timings[rounds].subtract(timings[0]).cpu_seconds)


if __name__ == "__main__":
    use_one_core()
    print(json.dumps(measure_throughput(sys.argv[1], int(sys.argv[2]), *sys.argv[3:])))
