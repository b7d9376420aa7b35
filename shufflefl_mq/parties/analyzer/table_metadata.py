"""Building the metadata of a table's model from the rounds so far."""

from collections.abc import Sequence

from shufflefl_mq.aggregation.column_statistics import ColumnStatistics
from shufflefl_mq.aggregation.extra_rounds import ExtraRound
from shufflefl_mq.parties.analyzer.optimiser import OptimiserState
from shufflefl_mq.protocol.run import Run
from shufflefl_mq.protocol.table_metadata import TableMetadata


def build_metadata(run: Run, extra_rounds: Sequence[ExtraRound], final_state: OptimiserState | None = None) -> bytes:
    """Return the edges or the encoding. With `final_state`, training is over, and the intercept is corrected."""
    if not (run.table and run.table.encoding):
        return b""
    metadata = ColumnStatistics(run, extra_rounds).build_metadata() if run.statistics_rounds else TableMetadata()
    total, weight = (final_state or {}).get("residual", (0, 0))
    return metadata.model_copy(update={"target_shift": float(total / weight) if weight else 0.0}).to_bytes()
