"""Correct code measures about 0.77 of its claim, and a doubled signal about 1.6.

The command's generator is not keyed. The nearest limit, that of the few guesses in a nearly empty round, is over
four standard errors away, so the false-alarm rate is under 1e-4.
"""

import json
import re
from functools import cache, partial
from itertools import cycle

import numpy as np
import pytest
from typer.testing import CliRunner

from shufflefl_mq.cli.main import app
from shufflefl_mq.errors import UserError
from shufflefl_mq.privacy.mechanisms.bits.columns import BitsShuffle
from shufflefl_mq.privacy.mechanisms.bits.randomiser import BitsRandomiser
from shufflefl_mq.privacy.policy import PrivacySettings
from shufflefl_mq.privacy.secret_sharing import masks, share
from shufflefl_mq.training.trainer import Trainer
from shufflefl_mq.verification.audit.attacks import run_privacy_audit
from shufflefl_mq.verification.audit.crafted_model import run_crafted_model_attack


def double_signal(monkeypatch):
    compute_biases = BitsRandomiser.compute_biases
    monkeypatch.setattr(BitsRandomiser, "compute_biases", lambda *arguments: 2 * compute_biases(*arguments))


def skip_shuffle(monkeypatch):
    monkeypatch.setattr(
        BitsShuffle, "_permute_columns", lambda self, blocks, rng: np.concatenate(list(blocks)).tobytes()
    )


def shuffle_whole_rows(monkeypatch):
    def permute_rows(self, blocks, rng):
        return np.concatenate(list(blocks))[rng.draw_permutation(self.policy.cohort)].tobytes()

    monkeypatch.setattr(BitsShuffle, "_permute_columns", permute_rows)


def omit_dummy_rows(monkeypatch):
    def generate_zero_rows(self, count, rng):
        return np.zeros((count, self.policy.row_bytes), np.uint8)

    monkeypatch.setattr(BitsShuffle, "_generate_dummy_rows", generate_zero_rows)


def skip_share_shuffle(monkeypatch):
    monkeypatch.setattr(share, "permute_columns", lambda rows, stream, fair_count: None)


def shuffle_whole_share_rows(monkeypatch):
    def permute_rows(rows, stream, fair_count):
        rows[:] = rows[stream.read(8 * len(rows)).view(np.uint64).argsort()]

    monkeypatch.setattr(share, "permute_columns", permute_rows)


def omit_share_dummy_rows(monkeypatch):
    monkeypatch.setattr(
        share, "generate_dummy_rows", lambda key, index, count, width: np.zeros((count, width), np.uint8)
    )


def omit_coshuffler_dummy_rows(monkeypatch):
    """The co-shuffler, whose share is made second, adds none of its own."""
    original_chunks, original_rows, is_coshuffler, blank_keys = (
        share.generate_share_chunks,
        share.generate_dummy_rows,
        cycle([False, True]),
        set(),
    )

    def generate_share_chunks(policy, seed, dummy_key, *rest):
        if next(is_coshuffler):
            blank_keys.add(dummy_key)
        return original_chunks(policy, seed, dummy_key, *rest)

    monkeypatch.setattr(share, "generate_share_chunks", generate_share_chunks)
    monkeypatch.setattr(
        share, "generate_dummy_rows", lambda key, *rest: original_rows(key, *rest) * (key not in blank_keys)
    )


def use_zero_mask(monkeypatch):
    monkeypatch.setattr(masks, "apply_mask", lambda row, key: row)


def default_to_no_colluding_clients(monkeypatch):
    parse = PrivacySettings.parse
    monkeypatch.setattr(PrivacySettings, "parse", lambda values, source: parse({"colluding": 0} | values, source))


def skip_shuffle_of_padded_batch(monkeypatch):
    permute = share.permute_columns
    monkeypatch.setattr(share, "permute_columns", lambda rows, stream, fair_count: fair_count or permute(rows, stream))


FAULTS = [
    (default_to_no_colluding_clients, "analyzer", "false clients"),
    (skip_shuffle_of_padded_batch, "analyzer", "false clients, own slot"),
    (double_signal, "analyzer", "counts"),
    (skip_share_shuffle, "analyzer", "largest row"),
    (shuffle_whole_share_rows, "analyzer", "largest row"),
    (omit_share_dummy_rows, "analyzer", "nearly empty round"),
    (omit_coshuffler_dummy_rows, "shuffler", "nearly empty round"),
    (use_zero_mask, "shuffler", "own row"),
    (skip_shuffle, "analyzer", "largest row, one shuffler"),
    (shuffle_whole_rows, "analyzer", "largest row, one shuffler"),
    (omit_dummy_rows, "analyzer", "nearly empty round, one shuffler"),
]


run_cached_crafted_model_attack = cache(run_crafted_model_attack)


def run_audit(*options):
    outcome = CliRunner().invoke(app, ["audit", "--cohort", "200", "--epsilon", "4", "--json", *options])
    return outcome.exit_code, json.loads(outcome.stdout)


@pytest.mark.slow
def test_correct_code_measures_slightly_below_claim():
    exit_code, result = run_audit()
    assert (exit_code, result["claimed_epsilon"]) == (0, 4)
    assert 0.6 * 4 <= result["measured_epsilon"] <= 4
    assert result["seats"].keys() == {"analyzer", "shuffler", "coshuffler"}
    assert max(result["seats"].values()) == result["measured_epsilon"]
    assert all(game["epsilon"] < 0.5 for game in result["games"] if game["name"] == "own row")
    assert {game["seat"] for game in result["games"] if game["name"] == "false clients"} == result["seats"].keys()
    assert result["crafted_model"]["changed_report_count"] == 0


@pytest.mark.slow
@pytest.mark.parametrize(("inject", "seat", "game"), FAULTS)
def test_each_fault_is_detected_by_its_attack(inject, seat, game, monkeypatch):
    monkeypatch.setattr(
        "shufflefl_mq.verification.audit.attacks.run_crafted_model_attack", run_cached_crafted_model_attack
    )
    inject(monkeypatch)
    exit_code, result = run_audit("--trials", "300")
    assert exit_code == 1
    assert next(attack["epsilon"] for attack in result["games"] if (attack["seat"], attack["name"]) == (seat, game)) > 4
    assert result["seats"][seat] > 4


@pytest.mark.slow
def test_site_without_client_isolation_fails_audit(monkeypatch):
    monkeypatch.setattr(
        "shufflefl_mq.verification.audit.crafted_model.Trainer", partial(Trainer, isolates_clients=False)
    )
    outcome = CliRunner().invoke(app, ["audit", "--cohort", "20", "--trials", "100"])
    assert outcome.exit_code == 1
    assert re.search(r"one person changed [1-9]\d* other reports", outcome.stdout)


@pytest.mark.parametrize("invalid_argument", [{"epsilon": 0}, {"cohort": 1}, {"cohort": 10**6}, {"trials": 0}])
def test_invalid_argument_is_named_in_error(invalid_argument):
    with pytest.raises(UserError, match=f"{next(iter(invalid_argument))}: must be"):
        run_privacy_audit(**{"epsilon": 4, "cohort": 20} | invalid_argument)
