"""Run each workload once on shufflefl-mq and on its baselines, and yield the comparisons."""

import json
import sys
from collections.abc import Iterator
from functools import partial
from statistics import geometric_mean
from typing import Any, NamedTuple

from benchmarks.speed.commands import run_command, run_loadtest, time_module
from benchmarks.speed.peers import install_peer
from benchmarks.speed.timing import Timing

_FLOWER_ENVIRONMENT = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    # Its clients would otherwise spend time on three log lines for each report.
    "FLWR_LOG_LEVEL": "ERROR",
    "no_grpc_proxy": "127.0.0.1",
}
_SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_WORKLOADS = {
    "tabular": "a 20-32-2 MLP",
    "cnn": "a small CNN",
    "lstm": "an LSTM",
    "mlp": "a 784-64-10 MLP",
    "transformer": "a small Transformer",
    "recommender": "a recommender with its own loss",
}


class Comparison(NamedTuple):
    """One run's measurements for one row of the table."""

    work: str
    against: str
    unit: str
    ours: float
    theirs: float
    sketch: str = "no"

    @property
    def ratio(self) -> float:
        """The improvement factor: above 1, shufflefl-mq is better."""
        return self.ours / self.theirs if self.unit == "reports/s" else self.theirs / self.ours


def compare_with_flower(
    *, clients: int, dimensions: int, rounds: int, unsketched_rounds: int, secagg: bool = False
) -> Iterator[Comparison]:
    """Flower runs half as many rounds, since they are slower. Its rate is the better of 1 and 2 client processes."""
    work = f"`loadtest`, {clients} clients with their own connections, d = {dimensions:,}"
    python, size = install_peer("flower"), (clients, dimensions)
    run_ours = partial(run_loadtest, clients=clients, connections=clients, dimensions=dimensions)
    results = [run_ours(rounds=rounds)]
    theirs = max(
        time_module(python, "flower_rounds", *size, rounds // 2, processes, environment=_FLOWER_ENVIRONMENT).rate
        for processes in (1, 2)
    )
    if results[0]["sketch_length"]:
        results.append(run_ours("--no-sketch", rounds=unsketched_rounds))
    timings = {_describe_sketch(result["sketch_length"]): _parse_timing(result) for result in results}
    for sketch, ours in timings.items():
        yield Comparison(work, "Flower with local DP", "reports/s", ours.rate, theirs, sketch)
    if secagg:
        environment = _FLOWER_ENVIRONMENT | _SINGLE_THREAD_ENVIRONMENT
        secure = time_module(python, "flower_secagg", *size, 1, environment=environment)
        for sketch, ours in timings.items():
            yield Comparison(work, "Flower's SecAgg+", "CPU ms a report", ours.cpu_ms, secure.cpu_ms, sketch)


def compare_with_bare_broker(*, clients: int, connections: int, dimensions: int, rounds: int) -> Iterator[Comparison]:
    ours = run_loadtest(clients=clients, connections=connections, dimensions=dimensions, rounds=rounds)
    size = ours["report_bytes"]
    bare = time_module(sys.executable, "bare_broker", ours["applied"], size)
    work = f"`loadtest`, {clients:,} clients on {connections} connections, d = {dimensions:,}"
    against = f"Bare aiormq, {size:,} bytes a message"
    yield Comparison(
        work, against, "reports/s", _parse_timing(ours).rate, bare.rate, _describe_sketch(ours["sketch_length"])
    )


def compare_with_pfl(*, rounds: int, pfl_rounds: int) -> Iterator[Comparison]:
    python = install_peer("pfl")
    default_rates, unsketched_rates, peer_rates = [], [], []

    def create_comparison(model: str, our_rate: float, peer_rate: float, sketch: str = "no") -> Comparison:
        work = f"`simulate`, 200 unequal clients, one core: {model}"
        return Comparison(work, "pfl with central Gaussian noise", "reports/s", our_rate, peer_rate, sketch)

    for workload, model in _WORKLOADS.items():
        sketch_length, rate = _run_simulation(workload, rounds)
        theirs = time_module(python, "pfl_rounds", workload, pfl_rounds, environment=_SINGLE_THREAD_ENVIRONMENT)
        default_rates.append(rate)
        peer_rates.append(theirs.rate)
        yield create_comparison(model, rate, theirs.rate, _describe_sketch(sketch_length))
        if sketch_length:
            _, rate = _run_simulation(workload, pfl_rounds, "cpu", "off")
            yield create_comparison(model, rate, theirs.rate)
        unsketched_rates.append(rate)
    peer_mean = geometric_mean(peer_rates)
    yield create_comparison("the geometric mean", geometric_mean(default_rates), peer_mean, "as by default")
    yield create_comparison("the geometric mean", geometric_mean(unsketched_rates), peer_mean)


def compare_with_plain_floats() -> Iterator[Comparison]:
    output = run_command([sys.executable, "-m", "benchmarks.speed.downloads"], _SINGLE_THREAD_ENVIRONMENT)
    for start, bits in json.loads(output.splitlines()[-1]).items():
        yield Comparison(f"A run's models, from {start}", "Plain floats", "bits a value", bits, 32)


def _run_simulation(*arguments: object) -> tuple[int | None, float]:
    """Return the sketch length and the rate of `simulate_rounds`."""
    command = [sys.executable, "-m", "benchmarks.speed.simulate_rounds", *arguments]
    sketch_length, timing = map(json.loads, run_command(command, _SINGLE_THREAD_ENVIRONMENT).splitlines()[-2:])
    return sketch_length, Timing(*timing).rate


def _describe_sketch(sketch_length: int | None) -> str:
    return f"{sketch_length:,} values" if sketch_length else "no"


def _parse_timing(result: dict[str, Any]) -> Timing:
    return Timing(result["applied"], result["seconds"], sum(result["cpu_seconds"].values()))
