"""The parameters of a load test."""

import os
from typing import Annotated, Literal, Self

from pydantic import Field, StrictFloat, StrictInt, model_validator

from shufflefl_mq.config.run_file import RunFile
from shufflefl_mq.privacy.policy import CohortSize, Dimensions
from shufflefl_mq.protocol.run import MAX_ROUNDS, RoundCount, Seconds
from shufflefl_mq.schema import Schema

_DEFAULT_CONNECTION_COUNT = 100
_DEADLINE_SECONDS = 1.0
ROUNDS_PER_FAULT = 3
_FAULT_FREE_ROUNDS = 20


class Scenario(Schema):
    """The options of `shufflefl loadtest`."""

    clients: CohortSize = 100
    connections: Annotated[StrictInt, Field(ge=1, le=20_000)] | None = None
    processes: Annotated[StrictInt, Field(ge=1, le=64)] | None = None
    dimensions: Dimensions = 7850
    rounds: RoundCount = 20
    cohort: CohortSize | None = None
    mechanism: Literal["bits", "laplace"] = "bits"
    no_sketch: bool = False
    round_seconds: Seconds = 0
    training_seconds: Seconds = 0
    dropouts: Annotated[StrictFloat, Field(ge=0, le=0.45)] = 0
    kills: Annotated[StrictInt, Field(ge=0, le=2000)] = 0
    faults: Annotated[StrictInt, Field(ge=0, le=2000)] = 0
    allow_plaintext: bool = False

    @model_validator(mode="after")
    def _check_fault_options(self) -> Self:
        if self.kills and self.faults:
            raise ValueError("give kills or faults, not both: the mixed faults include kills")
        return self

    def compute_pool_sizes(self) -> list[tuple[int, int]]:
        """Return the client count and the connection count of each client process."""
        connections = min(self.clients, self.connections or _DEFAULT_CONNECTION_COUNT)
        processes = min(connections, self.processes or min(4, os.cpu_count() or 1))
        return [
            (len(range(i, self.clients, processes)), len(range(i, connections, processes))) for i in range(processes)
        ]

    def create_run_file(self) -> RunFile:
        """Return the run settings for this scenario."""
        cohort = self.cohort or self.clients
        pacing: dict[str, float] = {"round_seconds": self.round_seconds}
        if not self.round_seconds:
            # Without faults a round waits for everyone, however long that takes.
            is_faulty = self.kills or self.faults or self.dropouts or self.training_seconds
            pacing |= {"deadline_seconds": _DEADLINE_SECONDS} if is_faulty else {"min_reports": cohort}
        # Restarts take longer than rounds, so a run with kills continues until all kills are done.
        rounds = MAX_ROUNDS if self.kills else self.rounds
        if self.faults:
            # Each fault has its round, and the run then ends by itself.
            rounds = max(self.rounds, ROUNDS_PER_FAULT * self.faults + _FAULT_FREE_ROUNDS)
        privacy = {"mechanism": self.mechanism, "reports": None if self.round_seconds else rounds}
        values = {
            "cohort": cohort,
            "rounds": rounds,
            "evaluation": False,
            "privacy": privacy | ({"sketch_length": "off"} if self.no_sketch and self.mechanism == "bits" else {}),
            "pacing": pacing,
            "broker": {"allow_plaintext": self.allow_plaintext},
        }
        return RunFile.parse(values, "loadtest")
