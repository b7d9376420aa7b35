"""The contract that both mechanisms keep, in both forms of batch."""

import math
import re
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shufflefl_mq
from shufflefl_mq.privacy.mechanisms.batch import ShuffledBatch, count_batch_bytes, get_batch_form
from shufflefl_mq.privacy.random.generator import SecureRandom
from tests.privacy.builders import make_mechanism, randomise_rows

KINDS = {
    "bits": {},
    "laplace": {"mechanism": "laplace", "per_value_epsilon": (1, 1.5, 2)},
    "top-b": {"mechanism": "laplace", "per_value_epsilon": (1, 1.5, 2), "top_share": 0.3, "fill": 0.25},
}
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
each_form = pytest.mark.parametrize("form", ["rows", "counts"])


def run_round(mechanism, update, levels, rng):
    return mechanism.aggregate(mechanism.shuffle([randomise_rows(mechanism, update, levels, rng)], levels, rng), rng)


@each_kind
@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.one_of(st.floats(), st.floats(-7, 8).map(math.exp)), st.sampled_from([(20, 10), (5000, 1)]))
@pytest.mark.slow
def test_no_target_epsilon_is_ever_exceeded(kind, target_epsilon, size):
    cohort, reports = size
    mechanism = make_mechanism(**kind, cohort=cohort, reports=reports)
    budget, levels = mechanism.select_budget(target_epsilon), mechanism.get_level_budgets()
    if budget is None:
        assert not target_epsilon >= levels[0].epsilon
        return
    assert mechanism.get_epsilon_spent(budget, reports) <= budget.epsilon <= target_epsilon
    assert budget.signal_norm > 0
    if target_epsilon not in mechanism.policy.nominal_levels:
        assert all(looser.epsilon > target_epsilon for looser in levels[budget.level + 1 :])


@each_kind
def test_a_target_epsilon_below_level_a_gets_a_weaker_signal_or_nothing(kind):
    mechanism = make_mechanism(**kind)
    strictest = mechanism.get_level_budgets()[0]
    weaker = mechanism.select_budget(strictest.epsilon / 2)
    assert (weaker.level, weaker.epsilon) == (0, pytest.approx(strictest.epsilon / 2, rel=0.05))
    assert weaker.signal_norm < strictest.signal_norm
    assert weaker.local_epsilon < strictest.local_epsilon
    assert mechanism.select_budget(1e-4) is None
    assert (
        tuple(mechanism.select_budget(budget.epsilon) for budget in mechanism.get_level_budgets())
        == mechanism.get_level_budgets()
    )


@each_kind
def test_spending_grows_with_every_report(kind):
    mechanism = make_mechanism(**kind, reports=1000)
    spent = [mechanism.get_epsilon_spent(mechanism.get_level_budgets()[0], reports) for reports in range(1001)]
    assert spent[0] == 0
    assert all(before < after for before, after in pairwise(spent))


@each_kind
def test_rows_have_one_size_and_leave_the_updates_alone(kind, rng):
    mechanism = make_mechanism(**kind, dimensions=2)
    updates = np.array([[np.nan, 1e6], [0, 0], [3e38, -3e38]], np.float32)
    updates.setflags(write=False)
    with np.errstate(all="raise"):
        rows = mechanism.randomise(updates, mechanism.get_level_budgets(), rng)
    assert all(mechanism.is_valid_row(row.tobytes()) for row in rows)
    assert not mechanism.is_valid_row(rows[0].tobytes() + b"\0")
    assert mechanism.is_valid_row(b"\xff" * rows.shape[1]) == (mechanism.policy.mechanism == "bits")
    assert mechanism.randomise(updates[:0], [], rng).shape == (0, mechanism.policy.row_bytes)
    with pytest.raises(ValueError, match="shape"):
        mechanism.randomise(updates, mechanism.get_level_budgets()[:2], rng)


