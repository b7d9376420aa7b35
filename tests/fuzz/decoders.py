"""Coverage-guided fuzzing of everything that reads untrusted bytes.

    pip install atheris
    python -m tests.fuzz.decoders report|batch|shares|model|files [CORPUS] [libFuzzer flags]

A decoder may raise only `MessageRejectedError` and `UserError`. An input's first byte selects a run or a file type.
For messages, the rest is a list of records, and a record's first byte picks how it is sent: as it is, or sealed or
signed with a valid key, which takes the fuzzer past the cryptography.
"""

import gc
import logging
import os
import sqlite3
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from types import FunctionType
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import tomli_w
from blake3 import blake3
from nacl import bindings

from shufflefl_mq.config.run_file import RunFile, UserSettings, build_run
from shufflefl_mq.errors import UserError
from shufflefl_mq.parties.analyzer.service import AnalyzerService
from shufflefl_mq.parties.analyzer.store import AnalyzerStore
from shufflefl_mq.parties.coshuffler.handler import CoshufflerHandler
from shufflefl_mq.parties.coshuffler.store import CoshufflerStore
from shufflefl_mq.parties.runtime.party_files import read_invitation, read_public_keys, write_invitation
from shufflefl_mq.parties.shuffler.handler import ShufflerHandler
from shufflefl_mq.parties.shuffler.store import ShufflerStore
from shufflefl_mq.privacy.random.generator import SecureRandom
from shufflefl_mq.protocol.invitation import BrokerCredentials, Login
from shufflefl_mq.protocol.keys import Identity, is_public_key
from shufflefl_mq.protocol.layout import TensorSpec
from shufflefl_mq.protocol.messages import framing, models, sealing
from shufflefl_mq.protocol.messages.framing import MessageRejectedError, decode_frame, encode_frame
from shufflefl_mq.protocol.messages.manifests import Manifest, ManifestEntry, create_manifest_envelope
from shufflefl_mq.protocol.messages.models import (
    GlobalModel,
    ModelAssembler,
    ModelHeader,
    sign_model,
    verify_model_chunk,
)
from shufflefl_mq.protocol.messages.payloads import (
    ReportCodec,
    create_batch_envelope,
    create_report_envelope,
    decode_batch,
    encode_batch,
)
from shufflefl_mq.protocol.messages.shares import INITIAL_CHAIN_HASH, ShareHeader, create_share_envelope
from shufflefl_mq.protocol.roles import Role
from shufflefl_mq.protocol.run import Run
from shufflefl_mq.storage.text_files import read_toml
from shufflefl_mq.transport.rabbitmq import RabbitMQ
from shufflefl_mq.transport.topology import Topology
from tests.privacy.builders import Mechanism

ROOT = Path(__file__).parents[2]
SHUFFLER, ANALYZER, *CLIENTS, COSHUFFLER = (Identity(bytes([number]) * 32) for number in range(6))

SEPARATOR = b"\n--\n"
MAX_RECORDS = 16
RAW, PLAINTEXT, PAYLOAD = range(3)
# Stands for the checksum of a chunk's data, which no fuzzer would find.
CHECKSUM = b"#" * 32
# Chunks of 1 MiB would put every path that joins them out of a fuzzer's reach.
SMALL_CHUNK_BYTES = 64

_TRACED = ("shufflefl_mq.", "tomllib.", "urllib.parse")
_BITS = {"epsilon": [1, 2], "cover": 1}  # A batch must fit in MAX_RECORDS chunks.
_LAPLACE = {"mechanism": "laplace", "per_value_epsilon": [0.5, 1], "top_share": 0.5}
_RUNS = (
    (12, _BITS | {"batch_form": "rows"}),
    (600, _BITS | {"batch_form": "rows", "sample": 2, "release_epsilon": 1}),
    (12, _BITS | {"batch_form": "counts", "sample": 2}),
    (70, _LAPLACE | {"batch_form": "rows", "sample": 2, "fill": 0.5}),
    (12, _LAPLACE | {"batch_form": "counts", "release_epsilon": 1}),
    (2, _LAPLACE | {"batch_form": "counts", "sample": 2}),
)


class Case(NamedTuple):
    """`decode` returns whether its input had an effect. Every seed has one."""

    decode: Callable[[bytes], bool]
    seeds: list[bytes]


