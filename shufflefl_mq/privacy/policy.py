"""The privacy settings of a run file, and the policy that every party of the run then holds."""

from collections.abc import Mapping
from itertools import pairwise
from numbers import Real
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, StrictBool, StrictFloat, StrictInt, model_validator

from shufflefl_mq.schema import Schema

LEVEL_NAMES = ("A", "B", "C")
MAX_DIMENSIONS = 200_000_000
MAX_COHORT = 1_000_000
MAX_ROWS = 1_000_000
"""One byte of every row must fit in one message."""
MAX_REPORTS = 100_000
MAX_BATCH_BYTES = 2**31
AUX_STATISTIC_COUNT = 85
MIN_SKETCH_LENGTH = 256
MAX_BIASES = (1 / 8, 1 / 4, 3 / 8)
"""The values that a policy's `max_bias` may have. The first applies to a policy without the key."""
DEFAULT_CLIP_NORM = 0.01
"""For runs that cannot tune it. It is below most updates' norm, so most clients use their whole signal."""

Dimensions = Annotated[StrictInt, Field(ge=1, le=MAX_DIMENSIONS)]
CohortSize = Annotated[StrictInt, Field(ge=1, le=MAX_COHORT)]
DummyCount = Annotated[StrictInt, Field(ge=0, le=MAX_ROWS - 1)]
ReportCount = Annotated[StrictInt, Field(ge=1, le=MAX_REPORTS)]
_ColludingCount = Annotated[StrictInt, Field(ge=0, le=10**9)] | Literal["all"]
_SketchLength = Annotated[StrictInt, Field(ge=MIN_SKETCH_LENGTH, le=MAX_DIMENSIONS)]
_PaddedLength = Annotated[StrictInt, Field(ge=8, le=5 * MAX_DIMENSIONS)]

_DEFAULT_LEVELS = {"bits": ("epsilon", (2.0, 4.0, 8.0)), "laplace": ("per_value_epsilon", (0.1, 0.5, 1.0))}
_REQUIRED_BITS_KEYS = ("epsilon", "padded_dimensions", "block_length", "rotation_seed")
_MECHANISM_KEYS = {
    "bits": (*_REQUIRED_BITS_KEYS, "max_bias", "sketch_length"),
    "laplace": ("per_value_epsilon", "top_b", "top_share", "fill"),
}


def get_max_padded_length(dimensions: int) -> int:
    """Return the row length at which padding stops, and signals are capped instead."""
    return max(4 * dimensions, 8192)


def _require_increasing_levels(low: float, high: float) -> BeforeValidator:
    def validate(value: Any) -> tuple[float, ...]:
        levels = value if isinstance(value, list | tuple) else [value]
        are_numbers = all(isinstance(level, Real) and not isinstance(level, bool) for level in levels)
        if not (are_numbers and 1 <= len(levels) <= len(LEVEL_NAMES) and all(low <= x <= high for x in levels)):
            raise ValueError(f"must be one to three increasing numbers, each from {low:g} to {high:g}")
        for (name, level), (next_name, next_level) in pairwise(zip(LEVEL_NAMES, levels, strict=False)):
            if next_level <= level:
                raise ValueError(f"levels must increase, but {next_name} ({next_level}) is not above {name} ({level})")
        return tuple(map(float, levels))

    return BeforeValidator(validate)


class _SharedKeys(Schema):
    """The keys that a run file and a policy share."""

    mechanism: Literal["bits", "laplace"] = "bits"
    """The local randomiser: one biased bit per rotated value, or Clip-Laplace, which needs a trusted shuffler."""
    epsilon: Annotated[tuple[float, ...], _require_increasing_levels(0.05, 1e6)] | None = None
    """For `bits`: one to three increasing whole-run budgets (levels A, B, C), 0.05 to 1e6. Default [2, 4, 8]."""
    per_value_epsilon: Annotated[tuple[float, ...], _require_increasing_levels(0.001, 16)] | None = None
    """For `laplace`: one to three increasing levels per value and report, 0.001 to 16. Default [0.1, 0.5, 1]."""
    delta: Annotated[StrictFloat, Field(ge=1e-12, le=0.01)] = 1e-5
    """The delta of every whole-run (epsilon, delta) guarantee."""
    clip: Annotated[StrictFloat, Field(ge=1e-9, le=1e9)] | None = None
    """The bound on an update's L2 norm, by default tuned; under `laplace`, on each value, by default 0.01."""
    colluding: _ColludingCount = "all"
    """How many other clients may reveal their rows to the adversary, or "all". `init` raises it to the largest site."""
    sample: CohortSize | None = None
    """The rows that the analyzer aggregates, out of `cohort + cover`. The default is all of them."""
    release_epsilon: Annotated[StrictFloat, Field(ge=0.05, le=1e9)] | None = None
    """A whole-run epsilon against readers of the models, met by central noise at the analyzer. Off by default."""
    top_b: Dimensions | None = None
    """For `laplace`: how many of its largest noisy values a report keeps. The default is all of them."""
    fill: Annotated[StrictFloat, Field(ge=-1, le=1)] | None = None
    """For `laplace`: the value that replaces those that `top_b` drops, as a multiple of `clip`. The default is 0."""
    batch_form: Literal["auto", "rows", "counts"] = "auto"
    """What a trusted shuffler forwards: permuted rows, each column's counts, or whichever suits the batch's size."""

    @property
    def needs_one_shuffler(self) -> bool:
        """Test whether secret sharing is impossible: XOR breaks the range of `laplace`, and shares have no counts."""
        return self.mechanism == "laplace" or self.batch_form == "counts"

    def count_colluding_rows(self, cohort_size: int) -> int:
        """Return the maximum number of other clients' rows in a batch that the adversary may know."""
        return cohort_size - 1 if self.colluding == "all" else min(self.colluding, cohort_size - 1)

    @model_validator(mode="after")
    def _validate_mechanism_keys(self) -> Self:
        other = "laplace" if self.mechanism == "bits" else "bits"
        if invalid_keys := [key for key in _MECHANISM_KEYS[other] if getattr(self, key, None) is not None]:
            levels_key, _ = _DEFAULT_LEVELS[self.mechanism]
            raise ValueError(
                f'{", ".join(invalid_keys)}: only for mechanism = "{other}"; '
                f'"{self.mechanism}" takes its levels from {levels_key}'
            )
        return self


