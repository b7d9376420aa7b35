"""Compare sketched reports with whole updates: `python -m benchmarks.projection [--seeds N] [CASE ...]`.

Every case runs through the real parties, at epsilon 8 over 40 reports.
"""

import argparse
import re
import time
from collections import Counter
from contextlib import ExitStack
from functools import cache
from pydoc_data.topics import topics
from statistics import fmean
from unittest.mock import patch

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from shufflefl_mq import Task, dirichlet, simulate
from shufflefl_mq.config.run_file import RunFile, create_run_policy
from shufflefl_mq.parties.client.scheduling import Participation
from shufflefl_mq.privacy.mechanisms.bits.randomiser import BitsRandomiser
from shufflefl_mq.privacy.plan import create_plan
from shufflefl_mq.protocol.messages.payloads import count_report_bytes
from shufflefl_mq.protocol.rounds import select_round_robin_cohort
from shufflefl_mq.simulation.simulate import _Simulation
from shufflefl_mq.tasks.builtin.fashion_mnist import create_pixel_task

ROUND_COUNT, MAX_STALENESS, IMAGE_COUNT = 40, 4, 9000
PRIVACY = {"epsilon": 8, "reports": ROUND_COUNT}
VARIANTS = {"sketch": PRIVACY, "whole": PRIVACY | {"sketch_length": "off"}}


@cache
def load_images(split: str) -> TensorDataset:
    images, labels = getattr(create_pixel_task(), split)().tensors
    return TensorDataset((images[: 2 * IMAGE_COUNT, None] / 255 - 0.3) / 0.35, labels[: 2 * IMAGE_COUNT])


def create_image_task(build_model) -> Task:
    data, test = TensorDataset(*load_images("data")[:IMAGE_COUNT]), load_images("test")
    return Task(model=build_model, loss=cross_entropy, data=data, test=test, partition=dirichlet(0.5))


def create_mlp_task(width: int = 64) -> Task:
    return create_image_task(
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, width), nn.ReLU(), nn.Linear(width, 10))
    )


def create_cnn_task() -> Task:
    def build_model() -> nn.Module:
        body = nn.Conv2d(1, 16, 4, stride=4), nn.Tanh(), nn.Flatten()
        return nn.Sequential(*body, nn.Linear(784, 64), nn.Tanh(), nn.Linear(64, 10))

    return create_image_task(build_model)


class LoraLinear(nn.Module):
    def __init__(self, base: nn.Linear, rank: int = 32) -> None:
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down, self.up = nn.Linear(base.in_features, rank, False), nn.Linear(rank, base.out_features, False)
        nn.init.zeros_(self.up.weight)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.base(inputs) + self.up(self.down(inputs))


def create_lora_task() -> Task:
    """Adapters and a new head on an MLP that was pretrained on other images, of five of the ten classes."""
    torch.manual_seed(0)
    base = nn.Sequential(
        nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 5)
    )
    images, labels = load_images("data")[IMAGE_COUNT:]
    optimiser = torch.optim.Adam(base.parameters())
    for rows in torch.nonzero(labels < 5).flatten().split(64):
        optimiser.zero_grad()
        cross_entropy(base(images[rows]), labels[rows]).backward()
        optimiser.step()
    return create_image_task(
        lambda: nn.Sequential(
            nn.Flatten(), LoraLinear(base[1]), nn.ReLU(), LoraLinear(base[3]), nn.ReLU(), nn.Linear(256, 10)
        )
    )


def create_next_word_task() -> Task:
    """Python's language reference: the next of its 500 most frequent tokens, from the two before it."""
    tokens = re.findall(r"[a-z]+|[.,:()]", " ".join(topics.values()).lower())
    vocabulary = {token: index for index, (token, _) in enumerate(Counter(tokens).most_common(500))}
    windows = torch.tensor([vocabulary[token] for token in tokens if token in vocabulary]).unfold(0, 3, 1)
    windows = windows[np.random.default_rng(0).permutation(len(windows))]
    data, test = (TensorDataset(rows[:, :2], rows[:, 2]) for rows in (windows[:12_000], windows[12_000:22_000]))

    def build_model() -> nn.Module:
        return nn.Sequential(nn.Embedding(500, 32), nn.Flatten(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 500))

    return Task(model=build_model, loss=cross_entropy, data=data, test=test, metric="perplexity")