@cache
def make_runs():
    """Both mechanisms in both forms. They never vary, so a corpus stays useful."""
    fuzz_runs = []
    for dimensions, privacy in _RUNS:
        pacing = {"deadline_seconds": 0, "min_reports": 2, "max_staleness": 1}
        settings = RunFile.parse(
            {"rounds": 8, "privacy": privacy | {"reports": 6, "trusted_shuffler": True}, "pacing": pacing},
            "fuzz",
        )
        layout = (TensorSpec(name="weights", shape=(dimensions,)),)
        run = build_run(
            settings,
            layout,
            population=3,
            public_keys={Role.SHUFFLER: SHUFFLER.public_key, Role.ANALYZER: ANALYZER.public_key},
        )
        values = run.model_dump() | {"name": "0" * 12}
        if run.policy.rotation_seed:
            values["policy"]["rotation_seed"] = "0" * 32
        fuzz_runs.append(Run.parse(values, "fuzz"))
    return fuzz_runs


def make_report_cases(directory, stack):
    return [_make_report_case(run, directory / str(index), stack) for index, run in enumerate(make_runs())]


def _make_report_case(run, directory, stack):
    ShufflerStore.create(directory, [SHUFFLER])
    store = stack.enter_context(ShufflerStore(directory))
    mechanism, envelope = Mechanism(run.policy), create_report_envelope(run)
    senders = [_Sender(envelope, client, SHUFFLER) for client in CLIENTS]
    store.registry.enroll_keys([(sender.public_key, sender.key) for sender in senders])
    store.registry.revoke_key(senders[-1].public_key)
    handler = ShufflerHandler(run, store, lambda: 0.0, lambda kind, reason: None)
    handler.apply_model_header(ModelHeader(0, 0, False))
    rewind, batches = _take_snapshot(store), create_batch_envelope(run)

    def decode(data):
        rewind()
        store._reload_index()
        for mode, body in _split_records(data):
            handler.ingest_messages(senders[mode // 3 % len(senders)].make_messages(mode, body))
            if number := handler.poll_round(has_backlog=False):
                # Whatever the shuffler admits must make a batch that the analyzer takes.
                messages = (message for _, message in handler.iter_messages(number))
                payload = b"".join(
                    batches.open(message_bytes, ANALYZER.derive_shared_key).data for message_bytes in messages
                )
                mechanism.aggregate(decode_batch(payload), SecureRandom())
                handler.apply_model_header(ModelHeader(number, number, number == run.rounds))
        return bool(store.pending_reports or store.last_closed_round)

    payload = ReportCodec(run).encode(1, b"", _make_rows(run, 1).tobytes(), is_last=False)
    rounds = [bytes([PAYLOAD + 3 * client, version]) + payload for version in (0, 1, 2, 0) for client in (0, 1)]
    return Case(decode, [*senders[0].make_seeds(0, payload), SEPARATOR.join(rounds)])


def make_batch_cases(directory, stack):
    return [_make_batch_case(run, directory / str(index), stack) for index, run in enumerate(make_runs())]


def _make_batch_case(run, directory, stack):
    AnalyzerStore.create(directory, [ANALYZER])
    analyzer_store = stack.enter_context(AnalyzerStore(directory))
    mechanism = Mechanism(run.policy)
    sender = _Sender(create_batch_envelope(run), SHUFFLER, ANALYZER)
    analyzer = AnalyzerService(run, analyzer_store, None, lambda: np.zeros(run.policy.dimensions, np.float32))
    analyzer._restore_checkpoint()
    rewind = _take_snapshot(analyzer_store)

    def decode(data):
        rewind()
        analyzer._restore_checkpoint()
        for mode, body in _split_records(data):
            analyzer._ingest_messages(sender.make_messages(mode, body))
        header = analyzer_store.get_header()
        assert all(np.isfinite(values).all() for values in analyzer_store.load_checkpoint(header).values())
        return header.batch > 0

    payload = encode_batch(mechanism.shuffle([_make_rows(run, 2)], [0, 1], SecureRandom()))
    rounds = [bytes([PAYLOAD, number]) + payload for number in (1, 1, 2)]
    return Case(decode, [*sender.make_seeds(1, payload), SEPARATOR.join(rounds)])


def make_share_cases(directory, stack):
    """A shuffler sends what it likes: its records alternate between the co-shuffler and the analyzer."""
    policy = make_runs()[0].policy.model_copy(update={"trusted_shuffler": False})
    run = make_runs()[0].model_copy(update={"policy": policy, "coshuffler": COSHUFFLER.public_key.hex()})
    CoshufflerStore.create(directory / "coshuffler", [COSHUFFLER])
    AnalyzerStore.create(directory / "analyzer", [ANALYZER])
    store = stack.enter_context(CoshufflerStore(directory / "coshuffler"))
    analyzer_store = stack.enter_context(AnalyzerStore(directory / "analyzer"))
    store.registry.enroll_keys(
        [(client.public_key, client.derive_shared_key(COSHUFFLER.public_key)) for client in CLIENTS]
    )
    handler = CoshufflerHandler(run, store, lambda: 0.0, lambda kind, reason: None)
    analyzer = AnalyzerService(run, analyzer_store, None, lambda: np.zeros(run.policy.dimensions, np.float32))
    analyzer._restore_checkpoint()
    rewinds = _take_snapshot(store), _take_snapshot(analyzer_store), analyzer._restore_checkpoint
    manifests = _Sender(create_manifest_envelope(run), SHUFFLER, COSHUFFLER)
    shares = _Sender(create_share_envelope(run), SHUFFLER, ANALYZER)

    def decode(data):
        for rewind in rewinds:
            rewind()
        for mode, body in _split_records(data):
            if mode // 3 % 2:
                analyzer._ingest_messages(shares.make_messages(mode, body))
            else:
                handler.ingest_messages(manifests.make_messages(mode, body))
                analyzer._ingest_messages([message for _, message in handler.iter_messages(store.last_closed_round)])
        header = analyzer_store.get_header()
        assert all(np.isfinite(values).all() for values in analyzer_store.load_checkpoint(header).values())
        return header.batch > 0

    manifest = Manifest.from_entries(
        1, bytes(32), (ManifestEntry(client.public_key, 0, bytes(16)) for client in CLIENTS)
    )
    header = ShareHeader(manifest.hash, INITIAL_CHAIN_HASH, bytes(32), (1, 1), 0).encode()
    share = bytes([PAYLOAD + 3, 1]) + header + bytes(policy.row_count * policy.row_bytes)
    return [Case(decode, [seed + SEPARATOR + share for seed in manifests.make_seeds(1, manifest.payload)])]


def make_model_cases(_directory, _stack):
    return [
        _make_model_case(run)
        for run in make_runs()
        if models.count_model_chunks(run, models.count_model_bytes(run)) <= MAX_RECORDS
    ]


def _make_model_case(run):
    def sign(body):
        split = int.from_bytes(body[:1])
        data, signed_header = body[1 : 1 + split], body[1 + split :]
        signed_header = signed_header.replace(CHECKSUM, blake3(data).digest())
        return encode_frame(run.wire_version, "model", signed_header, ANALYZER.sign(signed_header), data)

    def decode(data):
        assemblers, is_complete = {}, False
        for mode, body in _split_records(data):
            with suppress(MessageRejectedError):
                chunk = verify_model_chunk(sign(body) if mode % 2 else body, run)
                assembler, chunks = assemblers.setdefault(chunk.header, (ModelAssembler(chunk, run), {}))
                model, chunks[chunk.chunk_index] = assembler.add_chunk(chunk), chunk.data
                if model:
                    joined = b"".join(chunk_data for _, chunk_data in sorted(chunks.items()))
                    assert model.weights.shape == (run.policy.dimensions,)
                    assert model.weights.tobytes() == joined or len(joined) < models.count_model_bytes(run)
                    is_complete = True
        return is_complete

    def unsign(message):
        signed_header, _, data = decode_frame(message, run.wire_version, "model", len(message), bytes, bytes, bytes)
        return bytes([PLAINTEXT, len(data)]) + data + signed_header.replace(blake3(data).digest(), CHECKSUM)

    model = GlobalModel(ModelHeader(2, 1, True), np.arange(run.policy.dimensions, dtype=np.float32))
    messages = list(sign_model(model, run, ANALYZER))
    raw_records = SEPARATOR.join(bytes([RAW]) + message for message in messages)
    return Case(decode, [raw_records, SEPARATOR.join(map(unsign, messages))])


def make_file_cases(directory, _stack):
    path = directory / "file"

    def case(read, *seeds):
        def decode(data):
            path.write_bytes(data)
            read()
            return True

        return Case(decode, list(seeds))

    def parse_invitation():
        parsed = read_invitation(path)
        RabbitMQ(parsed.broker, Topology.from_run(parsed.run))  # Reads the addresses, and connects to none.

    def parse_run():
        """An invitation's run, as its maker could alter it and still give the right digest."""
        run = Run.parse(read_toml(path), "run")
        assert Run.from_text(run.text).digest == run.digest

    def parse_keys(role):
        assert all(map(is_public_key, read_public_keys(path, role)))

    def invite(run):
        login = Login(user="user", password="password")
        credentials = BrokerCredentials(urls=("amqp://127.0.0.1:5672/run", "amqp://[::1]/%2F"), login=login)
        write_invitation(path, "shuffler", [SHUFFLER.public_key], run, credentials, login)
        return path.read_bytes()

    def dump_toml(value):
        return tomli_w.dumps(value.model_dump(mode="json", exclude_none=True)).encode()

    run_files = [(ROOT / name).read_bytes() for name in ("deploy/run.toml", "examples/patent.toml")]
    cluster = b'task = "own.py:task"\nbroker = {urls = ["amqps://localhost:5671/"], ca_file = "ca.pem"}'
    lines = [f"shufflefl-1 client {client.public_key.hex()}  # a name\n".encode() for client in CLIENTS]
    return [
        case(
            lambda: UserSettings(path).resolve_settings(),
            *run_files,
            cluster,
            dump_toml(RunFile()).replace(b"urls = []", b""),
        ),
        case(parse_invitation, invite(make_runs()[1]), invite(make_runs()[3])),
        case(parse_run, dump_toml(make_runs()[1]), dump_toml(make_runs()[3])),
        case(partial(parse_keys, Role.CLIENT), b"".join(lines)),
        case(partial(parse_keys, Role.SHUFFLER), lines[0].replace(b"client", b"shuffler")),
    ]


TARGETS = {
    "report": make_report_cases,
    "batch": make_batch_cases,
    "shares": make_share_cases,
    "model": make_model_cases,
    "files": make_file_cases,
}


@contextmanager
def open_target(name):
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="shufflefl-fuzz-")))
        for module in (framing, sealing, models):
            stack.enter_context(patch.object(module, "CHUNK_BYTES", SMALL_CHUNK_BYTES))
        cases = TARGETS[name](directory, stack)

        def decode(data):
            try:
                return cases[int.from_bytes(data[:1]) % len(cases)].decode(data[1:])
            except MessageRejectedError, UserError:
                return False

        yield Case(decode, [bytes([index]) + seed for index, case in enumerate(cases) for seed in case.seeds])


