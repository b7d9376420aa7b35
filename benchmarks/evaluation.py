"""Measure the private evaluation: `python benchmarks/evaluation.py coverage`, or with `TASK SEED_COUNT`.

`coverage` sends a fixed model's scores on new people through the real encoder, randomiser and aggregator, 100 times.
A task's name trains it at two budgets, and prints the test accuracy beside the round's estimate.
"""

import sys
from functools import partial

import numpy as np
import torch
from sklearn import metrics
from torch import nn
from torch.utils.data import TensorDataset

from shufflefl_mq import Task, simulate
from shufflefl_mq.aggregation.evaluation import decode_evaluation
from shufflefl_mq.aggregation.extra_rounds import ExtraRound, gather_mean, spread_vectors
from shufflefl_mq.config.run_file import RunFile, build_run
from shufflefl_mq.evaluation.private import EvaluationEncoder
from shufflefl_mq.privacy.mechanisms.registry import (
    create_aggregator,
    create_randomiser,
    create_shuffle,
    get_accountant,
)
from shufflefl_mq.privacy.random.generator import SecureRandom
from shufflefl_mq.protocol.keys import Identity
from shufflefl_mq.protocol.messages.models import GlobalModel, ModelHeader, ModelScales, RoundKind
from shufflefl_mq.training.model import get_task_layout
from shufflefl_mq.training.trainer import Trainer

PERSON_COUNT, POPULATION_SIZE, RUN_COUNT = 3000, 12_000, 100
# The name, the logits' weights and biases on one normal input, and the first model's loss.
CASES = (
    ("balanced", [0, 1.2], [0, 0], 0.69),
    ("one in five", [0, 1.2], [0, -1.75], 0.69),
    ("four classes", [-2, -1, 1, 2], [0, 1, 0.5, 0], 1.39),
    ("regression", [0.6], [0], 1.0),
)


def measure_coverage(name, coefficients, biases, loss_scale):
    """Print how often each interval holds the population's score, and its median width."""
    torch.manual_seed(0)
    inputs = torch.randn(POPULATION_SIZE, 1)
    outputs = inputs * torch.tensor(coefficients) + torch.tensor(biases)
    if len(coefficients) == 1:
        targets, loss = outputs + 0.8 * torch.randn_like(outputs), nn.MSELoss()
        exact_scores = {"r2": metrics.r2_score(targets, outputs)}
    else:
        targets, loss = outputs.softmax(1).multinomial(1)[:, 0], nn.CrossEntropyLoss()
        exact_scores = {"accuracy": metrics.accuracy_score(targets, outputs.argmax(1))}
        exact_scores |= {"auc": metrics.roc_auc_score(targets, outputs[:, 1])} if len(coefficients) == 2 else {}
    exact_scores["loss"] = float(loss(outputs, targets))
    task = Task(model=partial(nn.Linear, 1, len(coefficients)), loss=loss)
    settings = RunFile.parse({"privacy": {"epsilon": 4.0, "trusted_shuffler": True}}, name)
    keys = {role: Identity().public_key for role in settings.worker_roles}
    run = build_run(settings, get_task_layout(task), population=PERSON_COUNT, public_keys=keys)
    run, policy = run.model_copy(update={"metrics": list(exact_scores)}), run.policy
    datasets = [TensorDataset(x[None], y[None]) for x, y in zip(inputs, targets, strict=True)]
    encode = EvaluationEncoder(run, Trainer(task, datasets, run.training), lambda clients: [None] * len(clients))
    model = GlobalModel(
        ModelHeader(0, 0, False), np.array(coefficients + biases, np.float32), ModelScales(1, loss_scale)
    )
    vectors = spread_vectors(encode(model, range(POPULATION_SIZE)), policy.vector_length)
    randomiser, aggregator, rng = create_randomiser(policy), create_aggregator(policy), SecureRandom()
    budgets, results = get_accountant(policy).get_level_budgets() * PERSON_COUNT, []
    for seed in range(RUN_COUNT):
        people = np.random.default_rng(seed).integers(POPULATION_SIZE, size=PERSON_COUNT)
        rows = randomiser.randomise(vectors[people], budgets, rng)
        aggregate = aggregator.aggregate(create_shuffle(policy).shuffle([rows], [0] * PERSON_COUNT, rng), rng)
        mean = gather_mean(aggregate.update)
        extra_round = ExtraRound(RoundKind.EVALUATION, PERSON_COUNT, aggregate.noise_stddev, mean, loss_scale)
        results.append(decode_evaluation(run, [extra_round]).metrics)
    for metric, expected in exact_scores.items():
        values, lows, highs, constants = np.array([list(result[metric].values()) for result in results], float).T
        covered_count, width = ((lows <= expected) & (expected <= highs)).sum(), np.median(highs - lows)
        print(
            f"{name}, {metric}: true {expected:.3f}, mean {values.mean():.3f}, covered {covered_count}, "
            f"width {width:.3f}, constant {constants.mean():.3f}"
        )


def measure_task(task, seed_count):
    """Print the test accuracy with budgets for 1 and for 41 extra reports, since one's cost is far below the noise."""
    for seed in range(seed_count):
        for report_count in (41, 81):
            config = {"privacy": {"reports": report_count}, "training": {"alone_steps": 0, "final_steps": 0}}
            result = simulate(task, config=config, seed=seed)
            print(seed, report_count, f"test {result.global_accuracy:.4f}", result.evaluation.get("accuracy"))


if __name__ == "__main__":
    if sys.argv[1] != "coverage":
        measure_task(sys.argv[1], int(sys.argv[2]))
    else:
        for case in CASES:
            measure_coverage(*case)
