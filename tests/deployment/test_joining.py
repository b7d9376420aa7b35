"""A federation's steps. Calls reach the registrar directly, except in the test that uses a real broker."""

import asyncio
import hashlib
import itertools
import json
import os
import re
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import msgpack
import pytest
from typer.testing import CliRunner

from shufflefl_mq.cli.main import app
from shufflefl_mq.deployment.broker.provision import declare_temporary_topology
from shufflefl_mq.deployment.enrolment import enroll_keys
from shufflefl_mq.deployment.joining import invitations, operators, registrar, sites
from shufflefl_mq.deployment.joining.members import MemberTable, split_keys
from shufflefl_mq.deployment.joining.membership import Membership, load_membership
from shufflefl_mq.deployment.keygen import open_store
from shufflefl_mq.deployment.renewal import renew_credentials
from shufflefl_mq.errors import UserError
from shufflefl_mq.parties.client.consent import check_consent
from shufflefl_mq.parties.client.ledger.store import Ledger
from shufflefl_mq.parties.runtime.party_files import load_validated_invitation, read_invitation, read_public_keys
from shufflefl_mq.protocol.federation import Offer, Operators, Reply, Request
from shufflefl_mq.protocol.keys import Identity
from shufflefl_mq.protocol.roles import WORKERS, Role
from shufflefl_mq.transport.rpc import open_rpc_channel
from tests.compatibility.test_released_stores import unpack_format
from tests.support.harness import make_small_run

pytestmark = pytest.mark.slow

RUN_FILE = """
rounds = 4
[table]
target = "y"
numbers = { x = [0, 1] }
categories = { y = ["no", "yes"] }
[privacy]
epsilon = [4]
"""


class Federation:
    """Three operators and their sites, each in a directory under `root`."""

    def __init__(self, root):
        self.root, self.host = root, root / "shuffler"
        self.host.mkdir(parents=True)
        (self.host / "run.toml").write_text(RUN_FILE)

    def call_registrar(self, membership, action, **fields):
        payload = Request(action=action, token=membership.ticket.token, **fields).encode()
        reply = Reply.decode(registrar.handle_request(self.host, membership.identity.public_key, payload).encode())
        if reply.error:
            raise UserError(reply.error)
        if action == "register":
            self.confirm_sites(fields["digest"])
        return reply

    def confirm_sites(self, digest):
        membership, keys_hash = load_membership(self.root / "coshuffler"), b""
        while data := membership.call_registrar("confirm", digest=digest, data=keys_hash).data:
            with open_store(self.root / "coshuffler/coshuffler") as store:
                enroll_keys(store, [split_keys(data)])
            keys_hash = hashlib.sha256(data).digest()

    def invite_member(self, name, key_limit=None):
        return invitations.invite_member(self.host, self.host / "run.toml", name, key_limit)

    def read_fingerprint(self, role):
        return (self.root / role / "fingerprint.txt").read_text().strip()

    def join_operator(self, role):
        membership = sites.create_membership(self.root / role, self.host / f"{role}.invitation")
        fingerprint = self.read_fingerprint("analyzer") if role == "coshuffler" else None
        operators.join_as_operator(self.root / role, membership, fingerprint)

    def enter_run(self, role):
        membership = load_membership(self.root / role)
        if role == "shuffler":
            return operators.create_next_run(self.host, membership, self.host / "run.toml")
        return operators.sign_next_run(self.root / role, membership)

    def join_site(self, directory="site", name="site", key_count=None):
        membership = sites.create_membership(self.root / directory, self.host / f"{name}.invitation")
        membership = membership.model_copy(update={"fingerprint": self.read_fingerprint("coshuffler")})
        return sites.join_next_run(self.root / directory, membership, key_count)

    def list_setup_steps(self):
        return [
            lambda: [self.invite_member(name, 4) for name in ("coshuffler", "analyzer", "site")],
            *(lambda role=role: self.join_operator(role) for role in ("analyzer", "coshuffler")),
            *(lambda role=role: self.enter_run(role) for role in WORKERS),
        ]

    def end_run(self):
        with open_store(self.host / "shuffler") as store:
            store.join_run(load_validated_invitation(store).run)
            store.is_finished = True

    def start_next_run(self):
        self.end_run()
        run = self.enter_run("shuffler")
        assert self.enter_run("coshuffler") == self.enter_run("analyzer") == run
        return run

    def get_enrolled_keys(self, role):
        with open_store(self.root / role / role) as store:
            return set(store.registry.get_report_counts()) - store.registry.get_revoked_keys()

    def assert_site_is_ready(self, key_count):
        with Ledger(self.root / "site/client") as ledger:
            invitation, public_keys = load_validated_invitation(ledger), set(ledger.get_public_keys())
            check_consent(ledger, invitation, [4], trust_shuffler=False)
        assert len(public_keys) == key_count
        assert set(read_public_keys(self.root / "site/client/public.key", Role.CLIENT)) == public_keys
        assert self.get_enrolled_keys("shuffler") == self.get_enrolled_keys("coshuffler") == public_keys
        for role in WORKERS:
            with open_store(self.root / role / role) as store:
                assert load_validated_invitation(store).run == invitation.run


