"""One shuffler departs from the protocol, and the other's checks keep the target's guarantee.

The target's row is all ones, and any other is all zeros. So a column's count shows how often the target is in
it, and how many dummy rows.
"""

import json
import os
from unittest.mock import patch

import numpy as np
import pytest

from shufflefl_mq.deployment.enrolment import enroll_keys, revoke_keys
from shufflefl_mq.errors import UserError
from shufflefl_mq.monitoring.status import get_status
from shufflefl_mq.parties.analyzer.receivers import ShareReceiver
from shufflefl_mq.parties.coshuffler.handler import CoshufflerHandler
from shufflefl_mq.privacy.secret_sharing.column_chunks import combine_shares
from shufflefl_mq.privacy.secret_sharing.masks import NONCE_BYTES, apply_mask, derive_mask_key
from shufflefl_mq.privacy.secret_sharing.share import generate_share_chunks
from shufflefl_mq.protocol.keys import Identity
from shufflefl_mq.protocol.messages.framing import MessageRejectedError
from shufflefl_mq.protocol.messages.manifests import Manifest, ManifestEntry, create_manifest_envelope
from shufflefl_mq.protocol.messages.payloads import create_report_envelope
from shufflefl_mq.protocol.messages.shares import INITIAL_CHAIN_HASH, create_share_envelope, decode_share_chunk
from shufflefl_mq.protocol.roles import Role
from tests.support.harness import RunHarness, make_key_alias

DIMENSIONS = 160_000
DUMMY_ROW_COUNT = 2


def get_identity(open_store):
    with open_store() as store:
        return store.get_identity()


def make_share_without_dummies(policy, seed, rows):
    """A share of `rows` in every slot, with zeros instead of this shuffler's dummy bits."""
    with patch(
        "shufflefl_mq.privacy.secret_sharing.share.generate_dummy_rows", lambda *args: np.zeros(args[2:], np.uint8)
    ):
        (column_chunk,) = generate_share_chunks(policy, seed, bytes(32), range(len(rows)), lambda *_: rows)
    return column_chunk


class DishonestShuffler:
    """Holds the shuffler's key and the target's masked reports, and sends arbitrary manifests to a real co-shuffler."""

    def __init__(self, harness, store):
        self.harness, self.run, self.store, self.rejections = harness, harness.run, store, []
        self.identity, self.analyzer, self.target = (
            get_identity(harness.open_shuffler_store),
            get_identity(harness.open_analyzer_store),
            harness.get_client_key(0),
        )
        self.restart_coshuffler()

    def restart_coshuffler(self):
        self.coshuffler = CoshufflerHandler(
            self.run, self.store, lambda: 0, lambda _, reason: self.rejections.append(reason)
        )

    def make_report(self, key, version=0, byte=0):
        nonce, other = os.urandom(NONCE_BYTES), self.run.get_public_key(Role.COSHUFFLER)
        mask_key = derive_mask_key(key.derive_shared_key(other), key.public_key, other, self.run.digest, version, nonce)
        return ManifestEntry(key.public_key, version, nonce), apply_mask(
            bytes([byte]) * self.run.policy.row_bytes, mask_key
        )

    def send_manifest(self, round_number, reports, seed=bytes(32)):
        """Return the co-shuffler's share."""
        manifest = Manifest.from_entries(round_number, seed, (entry for entry, _ in reports))
        key = self.identity.derive_shared_key(self.run.get_public_key(Role.COSHUFFLER))
        self.coshuffler.ingest_messages(
            list(create_manifest_envelope(self.run).seal(self.identity.public_key, key, round_number, manifest.payload))
        )
        return [message for _, message in self.coshuffler.iter_messages(round_number)]

    def count_columns(self, round_number, reports):
        """Return the analyzer's column counts when this shuffler adds no dummy rows."""
        (message,) = self.send_manifest(round_number, reports)
        _, peer_share = decode_share_chunk(
            create_share_envelope(self.run).open(message, self.analyzer.derive_shared_key), self.run
        )
        policy = self.run.policy
        rows = np.frombuffer(b"".join(row for _, row in reports).ljust(4 * policy.row_bytes, b"\0"), np.uint8)
        local_share = make_share_without_dummies(policy, bytes(32), rows.reshape(4, -1))
        return combine_shares(policy, local_share, peer_share)


@pytest.fixture
def shuffler(tmp_path):
    harness = RunHarness(tmp_path, dimensions=DIMENSIONS, rounds=9, privacy={"reports": 2, "cover": DUMMY_ROW_COUNT})
    with harness.open_coshuffler_store() as store:
        yield DishonestShuffler(harness, store)


