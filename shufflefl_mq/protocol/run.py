"""The public description of a run, which every party holds and every message is bound to."""

import hashlib
import json
import math
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    FiniteFloat,
    ModelWrapValidatorHandler,
    StrictBool,
    StrictFloat,
    StrictInt,
    model_validator,
)

from shufflefl_mq.privacy.policy import Policy
from shufflefl_mq.protocol.keys import are_keys_distinct, is_public_key
from shufflefl_mq.protocol.layout import Layout, count_parameters
from shufflefl_mq.protocol.roles import WORKERS, Role
from shufflefl_mq.protocol.settings import OptimiserSettings, TrainingSettings
from shufflefl_mq.protocol.table_schema import Table
from shufflefl_mq.schema import Schema

WIRE_VERSION = 3
"""The version of new runs. A run keeps the version that it was created with."""
MAX_ROUNDS = 100_000
MAX_CLIENTS = 100_000_000
_MIN_OUTAGE_SECONDS = 20.0

RoundCount = Annotated[StrictInt, Field(ge=1, le=MAX_ROUNDS)]
ClientCount = Annotated[StrictInt, Field(ge=1, le=MAX_CLIENTS)]
Seconds = Annotated[StrictFloat, Field(ge=0, le=30 * 86_400)]
OfflineSeconds = Annotated[StrictFloat, Field(ge=0, allow_inf_nan=False)]
Staleness = Annotated[StrictInt, Field(ge=0, le=MAX_ROUNDS)]


def _validate_key(text: str) -> str:
    if not is_public_key(bytes.fromhex(text)):
        raise ValueError("is not a public key; copy it again")
    return text


PublicKey = Annotated[str, Field(pattern="^[0-9a-f]{64}$"), AfterValidator(_validate_key)]


class Pacing(Schema):
    """When clients report, and when a round closes."""

    round_seconds: Seconds
    deadline_seconds: Seconds
    min_reports: ClientCount
    max_staleness: Staleness
    offline_seconds: OfflineSeconds | None = None
    """How long a run waits for offline clients once the others' budgets are spent. Without it, there is no limit."""


class Run(Schema):
    """All that the parties of a run agree on. Its digest is that of its keys as they were written.

    A key that a later release adds is absent from older runs, so its default must be what they did without it.
    """

    name: Annotated[str, Field(pattern="^[0-9a-f]{12}$")]
    wire_version: Annotated[StrictInt, Field(ge=1, le=WIRE_VERSION)] = 1
    rounds: RoundCount
    population: ClientCount
    shuffler: PublicKey
    coshuffler: PublicKey | None = None
    analyzer: PublicKey
    policy: Policy
    pacing: Pacing
    training: TrainingSettings
    optimiser: OptimiserSettings
    layout: Layout
    frozen: Annotated[tuple[FiniteFloat, ...], Field(min_length=16, max_length=16)] | None = None
    """A sketch of the weights that never travel. Without it they are not checked."""
    table: Table | None = None
    """With it, a client needs no code."""
    statistics_rounds: Annotated[StrictInt, Field(ge=0, le=64)] = 0
    """The rounds before training, which `rounds` does not count."""
    evaluation: StrictBool = False
    """Whether a round after training scores the last model. Each client keeps one report for it."""
    metrics: Annotated[tuple[Literal["accuracy", "auc", "r2", "loss", "perplexity"], ...], Field(max_length=5)] = ()
    """The task's named metrics. Without any, the evaluation uses the default for the task's loss."""

    _text: str

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parse a run from its canonical JSON."""
        return cls.model_validate(json.loads(text))

    @model_validator(mode="wrap")
    @classmethod
    def _store_text(cls, values: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(values, Mapping):
            return validate(values)
        text = json.dumps(_to_json_value(values), sort_keys=True, separators=(",", ":"), default=repr)
        run = validate(json.loads(text))
        run._text = text
        return run

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if self.policy.trusted_shuffler != (self.coshuffler is None):
            raise ValueError("a run has either a co-shuffler or a trusted shuffler")
        if self.wire_version == 1 and (self.coshuffler or self.policy.cover or self.policy.gauges):
            raise ValueError("wire version 1 has no co-shuffler, no cover and no gauges")
        if self.wire_version < 3 and self.policy.max_bias:
            raise ValueError(f"max_bias: needs wire_version 3; got {self.wire_version}")
        if (self.statistics_rounds or self.evaluation) and (self.wire_version < 3 or not self.policy.gauges):
            raise ValueError('statistics_rounds, evaluation: need wire_version 3 and mechanism = "bits"')
        if not are_keys_distinct(list(map(self.get_public_key, self.workers))):
            raise ValueError("the workers must all have different keys")
        if count_parameters(self.layout) != self.policy.dimensions:
            raise ValueError(f"layout must hold the policy's {self.policy.dimensions} values")
        if not self.pacing.min_reports <= self.policy.cohort <= self.population:
            raise ValueError("min_reports must not exceed the cohort, nor the cohort the population")
        return self

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        return self.model_validate(json.loads(self.text) | dict(update or {}))

    @property
    def text(self) -> str:
        """Return the canonical JSON."""
        return self._text

    @cached_property
    def digest(self) -> bytes:
        """Return the SHA-256 hash of `text`, which binds every message to this run."""
        return hashlib.sha256(self.text.encode()).digest()

    @property
    def workers(self) -> tuple[Role, ...]:
        """Return the worker roles that have a key in this run."""
        return tuple(role for role in WORKERS if getattr(self, role))

    def get_public_key(self, worker: Role) -> bytes:
        """Return the Ed25519 public key of `worker`."""
        return bytes.fromhex(getattr(self, worker))

    @property
    def max_version(self) -> int:
        """Return the highest model version. An evaluation adds one, and the closing model of `finish` another."""
        return self.statistics_rounds + self.rounds + 2 * self.evaluation

    @property
    def reports_before_evaluation(self) -> int:
        """Return the number of reports that a client may spend on statistics and training."""
        return self.policy.reports - self.evaluation

    @property
    def report_interval_seconds(self) -> float:
        """Return the time between one client's reports at which a cohort reports in each `round_seconds`."""
        return self.pacing.round_seconds * self.population / self.policy.cohort

    @property
    def outage_seconds(self) -> float:
        """Return the gap in clients' resends that restarts `offline_seconds`: at least twice their usual interval."""
        pacing = self.pacing
        min_seconds = max(2 * self.report_interval_seconds, 4 * pacing.deadline_seconds, _MIN_OUTAGE_SECONDS)
        return max((pacing.offline_seconds or math.inf) / 4, min_seconds)


def _to_json_value(value: Any) -> Any:
    """Convert a `Schema` with all of its keys, and drop None, since TOML has no null."""
    if isinstance(value, Schema):
        return value.model_dump(mode="json", exclude_none=True)
    if isinstance(value, Mapping):
        return {key: _to_json_value(inner) for key, inner in value.items() if inner is not None}
    return list(map(_to_json_value, value)) if isinstance(value, list | tuple) else value
