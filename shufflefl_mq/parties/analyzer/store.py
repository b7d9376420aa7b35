"""The analyzer's state: the newest checkpoint, and one line of history for each round."""

import json
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from shufflefl_mq.aggregation.extra_rounds import ExtraRound
from shufflefl_mq.errors import UserError
from shufflefl_mq.parties.analyzer.adaptive.round_statistics import RoundStatistics
from shufflefl_mq.parties.analyzer.optimiser import OptimiserState
from shufflefl_mq.parties.analyzer.share_buffer import SHARE_BUFFER_TABLES, ShareBuffer
from shufflefl_mq.privacy.mechanisms.aggregator import Aggregate
from shufflefl_mq.protocol.messages.models import ModelHeader, RoundKind
from shufflefl_mq.protocol.roles import Role
from shufflefl_mq.storage.chunks import CHUNKS_TABLE, ChunkBuffer
from shufflefl_mq.storage.disk import sync_path, translate_disk_errors
from shufflefl_mq.storage.store import Snapshot, Store, StoredField


@dataclass(frozen=True)
class RoundRecord:
    """One training round of the history. Round 0 is the initial model."""

    number: int
    ended_at: float
    level_counts: list[int]
    release_noise: bool
    score: float | None
    statistics: RoundStatistics | None


@dataclass(frozen=True)
class AnalyzerSnapshot(Snapshot):
    """The analyzer's progress."""

    history: list[RoundRecord]
    extra_rounds: list[ExtraRound]
    kind: RoundKind
    invalid_count: int  # Reports that the co-shuffler replaced with dummies.
    last_invalidation_round: int | None
    budgets_exhausted: bool
    simulation: dict[str, Any] | None
    holdout: dict[str, float | None]


