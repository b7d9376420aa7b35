"""The public times at which a client uses the network, which hide how long its training takes."""

import math
from dataclasses import dataclass

from shufflefl_mq.protocol.rounds import compute_phase

_STEPS_PER_ROUND = 10
_DELAY_STEPS = 5

MAX_DRAIN_SECONDS = 30.0
"""How long after the final model clients still publish, and shufflers still count, late reports."""


@dataclass(frozen=True)
class TimeGrid:
    """The Unix times `offset_seconds + index * step_seconds`, at which a client uses the network."""

    round_seconds: float
    offset_seconds: float = 0.0

    @classmethod
    def from_key(cls, round_seconds: float, public_key: bytes) -> TimeGrid:
        """Offset the grid by `public_key`, so that directories do not all connect at the same time."""
        return cls(round_seconds, compute_phase(public_key) * round_seconds)

    @property
    def step_seconds(self) -> float:
        """The interval between grid times."""
        return self.round_seconds / _STEPS_PER_ROUND

    @property
    def delay_seconds(self) -> float:
        """The longest training time that has no effect on the publication time."""
        return _DELAY_STEPS * self.step_seconds

    def get_next_time(self, time: float) -> float:
        """Return the first grid time at or after `time`."""
        index = math.ceil((time - self.offset_seconds) / self.step_seconds)
        return self.offset_seconds + index * self.step_seconds

    def get_publication_time(self, received_at: float, stored_at: float) -> float:
        """Round the training time up to a multiple of `delay_seconds`, and the result up to the grid.

        The delay counts from `received_at`, when the model arrived. If it counted from the start of the
        download, the broker could stall that download to test the training time against any threshold.
        """
        delay_count = max(1, math.ceil((stored_at - received_at) / self.delay_seconds))
        return self.get_next_time(received_at + delay_count * self.delay_seconds)