def assert_column_counts(counts, *, target_count, dummy_count):
    """`dummy_count` counts the empty and invalid slots. Each margin is over seven standard errors."""
    dummy_count += DUMMY_ROW_COUNT
    assert (counts.min(), counts.max()) == (target_count, target_count + dummy_count)
    assert (counts.mean(), counts.var()) == pytest.approx((target_count + dummy_count / 2, dummy_count / 4), abs=0.05)


def test_honest_manifest_gets_only_the_policy_dummies(shuffler):
    reports = [
        shuffler.make_report(shuffler.harness.get_client_key(client), byte=255 * (client == 0)) for client in range(4)
    ]
    assert_column_counts(shuffler.count_columns(1, reports), target_count=1, dummy_count=0)


@pytest.mark.parametrize("second", ["the same report", "another version", "a key alias"])
def test_target_listed_twice_is_counted_once(shuffler, second):
    entry, row = shuffler.make_report(shuffler.target, byte=255)
    second_report = {
        "the same report": (entry, row),
        "another version": shuffler.make_report(shuffler.target, 1, 255),
        "a key alias": (entry._replace(public_key=make_key_alias(entry.public_key)), row),
    }[second]
    assert_column_counts(shuffler.count_columns(1, [(entry, row), second_report]), target_count=1, dummy_count=3)
    assert sum(shuffler.store.get_counters("voided").values()) == 1


def test_target_alone_is_padded_and_replay_becomes_dummy(shuffler):
    report = shuffler.make_report(shuffler.target, byte=255)
    assert_column_counts(shuffler.count_columns(1, [report]), target_count=1, dummy_count=3)
    shuffler.restart_coshuffler()
    assert_column_counts(shuffler.count_columns(2, [report]), target_count=0, dummy_count=4)
    assert shuffler.store.get_counters("voided") == {"duplicate": 1}


def test_unknown_and_revoked_keys_become_dummies(shuffler):
    revoked = shuffler.harness.get_client_key(1)
    revoke_keys(shuffler.store.directory, revoked.public_key.hex())
    reports = [
        shuffler.make_report(shuffler.target, byte=255),
        *map(shuffler.make_report, (Identity(), Identity(), revoked)),
    ]
    assert_column_counts(shuffler.count_columns(1, reports), target_count=1, dummy_count=3)
    assert shuffler.store.get_counters("voided") == {"unknown_key": 2, "revoked_key": 1}


def test_entry_beyond_report_limit_or_last_version_becomes_dummy(shuffler):
    for round_number, (version, target_count) in enumerate([(2**32 - 1, 0), (0, 1), (1, 1), (2, 0)], 1):
        counts = shuffler.count_columns(round_number, [shuffler.make_report(shuffler.target, version, 255)])
        assert_column_counts(counts, target_count=target_count, dummy_count=4 - target_count)


def test_share_is_identical_after_later_manifests_and_enrolments(shuffler):
    late = Identity()
    reports = [shuffler.make_report(shuffler.target), shuffler.make_report(late)]
    share = shuffler.send_manifest(1, reports)
    enroll_keys(shuffler.store, [[late.public_key]])
    revoke_keys(shuffler.store.directory, shuffler.target.public_key.hex())
    shuffler.restart_coshuffler()
    assert (
        shuffler.send_manifest(1, reports)
        == shuffler.send_manifest(1, reports[:1])
        == shuffler.send_manifest(1, reports, b"1" * 32)
        == share
    )
    assert shuffler.send_manifest(3, reports) == shuffler.send_manifest(2, reports * 3) == []
    assert shuffler.rejections == ["duplicate", "conflict", "conflict", "out_of_range", "wrong_length"]


async def run_first_round(harness):
    """Return the shuffler's and the co-shuffler's shares of round 1, as the analyzer opens them."""
    async with harness.run_in_background(harness.run_shufflers):
        async with harness.run_in_background(harness.run_analyzer):
            await harness.wait_until(lambda _: harness.models)
        await harness.inject_messages("reports", *harness.make_report(0, row=b"\xff" * harness.run.policy.row_bytes))
        await harness.wait_until(lambda _: len(harness.published["batches"]) == 2)
    derive_shared_key = get_identity(harness.open_analyzer_store).derive_shared_key
    chunks = [
        create_share_envelope(harness.run).open(message, derive_shared_key) for message in harness.published["batches"]
    ]
    return sorted(chunks, key=lambda chunk: chunk.sender != harness.run.get_public_key(Role.SHUFFLER))


@pytest.fixture
def harness(tmp_path):
    pacing = {"deadline_seconds": 0, "min_reports": 1}
    return RunHarness(tmp_path, dimensions=DIMENSIONS, pacing=pacing, privacy={"cover": DUMMY_ROW_COUNT})


