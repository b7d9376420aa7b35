"""Time `simulate` against pfl on one GPU, and print a Markdown table. Each side has one core besides the GPU.

Usage: python -m benchmarks.speed.gpu
"""

import argparse
import json
import sys
from statistics import median

import torch

from benchmarks.speed.commands import CommandError, run_command, time_module
from benchmarks.speed.markdown import print_heading, print_row
from benchmarks.speed.peers import install_peer
from benchmarks.speed.timing import Timing

_ENVIRONMENT = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_ROUNDS, _PFL_ROUNDS = 12, 3
_WORKLOADS = {"mlp": "A 784-64-10 MLP", "cnn": "A small CNN", "lstm": "An LSTM", "lora": "LoRA on DistilBERT"}


def measure_workload(name: str, device: str, pfl_python: str, run_count: int) -> list[str]:
    """Return one table row: the medians of interleaved runs, and each run's ratio."""
    pairs = []
    for _ in range(run_count):
        command = [sys.executable, "-m", "benchmarks.speed.simulate_rounds", name, _ROUNDS, device]
        sketch_length, timing = map(json.loads, run_command(command, _ENVIRONMENT).splitlines()[-2:])
        peer_timing = time_module(pfl_python, "pfl_rounds", name, _PFL_ROUNDS, device, environment=_ENVIRONMENT)
        pairs.append((Timing(*timing).rate, peer_timing.rate))
    rates = (f"{median(side):,.0f}" for side in zip(*pairs, strict=True))
    ratios = ", ".join(f"{ours / theirs:.2f}x" for ours, theirs in pairs)
    return [_WORKLOADS[name], f"{sketch_length:,} values" if sketch_length else "no", *rates, ratios]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.gpu", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=_WORKLOADS, default=_WORKLOADS, metavar="NAME", help="%(choices)s")
    parser.add_argument("--runs", type=int, default=3, help="runs per side (default: %(default)s)")
    parser.add_argument("--device", default="cuda", help="the torch device (default: %(default)s)")
    parser.add_argument("--pfl-python", help="an interpreter with pfl, transformers and peft (default: install one)")
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    is_cuda = options.device.startswith("cuda")
    if is_cuda and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    pfl_python = options.pfl_python or install_peer("pfl-gpu")
    print_heading(["Model", "Sketched", "Our reports/s", "pfl's reports/s", "Each run"])
    try:
        for name in options.only:
            print_row(measure_workload(name, options.device, pfl_python, options.runs))
    except CommandError as error:
        sys.exit(str(error))
    print(f"\n{torch.cuda.get_device_name(options.device) if is_cuda else options.device}, torch {torch.__version__}.")


if __name__ == "__main__":
    main()
