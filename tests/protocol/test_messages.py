import os

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shufflefl_mq.protocol.keys import Identity
from shufflefl_mq.protocol.messages.framing import CHUNK_BYTES, MAX_MESSAGE_BYTES, MessageRejectedError
from shufflefl_mq.protocol.messages.models import (
    GlobalModel,
    ModelAssembler,
    ModelHeader,
    sign_model,
    verify_model_chunk,
)
from shufflefl_mq.protocol.messages.payloads import count_report_bytes, create_report_envelope
from shufflefl_mq.protocol.messages.sealing import Envelope
from tests.support.harness import make_small_run

CLIENT, SHUFFLER, ANALYZER = Identity(), Identity(), Identity()
KEY = CLIENT.derive_shared_key(SHUFFLER.public_key)
RUN = make_small_run(shuffler=SHUFFLER, analyzer=ANALYZER)
ENVELOPE = Envelope("report", RUN.digest, 100, 2)
(REPORT,) = ENVELOPE.seal(CLIENT.public_key, KEY, 3, bytes(100))
SHARE_ENVELOPE = Envelope("share", RUN.digest, 100, 3)
(SHARE,) = SHARE_ENVELOPE.seal(CLIENT.public_key, KEY, 3, bytes(100))
(MODEL,) = sign_model(GlobalModel(ModelHeader(2, 2, False), np.arange(64, dtype=np.float32)), RUN, ANALYZER)


def get_rejection_reason(open_message, message):
    with pytest.raises(MessageRejectedError) as rejection:
        open_message(message)
    return rejection.value.reason


def open_report(message):
    return ENVELOPE.open(message, lambda sender: KEY if sender == CLIENT.public_key else bytes(32))


def open_share(message):
    return SHARE_ENVELOPE.open(message, lambda sender: KEY if sender == CLIENT.public_key else bytes(32))


def open_model(message):
    return verify_model_chunk(message, RUN)


@pytest.mark.parametrize("size", [1, CHUNK_BYTES, CHUNK_BYTES + 1, 2 * CHUNK_BYTES + 5])
def test_a_sealed_payload_opens_whole_and_is_not_readable(size):
    envelope, payload = Envelope("batch", RUN.digest, size, 2), b"secret"[:size] + os.urandom(max(0, size - 6))
    messages = list(envelope.seal(CLIENT.public_key, KEY, 7, payload))
    chunks = [envelope.open(message, SHUFFLER.derive_shared_key) for message in messages]
    assert b"".join(chunk.data for chunk in chunks) == payload
    assert {(chunk.sequence_number, chunk.chunk_count) for chunk in chunks} == {(7, len(messages))}
    assert all(len(message) <= MAX_MESSAGE_BYTES and b"secret" not in message for message in messages)


def test_all_reports_of_a_run_have_one_size():
    payload = bytes(1 + 16 + RUN.policy.row_bytes)
    sizes = {
        len(next(create_report_envelope(RUN).seal(CLIENT.public_key, KEY, version, payload)))
        for version in (0, 200, 99_999)
    }
    assert sizes == {count_report_bytes(RUN.policy)}


@pytest.mark.parametrize("dimensions", [7850, 100_003, 1_000_000, 25_000_000])
def test_a_report_is_one_bit_a_value_and_little_more(dimensions):
    assert count_report_bytes(make_small_run(dimensions, clients=100).policy) <= dimensions / 8 * 1.05 + 256


@pytest.mark.parametrize(("open_message", "message"), [(open_report, REPORT), (open_share, SHARE), (open_model, MODEL)])
def test_every_changed_byte_and_every_truncation_is_rejected(open_message, message):
    open_message(message)
    for index in range(len(message)):
        assert get_rejection_reason(open_message, message[:index])
        assert get_rejection_reason(open_message, message[:index] + bytes([message[index] ^ 1]) + message[index + 1 :])


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (b"", "malformed"),
        (REPORT + b"x", "malformed"),
        (bytes(5000), "oversized"),
        (b"\x91" * 2000, "malformed"),
        (b"\xdd\xff\xff\xff\xff", "malformed"),
        (b"\xc6\xff\xff\xff\xff", "malformed"),
        (b"\x92\x01\xa1\xff", "malformed"),
        (msgpack.packb({"a": 1}), "malformed"),
        (msgpack.packb([2, "report", [b""], b"", b""]), "malformed"),
        (msgpack.packb([True, "report", b"", b"", b""]), "malformed"),
        (msgpack.packb([4, "report", "a later layout"]), "wrong_wire_version"),
        (msgpack.packb([2, "report", CLIENT.public_key, b"", b""]), "forged"),
        (next(Envelope("report", bytes(32), 100, 2).seal(CLIENT.public_key, KEY, 0, b"x")), "wrong_policy"),
        (next(Envelope("batch", RUN.digest, 100, 2).seal(CLIENT.public_key, KEY, 0, b"x")), "malformed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_report_is_rejected_for_its_reason(message, expected):
    assert get_rejection_reason(open_report, message) == expected


@settings(derandomize=True, max_examples=300)
@given(st.binary(max_size=200))
def test_arbitrary_bytes_are_only_ever_rejected(message):
    assert get_rejection_reason(open_report, message)
    assert get_rejection_reason(open_model, message)


def test_a_model_under_another_key_or_another_run_is_rejected():
    model = GlobalModel(ModelHeader(1, 1, False), np.zeros(64, np.float32))
    assert get_rejection_reason(open_model, next(sign_model(model, RUN, Identity()))) == "forged"
    assert get_rejection_reason(open_model, next(sign_model(model, make_small_run(), ANALYZER))) == "wrong_policy"


def test_a_large_model_assembles_from_chunks_in_any_order_and_always_has_the_same_bytes():
    run = make_small_run(600_000, analyzer=ANALYZER)
    model = GlobalModel(ModelHeader(1, 1, False), np.random.default_rng(0).random(600_000, np.float32))
    messages = list(sign_model(model, run, ANALYZER))
    assert messages == list(sign_model(model, run, ANALYZER))
    assembler = ModelAssembler(verify_model_chunk(messages[0], run), run)
    *early, last = (assembler.add_chunk(verify_model_chunk(messages[index], run)) for index in (2, 0, 0, 3, 1))
    assert early == [None] * 4
    np.testing.assert_array_equal(last.weights, model.weights)
