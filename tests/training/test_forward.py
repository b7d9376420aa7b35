"""Models and samples as people write them. Each must give the gradient that plain torch gives."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset

from shufflefl_mq import Task, UserError, dirichlet
from shufflefl_mq.evaluation.client_scores import evaluate_run
from shufflefl_mq.evaluation.population import create_population
from shufflefl_mq.protocol.settings import TrainingSettings
from shufflefl_mq.training.gradients.loss import Loss
from shufflefl_mq.training.model import build_model, create_initial_weights
from shufflefl_mq.training.trainer import Trainer

RANDOM = torch.Generator().manual_seed(0)
X, WORDS = torch.randn(12, 4, generator=RANDOM), torch.randint(1, 9, (12, 3), generator=RANDOM)
Y, PIXELS = torch.arange(12) % 3, (X.abs() * 50).to(torch.uint8)
TEXTS = [words[: 1 + row % 3] for row, words in enumerate(WORDS)]
WEIGHTS = torch.tensor([1, 2, 5], dtype=torch.float64)


class TwoInputModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.numbers, self.words = nn.Linear(4, 3), nn.Embedding(9, 3, padding_idx=0)

    def forward(self, x, words):
        return self.numbers(x) + self.words(words).sum(1)


class WithLogits(TwoInputModel):
    def forward(self, x, words):
        return SimpleNamespace(logits=super().forward(x, words))


def create_linear():
    return nn.Linear(4, 3)


def create_tagger(classes=5, **options):
    return lambda: nn.Sequential(nn.Embedding(9, 4, **options), nn.Linear(4, classes))


def collate_padded(rows):
    xs, texts, labels = zip(*rows, strict=True)
    return {"x": torch.stack(xs), "words": pad_sequence(texts, batch_first=True), "labels": torch.stack(labels)}


def collate_offsets(rows):
    texts, labels = zip(*rows, strict=True)
    starts = torch.tensor([0, *map(len, texts[:-1])]).cumsum(0)
    return torch.cat(texts), starts, torch.stack(labels)


def zip_columns(*columns):
    return list(zip(*columns, strict=True))


def bind_loss(*inputs, targets=Y, weight=None):
    return lambda model: F.cross_entropy(getattr(out := model(*inputs), "logits", out), targets, weight)


def compute_sequence_loss(model):
    return F.cross_entropy(model(WORDS).transpose(1, 2), WORDS % 3)


weighted_loss = bind_loss(X, weight=WEIGHTS.float())
CASES = {
    "a tuple": (TwoInputModel, zip_columns(zip_columns(X, WORDS), Y), bind_loss(X, WORDS), {}),
    "three tensors": (TwoInputModel, TensorDataset(X, WORDS, Y), bind_loss(X, WORDS), {}),
    "a dict": (
        TwoInputModel,
        [({"words": w, "x": x}, y) for x, w, y in zip_columns(X, WORDS, Y)],
        bind_loss(X, WORDS),
        {},
    ),
    "rows of lists": (
        WithLogits,
        [
            {"x": x, "words": w, "text": "a", "labels": y}
            for x, w, y in zip_columns(X.tolist(), WORDS.tolist(), Y.tolist())
        ],
        bind_loss(X, WORDS),
        {},
    ),
    "padding": (
        TwoInputModel,
        zip_columns(X, TEXTS, Y),
        bind_loss(X, pad_sequence(TEXTS, batch_first=True)),
        {"collate": collate_padded},
    ),
    "offsets": (
        lambda: nn.EmbeddingBag(9, 3),
        zip_columns(TEXTS, Y),
        bind_loss(*collate_offsets(zip_columns(TEXTS, Y))[:2]),
        {"collate": collate_offsets},
    ),
    "uint8 pixels": (create_linear, TensorDataset(PIXELS, Y), bind_loss(PIXELS.float()), {}),
    "int64 counts": (create_linear, TensorDataset(PIXELS.long(), Y), bind_loss(PIXELS.float()), {}),
    "uint8 words": (TwoInputModel, TensorDataset(X, WORDS.byte(), Y), bind_loss(X, WORDS), {}),
    "float labels": (create_linear, TensorDataset(X, Y.double()), bind_loss(X), {}),
    "a column of labels": (create_linear, TensorDataset(X, Y[:, None]), bind_loss(X), {}),
    "float64 weights": (create_linear, TensorDataset(X, Y), weighted_loss, {"loss": nn.CrossEntropyLoss(WEIGHTS)}),
    "float64 weights in a function": (
        create_linear,
        TensorDataset(X, Y),
        weighted_loss,
        {"loss": lambda outputs, targets: F.cross_entropy(outputs, targets, WEIGHTS)},
    ),
    "classes last": (create_tagger(), TensorDataset(WORDS, WORDS % 3), compute_sequence_loss, {}),
    "as many classes as positions": (create_tagger(3), TensorDataset(WORDS, WORDS % 3), compute_sequence_loss, {}),
    "a sparse embedding": (create_tagger(sparse=True), TensorDataset(WORDS, WORDS % 3), compute_sequence_loss, {}),
}


@pytest.mark.parametrize(("model", "data", "plain_loss", "options"), CASES.values(), ids=CASES)
def test_gradient_and_score_match_plain_torch(model, data, plain_loss, options):
    task = Task(**{"model": model, "loss": nn.CrossEntropyLoss(), "data": data, "test": data} | options)
    plain, weights = build_model(task), create_initial_weights(task)
    loss = plain_loss(plain)
    expected = torch.cat(
        [gradient.to_dense().flatten() for gradient in torch.autograd.grad(loss, list(plain.parameters()))]
    )
    if plain_loss is weighted_loss:  # A client divides by its row count and the weights' harmonic mean.
        expected *= (WEIGHTS[Y].mean() * WEIGHTS.reciprocal().mean()).item()
    trainer = Trainer(task, [data, data], TrainingSettings())
    for clients in [0], [0, 1]:
        updates = trainer.train(weights, clients, [None] * len(clients)).updates
        np.testing.assert_allclose(updates[-1], 0.1 * expected, atol=1e-5)

    settings = TrainingSettings(final_steps=2, alone_steps=2)
    population = create_population(task, 2, seed=0)
    states = Trainer(task, population.datasets, settings).personalise(weights, [0, 1], [None, None])
    assert all(states)
    scores = evaluate_run(task, population, settings, weights, states.__getitem__)
    assert scores.metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert np.isfinite([scores.personal_by_client, scores.local_only_by_client]).all()


def test_dirichlet_reads_the_labels_of_samples_of_different_lengths():
    task = Task(
        model=TwoInputModel,
        loss=F.cross_entropy,
        data=zip_columns(X, TEXTS, Y),
        collate=collate_padded,
        partition=dirichlet(1),
    )
    assert create_population(task, 2, seed=0).class_proportions.probabilities.shape == (2, 3)


@pytest.mark.slow
def test_a_weighted_loss_is_copied_to_the_device():
    user_loss = nn.CrossEntropyLoss(torch.ones(3))
    outputs = torch.ones(2, 3, device="meta")
    assert Loss(user_loss, "meta")(outputs, torch.ones(2, dtype=torch.long, device="meta")).is_meta
    assert user_loss.weight.is_cpu


def test_unshifted_language_model_labels_are_rejected_with_a_hint():
    class Generating(nn.Embedding):
        can_generate = staticmethod(lambda: True)

        def forward(self, input_ids):
            return {"logits": super().forward(input_ids)}

    def validate_with_loss(loss):
        data = [{"input_ids": words, "labels": words} for words in WORDS]
        Trainer(Task(model=lambda: Generating(9, 9), loss=loss), [data], TrainingSettings()).validate_data()

    validate_with_loss(lambda logits, labels: F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:]))
    with pytest.raises(UserError, match="shift them in the loss"):
        validate_with_loss(F.cross_entropy)
