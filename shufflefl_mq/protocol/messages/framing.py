"""What all messages share: a flat, versioned msgpack array of bounded size."""

import math
from typing import Any

import msgpack

# RabbitMQ 4 limits a message to 16 MiB by default, and one of 100 MB cost the broker 374 MiB.
CHUNK_BYTES = 1 << 20
MAX_OVERHEAD_BYTES = 2048
MAX_METADATA_BYTES = 1 << 18  # In each chunk of a table's model.
MAX_FACTOR_BYTES = 1 << 16  # In each chunk of a model.
MAX_MESSAGE_BYTES = CHUNK_BYTES + MAX_OVERHEAD_BYTES + MAX_METADATA_BYTES + MAX_FACTOR_BYTES


class MessageRejectedError(Exception):
    """A message that is counted under `reason` and dead-lettered."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


def count_chunks(payload_bytes: int, chunk_bytes: int) -> int:
    """Return the number of chunks in a payload. An empty payload has one."""
    return max(1, math.ceil(payload_bytes / chunk_bytes))


def get_max_message_bytes(payload_bytes: int) -> int:
    """Return the size of the largest message that a payload of `payload_bytes` can need."""
    return min(payload_bytes, CHUNK_BYTES) + MAX_OVERHEAD_BYTES


def pack_fields(*fields: object) -> bytes:
    """Encode `fields` as a msgpack array."""
    packed: bytes = msgpack.packb(fields, buf_size=4096)
    return packed


def unpack_fields(data: bytes, *types: type) -> list[Any]:
    """Decode a flat msgpack array whose fields must have exactly `types`."""
    return _validate_types(_unpack_flat_array(data), types)


def encode_frame(wire_version: int, kind: str, *fields: object) -> bytes:
    """Encode a message: its wire version, its kind and then `fields`."""
    return pack_fields(wire_version, kind, *fields)


def decode_frame(message: bytes, wire_version: int, kind: str, max_bytes: int, *types: type) -> list[Any]:
    """Return the fields of a message after its version and kind, or raise `MessageRejectedError`."""
    if len(message) > max_bytes:
        raise MessageRejectedError("oversized")
    fields = _unpack_flat_array(message)
    if fields and fields[0] != wire_version and tuple(map(type, fields[:2])) == (int, str):
        raise MessageRejectedError("wrong_wire_version")
    _, actual_kind, *body = _validate_types(fields, (int, str, *types))
    if actual_kind != kind:
        raise MessageRejectedError("malformed")
    return body


def _unpack_flat_array(data: bytes) -> list[Any]:
    try:
        fields = msgpack.unpackb(data, max_array_len=16, max_map_len=0, max_ext_len=0, list_hook=_reject_nesting)
    except ValueError:
        fields = None
    if not isinstance(fields, list):
        raise MessageRejectedError("malformed")
    return fields


def _reject_nesting(fields: list[Any]) -> list[Any]:
    if list in map(type, fields):
        raise MessageRejectedError("malformed")
    return fields


def _validate_types(fields: list[Any], types: tuple[type, ...]) -> list[Any]:
    if tuple(map(type, fields)) != types:
        raise MessageRejectedError("malformed")
    return fields
