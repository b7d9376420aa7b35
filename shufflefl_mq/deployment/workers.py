"""Entry points that run a worker from its state directory."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

from shufflefl_mq.errors import UserError
from shufflefl_mq.parties.coshuffler.store import CoshufflerStore
from shufflefl_mq.parties.forwarding.service import ForwardingService
from shufflefl_mq.parties.runtime.party_files import load_validated_invitation
from shufflefl_mq.parties.runtime.renewable_transport import RenewableTransport
from shufflefl_mq.parties.runtime.runner import run_blocking
from shufflefl_mq.parties.shuffler.store import ShufflerStore
from shufflefl_mq.protocol.layout import validate_layout
from shufflefl_mq.protocol.messages.models import GlobalModel, RoundKind
from shufflefl_mq.protocol.roles import Role
from shufflefl_mq.protocol.run import Run
lazy from shufflefl_mq.evaluation.client_scores import compute_mean_score
lazy from shufflefl_mq.evaluation.evaluator import Evaluator
lazy from shufflefl_mq.parties.analyzer.service import AnalyzerService
lazy from shufflefl_mq.parties.analyzer.store import AnalyzerStore
lazy from shufflefl_mq.parties.coshuffler.handler import CoshufflerHandler
lazy from shufflefl_mq.parties.shuffler.handler import ShufflerHandler
lazy from shufflefl_mq.protocol.table_metadata import apply_metadata
lazy from shufflefl_mq.storage.model_files import INITIAL_MODEL_FILE, read_weights
lazy from shufflefl_mq.tasks.data_files import read_dataset
lazy from shufflefl_mq.tasks.loader import resolve_task
lazy from shufflefl_mq.training.model import get_task_layout


def run_shuffler(state_directory: Path, role: Role = Role.SHUFFLER) -> None:
    """Run the shuffler or, according to `role`, the co-shuffler, until the run ends."""
    with ShufflerStore(state_directory) if role is Role.SHUFFLER else CoshufflerStore(state_directory) as store:
        invitation = load_validated_invitation(store)
        transport = RenewableTransport(state_directory, invitation)
        handler_type = ShufflerHandler if role is Role.SHUFFLER else CoshufflerHandler
        run_blocking(ForwardingService(handler_type, invitation.run, store, transport).run)


def run_analyzer(state_directory: Path, task: str | None = None, holdout: Path | None = None) -> None:
    """Run the analyzer until the run ends, scoring each model on `holdout` if it is set."""
    with AnalyzerStore(state_directory) as store:
        invitation = load_validated_invitation(store)
        run, transport = invitation.run, RenewableTransport(state_directory, invitation)
        score_model = _create_holdout_evaluator(store, run, task, holdout) if holdout else lambda _: None
        read_initial_weights = partial(read_weights, state_directory / INITIAL_MODEL_FILE, run.layout)
        run_blocking(AnalyzerService(run, store, transport, read_initial_weights, score_model).run)


def request_finish(state_directory: Path) -> None:
    """Ask the analyzer to end the run, now or when it next starts. A second request skips the evaluation."""
    with AnalyzerStore(state_directory, lock=False) as store:
        store.evaluation_cancelled, store.finish_requested = store.finish_requested, True


def _create_holdout_evaluator(
    store: AnalyzerStore, run: Run, task_name: str | None, holdout: Path
) -> Callable[[GlobalModel], float | None]:
    if task_name is None and run.table is None:
        raise UserError("--holdout needs --task, to build the model that it scores")

    task = resolve_task(task_name, run.table)
    validate_layout(run.layout, get_task_layout(task))
    evaluator = Evaluator(task, read_dataset(task, holdout))

    def score_model(model: GlobalModel) -> float | None:
        nonlocal evaluator
        if model.header.kind is RoundKind.STATISTICS:
            return None
        evaluator = evaluator.with_table(apply_metadata(run.table, model.metadata))
        scores = {name: compute_mean_score(value) for name, value in evaluator.evaluate_weights(model.weights).items()}
        store.holdout = json.dumps(scores)
        return scores[evaluator.primary_metric]

    return score_model
