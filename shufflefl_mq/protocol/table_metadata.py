"""What the analyzer signs with a table's model: a statistics round's bin edges, or the fitted encoding."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from shufflefl_mq.errors import UserError
from shufflefl_mq.protocol.table_schema import Block, BoundedFloat, Table
from shufflefl_mq.schema import Schema


class TableMetadata(Schema):
    """The content of `GlobalModel.metadata`. Columns are in the order of `Table.columns`."""

    edges: tuple[Block, ...] = ()
    """In a statistics round, the bin edges of each number."""
    blocks: tuple[Block, ...] = ()
    """After those rounds, each column's entry of `Encoding.blocks`."""
    target_shift: BoundedFloat = 0.0
    """After training, the addition to `Encoding.target_shift`."""

    @classmethod
    def from_bytes(cls, metadata: bytes) -> Self:
        """Parse `metadata`, or raise `ValueError`."""
        return cls.model_validate_json(metadata or b"{}")

    def to_bytes(self) -> bytes:
        """Encode as JSON."""
        return self.model_dump_json(exclude_defaults=True).encode()


@contextmanager
def translate_metadata_errors() -> Iterator[None]:
    """Convert a `ValueError` from invalid metadata to a `UserError`."""
    try:
        yield
    except ValueError as error:
        raise UserError(f"the analyzer's model has invalid metadata, so no report was sent: {error}") from None


@translate_metadata_errors()
def apply_metadata(table: Table | None, metadata: bytes) -> Table | None:
    """Return a run's `table` with the encoding in `metadata`, or raise `UserError`. Inherited blocks are kept."""
    if table is None or (encoding := table.encoding) is None:
        return table
    parsed = TableMetadata.from_bytes(metadata)
    blocks = dict(zip(table.columns, parsed.blocks, strict=bool(parsed.blocks))) | dict(encoding.blocks)
    update = {"blocks": blocks, "target_shift": encoding.target_shift + parsed.target_shift}
    return table.model_copy(update={"encoding": encoding.model_copy(update=update)})
