"""A client and a shuffler written from docs/wire-format.md alone agree with the product, at wire version 3."""

import hashlib
import io
import json
import math
import os
import struct
import tomllib
from itertools import count

import msgpack
import numpy as np
import pytest
from blake3 import blake3
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from nacl.signing import SigningKey, VerifyKey

from shufflefl_mq.aggregation.model_update import clip_and_append_statistics
from shufflefl_mq.deployment.enrolment import enroll_clients
from shufflefl_mq.deployment.run_creation import invite_workers
from shufflefl_mq.privacy.random.keystream import Keystream, derive_key
from shufflefl_mq.privacy.secret_sharing.masks import apply_mask, derive_mask_key
from shufflefl_mq.privacy.secret_sharing.permutation import permute_columns
from shufflefl_mq.protocol.invitation import BrokerCredentials, Login
from shufflefl_mq.protocol.keys import Identity
from shufflefl_mq.protocol.messages.framing import MessageRejectedError
from shufflefl_mq.protocol.messages.models import (
    GlobalModel,
    ModelAssembler,
    ModelHeader,
    ModelScales,
    sign_model,
    verify_model_chunk,
)
from shufflefl_mq.protocol.roles import Role
from tests.protocol.test_specification import VECTORS, create_box
from tests.support.harness import RunHarness, make_small_run


def derive_reference_key(signed_header, *fields):
    fields = (field.to_bytes(4, "big") if isinstance(field, int) else field for field in fields)
    return blake3(b"".join(fields), derive_key_context=f"shufflefl-mq 2 {signed_header}").digest()


def open_reference_stream(key):
    return Cipher(algorithms.AES(key), modes.CTR((2).to_bytes(16, "big"))).encryptor()


def derive_reference_mask_key(key, coshuffler, digest, version, nonce):
    box_key = create_box(key, coshuffler).shared_key()
    return derive_reference_key("mask", box_key, bytes(key.verify_key), coshuffler, digest, version, nonce)


def permute_reference(rows, key, cover=0):
    height, width, stream = len(rows), len(rows[0]), open_reference_stream(key)
    words = (word for _ in count() for (word,) in struct.iter_unpack("<I", stream.update(bytes(4096))))
    k = 4 if height <= 64 else 2 if height <= 16384 else 1
    tile_width = 32 if height <= 384 else 8 if height <= 32768 else 1
    rows = [bytearray(row) + bytes(-width % tile_width) for row in rows]
    for start in range(0, width, tile_width):
        columns = [(1 << bit, byte) for bit in range(8) for byte in range(start, start + tile_width)]
        for i in range(max(1, cover), height):
            outcomes = (i + 1) ** k
            for c, (bit, byte) in enumerate(columns):
                if c % k == 0:
                    w = next(w for w in words if w * outcomes % 2**32 >= 2**32 % outcomes)
                j, w = divmod(w * (i + 1), 2**32)
                differs = (rows[i][byte] ^ rows[j][byte]) & bit
                rows[i][byte] ^= differs
                rows[j][byte] ^= differs
    return [bytes(row[:width]) for row in rows]


def open_reference_message(message, key):
    version, kind, sender, nonce, box = msgpack.unpackb(message)
    box_key = create_box(key, sender).shared_key()
    if kind == "share":
        plaintext = AESGCM(derive_reference_key("share key", box_key, nonce)).decrypt(bytes(12), box, None)
    else:
        plaintext = create_box(key, sender).decrypt(box, nonce)
    assert nonce == derive_reference_key("nonce", box_key, plaintext)[:24]
    inner_kind, _digest, number, index, total, data = msgpack.unpackb(plaintext)
    assert (version, inner_kind) == (3, kind)
    return kind, int.from_bytes(number, "big"), index, total, data


def compute_reference_bins(size):
    position, bins = min(max(math.log(size, 4) + 14, 0), 39), [0] * 40
    below = min(math.floor(position), 38)
    bins[below : below + 2] = 0.6 * math.sqrt(below + 1 - position), 0.6 * math.sqrt(position - below)
    return bins


def encode_reference_values(update, loss, version, clip, loss_scale):
    length, angle = math.hypot(*update), 2 * math.pi * version / 12
    phase, clipped = [0.12 * math.cos(angle), 0.12 * math.sin(angle)], [x / max(clip, length) for x in update]
    if loss_scale == 0:
        return (
            [0.5 * x for x in clipped]
            + [0] * 3
            + phase
            + compute_reference_bins(length)
            + compute_reference_bins(abs(loss))
        )
    statistics = [0.18 * (length > clip), 0.18 * (length <= clip), 0.12 * min(max(1 - loss / loss_scale, -1), 1)]
    return [0.968 * x for x in clipped] + statistics + phase + [0] * 80