@pytest.fixture
def create_federation(monkeypatch):
    monkeypatch.setattr(operators, "stop_programs", lambda _: False)

    def build_federation(root):
        federation = Federation(root)
        monkeypatch.setattr(Membership, "call_registrar", lambda *args, **kw: federation.call_registrar(*args, **kw))
        return federation

    return build_federation


@pytest.fixture
def federation(create_federation, tmp_path):
    federation = create_federation(tmp_path)
    for step in federation.list_setup_steps():
        step()
    return federation


def create_offer(run, signers, broker):
    members = Operators(*(signer.public_key for signer in signers))
    signatures = tuple(signer.sign(members.build_statement(run)) for signer in signers)
    return Offer(
        run_text=run.text, operators=members, signatures=signatures, broker=broker, key_limit=4, is_confirmed=True
    )


def test_site_rejects_a_run_in_which_one_operator_replaced_anothers_key(federation, monkeypatch):
    memberships = [load_membership(federation.root / role) for role in WORKERS]
    identities = [membership.identity for membership in memberships]
    run, honest_offer, _ = memberships[1].fetch_run(WORKERS)
    for attacker, target in itertools.permutations(range(3), 2):
        forged_run = run.model_copy(update={WORKERS[target].value: Identity().public_key.hex()})
        # The third operator cannot detect the key, and signs, but only with the identities that it has checked.
        signatures = list(create_offer(forged_run, identities, honest_offer.broker).signatures)
        signatures[target] = honest_offer.signatures[target]
        for target_identity in identities[target], identities[attacker], Identity():
            signers = [target_identity if index == target else signer for index, signer in enumerate(identities)]
            offer = create_offer(forged_run, signers, honest_offer.broker)
            forgeable = {attacker} if target_identity is identities[target] else {attacker, target}
            if WORKERS[3 - attacker - target] is Role.ANALYZER:  # Its operator checks no identity but the shuffler's.
                forgeable.add(2)
            mixed = [offer.signatures[index] if index in forgeable else signatures[index] for index in range(3)]
            reply = Reply(offer=offer.model_copy(update={"signatures": tuple(mixed)}))
            monkeypatch.setattr(federation, "call_registrar", lambda *_, reply=reply, **__: reply)
            # A dishonest co-shuffler hands over the fingerprint of the forgery.
            fingerprint = (
                offer if WORKERS[attacker] is Role.COSHUFFLER else honest_offer
            ).operators.compute_fingerprint()
            (federation.root / "coshuffler/fingerprint.txt").write_text(fingerprint)
            with pytest.raises(UserError, match="Nothing was joined"):
                federation.join_site()
    assert [path.name for path in (federation.root / "site/client").iterdir()] == ["membership.toml"]


