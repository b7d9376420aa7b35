"""Each client's update is one of many candidate vectors. An operator tries to identify each, from all its data.

Chance is 1 in 2,000, and the models alone narrow that to the 60 candidates in the run. So an operator that is right for
a quarter of the clients knows more than the models say, at a false-alarm rate below 1e-12.
"""

from collections import defaultdict

import numpy as np
import pytest

from shufflefl_mq.aggregation.model_update import TrainingResult
from shufflefl_mq.deployment.keygen import open_store
from shufflefl_mq.privacy.mechanisms.bits.rotation import Rotation
from shufflefl_mq.privacy.secret_sharing.masks import apply_mask, derive_mask_key
from shufflefl_mq.protocol.messages.manifests import Manifest, create_manifest_envelope
from shufflefl_mq.protocol.messages.payloads import create_report_envelope
from shufflefl_mq.protocol.roles import Role
from tests.support.harness import SINGLE_SHUFFLER, RunHarness

CLIENTS, DIMENSIONS, ROUNDS = 60, 784, 10
CANDIDATES = np.random.default_rng(0).standard_normal((2000, DIMENSIONS), np.float32)


async def run_training(directory, privacy):
    harness = RunHarness(
        directory,
        clients=CLIENTS,
        dimensions=DIMENSIONS,
        rounds=ROUNDS,
        optimiser={"learning_rate": 0.5},
        privacy={"epsilon": 4, "clip": 1} | privacy,
    )
    harness.learner.train = lambda _, clients, *__: TrainingResult(
        CANDIDATES[list(clients)], [b""] * len(clients), np.ones(len(clients), np.float32), {}
    )
    # The shufflers erase their keys when the run ends.
    harness.identities = {role: get_identity(harness, role) for role in harness.run.workers}
    await harness.run_all_roles()
    return harness


def get_identity(harness, role):
    with open_store(harness.root / role) as store:
        return store.get_identity()


def get_shuffler_rows(harness):
    derive_shared_key = harness.identities[Role.SHUFFLER].derive_shared_key
    chunks = (
        create_report_envelope(harness.run).open(message, derive_shared_key) for message in harness.published["reports"]
    )
    return {(chunk.sender, chunk.sequence_number): chunk.data[-harness.run.policy.row_bytes :] for chunk in chunks}


def get_coshuffler_rows(harness):
    identity, run, masks = harness.identities[Role.COSHUFFLER], harness.run, {}
    for message in harness.published["manifests"]:
        for public_key, version, nonce in Manifest(
            0, create_manifest_envelope(run).open(message, identity.derive_shared_key).data
        ).iter_entries():
            key = derive_mask_key(
                identity.derive_shared_key(public_key), public_key, identity.public_key, run.digest, version, nonce
            )
            masks[public_key, version] = apply_mask(bytes(run.policy.row_bytes), key)
    return masks


def compute_identification_rate(harness, rows, models_weight):
    """Match each client's mean row, with the models' movement as a prior, against every candidate."""
    by_client, rotation = defaultdict(list), Rotation.from_policy(harness.run.policy)
    for (public_key, _), row in rows.items():
        by_client[public_key].append(np.unpackbits(np.frombuffer(row, np.uint8)) - np.float32(0.5))
    with harness.open_ledger() as ledger:
        means = np.stack([np.mean(by_client[public_key], axis=0) for public_key in ledger.get_public_keys()])
    guesses, model_delta = rotation.apply_inverse(means)[:, :DIMENSIONS], -harness.models[-1].weights
    guesses = guesses / np.linalg.norm(guesses, axis=1, keepdims=True) + models_weight * model_delta / np.linalg.norm(
        model_delta
    )
    return np.mean((guesses @ CANDIDATES.T).argmax(axis=1) == np.arange(CLIENTS))


@pytest.mark.slow
async def test_trusted_shuffler_identifies_updates(tmp_path):
    harness = await run_training(tmp_path, SINGLE_SHUFFLER)
    assert compute_identification_rate(harness, get_shuffler_rows(harness), models_weight=0) > 0.5


@pytest.mark.slow
async def test_neither_shuffler_identifies_updates_and_no_mask_repeats(tmp_path):
    harness = await run_training(tmp_path, {})
    masked, masks = get_shuffler_rows(harness), get_coshuffler_rows(harness)
    assert compute_identification_rate(harness, masked, models_weight=1e6) <= 1 / CLIENTS
    for rows in (masked, masks):
        assert max(compute_identification_rate(harness, rows, weight) for weight in (0, 0.3, 1, 3)) < 0.25

    blocks = [mask[start : start + 16] for mask in masks.values() for start in range(0, len(mask) - 15, 16)]
    assert (len(masks), len(set(blocks))) == (CLIENTS * ROUNDS, len(blocks))

    # The attack itself is sound: the two together succeed. And no directory holds a row in the clear.
    rows = {name: bytes(np.frombuffer(masked[name], "u1") ^ np.frombuffer(masks[name], "u1")) for name in masked}
    assert compute_identification_rate(harness, rows, models_weight=0) > 0.5
    stored = b"".join(path.read_bytes() for role in harness.run.workers for path in (harness.root / role).iterdir())
    assert not any(row[:16] in stored for row in rows.values())


@pytest.mark.parametrize("changed", range(6))
def test_mask_key_depends_on_every_report_field(changed):
    fields = [bytes(32), bytes(32), bytes(32), bytes(32), 0, bytes(16)]
    other = [*fields[:changed], 1 if changed == 4 else b"\1" + fields[changed][1:], *fields[changed + 1 :]]
    assert derive_mask_key(*fields) != derive_mask_key(*other)