@pytest.mark.parametrize("scales", [ModelScales(4.0**-14, 0.0), ModelScales(0.3, 2.0), ModelScales(1e6, 0.01)])
@pytest.mark.parametrize(("size", "loss"), [(1e-12, 0.7), (0.2, -3.0), (1e17, 1e30)])
def test_the_reference_client_takes_its_scales_from_the_model_and_sends_the_same_statistics(scales, size, loss):
    analyzer, update = Identity(), np.float32([size, -2 * size, 0])
    run = make_small_run(3, analyzer=analyzer)
    (message,) = sign_model(GlobalModel(ModelHeader(17, 17, False), update, scales), run, analyzer)
    _, _, signed_header, signature, _ = msgpack.unpackb(message)
    _, _, version, _, _, _, _, policy, clip, loss_scale, *_ = msgpack.unpackb(
        VerifyKey(analyzer.public_key).verify(signed_header, signature)
    )
    values = encode_reference_values(update.tolist(), loss, version, clip, loss_scale)
    assert len(values) == 3 + json.loads(policy)["gauges"]
    actual = clip_and_append_statistics(update[None], np.float32([loss]), verify_model_chunk(message, run).scales, 17)
    assert actual[0] == pytest.approx(values, abs=1e-5)


@pytest.mark.parametrize("scales", [(0, 1), (-1, 1), (math.nan, 1), (math.inf, 1), (1, -1), (1, math.nan)])
def test_a_model_with_scales_out_of_range_is_rejected(scales):
    analyzer = Identity()
    run = make_small_run(3, analyzer=analyzer)
    (message,) = sign_model(GlobalModel(ModelHeader(0, 0, False), np.zeros(3), ModelScales(*scales)), run, analyzer)
    with pytest.raises(MessageRejectedError, match="malformed"):
        verify_model_chunk(message, run)