class PrivacySettings(_SharedKeys):
    """The `[privacy]` table of a run file."""

    reports: ReportCount | None = None
    """The maximum number of reports per client, one of which it keeps for the evaluation. The default is that one
    plus `min(n, ceil(1.5 * n * cohort / clients))`, for `n` statistics and training rounds."""
    top_share: Annotated[StrictFloat, Field(ge=1e-9, le=1)] | None = None
    """For `laplace`: `top_b` as a fraction of the model's size."""
    cover: DummyCount | None = None
    """Dummy rows added to every batch. By default up to 7 times the cohort under `bits`, following `colluding`."""
    sketch_length: _SketchLength | Literal["off"] | None = None
    """For `bits`: the length of the count sketch of a larger model's update. The default follows the noise."""
    trusted_shuffler: StrictBool = False
    """Use one shuffler, which reads every report, instead of two that each hold a secret share."""

    @property
    def has_one_shuffler(self) -> bool:
        """Test whether these settings request or require a trusted shuffler."""
        return self.trusted_shuffler or self.needs_one_shuffler

    @model_validator(mode="before")
    @classmethod
    def _add_default_levels(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        key, levels = _DEFAULT_LEVELS["laplace" if values.get("mechanism") == "laplace" else "bits"]
        return values if values.get(key) is not None else {**values, key: levels}

    @model_validator(mode="after")
    def _validate_top_b(self) -> Self:
        if self.top_b is not None and self.top_share is not None:
            raise ValueError("top_b, top_share: give one or the other")
        if self.fill is not None and self.top_b is None and self.top_share is None:
            raise ValueError("fill: has no effect without top_b or top_share")
        return self


class RunSize(Schema):
    """The fields of a policy that come from the rest of the run."""

    dimensions: Dimensions
    cohort: CohortSize
    reports: ReportCount


class Policy(_SharedKeys, RunSize):
    """Everything that privacy depends on. It holds no derived value: each client does its own accounting."""

    colluding: _ColludingCount = 0
    """A stored policy without this key was accounted with 0. A new policy always has the key."""
    padded_dimensions: _PaddedLength | None = None
    block_length: _PaddedLength | None = None
    rotation_seed: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")] | None = None
    max_bias: StrictFloat | None = None
    """The largest |P(bit = 1) - 1/2| in a report. Every `bits` policy from wire version 3 on has this key."""
    sketch_length: _SketchLength | None = None
    """The length of the count sketch that replaces an update. Without it, a report holds the whole update."""
    gauges: Literal[0, 85] = 0
    """The number of auxiliary statistics that follow the update in every report, within the same L2 bound."""
    cover: DummyCount = 0
    """The dummy rows in every batch, which no single party knows."""
    trusted_shuffler: StrictBool = True
    """Whether one shuffler reads the rows, as it did in every run without this key."""

    @property
    def nominal_levels(self) -> tuple[float, ...]:
        """Return the levels as the run file gave them: whole-run for `bits`, per value for `laplace`."""
        return self.epsilon or self.per_value_epsilon or ()

    @property
    def level_names(self) -> tuple[str, ...]:
        """Return the name of each level, strictest first."""
        return LEVEL_NAMES[: len(self.nominal_levels)]

    @property
    def update_length(self) -> int:
        """Return the number of values that represent an update in a report."""
        return self.sketch_length or self.dimensions

    @property
    def vector_length(self) -> int:
        """Return the number of values that a client passes to its randomiser."""
        return self.update_length + self.gauges

    @property
    def clip_norm(self) -> float:
        """Return the randomiser's clipping bound. With auxiliary statistics, its input is in units of `clip`."""
        return 1.0 if self.gauges else self.clip or DEFAULT_CLIP_NORM

    @property
    def row_length(self) -> int:
        """Return the number of bits (`bits`) or bytes (`laplace`) in a row."""
        return self.padded_dimensions or self.vector_length

    @property
    def rotated_length(self) -> int:
        """Return `vector_length`, rounded up to a multiple of `block_length`."""
        return self.vector_length + -self.vector_length % (self.block_length or 1)

    @property
    def repeat_count(self) -> int:
        """Return the number of bits that carry each rotated value."""
        return self.row_length // self.rotated_length

    @property
    def row_bytes(self) -> int:
        """Return the size of a packed row."""
        return self.row_length // 8 if self.mechanism == "bits" else self.row_length

    @property
    def row_count(self) -> int:
        """Return the number of rows in every batch, dummy rows included."""
        return self.cohort + self.cover

    @property
    def honest_row_count(self) -> int:
        """Return the number of rows that the adversary does not know, the client's included."""
        return self.row_count - self.count_colluding_rows(self.cohort)

    @property
    def bias_limit(self) -> float:
        """Return `max_bias`, or the fixed value of wire versions 1 and 2."""
        return self.max_bias or MAX_BIASES[0]

    @property
    def unbiased_row_count(self) -> int:
        """Return the dummy rows that the accountant and permutation treat as unbiased: none before wire version 3."""
        return self.cover if self.max_bias else 0

    @property
    def sampled_row_count(self) -> int:
        """Return the number of rows that the analyzer aggregates."""
        return self.sample or self.row_count

    @property
    def sampled_report_count(self) -> float:
        """Return the expected number of real reports in a full round's sample."""
        return self.sampled_row_count * self.cohort / self.row_count

    @property
    def kept_fraction(self) -> float:
        """Return the fraction of a row's values that top-k sparsification keeps."""
        return self.kept_count / self.dimensions

    @property
    def kept_count(self) -> int:
        """Return the number of a row's values that top-k sparsification keeps."""
        return self.top_b or self.dimensions

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        required = _REQUIRED_BITS_KEYS if self.mechanism == "bits" else ("per_value_epsilon",)
        if missing := [key for key in required if getattr(self, key) is None]:
            raise ValueError(f'{", ".join(missing)}: required with mechanism = "{self.mechanism}"')
        if self.gauges and self.mechanism != "bits":
            raise ValueError('gauges: only for mechanism = "bits"')
        if self.needs_one_shuffler and not self.trusted_shuffler:
            raise ValueError('trusted_shuffler: required with mechanism = "laplace" or batch_form = "counts"')
        if self.max_bias not in (None, *MAX_BIASES):
            raise ValueError(f"max_bias: must be one of {MAX_BIASES}; got {self.max_bias}")
        if self.row_count > MAX_ROWS:
            raise ValueError(f"cover: a batch holds at most {MAX_ROWS:,} rows, cohort and cover together")
        if self.sampled_row_count > self.row_count:
            raise ValueError(f"sample: must be from 1 to {self.row_count:,}, the rows of a batch")
        if self.kept_count > self.dimensions:
            raise ValueError(f"top_b: must be from 1 to {self.dimensions:,}, the model's size")
        if self.sketch_length and not (self.gauges and self.max_bias and self.sketch_length < self.dimensions):
            raise ValueError(f"sketch_length: needs gauges and max_bias, and must be below {self.dimensions:,}")
        max_length = 5 * get_max_padded_length(self.vector_length) // 4
        if not self.vector_length <= self.row_length <= max_length:
            raise ValueError(f"padded_dimensions: must be from {self.vector_length:,} to {max_length:,}")
        if self.block_length and (self.block_length % 8 or self.row_length % self.rotated_length):
            raise ValueError("block_length: must be a multiple of 8 whose blocks divide padded_dimensions")
        if self.trusted_shuffler and self.batch_form == "rows" and self.row_count * self.row_bytes > MAX_BATCH_BYTES:
            raise ValueError('batch_form: a batch of "rows" would exceed 2 GiB; use "auto" or "counts"')
        return self


def describe_threat_model(trusted_shuffler: bool, colluding: int | Literal["all"]) -> str:
    """Describe the adversaries that a budget holds against."""
    if colluding == "all":
        clients = "all other clients"
    else:
        clients = f"up to {colluding:,} other {'client' if colluding == 1 else 'clients'}"
    coalition = f"together with the broker and {clients}" if colluding else "together with the broker but no client"
    if trusted_shuffler:
        return f"the analyzer's operator, {coalition}. Against the shuffler, only local_epsilon holds"
    return f"any one of the three operators, {coalition}. Against two operators together, only local_epsilon holds"
