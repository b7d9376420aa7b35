"""The run file: an operator's settings, and the public `Run` that follows from them."""

import math
import secrets
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, StrictBool, StrictInt, model_validator

from shufflefl_mq.aggregation.column_statistics import choose_edge_count, choose_round_count
from shufflefl_mq.aggregation.mean_residual import estimate_noise_stddev
from shufflefl_mq.errors import UserError
from shufflefl_mq.privacy.calibration import create_policy
from shufflefl_mq.privacy.policy import AUX_STATISTIC_COUNT, CohortSize, Policy, PrivacySettings
from shufflefl_mq.protocol.invitation import BrokerUrl, check_plaintext
from shufflefl_mq.protocol.layout import Layout, count_parameters
from shufflefl_mq.protocol.roles import WORKERS, Role
from shufflefl_mq.protocol.rounds import compute_default_max_reports
from shufflefl_mq.protocol.run import WIRE_VERSION, ClientCount, OfflineSeconds, RoundCount, Run, Seconds, Staleness
from shufflefl_mq.protocol.settings import OptimiserSettings, TrainingSettings
from shufflefl_mq.protocol.table_schema import TableSettings
from shufflefl_mq.schema import Schema
from shufflefl_mq.storage.text_files import read_toml

type SettingsMapping = Mapping[str, Any]

_MIN_OFFLINE_SECONDS = 86_400.0  # A site that starts the next morning still takes part.
_UNPACED_DEADLINE_SECONDS = 30.0
_DEADLINE_ROUNDS = 3
_PACED_COHORT_FRACTION = 0.7


class PacingSettings(Schema):
    """When clients report and rounds close. `simulate` ignores it: its clients report in order, and none is late."""

    round_seconds: Seconds | None = None
    """The time in which about a cohort reports. At 0, every client reports on every model. Default: four times the
    median training time where `init` runs, or for a table 1 per 1,000 clients. A task without `data` must set it."""
    deadline_seconds: Seconds | None = None
    """How long a round waits for a full cohort. Default: three times `round_seconds`, or 30 when that is 0."""
    min_reports: ClientCount | None = None
    """The fewest reports that close a round after its deadline. Default: half the cohort, rounded up."""
    max_staleness: Staleness = 4
    """How many versions behind the newest model a report may be."""
    offline_seconds: OfflineSeconds | None = None
    """How long a run waits for offline clients once the others' budgets are spent, before it ends. 0 is no limit.
    Default: a day, or ten times the deadline or the time between a client's reports, whichever is longest."""


class BrokerSettings(Schema):
    """Your cluster at `urls`, or a private node. `simulate` reads only `tls`, `ca_file` and `allow_plaintext`."""

    urls: tuple[BrokerUrl, ...] = Field(default=(), max_length=16)
    """Up to 16 nodes of your cluster, as `amqps://HOST[:PORT][/VHOST]`. The first names the virtual host."""
    ca_file: str | None = None
    """With `urls`, the PEM file of your cluster's certificate authority. Default: `init` creates an authority."""
    system_ca: bool = False
    """Trust the system's certificate authorities, for a publicly trusted certificate."""
    allow_plaintext: bool = False
    """Allow `amqp://` to a host that is not loopback, which exposes the broker's passwords."""
    host: Annotated[str, Field(pattern=r"^[A-Za-z0-9.-]{1,253}$")] = "127.0.0.1"
    """The private node's DNS name or IPv4 address. Beyond loopback it listens on all interfaces, with TLS."""
    port: Annotated[StrictInt, Field(ge=1, le=65_535)] | None = None
    """The private node's AMQP port. Default: a free one."""
    tls: bool = False
    """Use TLS on loopback too."""

    @model_validator(mode="after")
    def _validate_broker(self) -> Self:
        if self.urls and (private := sorted({"host", "port", "tls"} & self.model_fields_set)):
            raise ValueError(f"{', '.join(private)}: only for a private node; with urls, amqps:// turns TLS on")
        if self.system_ca and (self.ca_file or not self.urls):
            raise ValueError("system_ca: needs urls, and cannot be combined with ca_file")
        check_plaintext(self.urls, self.allow_plaintext)
        return self