@pytest.mark.parametrize("role", ["coshuffler", "analyzer"])
def test_operator_signs_only_a_run_with_its_unused_key(federation, monkeypatch, role):
    identities = [load_membership(federation.root / worker).identity for worker in WORKERS]
    run, offer, _ = load_membership(federation.root / role).fetch_run(WORKERS)
    for change, cause in ({role: Identity().public_key.hex()}, "another key"), ({"rounds": 5}, "belongs to run"):
        forged_offer = create_offer(run.model_copy(update=change), identities, offer.broker)

        def reply_to_fetch(_, action, forged_offer=forged_offer, **__):
            assert action == "fetch"
            return Reply(offer=forged_offer)

        monkeypatch.setattr(federation, "call_registrar", reply_to_fetch)
        with pytest.raises(UserError, match=cause):
            federation.enter_run(role)


@pytest.mark.parametrize("privacy", [{"colluding": 1}, {"trusted_shuffler": True}])
def test_weaker_policies_need_enroll(federation, privacy):
    identities = [load_membership(federation.root / role).identity for role in WORKERS]
    offer = create_offer(make_small_run(privacy=privacy), identities, load_membership(federation.host).ticket.broker)
    with pytest.raises(UserError, match="`enroll`"):
        offer.verify_run(identities[0].public_key.hex(), None, WORKERS)
    federation.end_run()
    (federation.host / "run.toml").write_text(RUN_FILE + "".join(f"{k} = {str(v).lower()}" for k, v in privacy.items()))
    with pytest.raises(UserError, match="`enroll`"):
        federation.enter_run("shuffler")


def test_replayed_overused_or_revoked_invitation_admits_nobody(federation):
    run = federation.join_site()
    with pytest.raises(UserError, match="another directory has used"):
        federation.join_site("thief")
    with pytest.raises(UserError, match="admits 4 keys, not 5"):
        federation.join_site(key_count=5)
    membership, keys = load_membership(federation.root / "site"), federation.get_enrolled_keys("shuffler")
    site_keys = b"".join(read_public_keys(federation.root / "site/client/public.key", Role.CLIENT))
    for data in site_keys + Identity().public_key, Identity().public_key:
        with pytest.raises(UserError, match="admits 4 keys"):
            membership.call_registrar("register", digest=run.digest, data=data)
    for action in "approve", "confirm", "upload":
        with pytest.raises(UserError, match="may not"):
            membership.call_registrar(action, digest=run.digest)
    assert federation.get_enrolled_keys("shuffler") == federation.get_enrolled_keys("coshuffler") == keys

    federation.invite_member("unused", 4)
    for name in "site", "unused":
        invitations.revoke_member(federation.host, name)
        with pytest.raises(UserError, match="revoked"):
            federation.join_site(name, name)
    assert federation.get_enrolled_keys("shuffler") == set()


@pytest.mark.parametrize("data", [b"\xff" * 32, b"short"])
def test_invalid_keys_are_rejected(federation, data):
    membership = sites.create_membership(federation.root / "site", federation.host / "site.invitation")
    with pytest.raises(UserError, match="not a public key"):
        membership.call_registrar("register", digest=membership.fetch_run(WORKERS)[0].digest, data=data)
    assert "malformed" in registrar.handle_request(federation.host, bytes(32), b"\xc1").error


def test_next_run_has_new_keys_and_erases_the_last_runs(federation):
    first_run = federation.join_site()
    assert federation.enter_run("shuffler") == first_run  # It has not ended.
    second_run = federation.start_next_run()
    assert federation.join_site() == second_run
    federation.assert_site_is_ready(4)
    assert not {*map(first_run.get_public_key, WORKERS)} & {*map(second_run.get_public_key, WORKERS)}
    for role in "shuffler", "coshuffler":
        with closing(sqlite3.connect(federation.root / role / "runs" / first_run.name / role / "state.db")) as db:
            assert db.execute("SELECT seed FROM keys").fetchall() == [(b"",)]
            assert db.execute("SELECT count(*) FROM roster WHERE shared_key != public").fetchone() == (0,)


