"""Time each command, start-up included, and each public Python call, on a small and a large input."""

import argparse
import csv
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from pathlib import Path

import psutil
import tomli_w

from benchmarks.speed.machine import describe_machine
from benchmarks.speed.markdown import print_heading, print_row

# Each scenario runs in order in a directory of its own. A line is a command, or after ">>>" a Python statement.
# "@PATH" stands for the contents of that file.
SCENARIOS = {
    "planning": """
        --help
        plan --cohort 100 --dimensions 650
        plan --cohort 400000 --dimensions 30000000
        plan --config run.toml
        audit --cohort 50 --trials 100
        audit --cohort 500 --trials 100
    """,
    "keys": """
        keygen shuffler
        keygen coshuffler
        keygen analyzer
        keygen client
        keygen client --state pool --count 50000
        init client/public.key pool/public.key
        enroll client/public.key
        enroll pool/public.key
        enroll --state coshuffler pool/public.key
        plan --invitation pool/invitation.toml
        status
        renew --certificates
        revoke client/public.key
        revoke pool/public.key
    """,
    "federation": """
        invite coshuffler analyzer small --keys 100
        invite large --keys 20000
        up
        join analyzer.invitation --dir south
        join coshuffler.invitation --dir west --fingerprint @south/fingerprint.txt
        up --next-run
        up --next-run --dir west
        up --next-run --dir south
        join small.invitation --dir small --fingerprint @west/fingerprint.txt
        join large.invitation --dir large --fingerprint @west/fingerprint.txt
        client --state small/client --data small.csv --person id --check
        client --state large/client --data large.csv --person id --check
        client --state small/client --data small.csv --person id --epsilon 8 --once
        client --state large/client --data large.csv --person id --epsilon 8 --once
        status
        status --dir large
        report --dir small
        report --dir large
        >>> from shufflefl_mq import Client; Client
        >>> Client(data="small.csv", state="small/client").check()
        >>> Client(data="large.csv", state="large/client").check()
        >>> Client(state="large/client").spending()
        >>> Client(state="large/client").totals()
        finish --state south/analyzer
        down
    """,
    "models": """
        simulate --config run.toml --dir small
        export --state small/analyzer
        export --state small/analyzer --format onnx
        report --dir small
        predict --model model.safetensors --data small.csv
        predict --model model.safetensors --data large.csv
        evaluate --model model.safetensors --data small.csv
        evaluate --model model.safetensors --data large.csv
        personalise --model model.safetensors --data small.csv --person id
        personalise --model model.safetensors --data large.csv --person id
        >>> import pandas, shufflefl_mq as fl; fl.personalise, fl.predict
        >>> model, small, large = "model.safetensors", pandas.read_csv("small.csv"), pandas.read_csv("large.csv")
        >>> fl.load_model(None, model)
        >>> fl.predict(model, small)
        >>> fl.predict(model, large)
        >>> fl.evaluate(model, small)
        >>> fl.evaluate(model, large)
        >>> fl.personalise(None, model, "small.csv", person="id")
    """,
    "simulations": """
        simulate --clients 10 --rounds 500 --dir long
        status --dir long
        report --dir long
        export --state long/client --client 9
        compare --epsilon 8 --seeds 1 --clients 50 --rounds 10 --plot cost.png
        loadtest --clients 20 --rounds 5
        >>> import shufflefl_mq as fl; fl.simulate, fl.compare
        >>> small = fl.simulate(clients=50, rounds=5)
        >>> medium = fl.simulate(fl.table_task(data="medium.csv", **TABLE), rounds=5)
        >>> medium.personal_model(0), medium.as_dict()
        >>> fl.by_user(range(1_000_000))
        >>> fl.compare(epsilon=[3, 6], seeds=1, clients=100, rounds=15)
    """,
}
TABLE = {
    "target": "lapsed",
    "person": "id",
    "numbers": ["age", "premium", "claims", "tenure"],
    "categories": {"region": [f"region {index}" for index in range(40)], "lapsed": ["no", "yes"]},
}
TABLE_SIZES = {"small": (100, 2_000), "large": (20_000, 500_000), "medium": (2_000, 50_000)}  # People and rows.
_PYTHON_NAMESPACE = {"TABLE": TABLE}


