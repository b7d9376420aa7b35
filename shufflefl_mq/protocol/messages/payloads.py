"""The plaintext of reports and batches, and the bundling of sealed reports."""

from collections.abc import Sequence
from typing import NamedTuple

from shufflefl_mq.privacy.mechanisms.batch import ShuffledBatch, count_batch_bytes
from shufflefl_mq.privacy.mechanisms.registry import create_shuffle
from shufflefl_mq.privacy.policy import Policy
from shufflefl_mq.privacy.secret_sharing.masks import NONCE_BYTES
from shufflefl_mq.protocol.keys import KEY_BYTES
from shufflefl_mq.protocol.messages.framing import MessageRejectedError, pack_fields, unpack_fields
from shufflefl_mq.protocol.messages.sealing import Envelope
from shufflefl_mq.protocol.run import WIRE_VERSION, Run

_BATCH_FRAMING_BYTES = 64
_LAST_REPORT_FLAG = 0x80
_MAX_BUNDLE_BYTES, _MAX_BUNDLE_REPORTS = 128 << 10, 128


class Report(NamedTuple):
    """One report. With two shufflers, `row` is masked with a key derived from `nonce`; with one, `nonce` is empty."""

    level: int
    nonce: bytes
    row: bytes


class ReportCodec:
    """Encodes and decodes the report payloads of one run."""

    def __init__(self, run: Run) -> None:
        policy = run.policy
        self._payload_bytes, self._row_offset = _count_payload_bytes(policy), -policy.row_bytes
        self._level_count, self._is_valid_row = len(policy.level_names), create_shuffle(policy).is_valid_row

    def encode(self, level: int, nonce: bytes, row: bytes, *, is_last: bool) -> bytes:
        """Encode a report. `is_last` marks the one that exhausts its client's budget."""
        return b"%c%b%b" % (level | _LAST_REPORT_FLAG * is_last, nonce, row)

    def decode(self, payload: bytes) -> Report:
        """Decode and validate `payload`, or raise `MessageRejectedError`."""
        if len(payload) != self._payload_bytes:
            raise MessageRejectedError("wrong_length")
        level, row = payload[0] & ~_LAST_REPORT_FLAG, payload[self._row_offset :]
        if level >= self._level_count or not self._is_valid_row(row):
            raise MessageRejectedError("out_of_range")
        return Report(level, payload[1 : self._row_offset], row)

    def is_last_report(self, payload: bytes) -> bool:
        """Test the `is_last` flag, for which the first chunk of `payload` is enough."""
        return bool(payload and payload[0] & _LAST_REPORT_FLAG)


def create_report_envelope(run: Run) -> Envelope:
    """Create the envelope that seals the reports of `run`."""
    return Envelope("report", run.digest, _count_payload_bytes(run.policy), run.wire_version)


def count_report_bytes(policy: Policy) -> int:
    """Return the wire size of every report under `policy`, measured by sealing one."""
    blank, payload = bytes(KEY_BYTES), bytes(_count_payload_bytes(policy))
    return sum(map(len, Envelope("report", blank, len(payload), WIRE_VERSION).seal(blank, blank, 0, payload)))


def _count_payload_bytes(policy: Policy) -> int:
    return 1 + (0 if policy.trusted_shuffler else NONCE_BYTES) + policy.row_bytes


def create_batch_envelope(run: Run) -> Envelope:
    """Create the envelope that seals a trusted shuffler's batches."""
    return Envelope("batch", run.digest, count_batch_bytes(run.policy) + _BATCH_FRAMING_BYTES, run.wire_version)


def encode_batch(batch: ShuffledBatch) -> bytes:
    """Encode `batch` as a payload."""
    return pack_fields(batch.form, batch.levels, batch.data)


def decode_batch(payload: bytes) -> ShuffledBatch:
    """Decode a batch's fields, which the aggregator then validates."""
    return ShuffledBatch(*unpack_fields(payload, str, bytes, bytes))


class BundleCodec:
    """Concatenates a run's equal-sized sealed reports, because each message has a high fixed cost."""

    def __init__(self, run: Run) -> None:
        self.report_bytes = count_report_bytes(run.policy)
        self._capacity = max(1, min(_MAX_BUNDLE_BYTES // self.report_bytes, _MAX_BUNDLE_REPORTS))
        self._max_bundle_bytes = self._capacity * self.report_bytes if self._capacity > 1 else 0
        self.max_message_bytes = max(create_report_envelope(run).max_message_bytes, self._max_bundle_bytes)

    def join_reports(self, reports: Sequence[bytes]) -> list[bytes]:
        """Bundle `reports` by index alone, so that a bundle reveals nothing about its clients' data."""
        capacity = self._capacity
        return [b"".join(reports[start : start + capacity]) for start in range(0, len(reports), capacity)]

    def split_message(self, message: bytes) -> list[bytes]:
        """Split a bundle. Any other message is returned whole, to be opened or rejected as one report."""
        size = self.report_bytes
        if not size < len(message) <= self._max_bundle_bytes or len(message) % size:
            return [message]
        return [message[start : start + size] for start in range(0, len(message), size)]
