"""The `[training]` and `[optimiser]` tables of a run file. They travel in invitations and name no code."""

from typing import Literal, Self

from pydantic import ConfigDict, Field, model_validator

from shufflefl_mq.schema import Schema


class TrainingSettings(Schema):
    """How a client trains: a warm start, then pFedMe (Dinh, Tran and Nguyen, 2020)."""

    model_config = ConfigDict(strict=True)

    warm_start: float = Field(default=0.0, ge=0, le=1)
    """The fraction of its previous update that a client applies to the global model first. Above 0, it is stored."""
    local_rounds: int = Field(default=1, ge=1, le=10_000)
    """pFedMe's R: the steps that the client's copy of the global model takes toward its personal model."""
    inner_steps: int = Field(default=1, ge=1, le=10_000)
    """pFedMe's K: the gradient steps of the personal model in each local round."""
    personal_learning_rate: float = Field(default=0.1, gt=0, le=1e6)
    """The learning rate of the personal model. Its product with `lam` must be at most 2."""
    local_learning_rate: float = Field(default=1.0, gt=0, le=1e6)
    """The learning rate of the client's copy of the global model. Its product with `lam` must be at most 2."""
    lam: float = Field(default=1.0, gt=0, le=1e6)
    """The weight of the proximal term between the personal model and the client's copy of the global model."""
    batch_size: int = Field(default=256, ge=1, le=1_000_000)
    """The samples in a local round or a fine-tuning step. A client with no more than this uses all of its samples."""

    final_steps: int = Field(default=20, ge=0, le=100_000)
    """The maximum number of fine-tuning steps, which produce the personal model that a client keeps."""
    final_learning_rate: float | None = Field(default=None, gt=0, le=1e6)
    """The fine-tuning learning rate. By default each client tunes it; with only `final_lam` set, it is 0.05."""
    final_lam: float | None = Field(default=None, ge=0, le=1e6)
    """The proximal weight in fine-tuning. By default each client tunes it; with `final_learning_rate` set, 0.1."""

    alone_steps: int = Field(default=50, ge=0, le=100_000)
    """The training steps of the local-only baseline, in simulations only. 0 skips the baseline."""
    alone_learning_rate: float | None = Field(default=None, gt=0, le=1e6)
    """The learning rate of the local-only baseline. By default each client tunes it."""

    @property
    def effective_learning_rate(self) -> float:
        """Return the ratio of a client's update to its gradient, to first order."""
        rate = self.personal_learning_rate * self.local_learning_rate * self.lam
        return rate * self.local_rounds * (1 + self.inner_steps) / 2

    @property
    def fine_tune_parameters(self) -> tuple[float, float] | None:
        """Return the fine-tuning learning rate and proximal weight, or None if neither is set."""
        if self.final_learning_rate is None and self.final_lam is None:
            return None
        return self.final_learning_rate or 0.05, 0.1 if self.final_lam is None else self.final_lam

    @property
    def local_only_parameters(self) -> tuple[float, float] | None:
        """Return the baseline's learning rate and proximal weight, or None if each client tunes them."""
        return None if self.alone_learning_rate is None else (self.alone_learning_rate, 0.0)

    @model_validator(mode="after")
    def _validate_proximal_stability(self) -> Self:
        for names, (rate, lam) in {
            "personal_learning_rate * lam": (self.personal_learning_rate, self.lam),
            "local_learning_rate * lam": (self.local_learning_rate, self.lam),
            "final_learning_rate * final_lam": self.fine_tune_parameters or (0, 0),
        }.items():
            if rate * lam > 2:
                raise ValueError(f"{names} must be at most 2 or training diverges; got {rate * lam:g}")
        return self


class OptimiserSettings(Schema):
    """How the analyzer turns a round's mean update into the next global model."""

    model_config = ConfigDict(strict=True)

    name: Literal["momentum", "adam"] = "momentum"
    """The server optimiser: SGD with momentum, or Adam, which scales each value by its own recent magnitude."""
    learning_rate: float | None = Field(default=None, gt=0, le=1e6)
    """With `normalise` or Adam, about the L2 norm that a round adds to the velocity. By default it is tuned."""
    momentum: float = Field(default=0.8, ge=0, lt=1)
    """The fraction of the velocity that carries over to the next round."""
    normalise: bool = True
    """Divide updates by their recent norm, so that steps do not depend on `clip`. Adam always does, per value."""
    average_last: float = Field(default=0.25, ge=0, le=1)
    """The final model is the mean of the models of this last fraction of the rounds. 0 keeps the last model."""
