"""Measure the bits per value of a run's models, unquantised ones included, and the accuracy cost of quantisation.

A 64-128-10 MLP learns the digits with default settings: from a random start, or from one that was trained on
images with their top rows blanked. With a number of seeds as its argument, it compares the accuracies.
"""

import json
import sys
from copy import deepcopy
from dataclasses import replace
from statistics import mean
from unittest.mock import patch

import torch
from torch import nn

from shufflefl_mq import simulate
from shufflefl_mq.protocol.messages.models import sign_model
from shufflefl_mq.tasks.builtin.digits import create_digits_task

PRETRAINING_STEPS = {"a random start": 0, "a fine-tuned start": 100}


def build_network(pretraining_steps: int) -> nn.Module:
    model = nn.Sequential(nn.Linear(64, 128), nn.LayerNorm(128), nn.ReLU(), nn.Linear(128, 10))
    images, labels = create_digits_task().data()[:300]
    inputs = create_digits_task().features(images * (torch.arange(64) >= 24))
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(pretraining_steps):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimiser.step()
    return model


def train_model(pretraining_steps: int, seed: int, *, quantise: bool = True) -> tuple[float, float]:
    """Return the mean bits per value of the complete messages, and the final model's accuracy."""
    torch.manual_seed(seed)
    start, bits = build_network(pretraining_steps), []

    def sign_and_count_bits(model, run, identity, step_size):
        messages = list(sign_model(model, run, identity, step_size if quantise else None))
        bits.append(8 * sum(map(len, messages)) / len(model.weights))
        return messages

    task = replace(create_digits_task(), model=lambda: deepcopy(start), defaults={})
    with patch("shufflefl_mq.parties.analyzer.service.sign_model", sign_and_count_bits):
        # Fine-tuning and the local-only baseline do not affect the published models.
        config = {"training": {"final_steps": 0, "alone_steps": 0}}
        result = simulate(task, clients=300, rounds=40, epsilon=8, seed=seed, config=config)
    return mean(bits), result.global_accuracy


def compare_accuracies(seed_count: int) -> None:
    for name, steps in PRETRAINING_STEPS.items():
        for quantise in (True, False):
            runs = [train_model(steps, seed, quantise=quantise) for seed in range(seed_count)]
            scores = ", ".join(f"{score:.1%}" for _, score in runs)
            print(f"{name}, {mean(bits for bits, _ in runs):.1f} bits: {scores}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        compare_accuracies(int(sys.argv[1]))
    else:
        print(json.dumps({name: train_model(steps, seed=0)[0] for name, steps in PRETRAINING_STEPS.items()}))
