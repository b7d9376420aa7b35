"""A client of wire version 1, written from docs/wire-format.md alone, understands the product and is understood.

`ReferenceClient` uses only msgpack, hashlib, json, blake3 and PyNaCl, as a client in another language would.
"""

import hashlib
import json
import re
import tomllib
from pathlib import Path

import msgpack
import numpy as np
import pytest
from blake3 import blake3
from nacl.public import Box
from nacl.signing import SigningKey, VerifyKey

from shufflefl_mq.config.run_file import RunFile, build_run
from shufflefl_mq.parties.runtime.party_files import read_public_keys, write_invitation
from shufflefl_mq.privacy.mechanisms.batch import ShuffledBatch
from shufflefl_mq.protocol.invitation import BrokerCredentials, Login
from shufflefl_mq.protocol.keys import Identity
from shufflefl_mq.protocol.layout import TensorSpec
from shufflefl_mq.protocol.messages.models import GlobalModel, ModelHeader, sign_model
from shufflefl_mq.protocol.messages.payloads import (
    ReportCodec,
    count_report_bytes,
    create_batch_envelope,
    create_report_envelope,
    encode_batch,
)
from shufflefl_mq.protocol.messages.sealing import Envelope
from shufflefl_mq.protocol.roles import Role
from shufflefl_mq.protocol.run import Run
from shufflefl_mq.transport.topology import Topology

ROOT = Path(__file__).parents[2]
SPECIFICATION = (ROOT / "docs" / "wire-format.md").read_text()
VECTORS = list(map(json.loads, re.findall(r"```json\n(.*?)```", SPECIFICATION, re.DOTALL)))
CHUNK = 1_048_576
SHUFFLER, ANALYZER = Identity(), Identity()


def create_box(secret, public):
    return Box(secret.to_curve25519_private_key(), VerifyKey(public).to_curve25519_public_key())


def seal_report(key, shuffler, digest, version, payload, nonce=None):
    chunks = [payload[start : start + CHUNK] for start in range(0, len(payload), CHUNK)]
    for index, data in enumerate(chunks):
        plaintext = msgpack.packb(["report", digest, version.to_bytes(4, "big"), index, len(chunks), data])
        sealed = create_box(key, shuffler).encrypt(plaintext, nonce)
        yield msgpack.packb([1, "report", bytes(key.verify_key), sealed.nonce, sealed.ciphertext])


class ReferenceClient:
    def __init__(self):
        self.key = SigningKey.generate()
        self.key_file = f"shufflefl-1 client {bytes(self.key.verify_key).hex()}\n"

    def accept(self, invitation):
        self.run, self.policy = invitation["run"], invitation["run"]["policy"]
        text = json.dumps(self.run, sort_keys=True, separators=(",", ":"))
        self.digest = hashlib.sha256(text.encode()).digest()
        assert (invitation["format"], invitation["role"]) == (1, "client")
        assert invitation["digest"] == self.digest.hex()
        assert invitation["holder"] == hashlib.sha256(bytes(self.key.verify_key)).hexdigest()

    def count_row_bytes(self):
        is_bits = self.policy["mechanism"] == "bits"
        return self.policy["padded_dimensions"] // 8 if is_bits else self.policy["dimensions"]

    def seal_report(self, version, level, row):
        shuffler = bytes.fromhex(self.run["shuffler"])
        return list(seal_report(self.key, shuffler, self.digest, version, bytes([level]) + row))

    def read_model(self, messages):
        headers, chunks = set(), {}
        for message in messages:
            wire_version, outer_kind, signed_header, signature, data = msgpack.unpackb(message)
            VerifyKey(bytes.fromhex(self.run["analyzer"])).verify(signed_header, signature)
            kind, digest, version, batch, final, index, checksum, policy = msgpack.unpackb(signed_header)
            assert (wire_version, outer_kind, kind, digest) == (1, "model", "model", self.digest)
            assert (checksum, json.loads(policy)) == (blake3(data).digest(), self.policy)
            headers.add((version, batch, final))
            chunks[index] = data
        size = 4 * self.policy["dimensions"]
        lengths = [min(CHUNK, size - start) for start in range(0, size, CHUNK)]
        ordered = [chunks[index] for index in range(len(chunks))]
        assert list(map(len, ordered)) == (lengths if len(lengths) == 1 else [*lengths, 0])
        (header,) = headers
        return header, b"".join(ordered)