class RunFile(Schema):
    """A TOML file that `simulate`, `compare`, `plan` and `init` read through `--config`. `init` writes a template.

    A flag overrides the file, the file overrides the task's `defaults`, and those override the defaults here. A
    relative path starts from the file's directory. `init` copies the settings into the invitations, so later edits do
    not reach a run. It never copies `task`, `data`, `start_from`, or a table's `data`, `person` and `site`.
    """

    task: str = "digits"
    """`digits`, `fashion-mnist`, `fashion-mnist-pixels`, `module:attribute` or `path/file.py:attribute`."""
    data: str | None = None
    """The directory of Fashion-MNIST's IDX files. Default: Debian's."""
    table: TableSettings | None = None
    start_from: str | None = None
    """A safetensors file with the initial global model. Default: the task's initial weights."""
    clients: ClientCount | None = None
    """The population. It sets defaults and pacing, and does not limit enrolment. Default: the number of keys given
    to `init`, or the task's, or in a simulation 300 or one for each user."""
    cohort: CohortSize | None = None
    """Reports in a full round. Default: 0.7 of the clients, or all of them when `round_seconds` is 0."""
    rounds: RoundCount = 40
    """The number of training rounds."""
    evaluation: StrictBool = True
    """End with a round that scores the model on the clients' rows, for one report each. Not under `laplace`."""
    privacy: PrivacySettings = PrivacySettings()
    training: TrainingSettings = TrainingSettings()
    optimiser: OptimiserSettings = OptimiserSettings()
    pacing: PacingSettings = PacingSettings()
    broker: BrokerSettings = BrokerSettings()

    @model_validator(mode="after")
    def _validate_task_source(self) -> Self:
        if self.table and (others := sorted({"task", "data"} & self.model_fields_set)):
            raise ValueError(f"{', '.join(others)}: [table] takes its place, and has its own data; remove one")
        return self

    @property
    def worker_roles(self) -> tuple[Role, ...]:
        """The worker roles that the run has."""
        return tuple(role for role in WORKERS if role is not Role.COSHUFFLER or not self.privacy.has_one_shuffler)


_SECTION_KEYS = {key for key, field in RunFile.model_fields.items() if isinstance(field.default, Schema)}


class UserSettings:
    """A run file with flags merged over it. A task's defaults have lower precedence than both."""

    def __init__(
        self, config: Path | str | SettingsMapping | UserSettings | None = None, flags: SettingsMapping | None = None
    ) -> None:
        self.source: str
        self.has_run_file: bool = isinstance(config, str | Path)
        if isinstance(config, UserSettings):
            values, self.source = config._values, config.source
            self.has_run_file = config.has_run_file
        elif isinstance(config, str | Path):
            values, self.source = _resolve_paths(read_toml(Path(config)), Path(config).parent), str(config)
        else:
            values, self.source = dict(config or {}), "options"
        self._values: dict[str, Any] = _merge_settings(values, flags or {})

    def resolve_settings(self, task_defaults: SettingsMapping | None = None) -> RunFile:
        """Merge these settings over `task_defaults`, and validate the result."""
        return RunFile.parse(_merge_settings(_merge_settings({}, task_defaults or {}), self._values), self.source)


def _resolve_paths(values: dict[str, Any], base_directory: Path) -> dict[str, Any]:
    """Resolve a run file's relative paths against `base_directory`."""
    top_level = [(values, key) for key in ("task", "data", "start_from")]
    for table, key in (*top_level, (values.get("table"), "data"), (values.get("broker"), "ca_file")):
        name = table.get(key) if isinstance(table, dict) else None
        if table and isinstance(name, str) and (key != "task" or ".py:" in name):
            table[key] = str(base_directory / name)
    return values


def _merge_settings(base: SettingsMapping, overrides: SettingsMapping) -> dict[str, Any]:
    """Merge recursively. If a table and a scalar conflict, keep the invalid one so that the schema rejects it."""
    merged = dict(base)
    for key, value in overrides.items():
        if isinstance(value, Mapping) and isinstance(below := merged.get(key, {}), Mapping):
            merged[key] = _merge_settings(below, value)
        elif value is not None and not (isinstance(value, Mapping) and key in _SECTION_KEYS):
            merged[key] = value
    return merged


