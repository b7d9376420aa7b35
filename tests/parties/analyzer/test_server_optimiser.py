"""The adaptive optimiser on linear models in numpy, with seeded Gaussian noise of the size that `bits` has."""

import re

import numpy as np
import pytest
import safetensors.numpy

from shufflefl_mq.aggregation.model_update import CLIP_WEIGHT, ModelUpdateDecoder, clip_and_append_statistics
from shufflefl_mq.parties.analyzer import optimiser
from shufflefl_mq.parties.analyzer.adaptive.advice import diagnose_training
from shufflefl_mq.parties.analyzer.adaptive.round_statistics import RoundStatistics, average_recent_rounds
from shufflefl_mq.parties.analyzer.adaptive.server_optimiser import AdaptiveServerOptimiser
from shufflefl_mq.privacy.plan import create_plan
from shufflefl_mq.privacy.policy import AUX_STATISTIC_COUNT
from tests.support.harness import make_small_run

CLIENT_COUNT = 1000
_RNG = np.random.default_rng(0)
INPUTS = np.c_[_RNG.normal(size=(CLIENT_COUNT, 7)), np.ones(CLIENT_COUNT)]
LINEAR_TERM = INPUTS[:, :7] @ _RNG.normal(size=7) / 7**0.5
EVENTS = _RNG.random(CLIENT_COUNT) < 1 / (1 + np.exp(2.7 - LINEAR_TERM))
TARGETS = 3 + LINEAR_TERM + 0.1 * _RNG.normal(size=CLIENT_COUNT)


def compute_logistic_loss(outputs):
    return 1 / (1 + np.exp(-outputs)) - EVENTS, np.logaddexp(0, outputs) - EVENTS * outputs


def make_squared_loss(scale):
    return lambda outputs: (2 * (outputs - scale * TARGETS), (outputs - scale * TARGETS) ** 2)


def compute_r2(weights, scale):
    return 1 - np.mean((INPUTS @ weights / scale - TARGETS) ** 2) / TARGETS.var()


def run_training(
    loss,
    *,
    forged_statistics=0,
    max_staleness=0,
    participation_rate=1.0,
    failure_rate=0.0,
    after_round=lambda state: state,
    epsilon=4,
    **settings,
):
    """Return the final weights, each round's statistics, and the run."""
    run = make_small_run(
        8, clients=CLIENT_COUNT, privacy={"epsilon": epsilon} | settings.pop("privacy", {}), **settings
    )
    server, rng = AdaptiveServerOptimiser(run), np.random.default_rng(1)
    noise = create_plan(run.policy).noise_over_signal / 8**0.5
    state, models, statistics = server.create_state(np.zeros(8, np.float32)), [], []
    for round_number in range(1, run.rounds + 1):
        models.append((state["weights"].copy(), server.get_scales(state)))
        versions, total = (round_number - 1 - rng.integers(0, max_staleness + 1, CLIENT_COUNT)).clip(min=0), 0
        reporting = rng.random(CLIENT_COUNT) < participation_rate
        for version in set(versions):
            weights, scales = models[version]
            gradients, losses = loss(INPUTS @ weights)
            updates = np.float32(0.1 * gradients[:, None] * INPUTS)
            updates[: round(failure_rate * CLIENT_COUNT)] = np.nan
            vectors = clip_and_append_statistics(updates, np.float32(losses), scales, version)
            total += vectors[reporting & (versions == version)].sum(0)
        estimate = np.float32(total / CLIENT_COUNT + noise * rng.normal(size=len(total)))
        estimate[8:] += forged_statistics
        mean = ModelUpdateDecoder(run.policy, 0).decode(estimate, noise)
        statistics.append(
            server.apply_round(state, mean, participation_rate=reporting.mean(), round_number=round_number)
        )
        state = after_round(state)
    return optimiser.get_published_weights(run.optimiser, state, final=True), list(filter(None, statistics)), run


def reload_state(state):
    return safetensors.numpy.load(safetensors.numpy.save(state))


def get_advice(loss, **options):
    _, statistics, run = run_training(loss, **options)
    return diagnose_training(run, statistics)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3, 1e7])
