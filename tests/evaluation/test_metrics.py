"""The evaluator against scikit-learn and closed forms. The model passes its inputs on, so they are the outputs."""

import math

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from shufflefl_mq import Task, UserError
from shufflefl_mq.evaluation.evaluator import Evaluator

RANDOM = torch.Generator().manual_seed(0)
LOGITS, CLASSES = torch.randn(700, 3, generator=RANDOM), torch.randint(3, (700,), generator=RANDOM)
LOGITS += F.one_hot(CLASSES)
ACCURACY = metrics.accuracy_score(CLASSES, LOGITS.argmax(1))
BINARY_LABELS, COUNTS = (CLASSES == 0).float(), torch.poisson(LOGITS[:, 0].exp(), generator=RANDOM)


class IdentityModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, inputs):
        return self.scale * inputs


def create_evaluator(loss, outputs, targets, metric=None):
    task = Task(model=IdentityModel, loss=loss, metric=metric)
    return Evaluator(task, TensorDataset(torch.as_tensor(outputs).float(), torch.as_tensor(targets)))


def compute_scores(*arguments):
    return create_evaluator(*arguments).evaluate_weights(np.ones(1, np.float32))


def wrap_in_function(loss):
    return lambda outputs, targets: loss(outputs, targets)


@pytest.mark.parametrize(
    "loss",
    [
        F.mse_loss,
        nn.HuberLoss(),
        wrap_in_function(F.l1_loss),
        lambda o, t: ((o - t) ** 2).mean(),
        lambda o, t: (o - t) ** 2,
    ],
)
def test_a_regression_has_the_same_r2_however_its_loss_is_written(loss):
    outputs, targets = LOGITS[:, :2], 9 + LOGITS[:, 1:]
    assert compute_scores(loss, outputs, targets) == pytest.approx(
        {
            "r2": metrics.r2_score(targets, outputs, multioutput="variance_weighted"),
            "loss": loss(outputs, targets).mean().item(),
        },
        rel=1e-4,
    )


@pytest.mark.parametrize(
    ("loss", "outputs"),
    [
        (nn.PoissonNLLLoss(), LOGITS[:, :1]),
        (lambda o, t: (o.exp() - t * o).mean(), LOGITS[:, :1]),
        (nn.PoissonNLLLoss(log_input=False), LOGITS[:, :1].exp()),
    ],
)
def test_counts_are_scored_on_the_predicted_rate(loss, outputs):
    expected = metrics.r2_score(COUNTS, LOGITS[:, 0].exp())
    assert compute_scores(loss, outputs, COUNTS)["r2"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("wrap", [lambda loss: loss, wrap_in_function], ids=["itself", "in a function"])
@pytest.mark.parametrize(
    ("loss", "outputs", "targets"),
    [
        (F.cross_entropy, [[1, 0], [0, 1], [0, 1], [1, 0]], [0, 1, 1, 1]),
        (F.cross_entropy, [[1, 0], [0, 1], [0, 1], [1, 0]], [[0.0], [1.0], [1.0], [1.0]]),
        (F.cross_entropy, [[1, 0], [0, 1], [0, 1], [1, 0], [1, 0]], [0, 1, 1, 1, -100]),
        (nn.CrossEntropyLoss(ignore_index=0), [[0, 1, 0]] * 6, [0, 0, 1, 1, 1, 2]),
        (F.cross_entropy, [[2, 1], [1, 2], [1, 2], [2, 1]], [[0.9, 0.1], [0, 1], [0, 1], [0, 1]]),
        (nn.BCEWithLogitsLoss(), [[-1], [0.2], [3], [-1]], [0, 1, 1, 1]),
        (nn.BCELoss(), [[0.2], [0.7], [0.9], [0.2]], [0, 1, 1, 1]),
        (nn.BCEWithLogitsLoss(), [[1, 1], [-1, 1]], [[1, 1], [0, 0]]),
        (nn.SoftMarginLoss(), [[-1], [0.2], [3], [-1]], [-1, 1, 1, 1]),
    ],
    ids=[
        "multiclass",
        "a column of floats",
        "-100",
        "padding",
        "probabilities",
        "logit",
        "probability",
        "labels",
        "signs",
    ],
)
def test_accuracy_understands_each_form_of_target(wrap, loss, outputs, targets):
    assert compute_scores(wrap(loss), outputs, targets)["accuracy"] == 0.75


@pytest.mark.parametrize("time", [3, 7])
@pytest.mark.parametrize(
    "loss",
    [lambda o, t: F.cross_entropy(o.transpose(1, 2), t), lambda o, t: F.cross_entropy(o.flatten(0, 1), t.flatten())],
)
def test_sequences_are_scored_over_the_class_axis(loss, time):
    logits, classes = LOGITS[:21], CLASSES[:21]
    actual = compute_scores(loss, logits.view(-1, time, 3), classes.view(-1, time), ["accuracy", "perplexity"])
    assert actual["accuracy"] == pytest.approx(metrics.accuracy_score(classes, logits.argmax(1)))
    assert actual["perplexity"] == pytest.approx(F.cross_entropy(logits, classes).exp().item())


def test_a_loss_that_shifts_its_targets_is_scored_on_the_next_token():
    tokens = CLASSES.view(-1, 7)

    def loss(logits, labels):
        return F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:])

    assert compute_scores(loss, F.one_hot(tokens.roll(-1, 1)), tokens)["accuracy"] == 1


