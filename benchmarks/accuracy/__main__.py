"""The tables of docs/accuracy.md: `python -m benchmarks.accuracy`."""

import argparse
from pathlib import Path

import torch

from benchmarks.accuracy import defaults
from benchmarks.accuracy.images import ImageBenchmark
from benchmarks.accuracy.result_cache import ResultCache

parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
parser.add_argument("--part", choices=("defaults", "images", "variants"), help="default: the first two")
parser.add_argument("--data", type=Path, help="the directory of Fashion-MNIST's IDX files")
parser.add_argument(
    "--results",
    type=Path,
    default=Path(__file__).with_name("results.jsonl"),
    help="the cache of measurements; pass a new path to repeat them",
)
parser.add_argument("--plot", type=Path, help="write the plot to this file")
arguments = parser.parse_args()

torch.set_num_threads(1)
results = ResultCache(arguments.results)
images = ImageBenchmark(results, arguments.data)
generators = {
    "defaults": defaults.generate_tables(results),
    "images": images.generate_tables(arguments.plot),
    "variants": images.generate_variant_tables(),
}
for part_name in [arguments.part] if arguments.part else ["defaults", "images"]:
    for line in generators[part_name]:
        print(line, flush=True)