def test_regression_is_learnt_at_any_scale(scale):
    assert compute_r2(run_training(make_squared_loss(scale))[0], scale) > 0.95


def test_tuned_clip_norm_preserves_a_rare_event_rate():
    tuned, fixed = (run_training(compute_logistic_loss, privacy=privacy)[0] for privacy in ({}, {"clip": 0.01}))
    assert compute_logistic_loss(INPUTS @ tuned)[0].mean() == pytest.approx(0, abs=0.15 * EVENTS.mean())
    assert compute_logistic_loss(INPUTS @ fixed)[0].mean() < -0.5 * EVENTS.mean()


@pytest.mark.parametrize(
    "options",
    [
        {"max_staleness": 1},
        {"max_staleness": 4},
        {"participation_rate": 0.5},
        {"failure_rate": 0.4},
        {"max_staleness": 2, "participation_rate": 0.6},
    ],
    ids=str,
)
def test_tuning_tolerates_stale_missing_and_failed_reports(options):
    weights, statistics, _ = run_training(make_squared_loss(100), **options)
    assert compute_r2(weights, 100) > 0.9
    assert np.mean([entry.report_age for entry in statistics[10:]]) == pytest.approx(
        options.get("max_staleness", 0) / 2, abs=0.4
    )
    assert statistics[-1].clip < statistics[0].clip


@pytest.mark.parametrize("after_round", [lambda state: state, reload_state])
def test_forged_clipping_reports_raise_the_clip_norm_at_most_fourfold(after_round):
    forged_statistics = 0.3 * CLIP_WEIGHT * np.eye(AUX_STATISTIC_COUNT)[0]
    weights, statistics, _ = run_training(
        make_squared_loss(1), forged_statistics=forged_statistics, after_round=after_round
    )
    assert max(entry.clip for entry in statistics) == 4 * statistics[0].clip
    assert compute_r2(weights, 1) > 0.8  # Without the limit it is negative.


@pytest.mark.parametrize(
    ("values", "expected"),
    [((-0.69, -0.69), (0, -0.69)), ((3, 1), (1, 1)), ((-3, -1), (0, -1)), ((-1, 2), (0.5, 0.5))],
)
def test_averaged_statistics_stay_within_their_ranges(values, expected):
    recent = average_recent_rounds([RoundStatistics(1, 1, value, 0.52, value, 0.52, 0) for value in 4 * values])
    assert (recent.clipped_share, recent.loss_removed) == expected


def test_restart_after_every_round_changes_nothing():
    restarted = run_training(make_squared_loss(100), max_staleness=2, after_round=reload_state)
    weights, statistics, _ = run_training(make_squared_loss(100), max_staleness=2)
    assert (restarted[0].tolist(), restarted[1]) == (weights.tolist(), statistics)


@pytest.mark.parametrize("clip", [None, 0.3])
@pytest.mark.parametrize("rate", [None, 0.25])
def test_fixing_clip_norm_or_learning_rate_still_tunes_the_other(clip, rate):
    _, statistics, _ = run_training(make_squared_loss(1), privacy={"clip": clip}, optimiser={"learning_rate": rate})
    clips, rates = ({getattr(entry, name) for entry in statistics} for name in ("clip", "learning_rate"))
    assert clips == {clip} if clip else len(clips) > 1
    assert rates == {rate} if rate else len(rates) > 1


def test_unnormalised_step_is_in_the_units_of_the_updates():
    assert compute_r2(run_training(make_squared_loss(100), optimiser={"normalise": False})[0], 100) > 0.95


def test_loss_removed_is_the_fraction_of_the_initial_loss():
    recent = average_recent_rounds(run_training(make_squared_loss(1))[1])
    assert recent.loss_removed == pytest.approx(1, abs=4 * recent.loss_removed_noise)
    assert get_advice(make_squared_loss(1)) is None


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"optimiser": {"learning_rate": 1000.0}}, "is not learning.*Remove `optimiser.learning_rate`"),
        ({"epsilon": 0.05}, "too much noise to show.*more clients"),
    ],
)
def test_lack_of_progress_gives_a_cause_and_a_hint(options, pattern):
    assert re.search(pattern, get_advice(make_squared_loss(1), **options))