@pytest.mark.parametrize("changes", [None, {"tls": True}, {"urls": ["amqps://mq.example.org/other"]}])
def test_renewal_keeps_the_registrars_definitions_and_sites_fetch_the_new_login(federation, changes):
    invitation_path = federation.root / "site/client/invitation.toml"
    federation.join_site()
    old_login = read_invitation(invitation_path).broker.login
    renew_credentials(federation.host, (), changes)
    federation.join_site()
    assert read_invitation(invitation_path).broker.login != old_login
    run = federation.start_next_run()
    host, definitions = (
        load_membership(federation.host),
        json.loads((federation.host / "broker/definitions.json").read_text()),
    )
    expected_users = [
        host.ticket.broker.login.user,
        host.member_login.user,
        *(f"shufflefl-{run.name}-{role}" for role in Role),
    ]
    assert sorted(user["name"] for user in definitions["users"]) == sorted(expected_users)
    federation.invite_member("site")
    (url,) = sites.create_membership(federation.root / "site", federation.host / "site.invitation").ticket.broker.urls
    assert url.startswith("amqps" if changes else "amqp:")
    assert {entry["vhost"] for entry in definitions["queues"] + definitions["permissions"]} == {url.rpartition("/")[2]}


def test_commands_show_the_terms_and_require_a_fingerprint_and_an_epsilon(federation, monkeypatch):
    monkeypatch.setattr("shufflefl_mq.cli.main.log_to_stderr", lambda _: None)

    def run_command(*arguments):
        return CliRunner().invoke(app, [*arguments, "--dir", str(federation.root / "site")], catch_exceptions=False)

    invitation = str(federation.host / "site.invitation")
    with pytest.raises(UserError, match="give --fingerprint"):
        run_command("join", invitation)
    output = run_command("join", invitation, "--fingerprint", federation.read_fingerprint("coshuffler").upper()).output
    assert re.search(r"4 rounds.*keys +4:.*epsilon +4 at A.*any one of the three operators", output, re.S)
    with pytest.raises(UserError, match="--data and --epsilon"):
        run_command("up", "--next-run")
    with pytest.raises(UserError, match="only the shuffler's operator invites"):
        run_command("invite", "other", "--keys", "1")


def test_new_keys_start_at_the_spent_total(federation):
    for run_count in 1, 2:  # The first run is then a past run, and the second the joined one.
        run = federation.join_site()
        with Ledger(federation.root / "site/client") as ledger:
            ledger.open_accounts(run, [4.0] * 4, [8.0] * 4)
            ledger.person_column = "id"
            for version in range(run_count):
                ledger.charge_reports(version, run.policy.reports, {0: b""}, [])
        federation.invite_member("site", 6)
        with pytest.raises(UserError, match="add keys in the next run"):
            federation.join_site(key_count=6)
        next_run = federation.start_next_run()
    with Ledger(federation.root / "site/client") as ledger:
        (before,) = ledger.compose_budgets(next_run, [4.0] * 4)
    federation.join_site(key_count=6)
    federation.assert_site_is_ready(6)
    with Ledger(federation.root / "site/client") as ledger:
        assert [account.report_count for account in ledger.get_accounts([4, 5])] == [2, 2]
        ledger.open_accounts(next_run, [4.0] * 6)
        (after,) = ledger.compose_budgets()
    assert (after.clients, after.runs, after.epsilon, after.limit) == (6, 3, before.epsilon, 8)


@pytest.mark.parametrize(("format_version", "key_count", "added_count"), [(1, 4, 0), (2, 16, 0), (2, 16, 4)])
def test_released_directories_join_with_their_totals(federation, format_version, key_count, added_count):
    for name in "site", "reference":
        unpack_format(format_version, federation.root / name)
    federation.invite_member("site", 20)
    run = federation.join_site(key_count=key_count + added_count if added_count else None)
    federation.assert_site_is_ready(key_count + added_count)
    totals = []
    for name, count in ("site", key_count + added_count), ("reference", key_count):
        with Ledger(federation.root / name / "client") as ledger:
            ledger.open_accounts(run, [4.0] * count, [100.0] * count)
            totals.append([(total.runs, total.epsilon) for total in ledger.compose_budgets()])
    assert totals[0] == totals[1]
    assert all(run_count == format_version + 1 and epsilon > 4 for run_count, epsilon in totals[0])