def decode_reference_weights(data, dimensions):
    data, weights = io.BytesIO(data), []
    (step_size,) = np.frombuffer(data.read(4), "<f4")
    for start in range(0, math.ceil(dimensions / 256), 1024):
        blocks = min(1024, math.ceil(dimensions / 256) - start)
        lows, widths, levels = np.frombuffer(data.read(4 * blocks), "<f4"), data.read(blocks), {}
        for width in sorted(set(widths)):
            values, shift = [0] * 256 * widths.count(width), 0
            while shift < width:
                k = next(k for k in (8, 4, 2, 1) if k <= width - shift)
                plane = data.read(len(values) * k // 8)
                for i in range(len(values)):
                    values[i] += (plane[i % len(plane)] >> k * (i // len(plane))) % 2**k << shift
                shift += k
            levels[width] = iter(np.array(values, "<u4").reshape(-1, 256))
        for low, width in zip(lows, widths, strict=True):
            block = next(levels[width])
            weights += list(block.view("<f4") if width == 32 else block.astype("<f4") * step_size + low)
    assert not data.read()
    return np.array(weights[:dimensions])


def test_the_reference_client_reads_a_quantised_model_and_the_final_one_is_exact():
    analyzer, rng = Identity(), np.random.default_rng(0)
    weights = (rng.normal(size=(1100, 256)) * 2.0 ** rng.integers(-12, 14, (1100, 1))).astype("f4").ravel()[5:]
    run = make_small_run(len(weights), analyzer=analyzer)
    messages = list(sign_model(GlobalModel(ModelHeader(1, 1, False), weights), run, analyzer, 0.01))
    fields = [msgpack.unpackb(message) for message in messages]
    data = b"".join(chunk[4] for chunk in fields)
    assert [(msgpack.unpackb(chunk[2])[10], len(chunk[4])) for chunk in fields] == [
        (len(data), n) for n in (len(data), 0)
    ]
    assembler = ModelAssembler(verify_model_chunk(messages[0], run), run)
    *_, actual = (assembler.add_chunk(verify_model_chunk(message, run)) for message in messages)
    assert decode_reference_weights(data, len(weights)).tobytes() == actual.weights.tobytes()
    assert np.abs(actual.weights - weights).max() < 0.007
    final = sign_model(GlobalModel(ModelHeader(2, 2, True), weights), run, analyzer, 0.01)
    assert b"".join(msgpack.unpackb(message)[4] for message in final) == weights.tobytes()


def test_the_mask_vector():
    (vector,) = (candidate for candidate in VECTORS if "pad" in candidate)
    seed, other, digest, nonce, key, mask = (
        bytes.fromhex(vector[name]) for name in ("client_seed", "coshuffler_seed", "digest", "nonce", "key", "pad")
    )
    client, coshuffler, version = Identity(seed), Identity(other).public_key, vector["version"]
    assert derive_reference_mask_key(SigningKey(seed), coshuffler, digest, version, nonce) == key
    assert (
        derive_mask_key(client.derive_shared_key(coshuffler), client.public_key, coshuffler, digest, version, nonce)
        == key
    )
    assert open_reference_stream(key).update(bytes(len(mask))) == apply_mask(bytes(len(mask)), key) == mask
    assert apply_mask(bytes(5), key, 19) == mask[19:]


@pytest.mark.parametrize("cover", [0, 3])
def test_the_permutation_vector(cover):
    (vector,) = (candidate for candidate in VECTORS if candidate.get("cover") == cover)
    seed, index = bytes.fromhex(vector["seed"]), vector["position"]
    rows, permuted = (list(map(bytes.fromhex, vector[name])) for name in ("rows", "permuted"))
    assert permute_reference(rows, derive_reference_key("permutation", seed, index), cover) == permuted
    assert (
        open_reference_stream(derive_reference_key("share pad", seed, index)).update(b"".join(permuted)).hex()
        == vector["share"]
    )
    matrix = np.array(list(map(list, rows)), np.uint8)
    permute_columns(matrix, Keystream(derive_key("permutation", seed, index.to_bytes(4))), cover)
    assert matrix.tobytes() == b"".join(permuted)


@pytest.mark.parametrize(
    ("height", "width"),
    [
        (1, 3),
        (2, 5),
        (64, 300),
        (65, 33),
        (384, 40),
        (385, 50),
        (16_384, 2),
        (16_385, 1),
        (32_769, 2),
        (65_537, 1),
    ],
)
@pytest.mark.slow
def test_the_permutation_matches_the_reference_at_every_size_of_draw_and_tile(height, width):
    matrix = np.random.default_rng(0).integers(256, size=(height, width), dtype=np.uint8)
    for cover in (0, 7 * height // 8):
        expected = permute_reference(matrix.tolist(), bytes(32), cover)
        permute_columns(matrix, Keystream(bytes(32)), cover)
        assert matrix.tobytes() == b"".join(expected)


def enroll_reference_client(harness, directory):
    """Enrol a reference client, and return the run that its invitation and its confirmation agree on."""
    key, credentials = (
        SigningKey.generate(),
        BrokerCredentials(urls=("amqp://127.0.0.1/",), login=Login(user="a", password="b")),
    )
    invite_workers(
        harness.root, harness.run, dict.fromkeys(Role, credentials), np.zeros(harness.run.policy.dimensions, np.float32)
    )
    (directory / "public.key").write_text(f"shufflefl-1 client {bytes(key.verify_key).hex()}\n")
    invitation, confirmation = (
        tomllib.loads(enroll_clients(harness.root / role, [directory / "public.key"])[1][0].read_text())
        for role in ("shuffler", "coshuffler")
    )
    assert confirmation == {"format": 1, "holder": invitation["holder"], "digest": invitation["digest"]}
    digest = hashlib.sha256(json.dumps(invitation["run"], sort_keys=True, separators=(",", ":")).encode()).digest()
    assert (digest.hex(), invitation["run"]["wire_version"]) == (invitation["digest"], 3)
    return key, invitation["run"], digest


@pytest.mark.slow
async def test_the_reference_client_is_understood_and_the_shares_are_laid_out_as_specified(tmp_path):
    harness = RunHarness(tmp_path / "run", clients=1)
    key, run, digest = enroll_reference_client(harness, tmp_path)
    row, nonce = os.urandom(run["policy"]["padded_dimensions"] // 8), os.urandom(16)
    masked = open_reference_stream(
        derive_reference_mask_key(key, bytes.fromhex(run["coshuffler"]), digest, 0, nonce)
    ).update(row)
    plaintext = msgpack.packb(["report", digest, bytes(4), 0, 1, b"\1" + nonce + masked])
    sealed = create_box(key, bytes.fromhex(run["shuffler"])).encrypt(plaintext)
    async with harness.run_in_background(harness.run_shufflers, harness.run_analyzer):
        await harness.inject_messages(
            "reports", msgpack.packb([3, "report", bytes(key.verify_key), sealed.nonce, sealed.ciphertext])
        )
        await harness.wait_until(lambda status: status.round == 1)

    with harness.open_coshuffler_store() as coshuffler, harness.open_analyzer_store() as analyzer:
        coshuffler_key, analyzer_key = (SigningKey(store.get_identity().seed) for store in (coshuffler, analyzer))
    *head, manifest = open_reference_message(harness.published["manifests"][0], coshuffler_key)
    assert (head, manifest[32:]) == (["manifest", 1, 0, 1], bytes(key.verify_key) + bytes(4) + nonce)
    shares = [open_reference_message(message, analyzer_key)[-1] for message in harness.published["batches"]]
    assert {share[:64] for share in shares} == {derive_reference_key("manifest", 1, manifest) + bytes(32)}
    assert {share[96:112] for share in shares} == {bytes(16), bytes(7) + b"\1" + bytes(8)}
    assert open_reference_stream(derive_reference_key("share pad", manifest[:32], 0)).update(masked) in [
        share[112:] for share in shares
    ]
    assert bytes(a ^ b for a, b in zip(*shares, strict=True))[112:] == row
