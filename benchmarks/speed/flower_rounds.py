"""Flower's gRPC path with local DP and no training. Arguments: clients, dimensions, rounds, client processes."""

import json
import multiprocessing
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
from flwr.client import NumPyClient, start_client
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg
from flwr.supercore.differential_privacy import add_gaussian_noise_inplace, compute_clip_model_update

from benchmarks.speed.timing import Timing, read_clocks

_CLIP_NORM, _EPSILON, _DELTA = 1.0, 4.0, 1e-5
_NOISE_STDDEV = _CLIP_NORM * np.sqrt(2 * np.log(1.25 / _DELTA)) / _EPSILON
_TIMEOUT_SECONDS = 120


class NoisyClient(NumPyClient):
    """`start_client` takes no mods, so this calls LocalDpMod's functions, and skips its re-serialising."""

    def __init__(self, update: np.ndarray) -> None:
        self._update = update

    def fit(self, parameters, config):
        trained = [parameters[0] + self._update]
        compute_clip_model_update(trained, parameters, _CLIP_NORM)
        add_gaussian_noise_inplace(trained, _NOISE_STDDEV)
        return trained, 1, {}


class TimedAverage(FedAvg):
    def __init__(self, client_count: int, dimensions: int, client_processes: list[multiprocessing.Process]) -> None:
        super().__init__(fraction_evaluate=0, min_fit_clients=client_count, min_available_clients=client_count)
        self._dimensions, self._processes = dimensions, client_processes
        self.timings: list[Timing] = []

    def initialize_parameters(self, client_manager):
        """Start the clients only now that the server listens, since they do not retry the connection."""
        for process in self._processes:
            process.start()
        if not client_manager.wait_for(self.min_fit_clients, _TIMEOUT_SECONDS):
            raise RuntimeError("not every client connected")
        return ndarrays_to_parameters([np.zeros(self._dimensions, np.float32)])

    def aggregate_fit(self, server_round, results, failures):
        if failures:
            raise RuntimeError(f"{len(failures)} clients failed: {failures[0]!r}")
        aggregate = super().aggregate_fit(server_round, results, failures)
        client_cpu_seconds = sum(sum(psutil.Process(process.pid).cpu_times()[:2]) for process in self._processes)
        self.timings.append(read_clocks(server_round * len(results), client_cpu_seconds))
        return aggregate


def run_clients(address: str, client_count: int, dimensions: int) -> None:
    update = np.random.default_rng().standard_normal(dimensions, np.float32)

    def run_client(_: int) -> None:
        start_client(server_address=address, client=NoisyClient(update).to_client())

    with ThreadPoolExecutor(client_count) as threads:
        list(threads.map(run_client, range(client_count)))


def measure_throughput(client_count: int, dimensions: int, rounds: int, process_count: int) -> Timing:
    """The first round warms up, and is not timed."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    client_counts = [len(range(first, client_count, process_count)) for first in range(process_count)]
    spawn = multiprocessing.get_context("spawn")
    client_processes = [
        spawn.Process(target=run_clients, args=(address, client_count, dimensions)) for client_count in client_counts
    ]
    strategy = TimedAverage(client_count, dimensions, client_processes)
    config = ServerConfig(num_rounds=rounds + 1, round_timeout=_TIMEOUT_SECONDS)
    try:
        start_server(server_address=address, config=config, strategy=strategy)
    finally:
        for process in multiprocessing.active_children():
            process.kill()
    return strategy.timings[-1].subtract(strategy.timings[0])


if __name__ == "__main__":
    print(json.dumps(measure_throughput(*map(int, sys.argv[1:]))))
