"""Measure the accuracy lost to dishonest clients: `python -m benchmarks.poisoning [rows|gauges] [SEED_COUNT]`."""

import os
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import fmean
from unittest.mock import patch

import numpy as np
import torch
from torch.utils.data import TensorDataset

from shufflefl_mq import Result, Task, simulate
from shufflefl_mq.aggregation.model_update import BIN_COUNT, PHASE_COUNT
from shufflefl_mq.parties.client.reporter import Reporter
from shufflefl_mq.privacy.mechanisms.bits.rotation import Rotation
from shufflefl_mq.privacy.policy import Policy
from shufflefl_mq.tasks.loader import load_task

CLIENT_COUNT = 300

type RowFactory = Callable[[Policy, int], bytes]
"""Returns the dishonest row for a policy and a model version."""


def create_statistics_row(policy: Policy, weights: dict[int, float]) -> bytes:
    """Return the valid row that moves the auxiliary statistics furthest along `weights`, keyed by index."""
    direction = np.zeros((1, policy.vector_length), np.float32)
    for index, weight in weights.items():
        direction[0, policy.dimensions + index] = weight
    return np.packbits(np.tile(Rotation.from_policy(policy).apply(direction)[0] > 0, policy.repeat_count)).tobytes()


def create_staleness_row(policy: Policy, version: int) -> bytes:
    """Imitate reports that are four versions old, which lowers the momentum and delays a larger step."""
    angle = 2 * np.pi * (version - 4) / PHASE_COUNT
    return create_statistics_row(policy, {3: np.cos(angle), 4: np.sin(angle)})


def target_statistics(weights: dict[int, float]) -> RowFactory:
    return lambda policy, _version: create_statistics_row(policy, weights)


# docs/tuning.md gives the indices. Digits' update norms peak near bin 11 of their histogram, and its losses near 15.
STATISTICS_ATTACKS: dict[str, RowFactory] = {
    "raise the clip": target_statistics({0: 1}),
    "lower the clip": target_statistics({0: -1}),
    "calibration, largest norm": target_statistics({5 + BIN_COUNT - 1: 1}),
    "calibration, raise the norm's peak": target_statistics({5 + 12: 1, 5 + 13: 1}),
    "calibration, largest loss": target_statistics({5 + 2 * BIN_COUNT - 1: 1}),
    "staleness": create_staleness_row,
}


def create_linear_task() -> Task:
    """A small model at a loose budget aims to clip so few updates that one row can outweigh them."""
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(5000, 10))
    labels = inputs @ rng.normal(size=10) + 0.3 * rng.logistic(size=len(inputs)) > 0
    rows = TensorDataset(torch.tensor(inputs).float(), torch.tensor(labels).float().unsqueeze(1))
    return Task(
        model=lambda: torch.nn.Linear(10, 1),
        loss=torch.nn.BCEWithLogitsLoss(),
        data=TensorDataset(*rows[:1500]),
        test=TensorDataset(*rows[1500:]),
        metric="accuracy",
        defaults={"privacy": {"epsilon": 16}},
    )


def simulate_attack(task: Task, dishonest_count: int, create_row: RowFactory, seed: int) -> Result:
    """The first `dishonest_count` clients send the row from `create_row` in every round."""
    create_honest_payload = Reporter._encode_payload

    def create_payload(reporter, account, version, level, row):
        if account.client < dishonest_count:
            row = create_row(reporter._run.policy, version)
        return create_honest_payload(reporter, account, version, level, row)

    with patch.object(Reporter, "_encode_payload", create_payload):
        return simulate(task, clients=CLIENT_COUNT, seed=seed)


def print_accuracy(label: str, run_seed: Callable[[int], Result], seed_count: int) -> None:
    results = list(map(run_seed, range(seed_count)))
    scores, clips = (
        [result.global_accuracy for result in results],
        [result.history[-1]["clip"] for result in results],
    )
    print(
        f"{label}: {fmean(scores):.1%} ({min(scores):.1%} to {max(scores):.1%}), "
        f"last clip {min(clips):.3g} to {max(clips):.3g}",
        flush=True,
    )


def measure_random_rows(seed_count: int) -> None:
    """With the task's fixed clip and step, all dishonest clients send one random row."""
    task, random_bytes = load_task("digits"), os.urandom(1 << 16)
    for count in (0, 10, 20, 30):
        run_seed = partial(simulate_attack, task, count, lambda policy, _: random_bytes[: policy.row_bytes])
        print_accuracy(f"{count} of {CLIENT_COUNT}", run_seed, seed_count)


def measure_statistics_attacks(seed_count: int) -> None:
    """With a tuned clip and step, one dishonest client puts its whole row into the auxiliary statistics."""
    digits = replace(load_task("digits"), defaults={"privacy": {"epsilon": 4}})
    for task_name, task in {"linear": create_linear_task(), "digits": digits}.items():
        print_accuracy(f"{task_name}, no attack", partial(simulate_attack, task, 0, target_statistics({})), seed_count)
        for name, create_row in STATISTICS_ATTACKS.items():
            print_accuracy(f"{task_name}, {name}", partial(simulate_attack, task, 1, create_row), seed_count)


if __name__ == "__main__":
    measurements = {"rows": measure_random_rows, "gauges": measure_statistics_attacks}
    for name in sys.argv[1:2] or measurements:
        measurements[name](int(sys.argv[2]) if sys.argv[2:] else 5)
