"""The round step: from a mean update to the next weights, clip norm and learning rate."""

import math
from dataclasses import astuple, dataclass, replace
from functools import partial

import numpy as np

from shufflefl_mq.aggregation import model_update
from shufflefl_mq.aggregation.mean_residual import compute_residual_sums, get_residual_limit
from shufflefl_mq.aggregation.model_update import CLIP_WEIGHT, UPDATE_WEIGHT, MeanUpdate, RawStatistics
from shufflefl_mq.parties.analyzer.adaptive import rules
from shufflefl_mq.parties.analyzer.adaptive.preconditioner import update_factors
from shufflefl_mq.parties.analyzer.adaptive.round_statistics import RoundStatistics
from shufflefl_mq.parties.analyzer.adaptive.rules import UpdateAlignment
from shufflefl_mq.parties.analyzer.optimiser import (
    OptimiserState,
    StepParameters,
    apply_optimiser_step,
    create_optimiser_state,
)
from shufflefl_mq.privacy.policy import DEFAULT_CLIP_NORM
from shufflefl_mq.protocol.layout import Weights
from shufflefl_mq.protocol.messages.factors import apply_preconditioner
from shufflefl_mq.protocol.messages.models import INITIAL_SCALES, MIN_SCALE, ModelScales
from shufflefl_mq.protocol.messages.quantisation import compute_step_size, sample_weights
from shufflefl_mq.protocol.run import Run

_DEFAULT_LEARNING_RATE = 0.5
_MAX_CALIBRATION_FRACTION = 0.1
_DEFAULT_LOSS_SCALE = 2.0
_STALENESS_DECAY = 0.5
_MIN_RATE_FRACTION = 0.5  # Of the initial learning rate, unless the clip norm has fallen further.
_LOOKAHEAD = 0.5  # Half of Nesterov's correction damps overshoot; all of it costs half a point on Fashion-MNIST.


@dataclass
class _TuningState:
    """Checkpoints store the fields in this order."""

    clip_norm: float
    loss_scale: float = 0.0
    staleness: float = 0.0
    histogram_variance: float = 0.0
    rate_state: rules.LearningRateState = rules.LearningRateState()  # noqa: RUF009 - it is frozen

    @classmethod
    def from_state(cls, state: OptimiserState) -> _TuningState:
        clip_norm, loss_scale, staleness, variance, rate, stable_count, reversal_count, *last = state["tuning"].tolist()
        rate_state = rules.LearningRateState(rate, int(stable_count), int(reversal_count), *last)
        return cls(clip_norm, loss_scale, staleness, variance, rate_state)

    def write_to_state(self, state: OptimiserState) -> None:
        *scalars, rate_state = astuple(self)
        state["tuning"] = np.array([*scalars, *rate_state], np.float64)


def _get_factors(state: OptimiserState) -> bytes:
    return state["factors"].tobytes() if "factors" in state else b""