def delay_reports(stack: ExitStack) -> None:
    """Train equal fractions of each cohort on models that are 0 to `MAX_STALENESS` versions old."""
    initialise = _Simulation.__init__

    def allow_staleness(simulation, *arguments):
        initialise(simulation, *arguments)
        pacing = simulation.run.pacing.model_copy(update={"max_staleness": MAX_STALENESS})
        simulation.run = simulation.run.model_copy(update={"pacing": pacing})

    async def schedule_participations(simulation, subscriber, clients):
        models = []
        while True:
            models.append(model := await subscriber.receive_model())
            due = select_round_robin_cohort(clients, simulation.run.policy.cohort, model.header.version)
            for age in range(MAX_STALENESS + 1):
                old_model = model if model.header.final else models[max(len(models) - 1 - age, 0)]
                yield Participation(old_model, due[age :: MAX_STALENESS + 1])

    stack.enter_context(patch.object(_Simulation, "__init__", allow_staleness))
    stack.enter_context(patch.object(_Simulation, "_schedule_participations", schedule_participations))


def oppose_mean(stack: ExitStack) -> None:
    """Replace the last 1% of each round's rows with the valid row that most opposes the other clients' mean update."""
    randomise, total, row_count = BitsRandomiser.randomise, 0, 0

    def randomise_dishonestly(randomiser, vectors, *arguments):
        nonlocal total, row_count
        policy, rows = randomiser.policy, randomise(randomiser, vectors, *arguments)
        honest_count = max(policy.cohort - policy.cohort // 100 - row_count, 0)
        total = vectors[:honest_count].sum(0) + (total if row_count else 0)
        total[policy.update_length :] = 0
        if honest_count < len(rows):
            rotated = randomiser.rotation.apply(total[None])[0]
            rows[honest_count:] = np.packbits(np.tile(rotated < 0, policy.repeat_count))
        row_count = (row_count + len(rows)) % policy.cohort
        return rows

    stack.enter_context(patch.object(BitsRandomiser, "randomise", randomise_dishonestly))


# Name: (task factory, client count, cohort, function that patches the run).
CASES = {
    "mlp": (create_mlp_task, 300, 300, None),
    "cnn": (create_cnn_task, 300, 300, None),
    "next-word": (create_next_word_task, 300, 300, None),
    "lora": (create_lora_task, 300, 300, None),
    "stale": (create_mlp_task, 1500, 300, delay_reports),
    "wide": (lambda: create_mlp_task(256), 300, 300, None),
    "wide-opposed": (lambda: create_mlp_task(256), 300, 300, oppose_mean),
    "wide-100": (lambda: create_mlp_task(256), 100, 100, None),
    "wide-30": (lambda: create_mlp_task(256), 30, 30, None),
}


def measure_case(name: str, variant: str, seed_count: int) -> None:
    create_task, clients, cohort, patch_run = CASES[name]
    config = {"privacy": VARIANTS[variant], "evaluation": False, "training": {"final_steps": 0, "alone_steps": 0}}
    task, results, started_at = create_task(), [], time.process_time()
    for seed in range(seed_count):
        with ExitStack() as stack:
            if patch_run:
                patch_run(stack)
            results.append(simulate(task, clients=clients, cohort=cohort, rounds=ROUND_COUNT, config=config, seed=seed))
    scores, value_count = [result.global_accuracy for result in results], count_values(task)
    lost_count = sum(ROUND_COUNT * cohort - result.reports for result in results)
    print(
        f"{name}, {value_count:,} values, {variant}: {fmean(scores):.4g} ({min(scores):.4g} to {max(scores):.4g}), "
        f"{lost_count} reports lost, {(time.process_time() - started_at) / seed_count:.0f} CPU seconds a run",
        flush=True,
    )


def count_values(task: Task) -> int:
    return sum(parameter.numel() for parameter in task.model().parameters() if parameter.requires_grad)


def print_report_size(variant: str) -> None:
    settings = RunFile.parse({"privacy": VARIANTS[variant]}, "benchmark")
    policy = create_run_policy(settings, dimensions=1_000_000, client_count=300, is_paced=False)
    weight = create_plan(policy).one_dishonest_outweighs
    print(f"1,000,000 values, {variant}: {count_report_bytes(policy):,} bytes, one client outweighs {weight:.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=list(CASES))
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--variant", choices=list(VARIANTS))
    options = parser.parse_args()
    variants = [options.variant] if options.variant else list(VARIANTS)
    for variant in variants:
        print_report_size(variant)
    for name in options.cases or CASES:
        for variant in variants:
            measure_case(name, variant, options.seeds)
