"""The workloads of both simulators: seven models, and 200 clients of unequal sizes."""

import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

CLIENT_COUNT = 200
SAMPLE_COUNTS = (
    np.random.default_rng(0).lognormal(np.log(12), 1, CLIENT_COUNT).round().clip(1, 256).astype(int).tolist()
)
"""Lognormal, with a median of 12. A client's samples are one batch on both sides."""

_VOCABULARY_SIZE, _SEQUENCE_LENGTH, _FILM_COUNT = 200, 10, 500


class Workload(NamedTuple):
    model: Callable[[], nn.Module]
    inputs: Callable[[int], Tensor]
    targets: Callable[[int], Tensor]
    loss: Callable[[Tensor, Tensor], Tensor] = functional.cross_entropy

    def generate_samples(self, count: int) -> tuple[Tensor, Tensor]:
        return self.inputs(count), self.targets(count)


class NextWord(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.lstm = nn.Embedding(_VOCABULARY_SIZE, 16), nn.LSTM(16, 32, batch_first=True)
        self.head = nn.Linear(32, _VOCABULARY_SIZE)

    def forward(self, words: Tensor) -> Tensor:
        return self.head(self.lstm(self.words(words))[0][:, -1])


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(_VOCABULARY_SIZE, 32), nn.Linear(32, 4)
        self.layer = nn.TransformerEncoderLayer(32, nhead=2, dim_feedforward=64, batch_first=True)

    def forward(self, words: Tensor) -> Tensor:
        return self.head(self.layer(self.words(words)).mean(1))


class Recommender(nn.Module):
    """The rating of a film, from the five before it."""

    def __init__(self) -> None:
        super().__init__()
        self.films, self.projection = nn.Embedding(_FILM_COUNT, 16), nn.Linear(16, 16)

    def forward(self, films: Tensor) -> Tensor:
        vectors = self.films(films)
        return (self.projection(vectors[:, 1:].mean(1)) * vectors[:, 0]).sum(1)


class LoraClassifier(nn.Module):
    """DistilBERT with rank-8 adapters and a trained head. Random weights take as long as pretrained ones."""

    def __init__(self) -> None:
        import peft
        import transformers

        super().__init__()
        base = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig())
        lora = peft.LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["q_lin", "v_lin"])
        self.model = peft.get_peft_model(base, lora)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(input_ids=tokens).logits


def _make_mlp_factory(*widths: int) -> Callable[[], nn.Module]:
    return lambda: nn.Sequential(nn.Linear(*widths[:2]), nn.ReLU(), nn.Linear(*widths[1:]))


def _build_cnn() -> nn.Module:
    layers = nn.Conv2d(1, 8, 5, stride=2), nn.ReLU(), nn.Conv2d(8, 16, 3, stride=2), nn.ReLU()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * 5 * 5, 10))


def _make_normal_sampler(*shape: int) -> Callable[[int], Tensor]:
    return lambda count: torch.randn(count, *shape)


def _make_integer_sampler(value_count: int, *shape: int) -> Callable[[int], Tensor]:
    return lambda count: torch.randint(value_count, (count, *shape))


WORKLOADS = {
    "tabular": Workload(_make_mlp_factory(20, 32, 2), _make_normal_sampler(20), _make_integer_sampler(2)),
    "cnn": Workload(_build_cnn, _make_normal_sampler(1, 28, 28), _make_integer_sampler(10)),
    "lstm": Workload(
        NextWord, _make_integer_sampler(_VOCABULARY_SIZE, _SEQUENCE_LENGTH), _make_integer_sampler(_VOCABULARY_SIZE)
    ),
    "mlp": Workload(_make_mlp_factory(784, 64, 10), _make_normal_sampler(784), _make_integer_sampler(10)),
    "transformer": Workload(
        Transformer, _make_integer_sampler(_VOCABULARY_SIZE, _SEQUENCE_LENGTH), _make_integer_sampler(4)
    ),
    "recommender": Workload(
        Recommender,
        _make_integer_sampler(_FILM_COUNT, 6),
        _make_normal_sampler(),
        lambda outputs, targets: ((outputs - targets) ** 2).mean(),
    ),
    "lora": Workload(LoraClassifier, _make_integer_sampler(30_000, 32), _make_integer_sampler(2)),
}


def use_one_core() -> None:
    """Pin the process to one core, so that neither simulator benefits from extra threads."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
