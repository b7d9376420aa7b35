"""The analyzer's optimiser. It sees only noised aggregates, so nothing here costs privacy."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shufflefl_mq.protocol.layout import Weights
from shufflefl_mq.protocol.settings import OptimiserSettings

type OptimiserState = dict[str, NDArray[Any]]
"""The arrays of a checkpoint, by stored key: all that a restart needs."""

# Runs last tens of rounds, so the decay is far faster than Adam's default of 0.999.
_SECOND_MOMENT_DECAY = 0.9


class StepParameters(NamedTuple):
    """The parameters of one round's step."""

    learning_rate: float
    momentum: float
    lookahead: float = 0.0  # From 0, plain momentum, to 1, Nesterov's, which overshoots less.


def create_optimiser_state(settings: OptimiserSettings, weights: Weights) -> OptimiserState:
    """Return the state before the first round."""
    return {
        "weights": np.array(weights, np.float32),
        "velocity": np.zeros(weights.size, np.float32),
        "square": np.zeros(weights.size if settings.name == "adam" else 1, np.float32),
    }


def apply_optimiser_step(
    settings: OptimiserSettings,
    state: OptimiserState,
    update: Weights,
    step: StepParameters,
    *,
    round_number: int,
    round_count: int,
    precondition: Callable[[Weights, float], Weights] = lambda vector, _power: vector,
) -> None:
    """Apply round `round_number` (from 1), in place. `update` estimates the mean clipped `w0 - w`."""
    if settings.name == "adam" or settings.normalise:
        update = _normalise_update(settings, state["square"], update, precondition(update, 0.5), round_number)
    learning_rate, momentum, lookahead = step
    state["velocity"] *= momentum
    state["velocity"] += update
    if lookahead:
        state["weights"] -= learning_rate * lookahead * precondition(update, 1)
    del update  # One vector fewer at peak memory, which matters for a large model.
    state["weights"] -= learning_rate * (1 - lookahead * (1 - momentum)) * precondition(state["velocity"], 1)
    averaged_count = round_number - (round_count - math.ceil(settings.average_last * round_count))
    if averaged_count >= 1 and settings.average_last > 0:
        if "average" not in state:
            state["average"] = state["weights"].copy()
        change = state["weights"] - state["average"]
        change /= averaged_count
        state["average"] += change


def get_published_weights(settings: OptimiserSettings, state: OptimiserState, *, final: bool) -> Weights:
    """Return a copy of the weights to publish. A run that ends before averaging begins keeps its last model."""
    return state["average" if final and settings.average_last > 0 and "average" in state else "weights"].copy()


def _normalise_update(
    settings: OptimiserSettings, moment: Weights, update: Weights, damped: Weights, round_number: int
) -> Weights:
    """Update the running second `moment` of `damped`, and divide `update` by its root, for an L2 norm of about 1."""
    scale = np.square(damped, dtype=np.float32)
    moment *= _SECOND_MOMENT_DECAY
    moment += scale if settings.name == "adam" else scale.sum()
    # Bias correction (Kingma and Ba, 2015).
    correction = (1 - _SECOND_MOMENT_DECAY) / (1 - _SECOND_MOMENT_DECAY**round_number)
    np.multiply(moment, correction * moment.size, out=scale)
    np.sqrt(scale, out=scale)
    return np.divide(update, scale, out=scale, where=scale > 0)