class _Sender:
    """Holds a valid key, and sends whatever it is given."""

    def __init__(self, envelope, identity, receiver):
        self.envelope, self.public_key, self.key = (
            envelope,
            identity.public_key,
            identity.derive_shared_key(receiver.public_key),
        )

    def make_messages(self, mode, body):
        if mode % 3 == PAYLOAD:
            return list(self.envelope.seal(self.public_key, self.key, int.from_bytes(body[:1]), body[1:]))
        if mode % 3 == PLAINTEXT:
            nonce = os.urandom(bindings.crypto_box_NONCEBYTES)
            box = self.envelope.encrypt_box(body, nonce, self.key)
            return [encode_frame(self.envelope.wire_version, self.envelope.kind, self.public_key, nonce, box)]
        return [body]

    def make_seeds(self, number, payload):
        """The same payload, sent in each of the three ways."""
        joined = bytes([number]) + payload
        messages = self.make_messages(PAYLOAD, joined)
        return [
            SEPARATOR.join(bytes([RAW]) + message for message in messages),
            SEPARATOR.join(bytes([PLAINTEXT]) + self._decrypt(message) for message in messages),
            bytes([PAYLOAD]) + joined,
        ]

    def _decrypt(self, message):
        _, nonce, box = decode_frame(
            message, self.envelope.wire_version, self.envelope.kind, len(message), bytes, bytes, bytes
        )
        return self.envelope.decrypt_box(box, nonce, self.key)


