"""Diagnosing a simulated run from its test scores and its clients' training errors."""

from collections.abc import Iterator, Sequence

import torch

from shufflefl_mq.evaluation.client_scores import SimulationScores
from shufflefl_mq.parties.analyzer.adaptive.advice import iter_likely_causes
from shufflefl_mq.parties.analyzer.store import RoundRecord
from shufflefl_mq.privacy.plan import create_plan
from shufflefl_mq.protocol.run import Run
from shufflefl_mq.training.data.samples import Samples
from shufflefl_mq.training.trainer import Trainer

_MIN_GAIN = 0.01
_INPUT_ROWS = 1000
_MAX_INPUT_RMS, _MIN_INPUT_RMS = 20, 0.02
_DEFAULT_ADVICE = "The inputs may say little about the targets, or the run may need more rounds or clients."


def build_simulation_advice(
    run: Run, history: Sequence[RoundRecord], scores: SimulationScores, trainer: Trainer, test_samples: Samples | None
) -> str | None:
    """Describe what limited the run, or return None. `test_samples` is None for a table, whose inputs are scaled."""
    issues = [*_diagnose_training(trainer, history), *(_diagnose_input_scale(test_samples) if test_samples else ())]
    loss, baseline_loss = scores.metrics["loss"], scores.baseline_metrics["loss"]
    if loss < baseline_loss - _MIN_GAIN * abs(baseline_loss):
        advice = [*_diagnose_class_imbalance(scores), *issues, create_plan(run.policy).advice]
        return " ".join(filter(None, advice)) or None
    causes = [*issues, *iter_likely_causes(run, [entry.statistics for entry in history if entry.statistics])]
    metric = scores.primary_metric
    is_miscalibrated = metric in ("accuracy", "auc") and scores.global_accuracy > scores.baseline_metrics[metric] + 0.1
    verdict = "The model's probabilities are wrong" if is_miscalibrated else "The run did not learn"
    explanation = " ".join(causes) or _DEFAULT_ADVICE
    return f"{verdict}: its loss is {loss:.3g}, and a constant's is {baseline_loss:.3g}. {explanation}"


def _diagnose_class_imbalance(scores: SimulationScores) -> Iterator[str]:
    if scores.primary_metric == "accuracy" and scores.global_accuracy < scores.baseline_metrics["accuracy"] + _MIN_GAIN:
        yield (
            f"Always giving one answer scores {scores.baseline_metrics['accuracy']:.1%}, so accuracy hides what the "
            'model learnt. Give the Task `metric="auc"` or `"loss"`.'
        )


def _diagnose_training(trainer: Trainer, history: Sequence[RoundRecord]) -> Iterator[str]:
    if failures := trainer.failure_counts:
        report_count = sum(sum(entry.level_counts) for entry in history)
        yield (
            f"{failures.total():,} of {report_count:,} updates failed and were sent as zero, most from "
            f"{failures.most_common(1)[0][0]}. Fix that in the model, the loss or the data."
        )
    if layers := trainer.find_stale_layers():
        yield (
            f"The running statistics of {', '.join(layers[:3])} stay on each client, so the global model keeps "
            "their first values and may score poorly. Remove the layer from `personal`, or use GroupNorm or LayerNorm."
        )


def _diagnose_input_scale(test_samples: Samples) -> Iterator[str]:
    """Report badly scaled inputs. Integers other than image bytes are assumed to be tokens or categories."""
    tensors = next(test_samples.iterate_batches(_INPUT_ROWS))[1].tensors[:-1]
    rms = [
        float(tensor.double().nan_to_num(0, 0, 0).square().mean(0).max().sqrt())
        for tensor in tensors
        if tensor.numel() and (tensor.is_floating_point() or tensor.dtype == torch.uint8)
    ]
    if any(rms) and not _MIN_INPUT_RMS < max(rms) < _MAX_INPUT_RMS:
        yield (
            f"The inputs need scaling: the largest is typically {max(rms):.3g} in size, and about 1 learns best. "
            "Shift and scale each in the Task's `features`, by constants that are fixed in advance."
        )