class AdaptiveServerOptimiser:
    """Post-processes released aggregates, at no privacy cost. Without auxiliary statistics, it tunes nothing."""

    def __init__(self, run: Run) -> None:
        self._run, self._policy, self._settings = run, run.policy, run.optimiser
        self._normalises = run.optimiser.normalise or run.optimiser.name == "adam"
        # The learning rate rule needs auxiliary statistics, and updates of about unit norm.
        self._tunes_learning_rate = run.optimiser.learning_rate is None and bool(run.policy.gauges) and self._normalises
        # Runs of earlier wire versions keep one learning rate for all weights.
        self._preconditions = run.wire_version >= 3 and self._tunes_learning_rate and run.optimiser.name == "momentum"
        self._fixed_step = StepParameters(run.optimiser.learning_rate or _DEFAULT_LEARNING_RATE, run.optimiser.momentum)

    def create_state(self, weights: Weights, scales: ModelScales = INITIAL_SCALES) -> OptimiserState:
        """Return the state of a model with these `weights` and `scales`, before any round."""
        state = create_optimiser_state(self._settings, weights)
        if self._policy.gauges:
            state["survey"] = np.zeros((2, model_update.BIN_COUNT))
            _TuningState(self._policy.clip or scales.clip_norm, scales.loss_scale).write_to_state(state)
        if scales.factors:
            state["factors"] = np.frombuffer(scales.factors, np.uint8)
        if self._preconditions and rules.has_adapter_below_head(self._run.layout, weights):
            state["adapter"] = np.array([1, np.inf, 1])  # The results of `compute_adapter_gain`.
        return state

    def get_scales(self, state: OptimiserState) -> ModelScales:
        """Return the scales to publish with the weights of `state`."""
        if not self._policy.gauges:
            return ModelScales(self._policy.clip_norm, 0.0)
        tuning = _TuningState.from_state(state)
        return ModelScales(tuning.clip_norm, tuning.loss_scale, _get_factors(state))

    def get_quantisation_step(self, state: OptimiserState) -> float:
        """Return the step size to which the published weights of `state` are quantised."""
        return float(state["spacing"][0]) if "spacing" in state else 0.0

    def apply_round(
        self, state: OptimiserState, mean: MeanUpdate, *, participation_rate: float, round_number: int
    ) -> RoundStatistics | None:
        """Apply round `round_number` (from 1) to `state`, in place. May overwrite `mean.update`."""
        previous_sample = sample_weights(state["weights"])
        update = apply_preconditioner(self._run.layout, _get_factors(state), mean.update, -0.5)
        step, statistics = self._fixed_step, None
        if (raw := mean.statistics) is not None:
            tuning = _TuningState.from_state(state)
            clip_norm, phase_stddev = tuning.clip_norm, mean.noise_stddev / model_update.PHASE_WEIGHT
            staleness = model_update.estimate_staleness(raw.phase, round_number - 1, phase_stddev)
            staleness = min(staleness, self._run.pacing.max_staleness)
            tuning.staleness += (1 - _STALENESS_DECAY) * (staleness - tuning.staleness)
            if not tuning.loss_scale:
                self._calibrate_scales(tuning, state, raw, mean.noise_stddev, round_number)
            elif participation_rate:
                if get_residual_limit(self._run):
                    sums = compute_residual_sums(self._run, raw, participation_rate, round_number)
                    state["residual"] = state.get("residual", 0) + sums
                damped_fraction = 0.0
                if self._tunes_learning_rate:
                    alignment = self._compute_alignment(tuning, state, mean)
                    if self._preconditions:
                        damped_fraction = self._tune_preconditioner(state, mean, update)
                    self._tune_learning_rate(tuning, state, alignment, round_number, is_damped=damped_fraction > 0)
                statistics = self._build_statistics(tuning, state, raw, mean.noise_stddev, participation_rate)
                if self._policy.clip is None:
                    self._tune_clip_norm(tuning, state, raw, mean.noise_stddev, participation_rate)
                    # Damping a direction shortens the clients' updates, sooner than the statistics can show it.
                    tuning.clip_norm = max(tuning.clip_norm * 2 ** (-damped_fraction / 2), MIN_SCALE)
            if not self._normalises:
                update *= clip_norm
            step = self._get_step_parameters(tuning, state)
            tuning.write_to_state(state)
        precondition = partial(apply_preconditioner, self._run.layout, _get_factors(state))
        apply_optimiser_step(
            self._settings,
            state,
            update,
            step,
            round_number=round_number,
            round_count=self._run.rounds,
            precondition=precondition,
        )
        # Checkpointed, so that this version is quantised identically after a restart.
        state["spacing"] = np.array([compute_step_size(previous_sample, state["weights"])])
        return statistics

    def _build_statistics(
        self,
        tuning: _TuningState,
        state: OptimiserState,
        raw: RawStatistics,
        noise_stddev: float,
        participation_rate: float,
    ) -> RoundStatistics:
        return RoundStatistics(
            clip=tuning.clip_norm,
            learning_rate=self._get_step_parameters(tuning, state).learning_rate,
            clipped_share=raw.clipped_fraction / participation_rate,
            clipped_share_noise=noise_stddev / CLIP_WEIGHT / participation_rate,
            loss_removed=raw.loss_reduction / participation_rate,
            loss_removed_noise=noise_stddev / model_update.SCORE_WEIGHT / participation_rate,
            report_age=tuning.staleness,
        )

    def _get_step_parameters(self, tuning: _TuningState, state: OptimiserState) -> StepParameters:
        if not self._tunes_learning_rate:
            return self._fixed_step
        # Stale reports act as additional momentum.
        momentum = max(1 - (1 - self._settings.momentum) * (1 + tuning.staleness), 0)
        gain = float(state["adapter"][0]) if "adapter" in state else 1
        return StepParameters(gain * tuning.rate_state.learning_rate, momentum, min(_LOOKAHEAD + tuning.staleness, 1))

    def _compute_target_fraction(self, noise_stddev: float) -> float:
        noise_norm = noise_stddev / UPDATE_WEIGHT * math.sqrt(self._policy.dimensions)
        if (table := self._run.table) and table.classes and table.encoding and table.encoding.curve_count > 1:
            noise_norm /= 3  # Small inputs add little noise, and would raise the fraction above a rare class's.
        return rules.compute_target_fraction(noise_norm, noise_stddev / CLIP_WEIGHT)

    def _calibrate_scales(
        self, tuning: _TuningState, state: OptimiserState, raw: RawStatistics, noise_stddev: float, round_number: int
    ) -> None:
        """Accumulate the histograms until both have a significant mode. Until then a tuned learning rate is 0."""
        state["survey"] += raw.histograms
        tuning.histogram_variance += (noise_stddev / model_update.HISTOGRAM_WEIGHT) ** 2
        norm, loss = (rules.estimate_mode(bins, math.sqrt(tuning.histogram_variance)) for bins in state["survey"])
        is_needed = self._tunes_learning_rate or self._policy.clip is None
        if not (norm and loss) and is_needed and round_number + 1 <= _MAX_CALIBRATION_FRACTION * self._run.rounds:
            return
        norm, tuning.loss_scale = norm or DEFAULT_CLIP_NORM, loss or _DEFAULT_LOSS_SCALE
        target_fraction = self._compute_target_fraction(noise_stddev)
        tuning.clip_norm = self._policy.clip or rules.compute_initial_clip_norm(norm, target_fraction)
        scales = tuning.loss_scale, norm / self._run.training.effective_learning_rate
        rate = rules.compute_initial_learning_rate(*scales, self._run.layout, preconditions=self._preconditions)
        tuning.rate_state = rules.LearningRateState(rate)
        if self._preconditions:
            state["initial_scales"] = np.array([rate, tuning.clip_norm, rules.compute_target_rate(*scales)])

    def _tune_clip_norm(
        self, tuning: _TuningState, state: OptimiserState, raw: RawStatistics, stddev: float, participation_rate: float
    ) -> None:
        # Relative to the first tuned clip norm, or to the current one in a checkpoint of an earlier release.
        max_clip_norm = state.setdefault("max_clip", np.array([rules.MAX_CLIP_GROWTH * tuning.clip_norm]))
        clip_norm = rules.update_clip_norm(
            tuning.clip_norm,
            raw.clipped_fraction / participation_rate,
            raw.unclipped_fraction / participation_rate,
            target_fraction=self._compute_target_fraction(stddev / participation_rate),
            noise_stddev=stddev / CLIP_WEIGHT / participation_rate,
            staleness=tuning.staleness,
        )
        tuning.clip_norm = min(clip_norm, max_clip_norm.item())

    def _compute_alignment(
        self, tuning: _TuningState, state: OptimiserState, mean: MeanUpdate
    ) -> UpdateAlignment | None:
        velocity = apply_preconditioner(self._run.layout, _get_factors(state), state["velocity"], 0.5)
        if not (velocity_norm := float(np.linalg.norm(velocity))):
            return None
        update, stddev = mean.update, mean.update_stddev
        projection, norm = float(update @ velocity) / velocity_norm / mean.inflation, float(np.linalg.norm(update))
        return UpdateAlignment(projection, norm, stddev, stddev * math.sqrt(len(update)), tuning.clip_norm)

    def _tune_preconditioner(self, state: OptimiserState, mean: MeanUpdate, raw_update: Weights) -> float:
        """Return the damped fraction of the change since the previous round."""
        layout, factors = self._run.layout, _get_factors(state)
        previous, state["previous_update"] = state.get("previous_update"), raw_update.copy()
        if previous is None:
            return 0.0
        previous = apply_preconditioner(layout, factors, previous, 0.5)
        factors, damped_fraction = update_factors(layout, factors, mean.update, previous, mean.update_stddev)
        state["factors"] = np.frombuffer(factors, np.uint8)
        return damped_fraction

    def _tune_learning_rate(
        self,
        tuning: _TuningState,
        state: OptimiserState,
        alignment: UpdateAlignment | None,
        round_number: int,
        *,
        is_damped: bool,
    ) -> None:
        if "adapter" in state:
            _, min_clip_norm, clip_growth = state["adapter"]
            state["adapter"][:] = rules.compute_adapter_gain(min_clip_norm, clip_growth, tuning.clip_norm, round_number)
        if alignment is None:
            return
        previous, grows = tuning.rate_state, round_number <= rules.GROWTH_ROUND_FRACTION * self._run.rounds
        initial_rate, initial_clip_norm, target_rate = map(float, state.get("initial_scales", (0, 1, 0)))
        current = rules.update_learning_rate(previous, alignment, may_grow=grows, staleness=tuning.staleness)
        if current.reversal_count > previous.reversal_count:
            state["velocity"].fill(0)
            # An oscillation that comes from the clients' personal parameters persists at any learning rate.
            if current.learning_rate < initial_rate * min(tuning.clip_norm / initial_clip_norm, _MIN_RATE_FRACTION):
                current = replace(current, learning_rate=previous.learning_rate, reversal_count=previous.reversal_count)
            elif is_damped:  # Its cause is removed, so it must not delay growth.
                current = replace(current, reversal_count=previous.reversal_count)
        elif grows and not round(tuning.staleness):  # Stale reports would show the oscillation too late.
            ramped_rate = min(2 * previous.learning_rate, target_rate)
            current = replace(current, learning_rate=max(current.learning_rate, ramped_rate))
        tuning.rate_state = current
