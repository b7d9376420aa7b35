"""Run shufflefl-mq at its scalability limits, and print each measurement with its requirement."""

import argparse
import sys
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any, NamedTuple

from benchmarks.speed.commands import SHUFFLEFL, CommandError, run_command, run_loadtest
from benchmarks.speed.idle import measure_idle_shuffler
from benchmarks.speed.machine import describe_machine, get_rabbitmq_version
from benchmarks.speed.markdown import print_heading, print_row
from benchmarks.speed.million import COHORT_SIZE, DIMENSIONS, run_smaller_round, time_full_height_chunks
from shufflefl_mq.errors import UserError


class CheckResult(NamedTuple):
    work: str
    measured: str
    required: str
    is_met: bool


def check_report_size() -> Iterator[CheckResult]:
    """At these sizes the policy needs no padding."""
    for clients, dimensions, rounds in ((100, 7_850, 40), (20, 1_000_000, 3)):
        size = run_loadtest(clients=clients, dimensions=dimensions, rounds=rounds)["report_bytes"]
        max_bytes = int(1.05 * dimensions / 8 + 256)
        yield CheckResult(
            f"A report, d = {dimensions:,}", f"{size:,} bytes", f"at most {max_bytes:,}", size <= max_bytes
        )


def check_large_model() -> Iterator[CheckResult]:
    clients, dimensions, rounds = 20, 25_000_000, 2
    result = run_loadtest(clients=clients, dimensions=dimensions, rounds=rounds)
    work = f"d = {dimensions:,}, {clients} clients"
    yield _check_completion(f"{work}, RabbitMQ {get_rabbitmq_version()}", result, clients * rounds)
    yield from _check_peak_memory(work, result)


def check_large_round() -> Iterator[CheckResult]:
    clients = 100_000
    result = run_loadtest(clients=clients, connections=4, dimensions=7_850, rounds=1)
    work = f"A round of {clients:,} reports, d = 7,850"
    yield _check_completion(work, result, clients)
    yield from _check_peak_memory(work, result)


def check_million_values() -> Iterator[CheckResult]:
    """The larger round needs about 5 GB of disk."""
    cpu_seconds = []
    for clients in (500, 2_000):
        result = run_smaller_round(clients)
        work = f"A round of {clients:,} reports of {result['report_bytes']:,} bytes, d = {DIMENSIONS:,}"
        completion = _check_completion(work, result, clients)
        disk = ", ".join(f"{role} {size / 1e9:.2f}" for role, size in result["peak_disk_bytes"].items())
        yield completion._replace(measured=f"{completion.measured}; peak disk GB: {disk}")
        yield from _check_peak_memory(work, result)
        cpu_seconds.append(sum(result["cpu_seconds"].values()))
    growth = cpu_seconds[1] / cpu_seconds[0]
    yield CheckResult("CPU time for 4 times the reports", f"{growth:.1f}x", "at most 4.8x", growth <= 4.8)
    chunk_count, generate_seconds, combine_seconds = time_full_height_chunks()
    measured = f"CPU ms: {1000 * generate_seconds:.2f} to generate, {1000 * combine_seconds:.2f} to combine"
    yield CheckResult(f"One of the {chunk_count:,} chunks of a share of {COHORT_SIZE:,} reports", measured, "", True)


def check_tenfold_scaling(option: str, smaller: int, **options: int) -> Iterator[CheckResult]:
    for mechanism in ("bits", "laplace"):
        results = [run_loadtest(mechanism=mechanism, **options, **{option: value}) for value in (smaller, 10 * smaller)]
        before, after = (result["round_seconds"]["p50"] for result in results)
        small, large = (result["report_bytes"] for result in results)
        measured = f"{after / before:.1f}x: {before:.3g} to {after:.3g} s a round, {small:,} to {large:,} bytes"
        required, is_met = "at most 12x", after <= 12 * before
        if option == "clients":
            required, is_met = f"{required}, at equal report size", is_met and small == large
        yield CheckResult(f"{smaller:,} to {10 * smaller:,} {option}, {mechanism}", measured, required, is_met)


def check_many_connections() -> Iterator[CheckResult]:
    clients, rounds = 2_000, 3
    result = run_loadtest(clients=clients, connections=clients, dimensions=7_850, rounds=rounds)
    yield _check_completion(f"{clients:,} connections", result, clients * rounds)


def check_help_time() -> Iterator[CheckResult]:
    seconds = median(timeit.repeat(lambda: run_command([SHUFFLEFL, "--help"]), number=1, repeat=9))
    yield CheckResult("`shufflefl --help`", f"{seconds:.2f} s", "at most 0.3 s", seconds <= 0.3)


def check_idle_shuffler() -> Iterator[CheckResult]:
    """A paced run loads numba in its first round, and an unpaced run at its start. Either then keeps it."""
    seconds = 20
    for state, round_seconds in (("before its first round", 60.0), ("with numba loaded", 0.0)):
        peak, cpu_seconds = measure_idle_shuffler(seconds, round_seconds)
        yield CheckResult(f"An idle shuffler's memory, {state}", f"{peak:.0f} MiB", "under 100 MiB", peak < 100)
        measured = f"{cpu_seconds:.2f} s in {seconds} s"
        yield CheckResult(f"Its CPU, {state}", measured, "under 0.5% of a core", cpu_seconds < 0.005 * seconds)


def _check_completion(work: str, result: dict[str, Any], reports: int) -> CheckResult:
    peaks = ", ".join(f"{role} {mib:,.0f}" for role, mib in result["peak_rss_mib"].items())
    cpu = ", ".join(f"{role} {1000 * seconds / reports:.3g}" for role, seconds in result["cpu_seconds"].items())
    measured = f"{result['applied']:,} reports in {result['seconds']:.1f} s; peak MiB: {peaks}; CPU ms a report: {cpu}"
    return CheckResult(work, measured, f"all {reports:,} applied", result["applied"] == reports)


def _check_peak_memory(work: str, result: dict[str, Any]) -> Iterator[CheckResult]:
    for role, limit_mib in {"shuffler": 400, "coshuffler": 400, "analyzer": 1536}.items():
        peak = result["peak_rss_mib"][role]
        yield CheckResult(f"{work}: the {role}", f"{peak:,.0f} MiB", f"under {limit_mib:,} MiB", peak < limit_mib)


CHECKS: dict[str, Callable[[], Iterator[CheckResult]]] = {
    "report-size": check_report_size,
    "large-model": check_large_model,
    "large-round": check_large_round,
    "million-values": check_million_values,
    # A larger cohort pads its bits further. Both of these are at the limit of padding, so their sizes agree.
    "tenfold-cohort": partial(check_tenfold_scaling, "clients", 1_000, connections=4, dimensions=7_850, rounds=3),
    "tenfold-dimensions": partial(check_tenfold_scaling, "dimensions", 250_000, clients=20, rounds=5),
    "connections": check_many_connections,
    "help": check_help_time,
    "idle": check_idle_shuffler,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.scale", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=CHECKS, metavar="NAME", help="%(choices)s")
    names, failures = parser.parse_args().only, []
    print_heading(["Work", "Measured", "Required", "Met"])
    for name in names:
        try:
            for *cells, is_met in CHECKS[name]():
                print_row([*cells, "yes" if is_met else "**no**"])
        except (CommandError, UserError) as error:
            print_row([name, "failed", "completes", "**no**"])
            failures.append(f"{name}: {error}")
    print(f"\n{describe_machine()}")
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
