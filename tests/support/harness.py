"""A whole run in one event loop, whose roles can be started, stopped and restarted from their directories."""

import asyncio
import os
from contextlib import asynccontextmanager

import numpy as np

from shufflefl_mq.config.run_file import RunFile, build_run
from shufflefl_mq.deployment.enrolment import enroll_keys
from shufflefl_mq.deployment.local_run import make_local_run
from shufflefl_mq.monitoring.status import get_status
from shufflefl_mq.parties.analyzer.service import AnalyzerService
from shufflefl_mq.parties.analyzer.store import AnalyzerStore
from shufflefl_mq.parties.client.ledger.store import Ledger
from shufflefl_mq.parties.client.service import ClientPool
from shufflefl_mq.parties.coshuffler.handler import CoshufflerHandler
from shufflefl_mq.parties.coshuffler.store import CoshufflerStore
from shufflefl_mq.parties.forwarding.service import ForwardingService
from shufflefl_mq.parties.runtime.runner import gather_or_cancel
from shufflefl_mq.parties.shuffler.handler import ShufflerHandler
from shufflefl_mq.parties.shuffler.store import ShufflerStore
from shufflefl_mq.privacy.mechanisms.registry import get_accountant
from shufflefl_mq.privacy.secret_sharing.masks import NONCE_BYTES, apply_mask, derive_mask_key
from shufflefl_mq.protocol.keys import Identity
from shufflefl_mq.protocol.layout import TensorSpec
from shufflefl_mq.protocol.messages.payloads import ReportCodec, create_report_envelope
from shufflefl_mq.protocol.roles import Role
from shufflefl_mq.transport.in_process import InProcessBroker
from shufflefl_mq.transport.topology import Topology
from shufflefl_mq.verification.loadtest.reconciliation import WireLog, reconcile_reports
from shufflefl_mq.verification.loadtest.synthetic import SyntheticLearner

SINGLE_SHUFFLER = {"trusted_shuffler": True}


def make_flat_layout(dimensions):
    return (TensorSpec(name="weights", shape=(dimensions,)),)


def make_key_alias(public_key):
    """Return another Ed25519 key with the same X25519 key."""
    return public_key[:-1] + bytes([public_key[-1] ^ 0x80])


def parse_test_settings(settings):
    """Tests choose a row's length by `dimensions`, so there is no sketch unless they set `sketch_length`."""
    privacy = settings.get("privacy", {})
    if privacy.get("mechanism") != "laplace":
        privacy = {"sketch_length": "off", **privacy}
    return RunFile.parse({"evaluation": False, **settings, "privacy": privacy}, "test")


def make_small_run(dimensions=64, *, clients=4, shuffler=None, coshuffler=None, analyzer=None, **settings):
    settings = parse_test_settings(settings)
    identities = {"shuffler": shuffler, "coshuffler": coshuffler, "analyzer": analyzer}
    keys = {role: (identities[role] or Identity()).public_key for role in settings.worker_roles}
    return build_run(settings, make_flat_layout(dimensions), population=clients, public_keys=keys)


def create_forwarding_service(run, store, transport, **options):
    handler_type = ShufflerHandler if isinstance(store, ShufflerStore) else CoshufflerHandler
    return ForwardingService(handler_type, run, store, transport, **options)