@pytest.fixture(params=[("bits", 650), ("laplace", CHUNK + 5)], ids=["bits in one chunk", "laplace in several"])
def enrolled(request, tmp_path):
    mechanism, dimensions = request.param
    client = ReferenceClient()
    (tmp_path / "public.key").write_text(client.key_file)
    public_keys = read_public_keys(tmp_path / "public.key", Role.CLIENT)

    privacy = {"mechanism": mechanism, "delta": 2.5e-7, "clip": 1, "colluding": 0, "trusted_shuffler": True}
    settings = RunFile.parse({"evaluation": False, "privacy": privacy}, "test")
    layout = (TensorSpec(name='wéight\t"\x7f😀', shape=(dimensions, 1)),)
    run = build_run(
        settings,
        layout,
        population=4,
        public_keys={Role.SHUFFLER: SHUFFLER.public_key, Role.ANALYZER: ANALYZER.public_key},
    )
    old = json.loads(run.text)
    del old["wire_version"], old["policy"]["cover"], old["policy"]["trusted_shuffler"]
    if old["policy"].pop("gauges", None):
        del old["policy"]["max_bias"]
        old["policy"] |= {"padded_dimensions": 672, "block_length": 672}
    run = Run.parse(old, "a run of wire version 1")
    credentials = BrokerCredentials(urls=("amqp://127.0.0.1/",), login=Login(user="user", password="password"))
    write_invitation(tmp_path / "invitation.toml", "client", public_keys, run, credentials)
    client.accept(tomllib.loads((tmp_path / "invitation.toml").read_text(encoding="utf-8")))
    return client, run


def test_the_canonical_text_spells_strings_and_numbers_as_specified(enrolled):
    _, run = enrolled
    assert r'{"name":"w\u00e9ight\t\"\u007f\ud83d\ude00","shape":[' in run.text
    assert '"clip":1.0,"cohort":4,"colluding":0,"delta":2.5e-07,' in run.text


def test_the_shuffler_decodes_the_clients_report(enrolled):
    client, run = enrolled
    row = np.random.default_rng(0).integers(255, size=client.count_row_bytes(), dtype=np.uint8).tobytes()
    messages = client.seal_report(39, 2, row)
    chunks = [create_report_envelope(run).open(message, SHUFFLER.derive_shared_key) for message in messages]
    assert {(chunk.sender, chunk.sequence_number) for chunk in chunks} == {(bytes(client.key.verify_key), 39)}
    payload = b"".join(chunk.data for chunk in chunks)
    assert ReportCodec(run).decode(payload) == (2, b"", row)
    assert sum(map(len, messages)) == count_report_bytes(run.policy)


def test_the_client_reads_the_analyzers_model(enrolled):
    client, run = enrolled
    weights = np.random.default_rng(0).random(run.policy.dimensions, np.float32)
    messages = list(sign_model(GlobalModel(ModelHeader(3, 2, True), weights), run, ANALYZER))
    assert client.read_model(reversed(messages)) == ((3, 2, True), weights.astype("<f4").tobytes())


def test_a_batch_is_laid_out_as_specified(enrolled):
    client, run = enrolled
    envelope, key = create_batch_envelope(run), SHUFFLER.derive_shared_key(ANALYZER.public_key)
    (message,) = envelope.seal(SHUFFLER.public_key, key, 258, encode_batch(ShuffledBatch("rows", b"\0\xff", b"data")))
    *head, nonce, box = msgpack.unpackb(message)
    plaintext = create_box(SigningKey(ANALYZER.seed), SHUFFLER.public_key).decrypt(box, nonce)
    payload = msgpack.packb(["rows", b"\0\xff", b"data"])
    assert head == [1, "batch", SHUFFLER.public_key]
    assert msgpack.unpackb(plaintext) == ["batch", client.digest, b"\0\0\1\2", 0, 1, payload]


def test_the_report_vector():
    (vector,) = (candidate for candidate in VECTORS if "message" in candidate)
    seed, shuffler_seed, digest, payload, nonce = (
        bytes.fromhex(vector[key]) for key in ("client_seed", "shuffler_seed", "digest", "payload", "nonce")
    )
    message, shuffler = bytes.fromhex("".join(vector["message"])), Identity(shuffler_seed)
    sealed = seal_report(SigningKey(seed), shuffler.public_key, digest, vector["version"], payload, nonce)
    assert list(sealed) == [message]
    chunk = Envelope("report", digest, len(payload), 1).open(message, shuffler.derive_shared_key)
    assert chunk == (Identity(seed).public_key, vector["version"], 0, 1, payload)


def test_the_specification_names_every_route_as_the_topology_does():
    topology = Topology("NAME", 0)
    assert f"`{topology.get_exchange_name('ROUTE')}`" in SPECIFICATION
    assert f"`{topology.get_queue_name('ROUTE')}`" in SPECIFICATION
    for route, arguments in topology.get_queue_arguments().items():
        assert f"| `{route}` | {arguments['x-queue-type']} |" in SPECIFICATION