async def test_coshuffler_cannot_cancel_shuffler_dummies(harness):
    peer_share, _ = await run_first_round(harness)
    with harness.open_coshuffler_store() as store:
        manifest, _ = store.load_manifest()
        ((public_key, version, nonce),) = manifest.iter_entries()
        key = derive_mask_key(
            store.registry.get_shared_keys([public_key])[public_key],
            public_key,
            store.get_identity().public_key,
            harness.run.digest,
            version,
            nonce,
        )
    masks = np.zeros((4, harness.run.policy.row_bytes), np.uint8)
    masks[0] = np.frombuffer(apply_mask(masks[0].tobytes(), key), np.uint8)
    local_share = make_share_without_dummies(harness.run.policy, manifest.seed, masks)
    assert_column_counts(
        combine_shares(harness.run.policy, local_share, decode_share_chunk(peer_share, harness.run)[1]),
        target_count=1,
        dummy_count=3,
    )


async def test_coshuffler_cannot_decrypt_reports_or_shuffler_share(harness):
    await run_first_round(harness)
    identity = get_identity(harness.open_coshuffler_store)
    (share,) = (
        message for message in harness.published["batches"] if harness.run.get_public_key(Role.SHUFFLER) in message
    )
    for envelope, message in (
        (create_report_envelope(harness.run), *harness.make_report(0)),
        (create_share_envelope(harness.run), share),
    ):
        with pytest.raises(MessageRejectedError, match="forged"):
            envelope.open(message, identity.derive_shared_key)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"manifest_hash": bytes(32)}, "conflict"),
        ({"previous_chain_hash": b"1" * 32}, "broken_chain"),
        ({"invalid_count": 5}, "malformed"),
        ({"level_counts": (4, 1, 0)}, "malformed"),
    ],
)
async def test_analyzer_combines_only_consistent_shares_once(harness, change, reason):
    first, second = await run_first_round(harness)
    header, column_chunk = decode_share_chunk(second, harness.run)
    assert header.previous_chain_hash == INITIAL_CHAIN_HASH
    with harness.open_analyzer_store() as analyzer_store:
        receiver = ShareReceiver(harness.run, analyzer_store)
        assert receiver.add_chunk(first) is None
        with pytest.raises(MessageRejectedError, match="duplicate"):
            receiver.add_chunk(first)
        with pytest.raises(MessageRejectedError, match=reason):
            receiver.add_chunk(second._replace(data=header._replace(**change).encode() + column_chunk))
        assert receiver.add_chunk(second).level_counts == (1, 0, 0)


async def test_coshuffler_cannot_set_level_counts(harness):
    first, second = await run_first_round(harness)
    header, column_chunk = decode_share_chunk(second, harness.run)
    with harness.open_analyzer_store() as analyzer_store:
        receiver = ShareReceiver(harness.run, analyzer_store)
        receiver.add_chunk(second._replace(data=header._replace(level_counts=(0, 0, 4)).encode() + column_chunk))
        assert receiver.add_chunk(first).level_counts == (1, 0, 0)


@pytest.mark.parametrize("other", [Role.COSHUFFLER, Role.ANALYZER])
@pytest.mark.parametrize("transform_key", [bytes, make_key_alias])
def test_run_rejects_shuffler_key_for_another_worker(harness, other, transform_key):
    values = json.loads(harness.run.text) | {
        other.value: transform_key(harness.run.get_public_key(Role.SHUFFLER)).hex()
    }
    with pytest.raises(UserError, match="different keys"):
        type(harness.run).parse(values, "invitation")


@pytest.mark.slow
async def test_registry_mismatch_shows_in_status_and_run_continues(tmp_path):
    harness = RunHarness(tmp_path)
    revoke_keys(tmp_path / "coshuffler", harness.get_client_key(0).public_key.hex())
    await harness.run_all_roles()
    assert get_status(tmp_path / "coshuffler").voided == get_status(tmp_path).voided == {"revoked_key": 3}
    assert get_status(tmp_path / "analyzer").voided == {"by_coshuffler": 3}
    assert (harness.reconcile_reports().lost, harness.reconcile_reports().is_consistent) == (3, False)


@pytest.mark.slow
async def test_invalidated_reports_are_not_counted_and_leave_model_unchanged(tmp_path):
    harness = RunHarness(tmp_path)
    revoke_keys(tmp_path / "coshuffler", str(tmp_path / "client" / "public.key"))
    await harness.run_all_roles()
    assert harness.get_report_counts() == [0, 0, 0]
    assert not harness.models[-1].weights.any()
    assert get_status(tmp_path / "coshuffler").applied == get_status(tmp_path).applied == 0