class RunHarness:
    def __init__(self, root, make_transport=InProcessBroker, *, clients=4, dimensions=64, **settings):
        self.root, self.client_count = root, clients
        settings = parse_test_settings({"rounds": 3, **settings})
        self.run = make_local_run(root, settings, make_flat_layout(dimensions), [clients])
        self.broker = make_transport(Topology.from_run(self.run))
        self.wire_log = WireLog(self.run, root)
        self.published = {"reports": [], "bundles": [], "manifests": [], "batches": [], "models": []}
        self.on_event = lambda role, event: None
        self.learner = SyntheticLearner(self.run)
        self.target_epsilons = [get_accountant(self.run.policy).get_level_budgets()[-1].epsilon] * clients
        self.models, self.encoders = [], {}
        with self.open_ledger() as ledger:
            self.enroll_keys(ledger.get_public_keys())

    def enroll_keys(self, public_keys):
        for open_store in (self.open_shuffler_store, self.open_coshuffler_store)[: len(self.run.workers) - 1]:
            with open_store() as store:
                enroll_keys(store, [public_keys])

    def open_coshuffler_store(self):
        return CoshufflerStore(self.root / "coshuffler", lock=False)

    def open_ledger(self):
        return Ledger(self.root / "client", lock=False)

    def open_shuffler_store(self):
        return ShufflerStore(self.root / "shuffler", lock=False)

    def open_analyzer_store(self):
        return AnalyzerStore(self.root / "analyzer", lock=False)

    async def run_clients(self, **options):
        with Ledger(self.root / "client") as ledger:
            await ClientPool(
                self.run,
                ledger,
                _InstrumentedTransport(self, "client"),
                self.learner,
                self.target_epsilons,
                encoders=self.encoders,
                **options,
            ).run()

    async def run_shuffler(self):
        with ShufflerStore(self.root / "shuffler") as store:
            await create_forwarding_service(self.run, store, _InstrumentedTransport(self, "shuffler")).run()

    async def run_coshuffler(self):
        if self.run.coshuffler:
            with CoshufflerStore(self.root / "coshuffler") as store:
                await create_forwarding_service(self.run, store, _InstrumentedTransport(self, "coshuffler")).run()

    async def run_shufflers(self):
        await gather_or_cancel(self.run_shuffler(), self.run_coshuffler())

    async def run_analyzer(self):
        initial_weights = np.zeros(self.run.policy.dimensions, np.float32)
        with AnalyzerStore(self.root / "analyzer") as store:
            await AnalyzerService(
                self.run, store, _InstrumentedTransport(self, "analyzer"), lambda: initial_weights, self.models.append
            ).run()

    async def run_all_roles(self, **options):
        await gather_or_cancel(self.run_clients(**options), self.run_shufflers(), self.run_analyzer())

    @asynccontextmanager
    async def run_in_background(self, *roles):
        """Run `roles` during the block, and cancel them after it."""
        task = asyncio.create_task(gather_or_cancel(*(role() for role in roles)))
        try:
            yield task
        finally:
            task.cancel()
            await asyncio.wait([task])
            if not task.cancelled():
                task.result()

    async def wait_until(self, condition):
        async with asyncio.timeout(60):
            while not condition(status := self.get_status()):
                await asyncio.sleep(0.02)
        return status

    async def inject_messages(self, route, *messages):
        async with self.broker.connect() as connection:
            await connection.publish(route, messages)

    def get_client_key(self, client):
        with self.open_ledger() as ledger:
            return Identity(ledger._query_scalar("SELECT seed FROM keys WHERE id = ?", client))

    def make_report(self, key, version=0, *, row=None, payload=None, envelope=None):
        """Build a report's messages. `key` is a client's index, or any identity."""
        key = self.get_client_key(key) if isinstance(key, int) else key
        if payload is None:
            nonce, row = b"", row or bytes(self.run.policy.row_bytes)
            if self.run.coshuffler:
                nonce, coshuffler = os.urandom(NONCE_BYTES), self.run.get_public_key(Role.COSHUFFLER)
                keys = key.derive_shared_key(coshuffler), key.public_key, coshuffler
                row = apply_mask(row, derive_mask_key(*keys, self.run.digest, version, nonce))
            payload = ReportCodec(self.run).encode(0, nonce, row, is_last=False)
        shared_key = key.derive_shared_key(bytes.fromhex(self.run.shuffler))
        return list((envelope or create_report_envelope(self.run)).seal(key.public_key, shared_key, version, payload))

    def get_status(self):
        status = get_status(self.root / "shuffler", query_broker=False)
        with self.open_analyzer_store() as store:
            status.refused |= store.get_counters("refused")
        return status

    def get_report_counts(self):
        with self.open_analyzer_store() as store:
            return [sum(entry.level_counts) for entry in store.get_history()[1:]]

    def reconcile_reports(self):
        return reconcile_reports(self.root, [self.root / "client"], self.wire_log)


class _InstrumentedTransport:
    """Records a role's publications in the harness's `wire_log`, and calls `on_event` around each step."""

    def __init__(self, harness, role):
        self.harness, self.role = harness, role

    @asynccontextmanager
    async def connect(self):
        async with self.harness.broker.connect() as connection:
            yield _InstrumentedConnection(
                connection, self.harness, lambda event: self.harness.on_event(self.role, event)
            )


class _InstrumentedConnection:
    def __init__(self, connection, harness, on_event):
        self.connection, self.harness, self.on_event = connection, harness, on_event
        self.read_models, self.get_queue_depth = connection.read_models, connection.get_queue_depth

    async def publish(self, route, messages):
        self.on_event("before publish")
        for message in messages:
            self.harness.published[route] += self.harness.wire_log.record_message(route, message)
        if route == "reports":
            self.harness.published["bundles"] += messages
        await self.connection.publish(route, messages)
        self.on_event("after publish")

    async def consume(self, queue, max_message_bytes):
        consumer = await self.connection.consume(queue, max_message_bytes)
        acknowledge = consumer.acknowledge

        async def acknowledge_with_events(rejected_indices=()):
            self.on_event("before ack")
            await acknowledge(rejected_indices)
            self.on_event("after ack")

        consumer.acknowledge = acknowledge_with_events
        return consumer