def write_tables(directory: Path) -> None:
    """Write each of `TABLE_SIZES`, with skewed row counts for each person, and missing cells."""
    rng = random.Random(0)
    for name, (person_count, row_count) in TABLE_SIZES.items():
        with (directory / f"{name}.csv").open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["id", "age", "premium", "claims", "tenure", "region", "comment", "lapsed"])
            for _ in range(row_count):
                person, age = int(person_count * rng.random() ** 2), rng.randint(18, 90)
                premium, claim_count = rng.lognormvariate(6, 1), int(rng.expovariate(1))
                tenure = "" if rng.random() < 0.1 else f"{rng.uniform(0, 30):.1f}"
                lapsed = "yes" if rng.random() < premium / (premium + 20 * age) else "no"
                region = f"region {person % 40}"
                writer.writerow([f"P-{person:06}", age, f"{premium:.2f}", claim_count, tenure, region, "a, b", lapsed])


def time_command(line: str) -> tuple[float, float]:
    """Return the CPU seconds and peak MiB of a command. Both exclude the programs that `up` leaves running."""
    arguments = [Path(word[1:]).read_text() if word.startswith("@") else word for word in line.split()]
    with tempfile.TemporaryFile("w+") as output:
        child = subprocess.Popen([sys.executable, "-m", "shufflefl_mq", *arguments], stdout=output, stderr=output)
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode:
            output.seek(0)
            sys.exit(f"`{line}` exited with {child.returncode}:\n{output.read()[-3000:]}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def time_statement(statement: str, directory: Path) -> tuple[float, float]:
    """Return the CPU seconds of `statement`, its child processes included, and this process's peak MiB during it."""

    def get_cpu_seconds() -> float:
        process = psutil.Process()
        return sum(sum(member.cpu_times()[:4]) for member in (process, *process.children(recursive=True)))

    os.chdir(directory)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak resident set size.
    start_cpu_seconds = get_cpu_seconds()
    exec(statement, _PYTHON_NAMESPACE)
    peak_kib = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return get_cpu_seconds() - start_cpu_seconds, int(peak_kib) / 1024


def run_scenario(name: str, directory: Path) -> None:
    """Print a row for each line of the scenario. Its Python statements share one process."""
    directory.mkdir()
    for table in directory.parent.glob("*.csv"):
        (directory / table.name).symlink_to(table)
    (directory / "run.toml").write_text(tomli_w.dumps({"table": TABLE | {"data": "small.csv"}}))
    with chdir(directory), ProcessPoolExecutor(1) as interpreter:
        try:
            for line in map(str.strip, SCENARIOS[name].strip().splitlines()):
                start_time = time.perf_counter()
                if line.startswith(">>> "):
                    cpu_seconds, peak_mib = interpreter.submit(time_statement, line[4:], directory).result()
                else:
                    cpu_seconds, peak_mib = time_command(line)
                seconds = time.perf_counter() - start_time
                print_row([f"`{line}`", f"{seconds:.1f}", f"{cpu_seconds:.1f}", f"{peak_mib:,.0f}"])
        finally:
            for logs in directory.glob("**/logs"):
                time_command(f"down --dir {logs.parent.relative_to(directory)}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.timings", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=SCENARIOS, metavar="NAME", help="%(choices)s")
    names = parser.parse_args().only
    print_heading(["Command or call", "Seconds", "CPU seconds", "Peak MiB"])
    with tempfile.TemporaryDirectory(prefix="shufflefl-") as root:
        write_tables(Path(root))
        for name in names:
            run_scenario(name, Path(root, name))
    print(f"\n{describe_machine()}")


if __name__ == "__main__":
    main()