class AnalyzerStore(Store):
    """The analyzer's store. A checkpoint is a file beside it, which is valid once the store refers to it."""

    ROLE = Role.ANALYZER
    TABLES = f"""{CHUNKS_TABLE}{SHARE_BUFFER_TABLES}
    CREATE TABLE rounds (
        number INTEGER PRIMARY KEY, ended_at REAL NOT NULL, level_counts TEXT NOT NULL,
        release_noise INTEGER NOT NULL, score REAL, readings TEXT
    );
    """

    version = StoredField("version", int, -1)
    batch = StoredField("batch", int, 0)
    finish_requested = StoredField("finish_asked", bool, False)
    evaluation_cancelled = StoredField("evaluation_cancelled", bool, False)  # By a second `finish`.
    kind = StoredField("kind", RoundKind, RoundKind.TRAINING)
    extra_round_count = StoredField("extra_round_count", int, 0)
    metadata = StoredField("metadata", bytes, b"")  # Published with the newest model.
    budgets_exhausted = StoredField("budgets_spent", bool, False)  # The shuffler requested the end.
    has_missed_batches = StoredField("has_missed_batches", bool, False)  # A shuffler sent a batch beyond the next.
    last_invalidation_round = StoredField[int | None]("last_voiding", int, None)
    simulation = StoredField("simulation", str, "null")  # A simulation's result, as JSON.
    holdout = StoredField("holdout", str, "{}")  # The newest model's metrics, as JSON. The history has the first.

    def __init__(self, directory: Path, *, lock: bool = True) -> None:
        super().__init__(directory, lock=lock)
        self.chunks, self.share_buffer = ChunkBuffer(self._db), ShareBuffer(self._db)

    def get_snapshot(self) -> AnalyzerSnapshot:
        return AnalyzerSnapshot(
            **vars(super().get_snapshot()),
            history=self.get_history(),
            extra_rounds=self.get_extra_rounds(),
            kind=self.kind,
            invalid_count=self.get_counters("voided").get("reports", 0),
            last_invalidation_round=self.last_invalidation_round,
            budgets_exhausted=self.budgets_exhausted,
            simulation=json.loads(self.simulation),
            holdout=json.loads(self.holdout),
        )

    def get_header(self) -> ModelHeader | None:
        """Return the newest checkpoint's header, or None before the first."""
        # In one statement, because the analyzer may commit between two.
        query = "SELECT name, value FROM facts WHERE name IN ('version', 'batch', 'final', 'kind', 'extra_round_count')"
        if not (fields := dict(self._db.execute(query))):
            return None
        phase = RoundKind(fields.get("kind", "training")), fields.get("extra_round_count", 0)
        return ModelHeader(fields["version"], fields["batch"], bool(fields["final"]), *phase)

    def load_checkpoint(self, header: ModelHeader) -> OptimiserState:
        """Load the optimiser state of the model with `header`."""
        path = self._get_checkpoint_path(header)
        try:
            return load_file(path)
        except (FileNotFoundError, SafetensorError) as error:
            raise UserError(f"the checkpoint {path} is missing or damaged: {error}") from None

    def save_checkpoint(
        self,
        header: ModelHeader,
        state: OptimiserState,
        aggregate: Aggregate | None = None,
        statistics: RoundStatistics | None = None,
    ) -> None:
        """Write `state` to a file, which becomes the checkpoint when the caller's transaction commits."""
        path = self._get_checkpoint_path(header)
        with translate_disk_errors(path):
            _write_tensors(state, path)
            sync_path(path)
            sync_path(self.directory)
        self._set_header(header)
        counts, noise = (aggregate.level_counts, aggregate.has_central_noise) if aggregate else ((), False)
        row = header.round_number, time.time(), json.dumps(counts), noise, statistics and json.dumps(vars(statistics))
        # An extra round leaves `round_number` unchanged, and adds no row.
        self._db.execute("INSERT OR IGNORE INTO rounds VALUES (?, ?, ?, ?, NULL, ?)", row)

    def add_extra_round(self, batch: int, extra_round: ExtraRound) -> None:
        """Store the result of `batch`, inside the caller's transaction."""
        self._db.execute("INSERT INTO facts VALUES (?, ?)", (f"extra_round.{batch:06}", json.dumps(vars(extra_round))))

    def get_extra_rounds(self) -> list[ExtraRound]:
        """Return the rounds that did not train, in order."""
        rows = self._db.execute("SELECT value FROM facts WHERE name GLOB 'extra_round.*' ORDER BY name")
        stored = [json.loads(text) for (text,) in rows]
        return [ExtraRound(**fields | {"kind": RoundKind(fields["kind"])}) for fields in stored]

    def finish_run(self, header: ModelHeader, metadata: bytes = b"") -> None:
        """Give the current checkpoint a final or closing `header`, and any new `metadata`."""
        with self.transaction():
            self.metadata = metadata or self.metadata
            self._set_header(header)

    def remove_old_checkpoints(self, header: ModelHeader) -> None:
        """Delete every checkpoint except that of `header`."""
        for path in self.directory.glob("checkpoint-*.safetensors"):
            if path != self._get_checkpoint_path(header):
                path.unlink()

    def record_score(self, header: ModelHeader, score: float) -> None:
        """Add the holdout `score` of the model with `header` to the history."""
        self._db.execute("UPDATE rounds SET score = ? WHERE number = ?", (score, header.round_number))

    def get_history(self, *, since: int = 0) -> list[RoundRecord]:
        """Return the rounds from number `since`, in order."""
        rows = self._db.execute("SELECT * FROM rounds WHERE number >= ? ORDER BY number", (since,))
        return [
            RoundRecord(number, at, json.loads(counts), bool(noise), score, raw and RoundStatistics(**json.loads(raw)))
            for number, at, counts, noise, score, raw in rows
        ]

    def _set_header(self, header: ModelHeader) -> None:
        self.version, self.batch, self.is_finished, self.kind, self.extra_round_count = header

    def _get_checkpoint_path(self, header: ModelHeader) -> Path:
        return self.directory / f"checkpoint-{header.batch}.safetensors"


def _write_tensors(state: OptimiserState, path: Path) -> None:
    try:
        save_file(state, path, metadata={"format": "1"})
    except SafetensorError as error:
        # The library gives the system's error number only in its text.
        if match := re.search(r"(?:os error |code: )(\d+)", str(error)):
            raise OSError(int(match[1]), os.strerror(int(match[1])), str(path)) from None
        raise