@each_kind
@each_form
@pytest.mark.parametrize(("real", "sample"), [(1200, None), (600, None), (1200, 800)])
def test_the_aggregate_is_the_mean_update_and_half_a_round_is_half_a_step(kind, form, real, sample, rng):
    dimensions = 1500
    mechanism = make_mechanism(**kind, dimensions=dimensions, cohort=1200, clip=3, sample=sample, batch_form=form)
    update = np.resize([1, -1], dimensions) * (0.6 if kind else 2.9 / math.sqrt(dimensions))
    result = run_round(mechanism, update, [0, 1, 2] * (real // 3), rng)
    assert result.level_counts == (real // 3,) * 3
    assert (result.update.dtype, result.update.shape) == (np.float32, (dimensions,))
    # Both margins are over five standard errors, for a false-alarm rate under 1e-6.
    assert result.update @ update / (update @ update) == pytest.approx(real / 1200, abs=0.05)
    assert abs(result.update.mean()) < 0.05 * abs(update[0])


@each_kind
@pytest.mark.slow
def test_counts_and_permuted_rows_give_the_same_update(kind, rng):
    updates = []
    for form in ("rows", "counts"):
        mechanism = make_mechanism(**kind, dimensions=700, cohort=300, batch_form=form)
        updates.append(run_round(mechanism, np.ones(700), [0, 2] * 140, SecureRandom(bytes(32))).update)
    assert np.array_equal(*updates)


@each_kind
@pytest.mark.slow
def test_counts_and_permuted_rows_are_sampled_alike(kind, rng):
    """Given the rows, a sample's mean has a known variance. The margin is over five standard errors."""
    variance_ratios = []
    for form in ("rows", "counts"):
        options = kind | {"dimensions": 20_000, "cohort": 12, "batch_form": form}
        unsampled, sampled = make_mechanism(**options), make_mechanism(**options, sample=4)
        rows = randomise_rows(unsampled, np.zeros(20_000), [1] * 12, rng)
        full, partial = (m.aggregate(m.shuffle([rows], [1] * 12, rng), rng).update for m in (unsampled, sampled))
        variance_ratios.append(np.var(partial - full) / np.var(full))
    assert variance_ratios == pytest.approx([12 / 4 - 1] * 2, rel=0.08)


@each_kind
@each_form
@pytest.mark.parametrize(("loosest", "is_noised"), [(0, False), (1, False), (2, True)])
def test_central_noise_follows_the_loosest_level_of_the_whole_batch(kind, form, loosest, is_noised, rng):
    options = kind | {"dimensions": 20_000, "sample": 2, "batch_form": form}
    plain = make_mechanism(**options)
    mechanism = make_mechanism(**options, release_epsilon=plain.get_level_budgets()[1].epsilon)
    levels = [0] * 19 + [loosest]
    batch = mechanism.shuffle([randomise_rows(mechanism, np.zeros(20_000), levels, rng)], levels, rng)
    batch = replace(batch, levels=bytes(levels))  # The loosest level is outside the sample.
    result = mechanism.aggregate(batch, SecureRandom(bytes(32)))
    noise = result.update - plain.aggregate(batch, SecureRandom(bytes(32))).update
    assert result.has_central_noise == is_noised == noise.any()
    signal = np.mean([mechanism.get_level_budgets()[level].signal_norm for level in levels])
    in_sums = noise * 2 * signal / mechanism.step_size
    # Six standard errors.
    assert np.var(in_sums) == pytest.approx(mechanism.get_central_noise_stddev(loosest) ** 2, rel=0.06)


@pytest.mark.slow
def test_a_stricter_level_above_the_threshold_gets_noise_beside_a_looser_one_below_it(rng):
    options = {"mechanism": "laplace", "per_value_epsilon": (0.0011, 0.0011000011), "reports": 100_000}
    stricter, looser = make_mechanism(**options).get_level_budgets()
    assert stricter.epsilon > looser.epsilon  # The tables' rounding outweighs so small a step.
    mechanism = make_mechanism(**options, release_epsilon=looser.epsilon)
    assert run_round(mechanism, np.zeros(64), [0, 1], rng).has_central_noise


@each_kind
def test_a_round_of_dummy_rows_is_no_step(kind, rng):
    result = run_round(make_mechanism(**kind), np.zeros(64), [], rng)
    assert result.level_counts == (0, 0, 0)
    assert not result.update.any()


@each_kind
@each_form
@pytest.mark.parametrize(("count", "levels"), [(2, [0] * 3), (3, [0] * 2), (21, [0] * 21), (1, [3]), (1, [-1])])
def test_rows_that_do_not_match_their_levels_are_never_forwarded(kind, form, count, levels, rng):
    mechanism = make_mechanism(**kind, batch_form=form)
    with pytest.raises(ValueError, match="levels"):
        mechanism.shuffle([randomise_rows(mechanism, np.zeros(64), [0] * count, rng)], levels, rng)


@each_kind
@each_form
@pytest.mark.parametrize("sample", [None, 5])
def test_a_malformed_batch_is_a_value_error(kind, form, sample, rng):
    mechanism = make_mechanism(**kind, batch_form=form, sample=sample)
    batch = mechanism.shuffle([randomise_rows(mechanism, np.zeros(64), [0], rng)], [0], rng)
    assert len(batch.data) + len(batch.levels) == count_batch_bytes(mechanism.policy)
    malformed_batches = [
        replace(batch, form="rows" if form == "counts" else "counts"),
        replace(batch, data=batch.data[:-1]),
        replace(batch, data=batch.data * 2),
        replace(batch, levels=batch.levels[1:]),
        replace(batch, levels=b"\3" + batch.levels[1:]),
        ShuffledBatch(form, None, batch.data),
        ShuffledBatch(form, batch.levels, "x" * len(batch.data)),
    ]
    if kind or form == "counts":  # Any bytes are valid rows of bits.
        malformed_batches.append(replace(batch, data=b"\xff" * len(batch.data)))
    for malformed_batch in malformed_batches:
        with pytest.raises(ValueError, match="batch"):
            mechanism.aggregate(malformed_batch, rng)


def test_large_rounds_are_forwarded_as_counts():
    assert get_batch_form(make_mechanism(dimensions=7850, cohort=1000, reports=40).policy) == "rows"
    assert get_batch_form(make_mechanism(dimensions=10**6, cohort=20).policy) == "counts"
    assert get_batch_form(make_mechanism(dimensions=10**6, cohort=20, mechanism="laplace", sample=5).policy) == "rows"


@each_kind
@pytest.mark.slow
def test_the_counts_form_does_not_hold_the_round_in_memory(kind, rng):
    cohort = 2000 if kind else 16_000
    mechanism = make_mechanism(**kind, dimensions=8000, cohort=cohort, reports=1000, batch_form="counts")
    block = randomise_rows(mechanism, np.zeros(8000), [0] * 50, rng)
    tracemalloc.start()
    mechanism.shuffle((block.copy() for _ in range(cohort // 50)), [0] * cohort, rng)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < cohort * mechanism.policy.row_bytes / 8


@each_kind
@pytest.mark.slow
def test_the_shuffler_needs_neither_scipy_nor_the_accountant(kind):
    script = """
import sys
from shufflefl_mq.privacy.policy import Policy
from shufflefl_mq.privacy.random.generator import SecureRandom
from shufflefl_mq.privacy.mechanisms.registry import create_shuffle
shuffle = create_shuffle(Policy.model_validate_json(sys.argv[1]))
shuffle.is_valid_row(b""), shuffle.shuffle([], [], SecureRandom())
print([name for name in sys.modules if name in ("scipy", "torch") or
        name.endswith(("accountant", "aggregator", "randomiser"))])
"""
    policy = make_mechanism(**kind).policy.model_dump_json()
    assert subprocess.check_output([sys.executable, "-c", script, policy], text=True) == "[]\n"


def test_a_shuffler_takes_only_the_shuffle_from_the_registry():
    """import-linter ignores the registry's lazy imports, so it cannot check this."""
    parties = Path(shufflefl_mq.__file__).parent / "parties"
    paths = [path for name in ("shuffler", "coshuffler", "forwarding") for path in (parties / name).rglob("*.py")]
    names = {name for path in paths for name in re.findall(r"\w+", path.read_text())}
    assert names & {"create_shuffle", "create_aggregator", "create_randomiser", "get_accountant"} == {"create_shuffle"}