def _split_records(data):
    return [(record[0], record[1:]) for record in data.split(SEPARATOR)[:MAX_RECORDS] if record]


def _make_rows(run, clients):
    mechanism = Mechanism(run.policy)
    updates = np.ones((clients, run.policy.vector_length), np.float32)
    return mechanism.randomise(updates, [mechanism.get_level_budgets()[0]] * clients, SecureRandom())


def _take_snapshot(state):
    """Return a function that restores the database of `state` to its present contents."""
    image = sqlite3.connect(":memory:")
    state._db.backup(image)
    state._db.execute("PRAGMA synchronous = OFF")
    return partial(image.backup, state._db)


def main():
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(__doc__)
    import atheris

    logging.disable()
    with open_target(sys.argv[1]) as (decode, seeds), tempfile.TemporaryDirectory() as directory:
        for function in gc.get_objects():
            if type(function) is FunctionType and str(function.__module__).startswith(_TRACED):
                # Tracing a comparison leaks its result, which matters where that is an array.
                traces_comparisons = not function.__module__.startswith("shufflefl_mq.privacy.")
                function.__code__ = atheris.patch_code(function.__code__, traces_comparisons)
        for index, seed in enumerate(seeds):
            Path(directory, str(index)).write_bytes(seed)
        # libFuzzer adds to the first directory, and reads them all. Given files instead, it runs each once.
        is_replay = any(Path(argument).is_file() for argument in sys.argv[2:])
        atheris.Setup([sys.argv[0], *sys.argv[2:], *([] if is_replay else [directory])], decode)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
