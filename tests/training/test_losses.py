"""Losses that users write: the result must be right whatever the package guesses about their meaning."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from shufflefl_mq import Task, UserError, simulate
from shufflefl_mq.evaluation.evaluator import Evaluator
from shufflefl_mq.protocol.settings import TrainingSettings
from shufflefl_mq.training.gradients.loss import Loss
from shufflefl_mq.training.model import build_global_model, create_initial_weights, decode_personal_tensors
from shufflefl_mq.training.trainer import Trainer

CLASS_WEIGHTS = torch.tensor([1.0, 16])
QUANTILES = torch.tensor([0.1, 0.9])


@pytest.fixture(autouse=True)
def seed_generators(monkeypatch):
    """Every test here is deterministic, so none has false alarms."""
    torch.manual_seed(0)
    default_rng = np.random.default_rng
    monkeypatch.setattr(np.random, "default_rng", lambda seed=0: default_rng(seed))


def weibull_loss(outputs, targets):
    """Outputs are the logs of the scale and the shape. Targets are the time and whether the event was seen."""
    log_time = targets[:, 0].log()
    log_hazard = outputs[:, 1].exp() * (log_time - outputs[:, 0])
    return (log_hazard.exp() - targets[:, 1] * (outputs[:, 1] + log_hazard - log_time)).mean()


def hurdle_loss(outputs, costs):
    """Outputs are the logit of a zero cost and the log of the amount."""
    is_zero = (costs == 0).float()
    amount_errors = (1 - is_zero) * (outputs[:, 1] - (costs + is_zero).log()).square()
    return F.binary_cross_entropy_with_logits(outputs[:, 0], is_zero) + amount_errors.mean()


def cox_loss(outputs, targets):
    is_at_risk = targets[None, :, 0] >= targets[:, None, 0]
    log_risks = (is_at_risk * outputs[:, 0].exp()).sum(1).add(1e-7).log()
    return ((log_risks - outputs[:, 0]) * targets[:, 1]).sum() / targets[:, 1].sum().clamp(min=1)


def ranking_loss(outputs, targets):
    is_above = targets[:, None] > targets[None, :]
    return (F.softplus(outputs[None, :] - outputs[:, None]) * is_above).sum() / is_above.sum().clamp(min=1)


def gaussian_loss(outputs, targets):
    return (outputs[:, 1] + (targets - outputs[:, 0]).square() / outputs[:, 1].exp()).mean() / 2


def quantile_loss(outputs, targets):
    errors = targets[:, None] - outputs
    return torch.maximum(QUANTILES * errors, (QUANTILES - 1) * errors).mean()


def ordinal_loss(outputs, ranks):
    return F.binary_cross_entropy_with_logits(outputs, (ranks[:, None] > torch.arange(2)).float())


def focal_loss(outputs, classes):
    terms = F.cross_entropy(outputs, classes, reduction="none")
    return ((1 - (-terms).exp()).square() * terms).mean()


def masked_loss(outputs, labels):
    is_known = labels >= 0
    return (F.binary_cross_entropy_with_logits(outputs, labels, reduction="none") * is_known).mean()


def make_trainer(loss, inputs, targets, *, row_count, output_count=2, **settings):
    task = Task(model=lambda: nn.Linear(inputs.shape[1], output_count), loss=loss)
    datasets = list(map(TensorDataset, inputs.split(row_count), targets.split(row_count), strict=True))
    return task, Trainer(task, datasets, TrainingSettings(**settings))


def compute_mean_gradient(loss, inputs, targets, *, row_count, output_count=2):
    """The mean over clients, after the data check."""
    task, trainer = make_trainer(loss, inputs, targets, row_count=row_count, output_count=output_count)
    trainer.validate_data()
    client_count = len(inputs) // row_count
    trained = trainer.train(create_initial_weights(task), range(client_count), [None] * client_count)
    assert trained.failures == {}
    return task, torch.tensor(trained.updates).mean(0) / TrainingSettings().personal_learning_rate


def compute_pooled_gradient(task, inputs, targets):
    model = build_global_model(task, create_initial_weights(task))
    gradients = torch.autograd.grad(task.loss(model(inputs), targets), list(model.parameters()))
    return torch.cat([gradient.flatten() for gradient in gradients])


def compute_scores(loss, outputs, targets, metric=None):
    """The model is the identity, so the inputs are the outputs."""
    width = outputs.shape[1]
    task = Task(model=lambda: nn.Linear(width, width, bias=False), loss=loss, metric=metric)
    return Evaluator(task, TensorDataset(outputs, targets)).evaluate_weights(np.eye(width, dtype=np.float32).ravel())


@pytest.mark.parametrize("row_count", [1, 3, 51])
@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(CLASS_WEIGHTS),
        partial(F.cross_entropy, weight=CLASS_WEIGHTS / 1000),
        lambda outputs, classes: F.nll_loss(outputs.log_softmax(1), classes, CLASS_WEIGHTS),
    ],
    ids=["module", "small weights", "in a function"],
)
def test_class_weights_act_as_on_pooled_rows(loss, row_count):
    inputs, classes = torch.randn(51, 3), (torch.arange(51) % 17 == 0).long()
    task, gradient = compute_mean_gradient(loss, inputs, classes, row_count=row_count)
    torch.testing.assert_close(gradient, compute_pooled_gradient(task, inputs, classes))


def test_a_weighted_l1_term_keeps_its_weights_beside_class_weights():
    def loss(outputs, classes):
        distance = F.l1_loss(outputs[:, 0], classes.float(), weight=1.0 + 9 * classes)
        return F.cross_entropy(outputs, classes, CLASS_WEIGHTS) + distance

    inputs, classes = torch.randn(17, 3), (torch.arange(17) == 0).long()
    task, gradient = compute_mean_gradient(loss, inputs, classes, row_count=17)
    torch.testing.assert_close(gradient, compute_pooled_gradient(task, inputs, classes))


@pytest.mark.parametrize(
    ("loss", "make_targets"),
    [
        (hurdle_loss, lambda: torch.randn(60).exp() * torch.randint(2, (60,))),
        (hurdle_loss, lambda: torch.randint(3, (60,)) * 40),
        (gaussian_loss, lambda: 5 * torch.randn(60)),
        (quantile_loss, lambda: 5 * torch.randn(60)),
        (ordinal_loss, lambda: torch.randint(3, (60,))),
        (focal_loss, lambda: torch.randint(2, (60,))),
        (weibull_loss, lambda: torch.stack([0.1 + 3 * torch.rand(60), torch.rand(60).round()], 1)),
        (masked_loss, lambda: torch.randint(-1, 2, (60, 2)).float()),
        (lambda outputs, targets: F.mse_loss(outputs, 10 * targets), lambda: torch.randn(60, 2)),
    ],
    ids=["hurdle", "integer costs", "gaussian", "quantile", "ordinal", "focal", "weibull", "masked", "scaled"],
)
def test_a_custom_loss_trains_and_scores_on_unmodified_targets(loss, make_targets):
    inputs, targets = torch.randn(60, 2) / 2, make_targets()
    task, gradient = compute_mean_gradient(loss, inputs, targets, row_count=5)
    torch.testing.assert_close(gradient, compute_pooled_gradient(task, inputs, targets))
    scores = compute_scores(loss, inputs, targets)
    assert scores["loss"] == pytest.approx(loss(inputs, targets).item(), rel=1e-5)
    assert list(scores) == (["accuracy", "loss"] if loss in (focal_loss, masked_loss) else ["loss"])


@pytest.mark.parametrize(
    ("function", "output_count", "target", "message"),
    [
        (F.binary_cross_entropy_with_logits, 1, 2.0, "the target 2 is not from 0 to 1"),
        (partial(F.binary_cross_entropy_with_logits, reduction="none"), 1, -1.0, "-1 is not from 0 to 1"),
        (F.poisson_nll_loss, 1, -3.0, "the target -3 is not a count"),
        (partial(F.cross_entropy, reduction="sum"), 2, 2.0, "the target 2 is not a class"),
        (focal_loss, 2, 0.5, "the target 0.5 is not a class"),
    ],
)
def test_a_torch_loss_inside_a_function_rejects_targets_outside_its_domain(function, output_count, target, message):
    _, trainer = make_trainer(
        lambda outputs, targets: 2 * function(outputs, targets),
        torch.randn(4, 3),
        torch.tensor([0, 1, target, 1]),
        row_count=4,
        output_count=output_count,
    )
    with pytest.raises(UserError, match=f"row 2: .*{message}"):
        trainer.validate_data()


@pytest.mark.parametrize("flatten", [lambda outputs: outputs.squeeze(1), lambda outputs: outputs[:, 0]])
def test_a_loss_may_flatten_a_column_of_outputs_itself(flatten):
    def loss(outputs, targets):
        return F.mse_loss(flatten(outputs), targets)

    inputs, targets = torch.randn(20, 1), torch.randn(20)
    task, gradient = compute_mean_gradient(loss, inputs, targets, row_count=5, output_count=1)
    torch.testing.assert_close(gradient, compute_pooled_gradient(task, inputs, targets))
    assert compute_scores(loss, inputs, targets)["r2"] == pytest.approx(metrics.r2_score(targets, inputs))


@pytest.mark.parametrize("missing", [-1, -100, math.nan])
@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_masked_labels_are_scored_one_label_at_a_time(missing, smoothing):
    def loss(outputs, labels):
        is_known = labels >= 0
        smoothed = labels.where(is_known, 0) * (1 - smoothing) + smoothing / 2
        return F.binary_cross_entropy_with_logits(outputs, smoothed, is_known.float())

    outputs = torch.tensor([-3.0, -1, 1, 3]) + 0.3 * torch.randn(1200, 4)
    labels, is_known = outputs.sigmoid().bernoulli(), torch.rand(1200, 4) > 0.1
    is_known[:600] = True  # One batch has no masked label.
    functions = metrics.roc_auc_score, metrics.average_precision_score
    macro_f1 = partial(metrics.f1_score, average="macro", zero_division=0)
    scores = compute_scores(loss, outputs, labels.where(is_known, missing), ["auc", *functions, macro_f1])
    columns = [(labels[rows, index], outputs[rows, index]) for index, rows in enumerate(is_known.T)]
    for function in functions:
        assert scores[function.__name__] == pytest.approx(np.mean([function(*column) for column in columns]))
    assert scores["auc"] == scores["roc_auc_score"] < 0.65
    f1_scores = [metrics.f1_score(y_true, logits > 0, zero_division=0) for y_true, logits in columns]
    assert scores["f1_score"] == pytest.approx(np.mean(f1_scores))


@pytest.mark.parametrize(
    ("loss", "mean_loss"),
    [
        (nn.CrossEntropyLoss(reduction="sum"), F.cross_entropy),
        (lambda outputs, classes: F.cross_entropy(outputs, classes, reduction="none").sum(), F.cross_entropy),
        (nn.CrossEntropyLoss(CLASS_WEIGHTS), nn.CrossEntropyLoss(CLASS_WEIGHTS)),
    ],
    ids=["sum", "sum in a function", "class weights"],
)
def test_the_scored_loss_does_not_depend_on_the_batches(loss, mean_loss):
    outputs, classes = 1 + torch.randn(1100, 2) * torch.tensor([3, 1]), (torch.arange(1100) < 90).long()
    assert compute_scores(loss, outputs, classes)["loss"] == pytest.approx(mean_loss(outputs, classes).item())


def test_what_is_inferred_for_one_shape_does_not_depend_on_earlier_batches():
    def next_token_loss(logits, tokens):
        return F.cross_entropy(logits[:, :-1].transpose(1, 2), tokens[:, 1:])

    def infer_semantics(loss, length):
        return loss.infer_semantics(torch.zeros(2, length, 5), torch.zeros(2, length).long())[0], loss.dispersion

    used, fresh = Loss(next_token_loss, "cpu"), Loss(next_token_loss, "cpu")
    assert infer_semantics(used, 1)[0].task_type == "unknown"
    assert infer_semantics(used, 4) == infer_semantics(fresh, 4)
    assert infer_semantics(used, 4)[0].task_type == "multiclass"


@pytest.mark.parametrize("error", [MemoryError(), torch.OutOfMemoryError("CUDA out of memory")])
@pytest.mark.parametrize("method", ["validate_data", "exclude_invalid_clients"])
@pytest.mark.parametrize("source", ["features", "loss"])
def test_running_out_of_memory_in_the_data_check_is_not_bad_data(error, method, source):
    errors = [error]

    def raise_once(name, value):
        if name == source and errors:
            raise errors.pop()
        return value

    task = Task(
        model=lambda: nn.Linear(3, 2),
        features=partial(raise_once, "features"),
        loss=lambda outputs, classes: raise_once("loss", F.cross_entropy(outputs, classes)),
    )
    trainer = Trainer(task, [TensorDataset(torch.randn(2, 3), torch.arange(2))], TrainingSettings())
    with pytest.raises(MemoryError):
        getattr(trainer, method)()
    assert trainer.exclude_invalid_clients() == []
    assert trainer.train(create_initial_weights(task), [0], [None]).failures == {}


def draw_survival_targets(row_count):
    return torch.stack([torch.rand(row_count), (torch.arange(row_count) % 3 > 0).float()], 1)


@pytest.mark.parametrize(
    ("loss", "make_targets"),
    [
        (cox_loss, draw_survival_targets),
        (lambda outputs, targets: cox_loss(outputs, targets) / targets[:, 1].mean(), draw_survival_targets),
        (ranking_loss, torch.randn),
    ],
    ids=["cox", "cox that is NaN without an event", "ranking"],
)
def test_a_loss_that_compares_rows_is_rejected_when_every_batch_has_one_row(loss, make_targets):
    make = partial(make_trainer, loss, torch.randn(13, 3), make_targets(13), output_count=1)
    with pytest.raises(UserError, match=r"compares the rows of a batch.*every client has one row"):
        make(row_count=1)[1].validate_data()
    with pytest.raises(UserError, match="batch_size is 1"):
        make(row_count=4, batch_size=1)[1].exclude_invalid_clients()
    make(row_count=4)[1].validate_row_counts()  # Only the last client has one row.


def test_a_deployed_client_with_one_row_logs_that_the_loss_has_no_gradient_and_goes_on(caplog):
    _, trainer = make_trainer(cox_loss, torch.randn(1, 3), torch.ones(1, 2), row_count=1, output_count=1)
    assert trainer.exclude_invalid_clients() == []
    assert "every client has one row" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(("clients", "training"), [(40, {}), (10, {"batch_size": 1})])
def test_a_simulation_rejects_cox_with_one_row_a_batch_before_any_round(clients, training):
    data, rounds = TensorDataset(torch.randn(40, 3), draw_survival_targets(40)), []
    task = Task(model=lambda: nn.Linear(3, 1), loss=cox_loss, data=data, test=data, defaults={"training": training})
    with pytest.raises(UserError, match="compares the rows of a batch"):
        simulate(task, clients=clients, on_round=rounds.append)
    assert rounds == []


def draw_survival_times(inputs, effects):
    """Most rows are censored at about the same time."""
    times = (1.5 - inputs[..., 0] + effects).exp() * torch.empty(inputs.shape[:-1]).exponential_()
    ends = 1.2 + 0.2 * torch.rand_like(times)
    return torch.stack([times.minimum(ends), (times < ends).float()], -1)


def draw_amounts(inputs, effects):
    return inputs[..., 0] + effects + torch.randn(inputs.shape[:-1])


def draw_rare_classes(inputs, effects):
    return (effects - 2.8).expand(inputs.shape[:-1]).sigmoid().bernoulli().long()


def compute_test_losses(loss, draw_targets, *, row_count, spread, client_count=100):
    """The mean losses of the global and the personal models on 300 new rows of each client. One input has outliers."""
    inputs = torch.randn(client_count, row_count + 300, 3)
    inputs[..., 2] = inputs[..., 2].mul(1.2).exp().clamp(max=60) / 3 - 0.7
    targets = draw_targets(inputs, spread * torch.randn(client_count, 1))
    model = nn.Linear(3, 2)
    nn.init.zeros_(model.weight)
    optimiser = torch.optim.LBFGS(model.parameters(), max_iter=30, line_search_fn="strong_wolfe")

    def compute_pooled_loss():
        optimiser.zero_grad()
        value = loss(model(inputs[:, -100:].flatten(0, 1)), targets[:, -100:].flatten(0, 1))
        value.backward()
        return value

    optimiser.step(compute_pooled_loss)
    training = (tensor[:, :row_count].flatten(0, 1) for tensor in (inputs, targets))
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    states = make_trainer(loss, *training, row_count=row_count)[1].personalise(
        weights, range(client_count), [None] * client_count
    )
    inputs, targets = inputs[:, row_count:], targets[:, row_count:].flatten(0, 1)
    personal = [F.linear(rows, **decode_personal_tensors(state)) for rows, state in zip(inputs, states, strict=True)]
    return loss(model(inputs.flatten(0, 1)), targets).item(), loss(torch.cat(personal), targets).item()


PERSONAL_CASES = {
    "weibull": (weibull_loss, draw_survival_times),
    "gaussian": (gaussian_loss, draw_amounts),
    "quantile": (quantile_loss, draw_amounts),
    "class weights": (nn.CrossEntropyLoss(CLASS_WEIGHTS), draw_rare_classes),
    "sum": (lambda outputs, targets: len(targets) * gaussian_loss(outputs, targets), draw_amounts),
}


@pytest.mark.slow
@pytest.mark.parametrize("row_count", [5, 15])
@pytest.mark.parametrize("name", PERSONAL_CASES)
def test_personal_models_of_clients_that_are_alike_lose_almost_nothing(name, row_count):
    global_loss, personal_loss = compute_test_losses(*PERSONAL_CASES[name], row_count=row_count, spread=0)
    assert personal_loss < 1.02 * global_loss


@pytest.mark.slow
@pytest.mark.parametrize("name", PERSONAL_CASES)
def test_personal_models_of_clients_that_differ_gain(name):
    global_loss, personal_loss = compute_test_losses(*PERSONAL_CASES[name], row_count=60, spread=2, client_count=30)
    assert personal_loss < 0.9 * global_loss