def test_several_metrics_come_in_order_with_the_loss_last():
    def top_logit(outputs, targets):
        return outputs.max()

    actual = compute_scores(
        F.cross_entropy, LOGITS, CLASSES, ["auc", top_logit, metrics.balanced_accuracy_score, "accuracy"]
    )
    expected = {
        "auc": metrics.roc_auc_score(CLASSES, LOGITS.double().softmax(1), multi_class="ovr"),
        "top_logit": LOGITS.max().item(),
        "balanced_accuracy_score": metrics.balanced_accuracy_score(CLASSES, LOGITS.argmax(1)),
        "accuracy": ACCURACY,
        "loss": F.cross_entropy(LOGITS, CLASSES).item(),
    }
    assert list(actual) == list(expected)
    assert actual == pytest.approx(expected)


def test_the_auc_of_one_logit_is_scikit_learns_and_one_class_has_none():
    loss = F.binary_cross_entropy_with_logits
    actual = compute_scores(loss, LOGITS[:, :1], BINARY_LABELS, ["auc", metrics.average_precision_score])
    assert actual["auc"] == pytest.approx(metrics.roc_auc_score(BINARY_LABELS, LOGITS[:, 0]))
    assert actual["average_precision_score"] == pytest.approx(
        metrics.average_precision_score(BINARY_LABELS, LOGITS[:, 0])
    )
    assert math.isnan(compute_scores(loss, LOGITS[:, :1], 0 * BINARY_LABELS, "auc")["auc"])


def test_the_best_constant_follows_the_loss():
    positive_fraction, fractions = BINARY_LABELS.mean().item(), CLASSES.bincount() / 700
    assert create_evaluator(F.cross_entropy, LOGITS, CLASSES).evaluate_constant_baseline() == pytest.approx(
        {"accuracy": fractions.max().item(), "loss": -(fractions * fractions.log()).sum().item()}, rel=1e-4
    )
    weighted = create_evaluator(
        nn.BCEWithLogitsLoss(pos_weight=torch.tensor(9.0)), LOGITS[:, :1], BINARY_LABELS
    ).evaluate_constant_baseline()
    assert weighted["accuracy"] == pytest.approx(positive_fraction)  # The weight makes "yes" the better answer.
    assert create_evaluator(F.mse_loss, LOGITS[:, :1], 1e5 * COUNTS).evaluate_constant_baseline()[
        "r2"
    ] == pytest.approx(0, abs=1e-5)
    absolute = create_evaluator(F.l1_loss, LOGITS[:, :1], COUNTS).evaluate_constant_baseline()["loss"]
    assert absolute == pytest.approx((COUNTS - COUNTS.median()).abs().mean().item(), rel=0.02)


def gaussian_loss(outputs, targets):
    return F.gaussian_nll_loss(outputs[:, 0], targets, outputs[:, 1].exp())


@pytest.mark.parametrize("metric", ["loss", None])
def test_a_loss_of_unknown_meaning_is_scored_by_its_value(metric):
    assert compute_scores(gaussian_loss, LOGITS[:, :2], COUNTS, metric) == pytest.approx(
        {"loss": gaussian_loss(LOGITS, COUNTS).item()}
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((F.cross_entropy, LOGITS.index_fill(0, torch.tensor(600), math.nan), CLASSES), "row 600: the input is NaN"),
        ((F.mse_loss, [[0], [0], [0]], [1, 2, math.nan]), "row 2: the target is NaN"),
        ((F.cross_entropy, LOGITS, CLASSES.index_fill(0, torch.tensor(5), 3)), "row 5: the target 3 is not a class"),
        ((F.mse_loss, LOGITS[:, 0], COUNTS, "perplexity"), "needs a loss over classes"),
        ((F.mse_loss, LOGITS[:, 0], COUNTS, "auc"), "needs targets that are classes"),
        ((gaussian_loss, LOGITS[:, :2], LOGITS[:, 2], "accuracy"), "needs targets that are classes"),
        ((F.cross_entropy, LOGITS, CLASSES, "r2"), "a metric cannot score"),
        ((F.mse_loss, LOGITS[:, 0], COUNTS, lambda outputs: 0), "a metric cannot score.*TypeError"),
        ((F.cross_entropy, [], []), "no samples"),
    ],
)
def test_unscorable_data_is_rejected_before_training(arguments, message):
    with pytest.raises(UserError, match=message):
        create_evaluator(*arguments)
