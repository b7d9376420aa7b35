"""Time shufflefl-mq against its baselines, and print a Markdown table with the ratio of each interleaved run."""

import argparse
import sys
from collections import defaultdict
from functools import partial
from statistics import median

from benchmarks.speed.commands import CommandError
from benchmarks.speed.machine import describe_machine
from benchmarks.speed.markdown import print_heading, print_row
from benchmarks.speed.pairings import (
    Comparison,
    compare_with_bare_broker,
    compare_with_flower,
    compare_with_pfl,
    compare_with_plain_floats,
)

PAIRINGS = {
    "small-model": partial(
        compare_with_flower, clients=100, dimensions=7_850, rounds=100, unsketched_rounds=30, secagg=True
    ),
    "30k-model": partial(compare_with_flower, clients=100, dimensions=30_000, rounds=20, unsketched_rounds=10),
    "100k-model": partial(compare_with_flower, clients=50, dimensions=100_000, rounds=20, unsketched_rounds=10),
    "large-model": partial(
        compare_with_flower, clients=20, dimensions=1_000_000, rounds=30, unsketched_rounds=10, secagg=True
    ),
    "many-clients": partial(compare_with_bare_broker, clients=10_000, connections=4, dimensions=7_850, rounds=3),
    "simulate": partial(compare_with_pfl, rounds=12, pfl_rounds=5),
    "downloads": compare_with_plain_floats,
}


def format_cells(runs: list[Comparison]) -> list[str]:
    """Return one table row: the medians over `runs`, and each run's ratio."""
    row = runs[0]
    medians = median(run.ours for run in runs), median(run.theirs for run in runs)
    return [
        row.work,
        row.sketch,
        row.against,
        row.unit,
        *(f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in medians),
        ", ".join(f"{run.ratio:.2f}x" for run in runs),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PAIRINGS, default=PAIRINGS, metavar="NAME", help="%(choices)s")
    parser.add_argument("--runs", type=int, default=3, help="runs per side (default: %(default)s)")
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    table = defaultdict(list)
    try:
        for name in list(options.only) * options.runs:
            for run in PAIRINGS[name]():
                table[run.work, run.sketch, run.against].append(run)
                print(*format_cells([run]), sep="; ", file=sys.stderr)
    except CommandError as error:
        sys.exit(str(error))
    finally:
        print_heading(["Work", "Sketch", "Against", "Unit", "Ours", "Theirs", "Each run"])
        for runs in table.values():
            print_row(format_cells(runs))
    print(f"\nOurs and theirs are medians. {describe_machine()}")


if __name__ == "__main__":
    main()
