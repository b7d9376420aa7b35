"""The evaluation round's encoder and decoder, on fixed models."""

from dataclasses import asdict
from functools import partial

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch import nn
from torch.utils.data import TensorDataset, default_collate

from shufflefl_mq import Task, simulate
from shufflefl_mq.aggregation.evaluation import decode_evaluation
from shufflefl_mq.aggregation.extra_rounds import ExtraRound
from shufflefl_mq.cli.rendering.status import render_status
from shufflefl_mq.evaluation.private import EvaluationEncoder
from shufflefl_mq.monitoring.status import get_status
from shufflefl_mq.protocol.messages.models import GlobalModel, ModelHeader, ModelScales, RoundKind
from shufflefl_mq.training.trainer import Trainer
from tests.support.harness import make_small_run

PERSON_COUNT, ROW_COUNT = 40, 100
CASES = {
    "two classes": (nn.CrossEntropyLoss(), [0, 1.2], [0, -1]),
    "one logit": (nn.BCEWithLogitsLoss(), [1.2], [-1]),
    "four classes": (nn.CrossEntropyLoss(), [-2, -1, 1, 2], [0, 1, 0.5, 0]),
    "regression": (nn.MSELoss(), [0.6], [0.3]),
}


def make_rows(case):
    loss, coefficients, biases = CASES[case]
    torch.manual_seed(0)
    inputs = torch.randn(PERSON_COUNT * ROW_COUNT, 1)
    outputs = inputs * torch.tensor(coefficients) + torch.tensor(biases)
    if isinstance(loss, nn.CrossEntropyLoss):
        return inputs, outputs, outputs.softmax(1).multinomial(1)[:, 0]
    noisy = outputs + 0.7 * torch.randn_like(outputs)
    return inputs, outputs, noisy if case == "regression" else outputs.sigmoid().bernoulli()


def encode_people(case, datasets, weight_scale=1.0):
    loss, coefficients, biases = CASES[case]
    names = ["r2"] if case == "regression" else ["auc", "accuracy", "perplexity"]
    run = make_small_run(clients=PERSON_COUNT, evaluation=True).model_copy(update={"metrics": names})
    trainer = Trainer(Task(model=partial(nn.Linear, 1, len(coefficients)), loss=loss), datasets, run.training)
    weights = weight_scale * np.array(coefficients + biases, np.float32)
    model = GlobalModel(ModelHeader(1, 1, False, RoundKind.EVALUATION), weights, ModelScales(1.0, 1.0))
    return run, EvaluationEncoder(run, trainer, lambda clients: [None] * len(clients))(model, range(len(datasets)))


@pytest.mark.parametrize("case", CASES)
def test_metrics_without_noise_match_exact_ones(case):
    inputs, outputs, targets = make_rows(case)
    people = list(map(TensorDataset, inputs.split(ROW_COUNT), targets.split(ROW_COUNT), strict=True))
    run, vectors = encode_people(case, [*people, None, None])
    assert not vectors[-2:].any()
    evaluation = decode_evaluation(run, [ExtraRound(RoundKind.EVALUATION, len(vectors), 1e-9, list(vectors.mean(0)))])
    loss = float(CASES[case][0](outputs, targets))
    if case == "regression":
        expected = {"r2": (metrics.r2_score(targets, outputs), 0), "loss": (loss, float(targets.var()))}
    else:
        logits = torch.cat([0 * outputs, outputs], 1) if case == "one logit" else outputs
        frequencies = np.bincount(targets.flatten().long()) / len(targets)
        entropy = -frequencies @ np.log(frequencies)
        expected = {} if case == "four classes" else {"auc": (metrics.roc_auc_score(targets, logits[:, 1]), 0.5)}
        expected["accuracy"] = metrics.accuracy_score(targets, logits.argmax(1)), frequencies.max()
        expected |= {"perplexity": (np.exp(loss), np.exp(entropy)), "loss": (loss, entropy)}
        assert len(evaluation.calibration) >= 3
        assert all(abs(entry["predicted"] - entry["observed"]) < 0.06 for entry in evaluation.calibration)
    assert list(evaluation.metrics) == list(expected)
    for name, metric in evaluation.metrics.items():
        assert (metric["value"], metric["constant"]) == pytest.approx(expected[name], abs=0.006)
        assert metric["low"] < expected[name][0] < metric["high"]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("weight_scale", [1.0, 1e30])
def test_vector_is_bounded_and_independent_of_other_people(case, weight_scale):
    inputs, _, targets = make_rows(case)
    people = list(map(TensorDataset, inputs[:20].split(1), targets[:20].split(1), strict=True))
    _, absent = encode_people(case, [None, *people], weight_scale)
    _, present = encode_people(case, [TensorDataset(inputs[:7] * np.nan, targets[:7]), *people], weight_scale)
    assert np.array_equal(absent[1:], present[1:])
    assert np.linalg.norm(present, axis=1).max() <= 1


def test_collate_and_loss_never_draw_from_the_task_s_seed():
    """After `manual_seed`, one person's random numbers would depend on the row counts of earlier people."""

    def collate_with_noise(rows):
        inputs, targets = default_collate(rows)
        return inputs + torch.randn_like(inputs), targets

    def compute_random_loss(outputs, targets):
        return (outputs - targets + torch.randn_like(targets)).square().mean()

    run = make_small_run(evaluation=True)
    task = Task(model=partial(nn.Linear, 1, 1), loss=compute_random_loss, collate=collate_with_noise)
    trainer = Trainer(task, [TensorDataset(torch.ones(3, 1), torch.ones(3, 1))], run.training)
    model = GlobalModel(ModelHeader(1, 1, False, RoundKind.EVALUATION), np.ones(2, np.float32), ModelScales(1.0, 1.0))
    rng_state = torch.get_rng_state()
    assert EvaluationEncoder(run, trainer, lambda _: [None])(model, [0]).any()
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_noise_that_hides_the_scores_gives_a_reason():
    run = make_small_run(evaluation=True)
    evaluation = decode_evaluation(run, [ExtraRound(RoundKind.EVALUATION, 4, 1.0, [0.5] * 100)])
    assert (evaluation.metrics, evaluation.skipped) == ({}, "the noise hides the scores of 4 reports")


@pytest.mark.slow
@pytest.mark.parametrize("has_random_labels", [True, False])
def test_advice_rests_on_the_evaluation(tmp_path, has_random_labels):
    """The interval allows for one row per person, and each has 20, so a false alarm has a probability under 1e-6."""
    torch.manual_seed(0)
    inputs = torch.randn(5000, 2)
    targets = torch.randint(2, (5000,)) if has_random_labels else (inputs[:, 0] > 0).long()
    task = Task(
        model=partial(nn.Linear, 2, 2), loss=nn.CrossEntropyLoss(), data=TensorDataset(inputs, targets), metric="auc"
    )
    config = {"training": {"alone_steps": 0, "final_steps": 0}}
    result = simulate(task, clients=200, rounds=6, epsilon=1000, config=config, folder=tmp_path, seed=0)
    status = get_status(tmp_path, query_broker=False)
    assert (status.evaluation, status.round, len(result.history)) == (result.evaluation, 6, 6)
    assert list(status.evaluation["auc"]) == ["value", "low", "high", "constant"]
    assert ("no better than a constant" in (status.advice or "")) == has_random_labels
    assert "evaluated auc" in render_status(asdict(status)).renderables[0].columns[0].cells