def test_enrolment_that_overlaps_erasure_stores_no_shared_key(federation):
    with open_store(federation.root / "coshuffler/coshuffler") as store:

        def erase_after_first_key():
            yield Identity().public_key
            store.erase_secrets()

        with pytest.raises(UserError, match="erased"):
            enroll_keys(store, [erase_after_first_key()])
        assert not store.registry.get_report_counts()


def test_terms_name_the_weaker_trust_of_the_total(federation, monkeypatch):
    monkeypatch.setattr("shufflefl_mq.cli.main.log_to_stderr", lambda _: None)
    unpack_format(1, federation.root / "site")
    federation.join_site()
    output = CliRunner().invoke(app, ["join", "--dir", str(federation.root / "site")], catch_exceptions=False).output
    assert re.search(r"total holds against +the analyzer's operator", output)


def test_malformed_reply_is_a_user_error():
    for values in {"offer": {"operators": {"a": 1}}}, {"offer": {"broker": {"login": {"a": 1}}}}, [1]:
        with pytest.raises(UserError):
            Reply.decode(msgpack.packb(values))


class Killed(BaseException):
    pass


def test_each_command_finishes_after_a_kill_at_any_write_or_call(create_federation, tmp_path, monkeypatch):
    remaining = [-1]

    def add_kill_point(owner, name):
        function = getattr(owner, name)

        def call_and_kill(*args, **kwargs):
            result = function(*args, **kwargs)
            remaining[0] -= 1
            if remaining[0] == 0:
                raise Killed
            return result

        monkeypatch.setattr(owner, name, call_and_kill)

    monkeypatch.setattr(os, "fsync", lambda _: None)
    for owner, name in [
        (Path, "replace"),
        (Path, "rename"),
        (shutil, "rmtree"),
        (Ledger, "add_keys"),
        (MemberTable, "add_member"),
        (MemberTable, "update_member"),
        (Federation, "call_registrar"),
        (registrar, "enroll_keys"),
    ]:
        add_kill_point(owner, name)
    for kill_index in itertools.count(1):
        federation, kill_count = create_federation(tmp_path / str(kill_index)), 0
        steps = federation.list_setup_steps()
        later_steps = [lambda f=federation: f.invite_member("site", 6), lambda f=federation: f.join_site(key_count=6)]
        for step in [*steps, federation.join_site, federation.end_run, *steps[3:], *later_steps]:
            remaining[0] = kill_index
            try:
                step()
            except Killed:
                kill_count += 1
                step()
        federation.assert_site_is_ready(6)
        if not kill_count:
            break
    assert kill_index > 10


async def test_registrar_assembles_large_calls_through_rabbitmq(federation, rabbit):
    host, analyzer = (load_membership(federation.root / role) for role in ("shuffler", "analyzer"))
    model, digest = os.urandom(2_500_000), analyzer.fetch_run(WORKERS)[0].digest
    (federation.host / "analyzer/first-model.safetensors").write_bytes(model)
    stranger = analyzer.model_copy(update={"seed": Identity().seed.hex()})
    with declare_temporary_topology(rabbit, host.topology), pytest.MonkeyPatch.context() as patch:
        patch.setattr(registrar, "get_broker_address", lambda *_: rabbit)
        server = asyncio.create_task(registrar.serve_requests(federation.host, host))
        async with open_rpc_channel(rabbit, host.topology) as channel:
            await channel.send_request([b"", b"not a request"])
            await analyzer.call_on_channel(channel, "upload", digest=digest, data=model)
            assert (await analyzer.call_on_channel(channel, "fetch")).data == model
            with pytest.raises(UserError, match="another directory"):
                await stranger.call_on_channel(channel, "fetch")
        server.cancel()
        with suppress(asyncio.CancelledError):
            await server
    assert (federation.host / "last-model.safetensors").read_bytes() == model