def count_statistics_rounds(settings: RunFile, *, dimensions: int, cohort_size: int) -> int:
    """Return the number of rounds before training. Only a table has any."""
    if settings.table is None:
        return 0
    if (levels := settings.privacy.epsilon) is None or settings.privacy.mechanism != "bits":
        return choose_round_count(settings.table, 0, math.inf)
    noise_stddev = estimate_noise_stddev(settings.rounds + 1, cohort_size, sum(levels) / len(levels))
    return choose_round_count(settings.table, dimensions + AUX_STATISTIC_COUNT, noise_stddev)


def has_evaluation(settings: RunFile, round_count: int, cohort_size: int, client_count: int) -> bool:
    """Test whether a run is evaluated. It is not if the other `round_count` rounds need all of `privacy.reports`."""
    min_reports = math.ceil(round_count * cohort_size / client_count)
    is_supported = settings.privacy.mechanism == "bits" and settings.privacy.reports not in (1, min_reports)
    return settings.evaluation and is_supported


def create_run_policy(settings: RunFile, *, dimensions: int, client_count: int, is_paced: bool) -> Policy:
    """Calibrate the run's policy. A paced run's default cohort allows for clients that miss a round."""
    default_cohort = max(1, math.floor(_PACED_COHORT_FRACTION * client_count)) if is_paced else client_count
    cohort = settings.cohort or default_cohort
    if cohort > client_count:
        raise UserError(f"cohort: must be from 1 to {client_count:,}, the number of clients; got {cohort:,}")
    statistics_rounds = count_statistics_rounds(settings, dimensions=dimensions, cohort_size=cohort)
    round_count = statistics_rounds + settings.rounds
    reserved_count = has_evaluation(settings, round_count, cohort, client_count)
    reports = (
        settings.privacy.reports or compute_default_max_reports(round_count, cohort, client_count) + reserved_count
    )
    aux_count = AUX_STATISTIC_COUNT if settings.privacy.mechanism == "bits" else 0
    create = partial(create_policy, dimensions=dimensions, cohort=cohort, reports=reports, aux_count=aux_count)
    policy, table = create(settings.privacy), statistics_rounds and settings.table
    if table and choose_edge_count(table, policy.vector_length) < choose_edge_count(table, dimensions + aux_count):
        return create(
            settings.privacy.model_copy(update={"sketch_length": "off"})
        )  # A sketch would shorten the histograms.
    return policy


def build_run(settings: RunFile, layout: Layout, *, population: int, public_keys: Mapping[Role, bytes]) -> Run:
    """Build the public `Run`, with a random name and the defaults that depend on `population`."""
    pacing = settings.pacing
    round_seconds = pacing.round_seconds or 0.0
    dimensions = count_parameters(layout)
    policy = create_run_policy(settings, dimensions=dimensions, client_count=population, is_paced=round_seconds > 0)
    default_deadline = _DEADLINE_ROUNDS * round_seconds or _UNPACED_DEADLINE_SECONDS
    deadline_seconds = default_deadline if pacing.deadline_seconds is None else pacing.deadline_seconds
    default_offline = max(_MIN_OFFLINE_SECONDS, 10 * deadline_seconds, 10 * round_seconds * population / policy.cohort)
    statistics_rounds = count_statistics_rounds(settings, dimensions=policy.dimensions, cohort_size=policy.cohort)
    values = {
        "name": secrets.token_hex(6),
        "wire_version": WIRE_VERSION,
        "rounds": settings.rounds,
        # None leaves a key out.
        "statistics_rounds": statistics_rounds or None,
        "evaluation": has_evaluation(settings, statistics_rounds + settings.rounds, policy.cohort, population) or None,
        "population": population,
        **{role.value: key.hex() for role, key in public_keys.items()},
        "policy": policy,
        "pacing": {
            "round_seconds": round_seconds,
            "deadline_seconds": deadline_seconds,
            "min_reports": pacing.min_reports or math.ceil(policy.cohort / 2),
            "max_staleness": pacing.max_staleness,
            "offline_seconds": default_offline if pacing.offline_seconds is None else pacing.offline_seconds,
        },
        "training": settings.training,
        "optimiser": settings.optimiser,
        "layout": layout,
        "table": settings.table and settings.table.description,
    }
    return Run.parse(values, "the run")
